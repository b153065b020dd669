//! What the readings of a job's sockets have found.

use std::collections::HashMap;
use std::time::Duration;

use super::exchange::ExchangeHistory;
use crate::sessions::evidence::{JobEnd, JobSocket};
use crate::time::Moment;

/// What the readings have found.
#[derive(Clone, Default)]
pub struct Sockets {
    /// Those that may lead to a PostgreSQL server, by inode.
    pub by_inode: HashMap<u64, WatchedSocket>,
    /// When a socket or a process of the job last could not be read.
    pub unread_at: Option<Moment>,
    /// When the job was first about to get a signal.
    pub ending_since: Option<Moment>,
    pub period: Duration,
}

#[derive(Clone)]
pub struct WatchedSocket {
    pub socket: JobSocket,
    /// The other end, if that is on this host.
    pub peer_inode: Option<u64>,
    pub last_at: Moment,
    pub history: ExchangeHistory,
}

/// The sockets of a job that has ended.
#[derive(Clone)]
pub struct DeadSockets {
    pub end: JobEnd,
    /// Whether it has left processes running. Some of the sockets may be theirs, and still open.
    pub has_daemons: bool,
    pub by_inode: HashMap<u64, WatchedSocket>,
    pub has_unread: bool,
    pub began_at: Moment,
    pub ended_at: Moment,
}

impl DeadSockets {
    /// For a job whose sockets were not read.
    pub fn none() -> Self {
        let now = Moment::now();
        Self {
            end: JobEnd::Stopped,
            has_daemons: false,
            by_inode: HashMap::new(),
            has_unread: false,
            began_at: now,
            ended_at: now,
        }
    }

    /// Whether it is worth looking on the server.
    pub fn may_have_sessions(&self, is_tagged: bool) -> bool {
        let may_be_database = |seen: &WatchedSocket| {
            seen.socket.is_database || seen.socket.traffic.is_some_and(|it| it.has_logged_in)
        };
        (is_tagged && self.end != JobEnd::Succeeded)
            || (self.has_unread && self.end == JobEnd::Stopped)
            || self.by_inode.values().any(may_be_database)
    }
}
