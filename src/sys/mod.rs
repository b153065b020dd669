//! All unsafe code, and everything that differs between operating systems.
#![allow(unsafe_code)]

#[cfg_attr(target_os = "linux", path = "linux.rs")]
#[cfg_attr(not(target_os = "linux"), path = "macos.rs")]
mod os;

use std::fs::{self, File};
use std::mem::MaybeUninit;
use std::os::fd::{AsRawFd, BorrowedFd, OwnedFd, RawFd};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::resource::{Resource, setrlimit};
use nix::sys::signal::{SigSet, Signal};
use nix::unistd::{ForkResult, Pid, setpgid};

use crate::exit::Exit;
pub use os::*;

#[derive(Clone, Copy, Debug)]
pub struct Process {
    pub pid: Pid,
    pub parent: Pid,
    pub group: Pid,
    /// With the pid, this tells a process from a later one that was given the same pid.
    pub started: u64,
    pub ended: bool,
}

pub struct Peer {
    pub pid: Pid,
    pub uid: u32,
}

static SIGPIPE_WAS_IGNORED: AtomicBool = AtomicBool::new(false);

// SAFETY: the loader calls each entry of this section as a C function, which this is.
#[cfg_attr(target_os = "linux", unsafe(link_section = ".init_array"))]
#[cfg_attr(not(target_os = "linux"), unsafe(link_section = "__DATA,__mod_init_func"))]
#[used]
static BEFORE_MAIN: extern "C" fn() = before_main;

/// Rust's runtime ignores SIGPIPE and fills closed standard descriptors. The command must see
/// neither, so this gets there first.
extern "C" fn before_main() {
    SIGPIPE_WAS_IGNORED.store(has_action(libc::SIGPIPE, libc::SIG_IGN), Relaxed);
    while let Ok(null) = File::options().read(true).write(true).open("/dev/null") {
        if null.as_raw_fd() > 2 {
            break;
        }
        std::mem::forget(null); // It closes on exec.
    }
}

fn has_action(signal: i32, handler: libc::sighandler_t) -> bool {
    let mut action = MaybeUninit::<libc::sigaction>::zeroed();
    // SAFETY: with no new action the call only fills `action`, which is valid when zeroed.
    unsafe {
        libc::sigaction(signal, std::ptr::null(), action.as_mut_ptr());
        action.assume_init().sa_sigaction == handler
    }
}

/// Whether pglock was started with `signal` ignored. Ask before catching it.
pub fn was_ignored(signal: Signal) -> bool {
    match signal {
        Signal::SIGPIPE => SIGPIPE_WAS_IGNORED.load(Relaxed),
        _ => has_action(signal as i32, libc::SIG_IGN),
    }
}

/// Returns the child's pid in the parent. Call it only while the process has one thread.
pub fn fork() -> nix::Result<Option<Pid>> {
    // SAFETY: with one thread, no lock can be held by a thread that the child lacks.
    Ok(match unsafe { nix::unistd::fork() }? {
        ForkResult::Parent { child } => Some(child),
        ForkResult::Child => None,
    })
}

/// What a command does between fork and exec.
pub struct Launch {
    /// The process group to join; 0 is a new one.
    pub group: Option<Pid>,
    /// Sockets whose signal is to go to the command, or to its new group.
    pub tripwire: [RawFd; 2],
    /// The signals whose handling pglock changed, and whether each was ignored before.
    pub dispositions: Vec<(Signal, bool)>,
    pub mask: SigSet,
}

impl Launch {
    /// Makes only async-signal-safe system calls, and does not allocate.
    fn apply(&self) -> nix::Result<()> {
        if let Some(group) = self.group {
            setpgid(Pid::from_raw(0), group)?;
        }
        let own = Pid::this().as_raw();
        let owner = if self.group == Some(Pid::from_raw(0)) { -own } else { own };
        for socket in self.tripwire {
            set_owner(socket, owner)?;
        }
        for &(signal, ignored) in &self.dispositions {
            let handler = if ignored { libc::SIG_IGN } else { libc::SIG_DFL };
            // SAFETY: neither disposition runs any code of ours.
            unsafe { libc::signal(signal as i32, handler) };
        }
        self.mask.thread_set_mask()
    }
}

/// Names who gets a socket's I/O signal: a pid, a negated process group, or 0 for nobody.
pub fn set_owner(socket: RawFd, owner: i32) -> nix::Result<()> {
    // SAFETY: F_SETOWN takes an int and touches no memory.
    Errno::result(unsafe { libc::fcntl(socket, libc::F_SETOWN, owner) }).map(drop)
}

pub fn owner(socket: BorrowedFd<'_>) -> i32 {
    // SAFETY: F_GETOWN touches no memory, and cannot fail on an open descriptor.
    unsafe { libc::fcntl(socket.as_raw_fd(), libc::F_GETOWN) }
}

pub enum Reaped {
    Child(Pid, Exit),
    AllRunning,
    NoChildren,
}

/// Collects one ended child. The wrapper in nix loses a child that a real-time signal killed.
pub fn reap() -> Reaped {
    let mut status = 0;
    // SAFETY: `status` is a valid place for the call to write to.
    match unsafe { libc::waitpid(-1, &mut status, libc::WNOHANG) } {
        -1 => Reaped::NoChildren,
        0 => Reaped::AllRunning,
        pid if libc::WIFSIGNALED(status) => {
            Reaped::Child(Pid::from_raw(pid), Exit::Signal(libc::WTERMSIG(status)))
        }
        pid => Reaped::Child(Pid::from_raw(pid), Exit::Code(libc::WEXITSTATUS(status) as u8)),
    }
}

pub fn exit(exit: Exit) -> ! {
    let code = match exit {
        Exit::Code(code) => code.into(),
        Exit::Signal(signal) => {
            // A core of pglock would overwrite the command's.
            let _ = setrlimit(Resource::RLIMIT_CORE, 0, 0);
            let _ = SigSet::empty().thread_set_mask();
            // SAFETY: the default disposition runs no code of ours.
            unsafe {
                libc::signal(signal, libc::SIG_DFL);
                libc::raise(signal);
            }
            // PID 1 survives its own signals.
            128 + signal
        }
    };
    // SAFETY: no buffer is left to flush. Skipping exit handlers keeps OpenSSL from being torn
    // down under a keepalive thread that is still inside it.
    unsafe { libc::_exit(code) }
}

/// Waits until a descriptor is readable or closed, a signal is caught, or `timeout` has passed.
/// Returns the descriptors that are ready.
pub fn wait_readable(descriptors: &[BorrowedFd<'_>], timeout: Option<Duration>) -> Vec<RawFd> {
    let mut polled: Vec<_> =
        descriptors.iter().map(|&fd| PollFd::new(fd, PollFlags::POLLIN)).collect();
    let timeout = timeout.map_or(PollTimeout::NONE, |timeout| {
        PollTimeout::try_from(timeout.as_nanos().div_ceil(1_000_000)).unwrap_or(PollTimeout::MAX)
    });
    // A failure leaves nothing ready, and every caller then looks again.
    let _ = poll(&mut polled, timeout);
    let ready = descriptors.iter().zip(polled).filter(|(_, polled)| polled.any() != Some(false));
    ready.map(|(fd, _)| fd.as_raw_fd()).collect()
}

/// Copies of the lowest open descriptors that `wanted` picks, among them any just opened.
pub fn copy_descriptors(wanted: impl Fn(RawFd) -> bool) -> Vec<OwnedFd> {
    // The kernel hands out the lowest free number, so a new descriptor has few gaps below it.
    let mut gaps = 0;
    let candidates = (3..).take_while(|&fd| {
        gaps += usize::from(descriptor_flags(fd).is_none());
        gaps < 16
    });
    let picked: Vec<RawFd> = candidates.filter(|&fd| wanted(fd)).collect();
    // SAFETY: the borrow lasts for one dup, which fails cleanly if the descriptor has closed.
    let copy = |fd| unsafe { BorrowedFd::borrow_raw(fd) }.try_clone_to_owned().ok();
    picked.into_iter().filter_map(copy).collect()
}

/// Closes the descriptors above stderr that pglock was started with.
pub fn close_inherited_descriptors() {
    let entries = fs::read_dir("/dev/fd").into_iter().flatten().flatten();
    for fd in entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok()) {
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
