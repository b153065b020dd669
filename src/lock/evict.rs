//! `--evict`: asking the pglocks that hold a key to stop their jobs and let go.
//!
//! Terminating a holder's backend would free the key under its job. So the evictor only holds a marker
//! that names the holder. The holder finds that, and obeys if the marker's owner could have terminated it.

use std::time::Duration;

use super::server::backend::{Backend, Transaction};
use super::server::inspect::{self, LISTING_TIMEOUT, LISTING_TTL};
use super::server::startup;
use super::sql::{self, LOCKS, THIS_DATABASE, is_superuser};
use crate::model::key::derived::EVICT_CHANNEL;
use crate::model::key::{Key, KeySpec};
use crate::model::listing::{Entry, State};
use crate::model::time::Moment;
use crate::pg::{DbError, DbErrorKind, Dial};

/// Shorter than the pause of a leader that has been evicted, so that it is seen to have let go.
const POLL: Duration = Duration::from_millis(100);
const VERIFY_TIMEOUT: Duration = Duration::from_millis(500);

pub struct Eviction {
    pub location: String,
    /// The pglocks that have not let go in time, and the other clients that hold the key.
    pub remaining: Vec<Entry>,
}

/// The server's rule for `pg_terminate_backend`, which took a second argument from PostgreSQL 14 on.
fn may_terminate(backend: &Backend, actor: &str, victim: &str) -> String {
    let arguments = if backend.server.version < 14_0000 { "int4" } else { "int4, int8" };
    format!(
        "has_function_privilege({actor}, 'pg_terminate_backend({arguments})', 'EXECUTE') \
         AND ({} OR NOT {} AND (pg_has_role({actor}, {victim}, 'USAGE') OR pg_has_role({actor}, 'pg_signal_backend', 'USAGE')))",
        is_superuser(actor),
        is_superuser(victim)
    )
}

/// A column for whether anybody holds one of this holder's markers.
pub fn is_asked(keys: &[Key], application: &str) -> String {
    let each = keys.iter().map(|key| sql::is_unheld(key.evict_marker(application)));
    format!("NOT ({}) AS evicted", sql::join(each, " AND "))
}

pub fn is_rightful(
    backend: &mut Backend,
    keys: &[Key],
    application: &str,
) -> Result<bool, DbError> {
    let markers = keys.iter().map(|key| sql::is_lock_on(key.evict_marker(application)));
    let sql = format!(
        "SELECT bool_or({}) AS rightful FROM {LOCKS} JOIN pg_stat_get_activity(NULL) USING (pid) \
         WHERE locktype = 'advisory' AND mode = 'ShareLock' AND {THIS_DATABASE} AND ({})",
        may_terminate(backend, "usesysid", "session_user"),
        sql::join(markers, " OR ")
    );
    Ok(backend.optional(&sql, VERIFY_TIMEOUT)?.is_some_and(|answer| answer.is_true("rightful")))
}

pub fn evict(dial: Dial<'_>, spec: KeySpec, until: Moment) -> Result<Eviction, DbError> {
    let (mut backend, keys) = startup::connect_resolving(dial, LISTING_TTL, &[spec])?;
    let read = |backend: &mut Backend| {
        let mut entries = inspect::required_on_keys(backend, &keys)?;
        entries.retain(|entry| entry.state <= State::Reclaiming);
        Ok::<_, DbError>(entries)
    };
    let first = read(&mut backend)?;
    let pglocks: Vec<&Entry> = first.iter().filter(|entry| entry.identity().is_some()).collect();
    let mut remaining = first.clone();
    if !pglocks.is_empty() {
        refuse_without_right(&mut backend, &pglocks)?;
        let names = pglocks.iter().filter_map(|entry| entry.activity.application.as_deref());
        let markers: Vec<Key> = names.map(|name| keys[0].evict_marker(name)).collect();
        // Behind a pooler, only a transaction keeps the markers on our backend.
        let renewal = backend.renewal(sql::Scope::Session);
        backend.run(
            &sql::select(markers.iter().map(|&it| sql::call("advisory_lock", it, true))),
            renewal,
        )?;
        backend.commit_notifying(&format!("NOTIFY {EVICT_CHANNEL}"), renewal)?;
        loop {
            // A holder that reconnects keeps its name.
            let is_same = |now: &Entry, then: &Entry| match then.identity() {
                Some(_) if now.activity.is_known => {
                    now.activity.application == then.activity.application
                }
                Some(_) => false,
                None => now.backend == then.backend,
            };
            remaining = read(&mut backend)?;
            remaining.retain(|now| first.iter().any(|then| is_same(now, then)));
            if remaining.iter().all(|entry| entry.identity().is_none()) || until.has_passed() {
                break;
            }
            std::thread::sleep(POLL);
        }
        backend.run(
            &sql::select(markers.iter().map(|&it| sql::unlock(it, true))),
            Transaction::Commit,
        )?;
    }
    Ok(Eviction { location: backend.location().to_owned(), remaining })
}

fn refuse_without_right(backend: &mut Backend, holders: &[&Entry]) -> Result<(), DbError> {
    let pids = sql::join(
        holders.iter().filter_map(|entry| entry.backend).map(|pid| pid.to_string()),
        ", ",
    );
    let sql = format!(
        "SELECT pg_get_userbyid(usesysid) AS holder, session_user AS evictor FROM pg_stat_get_activity(NULL) \
         WHERE pid IN ({pids}) AND NOT ({})",
        may_terminate(backend, "session_user", "usesysid")
    );
    let answer = backend.guarded(&sql, LISTING_TIMEOUT)?;
    match answer.text("evictor").zip(answer.text("holder")) {
        None => Ok(()),
        Some((evictor, holder)) => Err(DbErrorKind::Refused.because(format_args!(
            "role {evictor} may not terminate the backends of role {holder}, and so may not evict its pglock; \
             that takes membership of that role or of pg_signal_backend, or for a superuser's a superuser"
        ))),
    }
}
