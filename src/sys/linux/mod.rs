//! The calls that only Linux has. `macos.rs` has the same names with weaker meanings.

mod proc;
mod socket_tables;
mod sockets;

use std::ffi::CStr;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, OwnedFd};
use std::time::Duration;

use nix::errno::Errno;
use nix::fcntl::{FcntlArg, OFlag, fcntl};
use nix::sys::signal::{SigEvent, SigSet, SigevNotify, Signal};
use nix::sys::signalfd::{SfdFlags, SignalFd};
use nix::sys::timer::{Expiration, Timer, TimerSetTimeFlags};
use nix::time::ClockId;
use nix::unistd::Pid;
pub use proc::*;
pub use socket_tables::*;
pub use sockets::*;

use super::proc_files::process_text;

pub const CLOCK: ClockId = ClockId::CLOCK_BOOTTIME;
pub const HAS_SUBREAPER: bool = true;
/// Where the system's root certificates may be, beside the places that openssl-probe knows.
pub const ROOT_BUNDLES: [&str; 0] = [];

/// Whether glibc is linked in. It would still load the host's name service modules, and crash in
/// them.
pub const IS_STATIC: bool = cfg!(all(target_env = "gnu", target_feature = "crt-static"));

/// Has a static glibc look names up only in the ways that it has built in.
pub fn use_built_in_name_services() {
    #[cfg(all(target_env = "gnu", target_feature = "crt-static"))]
    for (database, services) in [(c"hosts", c"files dns"), (c"passwd", c"files")] {
        unsafe extern "C" {
            fn __nss_configure_lookup(
                database: *const libc::c_char,
                to: *const libc::c_char,
            ) -> i32;
        }
        // SAFETY: nss.h declares it so, and both strings end in NUL.
        unsafe { __nss_configure_lookup(database.as_ptr(), services.as_ptr()) };
    }
}

/// Makes orphaned descendants our children, so that none can slip out of the tree.
pub fn become_subreaper() -> nix::Result<()> {
    nix::sys::prctl::set_child_subreaper(true)
}

/// Names the calling thread, and with the main thread the process.
pub fn set_process_name(name: &CStr) {
    let _ = nix::sys::prctl::set_name(name);
}

/// The signals that only this system has and that daemons use.
pub fn extra_signals() -> impl Iterator<Item = i32> {
    [libc::SIGPWR].into_iter().chain(real_time_signals())
}

pub fn real_time_signals() -> std::ops::Range<i32> {
    libc::SIGRTMIN()..libc::SIGRTMAX() + 1
}

pub fn sent_by_terminal(signal: &libc::siginfo_t) -> bool {
    signal.si_code == libc::SI_KERNEL
}

/// Has the kernel KILL the socket's owner when its peer closes.
pub fn kill_owner_on_hangup(socket: BorrowedFd<'_>) -> nix::Result<()> {
    const F_SETSIG: i32 = 10;
    // SAFETY: F_SETSIG takes an int and touches no memory.
    Errno::result(unsafe { libc::fcntl(socket.as_raw_fd(), F_SETSIG, libc::SIGKILL) })?;
    fcntl(
        socket,
        FcntlArg::F_SETFL(OFlag::O_ASYNC | OFlag::O_NONBLOCK),
    )
    .map(drop)
}

/// Blocked signals, read from a descriptor.
pub struct SignalQueue(SignalFd);

impl SignalQueue {
    pub fn new(signals: &SigSet) -> nix::Result<Option<Self>> {
        SignalFd::with_flags(signals, SfdFlags::SFD_CLOEXEC | SfdFlags::SFD_NONBLOCK)
            .map(Self)
            .map(Some)
    }

    /// Each signal's number, and whether the terminal sent it.
    pub fn take(&self) -> impl Iterator<Item = (i32, bool)> {
        let pending = std::iter::from_fn(|| self.0.read_signal().ok()?);
        pending.map(|info| (info.ssi_signo as i32, info.ssi_code == libc::SI_KERNEL))
    }
}

impl AsFd for SignalQueue {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

/// A timer that counts suspend and fires with SIGCONT, so it also wakes a process that was stopped.
pub struct WakeTimer(Timer);

impl WakeTimer {
    pub fn new() -> nix::Result<Self> {
        let notify = SigevNotify::SigevSignal {
            signal: Signal::SIGCONT,
            si_value: 0,
        };
        Timer::new(CLOCK, SigEvent::new(notify)).map(Self)
    }

    /// Fires after `delay`, and then again and again in case of another stop.
    pub fn set(&mut self, delay: Option<Duration>) {
        let first = delay.map_or(Duration::ZERO, |delay| delay.max(Duration::from_micros(1)));
        let times = Expiration::IntervalDelayed(first.into(), Duration::from_millis(10).into());
        let _ = self.0.set(times, TimerSetTimeFlags::empty());
    }
}

/// A descriptor that becomes readable when the process ends. It needs Linux 5.3.
pub fn watch_process(pid: Pid) -> Option<OwnedFd> {
    // SAFETY: pidfd_open touches no memory.
    let fd = Errno::result(unsafe { libc::syscall(libc::SYS_pidfd_open, pid.as_raw(), 0) }).ok()?;
    // SAFETY: the descriptor is new, and nothing else owns it.
    Some(unsafe { OwnedFd::from_raw_fd(fd as i32) })
}

/// A copy of another process's descriptor. It needs Linux 5.6, and the right to trace the process.
pub fn copy_descriptor(pid: Pid, descriptor: i32) -> Option<OwnedFd> {
    // A filter such as systemd's `SystemCallFilter=@system-service` kills a process for this call.
    let status = process_text(Pid::this(), "status")?;
    if status.contains("\nSeccomp:\t2") {
        return None;
    }
    let process = watch_process(pid)?;
    // SAFETY: pidfd_getfd touches no memory.
    let copy = unsafe { libc::syscall(libc::SYS_pidfd_getfd, process.as_raw_fd(), descriptor, 0) };
    let copy = Errno::result(copy).ok()?;
    // SAFETY: the descriptor is new, and nothing else owns it.
    Some(unsafe { OwnedFd::from_raw_fd(copy as i32) })
}
