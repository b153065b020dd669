//! Who stands between a claim and its locks, in words.

use super::claim::Claim;
use super::list::{Entry, State};
use crate::duration::brief;
use crate::key::Key;
use crate::key::derived::Want;

pub struct Blocker {
    pub key: Key,
    /// Completes "KEY is …".
    pub predicate: String,
}

/// `ours` is this pglock's application name.
pub fn find(entries: &[Entry], claim: &Claim, ours: &str) -> Option<Blocker> {
    claim.subjects().into_iter().find_map(|key| {
        let on_key = entries.iter().filter(|entry| entry.key == key);
        let (holders, waiters): (Vec<&Entry>, Vec<_>) =
            on_key.partition(|entry| entry.state == State::Held);
        let want = claim.want(key);
        let borrowed = !claim.keys.contains(&key);
        let slots = claim.slots.filter(|_| want == Want::Slot).map(|(_, count)| count);
        let in_slots: Vec<&Entry> = holders
            .iter()
            .copied()
            .filter(|holder| holder.slot.is_some() && holder.slot <= slots)
            .collect();

        let first = holders.first()?;
        let predicate = if slots.is_some_and(|count| in_slots.len() >= count as usize) {
            format!("full: every slot is held by {}", several(&in_slots))
        } else if borrowed {
            return None;
        } else if first.application.as_deref() == Some(ours) {
            format!("held by pooled backend {}, where another client left it", first.backend?)
        } else if want == Want::Exclusive || first.want == Want::Exclusive {
            format!("held by {}", several(&holders))
        } else {
            let earlier = waiters.iter().find(|waiter| want.waits_behind(waiter.want))?;
            format!("held by {}, and {} is next", several(&holders), client(earlier))
        };
        Some(Blocker { key, predicate })
    })
}

pub fn client(entry: &Entry) -> String {
    let Some(backend) = entry.backend else {
        return "a prepared transaction".into();
    };
    let name = match entry.identity() {
        Some(who) => format!("pglock {}@{}:{}", who.program, who.host, who.pid),
        None => entry.application.clone().unwrap_or_else(|| "an unnamed client".into()),
    };
    match entry.age {
        Some(age) => format!("{name} (backend {backend}, age {})", brief(age)),
        None => format!("{name} (backend {backend})"),
    }
}

fn several(entries: &[&Entry]) -> String {
    match entries.len() {
        1 => client(entries[0]),
        count => format!("{} and {} more", client(entries[0]), count - 1),
    }
}
