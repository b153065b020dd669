//! The evidence by which a job's sessions are found on the server.

use std::net::SocketAddr;
use std::time::Duration;

use crate::time::Moment;

/// How the job ended, which decides what is done about its sessions.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum JobEnd {
    /// It was cut short. Whatever may be its statement is cancelled or waited for.
    Stopped,
    /// The command failed by itself. Nothing is waited for on weak evidence.
    Failed,
    /// Nothing is cancelled, and only what is proved to be the job's is waited for.
    Succeeded,
}

#[derive(Clone, Debug)]
pub struct JobSessions {
    pub sockets: Vec<JobSocket>,
    /// Whether the job may have had others, which could not be read.
    pub has_unread: bool,
    pub began_at: Moment,
    /// When its last process was seen to be gone.
    pub ended_at: Moment,
}

/// A socket that one of the job's processes had open, and that nobody has open now.
#[derive(Clone, Debug)]
pub struct JobSocket {
    pub address: SocketAddress,
    /// False if it could as well lead to another service.
    pub is_database: bool,
    /// What the readings tell of its life.
    pub opened_after: Moment,
    pub logged_in_by: Option<Moment>,
    pub closed_by: Option<Moment>,
    /// As of its last reading. The kernel keeps this only for TCP.
    pub traffic: Option<Traffic>,
    /// Whether that reading came right before a signal, so that it has sent nothing since.
    pub was_read_frozen: bool,
    /// When its other end was last seen to be still open, well after the job's death.
    pub unnoticed_at: Option<Moment>,
    /// Whether more than one statement has fitted it. The one that is left may be a stranger's.
    pub has_had_rival: bool,
    /// Whether it was still open in the last moments of the job.
    pub is_recent: bool,
    /// Whether another client connects from the same address and port, to another address.
    pub is_ambiguous: bool,
    /// Whether it leads straight to the lock's server, whose processes are visible.
    pub is_traceable: bool,
    /// The backend at the other end, if it is traceable and the backend is still there.
    pub backend: Option<i32>,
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

/// Whether a socket has received anything since it last sent.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Exchange {
    Awaited,
    Answered,
    /// Most likely awaited. That is reason to wait for a statement, and not to cancel it.
    Unclear,
}

impl JobSocket {
    pub fn new(address: SocketAddress, is_database: bool, opened_after: Moment) -> Self {
        Self {
            address,
            is_database,
            opened_after,
            logged_in_by: None,
            closed_by: None,
            traffic: None,
            was_read_frozen: false,
            unnoticed_at: None,
            has_had_rival: false,
            is_recent: false,
            is_ambiguous: false,
            is_traceable: false,
            backend: None,
        }
    }

    /// Whether it may have sent a statement that has had no answer.
    pub fn may_await_answer(&self) -> bool {
        self.traffic.is_none_or(|traffic| {
            traffic.has_logged_in
                && (traffic.exchange != Exchange::Answered || !self.was_read_frozen)
        })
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

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum SocketAddress {
    Tcp {
        local: SocketAddr,
        peer: SocketAddr,
    },
    /// Connected to a Unix socket whose name is of the kind that PostgreSQL uses.
    Unix {
        name: Vec<u8>,
        peer_inode: u64,
    },
}
