//! One connection, with the two things that `postgres::Client` lacks: its socket, and deadlines.

use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd, RawFd};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use nix::sys::socket::{Shutdown, SockaddrStorage, getpeername, shutdown};
use nix::sys::stat::fstat;
use postgres::fallible_iterator::FallibleIterator;
use postgres::{Client, Config, SimpleQueryMessage, SimpleQueryRow};
use tokio::runtime::Handle;
use tokio::task::JoinHandle;

use super::tls_stream::{Connector, Handshake};
use super::{Fault, Trouble};
use crate::clock::Moment;
use crate::sys;

pub type Rows = Vec<SimpleQueryRow>;

pub struct Link {
    client: Client,
    socket: Socket,
    handshake: Handshake,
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

impl Link {
    /// Logs in. `vet` sees the connected socket before anything is sent over it.
    pub(super) fn open(
        config: &Config,
        handshake: Handshake,
        place: String,
        deadline: Option<Moment>,
        vet: impl Fn(BorrowedFd<'_>) -> Result<(), Trouble> + Send + 'static,
    ) -> Result<Self, Trouble> {
        let earlier: Vec<_> = named_sockets().iter().map(inode).collect();
        let found = Arc::new(OnceLock::new());
        let connected = {
            let found = Arc::clone(&found);
            move || {
                let copy = named_sockets().into_iter().find(|fd| !earlier.contains(&inode(fd)));
                let copy = copy.ok_or_else(|| Fault::Unreachable.because("connection closed"))?;
                vet(copy.as_fd())?;
                let socket = Socket { copy: Arc::new(copy), runtime: Handle::current() };
                found.get_or_init(|| (socket.cut_at(deadline), socket));
                Ok(())
            }
        };
        let connector = Connector { connected, handshake: handshake.clone() };
        let client = config.connect(connector).map_err(|error| explain(error, deadline))?;
        let (timer, socket) = found.get().expect("a connected client has run its connector");
        timer.iter().for_each(JoinHandle::abort);
        Ok(Self { client, socket: socket.clone(), handshake, place })
    }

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

    /// A way for another thread to cancel the running query.
    pub fn canceller(&self) -> impl Fn() + Send + 'static {
        let (token, handshake) = (self.client.cancel_token(), self.handshake.clone());
        move || {
            let _ = token
                .cancel_query(Connector { connected: || Ok(()), handshake: handshake.clone() });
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
