//! What goes into the machine, and what comes out.

use std::process::ExitStatus;

use crate::job::signals::{Received, Recipient};
use crate::lock::messages::{LockEvent, Release};
use crate::notice::Notice;
use crate::options::{JobOptions, LockOptions};
use crate::outcome::{Failure, Outcome};
use crate::sessions::evidence::JobEnd;
use crate::time::Moment;

/// What the options say about supervising.
#[derive(Clone, Debug)]
pub struct Policy {
    pub lock: LockOptions,
    pub job: JobOptions,
    /// The signals that pglock was started with ignored.
    pub ignored: Vec<i32>,
    pub work: WorkKind,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum WorkKind {
    /// At a terminal the command shares the caller's process group, and so gets the terminal's
    /// signals.
    Command { at_terminal: bool },
    /// `--hold`.
    Script,
}

#[derive(Clone, Debug)]
pub enum Event {
    Tick,
    Lock(LockEvent),
    /// When a server last answered, on any connection.
    ServerAnswered(Moment),
    OuterHolderLost,
    Signal(Received, Recipient),
    ParentDied,
    /// The parent has relayed every signal that it caught before [`Action::SyncWithParent`].
    ParentInSync,
    StartFailed(Failure),
    CommandExited(ExitStatus),
    /// Not one process of the job is left.
    TreeEmpty,
    /// Whether the job is known to have a Docker client, whose container no signal of ours reaches.
    Containers(bool),
    /// Whether any nested pglock is connected.
    NestedClients(bool),
    UnlockRequested,
    ScriptEnded,
}

#[derive(Clone, Debug)]
pub enum Action {
    /// Start a lock worker that waits for the lock, after the last one has lost it.
    AcquireAgain,
    /// Have a second worker take the lock back. The old connection stays open, and unless it is
    /// broken is still listened to.
    Reclaim {
        is_broken: bool,
    },
    /// The old connection has answered, so drop the second worker.
    StopReclaiming,
    /// Write the run's end, if it has a row. `started` says whether there was a job.
    RecordEnd {
        outcome: Outcome,
        started: bool,
        was_evicted: bool,
    },
    /// Let go of the lock, or stop waiting for it.
    Release(Release),
    /// Close every connection and the control socket.
    Disconnect,
    StartJob,
    /// Keep every process of the job stopped, until [`Action::Resume`].
    Pause,
    Resume,
    /// Signal the command alone.
    Forward(i32),
    /// The same, for a signal that may end it. CONT follows, in case it is stopped.
    AskToEnd(i32),
    /// Send the stop signal to the whole tree.
    StopTree,
    KillTree,
    /// End what the job left running on the server.
    /// It can come a second time, with `Failed` in place of `Succeeded`.
    EndSessions(JobEnd),
    /// Tell nested pglocks that the lock no longer covers them, and accept no more.
    DismissClients,
    SyncWithParent,
    Report(Notice),
    /// One round of waiting and running is over. `last` is false if a leader goes on to another.
    RunEnded {
        outcome: Outcome,
        last: bool,
    },
}
