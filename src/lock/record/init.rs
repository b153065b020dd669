//! `--init`.

use postgres::error::SqlState;

use super::Record;
use crate::lock::server::inspect::{LISTING_TIMEOUT, LISTING_TTL};
use crate::lock::server::startup;
use crate::lock::sql::is_superuser;
use crate::pg::{DbError, Dial};

pub const SCHEMA: &str = include_str!("schema.sql");

/// Returns the record's owner, if superusers will refuse it.
pub fn init(dial: Dial<'_>) -> Result<Option<String>, DbError> {
    let (mut backend, _) = startup::connect_resolving(dial, LISTING_TTL, &[])?;
    let sql = format!(
        "{SCHEMA} SELECT pg_get_userbyid(nspowner) AS owner FROM pg_namespace WHERE nspname = 'pglock' AND NOT {}",
        is_superuser("nspowner")
    );
    let answer = backend.write(&sql, "local", LISTING_TIMEOUT, None).and_then(|answer| {
        Record::open(&mut backend, LISTING_TIMEOUT)?;
        Ok(answer)
    });
    answer.map(|answer| answer.optional("owner")).map_err(|error| {
        let advice = if error.is(&SqlState::OBJECT_NOT_IN_PREREQUISITE_STATE) {
            "; have the publication list its tables or schemas instead, or keep the locks and the \
             record in another database with --lock-db"
        } else if error.text.starts_with("permission denied") {
            "; run --init as a superuser, or as the owner of the database and of any record"
        } else {
            ""
        };
        error.reworded(format_args!(
            "cannot set up the record in {}: {error}{advice}",
            backend.location()
        ))
    })
}
