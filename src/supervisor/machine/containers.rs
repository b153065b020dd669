//! Keeping the lock for a container that the job has started.

use std::time::Duration;

use super::state::{Evidence, JobState, Machine};
use crate::notice::Notice;
use crate::outcome::LossReason;
use crate::time::Moment;

/// How often to look whether a client has gone, which need not be our child. KILL is put off by as
/// much at a time.
pub const CONTAINER_POLL: Duration = Duration::from_millis(100);

impl Machine {
    pub(super) fn on_containers(&mut self, now: Moment, any: bool) {
        let had_any = std::mem::replace(&mut self.run.has_containers, any);
        if any && !had_any && self.run.is_paused {
            self.report(Notice::ContainerNotPaused);
        }
        // A script runs its trap only now.
        if had_any
            && !any
            && self.run.killed_at.is_none()
            && let JobState::Stopping(stopping) = &mut self.job
            && let Some(grace_until) = &mut stopping.grace_until
        {
            *grace_until = now + self.policy.lock.lease.kill_after;
        }
    }

    /// KILL would end only the client, and the lock would be freed while the container runs.
    pub(super) fn can_wait_for_container(&self, now: Moment) -> bool {
        self.run.has_containers
            && self.run.killed_at.is_none()
            && self.run.evidence != Some(Evidence::Taken)
            && self.run.loss != Some(LossReason::OuterHolderLost)
            && self.kill_deadline().is_none_or(|deadline| now < deadline)
    }

    pub(super) fn wait_for_container(&mut self) {
        if !self.run.waits_for_container {
            self.run.waits_for_container = true;
            self.report(Notice::WaitingForContainer);
        }
    }
}
