//! The job's states: starting it, watching it, and ending its run.

use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;
use std::time::Duration;

use super::events::Action;
use super::state::{JobState, Lock, Machine, ParentSync, earliest};
use crate::notice::Notice;
use crate::options::JobKind;
use crate::outcome::{Failure, LossReason, Outcome};
use crate::time::Moment;

/// How long to wait for the parent to relay its signals. It may be stopped.
const SYNC_TIMEOUT: Duration = Duration::from_secs(1);

impl Machine {
    pub(super) fn advance_job(&mut self, now: Moment) {
        match self.job {
            JobState::NotStarted => self.consider_starting(now),
            JobState::Running { .. } if self.policy.kind != JobKind::Command => {
                self.watch_script(now)
            }
            JobState::Running { .. } => self.watch_command(now),
            JobState::Exited { status, sync } => self.watch_descendants(now, status, sync),
            JobState::AwaitingSteps { status } => self.watch_steps(now, status),
            JobState::Stopping { .. } | JobState::EndingSessions(_) | JobState::Gone => {}
        }
        if let JobState::Stopping { step, next_poll } = self.job {
            self.keep_stopping(now, step, next_poll);
        }
        if let JobState::EndingSessions(wait) = self.job {
            self.watch_sessions(now, wait);
        }
        if let JobState::Gone = self.job {
            self.warn_of_steps();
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
        if self.policy.is_at_terminal {
            self.sync_with_parent();
        }
        self.run.started = true;
        self.run.runs_until = self.policy.job.max_runtime.map(|limit| now + limit);
        self.job = JobState::Running {
            in_sync: !self.policy.is_at_terminal,
        };
    }

    fn watch_script(&mut self, now: Moment) {
        let is_over = self.run.unlock_requested || (self.script_ended && !self.run.has_container);
        if let Some(reason) = self.run.loss.clone() {
            self.report_loss(reason);
            self.stop(now, Outcome::Lost);
        } else if is_over && !self.run.nested_clients {
            self.end_by_itself(now, ExitStatus::default(), false);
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
        } else if self.run.has_container
            && self.has_given_up_container(now)
            && let Some(signal) = self.shutdown
        {
            self.stop(now, Outcome::Stopped(ExitStatus::from_raw(signal)));
        } else if self
            .run
            .remind_at
            .take_if(|moment| *moment <= now)
            .is_some()
            && let Some(signal) = self.shutdown
        {
            if self.run.has_container {
                self.report_once(Notice::WaitingForContainer);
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
        if matches!(sync, ParentSync::NotAsked)
            && (self.policy.is_at_terminal || !self.run.tree_empty)
        {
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
        let waits_for_descendants =
            self.policy.job.wait_all || self.run.nested_clients || self.run.has_container;
        let has_own_lock = !matches!(self.lock, Lock::Borrowed);
        if !self.run.tree_empty && waits_for_descendants {
            self.wait_for_descendants(now, status);
        } else if !self.run.tree_empty && !status.success() && has_own_lock {
            self.wait_for_steps(now, status);
        } else {
            self.end_by_itself(now, status, false);
        }
    }

    pub(super) fn wait_for_descendants(&mut self, now: Moment, status: ExitStatus) {
        self.job = JobState::Exited {
            status,
            sync: ParentSync::Done,
        };
        self.watch_command(now);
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
            JobState::Stopping { .. } if matches!(self.run.outcome, Some(Outcome::Stopped(_))) => {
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
            JobState::Running { .. } => earliest([
                self.run.runs_until,
                self.run.remind_at,
                self.run
                    .give_up_container_at
                    .filter(|&at| self.last_tick_at < at),
            ]),
            JobState::Exited { .. } => self.run.runs_until,
            JobState::AwaitingSteps { .. } => self.steps_deadline(),
            JobState::Stopping { next_poll, .. } => Some(next_poll),
            JobState::EndingSessions(wait) => self.sessions_deadline(wait),
            JobState::NotStarted | JobState::Gone => None,
        }
    }
}
