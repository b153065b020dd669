//! The job's states: starting it, watching it, and making sure that nothing of it is left.

use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;
use std::time::Duration;

use super::containers::CONTAINER_POLL;
use super::events::{Action, WorkKind};
use super::state::{Evidence, JobState, Machine, ParentSync, Stopping};
use crate::notice::Notice;
use crate::outcome::{Failure, LossReason, Outcome};
use crate::sessions::evidence::JobEnd;
use crate::time::Moment;

/// How long to wait for the parent to relay its signals. It may be stopped.
const SYNC_TIMEOUT: Duration = Duration::from_secs(1);
/// How often to poll a tree that is being stopped. Not all of it is our children.
const STOP_POLL: Duration = Duration::from_millis(10);
const KILL_WARNING_AFTER: Duration = Duration::from_secs(5);

impl Machine {
    pub(super) fn advance_job(&mut self, now: Moment) {
        match self.job {
            JobState::NotStarted => self.consider_starting(now),
            JobState::Running { .. } if self.policy.work == WorkKind::Script => {
                self.watch_script(now)
            }
            JobState::Running { .. } => self.watch_command(now),
            JobState::Exited { status, sync } => self.watch_descendants(now, status, sync),
            JobState::Stopping(_) | JobState::EndingSessions(_) | JobState::Gone => {}
        }
        if let JobState::Stopping(stopping) = self.job {
            self.keep_stopping(now, stopping);
        }
        if let JobState::EndingSessions(wait) = self.job {
            self.watch_sessions(now, wait);
        }
    }

    fn consider_starting(&mut self, now: Moment) {
        // Safeguard: no job starts after a request to end.
        if let Some(signal) = self.shutdown {
            self.run.outcome = Some(Outcome::Stopped(ExitStatus::from_raw(signal)));
            return self.end_job(now);
        }
        if self.script_ended {
            self.report(Notice::FollowedProcessEnded);
            self.run.outcome = Some(Outcome::Failed(Failure::Usage));
            self.end_job(now);
        } else if let Some(reason) = self.run.loss.clone() {
            // Other hosts may have found the key busy meanwhile, so even `-n` tries again.
            self.run.repeat = match reason {
                LossReason::Evicted => self.is_leader(),
                LossReason::OuterHolderLost => !self.policy.lock.wait.is_over(now),
                _ => true,
            };
            self.report(Notice::LostBeforeStart {
                reason,
                waiting_again: self.run.repeat,
            });
            self.run.outcome = Some(Outcome::Lost);
            self.end_job(now);
        } else if self.is_usable(now) {
            self.start_job(now);
        }
    }

    fn start_job(&mut self, now: Moment) {
        self.report(Notice::Locked);
        self.actions.push(Action::StartJob);
        if self.is_at_terminal() {
            self.sync_with_parent();
        }
        self.run.started = true;
        self.run.runs_until = self.policy.job.max_runtime.map(|limit| now + limit);
        self.job = JobState::Running {
            in_sync: !self.is_at_terminal(),
        };
    }

    pub(super) fn is_at_terminal(&self) -> bool {
        matches!(
            self.policy.work,
            WorkKind::Command {
                at_terminal: true,
                ..
            }
        )
    }

    fn watch_script(&mut self, now: Moment) {
        if let Some(reason) = self.run.loss.clone() {
            self.report_loss(reason);
            self.stop(now, Outcome::Lost);
        } else if (self.run.unlock_requested || self.script_ended) && !self.run.nested_clients {
            self.end_by_itself(now, ExitStatus::default());
        } else if let Some(signal) = self.shutdown {
            self.report(Notice::GivingUpHold { signal });
            self.stop(now, Outcome::Lost);
        }
    }

    /// Stops the job if there is a reason to.
    fn watch_command(&mut self, now: Moment) {
        if let Some(reason) = self.run.loss.clone() {
            self.report_loss(reason);
            self.run.repeat = self.is_leader();
            self.stop(now, Outcome::Lost);
        } else if self.shutdown == Some(libc::SIGKILL) {
            self.stop(now, Outcome::Stopped(ExitStatus::from_raw(libc::SIGKILL)));
        } else if let Some(limit) = self.exceeded_runtime(now) {
            self.report(Notice::MaxRuntimeReached(limit));
            self.stop(now, Outcome::TimedOut);
        } else if self
            .run
            .remind_at
            .take_if(|moment| *moment <= now)
            .is_some()
            && let Some(signal) = self.shutdown
        {
            if self.can_wait_for_container(now) {
                self.wait_for_container();
            } else {
                self.report(Notice::StillRunning { signal });
            }
        }
    }

    fn report_loss(&mut self, reason: LossReason) {
        let is_paused = self.run.is_paused && reason != LossReason::NoAnswer;
        self.report(Notice::Lost { reason, is_paused });
    }

    pub(super) fn exceeded_runtime(&self, now: Moment) -> Option<Duration> {
        if self.run.runs_until? <= now {
            self.policy.job.max_runtime
        } else {
            None
        }
    }

    fn watch_descendants(&mut self, now: Moment, status: ExitStatus, sync: ParentSync) {
        if self.run.loss.is_some() {
            return self.watch_command(now);
        }
        // Safeguard: after a request to end, the command's descendants are stopped.
        if let Some(signal) = self.shutdown {
            // If we were only waiting for them, it is the signal that has cut the job short.
            let was_waiting = matches!(sync, ParentSync::Done) && !self.run.tree_empty;
            let status = if was_waiting {
                ExitStatus::from_raw(signal)
            } else {
                status
            };
            return self.stop(now, Outcome::Stopped(status));
        }
        if status.signal().is_some() {
            return self.stop(now, Outcome::Ran(status));
        }
        // Safeguard: a Ctrl-C that is still on its way through the parent is waited for.
        if matches!(sync, ParentSync::NotAsked) && (self.is_at_terminal() || !self.run.tree_empty) {
            self.sync_with_parent();
            self.job = JobState::Exited {
                status,
                sync: ParentSync::Until(now + SYNC_TIMEOUT),
            };
            return;
        }
        if matches!(sync, ParentSync::Until(until) if now < until) {
            return;
        }
        let waits_for_descendants = self.policy.job.wait_all || self.run.nested_clients;
        if waits_for_descendants && !self.run.tree_empty {
            self.job = JobState::Exited {
                status,
                sync: ParentSync::Done,
            };
            return self.watch_command(now);
        }
        self.end_by_itself(now, status);
    }

    pub(super) fn on_command_exited(&mut self, status: ExitStatus) {
        self.report(Notice::CommandEnded(status));
        match self.job {
            JobState::Running { .. } => {
                self.job = JobState::Exited {
                    status,
                    sync: ParentSync::NotAsked,
                };
            }
            // With --signal, a signal stops the tree, and the status is still the command's.
            JobState::Stopping(_) if matches!(self.run.outcome, Some(Outcome::Stopped(_))) => {
                self.run.outcome = Some(Outcome::Stopped(status));
            }
            _ => {}
        }
    }

    fn sync_with_parent(&mut self) {
        self.syncs_unanswered += 1;
        self.actions.push(Action::SyncWithParent);
    }

    pub(super) fn on_parent_in_sync(&mut self) {
        self.syncs_unanswered -= 1;
        // This is the answer to an earlier question.
        if self.syncs_unanswered > 0 {
            return;
        }
        match &mut self.job {
            JobState::Running { in_sync, .. } => *in_sync = true,
            // A signal that came before this ended the command, and did not cut a wait short.
            JobState::Exited {
                sync: sync @ ParentSync::Until(_),
                ..
            } if self.shutdown.is_none() => {
                *sync = ParentSync::Done;
            }
            _ => {}
        }
    }

    /// The stop signal, then KILL after `--kill-after` or when the lease demands it.
    pub(super) fn stop(&mut self, now: Moment, outcome: Outcome) {
        self.run.outcome = Some(outcome);
        self.job = JobState::Stopping(Stopping {
            grace_until: None,
            next_poll: now,
            warned: false,
        });
    }

    fn keep_stopping(&mut self, now: Moment, stopping: Stopping) {
        self.note_late_loss();
        // Safeguard: the lock is kept while any process of the job lives.
        if !self.run.tree_empty {
            return self.signal_tree(now, stopping);
        }
        self.report(Notice::JobStopped);
        if let Some(Evidence::ConnectionEndedAt(_)) = self.run.evidence {
            self.report(Notice::ServerStillDown);
        }
        self.end_sessions(now, JobEnd::Stopped);
    }

    fn signal_tree(&mut self, now: Moment, mut stopping: Stopping) {
        let is_in_doubt = self.doubt(now).is_some();
        if self.run.is_hurried || (is_in_doubt && self.run.evidence == Some(Evidence::Taken)) {
            stopping.grace_until = Some(now.capped(stopping.grace_until));
        } else if !is_in_doubt && stopping.grace_until.is_none() {
            self.actions.push(Action::StopTree);
            // Sending it is what finds the job's containers, so KILL is decided at the next tick.
            stopping.grace_until = Some(now + self.policy.lock.lease.kill_after);
            stopping.next_poll = now;
            self.job = JobState::Stopping(stopping);
            return;
        }
        if stopping.grace_until.is_some_and(|until| until <= now)
            && self.can_wait_for_container(now)
        {
            self.wait_for_container();
            stopping.grace_until = Some(now + CONTAINER_POLL);
        }
        let kill_at = stopping
            .grace_until
            .into_iter()
            .chain(self.kill_deadline())
            .min()
            .unwrap_or(now);
        if now < kill_at {
            stopping.next_poll = if is_in_doubt {
                kill_at
            } else if self.run.has_containers {
                kill_at.min(now + CONTAINER_POLL)
            } else {
                kill_at.min(now + STOP_POLL)
            };
        } else {
            if self.run.has_containers && self.run.killed_at.is_none() {
                self.report(Notice::ContainerLeftRunning);
            }
            let killed_at = *self.run.killed_at.get_or_insert(now);
            stopping.grace_until = Some(kill_at);
            // Safeguard: the job gets KILL by the end of its grace, and of the lease.
            self.actions.push(Action::KillTree);
            let overdue = now.since(killed_at);
            stopping.next_poll = now + (overdue / 4).clamp(STOP_POLL, Duration::from_secs(1));
            if overdue >= KILL_WARNING_AFTER && !stopping.warned {
                stopping.warned = true;
                self.report(Notice::SurvivesKill);
            }
        }
        self.job = JobState::Stopping(stopping);
    }

    /// The lock was lost while the job was being stopped for another reason.
    pub(super) fn note_late_loss(&mut self) {
        if let Some(reason) = self.run.loss.clone()
            && self.run.outcome.replace(Outcome::Lost) != Some(Outcome::Lost)
        {
            self.report(Notice::LostWhileStopping(reason));
        }
    }

    pub(super) fn end_job(&mut self, now: Moment) {
        let outcome = self.run.outcome.unwrap_or(Outcome::Lost);
        let started = self.run.started && self.run.taken_at.is_some();
        let was_evicted = self.run.loss == Some(LossReason::Evicted);
        self.actions.push(Action::DismissClients);
        self.actions.push(Action::RecordEnd {
            outcome,
            started,
            was_evicted,
        });
        self.run.end_deadline = Some(self.end_deadline(now));
        self.job = JobState::Gone;
    }

    pub(super) fn job_deadline(&self) -> Option<Moment> {
        match self.job {
            JobState::Exited {
                sync: ParentSync::Until(until),
                ..
            } => Some(until),
            JobState::Running { .. } => self
                .run
                .runs_until
                .into_iter()
                .chain(self.run.remind_at)
                .min(),
            JobState::Exited { .. } => self.run.runs_until,
            JobState::Stopping(stopping) => Some(stopping.next_poll),
            JobState::EndingSessions(wait) => self.sessions_deadline(wait),
            JobState::NotStarted | JobState::Gone => None,
        }
    }
}
