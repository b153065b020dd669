//! Keeping the lock for a container that the job is attached to.

use super::state::{Evidence, Machine};
use crate::notice::Notice;
use crate::outcome::LossReason;
use crate::time::Moment;

impl Machine {
    /// While this holds, a Docker client gets no KILL. That would end only the client.
    pub(super) fn may_wait_for_container(&self, now: Moment) -> bool {
        self.run.evidence != Some(Evidence::Taken)
            && self.run.loss != Some(LossReason::OuterHolderLost)
            && self.kill_deadline().is_none_or(|deadline| now < deadline)
            && !self.has_given_up_container(now)
    }

    pub(super) fn has_given_up_container(&self, now: Moment) -> bool {
        self.run.give_up_container_at.is_some_and(|at| at <= now)
    }

    pub(super) fn tell_of_wait_for_container(&mut self) {
        if !self.run.told_of_container_wait {
            self.run.told_of_container_wait = true;
            self.report(Notice::WaitingForContainer);
        }
    }

    pub(super) fn tell_if_container_is_left(&mut self, now: Moment) {
        let is_left = self.run.has_container && !self.may_wait_for_container(now);
        if is_left && !self.run.told_of_container_left {
            self.run.told_of_container_left = true;
            self.report(Notice::ContainerLeftRunning);
        }
    }
}
