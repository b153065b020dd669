//! What has become of the job's sockets once it is dead, and the backends behind them on this host.

use std::collections::HashMap;
use std::net::SocketAddr;
use std::os::fd::BorrowedFd;

use nix::sys::stat::fstat;
use nix::unistd::Pid;

use super::found::{DeadSockets, WatchedSocket};
use super::reader::open_tcp_sockets;
use crate::job::tree::Children;
use crate::sessions::evidence::{JobSessions, JobSocket, SocketAddress};
use crate::sys::{self, TcpSocket, UnixSocket};

/// The sockets that are open on this host, by inode.
struct Tables {
    tcp: HashMap<u64, TcpSocket>,
    unix: HashMap<u64, UnixSocket>,
}

/// A server whose processes we can see.
struct LocalServer {
    /// By the inode of each socket that they have open.
    backends: HashMap<u64, Pid>,
    socket_names: Vec<Vec<u8>>,
    ports: Vec<u16>,
}

impl DeadSockets {
    /// Call it after reading the server's sessions, so that the client of each is seen here if it
    /// lives.
    pub fn trace(&self, own_socket: BorrowedFd<'_>, own_backend: i32) -> JobSessions {
        self.trace_all(own_socket, own_backend, false)
    }

    /// For the sockets of a process that is still alive.
    pub fn trace_open(&self, own_socket: BorrowedFd<'_>, own_backend: i32) -> JobSessions {
        self.trace_all(own_socket, own_backend, true)
    }

    fn trace_all(
        &self,
        own_socket: BorrowedFd<'_>,
        own_backend: i32,
        is_alive: bool,
    ) -> JobSessions {
        let (tcp, unix) = (open_tcp_sockets(), sys::unix_sockets());
        let (knows_tcp, knows_unix) = (tcp.is_some(), unix.is_some());
        let tables = Tables {
            tcp: tcp.unwrap_or_default(),
            unix: unix.unwrap_or_default(),
        };
        let mut ends_at = HashMap::<SocketAddr, Vec<(SocketAddr, u64)>>::new();
        for (&inode, socket) in &tables.tcp {
            ends_at
                .entry(socket.local)
                .or_default()
                .push((socket.peer, inode));
        }
        let peers_of = |local| ends_at.get(&local).into_iter().flatten().copied();
        let server = LocalServer::find(&tables, own_socket, Pid::from_raw(own_backend));

        let trace = |(inode, seen): (&u64, &WatchedSocket)| -> Option<JobSocket> {
            let (mut socket, mut peer_inode) = (seen.socket.clone(), seen.peer_inode);
            // A connection that is open now is somebody else's: a daemon has it, the job inherited
            // it, or its port has been used again.
            match socket.address {
                _ if is_alive => {}
                SocketAddress::Unix { .. } if self.has_daemons && !knows_unix => return None,
                SocketAddress::Tcp { .. } if self.has_daemons && !knows_tcp => return None,
                SocketAddress::Unix { .. } if tables.unix.contains_key(inode) => return None,
                SocketAddress::Unix { .. } => {}
                SocketAddress::Tcp { local, peer } => {
                    if peers_of(local).any(|(other, _)| other == peer) {
                        return None;
                    }
                    socket.is_ambiguous =
                        peers_of(local).any(|(other, _)| other.port() == peer.port());
                    // The server may not have accepted it yet when it was read.
                    if peer_inode.is_none() && socket.is_recent {
                        peer_inode = peers_of(peer).find(|it| it.0 == local).map(|it| it.1);
                    }
                }
            }
            if let (Some(server), Some(inode)) = (&server, peer_inode) {
                socket.backend = server.backends.get(&inode).map(|pid| pid.as_raw());
                socket.is_traceable =
                    socket.backend.is_some() || server.listens_at(&socket.address);
            }
            Some(socket)
        };
        let sockets = self.by_inode.iter().filter_map(trace).collect();
        JobSessions {
            sockets,
            has_unread: self.has_unread,
            began_at: self.began_at,
            ended_at: self.ended_at,
        }
    }
}

impl LocalServer {
    /// They count as visible only if the process with our own backend's pid has the other end of
    /// our own socket.
    fn find(tables: &Tables, own_socket: BorrowedFd<'_>, own_backend: Pid) -> Option<Self> {
        let own_inode = fstat(own_socket).ok()?.st_ino;
        let is_own_peer = |inode: &u64| match (tables.tcp.get(&own_inode), tables.tcp.get(inode)) {
            (Some(ours), Some(theirs)) => (ours.local, ours.peer) == (theirs.peer, theirs.local),
            _ => tables
                .unix
                .get(&own_inode)
                .is_some_and(|ours| ours.peer_inode == *inode),
        };
        if !sys::process_sockets(own_backend)?.iter().any(is_own_peer) {
            return None;
        }

        let postmaster = sys::process(own_backend)?.parent;
        let listeners = sys::process_sockets(postmaster)?;
        let with_owner = |pid| {
            sys::process_sockets(pid)
                .into_iter()
                .flatten()
                .map(move |it| (it, pid))
        };
        Some(Self {
            backends: Children::new()
                .of(postmaster)
                .into_iter()
                .flat_map(with_owner)
                .collect(),
            socket_names: listeners
                .iter()
                .filter_map(|it| Some(tables.unix.get(it)?.name.clone()))
                .collect(),
            ports: listeners
                .iter()
                .filter_map(|it| Some(tables.tcp.get(it)?.local.port()))
                .collect(),
        })
    }

    fn listens_at(&self, address: &SocketAddress) -> bool {
        match address {
            SocketAddress::Unix { name, .. } => self.socket_names.contains(name),
            SocketAddress::Tcp { peer, .. } => self.ports.contains(&peer.port()),
        }
    }
}
