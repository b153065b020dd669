//! The pieces that the statements on the record have in common.

use crate::backend::sql::join;
use crate::text::sql_literal;

/// How many finished rows a key keeps. The view `expired_runs` has the same number.
pub const KEPT: u32 = 1000;

/// The tag of a row that stands for the rest of an interrupted wait. It is no run of its own.
pub const REMAINING_WAIT: &str = "remaining wait";

/// A run's start as RFC 3339, whatever the session's settings.
pub const STARTED: &str = r#"to_char(started AT TIME ZONE 'UTC', 'YYYY-MM-DD"T"HH24:MI:SS.MS"Z"')"#;

/// For each use of the table. A winner has the key meanwhile, which a holder may want back, so it
/// does not wait long for a table lock. A policy must not hide a row.
pub const SETTINGS: &str = "SET LOCAL lock_timeout = 250; SET LOCAL row_security = off";

pub const AGE: &str = "SELECT date_part('epoch', clock_timestamp() - created) AS age";

pub fn literals(values: impl IntoIterator<Item = impl ToString>) -> String {
    join(
        values
            .into_iter()
            .map(|value| sql_literal(&value.to_string())),
        ", ",
    )
}
