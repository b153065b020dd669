//! The ways in which pglock ends.

use std::fmt::Display;
use std::io::{self, ErrorKind, Write, stdout};
use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;

use crate::connecting::{DbError, DbErrorKind};
use crate::outcome::{Failure, Outcome, code};
use crate::report;

/// Ends with this on stdout.
pub fn print(text: impl AsRef<[u8]>) -> Result<ExitStatus, Fatal> {
    finish_printing(stdout().write_all(text.as_ref()))
}

pub fn finish_printing(written: io::Result<()>) -> Result<ExitStatus, Fatal> {
    match written.and_then(|()| stdout().flush()) {
        Ok(()) => Ok(code(0)),
        Err(error) if error.kind() == ErrorKind::BrokenPipe => {
            Ok(ExitStatus::from_raw(libc::SIGPIPE))
        }
        Err(error) => Err(anyhow::Error::new(error)
            .context("cannot write to stdout")
            .into()),
    }
}

/// An ending that owes the user an explanation.
pub struct Fatal {
    pub outcome: Outcome,
    message: String,
}

impl Fatal {
    pub fn new(outcome: Outcome, cause: impl Display) -> Self {
        Self {
            outcome,
            message: format!("{cause:#}"),
        }
    }

    pub fn usage(cause: impl Display) -> Self {
        Self::new(Outcome::Failed(Failure::Usage), cause)
    }

    pub fn report(self) -> ExitStatus {
        report::error(self.message);
        self.outcome.status(None)
    }
}

/// An error that nobody gave a status is pglock's own.
impl From<anyhow::Error> for Fatal {
    fn from(error: anyhow::Error) -> Self {
        Self::new(Outcome::Failed(Failure::Internal), error)
    }
}

impl From<DbError> for Fatal {
    fn from(error: DbError) -> Self {
        match error.kind {
            DbErrorKind::Settings => Self::usage(error),
            _ => Self::new(Outcome::Failed(Failure::NoServer), error),
        }
    }
}
