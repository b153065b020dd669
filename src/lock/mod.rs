//! Acquiring, holding and releasing the lock. Start here.
//!
//! This runs in a worker thread, which takes the monitor's orders and sends it events (`messages`).
//! It knows nothing of the job's processes, prints nothing, and reaches the clock and the server
//! only through the traits in `server`. `postgres` implements those for real, and the simulation on
//! a model.

mod acquire;
mod after_job;
pub mod announcement;
pub mod evict;
mod hold;
mod holder;
pub mod messages;
pub mod postgres;
mod reclaim;
mod release;
pub mod server;
pub mod worker;

use crate::connecting::{DbError, DbErrorKind};
use crate::notice::Notice;
use crate::outcome::{Failure, Outcome};
use crate::time::WaitPolicy;
use acquire::error::AcquireError;
use holder::Holder;
use messages::{LockEvent, Task};
use worker::Worker;

/// The life of a lock.
pub fn run(worker: &Worker<'_>, task: Task) {
    match task {
        Task::Acquire { after_loss } => match acquire::acquire(worker, after_loss) {
            Ok(Some(holder)) => hold_and_release(worker, holder),
            Ok(None) => after_job::serve_borrowed(worker),
            Err(error) => give_up(worker, error),
        },
        Task::Reclaim(lost) => {
            if let Some(holder) = reclaim::reclaim(worker, &lost) {
                hold_and_release(worker, holder);
            }
        }
    }
}

fn hold_and_release(worker: &Worker<'_>, mut holder: Holder<'_>) {
    let result = match despite_cancels(|| hold::hold(worker, &mut holder)) {
        Ok(Some(order)) => despite_cancels(|| release::release(&mut holder, order)),
        // Another worker has taken over.
        Ok(None) => return,
        Err(error) => Err(error),
    };
    match result {
        Ok(()) => {
            drop(holder);
            worker.send(LockEvent::Released);
        }
        Err(error) => {
            worker.send(LockEvent::Disconnected(error.text));
            // The server may still hold the lock, and closing would free it under a running job.
            while !worker.orders().is_abandoned {
                worker.environment.sleep(None);
            }
        }
    }
}

/// Somebody's `pg_cancel_backend` can hit any statement, and leaves the lock as it was.
fn despite_cancels<T>(mut step: impl FnMut() -> Result<T, DbError>) -> Result<T, DbError> {
    loop {
        match step() {
            Err(error) if error.is_cancel() => {}
            result => return result,
        }
    }
}

fn give_up(worker: &Worker<'_>, error: AcquireError) {
    let (notice, outcome) = match error {
        AcquireError::Cancelled => return worker.send(LockEvent::Released),
        AcquireError::AwaitsRun => unreachable!("`acquire` tries again after that"),
        AcquireError::Evicted => {
            worker.send(LockEvent::Evicted);
            while !worker.is_cancelled() {
                worker.environment.sleep(None);
            }
            return worker.send(LockEvent::Released);
        }
        AcquireError::Busy { location, blocker } => {
            let timed_out = worker.invocation.options.wait != WaitPolicy::NoWait;
            (
                Notice::Busy {
                    location,
                    blocker,
                    timed_out,
                },
                Outcome::Busy,
            )
        }
        AcquireError::AlreadyDone(run) => (Notice::AlreadyDone(run), Outcome::AlreadyDone),
        AcquireError::AlreadyFailed(run) => {
            let status = run.status.and_then(|status| u8::try_from(status).ok());
            let status = status.filter(|&status| status != 0);
            (Notice::AlreadyFailed(run), Outcome::AlreadyFailed(status))
        }
        AcquireError::Db(error) => {
            let failure = match error.kind {
                DbErrorKind::Settings => Failure::Usage,
                _ => Failure::NoServer,
            };
            (Notice::Error(error.text), Outcome::Failed(failure))
        }
    };
    worker.tell(notice);
    worker.send(LockEvent::GaveUp(outcome));
}
