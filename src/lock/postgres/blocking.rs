//! A wait inside `pg_advisory_lock`. The query runs in a thread of its own, so that it can be
//! cancelled.

use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::time::Duration;

use super::channel;
use crate::backend::session::CLEAR_NAME;
use crate::backend::transaction::Backend;
use crate::connecting::{Answer, DbError};
use crate::sys;

const CANCEL_PAUSE: Duration = Duration::from_millis(200);

/// Returns the query's result, or none if we have cancelled it. `gives_up` is asked at first, and
/// whenever `interrupt` is readable.
pub fn run(
    backend: &mut Backend,
    query: impl FnOnce(&mut Backend) -> Result<Answer, DbError> + Send,
    interrupt: BorrowedFd<'_>,
    gives_up: &mut dyn FnMut() -> bool,
) -> io::Result<Option<Result<Answer, DbError>>> {
    let (result, thread) = channel::pair::<(), _>()?;
    let (endpoint, pid) = (backend.connection.endpoint.clone(), backend.pid);
    // Closing the connection would leave the backend queued. The cancel is in SQL, since the
    // `postgres` crate's cancel request can crash PgBouncer 1.18. A role's own `SET role` would cost
    // it the right.
    let sql = format!(
        "{CLEAR_NAME}; SET LOCAL role = none; SET LOCAL jit = off;
             SELECT pg_catalog.pg_cancel_backend({pid})"
    );
    std::thread::scope(|scope| {
        sys::spawn_scoped(scope, "blocked", move || {
            let timeout = backend.timeout.take();
            thread.sender.send(query(backend));
            backend.timeout = timeout;
        })?;
        while !gives_up() {
            sys::wait_readable(&[result.as_fd(), interrupt], None);
            if let Ok(answer) = result.receive() {
                return Ok(Some(answer));
            }
        }
        // A cancel that overtakes the query is lost, so it is repeated.
        while result.receive().is_err() {
            let _ = endpoint.query_once(&sql, Duration::from_secs(1));
            sys::wait_readable(&[result.as_fd()], Some(CANCEL_PAUSE));
        }
        Ok(None)
    })
}
