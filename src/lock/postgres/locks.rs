//! The statements that take, read and give back the locks themselves.

use std::time::Duration;

use postgres::error::SqlState;

use crate::backend::signal::BackendId;
use crate::backend::sql::{self, AcquireMode, BACKEND_START, LOCKS, RECORD, THIS_DATABASE};
use crate::backend::startup;
use crate::backend::transaction::Backend;
use crate::connecting::{Answer, Connection, DbError, DbErrorKind};
use crate::invocation::Invocation;
use crate::key::Key;
use crate::key::set::LockSet;
use crate::lock::announcement::Announcement;
use crate::lock::server::Claim;
use crate::sessions::cleanup;

pub const CLAIMS_TIMEOUT: Duration = Duration::from_millis(500);

/// The columns with which the first round trip tries for the set.
pub fn first_try(invocation: &Invocation, set: &LockSet, connection: &Connection) -> Vec<String> {
    let take = |xact| sql::take(set, xact, AcquireMode::IfNoWaiters);
    let is_direct = startup::is_direct(&invocation.application);
    let mut cases = format!("WHEN {is_direct} THEN {}", take(invocation.options.xact));
    // Planning the second case is a quarter of the server's work for this statement.
    if !connection.leads_to_postgres() {
        cases += &format!(
            " WHEN {} THEN {}",
            may_take_on_pooled_backend(set),
            take(true)
        );
    }
    let mut columns = vec![format!("CASE {cases} END AS slot"), RECORD.into()];
    if invocation.options.tag_sessions {
        columns.push(format!("{} AS untagged", cleanup::none_tagged(&set.keys)));
    }
    columns
}

/// A pooler may roll back and reuse the backend, so nothing is taken there on a standby either.
fn may_take_on_pooled_backend(set: &LockSet) -> String {
    format!(
        "NOT pg_is_in_recovery() AND {}",
        sql::nothing_inherited(set)
    )
}

/// Goes for the set. Where only a transaction keeps a lock safe, it leaves one open.
///
/// After a try that lost, some transaction locks may be held until the transaction ends.
pub fn take(backend: &mut Backend, set: &LockSet, mode: AcquireMode) -> Result<Answer, DbError> {
    let is_pooled = backend.server.pooled;
    let mut take = sql::take(set, backend.locks_in_transaction, mode);
    if is_pooled {
        take = format!(
            "CASE WHEN {} THEN {take} END",
            may_take_on_pooled_backend(set)
        );
    }
    let sql = format!("SELECT {take} AS slot, {RECORD}");
    // No error undoes a session lock, so that needs no savepoint.
    let answer = if backend.in_transaction() && !backend.locks_in_transaction {
        backend.query(&sql)
    } else {
        backend.query_pinned(&sql)
    };
    match answer {
        Err(error) if is_pooled && error.is(&SqlState::INSUFFICIENT_PRIVILEGE) => {
            Err(DbErrorKind::Refused.because(format_args!(
                "{error}; behind a pooler pglock needs it, to rule out a lock that another client left"
            )))
        }
        result => result,
    }
}

/// Gives back the set and the shared locks `beside` it, and makes the announcements.
pub fn unlock(
    backend: &mut Backend,
    set: &LockSet,
    beside: &[Key],
    announcements: &[(Key, Announcement)],
) -> Result<(), DbError> {
    let mut unlock = String::new();
    // Transaction locks go with the commit.
    if !backend.has_transaction_locks() {
        let beside = beside.iter().map(|&key| (key, true));
        unlock = sql::unlock_each(&set.locks().chain(beside).collect::<Vec<_>>());
    }
    let mut columns = Vec::new();
    for &(key, announcement) in announcements {
        columns.push(match announcement {
            // A waiter in the server's own queue holds no marker that shows that it waits.
            Announcement::Released { next: Some(_) } => sql::notify(key, &announcement.payload()),
            _ => sql::wake_waiters(key, &announcement.payload()),
        });
    }
    backend.notify_and_commit(&format!("{unlock}; {}", sql::select(columns)))
}

pub fn claims(backend: &mut Backend, keys: &[Key]) -> Result<Option<Vec<Claim>>, DbError> {
    let sql = format!(
        "SET LOCAL role = none;
         SELECT pid, classid, objid, objsubid, granted, mode = 'ShareLock' AS shared, application_name,
                {BACKEND_START} AS started,
                starts_with(query, 'SELECT ''') OR starts_with(query, 'SELECT E''') AS shows_message
         FROM {LOCKS}
         LEFT JOIN pg_stat_get_activity(NULL) USING (pid)
         WHERE locktype = 'advisory' AND {THIS_DATABASE} AND ({})",
        sql::join(keys.iter().copied().map(sql::is_lock_on), " OR ")
    );
    let Some(answer) = backend.optional(&sql, CLAIMS_TIMEOUT)? else {
        return Ok(None);
    };
    let mut claims = Vec::new();
    for row in answer.rows_with("classid") {
        claims.push(Claim {
            backend: BackendId {
                pid: row.optional("pid").unwrap_or(0),
                started: row.optional("started"),
            },
            key: Key::from_columns(row.get("classid")?, row.get("objid")?, row.get("objsubid")?),
            is_shared: row.is_true("shared"),
            is_granted: row.is_true("granted"),
            application: row.optional("application_name").unwrap_or_default(),
            shows_message: row.is_true("shows_message"),
        });
    }
    Ok(Some(claims))
}
