//! Finding the socket of a `postgres::Client`, which the crate does not give out.
//!
//! The crate calls our code once, right after connecting. The socket is then looked for among the
//! process's descriptors, by something that no other connection has at that moment:
//!
//! - For TCP, a keepalive time that is different for each attempt.
//! - The crate sets no option on a Unix socket. So those connect one at a time, and each one that
//!   has been found is marked with `SO_KEEPALIVE`, which has no effect there.

use std::net::SocketAddr;
use std::os::fd::{AsFd, OwnedFd, RawFd};
use std::path::{Path, PathBuf};
use std::sync::atomic::AtomicU16;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Mutex, MutexGuard};
use std::time::Duration;

use libc::{IPPROTO_TCP, SO_KEEPALIVE, SOL_SOCKET};
use nix::sys::socket::{SockaddrStorage, UnixAddr, getpeername, getsockname};
use postgres::Config;

use crate::sys::{self, TCP_KEEPALIVE_IDLE};

/// Only a wait inside the server's own queue is ever quiet for this long.
const KEEPALIVE_IDLE_SECONDS: i32 = 120;

#[derive(Clone)]
pub enum Address {
    /// The socket's file.
    Unix(PathBuf),
    Tcp(SocketAddr),
}

impl Address {
    pub fn is_unix(&self) -> bool {
        matches!(self, Self::Unix(_))
    }
}

/// Recognises the socket of one attempt to connect.
pub struct Finder {
    address: Address,
    keepalive_idle: i32,
}

impl Finder {
    /// The guard has to be kept until the attempt has ended.
    pub fn prepare(
        address: &Address,
        config: &mut Config,
    ) -> (Self, Option<MutexGuard<'static, ()>>) {
        static ATTEMPTS: AtomicU16 = AtomicU16::new(0);
        static UNIX: Mutex<()> = Mutex::new(());
        let keepalive_idle =
            KEEPALIVE_IDLE_SECONDS + 1 + i32::from(ATTEMPTS.fetch_add(1, Relaxed) % 16384);
        config.keepalives_idle(Duration::from_secs(keepalive_idle as u64));
        let guard = address.is_unix().then(|| UNIX.lock().unwrap());
        (
            Self {
                address: address.clone(),
                keepalive_idle,
            },
            guard,
        )
    }

    /// A copy of the socket, unless the server has closed it already.
    pub fn find(&self) -> Option<OwnedFd> {
        let socket = sys::find_descriptor(|fd| self.matches(fd))?;
        let (level, name, value) = match self.address {
            Address::Unix(_) => (SOL_SOCKET, SO_KEEPALIVE, 1),
            Address::Tcp(_) => (IPPROTO_TCP, TCP_KEEPALIVE_IDLE, KEEPALIVE_IDLE_SECONDS),
        };
        sys::set_socket_option(socket.as_fd(), level, name, value).ok()?;
        Some(socket)
    }

    fn matches(&self, fd: RawFd) -> bool {
        match &self.address {
            Address::Tcp(address) => {
                sys::socket_option(fd, IPPROTO_TCP, TCP_KEEPALIVE_IDLE) == Some(self.keepalive_idle)
                    && tcp_peer(fd).is_some_and(|peer| peer.port() == address.port())
            }
            Address::Unix(file) => {
                sys::socket_option(fd, SOL_SOCKET, SO_KEEPALIVE) == Some(0)
                    && getpeername::<UnixAddr>(fd).is_ok_and(|peer| leads_to(&peer, file))
            }
        }
    }
}

/// The peer's name is the one that the server bound, which links and mounts can make differ from
/// ours. An unnamed peer has no length on Linux, and a name of zeroes on macOS.
fn leads_to(peer: &UnixAddr, file: &Path) -> bool {
    peer.to_string().contains(".s.PGSQL.")
        || peer.path().and_then(Path::file_name).is_some_and(|bound| {
            file.canonicalize()
                .is_ok_and(|target| target.file_name() == Some(bound))
        })
}

fn tcp_peer(fd: RawFd) -> Option<SocketAddr> {
    to_std(getpeername(fd).ok()?)
}

/// The socket's own address and its peer's, over TCP.
pub fn tcp_ends(fd: RawFd) -> Option<(SocketAddr, SocketAddr)> {
    to_std(getsockname(fd).ok()?).zip(tcp_peer(fd))
}

fn to_std(address: SockaddrStorage) -> Option<SocketAddr> {
    let v4 = address
        .as_sockaddr_in()
        .map(|it| SocketAddr::new(it.ip().into(), it.port()));
    v4.or_else(|| {
        address
            .as_sockaddr_in6()
            .map(|it| SocketAddr::new(it.ip().to_canonical(), it.port()))
    })
}
