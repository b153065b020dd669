//! Keeping a lock: the heartbeats, and what a holder polls for between them.

use std::time::Duration;

use super::holder::{Holder, end_backends};
use super::messages::{LockEvent, Release};
use super::worker::Worker;
use crate::connecting::{DbError, Wake};
use crate::key::derived::EVICT_CHANNEL;
use crate::list::entry::State;
use crate::list::inspect::Whom;
use crate::notice::Notice;
use crate::time::{Moment, SECOND};

/// The first heartbeat stays out of the way of the job's start, and a short job needs none.
const FIRST_HEARTBEAT: Duration = Duration::from_millis(10);
/// Leaving the line wakes the server and the next waiter, which would slow the job's start.
const JOB_START_TIME: Duration = Duration::from_millis(2);

/// When each thing is next due.
struct Schedule {
    heartbeat: Moment,
    /// Seeing whether the record has our rows.
    row_check: Moment,
    /// Seeing whether another program is blocked on our keys. That is told only once.
    blocked_check: Option<Moment>,
}

/// Sends heartbeats and carries out orders, until the one to release the lock. Returns `None` if
/// the monitor drops this worker instead.
pub fn hold(worker: &Worker<'_>, holder: &mut Holder<'_>) -> Result<Option<Release>, DbError> {
    let (now, invocation) = (worker.now(), worker.invocation);
    let mut schedule = Schedule {
        heartbeat: now + FIRST_HEARTBEAT,
        row_check: if holder.has_read_record {
            now + invocation.options.lease.keepalive
        } else {
            now
        },
        blocked_check: invocation.warns.then_some(now + SECOND),
    };
    holder.server.start_holding();
    if !holder.tickets.is_empty() {
        holder.server.idle(now + JOB_START_TIME)?;
        holder.server.leave_line(&holder.tickets, true)?;
        holder.tickets.clear();
    }
    loop {
        let orders = worker.orders();
        if orders.is_abandoned {
            return Ok(None);
        }
        if orders.is_adopted {
            end_backends(
                &mut *holder.server,
                &std::mem::take(&mut holder.old_backends),
            )?;
        }
        // The end is ordered before the release, so it has its try first.
        let next_step =
            holder
                .after_job
                .advance(worker, &orders, &mut *holder.server, &holder.lock)?;
        if orders.release.is_some() {
            return Ok(orders.release);
        }
        if worker.now() >= schedule.heartbeat {
            schedule.heartbeat = holder.server.heartbeat(&holder.lock)?;
            poll(worker, holder, &mut schedule)?;
            warn_of_blocked(worker, holder, &mut schedule)?;
            holder.server.show_holder(&holder.lock)?;
        }
        if let Wake::Notified(notification) =
            holder.server.idle(schedule.heartbeat.capped(next_step))?
            && notification.channel == EVICT_CHANNEL
        {
            poll(worker, holder, &mut schedule)?;
            holder.server.show_holder(&holder.lock)?;
        }
    }
}

/// Polls for an eviction, and for a record that lacks our rows. The record may have been made,
/// emptied or restored under the job, or a standby promoted without them.
fn poll(
    worker: &Worker<'_>,
    holder: &mut Holder<'_>,
    schedule: &mut Schedule,
) -> Result<(), DbError> {
    let Some(found) = holder.server.poll_as_holder(&holder.lock.set.all_keys())? else {
        return Ok(());
    };
    if found.is_evicted {
        worker.send(LockEvent::Evicted);
    }
    let rows = &holder.lock.rows;
    if !found.has_record || worker.now() < schedule.row_check || rows.has_ended() {
        return Ok(());
    }
    let mut pause = worker.invocation.options.lease.keepalive;
    match holder.server.keep_rows(rows) {
        Ok(true) => worker.send(LockEvent::Recorded),
        Ok(false) => {}
        Err(error) if !error.is_rejection => return Err(error),
        Err(_) if rows.is_needed() => {}
        // Each failure is a line in the server's log.
        Err(_) => pause *= 12,
    }
    schedule.row_check = worker.now() + pause * 9 / 10;
    Ok(())
}

/// Reading `pg_locks` briefly stalls the server's lock manager, so this gets rarer with time.
fn warn_of_blocked(
    worker: &Worker<'_>,
    holder: &mut Holder<'_>,
    schedule: &mut Schedule,
) -> Result<(), DbError> {
    if schedule.blocked_check.is_none_or(|due| worker.now() < due) {
        return Ok(());
    }
    schedule.blocked_check = None;
    let timeout = worker.invocation.options.lease.diagnostic_timeout();
    let entries = holder
        .server
        .entries(&holder.lock.set.all_keys(), Whom::Holders, timeout)?;
    // A server that could not answer is not asked again.
    let Some(entries) = entries else {
        return Ok(());
    };
    if let Some(blocked) = entries
        .into_iter()
        .find(|entry| entry.state == State::Blocked)
    {
        worker.tell(Notice::Blocking(Box::new(blocked)));
    } else {
        let pause = (worker.now().since(holder.lock.taken_at) / 4).clamp(SECOND, 60 * SECOND);
        schedule.blocked_check = Some(worker.now() + pause);
    }
    Ok(())
}
