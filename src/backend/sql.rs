//! The expressions that take, test and give back advisory locks.
//!
//! Statements go by the simple protocol, which takes one round trip and leaves no snapshot behind.
//! Those of the first round trip compare with functions, since a new backend is slow to look up an
//! operator. The server evaluates a select list left to right, and `CASE` only as far as it must.

use crate::key::Key;
use crate::key::set::{LockSet, Slots};

/// The rows of `pg_locks`. The view would first copy them all to a temporary file, where a function
/// in a select list yields them one at a time.
pub const LOCKS: &str = "(SELECT (l).* FROM (SELECT pg_lock_status() l) s) pg_locks";
pub const THIS_DATABASE: &str =
    "database = (SELECT oid FROM pg_database WHERE datname = current_database())";
/// The server's clock, in seconds since 1970.
pub const NOW: &str = "date_part('epoch', clock_timestamp())";
/// The start of a backend in `pg_stat_get_activity`, in a form that no setting changes.
pub const BACKEND_START: &str = "date_part('epoch', backend_start)::numeric";
/// The record's schema. It is the cheapest way to ask, but is out of date in a transaction that has
/// been open for a while, and in a statement that has blocked.
pub const RECORD: &str = "to_regnamespace('pglock')::oid AS record";
/// For a transaction that notifies. Its commit takes a lock that another client's commit may hold
/// for as long as a synchronous standby is down, and a notification is not worth waiting for.
pub const BEFORE_NOTIFYING: &str =
    "SET LOCAL lock_timeout = 100; SET LOCAL synchronous_commit = off";

/// A lock that we hold: its key, and whether it is shared.
pub type Held = (Key, bool);

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum AcquireMode {
    /// Only if no pglock waits for it.
    IfNoWaiters,
    Try,
    /// As the holder that others must leave it to.
    Reclaim,
    Block,
}

pub fn join(parts: impl IntoIterator<Item = impl ToString>, separator: &str) -> String {
    let parts: Vec<String> = parts.into_iter().map(|part| part.to_string()).collect();
    parts.join(separator)
}

pub fn select(columns: impl IntoIterator<Item = String>) -> String {
    format!("SELECT {}", join(columns, ", "))
}

pub fn call(function: &str, key: Key, shared: bool) -> String {
    let suffix = if shared { "_shared" } else { "" };
    match key {
        Key::Single(key) => format!("pg_{function}{suffix}('{key}'::int8)"),
        Key::Pair(high, low) => format!("pg_{function}{suffix}('{high}'::int4, '{low}'::int4)"),
    }
}

pub fn unlock(key: Key, shared: bool) -> String {
    call("advisory_unlock", key, shared)
}

/// Whether the lock could be taken. It is given back within the expression.
pub fn is_free(key: Key, shared: bool) -> String {
    let take = call("try_advisory_lock", key, shared);
    format!(
        "CASE WHEN {take} THEN {} ELSE false END",
        unlock(key, shared)
    )
}

/// Whether nobody holds this marker. A failed test may only have met another test, which unlike a
/// holder of the marker also keeps a shared lock out.
pub fn is_unheld(marker: Key) -> String {
    let (exclusively, shared) = (is_free(marker, false), is_free(marker, true));
    format!("({exclusively} OR NOT {shared} OR {exclusively})")
}

/// Whether no earlier holder is taking any of these keys back.
pub fn nobody_reclaims(keys: &[Key]) -> String {
    join(
        keys.iter().map(|key| is_unheld(key.reclaim_marker())),
        " AND ",
    )
}

fn slot_numbers(slots: Slots) -> String {
    format!(
        "generate_series({}, {}) n, int8pl('{}', n) slot",
        slots.first,
        slots.last,
        slots.key.member(0)
    )
}

/// With `xact`, here and below, a lock ends with its transaction.
pub fn lock_function(xact: bool) -> &'static str {
    if xact {
        "advisory_xact_lock"
    } else {
        "advisory_lock"
    }
}

/// An expression that takes the whole set and yields the slot (0 without slots), or takes nothing
/// and yields NULL. Transaction locks cannot be given back; they go with the commit.
pub fn take(set: &LockSet, xact: bool, mode: AcquireMode) -> String {
    let lock = lock_function(xact);
    let mut sql = match set.slots {
        Some(slots) => {
            format!(
                "(SELECT n FROM {} WHERE pg_try_{lock}(slot) LIMIT 1)",
                slot_numbers(slots)
            )
        }
        None => "0".into(),
    };
    for &key in set.keys.iter().rev() {
        if !xact && mode != AcquireMode::Block && sql != "0" {
            sql = format!(
                "COALESCE({sql}, CASE WHEN {} THEN NULL::int4 END)",
                unlock(key, set.shared)
            );
        }
        let won = match mode {
            AcquireMode::Block => call(lock, key, set.shared) + " IS NOT NULL",
            _ => call(&format!("try_{lock}"), key, set.shared),
        };
        sql = format!("CASE WHEN {won} THEN {sql} END");
    }
    let keys = set.all_keys();
    let conditions: Vec<String> = match mode {
        // A wrong "no" here costs only a second try, so the simplest test of the marker will do.
        AcquireMode::IfNoWaiters => {
            let markers = set.keys.iter().map(|key| key.low_marker());
            markers
                .chain(keys.iter().map(|key| key.reclaim_marker()))
                .map(|it| is_free(it, false))
                .collect()
        }
        AcquireMode::Try => vec![nobody_reclaims(&keys)],
        AcquireMode::Reclaim | AcquireMode::Block => vec![],
    };
    conditions.iter().fold(sql, |sql, condition| {
        format!("CASE WHEN {condition} THEN {sql} END")
    })
}

/// Whether none of the keys is on our backend already. If an earlier client of a pooler left one
/// there, the server would grant that key again to us.
pub fn nothing_inherited(set: &LockSet) -> String {
    let is_ours = set.keys.iter().map(|key| {
        let (high, low, _) = key.columns();
        format!(" OR oideq(classid, '{high}') AND oideq(objid, '{low}')")
    });
    format!(
        "NOT EXISTS (SELECT FROM {LOCKS} WHERE int4eq(pid, pg_backend_pid()) AND (false{}))",
        join(is_ours, "")
    )
}

/// Whether the keys and a slot are free.
pub fn is_available(set: &LockSet) -> String {
    let keys = set.keys.iter().map(|&key| is_free(key, set.shared));
    let slot = set.slots.map(|slots| {
        format!(
            "EXISTS (SELECT FROM {} WHERE CASE WHEN pg_try_advisory_lock(slot) \
             THEN pg_advisory_unlock(slot) END)",
            slot_numbers(slots)
        )
    });
    join(keys.chain(slot), " AND ")
}

/// Takes each lock a second time, if there are any. It only tries, so as not to block on a backend
/// that a proxy has put in the place of ours.
pub fn retake(locks: &[Held], xact: bool) -> String {
    if locks.is_empty() {
        return String::new();
    }
    let function = format!("try_{}", lock_function(xact));
    select(
        locks
            .iter()
            .map(|&(key, shared)| call(&function, key, shared)),
    )
}

/// Gives back session locks, if there are any. It begins with the last, so that a slot is never
/// seen without its key.
pub fn unlock_each(locks: &[Held]) -> String {
    if locks.is_empty() {
        return String::new();
    }
    select(locks.iter().rev().map(|&(key, shared)| unlock(key, shared)))
}

/// `payload` is one of ours, and needs no quoting.
pub fn notify(key: Key, payload: &str) -> String {
    format!("pg_notify('{}', '{payload}')", key.channel())
}

/// A notification costs a transaction id, so there is none unless somebody waits.
pub fn wake_waiters(key: Key, payload: &str) -> String {
    let nobody_waits = is_free(key.low_marker(), false);
    format!(
        "CASE WHEN NOT {nobody_waits} THEN {} END",
        notify(key, payload)
    )
}

/// They go with the transaction, so not even a pooler that reuses the backend can leave one behind.
pub fn take_reclaim_markers(keys: &[Key]) -> Vec<String> {
    keys.iter()
        .map(|key| call("advisory_xact_lock", key.reclaim_marker(), true))
        .collect()
}

/// Whether this role is a superuser, or can become one. It reads no catalog that may be closed to
/// us: a superuser is a member of every role, and 10 is the first superuser.
pub fn is_superuser(role: &str) -> String {
    format!("pg_has_role({role}, 10::oid, 'MEMBER')")
}

/// Whether a row of [`LOCKS`] is for this key.
pub fn is_lock_on(key: Key) -> String {
    let (high, low, kind) = key.columns();
    format!("(classid, objid, objsubid) = ('{high}', '{low}', {kind})")
}
