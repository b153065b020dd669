//! What goes into the machine, and what comes out.

use std::process::ExitStatus;
use std::time::Duration;

use crate::job::command_line::DockerCommand;
use crate::job::programs::Program;
use crate::job::signals::{Received, Recipient};
use crate::lock::messages::{LockEvent, Release};
use crate::notice::Notice;
use crate::options::{JobKind, JobOptions, LockOptions};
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
    pub kind: JobKind,
    /// Whether a command shares the caller's process group, and so gets the terminal's signals.
    pub is_at_terminal: bool,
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
    /// The answer to [`Action::Pause`], with the programs that the job runs.
    Paused(Vec<Program>),
    /// The answer to [`Action::Freeze`], with how long that took.
    Frozen(Duration),
    /// The answer to [`Action::KillTree`], with the kinds of process that it found.
    Killed {
        clients: bool,
        others: bool,
    },
    /// Whether the job is known to be attached to a container, which no signal of ours reaches. That
    /// is looked for before each signal. `proxies` are the clients that would pass a signal on.
    Containers {
        any: bool,
        proxies: Vec<DockerCommand>,
    },
    /// A Docker client has ended, and its container cannot be followed.
    LostTrackOfContainer,
    /// Words for the processes that are left in the command's session, or none if none is.
    Steps(String),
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
    /// Send STOP to the whole tree, and read its sockets, which a signal may close.
    Freeze {
        read_timeout: Duration,
    },
    /// Send the stop signal to the Docker clients that pass it on, and continue only those.
    SignalClients,
    /// Send it to the rest of the frozen tree.
    SignalTree,
    KillTree {
        spares_clients: bool,
    },
    /// End what a failed command left running on the server, while its steps go on.
    EndCommandsSessions(JobEnd),
    /// End what the job left running on the server.
    /// It can come a second time, for a job that is no longer waited for.
    EndSessions {
        end: JobEnd,
        awaits_steps: bool,
    },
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

/// How the job's processes are to be kept between actions.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Keep {
    Running,
    Paused {
        spares_replication: bool,
    },
    /// For a stop signal that is yet to be sent.
    Frozen,
}
