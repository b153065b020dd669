//! What kept pglock from using a server.

use std::error::Error as _;
use std::fmt::{self, Display};

use openssl::ssl;
use postgres::error::{Severity, SqlState};

use super::tls;

/// PgBouncer gives every refusal the same code, so only its words tell the lasting ones.
const POOLER_REFUSALS: [&str; 5] = [
    "authentication failed",
    "Auth failed",
    "no such user",
    "no such database",
    "does not exist",
];

#[derive(Clone, Debug)]
pub struct DbError {
    pub kind: DbErrorKind,
    pub text: String,
    pub code: Option<SqlState>,
    /// The server rejected one statement, and the connection is still usable.
    pub is_rejection: bool,
    /// A write was reported as failed, and may have been committed all the same.
    pub may_have_committed: bool,
    /// The place in the list of hosts of a standby that was passed over.
    pub standby: Option<usize>,
}

/// Decides whether the next host is tried, and whether trying again later makes sense.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum DbErrorKind {
    /// Our own settings are wrong.
    Settings,
    /// The server said no, and will say so again.
    Refused,
    /// The server said no for now. As in libpq, that ends the host list.
    Declined,
    /// No primary answered there.
    Unreachable,
}

impl DbErrorKind {
    pub fn because(self, cause: impl Display) -> DbError {
        DbError {
            kind: self,
            text: format!("{cause:#}"),
            code: None,
            is_rejection: false,
            may_have_committed: false,
            standby: None,
        }
    }

    /// An error after which the connection is still usable.
    pub fn rejection(self, cause: impl Display) -> DbError {
        DbError {
            is_rejection: true,
            ..self.because(cause)
        }
    }

    pub fn is_transient(self) -> bool {
        matches!(self, Self::Declined | Self::Unreachable)
    }
}

impl DbError {
    pub fn is(&self, code: &SqlState) -> bool {
        self.code.as_ref() == Some(code)
    }

    /// Whether the statement was cancelled, by somebody or by its timeout.
    pub fn is_cancel(&self) -> bool {
        self.is_rejection && self.is(&SqlState::QUERY_CANCELED)
    }

    /// Whether a login was refused because its database has been dropped or closed.
    pub fn is_about_the_database(&self) -> bool {
        let has_code = |codes: &[SqlState]| codes.iter().any(|code| self.is(code));
        // These also stand for a full server, and for anything that a pooler refuses.
        let is_vague = has_code(&[SqlState::TOO_MANY_CONNECTIONS, SqlState::PROTOCOL_VIOLATION]);
        let is_plain = has_code(&[
            SqlState::INVALID_CATALOG_NAME,
            SqlState::OBJECT_NOT_IN_PREREQUISITE_STATE,
            SqlState::INSUFFICIENT_PRIVILEGE,
        ]);
        !self.is_rejection && (is_plain || (is_vague && self.text.contains("database \"")))
    }

    /// The same error in other words.
    pub fn reworded(&self, text: impl Display) -> Self {
        Self {
            text: text.to_string(),
            ..self.clone()
        }
    }
}

impl From<postgres::Error> for DbError {
    fn from(error: postgres::Error) -> Self {
        let Some(reply) = error.as_db_error() else {
            let Some(cause) = error.source() else {
                return DbErrorKind::Unreachable.because(error);
            };
            return match (
                cause.downcast_ref::<Self>(),
                cause.downcast_ref::<std::io::Error>(),
            ) {
                (Some(ours), _) => ours.clone(),
                (_, Some(io)) => {
                    match io.get_ref().and_then(|it| it.downcast_ref::<ssl::Error>()) {
                        Some(ssl) => DbErrorKind::Unreachable.because(tls::explain(ssl)),
                        None => DbErrorKind::Unreachable.because(io),
                    }
                }
                _ => DbErrorKind::Refused.because(format_args!("{error}: {cause}")),
            };
        };
        let kind = match reply.code().code().split_at_checked(2).unwrap_or_default() {
            // Starting up or shutting down.
            ("57", "P01" | "P02" | "P03") => DbErrorKind::Unreachable,
            // Unsupported, bad data, bad login, no such database, no such object or privilege.
            ("0A" | "22" | "28" | "3D" | "42", _) => DbErrorKind::Refused,
            ("08", "P01")
                if POOLER_REFUSALS
                    .iter()
                    .any(|words| reply.message().contains(words)) =>
            {
                DbErrorKind::Refused
            }
            _ => DbErrorKind::Declined,
        };
        Self {
            code: Some(reply.code().clone()),
            is_rejection: reply.parsed_severity() == Some(Severity::Error),
            ..kind.because(reply.message())
        }
    }
}

impl Display for DbError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.text)
    }
}

impl std::error::Error for DbError {}

/// For a statement that can be done without: only a failure of the connection is an error.
pub fn allow_rejection<T>(result: Result<T, DbError>) -> Result<Option<T>, DbError> {
    match result {
        Err(error) if error.is_rejection => Ok(None),
        result => result.map(Some),
    }
}
