//! What the server answered, read by column name.

use std::str::FromStr;

use postgres::SimpleQueryRow;

use super::error::{DbError, DbErrorKind};

/// The rows of all the statements of one round trip.
pub struct Answer(pub(super) Vec<Row>);

pub struct Row(pub(super) SimpleQueryRow);

impl Answer {
    /// The rows of the statement that has this column.
    pub fn rows_with(&self, column: &str) -> impl Iterator<Item = &Row> {
        self.0
            .iter()
            .filter(move |row| row.0.columns().iter().any(|it| it.name() == column))
    }

    pub fn text(&self, column: &str) -> Option<&str> {
        self.rows_with(column).next()?.text(column)
    }

    pub fn is_true(&self, column: &str) -> bool {
        self.text(column) == Some("t")
    }

    /// The value, unless it is NULL.
    pub fn optional<T: FromStr>(&self, column: &str) -> Option<T> {
        self.text(column)?.parse().ok()
    }

    pub fn get<T: FromStr>(&self, column: &str) -> Result<T, DbError> {
        self.optional(column).ok_or_else(unexpected)
    }
}

impl Row {
    pub fn text(&self, column: &str) -> Option<&str> {
        self.0.try_get(column).ok().flatten()
    }

    pub fn is_true(&self, column: &str) -> bool {
        self.text(column) == Some("t")
    }

    /// The value, unless it is NULL or empty.
    pub fn optional<T: FromStr>(&self, column: &str) -> Option<T> {
        self.text(column)
            .filter(|text| !text.is_empty())?
            .parse()
            .ok()
    }

    pub fn get<T: FromStr>(&self, column: &str) -> Result<T, DbError> {
        self.optional(column).ok_or_else(unexpected)
    }
}

fn unexpected() -> DbError {
    DbErrorKind::Refused.because("the server's answer is not one that PostgreSQL would give")
}
