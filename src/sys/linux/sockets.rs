//! Sockets: our own, and what the kernel tells of other processes'.

use std::fs;
use std::io::{self, Read, Write};
use std::net::{IpAddr, SocketAddr};
use std::os::fd::{BorrowedFd, OwnedFd};
use std::path::PathBuf;
use std::sync::LazyLock;
use std::time::Duration;

use nix::sys::socket::{
    AddressFamily, SockFlag, SockProtocol, SockType, UnixAddr, getsockopt, setsockopt, socket,
    sockopt,
};
use nix::unistd::Pid;

use crate::sys::{Peer, TcpSocket, UnixSocket, set_socket_option};

pub const TCP_KEEPALIVE_IDLE: i32 = libc::TCP_KEEPIDLE;

/// Keeps TCP's retransmission backoff from outlasting an outage. It needs Linux 6.15.
pub fn limit_retransmit_backoff(socket: BorrowedFd<'_>, give_up_after: Duration) {
    const TCP_RTO_MAX_MS: i32 = 44;
    // Shorter pauses use up the kernel's retries sooner, unless it is given a time instead.
    if setsockopt(&socket, sockopt::TcpUserTimeout, &(give_up_after.as_millis() as u32)).is_ok() {
        let _ = set_socket_option(socket, libc::IPPROTO_TCP, TCP_RTO_MAX_MS, 1000);
    }
}

pub fn peer(socket: BorrowedFd<'_>) -> nix::Result<Peer> {
    let peer = getsockopt(&socket, sockopt::PeerCredentials)?;
    Ok(Peer { pid: Pid::from_raw(peer.pid()), uid: peer.uid() })
}

pub fn nonblocking_unix_socket() -> io::Result<OwnedFd> {
    let flags = SockFlag::SOCK_CLOEXEC | SockFlag::SOCK_NONBLOCK;
    Ok(socket(AddressFamily::Unix, SockType::Stream, flags, None)?)
}

/// An address that needs no file and vanishes with the process. The names hold pids, and
/// containers that share a network share the names but not the pids.
pub fn control_address(name: &str) -> nix::Result<UnixAddr> {
    static PID_NAMESPACE: LazyLock<PathBuf> =
        LazyLock::new(|| fs::read_link("/proc/self/ns/pid").unwrap_or_default());
    UnixAddr::new_abstract(format!("pglock {} {name}", PID_NAMESPACE.display()).as_bytes())
}

/// Every TCP socket in our network namespace.
pub fn tcp_sockets() -> Vec<TcpSocket> {
    let tables = ["/proc/net/tcp", "/proc/net/tcp6"]
        .map(|file| fs::read_to_string(file).unwrap_or_default());
    let parse = |line: &str| {
        let fields: Vec<&str> = line.split_whitespace().collect();
        let inode = fields.get(9)?.parse().ok()?;
        Some(TcpSocket { inode, local: tcp_address(fields[1])?, peer: tcp_address(fields[2])? })
    };
    tables.iter().flat_map(|table| table.lines()).filter_map(parse).collect()
}

/// The kernel prints an address as 32-bit words in its own byte order.
fn tcp_address(text: &str) -> Option<SocketAddr> {
    let (words, port) = text.split_once(':')?;
    let mut bytes = Vec::new();
    for start in (0..words.len()).step_by(8) {
        bytes.extend(u32::from_str_radix(words.get(start..start + 8)?, 16).ok()?.to_ne_bytes());
    }
    let address = match <[u8; 4]>::try_from(&bytes[..]) {
        Ok(short) => IpAddr::from(short),
        Err(_) => IpAddr::from(<[u8; 16]>::try_from(&bytes[..]).ok()?).to_canonical(),
    };
    Some(SocketAddr::new(address, u16::from_str_radix(port, 16).ok()?))
}

/// Asks the kernel about the Unix socket with this inode, as sock_diag(7) describes.
pub fn unix_socket(inode: u64) -> Option<UnixSocket> {
    const SOCK_DIAG_BY_FAMILY: [u8; 2] = 20u16.to_ne_bytes();
    const SHOW_NAME_AND_PEER: u32 = 0x1 | 0x4;
    const NAME: u16 = 0;
    const PEER: u16 = 2;
    let request = [
        // The header: length, type, flags, sequence number and port.
        &40u32.to_ne_bytes()[..],
        &SOCK_DIAG_BY_FAMILY,
        &(libc::NLM_F_REQUEST as u16).to_ne_bytes(),
        &[0; 8],
        // The family, any state, the inode, what to show, and no cookie.
        &[libc::AF_UNIX as u8, 0, 0, 0],
        &[0xff; 4],
        &u32::try_from(inode).ok()?.to_ne_bytes(),
        &SHOW_NAME_AND_PEER.to_ne_bytes(),
        &[0xff; 8],
    ];
    let flags = SockFlag::SOCK_CLOEXEC | SockFlag::SOCK_NONBLOCK;
    let netlink =
        socket(AddressFamily::Netlink, SockType::Raw, flags, SockProtocol::NetlinkSockDiag);
    let mut netlink = fs::File::from(netlink.ok()?);
    netlink.write_all(&request.concat()).ok()?;
    let mut reply = [0; 512];
    let length = netlink.read(&mut reply).ok()?;
    if reply[4..6] != SOCK_DIAG_BY_FAMILY {
        return None;
    }

    let mut found = UnixSocket { peer_inode: 0, name: Vec::new() };
    let mut attributes = reply.get(32..length)?;
    while let [a, b, c, d, ..] = *attributes {
        let size = usize::from(u16::from_ne_bytes([a, b]));
        let value = attributes.get(4..size)?;
        match u16::from_ne_bytes([c, d]) {
            NAME => found.name = value.to_vec(),
            PEER => found.peer_inode = u32::from_ne_bytes(value.try_into().ok()?).into(),
            _ => {}
        }
        attributes = attributes.get(size.next_multiple_of(4)..).unwrap_or_default();
    }
    Some(found)
}
