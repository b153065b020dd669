//! One connection, with the two things that `postgres::Client` lacks: its socket, and deadlines.

use std::io::{BufRead, BufReader};
use std::net::SocketAddr;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, OnceLock, Weak};
use std::time::Duration;

use nix::sys::socket::{Shutdown, shutdown};
use nix::unistd::Uid;
use postgres::error::Severity;
use postgres::fallible_iterator::FallibleIterator;
use postgres::{Client, Config, SimpleQueryMessage};
use tokio::runtime::Handle;
use tokio::task::JoinSet;

use super::error::{DbError, DbErrorKind};
use super::last_answer::note_answer;
use super::password_command::PasswordCommand;
use super::rows::{Answer, Row};
use super::settings::user_name;
use super::socket::{self, Address, Finder};
use super::tls_stream::{Connector, Handshake};
use crate::job::programs::Program;
use crate::sys;
use crate::time::Moment;

/// The crate's runtime and socket take this many, and it panics if it cannot have them.
const DESCRIPTORS_NEEDED: usize = 6;
const SIDE_CONNECT_TIMEOUT: Duration = Duration::from_secs(10);

pub struct Connection {
    client: Client,
    socket: Socket,
    was_warned: Arc<AtomicBool>,
    pub endpoint: Endpoint,
    pub on_stall: Option<OnStall>,
}

/// What to do when a query has gone unanswered for a time. The query goes on waiting.
#[derive(Clone)]
pub struct OnStall {
    pub after: Duration,
    /// The reference can be upgraded for as long as the query waits.
    pub act: Arc<dyn Fn(Weak<()>) + Send + Sync>,
}

/// Everything it takes to connect to one address in one way, and to do so again.
#[derive(Clone)]
pub struct Endpoint {
    pub(super) config: Config,
    pub(super) address: Address,
    pub(super) handshake: Handshake,
    pub(super) password_command: Option<Arc<PasswordCommand>>,
    /// The user that a server on a Unix socket must run as, for `requirepeer`.
    pub(super) peer: Option<String>,
    /// Its place in the list of hosts.
    pub host_index: usize,
    /// Database and host, for messages.
    pub location: String,
}

pub struct Notification {
    pub sender: i32,
    pub channel: String,
    pub payload: String,
}

pub enum Wake {
    Notified(Notification),
    Interrupted,
    Due,
}

/// A copy of the client's socket, and the runtime that runs whenever the client is waiting.
#[derive(Clone)]
struct Socket {
    copy: Arc<OwnedFd>,
    runtime: Handle,
}

impl Endpoint {
    pub fn open(&self, deadline: Option<Moment>) -> Result<Connection, DbError> {
        let mut config = self.config.clone();
        let Some(command) = &self.password_command else {
            return self.log_in(config, deadline);
        };
        let began = Moment::now();
        let password = command.password()?;
        config.password(&password.bytes);
        let connection = self.log_in(config, deadline.map(|deadline| deadline + began.elapsed()));
        if connection
            .as_ref()
            .is_err_and(|error| error.kind == DbErrorKind::Unreachable)
        {
            command.keep_unused(password);
        }
        connection
    }

    fn log_in(&self, mut config: Config, deadline: Option<Moment>) -> Result<Connection, DbError> {
        sys::reserve_descriptors(DESCRIPTORS_NEEDED)
            .map_err(|error| DbErrorKind::Declined.because(error))?;
        if let Some(deadline) = deadline {
            config.connect_timeout(deadline.remaining());
        }
        let (finder, _one_at_a_time) = Finder::prepare(&self.address, &mut config);
        let found = Arc::new(OnceLock::new());
        let connected = {
            let found = Arc::clone(&found);
            let peer = self.peer.clone().filter(|_| self.address.is_unix());
            move || {
                let copy = finder.find().ok_or_else(closed)?;
                if let Some(user) = &peer {
                    require_peer(copy.as_fd(), user)?;
                }
                let socket = Socket {
                    copy: Arc::new(copy),
                    runtime: Handle::current(),
                };
                found.get_or_init(|| (socket.shut_down_at(deadline), socket));
                Ok(())
            }
        };
        let was_warned = Arc::new(AtomicBool::new(false));
        let flag = Arc::clone(&was_warned);
        config.notice_callback(move |notice| {
            flag.fetch_or(notice.parsed_severity() == Some(Severity::Warning), Relaxed);
        });
        let connector = Connector {
            connected,
            handshake: self.handshake.clone(),
        };
        let client = config
            .connect(connector)
            .map_err(|error| explain(error, deadline))?;
        let (_timer, socket) = found
            .get()
            .expect("a connected client has run its connector");
        note_answer();
        Ok(Connection {
            client,
            socket: socket.clone(),
            was_warned,
            endpoint: self.clone(),
            on_stall: None,
        })
    }

    /// Runs statements on a connection of their own.
    pub fn query_once(&self, sql: &str, timeout: Duration) -> Result<Answer, DbError> {
        self.open(Some(Moment::after(SIDE_CONNECT_TIMEOUT)))?
            .query(sql, Some(Moment::after(timeout)))
    }
}

impl Connection {
    pub fn socket(&self) -> Arc<OwnedFd> {
        Arc::clone(&self.socket.copy)
    }

    /// Whether PostgreSQL itself, and no pooler, is seen to be at the other end of a Unix socket.
    pub fn leads_to_postgres(&self) -> bool {
        let is_postgres = |peer: sys::Peer| Program::of(peer.pid) == Program::Postgres;
        self.endpoint.address.is_unix()
            && sys::peer(self.socket.copy.as_fd()).is_ok_and(is_postgres)
    }

    /// Our address and the server's, over TCP.
    pub fn tcp_addresses(&self) -> Option<(SocketAddr, SocketAddr)> {
        socket::tcp_ends(self.socket.copy.as_raw_fd())
    }

    /// Runs statements in one round trip. A missed deadline ends the connection.
    pub fn query(&mut self, sql: &str, deadline: Option<Moment>) -> Result<Answer, DbError> {
        let mut timers = self.socket.shut_down_at(deadline);
        let waiting = Arc::new(());
        if let Some(OnStall { after, act }) = self.on_stall.clone() {
            let waiting = Arc::downgrade(&waiting);
            let stall = async move {
                tokio::time::sleep(after).await;
                act(waiting);
            };
            timers.spawn_on(stall, &self.socket.runtime);
        }
        self.was_warned.store(false, Relaxed);
        let messages = self
            .client
            .simple_query(sql)
            .map_err(|error| explain(error, deadline))?
            .into_iter();
        note_answer();
        let rows = messages.filter_map(|message| match message {
            SimpleQueryMessage::Row(row) => Some(Row(row)),
            _ => None,
        });
        Ok(Answer(rows.collect()))
    }

    /// Whether the answer to the last query came with a WARNING.
    pub fn was_warned(&self) -> bool {
        self.was_warned.load(Relaxed)
    }

    /// Runs a `COPY … TO STDOUT`, and passes on each line as it arrives.
    pub fn copy_out(
        &mut self,
        sql: &str,
        deadline: Option<Moment>,
        mut on_line: impl FnMut(&str),
    ) -> Result<(), DbError> {
        let _timer = self.socket.shut_down_at(deadline);
        let reader = self
            .client
            .copy_out(sql)
            .map_err(|error| explain(error, deadline))?;
        for line in BufReader::new(reader).lines() {
            let line = line.map_err(|error| match error.downcast::<postgres::Error>() {
                Ok(error) => explain(error, deadline),
                Err(error) => DbErrorKind::Unreachable.because(error),
            })?;
            on_line(&line);
        }
        Ok(())
    }

    /// A notification that came with an earlier answer.
    pub fn take_notification(&mut self) -> Result<Option<Notification>, DbError> {
        if self.client.notifications().is_empty() {
            Ok(None)
        } else {
            self.read_notification()
        }
    }

    fn read_notification(&mut self) -> Result<Option<Notification>, DbError> {
        // The untimed iterator would not let the runtime see that the socket is readable.
        let next = self
            .client
            .notifications()
            .timeout_iter(Duration::from_millis(1))
            .next()?;
        Ok(next.map(|it| Notification {
            sender: it.process_id(),
            channel: it.channel().to_owned(),
            payload: it.payload().to_owned(),
        }))
    }

    /// Sleeps until a notification comes, `interrupt` is readable or it is time. The end of the
    /// connection is an error, at once.
    pub fn idle(&mut self, interrupt: BorrowedFd<'_>, until: Moment) -> Result<Wake, DbError> {
        let mut readable = false;
        loop {
            let next = if readable {
                self.read_notification()
            } else {
                self.take_notification()
            };
            if let Some(notification) = next? {
                return Ok(Wake::Notified(notification));
            }
            if self.client.is_closed() {
                return Err(closed());
            }
            let ready = sys::wait_readable(
                &[interrupt, self.socket.copy.as_fd()],
                Some(until.remaining()),
            );
            readable = ready.contains(&self.socket.copy.as_raw_fd());
            if ready.contains(&interrupt.as_raw_fd()) {
                return Ok(Wake::Interrupted);
            }
            if until.has_passed() {
                return Ok(Wake::Due);
            }
        }
    }
}

impl Drop for Connection {
    /// The client sends a last message as it drops, and on a silent link it could wait for ever.
    fn drop(&mut self) {
        self.socket
            .shut_down_at(Some(Moment::after(Duration::from_secs(1))))
            .detach_all();
    }
}

impl Socket {
    /// Dropping the result calls it off.
    fn shut_down_at(&self, deadline: Option<Moment>) -> JoinSet<()> {
        let mut timers = JoinSet::new();
        if let Some(deadline) = deadline {
            let copy = Arc::clone(&self.copy);
            let timer = async move {
                tokio::time::sleep(deadline.remaining()).await;
                let _ = shutdown(copy.as_raw_fd(), Shutdown::Both);
            };
            timers.spawn_on(timer, &self.runtime);
        }
        timers
    }
}

fn closed() -> DbError {
    DbErrorKind::Unreachable.because("connection closed")
}

fn require_peer(socket: BorrowedFd<'_>, user: &str) -> Result<(), DbError> {
    match sys::peer(socket)
        .ok()
        .and_then(|peer| user_name(Uid::from_raw(peer.uid)))
    {
        Some(actual) if actual == user => Ok(()),
        actual => Err(DbErrorKind::Refused.because(format_args!(
            "requirepeer is {user}, but the server runs as {}",
            actual.as_deref().unwrap_or("an unknown user")
        ))),
    }
}

fn explain(error: postgres::Error, deadline: Option<Moment>) -> DbError {
    if deadline.is_some_and(Moment::has_passed) {
        DbErrorKind::Unreachable.because("timed out waiting for the server")
    } else {
        error.into()
    }
}
