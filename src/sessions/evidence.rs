//! The evidence by which a job's sessions are found on the server.

use std::net::SocketAddr;
use std::time::Duration;

use super::sockets::exchange::{Exchange, ExchangeHistory};
use crate::time::Moment;

/// The kernel counts in ticks of up to 10 ms.
pub const TICK: Duration = Duration::from_millis(12);

/// How the job ended, which decides what is done about its sessions.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum JobEnd {
    /// By pglock, or by a signal that killed its command. Whatever may be its statement is cancelled
    /// or waited for.
    Stopped,
    /// Its status is one that timeout(1) or a shell gives for a step that was killed. Times count,
    /// but nothing is waited for on weak evidence.
    Interrupted,
    /// What is proved to be its statement is ended.
    Failed,
    /// That is waited for.
    Succeeded,
}

impl JobEnd {
    pub fn of_status(status: i32) -> Self {
        match status {
            0 => Self::Succeeded,
            // SIGPIPE, as from `| head`.
            141 => Self::Failed,
            124 | 129..=192 => Self::Interrupted,
            _ => Self::Failed,
        }
    }

    pub fn is_cut_short(self) -> bool {
        matches!(self, Self::Stopped | Self::Interrupted)
    }
}

#[derive(Clone)]
pub struct JobSockets {
    pub end: JobEnd,
    /// Those that may lead to a PostgreSQL server.
    pub sockets: Vec<JobSocket>,
    /// Whether the job may have had others, which could not be read.
    pub has_unread: bool,
    /// Whether it has left processes running. Some of the sockets may be theirs, and still open.
    pub has_daemons: bool,
    pub began_at: Moment,
    /// When it was first about to get a signal, or else its end.
    pub signalled_at: Moment,
    pub ended_at: Moment,
}

impl JobSockets {
    /// For a job whose sockets were not read.
    pub fn none() -> Self {
        Self {
            end: JobEnd::Stopped,
            sockets: Vec::new(),
            has_unread: false,
            has_daemons: false,
            began_at: Moment::now(),
            signalled_at: Moment::now(),
            ended_at: Moment::now(),
        }
    }

    /// Whether it is worth looking on the server. After an end of its own, only a job's connections
    /// to a database count.
    pub fn may_have_sessions(&self, is_tagged: bool) -> bool {
        let is_stopped = self.end == JobEnd::Stopped;
        let may_be_database = |it: &JobSocket| {
            it.is_database || (is_stopped && it.traffic.is_some_and(|it| it.has_logged_in))
        };
        (is_tagged && self.end != JobEnd::Succeeded)
            || (self.has_unread && is_stopped)
            || self.sockets.iter().any(may_be_database)
    }
}

/// A socket that one of the job's processes has had open.
#[derive(Clone, Default)]
pub struct JobSocket {
    pub inode: u64,
    pub address: SocketAddress,
    /// The other end, if that is on this host.
    pub peer_inode: Option<u64>,
    /// False if it could as well lead to another service.
    pub is_database: bool,
    /// What the readings tell of its life.
    pub opened_after: Moment,
    pub logged_in_by: Option<Moment>,
    pub last_open_at: Moment,
    pub closed_by: Option<Moment>,
    /// As of its last reading. The kernel keeps this only for TCP.
    pub traffic: Option<Traffic>,
    pub history: ExchangeHistory,
    /// Whether that reading came right before a signal, so that it has sent nothing since.
    pub was_read_frozen: bool,
    /// Whether it was still open in the last moments of the job.
    pub is_recent: bool,
    /// Whether it belongs to a step that a failed command has left.
    pub is_of_step: bool,

    // The rest is found out after the job.
    pub state: SocketState,
    /// When it was last seen to be half closed, well after the job's death.
    pub unnoticed_at: Option<Moment>,
    /// Whether more than one statement has fitted it. The one that is left may be a stranger's.
    pub has_had_rival: bool,
    /// Whether it leads where the lock's connection does, or to the server's Unix socket.
    pub has_locks_address: bool,
    /// Whether another client connects from the same address and port, to another address.
    pub is_ambiguous: bool,
    /// Whether it leads straight to the lock's server, whose processes are visible.
    pub is_traceable: bool,
    /// The backend at the other end, if it is traceable and the backend is still there.
    pub backend: Option<i32>,
}

#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub enum SocketState {
    /// It is somebody else's: a daemon has it, or its port has been used again.
    Open,
    /// The other end has not closed it. A backend does not read during a statement. Nor does
    /// PgBouncer read from a client in its queue, and it runs that client's statement later.
    HalfClosed,
    #[default]
    Closed,
}

#[derive(Clone, Copy, Debug)]
pub struct Traffic {
    pub sent_at: Moment,
    pub received_at: Moment,
    pub read_at: Moment,
    pub exchange: Exchange,
    /// Whether it has sent and received as much as a login to PostgreSQL and a statement take.
    pub has_logged_in: bool,
}

impl JobSocket {
    /// Whether it may have sent a statement, and the other end has not noticed the job's death.
    pub fn is_unnoticed(&self, end: JobEnd) -> bool {
        let may_await_answer = self.traffic.is_none_or(|traffic| {
            let may_have_sent_since = end.is_cut_short() && !self.was_read_frozen;
            traffic.has_logged_in && (traffic.exchange != Exchange::Answered || may_have_sent_since)
        });
        // Any other may lead to another server, which is no reason to keep an ordinary job waiting.
        let is_of_interest = self.has_locks_address
            || (end == JobEnd::Stopped
                && self.is_recent
                && self.is_database
                && self.traffic.is_some());
        self.state == SocketState::HalfClosed && may_await_answer && is_of_interest
    }
}

/// What the server's clock showed, in seconds since 1970, within a round trip that began at
/// `sent_at`.
#[derive(Clone, Copy, Debug)]
pub struct ServerClock {
    pub time: f64,
    pub sent_at: Moment,
    pub round_trip: Duration,
}

impl ServerClock {
    /// By how many seconds it has surely gained on ours, until this later reading.
    pub fn step(self, time: f64, sent_at: Moment, round_trip: Duration) -> f64 {
        let gained = time - self.time - sent_at.since(self.sent_at).as_secs_f64();
        gained - gained.clamp(-self.round_trip.as_secs_f64(), round_trip.as_secs_f64())
    }
}

#[derive(Clone)]
pub enum SocketAddress {
    Tcp {
        local: SocketAddr,
        peer: SocketAddr,
    },
    /// Connected to a Unix socket whose name is of the kind that PostgreSQL uses.
    Unix {
        name: Vec<u8>,
    },
}

impl Default for SocketAddress {
    fn default() -> Self {
        Self::Unix { name: Vec::new() }
    }
}
