//! Who holds and who wants each key: `pg_locks`, with pglock's own bookkeeping folded in.

use std::collections::HashMap;
use std::time::Duration;

use super::identity::{self, Identity};
use crate::key::Key;
use crate::key::derived::{LockMode, Member};
use crate::key::spec::KeySpec;

/// In the order in which they get the lock.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum State {
    Held,
    /// A holder that has lost its connection, and is taking the lock back.
    Reclaiming,
    /// In the server's own queue.
    Blocked,
    /// In pglock's queue, with this ticket.
    Queued(u32),
}

#[derive(Clone, Debug)]
pub struct Entry {
    pub key: Key,
    pub name: Option<String>,
    pub mode: LockMode,
    pub state: State,
    pub slot: Option<u32>,
    /// How long a pglock has held the lock.
    pub held: Option<Duration>,
    /// Whether a timestamp tells that. It is taken once the job has started.
    pub has_timestamp: bool,
    /// For a pglock whose job has not started: the run that it waits for.
    pub waits_for: Option<String>,
    pub database: Option<String>,
    /// A prepared transaction has no backend.
    pub backend: Option<i32>,
    pub activity: Activity,
}

/// What `pg_stat_activity` shows us of a backend.
#[derive(Clone, Debug, Default)]
pub struct Activity {
    /// False if the view could not be read.
    pub is_known: bool,
    pub is_renewing: Option<bool>,
    pub application: Option<String>,
    pub user: Option<String>,
    pub client: Option<String>,
    pub age: Option<Duration>,
    pub query: Option<String>,
}

impl Entry {
    /// For a row of `pg_locks`.
    pub fn new(key: Key, is_shared: bool, is_granted: bool, backend: Option<i32>) -> Self {
        Self {
            key,
            name: None,
            mode: if is_shared {
                LockMode::Shared
            } else {
                LockMode::Exclusive
            },
            state: if is_granted {
                State::Held
            } else {
                State::Blocked
            },
            slot: None,
            held: None,
            has_timestamp: false,
            waits_for: None,
            database: None,
            backend,
            activity: Activity::default(),
        }
    }

    /// How long the lock has been held, where that is known, and otherwise the age of the backend.
    pub fn age(&self) -> Option<Duration> {
        self.held.or(self.activity.age)
    }

    pub fn identity(&self) -> Option<Identity<'_>> {
        Identity::parse(self.activity.application.as_deref()?)
    }

    /// Whether this is a pooled pglock that shows no name, since it is replacing its transaction.
    /// Another role cannot see its statement, but only a pglock takes a timestamp.
    pub fn is_renewing(&self) -> bool {
        let activity = &self.activity;
        let is_likely = self.has_timestamp && activity.is_known && activity.application.is_none();
        activity.is_renewing.unwrap_or(is_likely)
    }

    pub fn has_mark(&self, mark: &str) -> bool {
        self.identity().is_some_and(|who| who.mark == mark)
    }

    /// A pglock's keepalive message.
    pub fn message(&self) -> Option<String> {
        self.identity()
            .and(identity::parse_keepalive(self.activity.query.as_deref()?))
            .map(|it| it.0)
    }

    /// A name counts only if it really maps to the key, whoever offers it.
    pub fn offered_name(&self) -> Option<String> {
        let query = self.activity.query.as_deref();
        let (message, appended) = query
            .and_then(identity::parse_keepalive)
            .unwrap_or_default();
        let mut offered =
            identity::names_in(&message).chain([&appended, self.identity()?.key_name]);
        offered.find_map(|name| {
            KeySpec::parse(name)
                .ok()
                .filter(|spec| spec.known() == Some(self.key))?
                .name
        })
    }
}

/// Turns the locks of one database into entries for the keys that users know: tickets become
/// waiters, slots and timestamps become notes on their holder, and markers are dropped.
/// `server_time` is in seconds since 1970.
pub fn fold(locks: Vec<Entry>, known: &[Key], server_time: u64) -> Vec<Entry> {
    let (markers, locks): (Vec<_>, Vec<_>) =
        locks.into_iter().partition(|lock| lock.key.is_marker());
    let mut markers_of = HashMap::<_, Vec<Key>>::new();
    for marker in markers {
        markers_of
            .entry(marker.backend)
            .or_default()
            .push(marker.key);
    }
    // Pairing the wrong two markers spells a key whose family nobody holds.
    let spelled = markers_of.values().flat_map(|markers| {
        let with_each = |&high| {
            markers
                .iter()
                .filter_map(move |&low| Key::from_markers(high, low))
        };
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

    let (mut members, mut entries): (Vec<_>, Vec<_>) = locks
        .into_iter()
        .partition(|lock| membership(lock.key).is_some());
    for holder in entries
        .iter_mut()
        .filter(|entry| entry.state == State::Held)
    {
        // A pglock takes no timestamp when its backend is as old as its lock.
        holder.held = holder.identity().and(holder.activity.age);
    }
    members.retain(|member| member.state == State::Held);
    members.sort_by_key(|member| member.key.columns());
    for member in members {
        let Some((key, number)) = membership(member.key) else {
            continue;
        };
        let own = entries
            .iter()
            .position(|entry| (entry.key, entry.backend) == (key, member.backend));
        // In any other mode, a member is only being tested.
        match (Member::of(number), member.mode, own) {
            (Member::Slot, LockMode::Exclusive, _) => {
                let holder = own.map_or(member, |index| entries.remove(index));
                entries.push(Entry {
                    key,
                    mode: LockMode::Slot,
                    slot: Some(number),
                    ..holder
                });
            }
            (Member::Ticket(mode), LockMode::Exclusive, None) => {
                entries.push(Entry {
                    key,
                    mode,
                    state: State::Queued(number),
                    ..member
                });
            }
            (Member::ReclaimMarker, LockMode::Shared, None) => {
                let (mode, state) = (LockMode::Exclusive, State::Reclaiming);
                entries.push(Entry {
                    key,
                    mode,
                    state,
                    ..member
                });
            }
            (Member::Timestamp, LockMode::Shared, Some(index)) => {
                entries[index].held = Some(Member::timestamp_age(number, server_time));
                entries[index].has_timestamp = true;
            }
            _ => {}
        }
    }
    entries.sort_by_key(|entry| (entry.key, entry.state, entry.slot));
    entries
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::key::derived::{FIRST_TICKET, TICKET_STEP};
    use LockMode::{Exclusive, Shared};

    const KEY: Key = Key::Pair(100, -42);
    const NOW: u64 = 1_800_000_000;

    fn folded(locks: &[(i32, Key, LockMode, State)]) -> Vec<String> {
        let entry = |&(pid, key, mode, state)| {
            Entry::new(key, mode == Shared, state == State::Held, Some(pid))
        };
        let show = |it: &Entry| {
            let (pid, held) = (it.backend.unwrap(), it.held.map(|held| held.as_secs()));
            format!(
                "{pid} {} {:?} {:?} {:?} {held:?}",
                it.key, it.mode, it.state, it.slot
            )
        };
        fold(locks.iter().map(entry).collect(), &[], NOW)
            .iter()
            .map(show)
            .collect()
    }

    fn waiter(pid: i32, place: u32, mode: LockMode) -> [(i32, Key, LockMode, State); 3] {
        let ticket = KEY.member(FIRST_TICKET + place * TICKET_STEP + mode as u32);
        [
            (KEY.low_marker(), Shared),
            (KEY.high_marker(), Shared),
            (ticket, Exclusive),
        ]
        .map(|(key, mode)| (pid, key, mode, State::Held))
    }

    #[test]
    fn markers_and_tickets_become_waiters_in_order_even_with_no_holder() {
        let locks = [waiter(2, 1, Exclusive), waiter(1, 0, Shared)].concat();
        assert_eq!(
            folded(&locks),
            [
                "1 100,-42 Shared Queued(65537) None None",
                "2 100,-42 Exclusive Queued(65540) None None"
            ]
        );
    }

    #[test]
    fn a_winner_that_still_has_its_ticket_is_listed_once() {
        let locks = [
            &waiter(1, 0, Exclusive)[..],
            &[(1, KEY, Exclusive, State::Held)],
        ]
        .concat();
        assert_eq!(folded(&locks), ["1 100,-42 Exclusive Held None None"]);
    }

    #[test]
    fn slots_and_timestamps_are_notes_on_their_holder() {
        let timestamp = KEY.member(Member::timestamp(NOW - 90));
        let locks = [
            (1, timestamp, Shared, State::Held),
            (1, KEY.member(3), Exclusive, State::Held),
            (1, KEY, Shared, State::Held),
        ];
        assert_eq!(folded(&locks), ["1 100,-42 Slot Held Some(3) Some(90)"]);
    }

    #[test]
    fn probes_and_the_turnstile_are_left_out() {
        let locks = [
            (1, KEY, Exclusive, State::Held),
            (2, KEY.turnstile(), Exclusive, State::Held),
            (3, KEY.member(FIRST_TICKET), Shared, State::Held),
            (4, KEY.reclaim_marker(), Exclusive, State::Held),
            (5, KEY, Exclusive, State::Blocked),
            (6, KEY.reclaim_marker(), Shared, State::Held),
        ];
        let backends: String = folded(&locks).iter().map(|line| &line[..1]).collect();
        assert_eq!(backends, "165");
    }
}
