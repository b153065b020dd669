//! The backends of a server on this host, by the sockets that they have open.

use std::collections::HashMap;
use std::os::fd::BorrowedFd;

use nix::sys::stat::fstat;
use nix::unistd::Pid;

use crate::model::session::SocketAddress;
use crate::sys::{self, TcpSocket};

/// A server whose processes we can see.
pub struct LocalServer {
    /// By the inode of each socket that they have open.
    pub backends: HashMap<u64, Pid>,
    socket_names: Vec<Vec<u8>>,
    ports: Vec<u16>,
}

impl LocalServer {
    /// They count as visible only if the process with our own backend's pid has the other end of our
    /// own socket.
    pub fn find(own_socket: BorrowedFd<'_>, own_backend: Pid) -> Option<Self> {
        let of_backend =
            Some(sys::process_sockets(own_backend)).filter(|sockets| !sockets.is_empty())?;
        let (own_inode, table) = (fstat(own_socket).ok()?.st_ino, sys::tcp_sockets());
        let in_table = |inode| table.iter().find(|socket| socket.inode == inode);
        let own_peer = sys::unix_socket(own_inode).map(|socket| socket.peer_inode);
        of_backend
            .contains(&own_peer.or_else(|| tcp_peer(&table, in_table(own_inode)?))?)
            .then_some(())?;

        let postmaster = sys::process(own_backend)?.parent;
        let listeners = sys::process_sockets(postmaster);
        let siblings = sys::processes()?.into_iter().filter(|process| process.parent == postmaster);
        Some(Self {
            backends: siblings.flat_map(|process| with_owner(process.pid)).collect(),
            socket_names: listeners
                .iter()
                .filter_map(|&inode| Some(sys::unix_socket(inode)?.name))
                .collect(),
            ports: listeners
                .iter()
                .filter_map(|&inode| Some(in_table(inode)?.local.port()))
                .collect(),
        })
    }

    pub fn listens_at(&self, address: &SocketAddress) -> bool {
        match address {
            SocketAddress::Unix(name) => self.socket_names.contains(name),
            SocketAddress::Tcp { peer, .. } => self.ports.contains(&peer.port()),
        }
    }
}

/// The inode of the other end, which is 0 until the connection is accepted.
pub fn tcp_peer(table: &[TcpSocket], socket: &TcpSocket) -> Option<u64> {
    table.iter().find(|it| (it.local, it.peer) == (socket.peer, socket.local)).map(|it| it.inode)
}

/// Each of the process's sockets, with its pid.
pub fn with_owner(pid: Pid) -> impl Iterator<Item = (u64, Pid)> {
    sys::process_sockets(pid).into_iter().map(move |inode| (inode, pid))
}
