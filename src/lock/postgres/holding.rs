//! The statements of a holder. The answer to each of them but the bare message renews the lease.

use std::time::Duration;

use crate::backend::sql::{self, BACKEND_START, NOW, RECORD};
use crate::backend::transaction::{Backend, statement_timeout};
use crate::connecting::DbError;
use crate::invocation::Invocation;
use crate::key::Key;
use crate::key::derived::{EVICT_CHANNEL, FIRST_TIMESTAMP, TICKET_STEP, TIMESTAMP_PERIOD};
use crate::lease::Lease;
use crate::lock::evict;
use crate::lock::messages::OwnLock;
use crate::lock::server::HolderPoll;
use crate::sessions::evidence::ServerClock;
use crate::time::Moment;

const SECOND: Duration = Duration::from_secs(1);
/// Within this, the age of a backend of our own tells as well as a timestamp when a lock was taken.
const TIMESTAMP_PRECISION: Duration = Duration::from_millis(500);

/// Returns when the next is due.
pub fn heartbeat(backend: &mut Backend, lease: &Lease) -> Result<Moment, DbError> {
    backend.renew("")?;
    // pg_repack waits for our transaction, and a pooler may have a short timeout of its own for it.
    let period = if backend.needs_transaction() {
        lease.keepalive.min(SECOND)
    } else {
        lease.keepalive
    };
    Ok(backend.last_ack_sent_at + period)
}

/// Learns which backend this is, for a reclaim to recognise it, and listens for an eviction.
pub fn settle_in(backend: &mut Backend, lock: &OwnLock, timeout: Duration) -> Result<(), DbError> {
    let sql = format!(
        "SET LOCAL role = none;
         SELECT {BACKEND_START} AS started, {NOW} AS now
         FROM pg_stat_get_activity(pg_backend_pid())"
    );
    if let Some(answer) = backend.optional(&sql, timeout)? {
        if let Some(started) = answer.optional("started") {
            let _ = lock.started.set(started);
        }
        if let Some(time) = answer.optional("now") {
            let (sent_at, round_trip) = (backend.last_ack_sent_at, backend.round_trip);
            let _ = lock.clock.set(ServerClock {
                time,
                sent_at,
                round_trip,
            });
        }
    }
    if !backend.in_transaction() {
        backend.optional(&format!("UNLISTEN *; LISTEN {EVICT_CHANNEL}"), timeout)?;
    }
    Ok(())
}

pub fn poll(
    backend: &mut Backend,
    invocation: &Invocation,
    keys: &[Key],
) -> Result<Option<HolderPoll>, DbError> {
    let sql = format!(
        "SELECT {RECORD}, {}",
        evict::is_asked(keys, &invocation.application)
    );
    let Some(answer) = backend.optional(&sql, invocation.options.lease.diagnostic_timeout())?
    else {
        return Ok(None);
    };
    Ok(Some(HolderPoll {
        is_evicted: answer.is_true("evicted")
            && evict::is_rightful(backend, keys, &invocation.application)?,
        has_record: answer.text("record").is_some() && !invocation.options.no_record,
    }))
}

/// Takes the locks that tell `--list` when the keys were taken, which the server does not record.
/// Returns them. There are none if they are not needed, or if the server declines.
pub fn take_timestamps(
    backend: &mut Backend,
    lock: &OwnLock,
    timeout: Duration,
) -> Result<Vec<Key>, DbError> {
    if !backend.server.pooled
        && lock.taken_at.0.abs_diff(backend.connected_at.0) < TIMESTAMP_PRECISION
    {
        return Ok(Vec::new());
    }
    let keys = lock.set.all_keys();
    let in_transaction = backend.has_transaction_locks();
    let function = sql::lock_function(in_transaction);
    let locks = keys
        .iter()
        .map(|key| format!("pg_{function}_shared('{}'::int8 + number)", key.member(0)));
    let sql = format!(
        "{};
         SELECT number, {}
         FROM (SELECT {FIRST_TIMESTAMP}
                        + {TICKET_STEP} * (floor({NOW} - {})::int8 % {TIMESTAMP_PERIOD}) AS number) taken;
         SET LOCAL statement_timeout = 0",
        statement_timeout(timeout),
        sql::join(locks, ", "),
        lock.taken_at.elapsed().as_secs_f64()
    );
    let number = match backend.query_pinned(&sql) {
        Ok(answer) => answer.get("number")?,
        Err(error) if error.is_rejection => return Ok(Vec::new()),
        Err(error) => return Err(error),
    };
    let timestamps: Vec<Key> = keys.iter().map(|key| key.member(number)).collect();
    if in_transaction {
        backend.add_transaction_locks(timestamps.iter().map(|&key| (key, true)));
    }
    Ok(timestamps)
}

/// It is sent last, so that it is what `pg_stat_activity` shows.
pub fn show_message(backend: &mut Backend, invocation: &Invocation) -> Result<(), DbError> {
    // A character that the database's encoding lacks would fail the statement.
    let message = if backend.server.encoding == "UTF8" {
        &invocation.keepalive.unicode
    } else {
        &invocation.keepalive.ascii
    };
    // Pgpool-II may have a standby answer the bare message, which then proves nothing. A slow link
    // has no time for such a statement, so there the message is the start of a heartbeat.
    if 4 * backend.round_trip < invocation.options.lease.until_search() {
        backend.send(message)?;
    } else {
        backend.renew_showing(message)?;
    }
    Ok(())
}
