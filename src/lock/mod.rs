//! Getting, keeping and listing advisory locks. Nothing here knows about the job's processes, prints,
//! or picks an exit status.

mod acquire;
mod attempt;
mod backend;
mod capacity;
mod fence;
mod hand_over;
mod hold;
mod inspect;
mod line;
mod nest;
mod predecessor;
mod queue;
mod reclaim;
mod redial;
mod server_queue;
mod sessions;
mod sql;
mod startup;
mod wait;
mod worker;

pub use attempt::{Availability, check};
pub use inspect::{Listing, list, resolve};
pub use sessions::{FindSessions, end_sessions_now};
pub use worker::{Command, Grant, Message, Progress, Worker};

use crate::model::identity::Keepalive;
use crate::model::key::KeySpec;
use crate::model::lease::Lease;
use crate::model::lock_info::OuterHolder;
use crate::model::lock_set::Sharing;
use crate::model::time::{Moment, WaitPolicy};
use crate::pg::{Dial, Notify, Settings};

/// Everything that the options say about the lock.
pub struct Request {
    pub settings: Settings,
    /// KEY first, then those of `--also`.
    pub keys: Vec<KeySpec>,
    pub sharing: Sharing,
    pub wait: WaitPolicy,
    /// The end of `--connect-wait`.
    pub connect_until: Option<Moment>,
    pub lease: Lease,
    pub application: String,
    pub keepalive: Keepalive,
    pub xact: bool,
    pub server_queue: bool,
    pub fence: bool,
    pub tag_sessions: bool,
    /// Whether anybody would read a warning.
    pub warns: bool,
    pub nesting: Nesting,
}

/// How to find the pglocks that this one runs under.
pub struct Nesting {
    pub find: fn() -> Vec<OuterHolder>,
    /// Whether there is likely to be one, which makes it worth looking before the first try.
    pub is_likely: bool,
    /// Whether one may appear while we wait, as when a script runs two `--hold` side by side.
    pub may_appear: bool,
}

impl Request {
    fn scope(&self) -> sql::Scope {
        if self.xact { sql::Scope::Transaction } else { sql::Scope::Session }
    }

    fn dial<'a>(&'a self, notify: Notify<'a>) -> Dial<'a> {
        Dial::new(&self.settings, &self.application, notify)
    }
}
