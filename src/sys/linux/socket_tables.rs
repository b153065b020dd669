//! What the kernel tells of every process's sockets, in /proc/net and by sock_diag(7).

use std::collections::HashMap;
use std::fs::File;
use std::io::{Read, Write};
use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use nix::sys::socket::{AddressFamily, SockFlag, SockProtocol, SockType, socket};
use procfs::net;

use crate::sys::types::{TcpInfo, TcpSocket, TcpState, UnixSocket};

const SOCK_DIAG_BY_FAMILY: u16 = 20;
const INET_DIAG_INFO: u16 = 2;
const HEADER_SIZE: usize = size_of::<libc::nlmsghdr>();

/// The offsets of the fields that we read in the kernel's structures, and their sizes.
mod layout {
    pub const NLMSG_LEN: usize = 0;
    pub const NLMSG_TYPE: usize = 4;
    pub const NLMSGERR_ERROR: usize = 0;

    pub const INET_DIAG_MSG_STATE: usize = 1;
    pub const INET_DIAG_MSG_INODE: usize = 68;
    pub const INET_DIAG_MSG_SIZE: usize = 72;

    pub const UNIX_DIAG_MSG_INODE: usize = 4;
    pub const UNIX_DIAG_MSG_SIZE: usize = 16;

    // struct tcp_info has all of these since Linux 4.6.
    pub const TCPI_UNACKED: usize = 24;
    pub const TCPI_LAST_DATA_SENT: usize = 44;
    pub const TCPI_LAST_DATA_RECV: usize = 52;
    pub const TCPI_LAST_ACK_RECV: usize = 56;
    pub const TCPI_BYTES_RECEIVED: usize = 128;
    pub const TCPI_SEGS_IN: usize = 140;
    pub const TCPI_DATA_SEGS_IN: usize = 152;
    pub const TCPI_DATA_SEGS_OUT: usize = 156;
}

/// Every TCP socket in our network namespace.
pub fn tcp_sockets() -> Option<Vec<TcpSocket>> {
    let mut entries = net::tcp().ok()?;
    entries.extend(net::tcp6().unwrap_or_default());
    let canonical =
        |address: SocketAddr| SocketAddr::new(address.ip().to_canonical(), address.port());
    let sockets = entries.into_iter().map(|entry| TcpSocket {
        inode: entry.inode,
        local: canonical(entry.local_address),
        peer: canonical(entry.remote_address),
        state: tcp_state(entry.state.to_u8()),
    });
    Some(sockets.collect())
}

fn tcp_state(number: u8) -> TcpState {
    match net::TcpState::from_u8(number) {
        Some(net::TcpState::Established) => TcpState::Established,
        Some(net::TcpState::FinWait1 | net::TcpState::FinWait2) => TcpState::ClosedHere,
        _ => TcpState::Other,
    }
}

/// A netlink socket for sock_diag(7).
pub struct SocketDiagnostics(File);

impl SocketDiagnostics {
    pub fn open() -> Option<Self> {
        let flags = SockFlag::SOCK_CLOEXEC | SockFlag::SOCK_NONBLOCK;
        let netlink = socket(
            AddressFamily::Netlink,
            SockType::Raw,
            flags,
            SockProtocol::NetlinkSockDiag,
        );
        Some(Self(netlink.ok()?.into()))
    }

    fn request(&mut self, flags: i32, body: &[u8]) -> Option<()> {
        let message = [
            &((HEADER_SIZE + body.len()) as u32).to_ne_bytes()[..],
            &SOCK_DIAG_BY_FAMILY.to_ne_bytes(),
            &((libc::NLM_F_REQUEST | flags) as u16).to_ne_bytes(),
            // The sequence number and the port.
            &[0; 8],
            body,
        ];
        self.0.write_all(&message.concat()).ok()
    }

    /// Asks for one socket, so that the cost does not grow with the host.
    fn describe(&mut self, local: SocketAddr, peer: SocketAddr) -> Option<Vec<u8>> {
        let address = |address: SocketAddr| match address.ip() {
            IpAddr::V4(ip) => [&ip.octets()[..], &[0; 12]].concat(),
            IpAddr::V6(ip) => ip.octets().to_vec(),
        };
        let family = if local.is_ipv4() {
            libc::AF_INET
        } else {
            libc::AF_INET6
        };
        // struct inet_diag_req_v2, with any state, any interface and no cookie.
        let request = [
            &[
                family as u8,
                libc::IPPROTO_TCP as u8,
                1 << (INET_DIAG_INFO - 1),
                0,
            ][..],
            &[0xff; 4],
            &local.port().to_be_bytes(),
            &peer.port().to_be_bytes(),
            &address(local),
            &address(peer),
            &[0; 4],
            &[0xff; 8],
        ];
        self.request(0, &request.concat())?;

        let mut buffer = [0; 2048];
        let length = self.0.read(&mut buffer).ok()?;
        let (header, message) = buffer[..length].split_at_checked(HEADER_SIZE)?;
        describes_socket(header).then(|| message.to_vec())
    }

    pub fn tcp_socket(&mut self, local: SocketAddr, peer: SocketAddr) -> Option<TcpSocket> {
        let message = self.describe(local, peer)?;
        let state = *message.get(layout::INET_DIAG_MSG_STATE)?;
        let inode = u32_at(&message, layout::INET_DIAG_MSG_INODE)?.into();
        // Where there is no such connection, the kernel answers with a listener on the local port.
        (state != net::TcpState::Listen.to_u8()).then(|| TcpSocket {
            inode,
            local,
            peer,
            state: tcp_state(state),
        })
    }

    pub fn tcp_info(&mut self, inode: u64, local: SocketAddr, peer: SocketAddr) -> Option<TcpInfo> {
        let message = self.describe(local, peer)?;
        if u64::from(u32_at(&message, layout::INET_DIAG_MSG_INODE)?) != inode {
            return None;
        }
        let (_, info) = attributes(message.get(layout::INET_DIAG_MSG_SIZE..)?)
            .find(|(kind, _)| *kind == INET_DIAG_INFO)?;
        let time_at =
            |offset| u32_at(info, offset).map(|millis| Duration::from_millis(millis.into()));
        let segments_received = u32_at(info, layout::TCPI_DATA_SEGS_IN)?;
        Some(TcpInfo {
            has_unacknowledged: u32_at(info, layout::TCPI_UNACKED)? > 0,
            since_sent: time_at(layout::TCPI_LAST_DATA_SENT)?,
            since_received: time_at(layout::TCPI_LAST_DATA_RECV)?,
            since_acknowledged: time_at(layout::TCPI_LAST_ACK_RECV)?,
            bytes_received: bytes_at(info, layout::TCPI_BYTES_RECEIVED).map(u64::from_ne_bytes)?,
            segments_received,
            segments_sent: u32_at(info, layout::TCPI_DATA_SEGS_OUT)?,
            bare_acks_received: u32_at(info, layout::TCPI_SEGS_IN)?.wrapping_sub(segments_received),
        })
    }
}

/// Every Unix socket in our network namespace, by inode.
pub fn unix_sockets() -> Option<HashMap<u64, UnixSocket>> {
    const SHOW_NAME_AND_PEER: u32 = 0x1 | 0x4;
    const NAME: u16 = 0;
    const PEER: u16 = 2;
    const SHUTDOWN: u16 = 6;
    // struct unix_diag_req, with any state, any inode and no cookie.
    let request = [
        &[libc::AF_UNIX as u8, 0, 0, 0][..],
        &[0xff; 4],
        &[0; 4],
        &SHOW_NAME_AND_PEER.to_ne_bytes(),
        &[0xff; 8],
    ];
    let mut netlink = SocketDiagnostics::open()?;
    netlink.request(libc::NLM_F_DUMP, &request.concat())?;

    let (mut sockets, mut buffer) = (HashMap::new(), vec![0; 32 * 1024]);
    loop {
        let length = netlink.0.read(&mut buffer).ok()?;
        let mut messages = &buffer[..length];
        while let Some(size) = u32_at(messages, layout::NLMSG_LEN) {
            let message = messages.get(HEADER_SIZE..size as usize)?;
            if !describes_socket(messages) {
                // The list ends with an error number.
                return (u32_at(message, layout::NLMSGERR_ERROR)? == 0).then_some(sockets);
            }
            let rest = message.get(layout::UNIX_DIAG_MSG_SIZE..)?;
            let attribute = |wanted| attributes(rest).find(|it| it.0 == wanted).map(|it| it.1);
            let peer_inode = attribute(PEER).and_then(|value| u32_at(value, 0));
            let found = UnixSocket {
                peer_inode: peer_inode.unwrap_or(0).into(),
                is_unaccepted: peer_inode == Some(0) && attribute(SHUTDOWN) == Some(&[0]),
                name: attribute(NAME).unwrap_or_default().to_vec(),
            };
            sockets.insert(u32_at(message, layout::UNIX_DIAG_MSG_INODE)?.into(), found);
            messages = messages
                .get((size as usize).next_multiple_of(4)..)
                .unwrap_or_default();
        }
    }
}

/// Otherwise the netlink message is an error, or the end of a list.
fn describes_socket(header: &[u8]) -> bool {
    bytes_at(header, layout::NLMSG_TYPE) == Some(SOCK_DIAG_BY_FAMILY.to_ne_bytes())
}

fn bytes_at<const N: usize>(bytes: &[u8], offset: usize) -> Option<[u8; N]> {
    bytes.get(offset..)?.first_chunk().copied()
}

fn u32_at(bytes: &[u8], offset: usize) -> Option<u32> {
    bytes_at(bytes, offset).map(u32::from_ne_bytes)
}

/// Each netlink attribute's type and value.
fn attributes(mut bytes: &[u8]) -> impl Iterator<Item = (u16, &[u8])> {
    std::iter::from_fn(move || {
        let [a, b, c, d] = *bytes.first_chunk()?;
        let size = usize::from(u16::from_ne_bytes([a, b]));
        let value = bytes.get(4..size)?;
        bytes = bytes.get(size.next_multiple_of(4)..).unwrap_or_default();
        Some((u16::from_ne_bytes([c, d]), value))
    })
}
