//! Keeping the lock for a container that the job is attached to.

use super::events::Action;
use super::state::{Evidence, Machine};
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

    /// A client must pass the stop signal on before the reader of its output ends, and Compose kills
    /// its containers at a wrapper's second signal. So the rest of the job stays frozen for a while.
    pub(super) fn signal_clients_first(&mut self, now: Moment) {
        if self.run.has_proxy && self.run.clients_first_until.is_none() {
            self.run.clients_first_until = Some(now + self.policy.lock.lease.kill_after / 2);
            self.actions.push(Action::SignalClients);
        }
    }

    /// It takes none of the time that the lease leaves the rest for its clean-up.
    pub(super) fn lets_clients_go_first(&self, now: Moment) -> bool {
        let grace_until = now + self.policy.lock.lease.kill_after;
        self.run.has_proxy
            && self
                .run
                .clients_first_until
                .is_some_and(|until| now < until)
            && self
                .kill_deadline()
                .is_none_or(|deadline| grace_until < deadline)
    }

    pub(super) fn has_given_up_container(&self, now: Moment) -> bool {
        self.run.give_up_container_at.is_some_and(|at| at <= now)
    }
}
