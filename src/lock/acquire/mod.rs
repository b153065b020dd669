//! Getting the lock, over as many connections as it takes. Start here.
//!
//! On each connection (`attempt`), the waiter waits for its turn (`turn`) and wins the keys. Then
//! it makes sure that no earlier job is still running (`start`). `retry` decides what follows a
//! failure.

mod attempt;
pub mod error;
mod line;
mod observe;
mod once;
mod predecessors;
mod queue;
mod retry;
mod rows;
mod start;
mod turn;
mod waiter;

use std::time::Duration;

use super::holder::Holder;
use super::messages::{Grant, LockEvent, OwnLock};
use super::worker::Worker;
use crate::connecting::DbErrorKind;
use attempt::Attempt;
use error::AcquireError;
use predecessors::Win;
use turn::Waited;
use waiter::Waiter;

/// What one connection came to.
enum Round<'a> {
    Held(Box<Holder<'a>>),
    Borrowed,
    /// Connect again after this time.
    Pause(Duration),
}

/// Gets the lock and sends the monitor its grant. Returns `None` if outer holders have everything.
pub fn acquire<'a>(
    worker: &'a Worker<'a>,
    after_loss: bool,
) -> Result<Option<Holder<'a>>, AcquireError> {
    let mut waiter = Waiter::new(worker);
    let mut pause = Duration::ZERO;
    if after_loss {
        pause = waiter.retry.after_loss();
        waiter.predecessors.on_disconnected();
    }
    loop {
        let now = worker.now();
        let deadline = worker
            .invocation
            .options
            .wait
            .deadline()
            .filter(|&deadline| deadline > now);
        waiter.sleep((now + pause).capped(deadline))?;
        let round = match Attempt::open(worker) {
            Ok(attempt) => use_connection(&mut waiter, attempt)?,
            Err(error) => Round::Pause(waiter.retry.on_error(error, &mut waiter.predecessors)?),
        };
        match round {
            Round::Held(holder) => return Ok(Some(*holder)),
            Round::Borrowed => return Ok(None),
            Round::Pause(next) => pause = next,
        }
    }
}

fn use_connection<'a>(
    waiter: &mut Waiter<'a>,
    mut attempt: Attempt<'a>,
) -> Result<Round<'a>, AcquireError> {
    waiter.retry.on_connected(attempt.server.info().pooled);
    waiter.predecessors.on_connected(waiter.worker.now());
    let error = loop {
        let (held, was_blocked) = match waiter.wait_for_turn(&mut attempt) {
            Ok(Waited::Won(held)) => (held, false),
            Ok(Waited::Granted(held)) => (held, true),
            Ok(Waited::Borrowed) => return borrowed(waiter, attempt),
            Ok(Waited::Reconnect) if attempt.server.info().pooled => {
                return Ok(Round::Pause(waiter.retry.pause_between_logins()));
            }
            Ok(Waited::Reconnect) => return Ok(Round::Pause(waiter.retry.pause_for_room())),
            Err(error) => break error,
        };
        match waiter.lead_up_to_start(&mut attempt, held, was_blocked) {
            Ok(Some((win, lock))) => return Ok(holding(waiter, attempt, &win, lock)),
            // It was given back to an earlier holder.
            Ok(None) => {}
            Err(error) => break error,
        }
    };

    let error = match error {
        AcquireError::Db(error) if error.kind.is_transient() && !error.is_rejection => {
            if attempt.held.is_some() {
                waiter.retry.on_lost_win();
            }
            error
        }
        error => match clean_up(waiter, &mut attempt, error) {
            AcquireError::Db(error) => error,
            AcquireError::AwaitsRun => return Ok(Round::Pause(waiter.pause_for_awaited_run())),
            other => return Err(other),
        },
    };
    let (key, location) = (&waiter.options().keys[0], &attempt.server.info().location);
    let in_context = error.reworded(format_args!("cannot get {key} in {location}: {error}"));
    match error.kind {
        DbErrorKind::Settings => Err(error.into()),
        DbErrorKind::Refused => Err(in_context.into()),
        DbErrorKind::Declined | DbErrorKind::Unreachable => {
            let pause = waiter
                .retry
                .on_error(in_context, &mut waiter.predecessors)?;
            Ok(Round::Pause(pause))
        }
    }
}

/// Leaves nothing of ours on a connection that may still work. Returns the final reason for giving
/// up.
fn clean_up(
    waiter: &mut Waiter<'_>,
    attempt: &mut Attempt<'_>,
    error: AcquireError,
) -> AcquireError {
    let _ = waiter.end_unstarted(attempt);
    let _ = attempt.give_back();
    let _ = attempt.leave_queue(false);
    // The run with our ID may have ended meanwhile.
    if let AcquireError::Busy { .. } = error
        && let Err(done) = waiter.check_id(attempt, true)
        && !matches!(done, AcquireError::Db(_) | AcquireError::Busy { .. })
    {
        return done;
    }
    error
}

fn holding<'a>(waiter: &Waiter<'a>, attempt: Attempt<'a>, win: &Win, lock: OwnLock) -> Round<'a> {
    let holder = Holder {
        tickets: attempt.queue.map(|queue| queue.tickets).unwrap_or_default(),
        has_read_record: win.record.is_some(),
        has_start_delay: win.record.is_none() || win.young_until.is_some(),
        ..Holder::new(attempt.server, lock)
    };
    waiter.worker.send(LockEvent::Acquired {
        grant: holder.grant(attempt.borrowed.streams),
        sent_at: holder.server.last_ack_sent_at(),
        taken_at: win.at,
    });
    Round::Held(Box::new(holder))
}

/// Outer holders have everything, so the connection is closed.
fn borrowed<'a>(waiter: &Waiter<'a>, mut attempt: Attempt<'a>) -> Result<Round<'a>, AcquireError> {
    waiter.worker.send(LockEvent::Won);
    let token = waiter.token(&mut attempt)?;
    let grant = Box::new(Grant {
        server: attempt.server.info().clone(),
        info: attempt.lock_info(&attempt.set, token),
        own: None,
        outer_streams: attempt.borrowed.streams,
    });
    drop(attempt.server);
    waiter.sleep(waiter.worker.now() + waiter.options().lock_delay)?;
    waiter.worker.send(LockEvent::Borrowed(grant));
    Ok(Round::Borrowed)
}
