//! Getting, keeping and listing advisory locks. Nothing here knows about the job's processes.

mod backend;
mod bid;
mod blocker;
mod claim;
mod held;
pub mod identity;
pub mod list;
mod nest;
mod notice;
mod queue;
mod server_queue;
mod session;
mod sql;
mod wait;

pub use backend::resolve;
pub use session::{Grant, Report, Session};

use crate::clock::Moment;
use crate::connect::Settings;
use crate::key::Spec;
use crate::lease::Lease;

/// Everything that the options say about the lock.
pub struct Request {
    pub settings: Settings,
    /// KEY first, then those of `--also`.
    pub keys: Vec<Spec>,
    pub mode: Mode,
    pub patience: Patience,
    pub lease: Lease,
    pub message: String,
    pub application: String,
    pub xact: bool,
    pub server_queue: bool,
    pub fence: bool,
    pub conflict_status: u8,
}

impl Request {
    fn scope(&self) -> sql::Scope {
        if self.xact { sql::Scope::Transaction } else { sql::Scope::Session }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Mode {
    Exclusive,
    Shared,
    /// The key shared, and one of this many slots.
    Slots(u32),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Patience {
    None,
    Until(Moment),
    Forever,
    /// For ever, and for a server that is not up yet as well.
    Follower,
}

impl Patience {
    pub fn deadline(self) -> Option<Moment> {
        match self {
            Self::Until(deadline) => Some(deadline),
            _ => None,
        }
    }

    pub fn is_spent(self) -> bool {
        self == Self::None || self.deadline().is_some_and(Moment::has_passed)
    }
}
