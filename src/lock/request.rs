//! What the options say about the lock.

use super::sql;
use crate::model::identity::Keepalive;
use crate::model::key::KeySpec;
use crate::model::lease::Lease;
use crate::model::lock_info::OuterHolder;
use crate::model::lock_set::Sharing;
use crate::model::notice::Notify;
use crate::model::time::{Moment, WaitPolicy};
use crate::pg::{Dial, Settings};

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
    pub(super) fn scope(&self) -> sql::Scope {
        if self.xact { sql::Scope::Transaction } else { sql::Scope::Session }
    }

    pub(super) fn dial<'a>(&'a self, notify: Notify<'a>) -> Dial<'a> {
        Dial::new(&self.settings, &self.application, notify)
    }
}
