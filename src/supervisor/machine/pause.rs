//! Pausing the job while its lock is in doubt.
//!
//! The lease keeps jobs apart only while the server keeps our session. A restart, a failover or a
//! terminated backend frees the key at once, so a job runs only on a recent confirmation of its
//! lock.

use std::time::Duration;

use super::events::{Action, Keep};
use super::state::{Evidence, JobState, Machine, StopStep};
use crate::job::programs::Program;
use crate::notice::{Doubt, Notice};
use crate::time::Moment;

/// A backend keeps its locks for a moment after its connection has ended. One that still has them
/// after this long has not heard of the end, and keeps them for the lease.
const BACKEND_EXIT_TIME: Duration = Duration::from_millis(200);

impl Machine {
    pub(super) fn on_confirmed(&mut self, sent_at: Moment) {
        let is_news = match self.run.evidence {
            Some(Evidence::ConfirmedAt(earlier)) => sent_at > earlier,
            Some(Evidence::ConnectionEndedAt(end)) => sent_at >= end + BACKEND_EXIT_TIME,
            Some(Evidence::Revoked | Evidence::Taken) | None => false,
        };
        if is_news {
            self.run.evidence = Some(Evidence::ConfirmedAt(sent_at));
        }
    }

    pub(super) fn on_connection_ended(&mut self, now: Moment) {
        if let Some(Evidence::ConfirmedAt(_)) = self.run.evidence {
            self.run.evidence = Some(Evidence::ConnectionEndedAt(now));
        }
    }

    pub(super) fn note_evidence(&mut self, evidence: Evidence) {
        if self.run.evidence != Some(Evidence::Taken) {
            self.run.evidence = Some(evidence);
        }
    }

    /// Why the job may not run now.
    pub(super) fn doubt(&self, now: Moment) -> Option<Doubt> {
        let lease = &self.policy.lock.lease;
        if lease.survive.is_some() {
            return None;
        }
        let (last_ack_sent_at, evidence) = (self.last_ack_sent_at()?, self.run.evidence?);
        // Safeguard: a job stays paused while another client has the key.
        if matches!(evidence, Evidence::Revoked | Evidence::Taken) {
            return Some(Doubt::Revoked);
        }
        // Safeguard: a job that is cut off for good gets the end of its lease to clean up.
        if now >= last_ack_sent_at + lease.until_term() {
            return None;
        }
        // Safeguard: a connection that has ended pauses the job.
        if let Evidence::ConnectionEndedAt(_) = evidence {
            return Some(Doubt::ConnectionEnded);
        }
        // Safeguard: so does a silence.
        if self.pause_time().is_some_and(|time| now >= time) {
            return Some(Doubt::Silence);
        }
        None
    }

    fn can_pause(&self) -> bool {
        let is_alive = matches!(
            self.job,
            JobState::Running { .. } | JobState::Exited { .. } | JobState::Stopping { .. }
        );
        is_alive && !self.run.tree_empty && !self.is_killing()
    }

    pub fn is_killing(&self) -> bool {
        matches!(
            self.job,
            JobState::Stopping {
                step: StopStep::Killing { .. },
                ..
            }
        )
    }

    pub fn keep(&self) -> Keep {
        match self.job {
            // A shutdown of the lock's server begins by ending our connection.
            _ if self.run.is_paused => Keep::Paused {
                spares_replication: matches!(
                    self.run.evidence,
                    Some(Evidence::ConnectionEndedAt(_))
                ),
            },
            JobState::Stopping {
                step: StopStep::Freezing | StopStep::Frozen { .. },
                ..
            } => Keep::Frozen,
            _ => Keep::Running,
        }
    }

    pub(super) fn on_paused(&mut self, programs: &[Program]) {
        if programs.contains(&Program::Docker) {
            self.report(Notice::ContainerNotPaused);
        }
        self.run.may_have_stopped_server =
            programs.contains(&Program::PgCtl) || programs.contains(&Program::Systemctl);
    }

    pub(super) fn pause_if_in_doubt(&mut self, now: Moment) {
        if let Some(doubt) = self.doubt(now)
            && self.can_pause()
            && !self.run.is_paused
        {
            self.run.is_paused = true;
            self.run.asked_in_pause_at = None;
            self.actions.push(Action::Pause);
            // Otherwise the line about the loss tells of the pause.
            if self.run.loss.is_none() || matches!(self.job, JobState::Stopping { .. }) {
                self.report(Notice::Paused(doubt));
            }
        }
    }

    /// It comes after the job's own decisions, so that a job that has to stop wakes up to its TERM.
    pub(super) fn resume_if_doubt_is_over(&mut self, now: Moment) {
        if self.run.is_paused && !self.can_pause() {
            // Only a daemon that a normal run has left can still be there.
            self.run.is_paused = false;
            self.actions.push(Action::Resume);
        } else if self.run.is_paused && self.doubt(now).is_none() {
            self.run.is_paused = false;
            self.actions.push(Action::Resume);
            self.report(Notice::Resumed {
                is_confirmed: self.pause_time().is_some_and(|time| now < time),
                is_stopping: matches!(self.job, JobState::Stopping { .. }),
            });
        }
        if !self.run.is_paused && matches!(self.job, JobState::Running { .. }) {
            self.actions.append(&mut self.run.held_signals);
        }
    }

    /// When the last confirmation gets too old.
    fn pause_time(&self) -> Option<Moment> {
        match self.run.evidence? {
            Evidence::ConfirmedAt(sent_at) => Some(sent_at + self.policy.lock.lease.until_pause()),
            _ => None,
        }
    }

    /// When the job is next paused or continued, if there is no news before.
    pub(super) fn pause_deadline(&self, now: Moment) -> Option<Moment> {
        let lease = &self.policy.lock.lease;
        if lease.survive.is_some() || !self.can_pause() {
            return None;
        }
        let deadline = if self.run.is_paused {
            self.last_ack_sent_at()? + lease.until_term()
        } else {
            self.pause_time()?
        };
        (deadline > now).then_some(deadline)
    }
}
