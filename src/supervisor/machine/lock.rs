//! The lock's states: from waiting, through the lease and its loss, to the release.

use std::time::Duration;

use super::{Action, Job, Machine};
use crate::model::event::{Failure, LockCommand, LockEvent, LossReason, Outcome, Predecessor};
use crate::model::lease::RECLAIM_GRACE;
use crate::model::notice::Notice;
use crate::model::time::{Moment, WaitPolicy};

/// How long past `-w` the worker may take to find out who is in the way.
const OVERTIME: Duration = Duration::from_secs(2);
/// How often a winner looks for a holder that wants the lock back, at first and in a long delay.
const CHECK_PERIODS: [Duration; 2] = [Duration::from_millis(50), Duration::from_millis(200)];
/// How long a connection that holds no lock gets to close properly.
const CLOSE_TIMEOUT: Duration = Duration::from_secs(1);
/// How long the server gets to confirm a release once a signal has asked us to hurry.
const HURRIED_TIMEOUT: Duration = Duration::from_millis(200);

/// `last_ack_sent_at` is when the last statement was sent that found the lock held. The lease counts
/// from there: the server's timer started no earlier, so our count can only be early.
#[derive(Clone, Copy, Debug)]
pub(super) enum Lock {
    Acquiring,
    /// Held, but too soon to start a job.
    Delaying {
        last_ack_sent_at: Moment,
        delay: Delay,
    },
    Held {
        last_ack_sent_at: Moment,
    },
    /// Outer holders have all of it.
    Borrowed {
        usable_at: Moment,
    },
    /// The connection is lost, and a new worker is after the lock.
    Reclaiming {
        last_ack_sent_at: Moment,
    },
    Releasing {
        give_up_at: Moment,
        was_held: bool,
    },
    Released,
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Delay {
    /// The end of what the options ask for.
    until: Moment,
    /// The end of the time for a silent predecessor to show up.
    reclaim_grace_until: Moment,
    /// Whether word of a release ends that time.
    awaits_release: bool,
    /// `None` while a check is under way.
    next_check: Option<Moment>,
}

impl Delay {
    fn end(&self) -> Moment {
        self.until.max(self.reclaim_grace_until)
    }
}

impl Machine {
    pub(super) fn on_lock_event(&mut self, now: Moment, event: LockEvent) {
        match (event, &mut self.lock) {
            (LockEvent::Acquired { sent_at, predecessor, earlier_sessions }, Lock::Acquiring) => {
                self.run.earlier_sessions = earlier_sessions;
                self.on_acquired(now, sent_at, predecessor);
            }
            (LockEvent::Borrowed, Lock::Acquiring) => {
                self.run.taken_at = Some(now);
                self.lock = Lock::Borrowed { usable_at: now + self.policy.lock_delay };
            }
            (
                LockEvent::Heartbeat { sent_at },
                Lock::Delaying { last_ack_sent_at, .. } | Lock::Held { last_ack_sent_at },
            ) => *last_ack_sent_at = sent_at,
            (LockEvent::Checked { sent_at, wanted_back }, &mut Lock::Delaying { delay, .. }) => {
                self.on_checked(now, sent_at, wanted_back, delay);
            }
            (LockEvent::ReleaseHeard, Lock::Delaying { delay, .. }) if delay.awaits_release => {
                delay.reclaim_grace_until = now.min(delay.reclaim_grace_until);
                delay.next_check = delay.next_check.map(|_| now);
            }
            (LockEvent::Reclaimed { sent_at }, Lock::Reclaiming { .. }) => {
                // If it came too late, another job may have run in between.
                self.watch_lease(now);
                self.lock = Lock::Held { last_ack_sent_at: sent_at };
                self.report(Notice::Reclaimed { survived: self.run.loss.is_none() });
            }
            (LockEvent::Taken, Lock::Reclaiming { .. }) => self.lose(LossReason::Taken),
            (LockEvent::SessionsRemain { denied }, _) => self.on_sessions_remain(now, denied),
            (LockEvent::SessionsEnded, _) => self.on_sessions_ended(),

            (LockEvent::Released, &mut Lock::Releasing { was_held, .. }) => {
                if was_held {
                    self.report(Notice::Released);
                }
                self.end_run();
            }
            (LockEvent::Disconnected(reason), Lock::Releasing { .. }) => {
                self.abandon_release(Some(reason));
            }
            (LockEvent::Busy | LockEvent::Failed(_), Lock::Releasing { .. }) => self.end_run(),
            (LockEvent::Disconnected(reason), _) => {
                self.on_disconnected(LossReason::Disconnected(reason));
            }
            (LockEvent::Busy, Lock::Acquiring) => {
                self.run.outcome = Some(Outcome::Busy);
                self.end_run();
            }
            (LockEvent::Failed(failure), Lock::Acquiring) => {
                self.run.outcome = Some(Outcome::Failed(failure));
                self.end_run();
            }
            // The rest crossed one of our own commands on the way.
            _ => {}
        }
    }

    fn on_acquired(&mut self, now: Moment, sent_at: Moment, predecessor: Predecessor) {
        self.run.taken_at = Some(now);
        let required = match predecessor {
            Predecessor::HandedOver => self.policy.lock_delay,
            _ => self.policy.lock_delay.max(self.policy.lease.start_delay()),
        };
        let delay = Delay {
            until: now + required,
            reclaim_grace_until: match predecessor {
                Predecessor::Silent => now + RECLAIM_GRACE,
                Predecessor::MayReconnectBy(moment) => moment,
                Predecessor::Gone | Predecessor::Unknown | Predecessor::HandedOver => now,
            },
            awaits_release: predecessor == Predecessor::Silent,
            next_check: Some(now),
        };
        self.lock = if delay.end() <= now && predecessor != Predecessor::Unknown {
            Lock::Held { last_ack_sent_at: sent_at }
        } else {
            Lock::Delaying { last_ack_sent_at: sent_at, delay }
        };
        if delay.end() > now {
            self.report(Notice::Delaying(delay.end().since(now)));
        }
    }

    fn on_checked(&mut self, now: Moment, sent_at: Moment, wanted_back: bool, mut delay: Delay) {
        if wanted_back {
            self.report(Notice::GivingBack);
            self.send(LockCommand::GiveBack);
            (self.lock, self.run.taken_at) = (Lock::Acquiring, None);
            self.run.gave_back_at = Some(now);
        } else if sent_at >= delay.end() {
            // Only a check that was sent after the delay proves that we held the lock throughout.
            self.lock = Lock::Held { last_ack_sent_at: sent_at };
        } else {
            let is_long = self.run.taken_at.is_some_and(|taken| now > taken + 2 * RECLAIM_GRACE);
            delay.next_check = Some(delay.end().min(now + CHECK_PERIODS[usize::from(is_long)]));
            self.lock = Lock::Delaying { last_ack_sent_at: sent_at, delay };
        }
    }

    fn on_disconnected(&mut self, reason: LossReason) {
        match self.lock {
            // It failed while giving the lock back.
            Lock::Acquiring => {
                self.run.repeat = true;
                self.end_run();
            }
            Lock::Held { last_ack_sent_at } if self.run.started => {
                if self.policy.lease.survive.is_none() {
                    self.lose(reason);
                } else if self.run.loss.is_none() {
                    self.report(Notice::ConnectionLost(reason));
                }
                // With no job left to protect, only --survive has a reason to take the lock back.
                self.lock = Lock::Reclaiming { last_ack_sent_at };
                if !matches!(self.job, Job::Gone) || self.run.loss.is_none() {
                    self.actions.push(Action::Reclaim);
                }
                if let Job::EndingSessions(_) = self.job {
                    self.actions.push(Action::EndSessions);
                }
            }
            Lock::Delaying { .. } | Lock::Held { .. } => self.lose(reason),
            _ => {}
        }
    }

    /// Notes that the lock cannot be relied on. The next tick stops the job.
    pub(super) fn lose(&mut self, reason: LossReason) {
        if !matches!(self.lock, Lock::Releasing { .. } | Lock::Released) {
            self.run.loss.get_or_insert(reason);
        }
    }

    pub(super) fn watch_lease(&mut self, now: Moment) {
        if self.silence_deadline().is_some_and(|deadline| deadline <= now) {
            self.on_disconnected(LossReason::NoAnswer);
        }
        if self.term_deadline().is_some_and(|deadline| deadline <= now) {
            self.lose(match self.policy.lease.survive {
                Some(_) => LossReason::OutageTooLong,
                None => LossReason::NoAnswer,
            });
        }
    }

    pub fn last_ack_sent_at(&self) -> Option<Moment> {
        match self.lock {
            Lock::Delaying { last_ack_sent_at, .. }
            | Lock::Held { last_ack_sent_at }
            | Lock::Reclaiming { last_ack_sent_at } => Some(last_ack_sent_at),
            _ => None,
        }
    }

    /// When a connection that gives no answer is replaced.
    fn silence_deadline(&self) -> Option<Moment> {
        let Lock::Held { last_ack_sent_at } = self.lock else {
            return None;
        };
        let lease = &self.policy.lease;
        let silence = lease.until_reconnect().unwrap_or(lease.until_term());
        self.run.started.then_some(last_ack_sent_at + silence)
    }

    fn term_deadline(&self) -> Option<Moment> {
        let last_ack = self.last_ack_sent_at().filter(|_| self.run.loss.is_none())?;
        Some(last_ack + self.policy.lease.until_term())
    }

    /// When the job has to get KILL, however long its grace.
    pub fn kill_deadline(&self) -> Option<Moment> {
        Some(self.last_ack_sent_at()? + self.policy.lease.until_kill())
    }

    /// Whether a job may start now.
    pub(super) fn is_usable(&self, now: Moment) -> bool {
        match self.lock {
            Lock::Held { last_ack_sent_at } => {
                now.since(last_ack_sent_at) < self.policy.lease.until_stale()
            }
            Lock::Borrowed { usable_at } => usable_at <= now,
            _ => false,
        }
    }

    fn overtime_deadline(&self) -> Option<Moment> {
        let deadline = self.policy.wait.deadline()?;
        let later = self.policy.connect_until.max(self.run.gave_back_at);
        Some(deadline.max(later.unwrap_or(deadline)) + OVERTIME)
    }

    /// The end of `--min-hold`, unless something has cancelled it.
    fn hold_until(&self) -> Option<Moment> {
        let run = &self.run;
        let applies = run.started && run.loss.is_none() && self.shutdown.is_none();
        Some(run.taken_at.filter(|_| applies)? + self.policy.min_hold)
    }

    pub(super) fn advance_lock(&mut self, now: Moment) {
        let is_due = self.step_deadline().is_some_and(|deadline| deadline <= now);
        match (self.lock, self.job) {
            (Lock::Releasing { .. }, _) if is_due => self.abandon_release(None),
            (Lock::Releasing { .. } | Lock::Released, _) => {}
            (_, Job::Gone) if is_due || self.hold_until().is_none() => self.release(now),
            (_, Job::Gone) => {}
            (Lock::Acquiring, _) if is_due => {
                self.report(Notice::NoAnswerInTime);
                self.run.outcome = Some(Outcome::Failed(Failure::NoServer));
                self.end_run();
            }
            (Lock::Delaying { last_ack_sent_at, delay }, _) if is_due => {
                self.send(LockCommand::Check);
                self.lock =
                    Lock::Delaying { last_ack_sent_at, delay: Delay { next_check: None, ..delay } };
            }
            _ => {}
        }
    }

    fn release(&mut self, now: Moment) {
        let is_sound = self.run.loss.is_none();
        if let Some(reason) = self.run.loss.clone()
            && self.run.started
            && self.run.outcome != Some(Outcome::Lost)
        {
            self.report(Notice::LostAfterJob(reason));
        }
        let lease = self.policy.lease;
        let (give_up_at, was_held) = match self.lock {
            // By then the server has let go by itself.
            Lock::Held { last_ack_sent_at } | Lock::Delaying { last_ack_sent_at, .. }
                if is_sound =>
            {
                (last_ack_sent_at + lease.ttl, true)
            }
            Lock::Reclaiming { .. } => (now + CLOSE_TIMEOUT, is_sound),
            _ => (now + CLOSE_TIMEOUT, false),
        };
        let hand_over = lease.survive.is_some()
            && is_sound
            && self.run.started
            && matches!(self.lock, Lock::Held { .. });
        self.send(LockCommand::Release { hand_over });
        self.lock = Lock::Releasing { give_up_at, was_held };
    }

    pub(super) fn hurry_release(&mut self, now: Moment) {
        if let Lock::Releasing { give_up_at, .. } = &mut self.lock {
            *give_up_at = (now + HURRIED_TIMEOUT).min(*give_up_at);
        }
    }

    fn abandon_release(&mut self, reason: Option<String>) {
        if let Lock::Releasing { was_held: true, .. } = self.lock {
            self.report(Notice::ReleaseUnconfirmed(reason));
        }
        self.end_run();
    }

    /// The lock was lost before the job began.
    pub(super) fn wait_again_or_fail(&mut self, now: Moment, reason: LossReason) {
        self.run.repeat = !self.policy.wait.is_over(now);
        self.report(Notice::LostBeforeStart { reason, waiting_again: self.run.repeat });
        self.run.outcome = Some(Outcome::Lost);
        self.end_run();
    }

    pub(super) fn is_leader(&self) -> bool {
        self.policy.wait == WaitPolicy::Leader
    }

    /// When the lock's state has its next step to take, apart from the lease.
    fn step_deadline(&self) -> Option<Moment> {
        match (self.lock, self.job) {
            (Lock::Releasing { give_up_at, .. }, _) => Some(give_up_at),
            (Lock::Released, _) => None,
            (_, Job::Gone) => self.hold_until(),
            (Lock::Acquiring, _) => self.overtime_deadline(),
            (Lock::Delaying { delay, .. }, _) => delay.next_check,
            (Lock::Borrowed { usable_at }, Job::NotStarted) => Some(usable_at),
            _ => None,
        }
    }

    pub fn lock_deadline(&self) -> Option<Moment> {
        [self.step_deadline(), self.silence_deadline(), self.term_deadline()]
            .into_iter()
            .flatten()
            .min()
    }
}
