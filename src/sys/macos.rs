//! What macOS can do of `linux/`. With no list of descendants, callers use the process group.

use std::collections::HashMap;
use std::ffi::CStr;
use std::io;
use std::mem::MaybeUninit;
use std::net::SocketAddr;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::process::Command;
use std::time::Duration;

use nix::fcntl::{FcntlArg, FdFlag, OFlag, fcntl};
use nix::sys::signal::SigSet;
use nix::sys::socket::{AddressFamily, SockFlag, SockType, UnixAddr, getsockopt, socket, sockopt};
use nix::time::ClockId;
use nix::unistd::{Pid, getpgrp, tcgetpgrp};

use super::types::{Datagram, Peer, Process, TcpInfo, TcpSocket, UnixSocket};

/// On macOS this is the clock that counts sleep.
pub const CLOCK: ClockId = ClockId::CLOCK_MONOTONIC;
pub const HAS_SUBREAPER: bool = false;
pub const TCP_KEEPALIVE_IDLE: i32 = libc::TCP_KEEPALIVE;
/// Where the system's root certificates are, which openssl-probe does not know.
pub const ROOT_BUNDLES: [&str; 1] = ["/etc/ssl/cert.pem"];

pub const IS_STATIC: bool = false;

pub fn use_built_in_name_services() {}

pub fn extra_signals() -> impl Iterator<Item = i32> {
    [libc::SIGINFO].into_iter()
}

pub fn real_time_signals() -> std::ops::Range<i32> {
    0..0
}

pub fn become_subreaper() -> nix::Result<()> {
    Ok(())
}

/// The kernel names a sender even for Ctrl-C, so the signal's details say nothing. While we are in
/// the terminal's foreground group, a signal that has a key is taken to come from that key.
pub fn sent_by_terminal(signal: &libc::siginfo_t) -> bool {
    let terminal = std::fs::File::open("/dev/tty");
    signal.si_signo != libc::SIGHUP
        && terminal.is_ok_and(|terminal| tcgetpgrp(terminal) == Ok(getpgrp()))
}

pub fn kill_owner_on_hangup(_socket: BorrowedFd<'_>) -> nix::Result<()> {
    Ok(())
}

/// There is no signalfd(2).
pub enum SignalQueue {}

impl SignalQueue {
    pub fn new(_signals: &SigSet) -> nix::Result<Option<Self>> {
        Ok(None)
    }

    pub fn take(&self) -> impl Iterator<Item = (i32, bool)> {
        std::iter::empty()
    }
}

impl AsFd for SignalQueue {
    fn as_fd(&self) -> BorrowedFd<'_> {
        match *self {}
    }
}

/// There are no POSIX timers, which leaves the caller's own poll timeout.
pub struct WakeTimer;

impl WakeTimer {
    pub fn new() -> nix::Result<Self> {
        Ok(Self)
    }

    pub fn set(&mut self, _delay: Option<Duration>) {}
}

pub fn limit_retransmit_backoff(_socket: BorrowedFd<'_>, _give_up_after: Duration) {}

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
        started: Duration::from_micros(info.pbi_start_tvsec * 1_000_000 + info.pbi_start_tvusec),
        ended: info.pbi_status == libc::SZOMB,
        stopped: info.pbi_status == libc::SSTOP,
    })
}

pub fn is_in_foreground(pid: Pid) -> bool {
    bsd_info(pid).is_some_and(|info| info.e_tpgid == info.pbi_pgid)
}

pub fn can_list_processes() -> bool {
    false
}

pub fn processes() -> Option<Vec<Process>> {
    None
}

pub fn arguments(pid: Pid) -> Option<Vec<String>> {
    let mut ps = Command::new("/bin/ps");
    let line = ps
        .args(["-o", "args=", "-p", &pid.to_string()])
        .output()
        .ok()?
        .stdout;
    Some(
        String::from_utf8_lossy(&line)
            .split_whitespace()
            .map(str::to_owned)
            .collect(),
    )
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

pub fn nonblocking_unix_socket() -> io::Result<OwnedFd> {
    let socket = socket(
        AddressFamily::Unix,
        SockType::Stream,
        SockFlag::empty(),
        None,
    )?;
    fcntl(&socket, FcntlArg::F_SETFD(FdFlag::FD_CLOEXEC))?;
    fcntl(&socket, FcntlArg::F_SETFL(OFlag::O_NONBLOCK))?;
    Ok(socket)
}

/// There is no systemd.
pub fn notify_service_manager(
    _address: &std::ffi::OsStr,
    _message: &Datagram,
) -> nix::Result<usize> {
    Err(nix::errno::Errno::ENOSYS)
}

pub fn bind_notify_socket() -> nix::Result<(OwnedFd, String)> {
    Err(nix::errno::Errno::ENOSYS)
}

pub fn receive_datagram(_socket: BorrowedFd<'_>) -> Option<(Datagram, Peer)> {
    None
}

/// A file that a killed pglock left behind only makes the next one pick another name.
pub fn control_address(name: &str) -> nix::Result<UnixAddr> {
    UnixAddr::new(format!("/tmp/.pglock.{name}").as_str())
}

pub fn process_name(pid: Pid) -> Option<String> {
    let name = bsd_info(pid)?.pbi_comm.map(|byte| byte as u8);
    Some(
        CStr::from_bytes_until_nul(&name)
            .ok()?
            .to_string_lossy()
            .into_owned(),
    )
}

pub fn set_process_name(_name: &CStr) {}

pub fn copy_descriptor(_pid: Pid, _descriptor: i32) -> Option<OwnedFd> {
    None
}

pub fn socket_descriptors(_pid: Pid) -> Option<Vec<(i32, u64)>> {
    None
}

pub enum SocketDiagnostics {}

impl SocketDiagnostics {
    pub fn open() -> Option<Self> {
        None
    }

    pub fn tcp_socket(&mut self, _local: SocketAddr, _peer: SocketAddr) -> Option<TcpSocket> {
        match *self {}
    }

    pub fn tcp_info(
        &mut self,
        _inode: u64,
        _local: SocketAddr,
        _peer: SocketAddr,
    ) -> Option<TcpInfo> {
        match *self {}
    }
}

pub fn tcp_sockets() -> Option<Vec<TcpSocket>> {
    None
}

pub fn unix_sockets() -> Option<HashMap<u64, UnixSocket>> {
    None
}
