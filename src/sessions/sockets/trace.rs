//! What has become of the job's sockets, and the backends behind them on this host. Each is looked
//! up by itself, so that an ordinary job's end costs no more on a crowded host.

use std::cell::LazyCell;
use std::collections::HashMap;
use std::os::fd::AsFd;

use nix::sys::stat::fstat;
use nix::unistd::Pid;

use crate::backend::transaction::Backend;
use crate::sessions::activity::Sessions;
use crate::sessions::evidence::{JobSockets, SocketAddress, SocketState};
use crate::sys::{self, TcpLookup, TcpState};

impl JobSockets {
    /// Call it after reading the server's sessions, so that the client of each is seen here if it
    /// lives.
    pub fn note_states(&mut self) {
        let (mut tcp, unix) = (TcpLookup::open(), LazyCell::new(sys::unix_sockets));
        for socket in &mut self.sockets {
            let state = match &socket.address {
                SocketAddress::Tcp { local, peer } => tcp.as_mut().map(|tcp| {
                    // The server may not have accepted it yet when it was read.
                    if socket.peer_inode.is_none() && socket.is_recent {
                        socket.peer_inode = tcp
                            .find(*peer, *local)
                            .map(|it| it.inode)
                            .filter(|&it| it != 0);
                    }
                    match tcp.find(*local, *peer) {
                        Some(found) if found.inode != 0 => SocketState::Open,
                        Some(found) if found.state == TcpState::ClosedHere => {
                            SocketState::HalfClosed
                        }
                        _ => SocketState::Closed,
                    }
                }),
                SocketAddress::Unix { .. } => unix.as_ref().map(|unix| match socket.peer_inode {
                    _ if unix.contains_key(&socket.inode) => SocketState::Open,
                    Some(peer) if unix.contains_key(&peer) => SocketState::HalfClosed,
                    _ => SocketState::Closed,
                }),
            };
            let unknown = if self.has_daemons {
                SocketState::Open
            } else {
                SocketState::Closed
            };
            socket.state = state.unwrap_or(unknown);
        }
    }

    /// Finds out where each socket leads.
    pub fn trace(&mut self, sessions: &Sessions, backend: &Backend) {
        let server_sockets = LazyCell::new(|| local_server_sockets(backend));
        let backends = LazyCell::new(|| backends_by_socket(sessions));
        let table = LazyCell::new(|| sys::tcp_sockets().unwrap_or_default());
        let is_cut_short = self.end.is_cut_short();
        for socket in &mut self.sockets {
            socket.has_locks_address = sessions.is_locks_address(&socket.address);
            let is_servers = |names: &Vec<Vec<u8>>| match &socket.address {
                SocketAddress::Tcp { peer, .. } => peer.port() == sessions.port,
                SocketAddress::Unix { name } => names.contains(name),
            };
            if let Some(inode) = socket.peer_inode
                && server_sockets.as_ref().is_some_and(is_servers)
            {
                socket.is_traceable = true;
                let is_gone = socket.state == SocketState::Closed && socket.traffic.is_none();
                socket.backend = if is_gone {
                    None
                } else {
                    backends.get(&inode).copied()
                };
            } else if let SocketAddress::Tcp { local, peer } = socket.address
                && sessions
                    .with_port_of(socket)
                    .any(|it| it.is_active || is_cut_short)
            {
                let mut others = table.iter().filter(|it| it.inode != 0 && it.peer != peer);
                socket.is_ambiguous =
                    others.any(|it| it.local == local && it.peer.port() == peer.port());
            }
        }
    }
}

fn backends_by_socket(sessions: &Sessions) -> HashMap<u64, i32> {
    let mut backends = HashMap::new();
    for pid in sessions.all.iter().map(|session| session.id.pid) {
        let inodes = sys::process_sockets(Pid::from_raw(pid)).unwrap_or_default();
        backends.extend(inodes.into_iter().map(|inode| (inode, pid)));
    }
    backends
}

/// The names of the server's Unix sockets, if we can see its processes. We can if the one with our
/// own backend's pid has the other end of our own socket.
fn local_server_sockets(backend: &Backend) -> Option<Vec<Vec<u8>>> {
    let own_backend = Pid::from_raw(backend.pid);
    let its_sockets = sys::process_sockets(own_backend)?;
    let unix = sys::unix_sockets().unwrap_or_default();
    let own_peer = match backend.connection.tcp_addresses() {
        Some((local, peer)) => TcpLookup::open()?.find(peer, local)?.inode,
        None => {
            unix.get(&fstat(backend.connection.socket().as_fd()).ok()?.st_ino)?
                .peer_inode
        }
    };
    if !its_sockets.contains(&own_peer) {
        return None;
    }
    let listeners = sys::process_sockets(sys::process(own_backend)?.parent)?;
    Some(
        listeners
            .iter()
            .filter_map(|it| Some(unix.get(it)?.name.clone()))
            .collect(),
    )
}
