//! Commits that a promoted synchronous standby would have too.
//!
//! They are made on the lock's own connection, since a full pool or a smart shutdown refuses
//! another. No timeout ends the wait for a standby, so only a wait that lasts too long takes a
//! second connection, to cancel it.

use std::sync::{Arc, Weak};
use std::time::Duration;

use super::session::CLEAR_NAME;
use super::transaction::Backend;
use crate::connecting::{Answer, DbError, DbErrorKind, OnStall};
use crate::duration::brief;
use crate::sys;
use crate::text::sql_literal;
use crate::time::Moment;

/// How long the cancel gets to take effect before the connection is closed.
const CANCEL_TIME: Duration = Duration::from_secs(3);
const CANCEL_PAUSE: Duration = Duration::from_millis(200);

/// Like [`Backend::write`]. If no standby confirms the commit, that is a rejection,
/// and the commit has still been made on the primary.
pub fn write_replicated(
    backend: &mut Backend,
    sql: &str,
    timeout: Duration,
) -> Result<Answer, DbError> {
    let cancel = canceller(backend);
    let cancel_in_thread = cancel.clone();
    let act = Arc::new(move |waiting: Weak<()>| {
        let cancel = cancel_in_thread.clone();
        let _ = sys::spawn_thread("cancel", move || {
            while waiting.strong_count() > 0 {
                cancel();
                std::thread::sleep(CANCEL_PAUSE);
            }
        });
    });
    let usual_on_stall = backend.connection.on_stall.replace(OnStall {
        after: timeout,
        act,
    });
    let usual_timeout = backend.timeout.replace(timeout + CANCEL_TIME);

    // A wait that is cancelled, by us or by anybody, ends in success. Only a WARNING tells.
    let sql = format!("SET LOCAL client_min_messages = warning; {sql}");
    let began = Moment::now();
    let result = backend.write(&sql, "on", timeout);
    backend.connection.on_stall = usual_on_stall;
    backend.timeout = usual_timeout;

    let is_late = began.elapsed() >= timeout;
    match result {
        Ok(_) if backend.connection.was_warned() => {
            let why = if is_late {
                format!(
                    "no synchronous standby confirmed it within {}",
                    brief(timeout)
                )
            } else {
                "no synchronous standby confirmed it before the wait was cancelled".to_owned()
            };
            Err(DbError {
                may_have_committed: true,
                ..DbErrorKind::Refused.rejection(why)
            })
        }
        // Closing the connection has made room in a full pool, and the backend still has the key.
        Err(error) if is_late && !error.is_rejection => {
            cancel();
            Err(error)
        }
        result => result,
    }
}

/// Cancels in SQL, since the `postgres` crate's cancel request can crash PgBouncer 1.18.
fn canceller(backend: &Backend) -> impl Fn() + Clone + Send + Sync + use<> {
    let endpoint = backend.connection.endpoint.clone();
    // Outside a transaction a pooler may have given us another backend, so the name decides.
    let sql = format!(
        "SET LOCAL role = none; SET LOCAL jit = off; SET LOCAL search_path = pg_catalog, pg_temp;
         SELECT pg_cancel_backend(pid)
         FROM pg_stat_get_activity(NULL)
         WHERE wait_event = 'SyncRep' AND application_name = {};
         {CLEAR_NAME}",
        sql_literal(&backend.session.application)
    );
    move || drop(endpoint.query_once(&sql, CANCEL_TIME))
}
