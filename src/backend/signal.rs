//! Cancelling and terminating other backends.
//!
//! Pgpool-II takes the termination of one of its backends for the death of the server, and fails
//! over, unless it has passed on a lone `SELECT pg_terminate_backend(1234)` for that pid. A cancel
//! is safe.

use std::time::Duration;

use super::sql::{BACKEND_START, join};
use super::transaction::Backend;
use crate::connecting::DbError;
use crate::text::sql_literal;

/// For each statement about other sessions.
pub const STATEMENT_TIMEOUT: Duration = Duration::from_secs(2);

/// One backend, and no later one with its pid. The start is the server's own text, and is only ever
/// compared for equality, since clocks step. The server hides it for another role.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct BackendId {
    pub pid: i32,
    pub started: Option<String>,
}

/// The rows of `pg_stat_get_activity` for those of these backends that are still there.
fn activity_of(backends: &[&BackendId]) -> String {
    let each = backends.iter().map(|id| match &id.started {
        Some(started) => format!("({}, {}::numeric)", id.pid, sql_literal(started)),
        None => format!("({}, NULL::numeric)", id.pid),
    });
    format!(
        "pg_stat_get_activity(NULL) JOIN (VALUES {}) wanted (pid, started) USING (pid)
         WHERE (started IS NULL OR started = {BACKEND_START})",
        join(each, ", ")
    )
}

/// A role's own `SET role` would cost it the right to signal.
fn signal_all(
    backend: &mut Backend,
    function: &str,
    backends: &[&BackendId],
    condition: &str,
) -> Result<(), DbError> {
    let sql = format!(
        "SET LOCAL role = none; SELECT {function}(pid) FROM {} AND {condition}",
        activity_of(backends)
    );
    backend.guarded(&sql, STATEMENT_TIMEOUT).map(drop)
}

pub fn cancel(backend: &mut Backend, backends: &[&BackendId]) -> Result<(), DbError> {
    signal_all(backend, "pg_cancel_backend", backends, "true")
}

/// Only while they run a statement that began at one of `starts`, since a pooled backend goes on to
/// others.
pub fn cancel_statements(
    backend: &mut Backend,
    backends: &[&BackendId],
    starts: &[&str],
) -> Result<(), DbError> {
    let starts = sql_literal(&format!("{{{}}}", starts.join(",")));
    let is_same =
        format!("(query_start IS NULL OR date_part('epoch', query_start) = ANY ({starts}))");
    signal_all(backend, "pg_cancel_backend", backends, &is_same)
}

/// Only for backends whose client is known to be no Pgpool-II.
pub fn terminate_direct(backend: &mut Backend, backends: &[&BackendId]) -> Result<(), DbError> {
    signal_all(backend, "pg_terminate_backend", backends, "true")
}

/// For any backend. It takes up to four round trips.
pub fn terminate(backend: &mut Backend, id: &BackendId) -> Result<(), DbError> {
    let find = format!(
        "SET LOCAL role = none;
         SELECT true AS found FROM {};
         SELECT pg_stat_clear_snapshot()",
        activity_of(&[id])
    );
    let terminate = format!(
        "/*NO LOAD BALANCE*/ SELECT pg_terminate_backend({})",
        id.pid
    );
    backend.guarded_steps(STATEMENT_TIMEOUT, &find, |backend, answer| {
        if answer.is_true("found") {
            backend.send(&terminate)?;
        }
        Ok(())
    })
}
