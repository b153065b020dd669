//! All that the machine remembers.

use std::mem::{Discriminant, discriminant};
use std::process::ExitStatus;
use std::time::Duration;

use super::events::{Action, Policy};
use crate::job::command_line::DockerCommand;
use crate::job::signals::{Recipient, RequestsToEnd};
use crate::notice::{KillReason, Notice};
use crate::outcome::{LossReason, Outcome};
use crate::sessions::evidence::JobEnd;
use crate::time::Moment;

pub struct Machine {
    pub(super) policy: Policy,
    pub(super) lock: Lock,
    pub(super) job: JobState,
    pub(super) run: Run,
    /// The signal that asked pglock to end, or KILL if its parent has died. It is never cleared.
    pub(super) shutdown: Option<i32>,
    pub(super) requests_to_end: RequestsToEnd,
    pub(super) script_ended: bool,
    pub(super) syncs_unanswered: u32,
    pub(super) last_answer_at: Option<Moment>,
    pub(super) last_tick_at: Moment,
    /// Whether the lock has ever been won. From then on the worker keeps to `-w` by itself.
    pub(super) has_won: bool,
    /// The signals that only one of the two processes has seen so far.
    pub(super) recent_signals: Vec<(i32, Recipient, Moment)>,
    pub(super) actions: Vec<Action>,
}

/// What is known of the current round of waiting and running.
#[derive(Default)]
pub(super) struct Run {
    pub(super) taken_at: Option<Moment>,
    /// When the last statement was sent that found the lock held. The lease counts from there: the
    /// server's timer started no earlier, so our count can only be early.
    pub(super) last_ack_sent_at: Moment,
    /// The end of `--max-runtime`.
    pub(super) runs_until: Option<Moment>,
    /// Why the lock can no longer be relied on. Taking it back does not clear this.
    pub(super) loss: Option<LossReason>,
    /// Whether it was taken back after the lease. Another job may have started in between, and may
    /// still be running.
    pub(super) was_reclaimed_late: bool,
    /// `None` until the lock is held, and for one that is borrowed.
    pub(super) evidence: Option<Evidence>,
    pub(super) is_paused: bool,
    /// The signals for the command, which wait while it is paused.
    pub(super) held_signals: Vec<Action>,
    /// When a signal first asked to end during this pause.
    pub(super) asked_in_pause_at: Option<Moment>,
    /// A signal has asked that nothing be waited for that need not be.
    pub(super) is_hurried: bool,
    /// Why the job gets KILL, until the user has been told.
    pub(super) untold_kill: Option<KillReason>,
    /// Whether the job was running a program that stops servers when it was paused.
    pub(super) may_have_stopped_server: bool,
    pub(super) outcome: Option<Outcome>,
    /// Whether to wait for the lock again afterwards, unless asked to end.
    pub(super) repeat: bool,
    /// Whether the job started, which proves that every earlier job is gone.
    pub(super) started: bool,
    /// Whether it has a row in the record that has no end yet.
    pub(super) is_unfinished: bool,
    /// When to stop trying to write that end.
    pub(super) end_deadline: Option<Moment>,
    /// When to say that the command has outlasted a request to end.
    pub(super) remind_at: Option<Moment>,
    pub(super) tree_empty: bool,
    pub(super) has_container: bool,
    pub(super) proxies: Vec<DockerCommand>,
    /// When the Docker clients got the stop signal, ahead of the rest.
    pub(super) clients_signalled_at: Option<Moment>,
    /// Whether the last KILL found no process but Docker clients.
    pub(super) has_only_clients: bool,
    pub(super) has_killed_clients: bool,
    /// Set by a repeated signal.
    pub(super) give_up_container_at: Option<Moment>,
    /// The kinds of notice that are given only once, and have been.
    pub(super) told: Vec<Discriminant<Notice>>,
    /// The wait for steps counts from here, however often a nested pglock interrupts it.
    pub(super) failed_at: Option<Moment>,
    /// `None` until the first look.
    pub(super) steps: Option<String>,
    pub(super) nested_clients: bool,
    pub(super) unlock_requested: bool,
}

#[derive(Clone, Copy, Debug)]
pub(super) enum Lock {
    /// A worker is waiting for it, or for an earlier job to be over.
    Acquiring,
    Held,
    /// Outer holders have all of it.
    Borrowed,
    /// The connection is broken or silent, and a second worker is after the lock.
    Reclaiming {
        is_broken: bool,
    },
    Releasing {
        give_up_at: Moment,
        was_held: bool,
        /// Whether a new connection is releasing the lock too, beside an old one that is silent.
        has_two_connections: bool,
    },
    Released,
}

#[derive(Clone, Copy, Debug)]
pub(super) enum JobState {
    NotStarted,
    Running {
        /// Until the parent is in sync, a signal from the terminal may be older than the command.
        in_sync: bool,
    },
    /// The command has ended, and its descendants may not have.
    Exited {
        status: ExitStatus,
        sync: ParentSync,
    },
    /// The command has failed, and may have left steps running.
    AwaitingSteps {
        status: ExitStatus,
    },
    Stopping {
        step: StopStep,
        next_poll: Moment,
    },
    EndingSessions(SessionWait),
    Gone,
}

/// A Ctrl-C that ended the command may still be on its way through the parent.
#[derive(Clone, Copy, Debug)]
pub(super) enum ParentSync {
    NotAsked,
    Until(Moment),
    Done,
}

#[derive(Clone, Copy, Debug)]
pub(super) enum StopStep {
    /// A stop waits while the lock is in doubt.
    NotBegun,
    Freezing,
    Frozen {
        took: Duration,
    },
    Signalled {
        grace_until: Moment,
    },
    Killing {
        since: Moment,
    },
}

#[derive(Clone, Copy, Debug)]
pub(super) struct SessionWait {
    pub(super) end: JobEnd,
    /// Whether the statements of steps that are still running are waited for too.
    pub(super) awaits_steps: bool,
    /// Whether anything speaks for the job having left a statement.
    pub(super) may_have_sql: bool,
    pub(super) last_news_at: Moment,
    /// Whether the user has been told of a wait, and how to end it.
    pub(super) can_only_wait: bool,
    /// Set by a repeated signal.
    pub(super) give_up_at: Option<Moment>,
}

/// The latest news of whether the lock is ours.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Evidence {
    /// A statement that was sent at this moment found it held.
    ConfirmedAt(Moment),
    ConnectionEndedAt(Moment),
    /// Another client has the key, and may yet give it back.
    Revoked,
    /// Another client has kept the key. The job never runs again.
    Taken,
}

impl Machine {
    /// A lock worker is expected to be waiting for the lock.
    pub fn new(policy: Policy) -> Self {
        Self {
            policy,
            lock: Lock::Acquiring,
            job: JobState::NotStarted,
            run: Run::default(),
            shutdown: None,
            requests_to_end: RequestsToEnd::default(),
            script_ended: false,
            syncs_unanswered: 0,
            last_answer_at: None,
            last_tick_at: Moment(Duration::ZERO),
            has_won: false,
            recent_signals: Vec::new(),
            actions: Vec::new(),
        }
    }

    pub(super) fn has_told(&self, notice: &Notice) -> bool {
        self.run.told.contains(&discriminant(notice))
    }

    pub(super) fn report_once(&mut self, notice: Notice) {
        if !self.has_told(&notice) {
            self.run.told.push(discriminant(&notice));
            self.report(notice);
        }
    }

    pub(super) fn report(&mut self, notice: Notice) {
        self.actions.push(Action::Report(notice));
    }
}

pub(super) fn earliest<const N: usize>(deadlines: [Option<Moment>; N]) -> Option<Moment> {
    deadlines.into_iter().flatten().min()
}
