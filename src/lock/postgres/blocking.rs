//! A wait inside `pg_advisory_lock`. The query runs in a thread of its own, so that it can be
//! cancelled.

use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::time::Duration;

use super::channel::{self, Channel};
use crate::backend::session::CLEAR_NAME;
use crate::backend::transaction::Backend;
use crate::connecting::{Answer, DbError, Endpoint};
use crate::sys;

const CANCEL_PAUSE: Duration = Duration::from_millis(200);

/// The backend comes back with the query's result.
type Unblocked = (Backend, Result<Answer, DbError>);

pub struct Blocking {
    result: Channel<(), Unblocked>,
    endpoint: Endpoint,
    pid: i32,
}

impl Blocking {
    pub fn start(
        mut backend: Backend,
        query: impl FnOnce(&mut Backend) -> Result<Answer, DbError> + Send + 'static,
    ) -> io::Result<Self> {
        let (result, thread) = channel::pair()?;
        let blocking = Self {
            result,
            endpoint: backend.connection.endpoint.clone(),
            pid: backend.pid,
        };
        sys::spawn_thread("blocked", move || {
            let timeout = backend.timeout.take();
            let answer = query(&mut backend);
            backend.timeout = timeout;
            thread.sender.send((backend, answer));
        })?;
        Ok(blocking)
    }

    /// `None` if `interrupt` becomes readable first.
    pub fn wait(&self, interrupt: BorrowedFd<'_>) -> Option<Unblocked> {
        sys::wait_readable(&[self.result.as_fd(), interrupt], None);
        self.result.receive().ok()
    }

    /// It cancels in SQL, since the `postgres` crate's cancel request can crash PgBouncer 1.18.
    pub fn cancel(self) -> Backend {
        // A role's own `SET role` would cost it the right.
        let sql = format!(
            "{CLEAR_NAME}; SET LOCAL role = none; SET LOCAL jit = off;
             SELECT pg_catalog.pg_cancel_backend({})",
            self.pid
        );
        // A cancel that overtakes the query is lost, so it is repeated.
        loop {
            if let Ok((backend, _)) = self.result.receive() {
                return backend;
            }
            let _ = self.endpoint.query_once(&sql, Duration::from_secs(1));
            sys::wait_readable(&[self.result.as_fd()], Some(CANCEL_PAUSE));
        }
    }
}
