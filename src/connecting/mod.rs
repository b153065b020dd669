//! Reaching the database that psql would reach with the same settings.
//!
//! Start at `settings`, which has libpq's rules, and go on to `dial` and `connection`.

mod certificate;
mod connection;
mod dial;
mod error;
mod last_answer;
mod parameters;
mod passfile;
mod password_command;
mod rows;
mod service;
mod settings;
mod socket;
mod sources;
mod syntax;
mod tls;
mod tls_stream;

pub use connection::{Connection, Endpoint, Notification, OnStall, Wake};
pub use dial::{ConnectNotice, Dial, STANDBY, WAIT_FOR_IT, without_host_advice};
pub use error::{DbError, DbErrorKind, allow_rejection};
pub use last_answer::last_answer_at;
pub use password_command::PasswordCommand;
pub use rows::{Answer, Row};
pub use settings::{Access, Settings};
pub use socket::tcp_ends;
pub use sources::Flags;
