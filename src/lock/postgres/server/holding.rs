//! [`Holding`] on a real backend. The answer to each statement but the bare message renews the lease.

use std::os::fd::AsFd;
use std::sync::Arc;
use std::time::Duration;

use super::RealServer;
use crate::backend::sql::{self, BACKEND_START, NOW, RECORD};
use crate::backend::transaction::{Backend, Then, statement_timeout};
use crate::connecting::{DbError, allow_rejection};
use crate::key::Key;
use crate::key::derived::{EVICT_CHANNEL, FIRST_TIMESTAMP, TICKET_STEP, TIMESTAMP_PERIOD};
use crate::list::identity::keepalive;
use crate::lock::evict;
use crate::lock::messages::{LockEvent, OwnLock};
use crate::lock::release::HAND_OVER_TIMEOUT;
use crate::lock::server::{HolderPoll, Holding};
use crate::notice::Notice;
use crate::sessions::cleanup::{Cleanup, CleanupProgress};
use crate::sessions::evidence::{JobSockets, ServerClock};
use crate::sessions::repack;
use crate::sys;
use crate::time::{Moment, SECOND};

/// Within this, the age of a backend of our own tells as well as a timestamp when a lock was taken.
const TIMESTAMP_PRECISION: Duration = Duration::from_millis(500);

impl Holding for RealServer<'_> {
    fn start_holding(&mut self) {
        let backend = &mut self.backend;
        let sender = self.monitor.sender.clone();
        backend.on_answer = Some(Box::new(move |sent_at| {
            sender.send(LockEvent::Heartbeat { sent_at })
        }));
        backend.timeout = None;
        backend.connection.on_stall = None;
        sys::limit_retransmit_backoff(
            backend.connection.socket().as_fd(),
            self.invocation.options.lease.ttl,
        );
    }

    fn heartbeat(&mut self, lock: &OwnLock) -> Result<Moment, DbError> {
        let lease = self.invocation.options.lease;
        let backend = &mut self.backend;
        backend.query("", Then::Renew)?;
        // pg_repack waits for our transaction, and a pooler may have a short timeout of its own for it.
        let period = if backend.needs_transaction() {
            lease.keepalive.min(SECOND)
        } else {
            lease.keepalive
        };
        let next = backend.last_ack_sent_at + period;
        if !self.has_settled_in {
            self.has_settled_in = true;
            settle_in(&mut self.backend, lock, lease.diagnostic_timeout())?;
        }
        Ok(next)
    }

    fn poll_as_holder(&mut self, keys: &[Key]) -> Result<Option<HolderPoll>, DbError> {
        let invocation = self.invocation;
        let backend = &mut self.backend;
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

    /// The message is sent last, so that it is what `pg_stat_activity` shows.
    fn show_holder(&mut self, lock: &OwnLock) -> Result<(), DbError> {
        let invocation = self.invocation;
        if self.timestamps.is_none() {
            let timeout = invocation.options.lease.diagnostic_timeout();
            let backend = &mut self.backend;
            // With no row, only the timestamp shows another role that the job has started.
            let is_needed = invocation.options.no_record
                || backend.server.pooled
                || lock.taken_at.0.abs_diff(backend.connected_at.0) >= TIMESTAMP_PRECISION;
            self.timestamps = Some(if is_needed {
                take_timestamps(backend, lock, timeout)?
            } else {
                Vec::new()
            });
        }
        let backend = &mut self.backend;
        let options = &invocation.options;
        let literal = |text: &str| backend.server.literal(text);
        let message = &keepalive(
            options.message.as_deref(),
            &options.keys,
            &invocation.application,
            &literal,
        );
        // Pgpool-II may have a standby answer the bare message, which then proves nothing. A slow link
        // has no time for such a statement, so there the message is the start of a heartbeat.
        if 4 * backend.round_trip < invocation.options.lease.until_search() {
            backend.send(message)?;
        } else {
            backend.renew_showing(message)?;
        }
        Ok(())
    }

    fn cancel_index_builds(
        &mut self,
        sockets: &JobSockets,
        clock: Option<ServerClock>,
    ) -> Result<(), DbError> {
        repack::cancel_index_builds(&mut self.backend, sockets, clock)
    }

    fn end_job_sessions(
        &mut self,
        sockets: &Arc<JobSockets>,
        key: Key,
        clock: Option<ServerClock>,
    ) -> Result<CleanupProgress, DbError> {
        let mut cleanup = self.cleanup.take().unwrap_or_else(|| {
            let tag = self.invocation.tag(key, &self.backend.server.database);
            Cleanup::of_job(
                JobSockets::clone(sockets),
                tag,
                clock,
                self.invocation.options.lease.ttl,
            )
        });
        cleanup.update(sockets);
        self.run_cleanup(cleanup, Notice::Cleanup)
    }

    fn next_to_be_granted(&mut self, blocked: &[i32]) -> Result<Option<i32>, DbError> {
        let sql = format!(
            "SELECT pid AS next
             FROM unnest('{{{}}}'::int4[]) pid
             WHERE pg_blocking_pids(pid) = ARRAY[pg_backend_pid()]",
            sql::join(blocked, ",")
        );
        let answer = self.backend.optional(&sql, HAND_OVER_TIMEOUT)?;
        Ok(answer.and_then(|answer| answer.optional("next")))
    }

    fn stop_holding(&mut self) {
        self.backend.on_answer = None;
        self.backend.prepare_to_close();
    }
}

/// Learns which backend this is, for a reclaim to recognise it, and listens for an eviction.
fn settle_in(backend: &mut Backend, lock: &OwnLock, timeout: Duration) -> Result<(), DbError> {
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

/// Takes the locks that tell `--list` when the keys were taken, which the server does not record.
/// Returns them. There are none if the server declines.
fn take_timestamps(
    backend: &mut Backend,
    lock: &OwnLock,
    timeout: Duration,
) -> Result<Vec<Key>, DbError> {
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
    let Some(answer) = allow_rejection(backend.query(&sql, Then::Keep))? else {
        return Ok(Vec::new());
    };
    let number = answer.get("number")?;
    let timestamps: Vec<Key> = keys.iter().map(|key| key.member(number)).collect();
    if in_transaction {
        backend.add_transaction_locks(timestamps.iter().map(|&key| (key, true)));
    }
    Ok(timestamps)
}
