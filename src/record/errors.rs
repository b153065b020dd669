//! What a failed statement on the record means.

use postgres::error::SqlState;

use crate::connecting::DbError;

/// Whether this error comes of a table lock or of a restore, and so will pass.
pub fn is_passing(error: &DbError) -> bool {
    let is_missing =
        error.is(&SqlState::UNDEFINED_TABLE) || error.is(&SqlState::INVALID_SCHEMA_NAME);
    let is_blocked = [SqlState::LOCK_NOT_AVAILABLE, SqlState::QUERY_CANCELED]
        .iter()
        .any(|code| error.is(code));
    is_missing || is_blocked
}

/// The error with its repair, where there is one to add.
pub fn explain(error: &DbError) -> String {
    if error.is(&SqlState::INSUFFICIENT_PRIVILEGE) {
        format!("{error}; pglock --init repairs the grants")
    } else if error.is(&SqlState::LOCK_NOT_AVAILABLE) {
        "another session has locked the table pglock.runs".to_owned()
    } else {
        error.text.clone()
    }
}
