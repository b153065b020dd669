//! `--server-queue`: waiting inside `pg_advisory_lock`.

use postgres::error::SqlState;

use super::attempt::Attempt;
use super::error::AcquireError;
use super::line::POLL;
use crate::connecting::DbErrorKind;
use crate::key::set::LockSet;
use crate::lock::messages::{LockEvent, Progress};
use crate::lock::worker::Worker;

/// Returns `None` if a holder that is taking the key back has cancelled the wait.
pub fn block(
    worker: &Worker<'_>,
    attempt: &mut Attempt<'_>,
) -> Result<Option<LockSet>, AcquireError> {
    let wait = worker.invocation.options.wait;
    // Nothing can be read while the connection is blocked.
    let blocker = attempt.blocker()?;
    let location = attempt.server.info().location.clone();
    attempt
        .server
        .start_blocking(&attempt.set, wait.deadline())?;
    let result = loop {
        // Closing the connection would leave the backend queued.
        if worker.is_cancelled() {
            attempt.server.cancel_blocking();
            return Err(AcquireError::Cancelled);
        }
        if worker.is_asked_to_describe() {
            let progress = Progress {
                position: None,
                location: location.clone(),
                blocker: blocker.clone(),
            };
            worker.send(LockEvent::Waiting(progress));
        }
        if let Some(result) = attempt.server.await_grant() {
            break result;
        }
    };
    match result {
        Ok(None) => Err(DbErrorKind::Declined
            .because("another client left the lock on the pooled backend")
            .into()),
        Ok(slot) => Ok(attempt.note_result(slot)),
        Err(error) if !error.is(&SqlState::QUERY_CANCELED) => Err(error.into()),
        // The server's statement timeout is the end of `-w`.
        Err(_) if wait.is_over(worker.now() + POLL) => Err(attempt.busy(blocker)),
        Err(_) => Ok(None),
    }
}
