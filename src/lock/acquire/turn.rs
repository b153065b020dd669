//! Waiting for the lock on one connection.
//!
//! A waiter blocked in a query holds a snapshot, and the holder's pg_repack or concurrent index
//! build would wait for that snapshot for ever. So unless told otherwise, a waiter is idle.

use std::time::Duration;

use super::attempt::{Attempt, Try};
use super::error::AcquireError;
use super::line::{POLL, STALL};
use super::queue::Queue;
use super::waiter::Waiter;
use crate::backend::sql::AcquireMode;
use crate::connecting::{DbError, Wake};
use crate::key::set::LockSet;
use crate::lock::messages::{LockEvent, Progress};
use crate::lock::server::{Availability, Joining};
use crate::nest::loans::Borrowing;
use crate::notice::Notice;
use crate::time::Moment;

/// How long the server gets for a statement on the way into the line. A timeout is an error in its
/// log.
const JOIN_TIMEOUT: Duration = Duration::from_secs(10);
/// The pause before another try for a ticket grows from the first of these to the second.
const JOIN_PAUSES: [Duration; 2] = [Duration::from_millis(2), Duration::from_secs(2)];
/// The test of whether a pooler shares its backends can give a wrong "no" among other clients.
const POOLER_TESTS: u32 = 4;
/// How often in one wait a waiter polls again soon, because another has only just got the key.
const QUICK_POLLS: u32 = 8;
/// Reading `pg_locks` is too costly to do for each redraw of the progress line.
const DESCRIPTION_LIFETIME: Duration = Duration::from_secs(3);

pub enum Waited {
    Won(LockSet),
    /// The server's own queue granted it, with no regard for a holder that reclaims.
    Granted(LockSet),
    Borrowed,
    /// The connection is better left to others for a while.
    Reconnect,
}

impl Waiter<'_> {
    pub fn wait_for_turn(&mut self, attempt: &mut Attempt<'_>) -> Result<Waited, AcquireError> {
        if let Some(held) = attempt.held.clone() {
            return Ok(Waited::Won(held));
        }
        loop {
            self.schedule_outer_poll();
            match attempt.borrow()? {
                Borrowing::Nothing => {}
                Borrowing::Some => {
                    attempt.leave_queue(false)?;
                    attempt.has_tried = false;
                }
                Borrowing::NotYet => {
                    self.sleep(self.now() + POLL / 4)?;
                    continue;
                }
            }
            if attempt.set.is_empty() {
                return Ok(Waited::Borrowed);
            }
            self.check_id(attempt, false)?;
            if !attempt.has_tried {
                attempt.has_tried = true;
                if let Some(held) = attempt.take(AcquireMode::IfNoWaiters)? {
                    return Ok(Waited::Won(held));
                }
            }
            // Each of these returns `None` to begin again, as when an outer holder has turned up.
            let waited = if self.options().wait.is_over(self.now()) {
                self.try_last_time(attempt)?
            } else if attempt.queue.is_some() {
                self.wait_in_line(attempt)?
            } else {
                self.start_waiting(attempt)?
            };
            if let Some(waited) = waited {
                return Ok(waited);
            }
        }
    }

    fn try_last_time(&mut self, attempt: &mut Attempt<'_>) -> Result<Option<Waited>, AcquireError> {
        let blocker = match attempt.try_now(false)? {
            Try::Won(held) => return Ok(Some(Waited::Won(held))),
            Try::Lost(blocker) => blocker,
        };
        // The run that we waited for has failed. Whoever has the key, the period still needs its run.
        if self.retry.awaited.is_some() && self.options().may_take_over(self.now()) {
            return Err(AcquireError::AwaitsRun);
        }
        let holder = blocker
            .as_ref()
            .and_then(|blocker| blocker.client.activity.application.as_ref());
        let is_our_old_backend = self.retry.is_retrying_lost_win()
            && holder == Some(&self.worker.invocation.application);
        if !is_our_old_backend && !self.may_be_starting(attempt, blocker.as_deref())? {
            return Err(attempt.busy(blocker));
        }
        self.sleep(self.next_poll())?;
        Ok(None)
    }

    /// Picks the way to wait.
    fn start_waiting(&mut self, attempt: &mut Attempt<'_>) -> Result<Option<Waited>, AcquireError> {
        let (now, options) = (self.now(), self.options());
        let timeout = (now + JOIN_TIMEOUT)
            .capped(options.wait.deadline())
            .since(now)
            .max(POLL);
        let is_pooled = attempt.server.info().pooled;
        if !is_pooled && attempt.server.is_crowded(timeout)? {
            if !self.told_of_crowding {
                self.told_of_crowding = true;
                self.worker.tell(Notice::FewConnectionsLeft);
            }
            return self.poll_once(attempt);
        }
        if options.server_queue {
            return self.wait_in_servers_queue(attempt).map(Some);
        }
        if !is_pooled {
            return self.join_line(attempt, timeout);
        }
        if !self.pooler_shares && self.pooler_tests < POOLER_TESTS {
            self.pooler_tests += 1;
            self.pooler_shares = attempt.server.pooler_shares()?;
        }
        // In session mode even an idle waiter uses up a backend, which the holder's job may need.
        if self.pooler_shares {
            self.keep_polling(attempt)
        } else {
            self.poll_once(attempt)
        }
    }

    fn join_line(
        &mut self,
        attempt: &mut Attempt<'_>,
        timeout: Duration,
    ) -> Result<Option<Waited>, AcquireError> {
        // A nested pglock that needs only a slot has no line.
        if attempt.set.keys.is_empty() {
            return self.keep_polling(attempt);
        }
        let mut pause = JOIN_PAUSES[0];
        loop {
            match attempt.server.join_line(&attempt.set, timeout)? {
                Joining::Joined { tickets, earlier } => {
                    let queue = Queue::new(
                        self.now(),
                        &attempt.set,
                        tickets,
                        earlier,
                        attempt.borrowed.is_nested,
                    );
                    self.worker.tell(Notice::Queued {
                        position: queue.line.position(),
                    });
                    attempt.queue = Some(queue);
                    return self.wait_in_line(attempt);
                }
                Joining::Forbidden => return self.keep_polling(attempt),
                Joining::TryAgain => {}
            }
            // Whoever is drawing a ticket may be stuck, and must not keep a free key idle.
            if pause == JOIN_PAUSES[1]
                && let Some(held) = self.take_if_available(attempt)?
            {
                return Ok(Some(Waited::Won(held)));
            }
            let jittered = pause
                .mul_f64(0.5 + fastrand::f64())
                .min(self.options().lease.keepalive);
            self.idle(attempt, self.now() + jittered)?;
            pause = (pause * 2).min(JOIN_PAUSES[1]);
        }
    }

    fn wait_in_line(&mut self, attempt: &mut Attempt<'_>) -> Result<Option<Waited>, AcquireError> {
        while let Some(queue) = &mut attempt.queue {
            let is_due = self.now() >= queue.next_poll;
            let begins_to_listen =
                is_due && queue.advance(self.worker, &mut *attempt.server, &attempt.set)?;
            let mut until = queue.next_poll;
            if begins_to_listen {
                self.poll_holders(attempt)?;
            } else if is_due && queue.is_listening && !queue.is_our_turn() {
                self.predecessors.on_refused();
            }
            self.read_notifications(attempt)?;
            if attempt.queue.as_ref().is_some_and(Queue::is_our_turn) {
                // A transaction gets no notifications, so the release has to be heard before one begins.
                let may_try = !self.options().xact
                    || attempt.server.availability(&attempt.set)? == Availability::Free;
                if may_try && let Some(held) = attempt.take(AcquireMode::Try)? {
                    return Ok(Some(Waited::Won(held)));
                }
                self.predecessors.on_refused();
                let now = self.now();
                if now >= *self.next_holders_poll.get_or_insert(now + POLL / 2) {
                    self.poll_holders(attempt)?;
                }
                until = until.capped(self.watch_holder(attempt)?);
            }
            if let Wake::Notified(notification) = self.idle(attempt, until)? {
                self.on_notification(attempt, &notification);
            } else if self.has_outer_holder_appeared(attempt) {
                break;
            }
        }
        Ok(None)
    }

    fn wait_in_servers_queue(&mut self, attempt: &mut Attempt<'_>) -> Result<Waited, AcquireError> {
        // A blocked backend would be granted the key before a holder that is taking it back.
        while attempt.server.is_reclaimed(&attempt.set.keys)? {
            self.idle(attempt, self.next_poll())?;
        }
        if self.options().lease.survive.is_some() && !attempt.server.info().pooled {
            attempt.server.listen(&attempt.set.keys)?;
        }
        // Nothing can be read while the connection is blocked.
        let progress = self.progress(attempt)?;
        let (worker, wait) = (self.worker, self.options().wait);
        let mut gives_up = || {
            let is_cancelled = worker.is_cancelled();
            if !is_cancelled && worker.is_asked_to_describe() {
                worker.send(LockEvent::Waiting(progress.clone()));
            }
            is_cancelled
        };
        let slot = attempt
            .server
            .block(&attempt.set, wait.deadline(), &mut gives_up)?;
        let Some(held) = attempt.note_result(slot) else {
            self.check_cancelled()?;
            // The server's statement timeout is the end of `-w`.
            if wait.is_over(self.now() + POLL) {
                return Err(attempt.busy(progress.blocker));
            }
            // A holder that is taking the key back has cancelled the wait. That may have left a failed
            // transaction, or the first of several keys.
            self.retry.return_soon();
            return Ok(Waited::Reconnect);
        };
        // A holder names a blocked waiter only if the server will grant the key to it next.
        attempt.notified_until = self.now();
        Ok(Waited::Granted(held))
    }

    /// Waits with no state on the server, as a client of a pooler must.
    fn keep_polling(&mut self, attempt: &mut Attempt<'_>) -> Result<Option<Waited>, AcquireError> {
        // Waiters that came together must not all poll together, and then all sleep.
        let mut short_pause = Some(POLL.mul_f64(fastrand::f64()));
        let mut quick_polls = 0..QUICK_POLLS;
        loop {
            if let Some(held) = self.take_if_available(attempt)? {
                return Ok(Some(Waited::Won(held)));
            }
            if self.availability != Availability::Held && quick_polls.next().is_some() {
                short_pause = Some((POLL / 4).mul_f64(fastrand::f64()));
            }
            let until = self
                .next_poll()
                .capped(short_pause.take().map(|pause| self.now() + pause))
                .capped(self.watch_holder(attempt)?);
            self.idle(attempt, until)?;
            if self.has_outer_holder_appeared(attempt) {
                return Ok(None);
            }
        }
    }

    /// The same for a waiter that may not keep its connection.
    fn poll_once(&mut self, attempt: &mut Attempt<'_>) -> Result<Option<Waited>, AcquireError> {
        if let Some(held) = self.take_if_available(attempt)? {
            return Ok(Some(Waited::Won(held)));
        }
        self.idle(attempt, self.now())?;
        Ok(Some(Waited::Reconnect))
    }

    fn next_poll(&self) -> Moment {
        self.now() + POLL.min(self.options().lease.keepalive)
    }

    fn take_if_available(&mut self, attempt: &mut Attempt<'_>) -> Result<Option<LockSet>, DbError> {
        self.availability = attempt.server.availability(&attempt.set)?;
        if self.availability != Availability::Free {
            self.available_since = None;
            return Ok(None);
        }
        let now = self.now();
        let available_for = now.since(*self.available_since.get_or_insert(now));
        // Those in line may be waiting for a lock that our outer holder has.
        let passes_waiters = attempt.borrowed.is_nested && available_for > 2 * STALL;
        Ok(match attempt.try_now(passes_waiters)? {
            Try::Won(held) => Some(held),
            Try::Lost(_) => None,
        })
    }

    fn has_outer_holder_appeared(&mut self, attempt: &Attempt<'_>) -> bool {
        if self.now() < self.next_outer_poll {
            return false;
        }
        self.schedule_outer_poll();
        let outers = self.worker.environment.outer_holders(&[]);
        outers.iter().any(|outer| {
            attempt
                .borrowed
                .is_new_offer(&outer.info, &attempt.set.keys)
        })
    }

    fn schedule_outer_poll(&mut self) {
        let pause = if self.worker.invocation.nesting.may_appear {
            POLL
        } else {
            self.time_waited()
                .clamp(Duration::from_secs(3), Duration::from_secs(60))
        };
        self.next_outer_poll = self.now() + pause;
    }

    /// Until then or until a notification. It fails when the time to wait is over.
    fn idle(&mut self, attempt: &mut Attempt<'_>, until: Moment) -> Result<Wake, AcquireError> {
        let options = self.options();
        loop {
            if options.wait.is_over(self.now()) {
                let blocker = attempt.blocker()?;
                return Err(attempt.busy(blocker));
            }
            self.check_cancelled()?;
            if options.is_periodic() && self.now() >= self.next_id_poll {
                self.check_id(attempt, false)?;
                self.next_id_poll = self.now() + self.time_waited() / 4;
            }
            if self.worker.is_asked_to_describe() {
                self.worker
                    .send(LockEvent::Waiting(self.progress(attempt)?));
            }
            match attempt.server.idle(until.capped(options.wait.deadline()))? {
                Wake::Interrupted => {}
                wake => return Ok(wake),
            }
        }
    }

    fn progress(&mut self, attempt: &mut Attempt<'_>) -> Result<Progress, DbError> {
        let position = attempt.queue.as_ref().map(|queue| queue.line.position());
        if let Some((last, made_at)) = &self.description
            && last.position == position
            && self.now().since(*made_at) < DESCRIPTION_LIFETIME
        {
            return Ok(last.clone());
        }
        let progress = Progress {
            position,
            location: attempt.server.info().location.clone(),
            blocker: attempt.blocker()?,
        };
        self.description = Some((progress.clone(), self.now()));
        Ok(progress)
    }
}
