//! Borrowing keys from the pglocks that this one runs under.

use std::os::unix::net::UnixStream;
use std::time::Duration;

use super::Request;
use super::backend::Backend;
use super::inspect::{self, Whom};
use crate::model::key::Key;
use crate::model::listing::{Entry, State};
use crate::model::lock_info::{HeldKey, OuterHolder};
use crate::model::lock_set::LockSet;
use crate::pg::{DbError, DbErrorKind};

/// Without the answer we would wait for our own ancestor, so it is worth more than a diagnostic.
const CONFIRM_TIMEOUT: Duration = Duration::from_secs(4);

#[derive(Default)]
pub struct Borrowed {
    pub keys: Vec<HeldKey>,
    pub slot: Option<u32>,
    pub token: Option<i64>,
    pub streams: Vec<UnixStream>,
    /// Whether we run under any holder, of whatever key.
    pub is_nested: bool,
    /// The backends of outer holders that the server did not confirm.
    unconfirmed: Vec<i32>,
}

#[derive(PartialEq, Eq)]
pub enum Borrowing {
    Nothing,
    /// The set is smaller now.
    Some,
    /// An outer holder is taking one of the keys back under `--survive`, and we must leave it free.
    NotYet,
}

fn offers(outer: &OuterHolder, keys: &[Key]) -> bool {
    outer.info.keys.iter().any(|held| keys.contains(&held.key))
}

pub fn is_offered(request: &Request, keys: &[Key]) -> bool {
    (request.nesting.find)().iter().any(|outer| offers(outer, keys))
}

/// Whether [`borrow`] is worth calling again.
pub fn has_new_offer(request: &Request, set: &LockSet, borrowed: &Borrowed) -> bool {
    let is_new = |outer: &&OuterHolder| {
        outer.info.keys.iter().all(|it| !borrowed.unconfirmed.contains(&it.backend))
    };
    (request.nesting.find)().iter().filter(is_new).any(|outer| offers(outer, &set.keys))
}

/// Whether we run under a holder that sits out outages of our server.
pub fn is_under_survivor(request: &Request) -> bool {
    (request.nesting.find)().iter().any(|outer| survives_here(request, outer))
}

fn survives_here(request: &Request, outer: &OuterHolder) -> bool {
    outer.info.survives_in.as_ref().is_some_and(|location| *location == request.settings.location())
}

/// Takes out of `set` whatever an outer holder has. `main` is KEY itself.
pub fn borrow(
    request: &Request,
    backend: &mut Backend,
    main: Key,
    set: &mut LockSet,
    borrowed: &mut Borrowed,
) -> Result<Borrowing, DbError> {
    let mut result = Borrowing::Nothing;
    for outer in (request.nesting.find)() {
        borrowed.is_nested = true;
        if !offers(&outer, &set.keys) {
            continue;
        }
        // The outer one may have lost its lock, or hold the same key in another database.
        let holders = inspect::on_keys(backend, &set.keys, Whom::Holders, CONFIRM_TIMEOUT)?;
        let Some(holders) = holders else {
            return Err(DbErrorKind::Refused.because(
                "an outer pglock holds it, and the server's locks cannot be read to confirm that",
            ));
        };
        let mut offered = outer.info.keys.clone();
        offered.retain(|held| {
            set.keys.contains(&held.key) && holders.iter().any(|it| confirms(it, held))
        });
        let Some(first) = offered.first() else {
            if survives_here(request, &outer) {
                return Ok(Borrowing::NotYet);
            }
            borrowed.unconfirmed.extend(outer.info.keys.iter().map(|held| held.backend));
            continue;
        };
        if outer.info.shared && !set.shared {
            return Err(DbErrorKind::Settings.because(format_args!(
                "cannot take {} exclusively inside a pglock that holds it shared: \
                 each would wait for the other; make the outer one exclusive",
                first.key
            )));
        }
        if offered.iter().any(|held| held.key == main) {
            borrowed.token = outer.info.token;
            borrowed.slot = outer.info.slot.filter(|(key, _)| *key == main).map(|(_, slot)| slot);
            set.slots = set.slots.filter(|_| borrowed.slot.is_none());
        }
        set.keys.retain(|&key| offered.iter().all(|held| held.key != key));
        borrowed.keys.extend(offered);
        borrowed.streams.push(outer.stream);
        result = Borrowing::Some;
    }
    Ok(result)
}

/// A name that is a pglock's has to be the outer one's. A pooler may show a name of its own.
fn confirms(holder: &Entry, held: &HeldKey) -> bool {
    let name = holder.identity().and(holder.activity.application.as_deref());
    (holder.key, holder.state, holder.backend) == (held.key, State::Held, Some(held.backend))
        && name.is_none_or(|name| name.starts_with(&held.application))
}
