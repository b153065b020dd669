//! File descriptors.

use std::fs::File;
use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, OwnedFd, RawFd};
use std::time::Duration;

use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::resource::{Resource, getrlimit};
use nix::unistd::{dup2_stdin, dup2_stdout, setsid};

use super::proc_files::numbers_in;

/// Names who gets a socket's I/O signal: a pid, a negated process group, or 0 for nobody.
pub fn set_owner(socket: RawFd, owner: i32) -> nix::Result<()> {
    // SAFETY: F_SETOWN takes an int and touches no memory.
    Errno::result(unsafe { libc::fcntl(socket, libc::F_SETOWN, owner) }).map(drop)
}

pub fn owner(socket: BorrowedFd<'_>) -> i32 {
    // SAFETY: F_GETOWN touches no memory, and cannot fail on an open descriptor.
    unsafe { libc::fcntl(socket.as_raw_fd(), libc::F_GETOWN) }
}

/// Waits until a descriptor is readable or closed, a signal is caught, or `timeout` has passed.
/// Returns the descriptors that are ready.
pub fn wait_readable(descriptors: &[BorrowedFd<'_>], timeout: Option<Duration>) -> Vec<RawFd> {
    let mut polled: Vec<_> = descriptors
        .iter()
        .map(|&fd| PollFd::new(fd, PollFlags::POLLIN))
        .collect();
    let timeout = timeout.map_or(PollTimeout::NONE, |timeout| {
        PollTimeout::try_from(timeout.as_nanos().div_ceil(1_000_000)).unwrap_or(PollTimeout::MAX)
    });
    // A failure leaves nothing ready, and every caller then polls again.
    let _ = poll(&mut polled, timeout);
    let ready = descriptors
        .iter()
        .zip(polled)
        .filter(|(_, polled)| polled.any() != Some(false));
    ready.map(|(fd, _)| fd.as_raw_fd()).collect()
}

/// A copy of the lowest descriptor that pglock opened and that `wanted` picks.
pub fn find_descriptor(wanted: impl Fn(RawFd) -> bool) -> Option<OwnedFd> {
    let limit = getrlimit(Resource::RLIMIT_NOFILE).map_or(1024, |(soft, _)| soft.min(1 << 16));
    let is_ours = |fd| descriptor_flags(fd).is_some_and(|flags| flags & libc::FD_CLOEXEC != 0);
    (3..limit as RawFd)
        .filter(|&fd| is_ours(fd) && wanted(fd))
        .find_map(|fd| {
            // SAFETY: F_DUPFD_CLOEXEC touches no memory, and fails cleanly on a closed descriptor.
            let copy = Errno::result(unsafe { libc::fcntl(fd, libc::F_DUPFD_CLOEXEC, 3) }).ok()?;
            // SAFETY: the descriptor is new, and nothing else owns it.
            Some(unsafe { OwnedFd::from_raw_fd(copy) })
        })
}

/// Reads an int socket option of a descriptor that may have closed since.
pub fn socket_option(fd: RawFd, level: i32, name: i32) -> Option<i32> {
    let (mut value, mut size) = (0i32, size_of::<i32>() as libc::socklen_t);
    // SAFETY: the call writes at most `size` bytes to `value`.
    let result = unsafe { libc::getsockopt(fd, level, name, (&raw mut value).cast(), &mut size) };
    (result == 0).then_some(value)
}

pub fn set_socket_option(
    socket: BorrowedFd<'_>,
    level: i32,
    name: i32,
    value: i32,
) -> nix::Result<()> {
    let value = (&raw const value).cast();
    let size = size_of::<i32>() as libc::socklen_t;
    // SAFETY: `value` points to an int, whose size is `size`.
    Errno::result(unsafe { libc::setsockopt(socket.as_raw_fd(), level, name, value, size) })
        .map(drop)
}

/// Holds `count` descriptors, so that dropping them leaves as many free.
pub fn reserve_descriptors(count: usize) -> io::Result<Vec<OwnedFd>> {
    (0..count)
        .map(|_| io::stderr().as_fd().try_clone_to_owned())
        .collect()
}

/// Leaves the caller's session and terminal, and lets go of every descriptor that pglock was
/// started with but stderr, since the reader of a pipe would wait for us. Returns /dev/null.
pub fn detach() -> io::Result<File> {
    setsid()?;
    close_inherited_descriptors();
    let null = File::options().read(true).write(true).open("/dev/null")?;
    dup2_stdin(&null)?;
    dup2_stdout(&null)?;
    Ok(null)
}

fn close_inherited_descriptors() {
    for fd in numbers_in("/dev/fd".into()).unwrap_or_default() {
        if fd > 2 && descriptor_flags(fd) == Some(0) {
            // SAFETY: everything that pglock opens is close-on-exec, so no value owns this one.
            unsafe { libc::close(fd) };
        }
    }
}

fn descriptor_flags(fd: RawFd) -> Option<i32> {
    // SAFETY: F_GETFD touches no memory, and fails cleanly on a closed descriptor.
    Errno::result(unsafe { libc::fcntl(fd, libc::F_GETFD) }).ok()
}
