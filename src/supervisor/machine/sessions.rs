//! Keeping the lock for the job's SQL, once its command is over.

use std::process::ExitStatus;
use std::time::Duration;

use super::events::Action;
use super::state::{JobState, Lock, Machine, SessionWait, earliest};
use crate::notice::Notice;
use crate::outcome::{Outcome, shell_status};
use crate::sessions::cleanup::CleanupNotice;
use crate::sessions::evidence::JobEnd;
use crate::time::Moment;

/// How long the server gets to answer before it counts as out of reach.
const SESSIONS_TIMEOUT: Duration = Duration::from_secs(5);

impl SessionWait {
    /// Whether it waits for statements that are proved to be the job's.
    fn is_patient(self) -> bool {
        self.end == JobEnd::Succeeded || self.awaits_steps
    }
}

impl Machine {
    /// The outcome is fixed from here on, so a loss cannot make a finished run one to repeat.
    pub(super) fn end_by_itself(&mut self, now: Moment, status: ExitStatus, awaits_steps: bool) {
        self.run.outcome = Some(Outcome::Ran(status));
        // The outer holder looks for our job's sessions when its own job ends.
        if let Lock::Borrowed = self.lock {
            return self.end_job(now);
        }
        self.end_sessions(now, JobEnd::of_status(shell_status(status)), awaits_steps);
        self.actions.push(Action::DismissClients);
    }

    pub(super) fn end_sessions(&mut self, now: Moment, end: JobEnd, awaits_steps: bool) {
        self.job = JobState::EndingSessions(SessionWait {
            end,
            awaits_steps,
            may_have_sql: end != JobEnd::Succeeded,
            last_news_at: now,
            can_only_wait: false,
            give_up_at: None,
        });
        // Safeguard: the job's sessions are ended before the lock is let go.
        self.actions.push(Action::EndSessions { end, awaits_steps });
    }

    pub(super) fn watch_sessions(&mut self, now: Moment, mut wait: SessionWait) {
        if wait.end == JobEnd::Stopped {
            self.note_late_loss();
        }
        // Whatever would stop a job also ends the statement that it has left.
        if wait.is_patient() && self.is_interrupted(now) {
            if let Some(limit) = self.exceeded_runtime(now)
                && wait.can_only_wait
            {
                self.report(Notice::MaxRuntimeReached(limit));
            }
            if wait.end == JobEnd::Succeeded {
                wait.end = JobEnd::Failed;
            }
            wait.awaits_steps = false;
            self.actions.push(Action::EndSessions {
                end: wait.end,
                awaits_steps: false,
            });
        }
        if self.out_of_reach_at(wait).is_some_and(|time| time <= now) {
            wait.can_only_wait = true;
            if self.giving_up_at(wait).is_none_or(|time| now < time) {
                self.report(Notice::Cleanup(CleanupNotice::OutOfReach));
            }
        }
        self.job = JobState::EndingSessions(wait);
        if self.giving_up_at(wait).is_some_and(|time| time <= now) {
            self.abandon_sessions(now);
        }
    }

    /// While the lease is good, it is what bounds a silence.
    fn has_lease(&self) -> bool {
        self.run.loss.is_none() && !matches!(self.lock, Lock::Borrowed)
    }

    /// When to say that the server does not answer.
    fn out_of_reach_at(&self, wait: SessionWait) -> Option<Moment> {
        let is_due = wait.may_have_sql && !wait.can_only_wait && !matches!(self.lock, Lock::Held);
        is_due.then_some(wait.last_news_at + SESSIONS_TIMEOUT)
    }

    fn giving_up_at(&self, wait: SessionWait) -> Option<Moment> {
        let timeout = wait.last_news_at + SESSIONS_TIMEOUT;
        let silence = match self.lock {
            Lock::Reclaiming { .. } if !wait.may_have_sql => Some(timeout),
            _ if !wait.may_have_sql && self.shutdown.is_some() => Some(timeout),
            _ if self.has_lease() => None,
            // The record keeps the next job out for that long, unless it has our end.
            _ => {
                let renewed_at = self.last_ack_sent_at().unwrap_or(wait.last_news_at);
                Some(timeout.max(renewed_at + self.policy.lock.lease.until_expiry()))
            }
        };
        earliest([silence, wait.give_up_at])
    }

    pub(super) fn sessions_deadline(&self, wait: SessionWait) -> Option<Moment> {
        earliest([
            self.out_of_reach_at(wait),
            self.giving_up_at(wait),
            self.run.runs_until.filter(|_| wait.is_patient()),
        ])
    }

    pub(super) fn on_sessions_remain(&mut self, now: Moment, can_only_wait: bool) {
        if let JobState::EndingSessions(wait) = &mut self.job {
            (wait.last_news_at, wait.can_only_wait) = (now, can_only_wait);
            wait.may_have_sql |= can_only_wait;
        }
    }

    pub(super) fn on_sessions_ended(&mut self, now: Moment) {
        if let JobState::EndingSessions(_) = self.job {
            self.end_job(now);
        }
    }

    pub(super) fn abandon_sessions(&mut self, now: Moment) {
        if let JobState::EndingSessions(wait) = self.job {
            if wait.may_have_sql {
                self.report(Notice::Cleanup(CleanupNotice::Abandoned));
            }
            self.run.is_hurried |= !wait.may_have_sql && self.shutdown.is_some();
            self.end_job(now);
        }
    }
}
