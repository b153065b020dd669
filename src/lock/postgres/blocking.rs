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

/// The backend comes back with the query's result, or with none if we have cancelled it. `gives_up`
/// is asked at first, and whenever `interrupt` is readable.
pub fn run(
    mut backend: Backend,
    query: impl FnOnce(&mut Backend) -> Result<Answer, DbError> + Send + 'static,
    interrupt: BorrowedFd<'_>,
    gives_up: &mut dyn FnMut() -> bool,
) -> io::Result<(Backend, Option<Result<Answer, DbError>>)> {
    let (result, thread) = channel::pair::<(), _>()?;
    let (endpoint, pid) = (backend.connection.endpoint.clone(), backend.pid);
    sys::spawn_thread("blocked", move || {
        let timeout = backend.timeout.take();
        let answer = query(&mut backend);
        backend.timeout = timeout;
        thread.sender.send((backend, answer));
    })?;
    while !gives_up() {
        sys::wait_readable(&[result.as_fd(), interrupt], None);
        if let Ok((backend, answer)) = result.receive() {
            return Ok((backend, Some(answer)));
        }
    }

    // Closing the connection would leave the backend queued. The cancel is in SQL, since the
    // `postgres` crate's cancel request can crash PgBouncer 1.18. A role's own `SET role` would cost
    // it the right.
    let sql = format!(
        "{CLEAR_NAME}; SET LOCAL role = none; SET LOCAL jit = off;
             SELECT pg_catalog.pg_cancel_backend({pid})"
    );
    // A cancel that overtakes the query is lost, so it is repeated.
    loop {
        if let Ok((backend, _)) = result.receive() {
            return Ok((backend, None));
        }
        let _ = endpoint.query_once(&sql, Duration::from_secs(1));
        sys::wait_readable(&[result.as_fd()], Some(CANCEL_PAUSE));
    }
}
