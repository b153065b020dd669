//! Each operation of [`Server`], on a real backend.

use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;
use std::time::Duration;

use super::blocking::{self, Blocking};
use super::channel::Channel;
use super::{holding, line, locks};
use crate::backend::durable;
use crate::backend::signal::{self, BackendId};
use crate::backend::sql::{self, AcquireMode, RECORD};
use crate::backend::transaction::{Backend, Pinning, ServerInfo};
use crate::connecting::{Answer, DbError, DbErrorKind, Notification, Wake};
use crate::invocation::{Invocation, RunId};
use crate::key::Key;
use crate::key::set::LockSet;
use crate::list::entry::Entry;
use crate::list::inspect::{self, Whom};
use crate::lock::announcement::Announcement;
use crate::lock::evict;
use crate::lock::messages::{LockEvent, Order, OwnLock};
use crate::lock::server::{Check, Claim, HolderPoll, Joining, Probe, Server, Ticket, Watch};
use crate::notice::Notice;
use crate::options::Once;
use crate::record::errors;
use crate::record::own::OwnRows;
use crate::record::row::{Ending, PastRun, Reading, Unfinished};
use crate::record::trust::{self, Record};
use crate::sessions::cleanup::{Cleanup, CleanupProgress};
use crate::sessions::evidence::ServerClock;
use crate::sessions::sockets::found::DeadSockets;
use crate::sessions::tag::lock_tag;
use crate::sys;
use crate::time::Moment;

/// A transaction id goes backwards after a crash unless the transaction wrote something and waited
/// for the disk. An empty logical message is the write that needs no table and no privilege.
const TOKEN: &str =
    "SELECT txid_current() AS token, pg_logical_emit_message(true, 'pglock', ''::text)";
const HAND_OVER_TIMEOUT: Duration = Duration::from_secs(2);

pub struct RealServer<'a> {
    invocation: &'a Invocation,
    monitor: &'a Channel<LockEvent, Order>,
    info: ServerInfo,
    /// `None` while `blocking` has it.
    backend: Option<Backend>,
    blocking: Option<(Blocking, LockSet)>,
    /// Whether the record's schema was there at the last try or poll.
    may_have_record: bool,
    /// The record as the first round trip found it, until a try fails.
    pub first_record: Option<Record>,
    /// The record as [`Server::open_record`] found it.
    record: Option<Record>,
    cleanup: Option<Cleanup>,
    has_settled_in: bool,
    /// The locks that tell `--list` when the keys were taken, once that has been seen to.
    timestamps: Option<Vec<Key>>,
}

impl<'a> RealServer<'a> {
    pub fn new(
        invocation: &'a Invocation,
        monitor: &'a Channel<LockEvent, Order>,
        backend: Backend,
    ) -> Self {
        Self {
            invocation,
            monitor,
            info: backend.server.clone(),
            backend: Some(backend),
            blocking: None,
            may_have_record: false,
            first_record: None,
            record: None,
            cleanup: None,
            has_settled_in: false,
            timestamps: None,
        }
    }

    pub fn backend(&mut self) -> Result<&mut Backend, DbError> {
        self.backend
            .as_mut()
            .ok_or_else(|| DbErrorKind::Refused.because("the connection has been closed"))
    }

    fn backend_and_record(&mut self) -> Result<(&mut Backend, Record), DbError> {
        let Some(record) = self.record.clone() else {
            return Err(DbErrorKind::Refused.rejection("the record has been dropped"));
        };
        Ok((self.backend()?, record))
    }

    fn write_timeout(&self) -> Duration {
        self.invocation.options.lease.write_timeout()
    }

    fn note_record(&mut self, answer: &Answer) {
        self.may_have_record =
            answer.text("record").is_some() && !self.invocation.options.no_record;
    }

    /// Under `--xact`, the first try takes transaction locks on a backend of our own too.
    pub fn note_first_try(
        &mut self,
        answer: &Answer,
        set: &LockSet,
    ) -> Result<Option<u32>, DbError> {
        let slot = self.note_try(answer, set)?;
        if let Some(slot) = slot
            && self.invocation.options.xact
            && !self.info.pooled
        {
            let backend = self.backend()?;
            backend.add_transaction_locks(set.with_slot(slot).locks());
            backend.pinning = Pinning::Transaction;
        }
        Ok(slot)
    }

    /// Reads the answer to a try. After one that lost, no transaction is left open.
    fn note_try(&mut self, answer: &Answer, set: &LockSet) -> Result<Option<u32>, DbError> {
        self.note_record(answer);
        let slot = self.note_locks(answer, set)?;
        if slot.is_none() {
            self.first_record = None;
            self.backend()?.end_transaction()?;
        }
        Ok(slot)
    }

    fn note_locks(&mut self, answer: &Answer, set: &LockSet) -> Result<Option<u32>, DbError> {
        let slot = answer.optional("slot");
        if let Some(slot) = slot
            && self.info.pooled
        {
            self.backend()?
                .add_transaction_locks(set.with_slot(slot).locks());
        }
        Ok(slot)
    }

    fn run_cleanup(&mut self, mut cleanup: Cleanup) -> Result<CleanupProgress, DbError> {
        let monitor = self.monitor;
        let notify = |notice| {
            monitor
                .sender
                .send(LockEvent::Notice(Notice::Cleanup(notice)))
        };
        let progress = cleanup.round(self.backend()?, &notify)?;
        if let CleanupProgress::Waiting { .. } = progress {
            self.cleanup = Some(cleanup);
        }
        Ok(progress)
    }

    /// The tags of the earlier runs under these keys, or their common starts.
    fn earlier_tags(&mut self, keys: &[Key]) -> Result<Vec<String>, DbError> {
        let starts: Vec<String> = keys
            .iter()
            .map(|&key| lock_tag(key, &self.info.database))
            .collect();
        let Some(record) = self.record.clone().filter(Record::is_trusted) else {
            return Ok(starts);
        };
        let timeout = self.write_timeout();
        let mut tags = record.tags_to_end(self.backend()?, keys, timeout)?;
        // Any role can write a row, so a tag counts only if it is of one of our keys.
        tags.retain(|tag| {
            starts
                .iter()
                .any(|start| tag.len() > start.len() && tag.starts_with(start))
        });
        Ok(tags)
    }
}

impl Server for RealServer<'_> {
    fn info(&self) -> &ServerInfo {
        &self.info
    }

    fn backend_pid(&self) -> i32 {
        self.backend.as_ref().map_or(0, |backend| backend.pid)
    }

    fn socket(&self) -> Option<Arc<OwnedFd>> {
        self.backend
            .as_ref()
            .map(|backend| backend.connection.socket())
    }

    fn last_ack_sent_at(&self) -> Moment {
        self.backend
            .as_ref()
            .map_or(Moment(Duration::ZERO), |backend| backend.last_ack_sent_at)
    }

    fn take(&mut self, set: &LockSet, mode: AcquireMode) -> Result<Option<u32>, DbError> {
        let answer = locks::take(self.backend()?, set, mode)?;
        if mode != AcquireMode::Reclaim {
            return self.note_try(&answer, set);
        }
        // The transaction has the reclaim markers, and stays open.
        let slot = self.note_locks(&answer, set)?;
        if slot.is_none() && self.info.pooled {
            self.backend()?.undo_keep()?;
        }
        Ok(slot)
    }

    fn is_available(&mut self, set: &LockSet) -> Result<bool, DbError> {
        let sql = format!("SELECT {} AS available, {RECORD}", sql::is_available(set));
        let answer = self.backend()?.query(&sql)?;
        self.note_record(&answer);
        Ok(answer.is_true("available"))
    }

    fn is_reclaimed(&mut self, keys: &[Key]) -> Result<bool, DbError> {
        let sql = format!("SELECT {} AS unclaimed", sql::nobody_reclaims(keys));
        Ok(!self.backend()?.query(&sql)?.is_true("unclaimed"))
    }

    fn entries(
        &mut self,
        keys: &[Key],
        whom: Whom,
        timeout: Duration,
    ) -> Result<Option<Vec<Entry>>, DbError> {
        inspect::on_keys(self.backend()?, keys, whom, timeout)
    }

    fn give_back(&mut self, held: Option<&LockSet>) -> Result<(), DbError> {
        let Some(set) = held else {
            // A pooler would close the backend of a client that leaves inside a transaction.
            return self.backend()?.end_transaction();
        };
        let announcements: Vec<_> = set
            .all_keys()
            .into_iter()
            .map(|key| (key, Announcement::Left))
            .collect();
        locks::unlock(self.backend()?, set, &[], &announcements)
    }

    fn move_into_transaction(&mut self, held: &LockSet) -> Result<(), DbError> {
        let backend = self.backend()?;
        if !backend.has_transaction_locks() {
            backend.move_into_transaction(held.locks().collect())?;
        }
        backend.pinning = Pinning::Transaction;
        Ok(())
    }

    fn listen(&mut self, keys: &[Key]) -> Result<(), DbError> {
        let statements = keys.iter().map(|key| format!("LISTEN {}", key.channel()));
        self.backend()?
            .query(&sql::join(statements, "; "))
            .map(drop)
    }

    fn idle(&mut self, until: Moment) -> Result<Wake, DbError> {
        let monitor = self.monitor;
        self.backend()?.connection.idle(monitor.as_fd(), until)
    }

    fn take_notification(&mut self) -> Result<Option<Notification>, DbError> {
        self.backend()?.connection.take_notification()
    }

    fn is_up_to_date(&self) -> bool {
        self.backend
            .as_ref()
            .is_some_and(|backend| !backend.in_transaction())
    }

    fn flush_notifications(&mut self) -> Result<(), DbError> {
        let backend = self.backend()?;
        // That is PostgreSQL 13, whose session locks outlast a moment with no transaction.
        if backend.pinning == Pinning::RenewedTransaction && !backend.server.pooled {
            backend.commit("")?;
        }
        Ok(())
    }

    fn is_crowded(&mut self, timeout: Duration) -> Result<bool, DbError> {
        line::is_crowded(self.backend()?, timeout)
    }

    fn pooler_shares(&mut self) -> Result<bool, DbError> {
        line::pooler_shares(self.backend()?)
    }

    fn join_line(&mut self, set: &LockSet, timeout: Duration) -> Result<Joining, DbError> {
        line::join(self.backend()?, set, timeout)
    }

    fn poll_line(
        &mut self,
        tickets: &[Key],
        most: usize,
        probe: Option<Probe<'_>>,
    ) -> Result<(Vec<Key>, bool), DbError> {
        line::poll(self.backend()?, tickets, most, probe)
    }

    fn leave_line(&mut self, tickets: &[Ticket], has_won: bool) -> Result<(), DbError> {
        line::leave(self.backend()?, tickets, has_won)
    }

    fn start_blocking(&mut self, set: &LockSet, deadline: Option<Moment>) -> Result<(), DbError> {
        blocking::prepare(self.backend()?, deadline)?;
        if let Some(backend) = self.backend.take() {
            let blocking = Blocking::start(backend, set.clone());
            let blocking = blocking.map_err(|error| {
                DbErrorKind::Refused.because(format_args!("cannot start a thread: {error}"))
            })?;
            self.blocking = Some((blocking, set.clone()));
        }
        Ok(())
    }

    fn await_grant(&mut self) -> Option<Result<Option<u32>, DbError>> {
        let (backend, answer) = self.blocking.as_ref()?.0.wait(self.monitor.as_fd())?;
        let (_, set) = self.blocking.take()?;
        self.backend = Some(backend);
        Some(answer.and_then(|answer| {
            let slot = self.note_try(&answer, &set)?;
            if slot.is_some() {
                blocking::clear_timeout(self.backend()?)?;
                // The statement saw the catalogs as they were before it blocked.
                self.may_have_record = !self.invocation.options.no_record;
            }
            Ok(slot)
        }))
    }

    fn cancel_blocking(&mut self) {
        if let Some((blocking, _)) = self.blocking.take() {
            self.backend = Some(blocking.cancel());
        }
    }

    fn watch(&mut self, keys: &[Key]) -> Result<Option<Watch>, DbError> {
        if !self.may_have_record {
            return Ok(None);
        }
        line::watch(self.backend()?, keys).map(Some)
    }

    fn check(&mut self, keys: &[Key]) -> Result<Check, DbError> {
        let application = &self.invocation.application;
        let answer = self.backend()?.renew(&format!(
            "SELECT {} AS unclaimed, {}, {RECORD}",
            sql::nobody_reclaims(keys),
            evict::is_asked(keys, application)
        ))?;
        self.note_record(&answer);
        let backend = self.backend()?;
        Ok(Check {
            is_wanted_back: !answer.is_true("unclaimed"),
            is_evicted: answer.is_true("evicted")
                && evict::is_rightful(backend, keys, application)?,
        })
    }

    fn open_record(&mut self) -> Result<bool, DbError> {
        let timeout = self.write_timeout();
        self.record = match self.first_record.take() {
            _ if !self.may_have_record => None,
            Some(record) => Some(record),
            None => Record::open(self.backend()?, timeout)?,
        };
        Ok(self.record.is_some())
    }

    fn read_record(&mut self, set: &LockSet) -> Result<Reading, DbError> {
        let lease = self.invocation.options.lease;
        let (backend, record) = self.backend_and_record()?;
        record.read(backend, set, &lease)
    }

    fn wait_out(&mut self, runs: &[RunId]) -> Result<(), DbError> {
        let timeout = self.write_timeout();
        let (backend, record) = self.backend_and_record()?;
        record.wait_out(backend, runs, timeout)
    }

    fn hand_on_wait(&mut self, remaining: &[Unfinished]) -> Result<(), DbError> {
        let timeout = self.write_timeout();
        let (backend, record) = self.backend_and_record()?;
        record.hand_on_wait(backend, remaining, timeout)
    }

    fn write_start(&mut self, rows: &OwnRows) -> Result<(), DbError> {
        let (backend, record) = self.backend_and_record()?;
        rows.start(&record, backend)
    }

    fn write_start_if_clear(&mut self, rows: &OwnRows) -> Result<bool, DbError> {
        let (backend, record) = self.backend_and_record()?;
        rows.start_if_clear(&record, backend)
    }

    fn runs_with_id(&mut self, key: Key, once: &Once) -> Result<Vec<PastRun>, DbError> {
        let timeout = self.write_timeout();
        let record = match self.first_record.clone() {
            Some(record) => Some(record),
            None => Record::open(self.backend()?, timeout)?,
        };
        let backend = self.backend()?;
        trust::require(record, once.option(), backend)?
            .runs_with_id(backend, key, &once.id, timeout)
    }

    fn is_record_being_restored(&mut self) -> bool {
        let timeout = self.write_timeout();
        self.backend()
            .and_then(|backend| errors::is_being_restored(backend, timeout))
            .unwrap_or(false)
    }

    fn end_earlier_sessions(&mut self, keys: &[Key]) -> Result<CleanupProgress, DbError> {
        if let Some(cleanup) = self.cleanup.take() {
            return self.run_cleanup(cleanup);
        }
        let tags = self.earlier_tags(keys)?;
        if tags.is_empty() {
            return Ok(CleanupProgress::Done {
                has_given_up: false,
            });
        }
        self.run_cleanup(Cleanup::of_earlier_runs(
            tags,
            self.invocation.options.lease.ttl,
        ))
    }

    fn fencing_token(&mut self) -> Result<i64, DbError> {
        let timeout = self.write_timeout();
        durable::write_replicated(self.backend()?, TOKEN, timeout)?.get("token")
    }

    fn start_holding(&mut self) {
        let Some(backend) = &mut self.backend else {
            return;
        };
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
        let next = holding::heartbeat(self.backend()?, &lease)?;
        if !self.has_settled_in {
            self.has_settled_in = true;
            holding::settle_in(self.backend()?, lock, lease.diagnostic_timeout())?;
        }
        Ok(next)
    }

    fn poll_as_holder(&mut self, keys: &[Key]) -> Result<Option<HolderPoll>, DbError> {
        let invocation = self.invocation;
        holding::poll(self.backend()?, invocation, keys)
    }

    fn keep_rows(&mut self, rows: &OwnRows) -> Result<bool, DbError> {
        let timeout = self.invocation.options.lease.diagnostic_timeout();
        let Some(record) = Record::open(self.backend()?, timeout)? else {
            return Ok(false);
        };
        record.check_trust()?;
        if rows.is_present(self.backend()?, timeout)? {
            return Ok(false);
        }
        rows.write_again(&record, self.backend()?)?;
        Ok(true)
    }

    fn show_holder(&mut self, lock: &OwnLock) -> Result<(), DbError> {
        let invocation = self.invocation;
        if self.timestamps.is_none() {
            let timeout = invocation.options.lease.diagnostic_timeout();
            self.timestamps = Some(holding::take_timestamps(self.backend()?, lock, timeout)?);
        }
        holding::show_message(self.backend()?, invocation)
    }

    fn end_job_sessions(
        &mut self,
        sockets: &Arc<DeadSockets>,
        key: Key,
        clock: Option<ServerClock>,
    ) -> Result<CleanupProgress, DbError> {
        let mut cleanup = self.cleanup.take().unwrap_or_else(|| {
            let tag = self.invocation.tag(key, &self.info.database);
            Cleanup::of_job(
                Arc::clone(sockets),
                tag,
                clock,
                self.invocation.options.lease.ttl,
            )
        });
        cleanup.end = sockets.end;
        self.run_cleanup(cleanup)
    }

    fn write_end(&mut self, rows: &OwnRows, ending: Ending) -> Result<(), DbError> {
        rows.end(self.backend()?, ending)
    }

    fn next_to_be_granted(&mut self, blocked: &[i32]) -> Result<Option<i32>, DbError> {
        let sql = format!(
            "SELECT pid AS next
             FROM unnest('{{{}}}'::int4[]) pid
             WHERE pg_blocking_pids(pid) = ARRAY[pg_backend_pid()]",
            sql::join(blocked.iter().map(i32::to_string), ",")
        );
        let answer = self.backend()?.optional(&sql, HAND_OVER_TIMEOUT)?;
        Ok(answer.and_then(|answer| answer.optional("next")))
    }

    fn release(
        &mut self,
        held: &LockSet,
        announcements: &[(Key, Announcement)],
    ) -> Result<(), DbError> {
        let timestamps = self.timestamps.clone().unwrap_or_default();
        let backend = self.backend()?;
        backend.on_answer = None;
        backend.prepare_to_close();
        locks::unlock(backend, held, &timestamps, announcements)
    }

    fn claims(&mut self, keys: &[Key]) -> Result<Option<Vec<Claim>>, DbError> {
        locks::claims(self.backend()?, keys)
    }

    fn terminate(&mut self, backend: &BackendId) -> Result<(), DbError> {
        signal::terminate(self.backend()?, backend)
    }

    fn cancel(&mut self, backends: &[i32]) -> Result<(), DbError> {
        let ids: Vec<BackendId> = backends
            .iter()
            .map(|&pid| BackendId { pid, started: None })
            .collect();
        signal::cancel(self.backend()?, &ids.iter().collect::<Vec<_>>())
    }

    fn drop_reclaim_markers(&mut self) -> Result<(), DbError> {
        // They go with the transaction.
        self.backend()?.renew("").map(drop)
    }
}
