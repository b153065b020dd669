//! `--server-queue`: waiting inside `pg_advisory_lock`.

use super::attempt::Attempt;
use super::error::AcquireError;
use super::line::POLL;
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
    let progress = Progress {
        position: None,
        location: attempt.server.info().location.clone(),
        blocker: attempt.blocker()?,
    };
    let mut is_cancelled = false;
    let mut gives_up = || {
        is_cancelled = worker.is_cancelled();
        if !is_cancelled && worker.is_asked_to_describe() {
            worker.send(LockEvent::Waiting(progress.clone()));
        }
        is_cancelled
    };
    let server = &mut attempt.server;
    match server.block(&attempt.set, wait.deadline(), &mut gives_up)? {
        None if is_cancelled => Err(AcquireError::Cancelled),
        // The server's statement timeout is the end of `-w`.
        None if wait.is_over(worker.now() + POLL) => Err(attempt.busy(progress.blocker)),
        slot => Ok(attempt.note_result(slot)),
    }
}
