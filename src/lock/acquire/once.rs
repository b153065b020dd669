//! `--once` and `--once-per`: whether another run with our ID keeps ours from taking place.

use std::time::Duration;

use super::attempt::Attempt;
use super::error::AcquireError;
use super::line::POLL;
use super::waiter::Waiter;
use crate::connecting::{DbError, DbErrorKind};
use crate::list::blocker::Blocker;
use crate::list::entry::State;
use crate::list::inspect::Whom;
use crate::notice::Notice;
use crate::record::period::{self, Period};
use crate::record::row::{self, PastRun, Precedent};

/// How long a winner with nothing to wait for may take to write its row.
const START_TIME: Duration = Duration::from_secs(3);
/// The longest pause between looks at a run that is waited for. Each is a login.
const LONGEST_PAUSE: Duration = Duration::from_secs(10);

impl Waiter<'_> {
    /// Under `--once` or `--once-per`, fails if the record says that this run must not take place.
    /// With `is_giving_up`, there will be no later check.
    pub fn check_id(
        &mut self,
        attempt: &mut Attempt<'_>,
        is_giving_up: bool,
    ) -> Result<(), AcquireError> {
        let Some(once) = &self.options().once else {
            return Ok(());
        };
        let runs = self
            .end_unstarted(attempt)
            .and_then(|()| attempt.server.runs_with_id(attempt.keys[0], once));
        let runs = runs.map_err(|error| match self.record_failed(attempt, error) {
            // The record was there when the wait began, so it is being restored.
            error if self.retry.awaited.is_some() && error.kind == DbErrorKind::Refused => {
                DbErrorKind::Declined.because(error)
            }
            error => error,
        })?;
        if runs.is_empty()
            && let Some(length) = period::meant_length(&once.id)
        {
            return Err(DbErrorKind::Settings.because(format_args!(
                "--once {} would run only once, and never again; to run in each period, write --once-per {length}",
                once.id
            )).into());
        }
        let skip = |run: &PastRun| Err(AcquireError::AlreadyDone(Box::new(run.clone())));
        match row::precedent(&runs, once.retry) {
            Precedent::Succeeded(run) => skip(run),
            Precedent::Failed(run) => Err(AcquireError::AlreadyFailed(Box::new(run.clone()))),
            Precedent::Running(_) if attempt.held.is_some() => Err(attempt.busy(None)),
            // Its host may have died, which only holding the key for its lease tells.
            Precedent::Running(run)
                if once.is_periodic() && (is_giving_up || has_key(attempt, run)?) =>
            {
                let (now, is_other) = (self.now(), self.has_awaited_another_than(run));
                if is_other || !self.options().may_take_over(now) {
                    return skip(run);
                }
                if self.retry.awaited.is_none() {
                    self.retry.awaited = Some((run.run, now));
                    self.worker.tell(Notice::AwaitingRun(Box::new(run.clone())));
                }
                Err(AcquireError::AwaitsRun)
            }
            Precedent::Running(_) => Ok(()),
            Precedent::None => match row::precedent(&runs, false) {
                Precedent::Failed(run)
                    if self.retry.awaited.is_some() && !self.takes_over_from(run) =>
                {
                    Err(AcquireError::AlreadyFailed(Box::new(run.clone())))
                }
                _ => Ok(()),
            },
        }
    }

    fn has_awaited_another_than(&self, run: &PastRun) -> bool {
        self.retry
            .awaited
            .is_some_and(|(awaited, _)| !awaited.is_of_same_process(run.run))
    }

    /// Otherwise each waiting host would repeat a failure in turn, or undo an operator's eviction.
    fn takes_over_from(&self, run: &PastRun) -> bool {
        let has_timed_out = run.outcome == "stopped" && run.status == Some(124);
        // A job that has taken half a period would still run when the next period's is due.
        let period = run.once.as_deref().and_then(Period::of_id);
        let is_too_long = period.is_some_and(|period| 2 * run.age > period.length());
        !self.has_awaited_another_than(run)
            && !is_too_long
            && run.outcome != "evicted"
            && !has_timed_out
            && self.options().may_take_over(self.now())
    }

    /// It keeps no connection meanwhile, since every host may be waiting for hours.
    pub fn pause_for_awaited_run(&mut self) -> Duration {
        let now = self.now();
        let waited = self
            .retry
            .awaited
            .map_or(Duration::ZERO, |(_, since)| now.since(since));
        let pause = (waited / 8).clamp(POLL, LONGEST_PAUSE);
        // The wait for the key begins only afterwards.
        self.began = now + pause;
        pause
    }

    /// Under `--once-per`: whether this holder may be about to start the period's run, as when cron
    /// fires on several hosts at once. Such a pglock has no row yet.
    pub fn may_be_starting(
        &mut self,
        attempt: &mut Attempt<'_>,
        holder: Option<&Blocker>,
    ) -> Result<bool, DbError> {
        let options = self.options();
        let mark = holder.and_then(|holder| Some(holder.client.identity()?.mark));
        let is_no_pglock = holder.is_some() && mark.is_none();
        if !options.is_periodic() || is_no_pglock {
            return Ok(false);
        }
        let Some(record) = attempt.server.open_record()? else {
            return Ok(false);
        };
        let unfinished = attempt
            .server
            .read_record(&record, &attempt.set)?
            .unfinished;
        if unfinished
            .iter()
            .any(|run| Some(run.run.mark().as_str()) == mark)
        {
            return Ok(false);
        }
        let longest_lease = unfinished
            .iter()
            .map(|run| run.lease)
            .max()
            .unwrap_or_default();
        let delay = longest_lease
            .max(options.lock_delay)
            .max(options.lease.start_delay());
        self.longest_start = self.longest_start.max(START_TIME + delay);
        Ok(self.now().since(attempt.opened_at) < self.longest_start)
    }
}

/// Whether the run's pglock is seen to hold the key, or to be taking it back.
fn has_key(attempt: &mut Attempt<'_>, run: &PastRun) -> Result<bool, DbError> {
    let holders = attempt
        .server
        .entries(&attempt.keys[..1], Whom::Holders, START_TIME)?;
    let mut holders = holders
        .iter()
        .flatten()
        .filter(|it| it.state <= State::Reclaiming);
    Ok(holders.any(|holder| holder.has_mark(&run.run.mark())))
}
