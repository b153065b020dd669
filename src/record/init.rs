//! `--init`. schema.sql does the work, in one transaction.

use std::time::Duration;

use postgres::error::SqlState;

use super::fragments::AGE;
use super::trust::{Record, require};
use crate::backend::startup;
use crate::connecting::{DbError, Dial};
use crate::list::inspect::LISTING_TTL;

pub const SCHEMA: &str = include_str!("schema.sql");
/// Taking a record over copies its rows.
const TIMEOUT: Duration = Duration::from_secs(3600);

/// What `--init` found and left.
pub struct Setup {
    pub location: String,
    /// `None` if there was no record.
    pub old_owner: Option<String>,
    pub owner: String,
    pub is_superusers: bool,
    /// How long ago the record was made.
    pub age: Duration,
}

pub fn init(dial: Dial<'_>) -> Result<Setup, DbError> {
    let (mut backend, _) = startup::connect_resolving(dial, LISTING_TTL, &[])?;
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
    let mut set_up = || {
        let answer = backend.write(&sql, "local", TIMEOUT)?;
        // Somebody else's record is left as it is, and may not work.
        require(Record::open(&mut backend, TIMEOUT)?, "--init", &backend)?;
        let sql = format!("SELECT FROM pglock.runs LIMIT 0; {AGE} FROM pglock.format_1");
        let age = backend.guarded(&sql, TIMEOUT)?.optional("age");
        Ok::<_, DbError>((
            answer,
            age.and_then(|age| Duration::try_from_secs_f64(age).ok()),
        ))
    };
    let (answer, age) = set_up().map_err(|error| {
        let advice = if error.is(&SqlState::INSUFFICIENT_PRIVILEGE) {
            "; run --init as a superuser, or first GRANT the owners of the database and of any record TO this role"
        } else {
            ""
        };
        let location = backend.location();
        error.reworded(format_args!("cannot set up the record in {location}: {error}{advice}"))
    })?;
    Ok(Setup {
        location: backend.location().to_owned(),
        old_owner: answer.optional("old_owner"),
        owner: answer.get("owner")?,
        is_superusers: answer.is_true("owner_is_superuser"),
        age: age.unwrap_or_default(),
    })
}
