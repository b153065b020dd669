//! Everything that there is to tell the user around a job. `report` puts it into words.

use std::time::Duration;

use crate::connecting::ConnectNotice;
use crate::list::blocker::Blocker;
use crate::list::entry::Entry;
use crate::outcome::LossReason;
use crate::record::row::{PastRun, Unfinished};
use crate::sessions::cleanup::CleanupNotice;

/// Why a job is paused.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Doubt {
    ConnectionEnded,
    Silence,
    Revoked,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum KillReason {
    /// `--kill-after` is up.
    Grace,
    Lease,
    Taken,
    SecondSignal,
    /// `--signal KILL`.
    StopSignal,
}

#[derive(Clone, Debug)]
pub enum Notice {
    // Connecting.
    Connecting(ConnectNotice),
    Retrying(String),
    /// Why there will be no lock.
    Error(String),
    PooledLeader,

    // Waiting.
    Queued {
        position: usize,
    },
    FewConnectionsLeft,
    Busy {
        location: String,
        blocker: Option<Box<Blocker>>,
        timed_out: bool,
    },
    NoAnswerInTime,
    FollowedProcessEnded,
    Delaying(Duration, Delay),
    /// A run recorded no end, and its lease has been waited out.
    FoundLost(Unfinished),
    /// This run has the same period, and is waited for.
    AwaitingRun(Box<PastRun>),
    AlreadyDone(Box<PastRun>),
    AlreadyFailed(Box<PastRun>),
    GivingBack,
    LostBeforeStart {
        reason: LossReason,
        waiting_again: bool,
    },

    // Holding.
    Locked,
    CommandEnded(std::process::ExitStatus),
    /// Another client is blocked on one of our keys.
    Blocking(Box<Entry>),
    ConnectionLost(LossReason),
    /// `survived` says that the job runs on.
    Reclaimed {
        survived: bool,
    },
    Paused(Doubt),
    /// Without `is_confirmed`, the lease is ending.
    Resumed {
        is_confirmed: bool,
        is_stopping: bool,
    },
    /// A request to end has to wait for the end of the pause.
    SignalHeld {
        signal: i32,
    },
    Lost {
        reason: LossReason,
        is_paused: bool,
    },
    /// The job has been stopped, and no server has answered since the lock's connection ended.
    ServerStillDown {
        may_be_by_job: bool,
    },
    LostWhileStopping(LossReason),
    LostAfterJob(LossReason),
    /// After a loss, another client got the lock before we could take it back.
    TakenBy(Option<Box<Entry>>),
    /// After a loss, the lock's database refused us with this error.
    DatabaseClosed(String),
    GivingUpHold {
        signal: i32,
    },
    MaxRuntimeReached(Duration),
    StillRunning {
        signal: i32,
    },
    Killed(KillReason),
    SurvivesKill,
    WaitingForContainer,
    ContainerNotPaused,
    /// The lock cannot be kept for it, or the user has ended the wait.
    ContainerLeftRunning,
    /// Its client has ended, and nothing else shows whether it runs.
    ContainerNotFollowed,
    JobStopped,

    // After the job.
    /// Both name the processes that a failed command has left in its session.
    WaitingForSteps(String),
    StepsLeft(String),
    Cleanup(CleanupNotice),
    /// The same before the job, of the sessions that earlier runs have left.
    EarlierCleanup(CleanupNotice),
    /// A plain run goes on with no row, for this reason.
    NotRecorded(String),
    EndNotRecorded(Option<String>),
    Released,
    ReleaseUnconfirmed(Option<String>),
}

/// What the start is waiting for.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Delay {
    /// `--lock-delay`.
    Requested,
    SilentHolder,
    Survive,
    YoungRecord,
    Unfinished(Unfinished),
}
