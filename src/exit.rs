//! The ways in which pglock ends.

use std::fmt::Display;

use crate::say;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Exit {
    Code(u8),
    /// Die by this signal, as the command did.
    Signal(i32),
}

impl Exit {
    pub const SUCCESS: Self = Self::Code(0);
    pub const USAGE: Self = Self::Code(64);
    pub const NO_SERVER: Self = Self::Code(69);
    pub const INTERNAL: Self = Self::Code(70);
    pub const LOCK_LOST: Self = Self::Code(75);
    pub const OUT_OF_TIME: Self = Self::Code(124);
    pub const CANNOT_RUN: Self = Self::Code(126);
    pub const NOT_FOUND: Self = Self::Code(127);

    pub fn because(self, cause: impl Display) -> Failure {
        Failure { exit: self, message: format!("{cause:#}") }
    }
}

/// An ending that owes the user an explanation.
#[derive(Debug)]
pub struct Failure {
    exit: Exit,
    message: String,
}

impl Failure {
    pub fn report(self) -> Exit {
        say::error(self.message);
        self.exit
    }
}

/// An error that nobody gave a status is pglock's own.
impl From<anyhow::Error> for Failure {
    fn from(error: anyhow::Error) -> Self {
        Exit::INTERNAL.because(error)
    }
}
