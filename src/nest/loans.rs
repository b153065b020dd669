//! Which keys a pglock borrows from the pglocks that it runs under.

use std::os::unix::net::UnixStream;
use std::sync::Arc;

use super::info::{HeldKey, LockInfo, OuterHolder};
use crate::connecting::{DbError, DbErrorKind};
use crate::invocation::Invocation;
use crate::key::Key;
use crate::key::set::LockSet;
use crate::list::entry::{Entry, State};

#[derive(Default)]
pub struct Borrowed {
    pub keys: Vec<HeldKey>,
    pub slot: Option<u32>,
    pub token: Option<i64>,
    /// The lenders keep their locks while these are open.
    pub streams: Vec<Arc<UnixStream>>,
    /// Whether we run under any holder, of whatever key.
    pub is_nested: bool,
    /// The backends of outer holders that the server did not confirm.
    unconfirmed: Vec<i32>,
}

pub enum Borrowing {
    Nothing,
    /// The set is smaller now.
    Some,
    /// An outer holder is taking one of the keys back under `--survive`, and we must leave it free.
    NotYet,
}

impl Borrowed {
    /// Takes out of `set` whatever an outer holder has. `main` is KEY itself, and `outers` has the
    /// nearest first. One may have lost its lock, or hold the same key in another database, so the
    /// server's `holders` have to agree.
    pub fn take(
        &mut self,
        invocation: &Invocation,
        main: Key,
        set: &mut LockSet,
        mut outers: Vec<OuterHolder>,
        holders: &[Entry],
    ) -> Result<Borrowing, DbError> {
        outers.retain(|outer| outer.info.has_any(&set.keys));
        let mut loans = Vec::new();
        for &key in &set.keys {
            let survives_here = |outer: &OuterHolder| {
                outer.info.has_any(&[key])
                    && outer.info.survives_in.as_ref() == Some(&invocation.location)
            };
            match find_lender(key, &outers, holders) {
                Some(loan) => loans.push(loan),
                None if outers.iter().any(survives_here) => return Ok(Borrowing::NotYet),
                None => {}
            }
        }
        for (lender, held) in &loans {
            let outer = &outers[*lender].info;
            if outer.shared && !set.shared {
                return Err(DbErrorKind::Settings.because(format_args!(
                    "cannot take {} exclusively inside a pglock that holds it shared: \
                     each would wait for the other; make the outer one exclusive",
                    held.key
                )));
            }
            if held.key == main {
                if let Some(once) = &invocation.options.once {
                    return Err(DbErrorKind::Settings.because(format_args!(
                        "{} cannot be used inside a pglock that holds {}; give it to the outer one",
                        once.option(),
                        invocation.options.keys[0]
                    )));
                }
                self.token = outer.token;
                if let Some((key, slot)) = outer.slot
                    && key == main
                {
                    self.slot = Some(slot);
                    set.slots = None;
                }
            }
            set.keys.retain(|&key| key != held.key);
            self.keys.push(held.clone());
        }
        for (index, outer) in outers.into_iter().enumerate() {
            if loans.iter().any(|(lender, _)| *lender == index) {
                self.streams.extend(outer.stream.map(Arc::new));
            } else {
                self.unconfirmed
                    .extend(outer.info.keys.iter().map(|held| held.backend));
            }
        }
        Ok(if loans.is_empty() {
            Borrowing::Nothing
        } else {
            Borrowing::Some
        })
    }

    /// Whether this outer holder makes it worth calling [`Self::take`] again.
    pub fn is_new_offer(&self, outer: &LockInfo, wanted: &[Key]) -> bool {
        outer.has_any(wanted)
            && outer
                .keys
                .iter()
                .all(|held| !self.unconfirmed.contains(&held.backend))
    }
}

/// The index of the outer holder that lends `key`, and the lock as the server has it.
fn find_lender(key: Key, outers: &[OuterHolder], holders: &[Entry]) -> Option<(usize, HeldKey)> {
    let mut offers = Vec::new();
    for (index, outer) in outers.iter().enumerate() {
        offers.extend(
            outer
                .info
                .keys
                .iter()
                .find(|held| held.key == key)
                .map(|held| (index, held)),
        );
    }
    for &(_, held) in &offers {
        // An outer holder that has itself borrowed the key names the backend that its lender had
        // then.
        // Safeguard: an offer that the server does not confirm is passed over, for one further out.
        if !holders.iter().any(|holder| confirms(holder, held)) {
            continue;
        }
        let &(nearest, _) = offers
            .iter()
            .find(|(_, other)| other.application == held.application)?;
        return Some((nearest, held.clone()));
    }
    None
}

/// A name that is a pglock's has to be the outer one's. A pooler may show a name of its own.
fn confirms(holder: &Entry, held: &HeldKey) -> bool {
    let name = holder
        .identity()
        .and(holder.activity.application.as_deref());
    (holder.key, holder.state, holder.backend) == (held.key, State::Held, Some(held.backend))
        && name.is_none_or(|name| name.starts_with(&held.application))
}
