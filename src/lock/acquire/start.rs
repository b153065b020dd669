//! From winning the lock to the moment at which the job may start.

use std::mem::discriminant;
use std::sync::Arc;
use std::time::Duration;

use super::attempt::Attempt;
use super::error::AcquireError;
use super::predecessors::{RECLAIM_GRACE, Win};
use super::waiter::Waiter;
use crate::connecting::{DbError, DbErrorKind, Wake};
use crate::key::set::{LockSet, Sharing};
use crate::lock::messages::{LockEvent, OwnLock};
use crate::lock::server::Availability;
use crate::notice::{Delay, Notice};
use crate::record::own::OwnRows;
use crate::sessions::cleanup::CleanupProgress;
use crate::time::{Moment, WaitPolicy};

/// How often a winner checks for a holder that wants the lock back, at first and in a long delay.
const CHECK_PERIODS: [Duration; 2] = [Duration::from_millis(50), Duration::from_millis(200)];
/// By this long after a win, the NOTIFY of the release that allowed it has surely been sent.
const NOTIFY_TIME: Duration = Duration::from_millis(40);

impl Waiter<'_> {
    /// Returns `None` if the lock was given back to an earlier holder.
    pub fn lead_up_to_start(
        &mut self,
        attempt: &mut Attempt<'_>,
        held: LockSet,
        was_blocked: bool,
    ) -> Result<Option<(Win, OwnLock)>, AcquireError> {
        let options = self.options();
        // Safeguard: the winner of a slot finds out which holders have gone.
        if self.predecessors.needs_holders() {
            self.poll_holders(attempt)?;
        }
        self.read_notifications(attempt)?;
        let rows = Arc::new(OwnRows::new(
            self.worker.invocation,
            &attempt.keys,
            &held,
            attempt.server.info(),
        ));
        let mut win = self.predecessors.on_won(self.now(), held);
        if options.wait.deadline().is_some() {
            self.worker.send(LockEvent::Won);
        }
        self.check_cancelled()?;

        // Most runs have nothing to wait for, and find that out as they write their start.
        let may_start_at_once =
            !was_blocked && !options.tag_sessions && self.predecessors.waits_only_for_record(&win);
        let mut is_recorded =
            self.read_record(attempt, &mut win, may_start_at_once.then_some(&rows))?;

        match self.wait_for_earlier_jobs(attempt, &mut win, was_blocked) {
            Ok(true) => {}
            Ok(false) => {
                self.worker.tell(Notice::GivingBack);
                attempt.give_back()?;
                self.predecessors.on_refused();
                return Ok(None);
            }
            Err(error @ (AcquireError::Cancelled | AcquireError::Evicted)) => {
                // If it fails, the next run waits for longer.
                let _ = hand_on_wait(attempt, &win);
                return Err(error);
            }
            Err(error) => return Err(error),
        }

        // The last job is over, so whatever blocks from here on keeps no holder from its key.
        self.mark_waited_out(attempt, &win)?;
        if win.is_evicted {
            return Err(AcquireError::Evicted);
        }
        self.end_earlier_sessions(attempt, &win)?;
        // Safeguard: the winner of a key looks for runs with its ID.
        if !is_recorded {
            self.check_id(attempt, false)?;
        }
        let token = self.token(attempt)?;
        self.check_cancelled()?;
        if let Some(record) = &win.record
            && !is_recorded
        {
            is_recorded = self.write_start(attempt, record, &rows)?;
            self.check_cancelled()?;
        }
        self.unstarted = None;
        if is_recorded {
            self.worker.send(LockEvent::Recorded);
        }
        let lock = OwnLock {
            socket: attempt.server.socket(),
            info: attempt.lock_info(&win.held, token),
            set: win.held.clone(),
            rows,
            backend: attempt.server.backend_pid(),
            started: Arc::default(),
            clock: Arc::default(),
            host_index: attempt.server.info().host_index,
            taken_at: win.at,
        };
        Ok(Some((win, lock)))
    }

    /// Holds the lock until no earlier job can be running. Returns false if a holder wants it back.
    fn wait_for_earlier_jobs(
        &mut self,
        attempt: &mut Attempt<'_>,
        win: &mut Win,
        was_blocked: bool,
    ) -> Result<bool, AcquireError> {
        let mut told_of = None;
        let mut has_flushed = false;
        loop {
            self.check_cancelled()?;
            self.read_notifications(attempt)?;
            if self.is_delay_over(win, was_blocked) {
                return Ok(true);
            }
            let due = self.next_check(win);
            if self.now() < due {
                if let Wake::Notified(notification) = attempt.server.idle(due)? {
                    self.on_notification(attempt, &notification);
                }
                continue;
            }

            self.tell_of_delay(attempt, win, &mut told_of)?;
            if !has_flushed && self.now().since(win.at) > NOTIFY_TIME {
                has_flushed = true;
                attempt.server.flush_notifications()?;
            }
            let sent_before = self.now();
            let check = attempt.server.check(&win.held.all_keys())?;
            win.is_evicted = check.is_evicted;
            // A leader would only come back to wait for an unfinished run, so it does that first.
            let stays = self.options().wait == WaitPolicy::Leader && !win.unfinished.is_empty();
            if win.is_evicted && !stays {
                return Err(AcquireError::Evicted);
            }
            // Safeguard: the lock is given back to a holder that has lost its connection.
            if check.is_wanted_back {
                return Ok(false);
            }
            win.checked_at = Some(sent_before);
            // An end that has been recorded meanwhile ends the wait. A record may have been made,
            // too.
            let waits_for_runs =
                !win.unfinished.is_empty() && !self.is_delay_over(win, was_blocked);
            if waits_for_runs || win.record.is_none() {
                self.read_record(attempt, win, None)?;
            }
        }
    }

    fn is_delay_over(&self, win: &Win, was_blocked: bool) -> bool {
        let Some(checked_at) = win.checked_at else {
            return !was_blocked && self.predecessors.earliest_start(win).is_none();
        };
        // Safeguard: only a check that was sent after the delay shows that we held on through it.
        if self
            .predecessors
            .earliest_start(win)
            .is_some_and(|(until, _)| checked_at < until)
        {
            return false;
        }
        true
    }

    fn next_check(&self, win: &Win) -> Moment {
        let Some(checked_at) = win.checked_at else {
            return win.at;
        };
        let is_long = self.now() > win.at + 2 * RECLAIM_GRACE;
        let period = if is_long {
            CHECK_PERIODS[1]
        } else {
            CHECK_PERIODS[0]
        };
        let end_of_delay = self
            .predecessors
            .earliest_start(win)
            .map(|(until, _)| until);
        (checked_at + period.min(self.options().lease.keepalive)).capped(end_of_delay)
    }

    fn tell_of_delay(
        &self,
        attempt: &mut Attempt<'_>,
        win: &Win,
        told_of: &mut Option<Delay>,
    ) -> Result<(), DbError> {
        let now = self.now();
        let Some((until, delay)) = self
            .predecessors
            .earliest_start(win)
            .filter(|(until, _)| now < *until)
        else {
            return Ok(());
        };
        if told_of.as_ref().map(discriminant) != Some(discriminant(&delay)) {
            self.worker
                .tell(Notice::Delaying(until.since(now), delay.clone()));
            *told_of = Some(delay);
        }
        // Others can have the key beside us, and their delays need not come after ours.
        if attempt.set.shared {
            attempt.leave_queue(true)?;
        }
        Ok(())
    }

    /// Under `--tag-sessions`. It is only for keys that we took ourselves: under a borrowed one,
    /// the outer job is still running.
    fn end_earlier_sessions(
        &mut self,
        attempt: &mut Attempt<'_>,
        win: &Win,
    ) -> Result<(), AcquireError> {
        let options = self.options();
        // Sessions can appear during any delay, so only a start at the first round trip rules them
        // out.
        let has_none = !attempt.may_have_earlier_sessions
            && win.record.is_none()
            && self.predecessors.earliest_start(win).is_none();
        if !options.tag_sessions || win.held.shared || has_none {
            return Ok(());
        }
        loop {
            let progress = attempt
                .server
                .end_earlier_sessions(win.record.as_ref(), &win.held.keys);
            match progress.map_err(|error| self.record_failed(attempt, error))? {
                CleanupProgress::Done => return Ok(()),
                CleanupProgress::GaveUp => {
                    let why = "a statement with the tag of an earlier run is still running; \
                               if it is that job's, cancel it with pg_cancel_backend";
                    return Err(self.refusal(DbErrorKind::Refused.rejection(why)).into());
                }
                CleanupProgress::Waiting {
                    can_only_wait,
                    pause,
                } => {
                    if can_only_wait && options.wait.is_over(self.now()) {
                        return Err(attempt.busy(None));
                    }
                    self.sleep(self.now() + pause.min(options.lease.keepalive))?;
                }
            }
        }
    }

    /// The fencing token: an outer holder's, or under `--fence` a new one.
    pub fn token(&self, attempt: &mut Attempt<'_>) -> Result<Option<i64>, DbError> {
        if !self.options().fence || attempt.borrowed.token.is_some() {
            return Ok(attempt.borrowed.token);
        }
        match attempt.server.fencing_token() {
            Ok(token) => Ok(Some(token)),
            Err(error) if !error.is_rejection => Err(error),
            Err(error) => Err(self
                .refusal(error.reworded(format_args!("cannot commit the --fence token: {error}")))),
        }
    }
}

/// Otherwise a caller with a shorter timeout than the lease would begin the wait anew for ever.
fn hand_on_wait(attempt: &mut Attempt<'_>, win: &Win) -> Result<(), DbError> {
    let mut remaining = Vec::new();
    for run in win.remaining_waits() {
        let may_have_company = win.held.shared && !run.is_in_slot_of(&win.held);
        let alone = LockSet::new(&[run.key], Sharing::Exclusive);
        // Another winner of a shared key would count the shorter lease from its own, earlier win.
        // Safeguard: a wait is handed on only if nobody else is in it.
        if may_have_company && attempt.server.availability(&alone)? != Availability::Free {
            continue;
        }
        remaining.push(run);
    }
    match &win.record {
        Some(record) if !remaining.is_empty() => attempt.server.hand_on_wait(record, &remaining),
        _ => Ok(()),
    }
}
