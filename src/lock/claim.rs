//! The set of locks that one run needs, all or none.

use super::Mode;
use crate::key::Key;
use crate::key::derived::Want;

#[derive(Clone, Debug)]
pub struct Claim {
    /// Sorted, so that everybody takes them in the same order.
    pub keys: Vec<Key>,
    pub shared: bool,
    /// The key whose slots are meant, and how many it has.
    pub slots: Option<(Key, u32)>,
}

impl Claim {
    pub fn new(keys: &[Key], mode: Mode) -> Self {
        let slots = match mode {
            Mode::Slots(count) => Some((keys[0], count)),
            _ => None,
        };
        let mut keys = keys.to_vec();
        keys.sort();
        keys.dedup();
        Self { keys, shared: mode != Mode::Exclusive, slots }
    }

    /// True when outer pglocks supply everything.
    pub fn is_empty(&self) -> bool {
        self.keys.is_empty() && self.slots.is_none()
    }

    pub fn want(&self, key: Key) -> Want {
        match self.slots {
            Some((owner, _)) if owner == key => Want::Slot,
            _ if self.shared => Want::Shared,
            _ => Want::Exclusive,
        }
    }

    /// The keys, and the owner of the slots even if an outer pglock holds that.
    pub fn subjects(&self) -> Vec<Key> {
        let owner = self.slots.map(|(owner, _)| owner).filter(|owner| !self.keys.contains(owner));
        self.keys.iter().copied().chain(owner).collect()
    }

    /// Each lock, with whether it is shared, once `slot` has been won.
    pub fn locks(&self, slot: u32) -> impl Iterator<Item = (Key, bool)> {
        let slot = self.slots.map(|(owner, _)| (owner.member(slot), false));
        self.keys.iter().map(|&key| (key, self.shared)).chain(slot)
    }
}
