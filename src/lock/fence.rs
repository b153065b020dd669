//! The fencing token: a transaction id that is committed while the lock is held.
//!
//! The id goes backwards after a crash unless the transaction wrote something and waited for the
//! disk. An empty logical message is the write that needs no table and no privilege.

use std::time::Duration;

use super::attempt::Attempt;
use super::backend::{Backend, Transaction};
use super::sql::{self, Scope};
use super::startup;
use crate::model::duration::brief;
use crate::model::time::{Moment, WaitPolicy};
use crate::pg::{DbError, DbErrorKind};

const LONGEST_STANDBY_WAIT: Duration = Duration::from_secs(10);

fn token_statement(synchronous_commit: &str) -> String {
    format!(
        "SET LOCAL synchronous_commit = {synchronous_commit}; \
         SELECT txid_current() AS token, pg_logical_emit_message(true, 'pglock', ''::text), \
           current_setting('synchronous_standby_names') <> '' AS replicated"
    )
}

/// `scope` is that of the locks, which are session locks afterwards.
pub fn token(attempt: &mut Attempt<'_>, scope: Scope) -> Result<i64, DbError> {
    let backend = &mut attempt.backend;
    let mut sql = token_statement("local");
    if scope == Scope::Transaction {
        sql = format!("{sql}; {}", sql::retake(&attempt.set, Scope::Session));
    }
    let answer = backend
        .run(&sql, if backend.in_transaction() { Transaction::Renew } else { Transaction::AsIs })?;
    if !answer.is_true("replicated") {
        return answer.get("token");
    }
    let timeout = (attempt.request.lease.until_expiry() / 2).min(LONGEST_STANDBY_WAIT);
    let Some(token) = replicated_token(backend, Moment::after(timeout))? else {
        let kind = match attempt.request.wait {
            WaitPolicy::Leader => DbErrorKind::Declined,
            _ => DbErrorKind::Refused,
        };
        return Err(kind.because(format_args!(
            "no synchronous standby confirmed the --fence token within {}",
            brief(timeout)
        )));
    };
    // The token counts only if the lock was still ours after it.
    backend.query("")?;
    Ok(token)
}

/// No timeout ends a commit that waits for a standby, and its backend would keep the lock for ever.
/// So a second connection, which holds nothing, does the waiting.
fn replicated_token(holder: &mut Backend, deadline: Moment) -> Result<Option<i64>, DbError> {
    let mut second = startup::connect_beside(holder, deadline)?;
    second.timeout = Some(deadline.remaining());
    match second.run(&token_statement("on"), Transaction::Commit) {
        Ok(answer) => answer.get("token").map(Some),
        Err(_) if deadline.has_passed() => {
            let end = format!(
                "SET LOCAL role = none; SELECT pg_cancel_backend(pid) FROM pg_stat_get_activity({}) \
                 WHERE wait_event = 'SyncRep' AND query LIKE '%pg_logical_emit_message(true, ''pglock''%'",
                second.pid
            );
            holder.optional(&end, Duration::from_secs(1)).map(|_| None)
        }
        Err(error) => Err(error),
    }
}
