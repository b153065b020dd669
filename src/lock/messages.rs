//! What passes between the monitor and a lock worker: orders one way, and events the other.

use std::fmt;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::sync::{Arc, OnceLock};

use crate::backend::transaction::ServerInfo;
use crate::key::set::LockSet;
use crate::list::blocker::Blocker;
use crate::nest::info::LockInfo;
use crate::notice::Notice;
use crate::outcome::Outcome;
use crate::record::own::OwnRows;
use crate::record::row::Ending;
use crate::sessions::evidence::{JobSockets, ServerClock};
use crate::time::Moment;

/// What a new worker does.
pub enum Task {
    /// `after_loss` says that an earlier worker of this process has lost the lock.
    Acquire { after_loss: bool },
    /// The first worker's connection has failed or gone silent.
    Reclaim(Box<OwnLock>),
}

#[derive(Clone)]
pub enum Order {
    /// Say who is in the way.
    Describe,
    /// To a worker that is reclaiming: the old connection will not answer again.
    ConnectionFailed,
    /// To one that has reclaimed: the monitor no longer uses the old connection.
    Adopt,
    /// Cancel the index builds on these sockets of a pg_repack's.
    CancelIndexBuilds(Arc<JobSockets>),
    /// End the sessions that the job has left on the server.
    EndSessions(Arc<JobSockets>),
    /// The same for a command whose steps go on. It is done first, and not answered.
    EndCommandsSessions(Arc<JobSockets>),
    /// Write the run's end. Any sessions are no longer waited for.
    RecordEnd(Ending),
    /// Let go of the lock, or stop waiting for it.
    Release(Release),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Release {
    /// Whether a job has run under the lock and is gone, which proves that every earlier job is
    /// gone too.
    pub after_job: bool,
    /// Name the next in line, who may then skip the start delay of `--survive`.
    pub hand_over: bool,
}

#[derive(Clone, Debug)]
pub enum LockEvent {
    /// Something to tell the user.
    Notice(Notice),
    /// The answer to [`Order::Describe`].
    Waiting(Progress),
    /// The lock is held, and the job cannot start yet. The time to wait no longer counts.
    Won,
    /// The job may start. The lock was held when a statement was sent at `sent_at`.
    Acquired {
        grant: Box<Grant>,
        sent_at: Moment,
        taken_at: Moment,
    },
    /// Outer holders have every lock that this run needs.
    Borrowed(Box<Grant>),
    /// The run has a row in the record, or is about to.
    Recorded,
    /// The row has its end, or never will.
    EndRecorded,
    /// The backend that holds the lock has answered a statement that was sent at this moment.
    Heartbeat {
        sent_at: Moment,
    },
    /// The connection has failed, for this reason.
    Disconnected(String),
    /// While reclaiming: a statement that was sent at this moment saw our old backend hold the
    /// lock.
    Confirmed {
        sent_at: Moment,
    },
    /// While reclaiming: no old backend of ours has the lock on the primary.
    Revoked,
    /// The lock is held on a new connection. With `was_kept`, the old one had it until then.
    Reclaimed {
        grant: Box<Grant>,
        sent_at: Moment,
        was_kept: bool,
    },
    /// While reclaiming: somebody else has the lock and does not give it back.
    Taken,
    /// While reclaiming: the lock's database has been dropped or closed, as this error says.
    DatabaseClosed(String),
    Evicted,
    /// Sessions are still being waited for. With `can_only_wait`, we may not end some of them.
    SessionsRemain {
        can_only_wait: bool,
    },
    SessionsEnded,
    /// The server will never let us look for them.
    SessionsOutOfReach,
    /// There will be no job, and the server holds nothing for us.
    GaveUp(Outcome),
    /// The server holds nothing for us any more.
    Released,
}

impl LockEvent {
    pub fn grant(&self) -> Option<&Grant> {
        match self {
            Self::Acquired { grant, .. }
            | Self::Reclaimed { grant, .. }
            | Self::Borrowed(grant) => Some(grant),
            _ => None,
        }
    }
}

#[derive(Clone, Debug)]
pub struct Progress {
    pub position: Option<usize>,
    pub location: String,
    pub blocker: Option<Box<Blocker>>,
}

/// A lock that is held, as the monitor needs to know it.
#[derive(Clone)]
pub struct Grant {
    pub server: ServerInfo,
    pub info: LockInfo,
    /// Absent when outer holders have everything.
    pub own: Option<OwnLock>,
    /// The outer holders keep their locks while these are open.
    pub outer_streams: Vec<Arc<UnixStream>>,
}

impl fmt::Debug for Grant {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.info.fmt(f)
    }
}

/// What it takes to keep a lock, and to take it back.
#[derive(Clone)]
pub struct OwnLock {
    /// The lock lasts while any copy of this is open. The simulation has none.
    pub socket: Option<Arc<OwnedFd>>,
    /// With the slot that was won.
    pub set: LockSet,
    pub info: LockInfo,
    pub rows: Arc<OwnRows>,
    pub backend: i32,
    /// The backend's start, once the first heartbeat has asked for it.
    pub started: Arc<OnceLock<String>>,
    /// The server's clock at the first heartbeat of all.
    pub clock: Arc<OnceLock<ServerClock>>,
    pub host_index: usize,
    pub taken_at: Moment,
}
