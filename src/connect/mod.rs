//! Reaching the database that psql would reach with the same settings.

mod dial;
mod link;
mod parameters;
mod passfile;
mod service;
mod settings;
mod sources;
mod syntax;
mod tls;
mod tls_stream;

use std::error::Error as _;
use std::fmt::{self, Display};

pub use dial::dial;
pub use link::{Link, Login, Rows, Wake};
pub use settings::{Access, Settings};
pub use sources::Flags;

use crate::exit::{Exit, Failure};

/// What kept pglock from using a server.
#[derive(Debug)]
pub struct Trouble {
    pub fault: Fault,
    pub text: String,
}

/// Decides whether the next host is tried, and whether trying again later makes sense.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fault {
    /// Our own settings are wrong.
    Settings,
    /// The server said no, and will say so again.
    Refused,
    /// The server said no for now. As in libpq, that ends the host list.
    Declined,
    /// No primary answered there.
    Unreachable,
}

impl Fault {
    pub fn because(self, cause: impl Display) -> Trouble {
        Trouble { fault: self, text: format!("{cause:#}") }
    }

    pub fn may_pass(self) -> bool {
        matches!(self, Self::Declined | Self::Unreachable)
    }
}

impl From<postgres::Error> for Trouble {
    fn from(error: postgres::Error) -> Self {
        let Some(reply) = error.as_db_error() else {
            return match error.source() {
                Some(cause) => match cause.downcast_ref::<Self>() {
                    Some(ours) => ours.fault.because(ours),
                    None if cause.is::<std::io::Error>() => Fault::Unreachable.because(cause),
                    None => Fault::Refused.because(format_args!("{error}: {cause}")),
                },
                None => Fault::Unreachable.because(error),
            };
        };
        let fault = match reply.code().code().split_at_checked(2).unwrap_or_default() {
            // Starting up or shutting down.
            ("57", "P01" | "P02" | "P03") => Fault::Unreachable,
            // Unsupported, bad data, bad login, no such database, no such object or privilege.
            ("0A" | "22" | "28" | "3D" | "42", _) => Fault::Refused,
            _ => Fault::Declined,
        };
        fault.because(reply.message())
    }
}

impl Display for Trouble {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.text)
    }
}

impl std::error::Error for Trouble {}

impl From<Trouble> for Failure {
    fn from(trouble: Trouble) -> Self {
        match trouble.fault {
            Fault::Settings => Exit::USAGE.because(trouble),
            _ => Exit::NO_SERVER.because(trouble),
        }
    }
}
