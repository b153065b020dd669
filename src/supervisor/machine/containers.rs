//! Keeping the lock for a container that the job is attached to.

use std::time::Duration;

use super::events::Action;
use super::state::{Evidence, Machine};
use crate::job::command_line::DockerCommand;
use crate::outcome::LossReason;
use crate::time::Moment;

/// How long `docker run` gets to pass a signal on.
const PROXY_TIME: Duration = Duration::from_millis(200);

impl Machine {
    /// While this holds, a Docker client gets no KILL. That would end only the client.
    pub(super) fn may_wait_for_container(&self, now: Moment) -> bool {
        self.run.evidence != Some(Evidence::Taken)
            && self.run.loss != Some(LossReason::OuterHolderLost)
            && self.kill_deadline().is_none_or(|deadline| now < deadline)
            && !self.has_given_up_container(now)
    }

    pub(super) fn signal_clients_first(&mut self, now: Moment) {
        if self.run.clients_signalled_at.is_none() && !self.head_start().is_zero() {
            self.run.clients_signalled_at = Some(now);
            self.actions.push(Action::SignalClients);
        }
    }

    /// How long the rest of the job stays frozen. A client must pass the signal on before the reader
    /// of its output ends, and Compose must not get a wrapper's copy of it.
    fn head_start(&self) -> Duration {
        let kill_after = self.policy.lock.lease.kill_after;
        if self.run.proxies.contains(&DockerCommand::StopsContainers) {
            kill_after
        } else if self.run.proxies.is_empty() {
            Duration::ZERO
        } else {
            kill_after.min(PROXY_TIME)
        }
    }

    /// It takes none of the time that the lease leaves the rest for its clean-up.
    pub(super) fn lets_clients_go_first(&self, now: Moment) -> bool {
        let grace_until = now + self.policy.lock.lease.kill_after;
        self.run
            .clients_signalled_at
            .is_some_and(|at| now < at + self.head_start())
            && self
                .kill_deadline()
                .is_none_or(|deadline| grace_until < deadline)
    }

    pub(super) fn has_given_up_container(&self, now: Moment) -> bool {
        self.run.give_up_container_at.is_some_and(|at| at <= now)
    }
}
