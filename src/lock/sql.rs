//! Every statement that pglock sends.
//!
//! All go by the simple protocol, which takes one round trip and leaves no snapshot behind. The
//! first ones compare with functions, since a new backend is slow to look up an operator. The
//! server evaluates a select list left to right, and `CASE` only as far as it must.

use std::time::Duration;

use super::claim::Claim;
use crate::key::derived::{FIRST_TICKET, TICKET_STEP};
use crate::key::{Key, Source};

/// How long a lock lasts.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Scope {
    Session,
    Transaction,
}

/// How to go for a claim.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Manner {
    /// Only if no pglock waits for it.
    Polite,
    Try,
    Block,
}

pub const COMMIT: &str = "COMMIT";
pub const BACKEND_PID: &str = "SELECT pg_catalog.pg_backend_pid()";
pub const CURRENT_DATABASE: &str = "SELECT current_database()";
const THIS_DATABASE: &str =
    "database = (SELECT oid FROM pg_database WHERE datname = current_database())";
/// Servers before 17 lack the setting, and get a harmless other one.
const NO_TRANSACTION_TIMEOUT: &str = "set_config(CASE WHEN current_setting('transaction_timeout', \
    true) IS NULL THEN 'lock_timeout' ELSE 'transaction_timeout' END, '0', true)";

/// A literal that means the same whatever `standard_conforming_strings` is.
pub fn literal(text: &str) -> String {
    let prefix = if text.contains('\\') { "E" } else { "" };
    format!("{prefix}'{}'", text.replace('\\', r"\\").replace('\'', "''"))
}

fn join(parts: impl IntoIterator<Item = String>, separator: &str) -> String {
    parts.into_iter().collect::<Vec<_>>().join(separator)
}

pub fn select(columns: impl IntoIterator<Item = String>) -> String {
    format!("SELECT {}", join(columns, ", "))
}

// Settings, which override any role or database default.

fn settings(set: &str, ttl: Duration) -> String {
    format!(
        "{set} statement_timeout = 0; {set} lock_timeout = 0; {set} search_path = pg_catalog; \
         {set} idle_in_transaction_session_timeout = {}",
        ttl.as_millis()
    )
}

/// Opens a transaction and starts a select list. Nothing that it sets outlasts the transaction.
fn open(how: &str, ttl: Duration) -> String {
    format!("{how}; {}; SELECT {NO_TRANSACTION_TIMEOUT}", settings("SET LOCAL", ttl))
}

pub fn begin(ttl: Duration) -> String {
    open("BEGIN ISOLATION LEVEL READ COMMITTED", ttl)
}

/// Ends the transaction that pg_repack may be waiting for, without letting go of the backend.
pub fn chain(ttl: Duration) -> String {
    open("COMMIT AND CHAIN", ttl)
}

/// For a backend of our own: makes the settings last, and ends the first transaction.
pub fn settle(ttl: Duration, version: u32) -> String {
    let mut sql = settings("SET", ttl) + "; SET default_transaction_isolation = 'read committed'";
    if version >= 14_0000 {
        sql += &format!("; SET idle_session_timeout = {}", ttl.as_millis());
    }
    if version >= 17_0000 {
        sql += "; SET transaction_timeout = 0";
    }
    sql + "; COMMIT"
}

// The first round trip.

/// Resetting the name reveals the one in the backend's startup packet. Only a backend that was
/// started for this very connection has ours.
fn is_direct(application: &str) -> String {
    format!("texteq(set_config('application_name', NULL, true), {})", literal(application))
}

/// Columns 1 to 6 describe the server, and `questions` follow.
pub fn greeting(ttl: Duration, application: &str, questions: &[String]) -> String {
    format!(
        "{}, pg_backend_pid(), current_setting('server_version_num', true), pg_is_in_recovery(), \
         current_setting('transaction_read_only', true), current_setting('server_encoding', true), \
         {}{}; SET LOCAL application_name = {}",
        begin(ttl),
        is_direct(application),
        join(questions.iter().map(|question| format!(", {question}")), ""),
        literal(application)
    )
}

/// What to ask the server about a key.
pub fn key_question(source: &Source) -> String {
    match source {
        Source::Known(_) | Source::Database(..) => "current_database()".into(),
        Source::Hashtext(text) => format!("hashtext({})", literal(text)),
        Source::HashtextExtended(text) => format!("hashtextextended({}, 0)", literal(text)),
    }
}

// Locks.

fn call(function: &str, key: Key, shared: bool) -> String {
    let suffix = if shared { "_shared" } else { "" };
    match key {
        Key::Single(key) => format!("pg_{function}{suffix}('{key}'::int8)"),
        Key::Pair(high, low) => format!("pg_{function}{suffix}('{high}'::int4, '{low}'::int4)"),
    }
}

fn unlock(key: Key, shared: bool) -> String {
    call("advisory_unlock", key, shared)
}

/// Whether the lock could be taken. It is given back within the expression.
fn is_free(key: Key, shared: bool) -> String {
    let take = call("try_advisory_lock", key, shared);
    format!("CASE WHEN {take} THEN {} ELSE false END", unlock(key, shared))
}

fn slot_numbers(owner: Key, count: u32) -> String {
    format!("generate_series(1, {count}) n, int8pl('{}', n) slot", owner.member(0))
}

/// An expression that takes the whole claim and yields the slot (0 without slots), or takes
/// nothing and yields NULL. Transaction locks cannot be given back; they go with the commit.
pub fn take(claim: &Claim, scope: Scope, manner: Manner) -> String {
    let lock = if scope == Scope::Session { "advisory_lock" } else { "advisory_xact_lock" };
    let mut sql = match claim.slots {
        Some((owner, count)) => {
            format!(
                "(SELECT n FROM {} WHERE pg_try_{lock}(slot) LIMIT 1)",
                slot_numbers(owner, count)
            )
        }
        None => "0".into(),
    };
    for &key in claim.keys.iter().rev() {
        if scope == Scope::Session && manner != Manner::Block && sql != "0" {
            sql = format!(
                "COALESCE({sql}, CASE WHEN {} THEN NULL::int4 END)",
                unlock(key, claim.shared)
            );
        }
        let won = match manner {
            Manner::Block => call(lock, key, claim.shared) + " IS NOT NULL",
            _ => call(&format!("try_{lock}"), key, claim.shared),
        };
        sql = format!("CASE WHEN {won} THEN {sql} END");
    }
    if manner == Manner::Polite {
        for key in &claim.keys {
            sql = format!("CASE WHEN {} THEN {sql} END", is_free(key.low_marker(), false));
        }
    }
    sql
}

/// Guards `take` on a backend that may be pooled. If an earlier client left one of the keys on
/// it, the server would grant that key again to us.
pub fn unless_inherited(claim: &Claim, application: Option<&str>, take: &str) -> String {
    let is_ours = claim.keys.iter().map(|key| {
        let (high, low, _) = key.columns();
        format!(" OR oideq(classid, '{high}') AND oideq(objid, '{low}')")
    });
    format!(
        "CASE WHEN {} OR NOT EXISTS (SELECT FROM pg_lock_status() \
         WHERE int4eq(pid, pg_backend_pid()) AND (false{})) THEN {take} END",
        application.map_or("false".into(), is_direct),
        join(is_ours, "")
    )
}

/// Whether `take` would succeed.
pub fn peek(claim: &Claim) -> String {
    let keys = claim.keys.iter().map(|&key| is_free(key, claim.shared));
    let slot = claim.slots.map(|(owner, count)| {
        format!(
            "EXISTS (SELECT FROM {} WHERE CASE WHEN pg_try_advisory_lock(slot) \
             THEN pg_advisory_unlock(slot) END)",
            slot_numbers(owner, count)
        )
    });
    format!("SELECT {}", join(keys.chain(slot), " AND "))
}

/// Takes each held lock a second time, in `scope`. The server never refuses that.
pub fn retake(claim: &Claim, slot: u32, scope: Scope) -> String {
    let lock = if scope == Scope::Session { "advisory_lock" } else { "advisory_xact_lock" };
    select(claim.locks(slot).map(|(key, shared)| call(lock, key, shared)))
}

/// Gives back session locks, the slot first so that it is never seen without its key.
pub fn unlock_all(claim: &Claim, slot: u32) -> Vec<String> {
    let locks: Vec<_> = claim.locks(slot).collect();
    locks.into_iter().rev().map(|(key, shared)| unlock(key, shared)).collect()
}

/// A notification costs a transaction id, so there is none unless somebody waits.
pub fn wake_waiters(key: Key, payload: &str) -> String {
    let nobody_waits = is_free(key.low_marker(), false);
    format!("CASE WHEN NOT {nobody_waits} THEN pg_notify('{}', '{payload}') END", key.channel())
}

/// The id goes backwards after a crash unless the transaction wrote something and waited for the
/// disk. An empty logical message is the write that needs no table and no privilege.
pub const FENCE: &str = "SET LOCAL synchronous_commit = on; \
    SELECT txid_current() AS token, pg_logical_emit_message(true, 'pglock', ''::text)";

// The server's queue.

/// An expression that has a blocked backend notice a killed client, on servers that can.
pub fn notice_dead_client(is_local: bool) -> String {
    format!(
        "CASE WHEN current_setting('server_version_num')::int >= 140000 AND version() ~ 'linux' \
         THEN set_config('client_connection_check_interval', '1000', {is_local}) END"
    )
}

pub fn cancel(backend: i32) -> String {
    format!("SELECT pg_catalog.pg_cancel_backend({backend})")
}

// pglock's queue.

/// Draws one ticket for each key, above all that exist. Yields the number drawn, and the earlier
/// tickets as `family:number` words.
pub fn join_queue(claim: &Claim) -> String {
    let keys = || claim.keys.iter().copied();
    let turnstiles = select(keys().map(|key| call("advisory_xact_lock", key.turnstile(), false)));
    let markers = keys().flat_map(|key| [key.low_marker(), key.high_marker()]);
    let markers = select(markers.map(|marker| call("advisory_lock", marker, true)));
    let families = join(keys().map(|key| format!("'{}'", key.family())), ", ");
    let tickets = keys().map(|key| {
        format!("pg_advisory_lock('{}'::int8 + drawn)", key.member(claim.want(key) as u32))
    });
    format!(
        "{turnstiles}; {markers}; \
         SELECT drawn, earlier, {} FROM (\
           SELECT COALESCE(max(objid::int8) / {TICKET_STEP} * {TICKET_STEP} + {TICKET_STEP}, \
                           {FIRST_TICKET}) AS drawn, \
                  string_agg(classid || ':' || objid, ' ' ORDER BY objid) AS earlier \
           FROM pg_locks WHERE classid IN ({families}) AND objid >= {FIRST_TICKET} AND objsubid = 1 \
             AND locktype = 'advisory' AND mode = 'ExclusiveLock' AND {THIS_DATABASE}) queue",
        join(tickets, ", ")
    )
}

pub fn listen(claim: &Claim) -> String {
    join(claim.keys.iter().map(|key| format!("LISTEN {}", key.channel())), "; ")
}

/// Yields the first `most` of `tickets` that are still held, and whether nobody at all holds any
/// of `unused`.
pub fn look_ahead(tickets: &[Key], most: usize, unused: &[Key]) -> String {
    format!(
        "SELECT array_to_string(ARRAY(SELECT ticket FROM unnest('{{{}}}'::int8[]) ticket \
         WHERE CASE WHEN pg_try_advisory_lock_shared(ticket) \
         THEN NOT pg_advisory_unlock_shared(ticket) ELSE true END LIMIT {most}), ' '), true{}",
        join(tickets.iter().map(Key::to_string), ","),
        join(unused.iter().map(|&key| format!(" AND {}", is_free(key, false))), "")
    )
}

/// `tickets` pairs each key with our ticket for it.
pub fn leave_queue(tickets: &[(Key, Key)]) -> String {
    let give_back = tickets.iter().flat_map(|&(key, ticket)| {
        [unlock(ticket, false), unlock(key.high_marker(), true), unlock(key.low_marker(), true)]
    });
    let tell = tickets.iter().map(|&(key, ticket)| wake_waiters(key, &ticket.to_string()));
    format!("UNLISTEN *; {}", select(give_back.chain(tell)))
}

// Looking on.

/// Selects the rows of `pg_locks` for these keys and their families, up to member `last`.
pub fn about(keys: &[Key], last: u32) -> String {
    let each = keys.iter().map(|key| {
        let (high, low, kind) = key.columns();
        format!(
            "(classid, objid, objsubid) = ('{high}', '{low}', {kind}) OR \
             classid = '{}' AND objid <= '{last}' AND objsubid = 1",
            key.family()
        )
    });
    join(each, " OR ")
}

/// A SQL_ASCII database can hold bytes that the server would refuse to send as UTF-8.
pub fn locks(condition: &str) -> String {
    format!(
        "SELECT classid, objid, objsubid, mode = 'ShareLock', granted, pid, application_name, \
           usename, COALESCE(client_hostname, host(client_addr)), \
           floor(extract(epoch FROM clock_timestamp() - backend_start))::int8, \
           CASE WHEN state IS NULL THEN NULL WHEN getdatabaseencoding() = 'SQL_ASCII' \
             THEN regexp_replace(query, '[^ -~]', '?', 'g') ELSE query END \
         FROM pg_locks LEFT JOIN pg_stat_activity USING (pid) \
         WHERE locktype = 'advisory' AND {THIS_DATABASE} AND ({condition}) \
         ORDER BY query_start, pid"
    )
}
