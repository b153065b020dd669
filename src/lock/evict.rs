//! `--evict`: asking the pglocks that hold a key to stop their jobs and let go.
//!
//! Terminating a holder's backend would free the key under its job. So the evictor only holds a
//! marker that names the holder. The holder finds that, and obeys if the marker's owner could have
//! terminated it.

use std::collections::HashMap;
use std::time::Duration;

use crate::backend::session::CLEAR_NAME;
use crate::backend::sql::{self, LOCKS, NOW, THIS_DATABASE, is_superuser};
use crate::backend::transaction::{Backend, Then};
use crate::connecting::{DbError, DbErrorKind, allow_rejection};
use crate::invocation::RunId;
use crate::key::Key;
use crate::key::derived::EVICT_CHANNEL;
use crate::list::entry::{Entry, State};
use crate::list::inspect::{self, LISTING_TIMEOUT, Whom};
use crate::record::row::{Unfinished, awaited_by};
use crate::record::{errors, others};
use crate::time::Moment;

/// The time between polls grows from the first of these to the second. That is shorter than the
/// pause of a leader that has been evicted, so that it is seen to have let go.
const POLLS: [Duration; 2] = [Duration::from_millis(5), Duration::from_millis(100)];
const VERIFY_TIMEOUT: Duration = Duration::from_millis(500);

/// The server's rule for `pg_terminate_backend`, which took a second argument from PostgreSQL 14
/// on.
fn may_terminate(backend: &Backend, actor: &str, victim: &str) -> String {
    let arguments = if backend.server.version < 14_0000 {
        "int4"
    } else {
        "int4, int8"
    };
    format!(
        "has_function_privilege({actor}, 'pg_terminate_backend({arguments})', 'EXECUTE')
         AND ({} OR NOT {} AND (pg_has_role({actor}, {victim}, 'USAGE')
                                OR pg_has_role({actor}, 'pg_signal_backend', 'USAGE')))",
        is_superuser(actor),
        is_superuser(victim)
    )
}

/// A column for whether anybody holds one of this holder's markers.
pub fn is_asked(keys: &[Key], application: &str) -> String {
    let each = keys
        .iter()
        .map(|key| sql::is_unheld(key.evict_marker(application)));
    format!("NOT ({}) AS evicted", sql::join(each, " AND "))
}

pub fn is_rightful(
    backend: &mut Backend,
    keys: &[Key],
    application: &str,
) -> Result<bool, DbError> {
    let markers = keys
        .iter()
        .map(|key| sql::is_lock_on(key.evict_marker(application)));
    let sql = format!(
        "SELECT bool_or({}) AS rightful
         FROM {LOCKS}
         JOIN pg_stat_get_activity(NULL) USING (pid)
         WHERE locktype = 'advisory' AND mode = 'ShareLock' AND {THIS_DATABASE} AND ({})",
        may_terminate(backend, "usesysid", "session_user"),
        sql::join(markers, " OR ")
    );
    Ok(backend
        .optional(&sql, VERIFY_TIMEOUT)?
        .is_some_and(|answer| answer.is_true("rightful")))
}

/// What became of those who held the key.
pub struct Eviction {
    /// The pglocks that have let go.
    pub evicted: Vec<Entry>,
    pub remaining: Vec<(Entry, Obstacle)>,
    /// The unfinished runs whose pglock has no connection, and whose job may still be running.
    pub unreached: Vec<Unfinished>,
    /// Why the record could not tell of such runs.
    pub record_error: Option<String>,
}

/// Why a client still holds the key.
#[derive(Clone, Copy)]
pub enum Obstacle {
    NoPglock,
    /// A leader first waits out an unconfirmed run.
    NotStarted,
    /// It has sent nothing since it was asked.
    Silent,
    Stopping,
}

struct Evictor<'a> {
    backend: &'a mut Backend,
    key: Key,
    /// The pglocks that have been asked, each with the marker that asks it.
    asked: Vec<(Entry, Key)>,
}

/// Asks those who hold the key now, and waits for them until `until`.
pub fn evict(
    backend: &mut Backend,
    key: Key,
    until: Moment,
    on_unreached: impl Fn(&Unfinished),
) -> Result<Eviction, DbError> {
    let mut evictor = Evictor {
        backend,
        key,
        asked: Vec::new(),
    };
    // These are read first, so that a run that starts meanwhile is not among them.
    let (mut runs, record_error) =
        match others::unfinished_runs(evictor.backend, &[key], LISTING_TIMEOUT) {
            Ok(runs) => (runs, None),
            Err(error) if error.is_rejection => (Vec::new(), Some(errors::explain(&error))),
            Err(error) => return Err(error),
        };
    let first = evictor.holders()?;
    let began = Moment::now();
    let clock = format!("SELECT {NOW} AS now");
    let asked_at = evictor.backend.query(&clock, Then::Unchanged)?.get("now")?;
    evictor.ask(first.iter().filter(|holder| holder.identity().is_some()))?;
    for run in runs.iter().filter(|run| !is_held(run, &first)) {
        on_unreached(run);
    }

    // When each run last had the key, at the latest.
    let mut seen_at = HashMap::<RunId, Moment>::new();
    let holders = loop {
        let holders = evictor.holders()?;
        // A holder under --survive may have been reconnecting.
        evictor.ask(
            holders
                .iter()
                .filter(|holder| runs.iter().any(|run| run.is_held_by(holder))),
        )?;
        for run in runs.iter().filter(|run| is_held(run, &holders)) {
            seen_at.insert(run.run, Moment::now());
        }
        runs.retain(|run| seen_at.get(&run.run).unwrap_or(&began).elapsed() < run.lease);
        let is_any_left = holders.iter().any(|holder| evictor.has_asked(holder));
        if !is_any_left && !runs.is_empty() {
            let now = others::unfinished_runs(evictor.backend, &[key], LISTING_TIMEOUT);
            if let Some(now) = allow_rejection(now)? {
                // A missing row is written again under another number, with the same mark.
                runs.retain(|run| now.iter().any(|it| it.run.mark() == run.run.mark()));
            }
        }
        if (!is_any_left && runs.is_empty()) || until.has_passed() {
            break holders;
        }
        std::thread::sleep((began.elapsed() / 2).clamp(POLLS[0], POLLS[1]));
        // pg_repack would wait for a long transaction of ours.
        if evictor.backend.in_transaction() {
            evictor.backend.query("", Then::Renew)?;
        }
    };

    let mut remaining = Vec::new();
    for holder in &holders {
        if evictor.has_asked(holder) && awaited_by(holder, &holders, &runs).is_some() {
            remaining.push((holder.clone(), Obstacle::NotStarted));
        } else if evictor.has_asked(holder) {
            remaining.push((holder.clone(), evictor.obstacle(holder, asked_at)?));
        } else if first
            .iter()
            .any(|it| it.identity().is_none() && it.backend == holder.backend)
        {
            remaining.push((holder.clone(), Obstacle::NoPglock));
        }
    }
    runs.retain(|run| !is_held(run, &holders));
    let Evictor { backend, asked, .. } = evictor;
    let mut markers = Vec::new();
    // Transaction locks go with the commit.
    if !backend.has_transaction_locks() {
        markers.extend(asked.iter().map(|&(_, marker)| (marker, true)));
    }
    backend.query(&sql::unlock_each(&markers), Then::Commit)?;
    let has_let_go = |entry: &Entry| {
        !holders.iter().any(|holder| has_same_name(holder, entry))
            && !runs.iter().any(|run| run.is_held_by(entry))
    };
    Ok(Eviction {
        evicted: asked
            .into_iter()
            .map(|(entry, _)| entry)
            .filter(has_let_go)
            .collect(),
        remaining,
        unreached: runs,
        record_error,
    })
}

fn is_held(run: &Unfinished, holders: &[Entry]) -> bool {
    holders.iter().any(|holder| run.is_held_by(holder))
}

/// A holder that reconnects keeps its name, and no other pglock has it.
fn has_same_name(left: &Entry, right: &Entry) -> bool {
    left.activity.application == right.activity.application
}

impl Evictor<'_> {
    fn holders(&mut self) -> Result<Vec<Entry>, DbError> {
        let mut entries =
            inspect::on_keys(self.backend, &[self.key], Whom::Contenders, LISTING_TIMEOUT)?;
        entries.retain(|entry| entry.state <= State::Reclaiming);
        Ok(entries)
    }

    fn has_asked(&self, holder: &Entry) -> bool {
        self.asked
            .iter()
            .any(|(asked, _)| has_same_name(asked, holder))
    }

    fn ask<'a>(&mut self, pglocks: impl Iterator<Item = &'a Entry>) -> Result<(), DbError> {
        let new: Vec<&Entry> = pglocks.filter(|holder| !self.has_asked(holder)).collect();
        if new.is_empty() {
            return Ok(());
        }
        refuse_without_right(self.backend, &new)?;
        let mut markers = Vec::new();
        for holder in new {
            if !self.has_asked(holder) {
                let name = holder.activity.application.as_deref().unwrap_or_default();
                let marker = self.key.evict_marker(name);
                markers.push(marker);
                self.asked.push((holder.clone(), marker));
            }
        }
        let is_pooled = self.backend.server.pooled;
        let take = |&marker: &Key| sql::call(sql::lock_function(is_pooled), marker, true);
        self.backend
            .query(&sql::select(markers.iter().map(take)), Then::Keep)?;
        let notify = format!("NOTIFY {EVICT_CHANNEL}");
        if !is_pooled {
            return self.backend.notify(&notify, Then::Renew);
        }
        self.backend
            .add_transaction_locks(markers.into_iter().map(|marker| (marker, true)));
        // A notification can fail its commit, which would give our backend away. Without it, the
        // holder finds the marker at its next heartbeat.
        let sql = format!("{}; {notify}; {CLEAR_NAME}", sql::BEFORE_NOTIFYING);
        let _ = self
            .backend
            .connection
            .endpoint
            .query_once(&sql, VERIFY_TIMEOUT);
        Ok(())
    }

    /// `asked_at` is on the server's clock.
    fn obstacle(&mut self, holder: &Entry, asked_at: f64) -> Result<Obstacle, DbError> {
        let sql = format!(
            "SELECT date_part('epoch', state_change) < {asked_at} AS is_silent
             FROM pg_stat_get_activity({})",
            holder.backend.unwrap_or_default()
        );
        let answer = self.backend.optional(&sql, LISTING_TIMEOUT)?;
        let is_silent = answer.is_some_and(|answer| answer.is_true("is_silent"));
        Ok(if is_silent {
            Obstacle::Silent
        } else {
            Obstacle::Stopping
        })
    }
}

fn refuse_without_right(backend: &mut Backend, holders: &[&Entry]) -> Result<(), DbError> {
    let pids = sql::join(holders.iter().filter_map(|entry| entry.backend), ", ");
    let sql = format!(
        "SELECT pg_get_userbyid(usesysid) AS holder, session_user AS evictor
         FROM pg_stat_get_activity(NULL)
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
