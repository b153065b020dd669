//! Keeping the lock for what a failed command has left in its session.
//!
//! Nothing tells a step of the job, such as `psql &`, from `nohup server &`. So these processes get
//! no signal, not even a pause, and the wait has a limit.

use std::process::ExitStatus;
use std::time::Duration;

use super::events::Action;
use super::state::{JobState, Machine};
use crate::notice::Notice;
use crate::outcome::shell_status;
use crate::sessions::evidence::JobEnd;
use crate::time::Moment;

const TELL_AFTER: Duration = Duration::from_secs(2);
/// The time between looks grows from the first of these to the second.
const PERIODS: [Duration; 2] = [Duration::from_millis(5), Duration::from_millis(250)];

impl Machine {
    /// Whether the monitor has to send [`super::Event::Steps`].
    pub fn looks_for_steps(&self) -> bool {
        self.run.failed_at.is_some()
            && matches!(
                self.job,
                JobState::AwaitingSteps { .. } | JobState::EndingSessions(_)
            )
    }

    pub(super) fn wait_for_steps(&mut self, now: Moment, status: ExitStatus) {
        self.job = JobState::AwaitingSteps { status };
        self.run.failed_at.get_or_insert(now);
        let end = JobEnd::of_status(shell_status(status));
        self.actions.push(Action::EndCommandsSessions(end));
    }

    pub(super) fn watch_steps(&mut self, now: Moment, status: ExitStatus) {
        // A step has started a pglock, which relies on our lock.
        if self.run.nested_clients {
            self.run.steps = None;
            return self.wait_for_descendants(now, status);
        }
        let is_interrupted = self.is_interrupted(now);
        let Some((failed_at, steps)) = self.run.failed_at.zip(self.run.steps.clone()) else {
            return;
        };
        let waited = now.since(failed_at);
        // Safeguard: the lock is kept for the steps of a failed command.
        if !steps.is_empty() && !is_interrupted && waited < self.policy.lock.lease.ttl {
            if waited >= TELL_AFTER {
                self.report_once(Notice::WaitingForSteps(steps));
            }
            return;
        }
        self.end_by_itself(now, status, !steps.is_empty() && !is_interrupted);
    }

    /// Whether anything has happened that would stop a job.
    pub(super) fn is_interrupted(&self, now: Moment) -> bool {
        self.shutdown.is_some() || self.run.loss.is_some() || self.exceeded_runtime(now).is_some()
    }

    pub(super) fn warn_of_steps(&mut self) {
        if let Some(steps) = self.run.steps.take().filter(|it| !it.is_empty()) {
            self.report(Notice::StepsLeft(steps));
        }
    }

    pub(super) fn steps_deadline(&self) -> Option<Moment> {
        let now = self.last_tick_at;
        if self.run.steps.is_none() {
            return Some(now);
        }
        Some(now + (now.since(self.run.failed_at?) / 4).clamp(PERIODS[0], PERIODS[1]))
    }
}
