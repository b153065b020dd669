//! The record, `pglock.runs`: whether the last job has ended, and if not, how long it may still run.
//!
//! The advisory lock stays the lock. Neither the order of rows nor the server's time has a part in
//! excluding a recorded run.

mod entry;
mod history;
mod init;
mod trust;

use std::time::Duration;

use super::server::backend::Backend;
use super::server::durable;
use super::sql::join;
use super::wait::attempt::Held;
use crate::model::key::{Key, KeySpec};
use crate::model::lease::{LONGEST_TTL, Lease};
use crate::model::lock_set::LockSet;
use crate::model::protocol::succession::Reading;
use crate::model::record::{RunId, Unfinished};
use crate::model::text::sql_literal;
use crate::pg::{Answer, DbError, Row};
pub use entry::{Entry, end_all};
pub use history::history;
pub use init::{SCHEMA, init};

/// How many finished rows a key keeps. The view `expired_runs` has the same number.
const KEPT: u32 = 1000;
/// How many rows a run deletes at most, by age and for each key by count.
const TRIMMED_BY_AGE: u32 = 20;
const TRIMMED_BY_COUNT: u32 = 2;
const TRIM_TIMEOUT: Duration = Duration::from_millis(500);
/// A run's start as RFC 3339, whatever the session's settings.
const STARTED: &str = r#"to_char(started AT TIME ZONE 'UTC', 'YYYY-MM-DD"T"HH24:MI:SS.MS"Z"')"#;

/// Proof that the record is there, in our format, and safe for our role to use.
#[derive(Clone)]
pub struct Record {
    pub schema: u32,
    /// Whether a commit has a synchronous standby to wait for.
    is_replicated: bool,
}

fn literals(values: impl IntoIterator<Item = impl ToString>) -> String {
    join(values.into_iter().map(|value| sql_literal(&value.to_string())), ", ")
}

impl Record {
    /// The unfinished runs under these keys, and the answer to the statement `then`.
    pub fn unfinished(
        &self,
        backend: &mut Backend,
        keys: &[Key],
        then: &str,
        timeout: Duration,
    ) -> Result<(Vec<Unfinished>, Answer), DbError> {
        let sql = format!(
            "SELECT run, key, mode, slot, date_part('epoch', lease) AS lease, program, host, {STARTED} AS since \
             FROM pglock.runs WHERE key IN ({}) AND ended IS NULL AND NOT waited_out; {then}",
            literals(keys)
        );
        let answer = backend.guarded(&sql, timeout)?;
        let read = |row: &Row| {
            let key = row.text("key").and_then(|key| KeySpec::parse(key).ok()?.known());
            let text = |column| row.text(column).unwrap_or("?");
            let lease: f64 = row.get("lease")?;
            Ok(Unfinished {
                run: row.get("run")?,
                key: key.unwrap_or(keys[0]),
                shared: row.text("mode") == Some("shared"),
                slot: row.optional("slot"),
                lease: Duration::from_secs_f64(lease.clamp(0.0, LONGEST_TTL.as_secs_f64())),
                description: format!(
                    "{} on {}, started {}",
                    text("program"),
                    text("host"),
                    text("since")
                ),
            })
        };
        let runs = answer.rows_with("lease").map(read).collect::<Result<_, DbError>>()?;
        Ok((runs, answer))
    }

    /// What a winner has to know. Only `--survive` asks how old the record is.
    pub fn read(
        &self,
        backend: &mut Backend,
        held: &LockSet,
        lease: &Lease,
    ) -> Result<Reading, DbError> {
        let age =
            "SELECT date_part('epoch', clock_timestamp() - created) AS age FROM pglock.format_1";
        let then = if lease.survive.is_some() { age } else { "" };
        let (unfinished, answer) =
            self.unfinished(backend, &held.all_keys(), then, durable::timeout(lease))?;
        let age = answer
            .optional("age")
            .map(|age: f64| Duration::try_from_secs_f64(age).unwrap_or_default());
        Ok(Reading { unfinished, age })
    }

    /// Marks every row of these runs. A job that is dead under one key is dead under all.
    pub fn wait_out(
        &self,
        backend: &mut Backend,
        runs: &[RunId],
        held: &Held,
        timeout: Duration,
    ) -> Result<(), DbError> {
        let sql = format!(
            "UPDATE pglock.unfinished_runs SET waited_out = true WHERE run IN ({})",
            literals(runs)
        );
        backend.write(&sql, "local", timeout, held.in_transaction()).map(drop)
    }

    /// The tags of the runs under these keys that did not end normally.
    pub fn tags_to_end(
        &self,
        backend: &mut Backend,
        keys: &[Key],
        timeout: Duration,
    ) -> Result<Vec<String>, DbError> {
        let each = keys.iter().map(|key| {
            format!(
                "SELECT DISTINCT tag FROM (SELECT tag, outcome FROM pglock.runs WHERE key = '{key}' \
                 ORDER BY started DESC LIMIT {KEPT}) latest WHERE outcome IS DISTINCT FROM 'ran'"
            )
        });
        let answer = backend.guarded(&join(each, "; "), timeout)?;
        Ok(answer.rows_with("tag").filter_map(|row| row.optional("tag")).collect())
    }

    /// Deletes a few of the rows that are past the limits. Each run adds one row for a key, and takes
    /// more away.
    pub fn trim(&self, backend: &mut Backend, keys: &[Key]) -> Result<(), DbError> {
        let finished = "SELECT ctid FROM pglock.runs WHERE (ended IS NOT NULL OR waited_out)";
        let by_age = format!(
            "({finished} AND once IS NULL AND started < now() - interval '90 days' ORDER BY started LIMIT {TRIMMED_BY_AGE})"
        );
        let by_count = keys.iter().map(|key| {
            format!(
                "({finished} AND key = '{key}' AND started < (SELECT started FROM pglock.runs WHERE key = '{key}' \
                 ORDER BY started DESC OFFSET {} LIMIT 1) ORDER BY started LIMIT {TRIMMED_BY_COUNT})",
                KEPT - 1
            )
        });
        let places = join([by_age].into_iter().chain(by_count), " UNION ALL ");
        let sql = format!("DELETE FROM pglock.expired_runs WHERE place = ANY (ARRAY({places}))");
        backend.write(&sql, "off", TRIM_TIMEOUT, None).map(drop)
    }
}
