//! What macOS can do of `linux.rs`. With no list of descendants, callers use the process group.

use std::ffi::OsString;
use std::io;
use std::mem::MaybeUninit;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::os::unix::net::{UnixListener, UnixStream};
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::Command;
use std::time::Duration;

use nix::sys::socket::{getsockopt, sockopt};
use nix::time::ClockId;
use nix::unistd::Pid;

use super::{Launch, Peer, Process};

/// On macOS this is the clock that counts sleep.
pub const CLOCK: ClockId = ClockId::CLOCK_MONOTONIC;
pub const ADOPTS_ORPHANS: bool = false;

pub fn adopt_orphans() -> nix::Result<()> {
    Ok(())
}

pub fn spawn(argv: &[OsString], variables: &[(&str, String)], launch: Launch) -> io::Result<Pid> {
    let mut command = Command::new(&argv[0]);
    command.args(&argv[1..]).envs(variables.iter().cloned());
    // SAFETY: `apply` makes only async-signal-safe system calls, and does not allocate.
    unsafe { command.pre_exec(move || Ok(launch.apply()?)) };
    Ok(Pid::from_raw(command.spawn()?.id() as i32))
}

pub fn sent_by_terminal(signal: &libc::siginfo_t) -> bool {
    signal.si_pid == 0
}

pub fn kill_owner_on_hangup(_socket: BorrowedFd<'_>) -> nix::Result<()> {
    Ok(())
}

/// There are no POSIX timers, which leaves the caller's own poll timeout.
pub struct Alarm;

impl Alarm {
    pub fn new() -> nix::Result<Self> {
        Ok(Self)
    }

    pub fn set(&mut self, _delay: Duration) {}
}

pub fn retransmit_briskly(_socket: BorrowedFd<'_>, _give_up_after: Duration) {}

pub fn process_file(_pid: Pid, _name: &str) -> Option<PathBuf> {
    None
}

fn bsd_info(pid: Pid) -> Option<libc::proc_bsdinfo> {
    let mut info = MaybeUninit::<libc::proc_bsdinfo>::zeroed();
    let size = size_of::<libc::proc_bsdinfo>() as i32;
    // SAFETY: the call writes at most `size` bytes to `info`, which is valid when zeroed.
    unsafe {
        let buffer = info.as_mut_ptr().cast();
        let written = libc::proc_pidinfo(pid.as_raw(), libc::PROC_PIDTBSDINFO, 0, buffer, size);
        (written == size).then(|| info.assume_init())
    }
}

pub fn process(pid: Pid) -> Option<Process> {
    bsd_info(pid).map(|info| Process {
        pid,
        parent: Pid::from_raw(info.pbi_ppid as i32),
        group: Pid::from_raw(info.pbi_pgid as i32),
        started: info.pbi_start_tvsec * 1_000_000 + info.pbi_start_tvusec,
        ended: info.pbi_status == libc::SZOMB,
    })
}

pub fn processes() -> Option<Vec<Process>> {
    None
}

pub fn arguments(pid: Pid) -> Option<Vec<String>> {
    let mut ps = Command::new("/bin/ps");
    let line = ps.args(["-o", "args=", "-p", &pid.to_string()]).output().ok()?.stdout;
    Some(String::from_utf8_lossy(&line).split_whitespace().map(str::to_owned).collect())
}

pub fn process_owner(pid: Pid) -> Option<u32> {
    bsd_info(pid).map(|info| info.pbi_uid)
}

pub fn watch_process(_pid: Pid) -> Option<OwnedFd> {
    None
}

pub fn peer(socket: BorrowedFd<'_>) -> nix::Result<Peer> {
    Ok(Peer {
        pid: Pid::from_raw(getsockopt(&socket, sockopt::LocalPeerPid)?),
        uid: getsockopt(&socket, sockopt::LocalPeerCred)?.uid(),
    })
}

/// A file that a killed pglock left behind only makes the next one pick another name.
pub fn listen_locally(name: &str) -> io::Result<UnixListener> {
    UnixListener::bind(local_path(name))
}

pub fn connect_locally(name: &str) -> io::Result<UnixStream> {
    UnixStream::connect(local_path(name))
}

pub fn stop_listening(name: &str) {
    let _ = std::fs::remove_file(local_path(name));
}

fn local_path(name: &str) -> PathBuf {
    format!("/tmp/.pglock.{name}").into()
}
