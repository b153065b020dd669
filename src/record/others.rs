//! Reading and marking other runs' rows.

use std::time::Duration;

use super::fragments::{SETTINGS, STARTED, literals};
use super::row::{Unfinished, awaited_by};
use super::trust::Record;
use crate::backend::sql::join;
use crate::backend::transaction::Backend;
use crate::connecting::{Answer, DbError, Row, allow_rejection};
use crate::invocation::RunId;
use crate::key::Key;
use crate::key::spec::KeySpec;
use crate::lease::LONGEST_TTL;
use crate::list::entry::{Entry, State};
use crate::text::sql_literal;
use crate::time::Moment;

impl Record {
    /// The unfinished runs under these keys, and the answer to the statement `then`.
    pub fn unfinished(
        &self,
        backend: &mut Backend,
        keys: &[Key],
        then: &str,
        timeout: Duration,
    ) -> Result<(Vec<Unfinished>, Answer), DbError> {
        let rows = if self.is_trusted() {
            format!(
                "pglock.runs WHERE key IN ({}) AND ended IS NULL AND NOT waited_out",
                literals(keys)
            )
        } else {
            copy_unfinished(backend, keys, timeout)?
        };
        let sql = format!(
            "{SETTINGS};
             SELECT run, key, mode, slot, date_part('epoch', lease) AS lease, program, host,
                 {STARTED} AS since
             FROM {rows};
             {then}"
        );
        let answer = backend.guarded(&sql, timeout)?;
        let read = |row: &Row| {
            let key = row
                .text("key")
                .and_then(|key| KeySpec::parse(key).ok()?.known());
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
        let runs = answer
            .rows_with("lease")
            .map(read)
            .collect::<Result<_, DbError>>()?;
        Ok((runs, answer))
    }
}

/// The unfinished runs under these keys. There are none without a record.
pub fn unfinished_runs(
    backend: &mut Backend,
    keys: &[Key],
    timeout: Duration,
) -> Result<Vec<Unfinished>, DbError> {
    match Record::open(backend, timeout)? {
        Some(record) => Ok(record.unfinished(backend, keys, "", timeout)?.0),
        None => Ok(Vec::new()),
    }
}

/// For `--list`: notes which holders have not started their job. It does without a record that
/// cannot be read.
pub fn note_waits(backend: &mut Backend, entries: &mut [Entry]) -> Result<(), DbError> {
    let database = Some(backend.server.database.clone());
    let is_here = |entry: &Entry| entry.database == database;
    let mut holders = entries.to_vec();
    holders.retain(|it| is_here(it) && it.state <= State::Reclaiming && it.identity().is_some());
    let keys: Vec<Key> = holders
        .iter()
        .filter(|it| it.message().is_none())
        .map(|it| it.key)
        .collect();
    if keys.is_empty() {
        return Ok(());
    }
    let runs = unfinished_runs(backend, &keys, Duration::from_secs(2));
    let runs = allow_rejection(runs)?.unwrap_or_default();
    for entry in entries.iter_mut().filter(|it| is_here(it)) {
        entry.waits_for = awaited_by(entry, &holders, &runs).map(|run| run.description.clone());
    }
    Ok(())
}

pub fn mark_waited_out(runs: &[RunId]) -> String {
    format!(
        "UPDATE pglock.unfinished_runs SET waited_out = true WHERE run IN ({})",
        literals(runs)
    )
}

/// The unfinished runs of an untrusted record, as a list of values to select from. Planning a
/// SELECT can run the functions of an index or a policy. COPY plans nothing, and reads the whole
/// table.
fn copy_unfinished(
    backend: &mut Backend,
    keys: &[Key],
    timeout: Duration,
) -> Result<String, DbError> {
    const NULL: &str = r"\N";
    const COLUMNS: &str = "key, run, mode, slot, lease, program, host, started";
    let keys: Vec<String> = keys.iter().map(Key::to_string).collect();
    // The first row gives the columns their types.
    let mut rows =
        vec!["(NULL, NULL, NULL, NULL, NULL::interval, NULL, NULL, NULL::timestamptz)".into()];
    let on_line = |line: &str| {
        let Some(values) = line.strip_prefix("\\N\tf\t") else {
            return;
        };
        if keys
            .iter()
            .any(|key| values.split('\t').next() == Some(key))
        {
            let literal = |value| {
                if value == NULL {
                    "NULL".into()
                } else {
                    sql_literal(value)
                }
            };
            rows.push(format!("({})", join(values.split('\t').map(literal), ", ")));
        }
    };
    let setup =
        format!("{SETTINGS}; SET LOCAL DateStyle = ISO; SET LOCAL IntervalStyle = iso_8601");
    let copy = format!("COPY pglock.runs (ended, waited_out, {COLUMNS}) TO STDOUT");
    backend.guarded_steps(timeout, &setup, |backend, _| {
        let deadline = backend.timeout.map(Moment::after);
        backend.connection.copy_out(&copy, deadline, on_line)
    })?;
    Ok(format!(
        "(VALUES {}) runs ({COLUMNS}) WHERE key IS NOT NULL",
        rows.join(", ")
    ))
}
