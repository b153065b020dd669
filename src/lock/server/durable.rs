//! Commits that a promoted synchronous standby would have too.

use std::time::Duration;

use super::backend::Backend;
use super::startup;
use crate::lock::sessions::signal;
use crate::model::duration::brief;
use crate::model::lease::Lease;
use crate::model::session::BackendId;
use crate::model::time::Moment;
use crate::pg::{Answer, DbError, DbErrorKind};

/// A column for whether a commit has a standby to wait for.
pub const REPLICATED: &str = "current_setting('synchronous_standby_names') <> '' AS replicated";

/// How long a write may take before the job starts, or after it has ended.
pub fn timeout(lease: &Lease) -> Duration {
    (lease.until_expiry() / 2).min(Duration::from_secs(10))
}

/// No timeout ends a commit that waits for a standby, and its backend would keep the lock for ever.
/// So a second connection, which holds nothing, does the waiting. If the time runs out, the commit has
/// still been made on the primary.
pub fn write_replicated(
    holder: &mut Backend,
    sql: &str,
    timeout: Duration,
) -> Result<Answer, DbError> {
    let deadline = Moment::after(timeout);
    let result = startup::connect_beside(holder, deadline).and_then(|mut second| {
        let id = BackendId { pid: second.pid, started: None };
        second.timeout = Some(deadline.remaining());
        match second.write(sql, "on", timeout, None) {
            Err(_) if deadline.has_passed() => {
                signal::cancel_commit(holder, &id)?;
                let why = format!("no synchronous standby confirmed it within {}", brief(timeout));
                Err(DbErrorKind::Refused.because(why))
            }
            result => result,
        }
    });
    // The commit counts only if the lock was still ours after it.
    holder.query("")?;
    result.map_err(|error| DbError { is_rejection: true, ..error })
}
