//! [`Locks`] on a real backend.

use std::time::Duration;

use postgres::error::SqlState;

use super::RealServer;
use crate::backend::sql::{self, AcquireMode, RECORD};
use crate::backend::startup;
use crate::backend::transaction::{Backend, Then};
use crate::connecting::{Answer, Connection, DbError, DbErrorKind, allow_rejection};
use crate::invocation::Invocation;
use crate::key::Key;
use crate::key::set::LockSet;
use crate::list::entry::Entry;
use crate::list::inspect::{self, Whom};
use crate::lock::announcement::Announcement;
use crate::lock::server::{Availability, Locks};
use crate::sessions::cleanup;

impl Locks for RealServer<'_> {
    fn take(&mut self, set: &LockSet, mode: AcquireMode) -> Result<Option<u32>, DbError> {
        let answer = take(&mut self.backend, set, mode)?;
        if mode != AcquireMode::Reclaim {
            return self.note_try(&answer, set);
        }
        // The transaction has the reclaim markers, and stays open.
        let slot = self.note_locks(&answer, set);
        if slot.is_none() && self.backend.locks_in_transaction {
            self.backend.undo_keep()?;
        }
        Ok(slot)
    }

    fn availability(&mut self, set: &LockSet) -> Result<Availability, DbError> {
        let sql = format!(
            "SELECT CASE WHEN {} THEN 'free' WHEN {} THEN 'held' END AS state, {RECORD}",
            sql::is_available(set),
            sql::is_free(set.all_keys()[0].low_marker(), false)
        );
        let answer = self.backend.query(&sql, Then::Unchanged)?;
        self.note_record(&answer);
        Ok(match answer.text("state") {
            Some("free") => Availability::Free,
            Some(_) => Availability::Held,
            None => Availability::Contended,
        })
    }

    fn is_reclaimed(&mut self, keys: &[Key]) -> Result<bool, DbError> {
        let sql = format!("SELECT {} AS unclaimed", sql::nobody_reclaims(keys));
        Ok(!self
            .backend
            .query(&sql, Then::Unchanged)?
            .is_true("unclaimed"))
    }

    fn entries(
        &mut self,
        keys: &[Key],
        whom: Whom,
        timeout: Duration,
    ) -> Result<Option<Vec<Entry>>, DbError> {
        allow_rejection(inspect::on_keys(&mut self.backend, keys, whom, timeout))
    }

    fn release(
        &mut self,
        set: &LockSet,
        announcements: &[(Key, Announcement)],
    ) -> Result<(), DbError> {
        let timestamps = self.timestamps.clone().unwrap_or_default();
        let backend = &mut self.backend;
        let mut unlock = String::new();
        // Transaction locks go with the commit.
        if !backend.has_transaction_locks() {
            let timestamps = timestamps.into_iter().map(|key| (key, true));
            unlock = sql::unlock_each(&set.locks().chain(timestamps).collect::<Vec<_>>());
        }
        let mut columns = Vec::new();
        for &(key, announcement) in announcements {
            columns.push(match announcement {
                // A waiter in the server's own queue holds no marker that shows that it waits.
                Announcement::Released { next: Some(_) } => {
                    sql::notify(key, &announcement.payload())
                }
                _ => sql::wake_waiters(key, &announcement.payload()),
            });
        }
        backend.notify(&format!("{unlock}; {}", sql::select(columns)), Then::Commit)
    }

    fn end_transaction(&mut self) -> Result<(), DbError> {
        self.backend.end_transaction()
    }
}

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
    let mut sql = format!("SELECT {take} AS slot, {RECORD}");
    // Until this transaction is renewed, that tells the waiters that poll that their line is moving.
    if is_pooled && mode == AcquireMode::Try {
        let marker = set.all_keys()[0].low_marker();
        sql += &format!(", {}", sql::call("try_advisory_xact_lock", marker, true));
    }
    // No error undoes a session lock, so that needs no savepoint.
    let then = if backend.in_transaction() && !backend.locks_in_transaction {
        Then::Unchanged
    } else {
        Then::Keep
    };
    match backend.query(&sql, then) {
        Err(error) if is_pooled && error.is(&SqlState::INSUFFICIENT_PRIVILEGE) => {
            Err(DbErrorKind::Refused.because(format_args!(
                "{error}; behind a pooler pglock needs it, to rule out a lock that another client left"
            )))
        }
        result => result,
    }
}
