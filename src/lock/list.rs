//! Who holds and who wants each key: `pg_locks`, with pglock's own bookkeeping folded in.

use std::collections::HashMap;
use std::time::Duration;

use postgres::SimpleQueryRow;

use super::backend::{Backend, column, is_true, text};
use super::identity::{self, Identity};
use super::sql;
use crate::connect::{Settings, Trouble};
use crate::key::derived::{FIRST_TICKET, MOST_SLOTS, Want};
use crate::key::{Key, Spec, tools};

/// In the order in which they get the lock.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum State {
    Held,
    /// In the server's own queue.
    Blocked,
    /// In pglock's queue, with this ticket.
    Queued(u32),
}

#[derive(Clone, Debug)]
pub struct Entry {
    pub key: Key,
    pub name: Option<String>,
    pub want: Want,
    pub state: State,
    pub slot: Option<u32>,
    /// A prepared transaction has no backend.
    pub backend: Option<i32>,
    pub application: Option<String>,
    pub user: Option<String>,
    pub client: Option<String>,
    pub age: Option<Duration>,
    pub query: Option<String>,
}

impl Entry {
    fn from_row(row: &SimpleQueryRow) -> Result<Self, Trouble> {
        let owned = |index| text(row, index).filter(|text| !text.is_empty()).map(str::to_owned);
        Ok(Self {
            key: Key::from_columns(column(row, 0)?, column(row, 1)?, column(row, 2)?),
            name: None,
            want: if is_true(row, 3) { Want::Shared } else { Want::Exclusive },
            state: if is_true(row, 4) { State::Held } else { State::Blocked },
            slot: None,
            backend: column(row, 5).ok(),
            application: owned(6),
            user: owned(7),
            client: owned(8),
            age: column(row, 9).ok().map(Duration::from_secs),
            query: owned(10),
        })
    }

    pub fn identity(&self) -> Option<Identity<'_>> {
        Identity::parse(self.application.as_deref()?)
    }

    /// A pglock's keepalive message.
    pub fn message(&self) -> Option<String> {
        self.identity().and(identity::message_in(self.query.as_deref()?))
    }
}

/// Every advisory lock in the database, or those under one key.
pub fn everything(settings: &Settings, only: Option<Spec>) -> Result<Vec<Entry>, Trouble> {
    let (mut backend, keys) = Backend::onlooker(settings, only.as_slice())?;
    let database: String = column(&backend.row(sql::CURRENT_DATABASE)?, 0)?;
    let mut entries = read(&mut backend, "true", &[])?;
    entries.retain(|entry| keys.iter().all(|&key| key == entry.key));
    for group in entries.chunk_by_mut(|left, right| left.key == right.key) {
        let name = (only.as_ref().and_then(|spec| spec.name.clone()))
            .or_else(|| group.iter().find_map(name_shown_by))
            .or_else(|| tools::owner(group[0].key, &database));
        group.iter_mut().for_each(|entry| entry.name.clone_from(&name));
    }
    Ok(entries)
}

/// The holders of these keys, and whoever is blocked on them.
pub(super) fn holders(backend: &mut Backend, keys: &[Key]) -> Result<Vec<Entry>, Trouble> {
    read(backend, &sql::about(keys, MOST_SLOTS), keys)
}

/// The same with pglock's waiters, who can be many.
pub(super) fn contenders(backend: &mut Backend, keys: &[Key]) -> Result<Vec<Entry>, Trouble> {
    read(backend, &sql::about(keys, u32::MAX), keys)
}

fn read(backend: &mut Backend, condition: &str, keys: &[Key]) -> Result<Vec<Entry>, Trouble> {
    let rows = backend.rows(&sql::locks(condition))?;
    Ok(fold(rows.iter().map(Entry::from_row).collect::<Result<_, _>>()?, keys))
}

/// Turns tickets into waiters and slots into a note on their holder, and drops the markers.
fn fold(locks: Vec<Entry>, known: &[Key]) -> Vec<Entry> {
    let (markers, locks): (Vec<_>, Vec<_>) =
        locks.into_iter().partition(|lock| lock.key.is_marker());
    let mut markers_of = HashMap::<_, Vec<Key>>::new();
    for marker in markers {
        markers_of.entry(marker.backend).or_default().push(marker.key);
    }
    // Pairing the wrong two markers spells a key whose family nobody holds.
    let spelled = markers_of.values().flat_map(|markers| {
        let with_each = |&high| markers.iter().filter_map(move |&low| Key::from_markers(high, low));
        markers.iter().flat_map(with_each)
    });
    let owners: HashMap<u32, Key> = (locks.iter().map(|lock| lock.key))
        .chain(spelled)
        .chain(known.iter().copied())
        .map(|key| (key.family(), key))
        .collect();
    let membership = |key: Key| {
        let owner = *owners.get(&key.columns().0)?;
        Some((owner, key.number_under(owner)?))
    };

    let (members, mut entries): (Vec<_>, Vec<_>) =
        locks.into_iter().partition(|lock| membership(lock.key).is_some());
    // A member that is not held exclusively is only being looked at.
    for member in
        members.into_iter().filter(|m| (m.want, m.state) == (Want::Exclusive, State::Held))
    {
        let Some((key, number @ 1..)) = membership(member.key) else {
            continue;
        };
        let own =
            entries.iter().position(|entry| (entry.key, entry.backend) == (key, member.backend));
        if number < FIRST_TICKET {
            let holder = own.map_or(member, |index| entries.remove(index));
            entries.push(Entry { key, want: Want::Slot, slot: Some(number), ..holder });
        } else if own.is_none() {
            let (want, state) = (Want::of_ticket(number), State::Queued(number));
            entries.push(Entry { key, want, state, ..member });
        }
    }
    entries.sort_by_key(|entry| (entry.key, entry.state, entry.slot));
    entries
}

/// A name counts only if it really maps to the key, whoever offers it.
fn name_shown_by(entry: &Entry) -> Option<String> {
    let message = entry.message().unwrap_or_default();
    let mut offered = identity::names_in(&message).chain([entry.identity()?.key_name]);
    offered.find_map(|name| {
        Spec::parse(name).ok().filter(|spec| spec.known() == Some(entry.key))?.name
    })
}
