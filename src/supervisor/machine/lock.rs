//! The lock's states: from waiting, through the lease and its loss, to the release.

use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;
use std::time::Duration;

use super::events::Action;
use super::state::{Evidence, JobState, Lock, Machine, earliest};
use crate::lock::messages::{LockEvent, Release};
use crate::notice::Notice;
use crate::outcome::{Failure, LossReason, Outcome};
use crate::time::{Moment, WaitPolicy};

/// How long past `-w`, or past its last answer, the server gets to finish a try.
const OVERTIME: Duration = Duration::from_secs(2);
/// How long a connection that holds no lock gets to close properly.
const CLOSE_TIMEOUT: Duration = Duration::from_secs(1);
/// How long the server gets to confirm a release once a signal has asked us to hurry.
const HURRIED_TIMEOUT: Duration = Duration::from_millis(200);
/// How long the record's end gets when the lease is already over, or after a signal.
const SHORTEST_END_TIMEOUT: Duration = Duration::from_secs(2);

impl Machine {
    pub(super) fn on_lock_event(&mut self, now: Moment, event: LockEvent) {
        match (event, self.lock) {
            (LockEvent::Notice(notice), _) => self.report(notice),
            (LockEvent::Won, _) => self.has_won = true,
            (
                LockEvent::Acquired {
                    sent_at, taken_at, ..
                },
                Lock::Acquiring,
            ) => {
                (self.run.taken_at, self.has_won) = (Some(taken_at), true);
                (self.lock, self.run.last_ack_sent_at) = (Lock::Held, sent_at);
                self.note_evidence(Evidence::ConfirmedAt(sent_at));
            }
            (LockEvent::Borrowed(_), Lock::Acquiring) => {
                (self.run.taken_at, self.lock) = (Some(now), Lock::Borrowed);
            }
            (LockEvent::Recorded, _) => self.run.is_unfinished = true,
            (LockEvent::EndRecorded, _) => self.run.is_unfinished = false,
            (LockEvent::Heartbeat { sent_at }, Lock::Held) => {
                self.run.last_ack_sent_at = sent_at;
                self.on_confirmed(sent_at);
            }
            (LockEvent::Heartbeat { sent_at }, Lock::Reclaiming { is_broken: false }) => {
                self.run.last_ack_sent_at = sent_at;
                self.on_confirmed(sent_at);
                if now.since(sent_at) < self.policy.lock.lease.until_reconnect() {
                    self.actions.push(Action::StopReclaiming);
                    self.hold_again(sent_at);
                }
            }
            (LockEvent::Confirmed { sent_at }, Lock::Reclaiming { .. }) => {
                self.on_confirmed(sent_at)
            }
            (
                LockEvent::Reclaimed {
                    sent_at, was_kept, ..
                },
                Lock::Reclaiming { .. },
            ) => {
                // If it came too late, another job may have run in between.
                self.watch_lease(now);
                // Safeguard: a holder that took the key back too late names no successor.
                if self.kill_deadline().is_some_and(|deadline| deadline <= now) {
                    self.run.was_reclaimed_late = true;
                }
                if !was_kept && !self.survives() {
                    self.lose(LossReason::Revoked);
                }
                self.note_evidence(Evidence::ConfirmedAt(sent_at));
                self.hold_again(sent_at);
            }
            (LockEvent::Revoked, Lock::Reclaiming { .. }) => {
                self.note_evidence(Evidence::Revoked);
                self.reclaim(Some(LossReason::Revoked));
            }
            (LockEvent::Disconnected(why), Lock::Held | Lock::Reclaiming { .. }) => {
                self.on_connection_ended(now);
                self.reclaim(Some(LossReason::Disconnected(why)));
            }
            (LockEvent::Taken, Lock::Reclaiming { .. }) => {
                self.note_evidence(Evidence::Taken);
                self.lose(LossReason::Taken);
            }
            (LockEvent::DatabaseClosed(why), _) => self.report_once(Notice::DatabaseClosed(why)),
            (LockEvent::Evicted, _) => self.lose(LossReason::Evicted),
            (LockEvent::SessionsRemain { can_only_wait }, _) => {
                self.on_sessions_remain(now, can_only_wait)
            }
            (LockEvent::SessionsEnded, _) => self.on_sessions_ended(now),
            (LockEvent::SessionsOutOfReach, _) => self.abandon_sessions(now),

            (LockEvent::Released, Lock::Releasing { was_held, .. }) => {
                if was_held {
                    self.report(Notice::Released);
                }
                self.end_run();
            }
            // The new connection ends the old one's backend, and can still confirm the release.
            (
                LockEvent::Disconnected(_),
                Lock::Releasing {
                    give_up_at,
                    was_held,
                    has_two_connections: true,
                },
            ) => {
                self.lock = Lock::Releasing {
                    give_up_at: give_up_at.min(now + CLOSE_TIMEOUT),
                    was_held,
                    has_two_connections: false,
                };
                self.actions.push(Action::Reclaim { is_broken: true });
            }
            (LockEvent::Disconnected(why), Lock::Releasing { .. }) => {
                self.abandon_release(Some(why))
            }
            (LockEvent::GaveUp(_), Lock::Releasing { .. }) => self.end_run(),
            (LockEvent::GaveUp(outcome), Lock::Acquiring) => {
                self.run.outcome = Some(outcome);
                self.end_run();
            }

            // The monitor shows this itself.
            (LockEvent::Waiting(_), _) => {}
            // In any other state these are out of date. The release was ordered before they arrived, the
            // old backend no longer has the lock, or the worker that sent them has been dropped.
            (
                LockEvent::Acquired { .. }
                | LockEvent::Borrowed(_)
                | LockEvent::Heartbeat { .. }
                | LockEvent::Confirmed { .. }
                | LockEvent::Reclaimed { .. }
                | LockEvent::Revoked
                | LockEvent::Taken
                | LockEvent::Disconnected(_)
                | LockEvent::GaveUp(_)
                | LockEvent::Released,
                _,
            ) => {}
        }
    }

    fn survives(&self) -> bool {
        self.policy.lock.lease.survive.is_some() && self.run.started
    }

    /// `failure` is `None` for a connection that is only silent.
    fn reclaim(&mut self, failure: Option<LossReason>) {
        let (was_held, is_broken) = (matches!(self.lock, Lock::Held), failure.is_some());
        match failure {
            Some(reason) if !self.survives() => self.lose(reason),
            reason if self.survives() && was_held && self.run.loss.is_none() => {
                self.report(Notice::ConnectionLost(
                    reason.unwrap_or(LossReason::NoAnswer),
                ));
            }
            _ => {}
        }
        self.lock = Lock::Reclaiming { is_broken };
        // Safeguard: the lock is taken back.
        self.actions.push(Action::Reclaim { is_broken });
    }

    fn hold_again(&mut self, sent_at: Moment) {
        (self.lock, self.run.last_ack_sent_at) = (Lock::Held, sent_at);
        if self.survives() || self.run.loss.is_some() {
            self.report(Notice::Reclaimed {
                survived: self.run.loss.is_none(),
            });
        }
    }

    /// Notes that the job may not go on. The next tick stops it.
    pub(super) fn lose(&mut self, reason: LossReason) {
        if !matches!(self.lock, Lock::Releasing { .. } | Lock::Released) {
            self.run.loss.get_or_insert(reason);
        }
    }

    pub(super) fn watch_lease(&mut self, now: Moment) {
        // Safeguard: a holder that gets no answer searches for the primary.
        if self
            .silence_deadline()
            .is_some_and(|deadline| deadline <= now)
        {
            self.reclaim(None);
        }
        // Safeguard: a holder that stays cut off stops its job.
        if self.term_deadline().is_some_and(|deadline| deadline <= now) {
            self.lose(if self.survives() {
                LossReason::OutageTooLong
            } else {
                LossReason::NoAnswer
            });
        }
    }

    pub fn last_ack_sent_at(&self) -> Option<Moment> {
        match self.lock {
            Lock::Held | Lock::Reclaiming { .. } => Some(self.run.last_ack_sent_at),
            _ => None,
        }
    }

    pub fn is_letting_go(&self) -> bool {
        matches!(self.lock, Lock::Releasing { .. } | Lock::Released)
    }

    /// When to search for the primary on other connections. It may have hung, and been replaced.
    fn silence_deadline(&self) -> Option<Moment> {
        let is_watched = matches!(self.lock, Lock::Held) && self.run.started;
        is_watched.then_some(self.run.last_ack_sent_at + self.policy.lock.lease.until_reconnect())
    }

    fn term_deadline(&self) -> Option<Moment> {
        if self.run.loss.is_some() {
            return None;
        }
        Some(self.last_ack_sent_at()? + self.policy.lock.lease.until_term())
    }

    /// When the job has to get KILL, however long its grace.
    pub fn kill_deadline(&self) -> Option<Moment> {
        Some(self.last_ack_sent_at()? + self.policy.lock.lease.until_kill())
    }

    /// Whether a job may start now.
    pub(super) fn is_usable(&self, now: Moment) -> bool {
        match self.lock {
            Lock::Held => {
                now.since(self.run.last_ack_sent_at) < self.policy.lock.lease.until_stale()
                    && self.doubt(now).is_none()
            }
            Lock::Borrowed => true,
            _ => false,
        }
    }

    /// When to give up on a worker that has not come back by the end of `-w`.
    fn overtime_deadline(&self) -> Option<Moment> {
        if self.has_won {
            return None;
        }
        let deadline = self.policy.lock.wait.deadline()?;
        let extensions = [self.policy.lock.connect_until, self.last_answer_at]
            .into_iter()
            .flatten();
        Some(extensions.fold(deadline, Moment::max) + OVERTIME)
    }

    /// When to stop trying to record the run's end. Once the lease is over, it would spare a
    /// successor nothing.
    pub(super) fn end_deadline(&self, now: Moment) -> Moment {
        let soonest = now + SHORTEST_END_TIMEOUT;
        let is_urgent = self.run.is_hurried || (self.shutdown.is_some() && !self.run.started);
        match self.last_ack_sent_at() {
            Some(sent_at) if !is_urgent => {
                soonest.max(sent_at + self.policy.lock.lease.until_expiry())
            }
            _ => soonest,
        }
    }

    /// The end of `--min-hold`, unless something has cancelled it.
    fn hold_until(&self) -> Option<Moment> {
        let run = &self.run;
        if !run.started || run.loss.is_some() || self.shutdown.is_some() {
            return None;
        }
        Some(run.taken_at? + self.policy.job.min_hold)
    }

    pub(super) fn advance_lock(&mut self, now: Moment) {
        let is_due = |deadline: Option<Moment>| deadline.is_none_or(|deadline| deadline <= now);
        match (self.lock, self.job) {
            (Lock::Releasing { give_up_at, .. }, _) if give_up_at <= now => {
                self.abandon_release(None)
            }
            (Lock::Releasing { .. } | Lock::Released, _) => {}
            (_, JobState::Gone) => {
                if self.run.is_unfinished && is_due(self.run.end_deadline) {
                    self.run.is_unfinished = false;
                    self.report(Notice::EndNotRecorded(None));
                }
                if !self.run.is_unfinished && is_due(self.hold_until()) {
                    self.release(now);
                }
            }
            (Lock::Acquiring, _) if self.overtime_deadline().is_some_and(|it| it <= now) => {
                self.report(Notice::NoAnswerInTime);
                self.run.outcome = Some(Outcome::Failed(Failure::NoServer));
                self.end_run();
            }
            _ => {}
        }
    }

    fn release(&mut self, now: Moment) {
        let is_sound = matches!(self.run.loss, None | Some(LossReason::Evicted));
        if let Some(reason) = self.run.loss.clone()
            && self.run.started
            && self.run.outcome != Some(Outcome::Lost)
        {
            self.report(Notice::LostAfterJob(reason));
        }
        let lease = self.policy.lock.lease;
        let (give_up_at, was_held) = match self.lock {
            // By then the server has let go by itself.
            Lock::Held | Lock::Reclaiming { is_broken: false } if is_sound => {
                (self.run.last_ack_sent_at + lease.ttl, true)
            }
            Lock::Reclaiming { .. } => (now + CLOSE_TIMEOUT, is_sound),
            _ => (now + CLOSE_TIMEOUT, false),
        };
        let hand_over =
            self.survives() && matches!(self.lock, Lock::Held) && !self.run.was_reclaimed_late;
        self.actions.push(Action::Release(Release {
            after_job: self.run.started,
            hand_over,
        }));
        let has_two_connections = matches!(self.lock, Lock::Reclaiming { is_broken: false });
        self.lock = Lock::Releasing {
            give_up_at,
            was_held,
            has_two_connections,
        };
        if self.run.is_hurried {
            self.hurry_release(now);
        }
    }

    pub(super) fn hurry_release(&mut self, now: Moment) {
        self.run.end_deadline = self
            .run
            .end_deadline
            .map(|it| it.min(now + SHORTEST_END_TIMEOUT));
        if let Lock::Releasing { give_up_at, .. } = &mut self.lock {
            *give_up_at = (now + HURRIED_TIMEOUT).min(*give_up_at);
        }
    }

    /// Ends the run, whose connections are of no more use, and begins the next if there is one.
    fn end_run(&mut self) {
        let run = std::mem::take(&mut self.run);
        let mut outcome = run.outcome.unwrap_or(Outcome::Lost);
        if let Some(signal) = self.shutdown
            && run.repeat
            && !run.started
        {
            outcome = Outcome::Stopped(ExitStatus::from_raw(signal));
        }
        let last = !run.repeat || self.shutdown.is_some();
        self.actions
            .extend([Action::Disconnect, Action::RunEnded { outcome, last }]);
        if last {
            (self.lock, self.job) = (Lock::Released, JobState::Gone);
        } else {
            (self.lock, self.job) = (Lock::Acquiring, JobState::NotStarted);
            self.actions.push(Action::AcquireAgain);
        }
    }

    fn abandon_release(&mut self, reason: Option<String>) {
        if let Lock::Releasing { was_held: true, .. } = self.lock {
            self.report(Notice::ReleaseUnconfirmed(reason));
        }
        self.end_run();
    }

    pub(super) fn is_leader(&self) -> bool {
        self.policy.lock.wait == WaitPolicy::Leader
    }

    pub fn lock_deadline(&self) -> Option<Moment> {
        let step = match (self.lock, self.job) {
            (Lock::Releasing { give_up_at, .. }, _) => Some(give_up_at),
            (Lock::Released, _) => None,
            (_, JobState::Gone) if self.run.is_unfinished => self.run.end_deadline,
            (_, JobState::Gone) => self.hold_until(),
            (Lock::Acquiring, _) => self.overtime_deadline(),
            _ => None,
        };
        earliest([
            step,
            self.silence_deadline(),
            self.pause_deadline(self.last_tick_at),
            self.term_deadline(),
        ])
    }
}
