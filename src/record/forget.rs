//! `--forget`: deleting the runs of a job that has been retired.

use std::time::Duration;

use postgres::error::SqlState;

use super::errors::explain;
use super::fragments::literals;
use super::period::{ID_PATTERN, Period};
use super::trust::{Record, require};
use crate::backend::transaction::Backend;
use crate::connecting::DbError;
use crate::key::Key;

const TIMEOUT: Duration = Duration::from_secs(600);
const SETTINGS: &str = "SET LOCAL lock_timeout = '10s'; SET LOCAL row_security = off";

/// Returns how many rows were deleted, and how many kept.
pub fn forget(backend: &mut Backend, key: Key) -> Result<(u64, u64), DbError> {
    backend.timeout = Some(TIMEOUT);
    delete(backend, key).map_err(|error| {
        if error.is(&SqlState::INSUFFICIENT_PRIVILEGE) {
            error.reworded(format_args!(
                "{error}; only the record's owner may --forget"
            ))
        } else {
            error.reworded(explain(&error))
        }
    })
}

/// An ID of `--once`, and a period that may not be over, keep their job from running again.
fn delete(backend: &mut Backend, key: Key) -> Result<(u64, u64), DbError> {
    require(Record::open(backend, TIMEOUT)?, "--forget", backend)?;
    let periods = backend.guarded(
        &format!(
            "{SETTINGS};
             SELECT once, date_part('epoch', now() - min(started)) AS age FROM pglock.runs
             WHERE key = '{key}' AND once ~ '{ID_PATTERN}' GROUP BY once"
        ),
        TIMEOUT,
    )?;
    let mut overdue = vec![""];
    for row in periods.rows_with("age") {
        let (id, age): (&str, f64) = (row.text("once").unwrap_or_default(), row.get("age")?);
        if Period::of_id(id).is_some_and(|period| age > period.overdue_after().as_secs_f64()) {
            overdue.push(id);
        }
    }
    let sql = format!(
        "{SETTINGS};
         WITH deleted AS (
             DELETE FROM pglock.runs
             WHERE key = '{key}' AND (ended IS NOT NULL OR waited_out) AND COALESCE(once, '') IN ({})
             RETURNING run)
         SELECT count(*) AS deleted FROM deleted;
         SELECT count(*) AS kept FROM pglock.runs WHERE key = '{key}'",
        literals(overdue)
    );
    let answer = backend.write(&sql, "local", TIMEOUT)?;
    Ok((answer.get("deleted")?, answer.get("kept")?))
}
