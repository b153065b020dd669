//! One connection, with the two things that `postgres::Client` lacks: its socket, and deadlines.

use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd, RawFd};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use nix::sys::socket::{Shutdown, SockaddrStorage, getpeername, shutdown};
use nix::sys::stat::fstat;
use nix::unistd::Uid;
use postgres::fallible_iterator::FallibleIterator;
use postgres::{Client, Config, SimpleQueryMessage, SimpleQueryRow};
use tokio::runtime::Handle;
use tokio::task::JoinHandle;

use super::settings::user_name;
use super::tls_stream::{Connector, Handshake};
use super::{Fault, Trouble};
use crate::clock::Moment;
use crate::sys;

pub type Rows = Vec<SimpleQueryRow>;

pub struct Link {
    client: Client,
    socket: Socket,
    pub login: Login,
}

/// Everything it takes to connect to one address in one way, and to do so again.
#[derive(Clone)]
pub struct Login {
    pub(super) config: Config,
    pub(super) handshake: Handshake,
    /// The user that the server must run as, for `requirepeer`.
    pub(super) peer: Option<String>,
    /// Database and host, for messages.
    pub place: String,
}

pub enum Wake {
    Notified(String),
    Rung,
    Due,
}

/// A copy of the client's socket, and the runtime that runs whenever the client is waiting.
#[derive(Clone)]
struct Socket {
    copy: Arc<OwnedFd>,
    runtime: Handle,
}

impl Login {
    pub fn open(&self, deadline: Option<Moment>) -> Result<Link, Trouble> {
        let earlier: Vec<_> = named_sockets().iter().map(inode).collect();
        let found = Arc::new(OnceLock::new());
        let connected = {
            let (found, peer) = (Arc::clone(&found), self.peer.clone());
            move || {
                let copy = named_sockets().into_iter().find(|fd| !earlier.contains(&inode(fd)));
                let copy = copy.ok_or_else(|| Fault::Unreachable.because("connection closed"))?;
                peer.iter().try_for_each(|user| require_peer(copy.as_fd(), user))?;
                let socket = Socket { copy: Arc::new(copy), runtime: Handle::current() };
                found.get_or_init(|| (socket.cut_at(deadline), socket));
                Ok(())
            }
        };
        let connector = Connector { connected, handshake: self.handshake.clone() };
        let client = self.config.connect(connector).map_err(|error| explain(error, deadline))?;
        let (timer, socket) = found.get().expect("a connected client has run its connector");
        timer.iter().for_each(JoinHandle::abort);
        Ok(Link { client, socket: socket.clone(), login: self.clone() })
    }

    /// Runs one statement on a connection of its own.
    pub fn ask(&self, sql: &str, patience: Duration) -> Result<Rows, Trouble> {
        let mut link = self.open(Some(Moment::after(Duration::from_secs(10))))?;
        Ok(link.query(sql, Some(Moment::after(patience)))?.pop().unwrap_or_default())
    }
}

impl Link {
    pub fn socket(&self) -> Arc<OwnedFd> {
        Arc::clone(&self.socket.copy)
    }

    /// Runs statements in one round trip, and returns the rows of each `SELECT`.
    /// A missed deadline ends the connection.
    pub fn query(&mut self, sql: &str, deadline: Option<Moment>) -> Result<Vec<Rows>, Trouble> {
        let timer = self.socket.cut_at(deadline);
        let answer = self.client.simple_query(sql);
        timer.iter().for_each(JoinHandle::abort);
        let mut results = Vec::<Rows>::new();
        for message in answer.map_err(|error| explain(error, deadline))? {
            match (message, results.last_mut()) {
                (SimpleQueryMessage::RowDescription(_), _) => results.push(Rows::new()),
                (SimpleQueryMessage::Row(row), Some(rows)) => rows.push(row),
                _ => {}
            }
        }
        Ok(results)
    }

    /// Sleeps until a notification comes, `bell` is readable or it is time. The end of the
    /// connection is an error, at once.
    pub fn idle(&mut self, bell: BorrowedFd<'_>, until: Moment) -> Result<Wake, Trouble> {
        let mut readable = false;
        loop {
            if readable || !self.client.notifications().is_empty() {
                // The untimed iterator would not let the runtime see that the socket is readable.
                let moment = Duration::from_millis(1);
                if let Some(notification) =
                    self.client.notifications().timeout_iter(moment).next()?
                {
                    return Ok(Wake::Notified(notification.payload().to_owned()));
                }
            }
            if self.client.is_closed() {
                return Err(Fault::Unreachable.because("connection closed"));
            }
            let ready =
                sys::wait_readable(&[bell, self.socket.copy.as_fd()], Some(until.remaining()));
            readable = ready.contains(&self.socket.copy.as_raw_fd());
            if ready.contains(&bell.as_raw_fd()) {
                return Ok(Wake::Rung);
            }
            if until.has_passed() {
                return Ok(Wake::Due);
            }
        }
    }
}

impl Drop for Link {
    /// The client says goodbye as it drops, and on a silent link it could wait for ever.
    fn drop(&mut self) {
        self.socket.cut_at(Some(Moment::after(Duration::from_secs(1))));
    }
}

impl Socket {
    fn cut_at(&self, deadline: Option<Moment>) -> Option<JoinHandle<()>> {
        let (deadline, copy) = (deadline?, Arc::clone(&self.copy));
        Some(self.runtime.spawn(async move {
            tokio::time::sleep(deadline.remaining()).await;
            let _ = shutdown(copy.as_raw_fd(), Shutdown::Both);
        }))
    }
}

fn require_peer(socket: BorrowedFd<'_>, user: &str) -> Result<(), Trouble> {
    match sys::peer(socket).ok().and_then(|peer| user_name(Uid::from_raw(peer.uid))) {
        Some(actual) if actual == user => Ok(()),
        actual => Err(Fault::Refused.because(format_args!(
            "requirepeer is {user}, but the server runs as {}",
            actual.as_deref().unwrap_or("an unknown user")
        ))),
    }
}

fn explain(error: postgres::Error, deadline: Option<Moment>) -> Trouble {
    if deadline.is_some_and(Moment::has_passed) {
        Fault::Unreachable.because("timed out waiting for the server")
    } else {
        error.into()
    }
}

/// The sockets that are connected to an address, as opposed to socket pairs and other files.
/// Only one thread connects at a time, so the one that is new after connecting is the client's.
fn named_sockets() -> Vec<OwnedFd> {
    sys::copy_descriptors(|fd: RawFd| {
        getpeername::<SockaddrStorage>(fd)
            .is_ok_and(|peer| peer.as_unix_addr().is_none_or(|unix| unix.path_len() > 0))
    })
}

fn inode(socket: &OwnedFd) -> Option<libc::ino_t> {
    fstat(socket).ok().map(|status| status.st_ino)
}
