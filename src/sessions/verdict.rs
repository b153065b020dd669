//! How sure pglock is that a session is the job's.

use std::collections::{HashMap, HashSet};

use super::activity::Session;
use crate::time::Moment;

/// What to do about a session, from the weakest evidence to the strongest.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Verdict {
    /// It may be the job's statement. Wait for it, but for at most the ttl.
    Possible,
    /// It is the statement of a process that a failed command has left. Wait for it.
    OfStep,
    /// It began as the job sent one. Wait for it.
    Likely,
    /// It began then, and its pooler has dropped it. Wait for as long as the backend is busy.
    Dropped,
    /// It is the job's statement, on a backend that may go on to other clients.
    OwnStatement,
    /// The backend is the job's, through a proxy that may not know of a termination.
    OwnBackend,
    /// The backend is at the other end of one of the job's sockets.
    Direct,
}

/// What one reading of the sessions has shown. Sockets are given by inode.
#[derive(Default)]
pub struct Matches {
    /// By backend.
    pub verdicts: HashMap<i32, Verdict>,
    /// The sockets whose session has been found. Once that has ended, others would seem to fit
    /// them.
    pub explained: HashSet<u64>,
    /// The sockets that more than one statement fits.
    pub rivalled: HashSet<u64>,
    /// Until then, a statement that the job sent may still arrive.
    pub in_flight_until: Option<Moment>,
    /// Whether one of the job's statements may be among those that our role cannot see.
    pub may_be_hidden: bool,
}

impl Matches {
    pub fn add(&mut self, session: &Session, verdict: Verdict) {
        let known = self.verdicts.entry(session.id.pid).or_insert(verdict);
        *known = verdict.max(*known);
    }
}
