//! Borrowing keys from the pglocks that this one runs under.

use std::os::unix::net::UnixStream;

use super::backend::Backend;
use super::bid::Halt;
use super::claim::Claim;
use super::list::{self, State};
use crate::door::{self, Holding};
use crate::exit::Exit;
use crate::key::Key;

#[derive(Default)]
pub struct Borrowed {
    pub holdings: Vec<Holding>,
    pub slot: Option<u32>,
    pub token: Option<i64>,
    /// A lender keeps its lock for as long as our end stays open, and closes its own on losing it.
    pub lenders: Vec<UnixStream>,
}

/// Takes out of `claim` whatever an outer pglock holds. `main` is KEY itself.
pub fn borrow(backend: &mut Backend, claim: &mut Claim, main: Key) -> Result<Borrowed, Halt> {
    let mut borrowed = Borrowed::default();
    for outer in door::around_us() {
        let mut offered = outer.sign.holdings;
        offered.retain(|holding| claim.keys.contains(&holding.key));
        if offered.is_empty() {
            continue;
        }
        // The outer one may have lost its lock, or hold the same key in another database.
        let holders = list::holders(backend, &claim.keys)?;
        offered.retain(|holding| {
            holders.iter().any(|holder| {
                let name = holder.application.as_deref().unwrap_or_default();
                (holder.key, holder.state) == (holding.key, State::Held)
                    && holder.backend == Some(holding.backend)
                    && name.starts_with(&holding.application)
            })
        });
        let Some(first) = offered.first() else {
            continue;
        };
        if outer.sign.shared && !claim.shared {
            return Err(Halt::Refused(Exit::USAGE.because(format_args!(
                "cannot take {} exclusively inside a pglock that holds it shared: \
                 each would wait for the other; make the outer one exclusive",
                first.key
            ))));
        }
        if offered.iter().any(|holding| holding.key == main) {
            borrowed.token = outer.sign.token;
            borrowed.slot = outer.sign.slot.filter(|(key, _)| *key == main).map(|(_, slot)| slot);
            claim.slots = claim.slots.filter(|_| borrowed.slot.is_none());
        }
        claim.keys.retain(|&key| offered.iter().all(|holding| holding.key != key));
        borrowed.holdings.extend(offered);
        borrowed.lenders.push(outer.stream);
    }
    Ok(borrowed)
}
