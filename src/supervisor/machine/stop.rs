//! Stopping a job: the freeze, the stop signal, and KILL after `--kill-after` or when the lease
//! demands it.

use std::time::Duration;

use super::events::Action;
use super::state::{Evidence, JobState, Machine, StopStep};
use crate::notice::{KillReason, Notice};
use crate::outcome::Outcome;
use crate::sessions::evidence::JobEnd;
use crate::time::Moment;

/// How long a frozen job may wait for its sockets to be read, which usually takes a millisecond.
pub const READ_BEFORE_SIGNAL: Duration = Duration::from_secs(2);
const READ_BEFORE_KILL: Duration = Duration::from_millis(100);
/// How often to poll a tree that is being stopped. Not all of it is our children.
const STOP_POLL: Duration = Duration::from_millis(10);
const CONTAINER_POLL: Duration = Duration::from_millis(100);
const KILL_WARNING_AFTER: Duration = Duration::from_secs(5);

impl Machine {
    pub(super) fn stop(&mut self, now: Moment, outcome: Outcome) {
        self.run.outcome = Some(outcome);
        self.job = JobState::Stopping {
            step: StopStep::NotBegun,
            next_poll: now,
        };
    }

    pub(super) fn on_frozen(&mut self, took: Duration) {
        if let JobState::Stopping {
            step: step @ StopStep::Freezing,
            ..
        } = &mut self.job
        {
            *step = StopStep::Frozen { took };
        }
    }

    pub(super) fn on_killed(&mut self, clients: bool, others: bool) {
        self.run.has_only_clients = !others;
        let any = others || (clients && self.run.has_killed_clients);
        if any && let Some(reason) = self.run.untold_kill.take() {
            self.report(Notice::Killed(reason));
        }
    }

    pub(super) fn keep_stopping(&mut self, now: Moment, step: StopStep, next_poll: Moment) {
        self.note_late_loss();
        let is_killing = matches!(step, StopStep::Killing { .. });
        let may_wait = self.may_wait_for_container(now);
        if (is_killing || self.run.tree_empty) && self.run.has_container && !may_wait {
            self.report_once(Notice::ContainerLeftRunning);
        }
        // A client that is root's, as under sudo, survives KILL.
        let has_given_up = self.run.has_killed_clients
            && self.run.has_only_clients
            && self.has_given_up_container(now);
        // Safeguard: the lock is kept while any process of the job lives.
        if !self.run.tree_empty && !has_given_up {
            return self.advance_stop(now, step, next_poll);
        }
        // Safeguard: so it is for a container.
        if self.run.has_container && may_wait {
            return self.advance_stop(now, step, next_poll);
        }
        self.report(Notice::JobStopped);
        if let Some(Evidence::ConnectionEndedAt(_)) = self.run.evidence
            && !self.has_told(&Notice::DatabaseClosed(String::new()))
        {
            let may_be_by_job = self.run.may_have_stopped_server;
            self.report(Notice::ServerStillDown { may_be_by_job });
        }
        self.end_sessions(now, JobEnd::Stopped, false);
    }

    fn advance_stop(&mut self, now: Moment, mut step: StopStep, mut next_poll: Moment) {
        let is_in_doubt = self.doubt(now).is_some();
        if let Some(reason) = self.reason_to_kill(now, step) {
            self.begin_killing(now, step, reason);
            (step, next_poll) = (StopStep::Killing { since: now }, now);
        }
        if matches!(step, StopStep::Frozen { .. }) && !is_in_doubt {
            self.signal_clients_first(now);
        }
        match step {
            StopStep::NotBegun if !is_in_doubt => {
                self.actions.push(Action::Freeze {
                    read_timeout: READ_BEFORE_SIGNAL,
                });
                step = StopStep::Freezing;
            }
            StopStep::Frozen { took }
                if !is_in_doubt
                    && self.has_time_to_wake(now, took)
                    && !self.lets_clients_go_first(now) =>
            {
                self.actions.push(Action::SignalTree);
                let grace_until = now + self.policy.lock.lease.kill_after;
                step = StopStep::Signalled { grace_until };
            }
            _ => {}
        }
        match step {
            StopStep::Killing { .. } if now < next_poll => {}
            StopStep::Killing { since } => (step, next_poll) = self.keep_killing(now, since),
            StopStep::Signalled { grace_until } => next_poll = grace_until.min(now + STOP_POLL),
            _ if is_in_doubt => next_poll = now + CONTAINER_POLL,
            _ => next_poll = now + STOP_POLL,
        }
        if let Some(deadline) = self.kill_deadline().filter(|&deadline| now < deadline) {
            next_poll = next_poll.min(deadline);
        }
        self.job = JobState::Stopping { step, next_poll };
    }

    /// Waking a big job and freezing it again takes longer than the first freeze did. If the lease
    /// leaves no time for that, the job stays frozen until a heartbeat is answered or KILL is due.
    fn has_time_to_wake(&self, now: Moment, freeze_took: Duration) -> bool {
        self.kill_deadline()
            .is_none_or(|deadline| now + 3 * freeze_took < deadline)
    }

    fn reason_to_kill(&self, now: Moment, step: StopStep) -> Option<KillReason> {
        let is_taken = self.doubt(now).is_some() && self.run.evidence == Some(Evidence::Taken);
        let has_given_up = self.run.has_container && self.has_given_up_container(now);
        match step {
            StopStep::Killing { .. } => None,
            _ if self.run.is_hurried || has_given_up => Some(KillReason::SecondSignal),
            _ if is_taken => Some(KillReason::Taken),
            StopStep::Signalled { grace_until } if grace_until <= now => Some(KillReason::Grace),
            _ if self.kill_deadline().is_some_and(|it| it <= now) => Some(KillReason::Lease),
            StopStep::Frozen { .. } if self.policy.job.stop_signal == Some(libc::SIGKILL) => {
                Some(KillReason::StopSignal)
            }
            _ => None,
        }
    }

    fn begin_killing(&mut self, now: Moment, step: StopStep, reason: KillReason) {
        self.run.untold_kill = Some(reason);
        let is_frozen = matches!(step, StopStep::Freezing | StopStep::Frozen { .. });
        if !is_frozen && self.kill_deadline().is_none_or(|deadline| now < deadline) {
            self.actions.push(Action::Freeze {
                read_timeout: READ_BEFORE_KILL,
            });
        }
    }

    /// Returns the step, and when it is next due.
    fn keep_killing(&mut self, now: Moment, since: Moment) -> (StopStep, Moment) {
        let spares_clients = self.may_wait_for_container(now);
        if spares_clients && self.run.has_container && self.run.has_only_clients {
            self.report_once(Notice::WaitingForContainer);
            return (StopStep::Killing { since: now }, now + CONTAINER_POLL);
        }
        self.run.has_killed_clients = !spares_clients;
        if self.has_given_up_container(now)
            && let Some(reason) = &mut self.run.untold_kill
        {
            *reason = KillReason::SecondSignal;
        }
        // Safeguard: the job gets KILL by the end of its grace, and of the lease.
        self.actions.push(Action::KillTree { spares_clients });
        let overdue = now.since(since);
        if overdue >= KILL_WARNING_AFTER {
            self.report_once(Notice::SurvivesKill);
        }
        let pause = (overdue / 4).clamp(STOP_POLL, Duration::from_secs(1));
        (StopStep::Killing { since }, now + pause)
    }

    /// The lock was lost while the job was being stopped for another reason.
    pub(super) fn note_late_loss(&mut self) {
        if let Some(reason) = self.run.loss.clone()
            && self.run.outcome.replace(Outcome::Lost) != Some(Outcome::Lost)
        {
            self.report(Notice::LostWhileStopping(reason));
        }
    }
}
