//! Why a waiter ends without the lock.

use crate::connecting::DbError;
use crate::list::blocker::Blocker;
use crate::record::row::PastRun;

pub enum AcquireError {
    /// The monitor no longer wants it.
    Cancelled,
    Busy {
        location: String,
        blocker: Option<Box<Blocker>>,
    },
    /// This run has the same ID.
    AlreadyDone(Box<PastRun>),
    AlreadyFailed(Box<PastRun>),
    /// A run with the same ID is under way, and we may take over if it fails.
    AwaitsRun,
    Evicted,
    Db(DbError),
}

impl From<DbError> for AcquireError {
    fn from(error: DbError) -> Self {
        Self::Db(error)
    }
}
