//! `--init`. schema.sql does the work, in one transaction.

use std::time::Duration;

use postgres::error::SqlState;

use super::fragments::AGE;
use super::trust::{Record, require};
use crate::backend::transaction::Backend;
use crate::connecting::DbError;
use crate::duration::brief;
use crate::lease::LONGEST_TTL;

pub const SCHEMA: &str = include_str!("schema.sql");
/// Taking a record over copies its rows.
const TIMEOUT: Duration = Duration::from_secs(3600);

/// Returns what to tell the user.
pub fn init(backend: &mut Backend) -> Result<String, DbError> {
    backend.timeout = Some(TIMEOUT);
    let owner = |column| {
        format!(
            "SELECT rolname AS {column}, rolsuper AS {column}_is_superuser
             FROM pg_class JOIN pg_roles r ON r.oid = relowner
             WHERE relnamespace = to_regnamespace('pglock') AND relname = 'runs'"
        )
    };
    // Every run would wait behind a request for a table lock.
    let sql = format!(
        "SET LOCAL lock_timeout = '10s'; {}; {SCHEMA} {}",
        owner("old_owner"),
        owner("owner")
    );
    set_up(backend, &sql).map_err(|error| {
        let advice = if error.is(&SqlState::INSUFFICIENT_PRIVILEGE) {
            "; run --init as a superuser, or first GRANT the owners of the database and of any record TO this role"
        } else {
            ""
        };
        let location = &backend.server.location;
        error.reworded(format_args!("cannot set up the record in {location}: {error}{advice}"))
    })
}

fn set_up(backend: &mut Backend, sql: &str) -> Result<String, DbError> {
    let answer = backend.write(sql, "local", TIMEOUT)?;
    // Somebody else's record is left as it is, and may not work.
    require(Record::open(backend, TIMEOUT)?, "--init", backend)?;
    let sql = format!("SELECT FROM pglock.runs LIMIT 0; {AGE} FROM pglock.format_1");
    let age = backend.guarded(&sql, TIMEOUT)?.optional("age");
    let age = Duration::from_secs(age.unwrap_or(0.0) as u64);

    let (location, owner) = (&backend.server.location, answer.get::<String>("owner")?);
    let what = match answer.text("old_owner") {
        None => format!(
            "created the record in {location}: the schema pglock, with the table pglock.runs, \
             a version table and three views"
        ),
        Some(old_owner) if old_owner != owner => {
            format!("took the record in {location} over from {old_owner}, with its rows")
        }
        Some(_) => format!("the record in {location} is ready"),
    };
    let limit = if answer.is_true("owner_is_superuser") {
        ""
    } else {
        ", so a superuser's runs will not be recorded until a superuser runs --init"
    };
    let delay = if age < LONGEST_TTL {
        format!(
            "; --survive DUR will still delay its starts until twice DUR after the record was made, \
             which was {} ago",
            brief(age)
        )
    } else {
        String::new()
    };
    Ok(format!("{what}; it belongs to {owner}{limit}{delay}"))
}
