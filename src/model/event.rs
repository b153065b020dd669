//! What the supervisor and its lock worker tell each other, and how a run can end.

use std::process::ExitStatus;

use super::time::Moment;

/// From the supervisor to the lock worker.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum LockCommand {
    /// Confirm the lock, and look for an earlier holder that wants it back.
    Check,
    /// The job is about to start, so leave the queue.
    Keep,
    /// Give the lock back to an earlier holder, and wait again.
    GiveBack,
    /// End the statements that earlier runs left under the key's tag.
    EndEarlierSessions,
    /// Let go of the lock, or stop waiting for it. `hand_over` names the next in line, who may then
    /// skip the start delay of `--survive`.
    Release { hand_over: bool },
}

/// From the lock worker to the supervisor.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum LockEvent {
    Acquired {
        sent_at: Moment,
        predecessor: Predecessor,
        /// Whether any session carries the tag of an earlier run that this one must end.
        earlier_sessions: bool,
    },
    /// Outer holders have every lock that this run needs.
    Borrowed,
    /// The server has answered a statement that was sent at this moment, and the lock was held.
    Heartbeat {
        sent_at: Moment,
    },
    /// The answer to [`LockCommand::Check`].
    Checked {
        sent_at: Moment,
        wanted_back: bool,
    },
    /// The last holder's release was announced only after we had won.
    ReleaseHeard,
    /// The connection has failed, for this reason.
    Disconnected(String),
    /// The lock is held again, on a new connection.
    Reclaimed {
        sent_at: Moment,
    },
    /// While reclaiming: somebody else has the lock and does not give it back.
    Taken,
    /// Sessions are still being waited for. `denied` says that our role may not end them.
    SessionsRemain {
        denied: bool,
    },
    SessionsEnded,
    /// The time to wait is over.
    Busy,
    Failed(Failure),
    /// The server holds nothing for us any more.
    Released,
}

/// What a winner knows of the lock's last holder.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Predecessor {
    /// It let go, it was no pglock, or we never waited behind it.
    Gone,
    /// It was a pglock, and announced no release.
    Silent,
    /// The server's queue granted the lock, with no look at whether anybody is taking it back.
    Unknown,
    /// Our own connection has just failed, and so may its have. It has until then to show up.
    MayReconnectBy(Moment),
    /// It let go under `--survive`, and left the key to us alone.
    HandedOver,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Failure {
    Usage,
    NoServer,
    Internal,
    CannotRun,
    NotFound,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Outcome {
    /// The command ended by itself, or `--hold` was released.
    Ran(ExitStatus),
    /// A signal ended the wait or the job.
    Stopped(ExitStatus),
    /// `--max-runtime` ran out.
    TimedOut,
    Lost,
    Busy,
    Failed(Failure),
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum LossReason {
    Disconnected(String),
    /// The lease is about to end.
    NoAnswer,
    /// The connection did not come back within the time of `--survive`.
    OutageTooLong,
    Taken,
    OuterHolderLost,
}
