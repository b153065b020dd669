//! What the calls for each operating system return.

use std::net::SocketAddr;
use std::os::fd::OwnedFd;
use std::time::Duration;

use nix::unistd::Pid;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Process {
    pub pid: Pid,
    pub parent: Pid,
    /// With the pid, this tells a process from a later one that was given the same pid.
    /// On Linux it is the time since boot.
    pub started: Duration,
    pub ended: bool,
    /// By a signal such as STOP.
    pub stopped: bool,
}

pub struct Peer {
    pub pid: Pid,
    pub uid: u32,
}

pub struct Datagram {
    pub bytes: Vec<u8>,
    pub descriptors: Vec<OwnedFd>,
}

#[derive(Clone, Copy)]
pub struct TcpSocket {
    /// Zero once no process has it open.
    pub inode: u64,
    pub local: SocketAddr,
    pub peer: SocketAddr,
    pub state: TcpState,
}

impl TcpSocket {
    pub fn listens_at(&self, address: SocketAddr) -> bool {
        let has_address = self.local.ip().is_unspecified() || self.local.ip() == address.ip();
        self.peer.port() == 0 && self.local.port() == address.port() && has_address
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum TcpState {
    Established,
    /// FIN-WAIT: this end has closed it, and the other has not.
    ClosedHere,
    Other,
}

/// From the kernel's `tcp_info`.
pub struct TcpInfo {
    pub since_sent: Duration,
    pub since_received: Duration,
    pub since_acknowledged: Duration,
    pub has_unacknowledged: bool,
    pub bytes_received: u64,
    /// These two count only the segments with data, and the next those without.
    pub segments_sent: u32,
    pub segments_received: u32,
    pub bare_acks_received: u32,
}

pub struct UnixSocket {
    /// Zero until the connection has been accepted, and once the other end has closed it.
    pub peer_inode: u64,
    /// Whether it is connected, and waits for the server to accept it.
    pub is_unaccepted: bool,
    pub name: Vec<u8>,
}

/// The port in a name such as `/tmp/.s.PGSQL.5432`.
pub fn postgres_port(socket_name: &[u8]) -> Option<u16> {
    let name = String::from_utf8_lossy(socket_name);
    let (_, port) = name.rsplit_once(".s.PGSQL.")?;
    port.trim_end_matches('\0').parse().ok()
}
