//! Letting go of a lock, and telling the waiters what that means for them.

use std::time::Duration;

use super::announcement::Announcement;
use super::holder::Holder;
use super::messages::Release;
use crate::connecting::DbError;
use crate::list::entry::{Entry, State};
use crate::list::inspect::Whom;

/// How long the server gets to tell who is next in line.
pub const HAND_OVER_TIMEOUT: Duration = Duration::from_secs(2);

pub fn release(holder: &mut Holder<'_>, order: Release) -> Result<(), DbError> {
    // Only an exclusive holder whose job has run knows that no job runs under the key any more.
    let is_last_job = order.after_job && !holder.lock.set.shared;
    let mut successors = Vec::new();
    if is_last_job && order.hand_over && holder.has_start_delay {
        successors = next_in_line(holder)?;
    }
    let mut announcements = Vec::new();
    for key in holder.lock.set.all_keys() {
        let next = successors
            .iter()
            .find(|waiter| waiter.key == key)
            .and_then(|waiter| waiter.backend);
        let announcement = if is_last_job {
            Announcement::Released { next }
        } else {
            Announcement::Left
        };
        announcements.push((key, announcement));
    }
    holder.server.stop_holding();
    holder.server.release(&holder.lock.set, &announcements)
}

/// The waiters in the order in which they get their keys: one that is blocked on us alone, and then
/// our own line.
fn next_in_line(holder: &mut Holder<'_>) -> Result<Vec<Entry>, DbError> {
    let waiters =
        holder
            .server
            .entries(&holder.lock.set.keys, Whom::Contenders, HAND_OVER_TIMEOUT)?;
    let mut waiters = waiters.unwrap_or_default();
    let blocked = waiters
        .iter()
        .filter(|waiter| waiter.state == State::Blocked);
    let blocked: Vec<i32> = blocked.filter_map(|waiter| waiter.backend).collect();
    let first = if blocked.is_empty() {
        None
    } else {
        holder.server.next_to_be_granted(&blocked)?
    };
    waiters.retain(|waiter| match waiter.state {
        State::Queued(_) => true,
        State::Blocked => waiter.backend == first,
        State::Held | State::Reclaiming => false,
    });
    Ok(waiters)
}
