//! All that a worker asks of the world outside it: the clock, its channels, and the server.

use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::sync::mpsc::TryRecvError;
use std::time::Duration;

use super::announcement::Announcement;
use super::messages::{LockEvent, Order, OwnLock};
use crate::backend::signal::BackendId;
use crate::backend::sql::AcquireMode;
use crate::backend::transaction::ServerInfo;
use crate::connecting::{DbError, Notification, Wake};
use crate::invocation::RunId;
use crate::key::Key;
use crate::key::set::LockSet;
use crate::list::entry::Entry;
use crate::list::inspect::Whom;
use crate::nest::info::OuterHolder;
use crate::options::Once;
use crate::record::own::OwnRows;
use crate::record::row::{Ending, PastRun, Reading, Unfinished};
use crate::record::trust::Record;
use crate::sessions::cleanup::CleanupProgress;
use crate::sessions::evidence::{JobSockets, ServerClock};
use crate::time::Moment;

pub trait Environment {
    fn now(&self) -> Moment;
    /// Until then, or until an order comes.
    fn sleep(&self, until: Option<Moment>);
    fn send(&self, event: LockEvent);
    fn receive(&self) -> Result<Order, TryRecvError>;
    /// The pglocks that we run under, the nearest first. We stay connected to those that hold one
    /// of `wanted`.
    fn outer_holders(&self, wanted: &[Key]) -> Vec<OuterHolder>;
    /// Connects to the primary. With a set, the first round trip also tries for it, if nobody
    /// waits.
    fn connect(&self, first_try: Option<&LockSet>) -> Result<Connected<'_>, DbError>;
    /// Reconnects in a hurry, and takes the reclaim markers in the first round trip.
    fn redial(&self, lost: &OwnLock) -> NextConnection<'_>;
}

/// It is told what became of its last result, and returns `None` now and then while attempts are
/// under way. Dropping it drops those.
pub type NextConnection<'a> =
    Box<dyn FnMut(Option<DbError>) -> Option<Result<Box<dyn Server + 'a>, DbError>> + 'a>;

/// One connection to the primary. Dropping it closes the connection.
///
/// After an error that is a rejection, the connection works and our locks are as they were. A
/// method that returns an `Option` for what it reads returns `None` if the server did not tell in
/// time.
pub trait Server:
    Locks + Notifications + Waiting + Starting + Recording + Holding + Reclaiming
{
    fn info(&self) -> &ServerInfo;
    fn backend_pid(&self) -> i32;
    fn socket(&self) -> Option<Arc<OwnedFd>>;
    /// When the last statement was sent that this backend answered.
    fn last_ack_sent_at(&self) -> Moment;
}

/// Taking and giving back the keys.
pub trait Locks {
    /// Takes the whole set or nothing. Returns the slot that it won, which is 0 for a set without
    /// slots.
    fn take(&mut self, set: &LockSet, mode: AcquireMode) -> Result<Option<u32>, DbError>;
    fn availability(&mut self, set: &LockSet) -> Result<Availability, DbError>;
    /// Whether an earlier holder is taking one of the keys back.
    fn is_reclaimed(&mut self, keys: &[Key]) -> Result<bool, DbError>;
    /// Who has these keys.
    fn entries(
        &mut self,
        keys: &[Key],
        whom: Whom,
        timeout: Duration,
    ) -> Result<Option<Vec<Entry>>, DbError>;
    /// Lets go of the set, makes an announcement for each key, and ends any transaction.
    fn release(
        &mut self,
        held: &LockSet,
        announcements: &[(Key, Announcement)],
    ) -> Result<(), DbError>;
    fn end_transaction(&mut self) -> Result<(), DbError>;
}

/// Hearing from other pglocks.
pub trait Notifications {
    fn listen(&mut self, keys: &[Key]) -> Result<(), DbError>;
    /// Sleeps until a notification or an order comes, or it is time. The connection's end is an
    /// error.
    fn idle(&mut self, until: Moment) -> Result<Wake, DbError>;
    /// A notification that came with an earlier answer.
    fn take_notification(&mut self) -> Result<Option<Notification>, DbError>;
    /// Whether the last answer brought every notification that was sent before it. None does inside
    /// a transaction.
    fn is_up_to_date(&self) -> bool;
    /// Has the server send the notifications that it holds back, where that is safe.
    fn flush_notifications(&mut self) -> Result<(), DbError>;
}

/// Our line of tickets, and the server's own queue.
pub trait Waiting {
    /// Whether so few connections are left that the holder's job may need ours.
    fn is_crowded(&mut self, timeout: Duration) -> Result<bool, DbError>;
    /// Whether the pooler takes its backend away from an idle client.
    fn pooler_shares(&mut self) -> Result<bool, DbError>;
    /// Draws a ticket for each key, above all that exist.
    fn join_line(&mut self, set: &LockSet, timeout: Duration) -> Result<Joining, DbError>;
    /// Returns the first `most` of these tickets that are still held, and the result of the probe.
    fn poll_line(
        &mut self,
        tickets: &[Key],
        most: usize,
        probe: Option<Probe<'_>>,
    ) -> Result<(Vec<Key>, bool), DbError>;
    /// Gives back our tickets and tells the next in line. `has_won` says that we go on to a job.
    fn leave_line(&mut self, tickets: &[Ticket], has_won: bool) -> Result<(), DbError>;
    /// Waits in the server's own queue, and returns the slot. `gives_up` is asked at first and after
    /// each order. `None` is a wait that was cancelled: for that, by `deadline` or by another client.
    fn block(
        &mut self,
        set: &LockSet,
        deadline: Option<Moment>,
        gives_up: &mut dyn FnMut() -> bool,
    ) -> Result<Option<u32>, DbError>;
    /// The unfinished runs in the record, and what each key's holder last did. `None` with no
    /// record.
    fn watch(&mut self, keys: &[Key]) -> Result<Option<Watch>, DbError>;
}

/// Between winning the lock and starting the job.
pub trait Starting {
    /// Confirms the lock, and finds out who wants us to let go of it.
    fn check(&mut self, keys: &[Key]) -> Result<Check, DbError>;
    /// One round of ending the tagged sessions that earlier runs under these keys have left.
    fn end_earlier_sessions(
        &mut self,
        record: Option<&Record>,
        keys: &[Key],
    ) -> Result<CleanupProgress, DbError>;
    /// For `--fence`: a transaction id that is committed while the lock is held.
    fn fencing_token(&mut self) -> Result<i64, DbError>;
}

/// Reading and writing the record. What takes no [`Record`] opens it anew.
pub trait Recording {
    /// `None` if there is no record.
    fn open_record(&mut self) -> Result<Option<Record>, DbError>;
    fn read_record(&mut self, record: &Record, set: &LockSet) -> Result<Reading, DbError>;
    /// Marks these runs, so that nobody waits for them again.
    fn wait_out(&mut self, record: &Record, runs: &[RunId]) -> Result<(), DbError>;
    /// Leaves the rest of an interrupted wait to the next winner.
    fn hand_on_wait(&mut self, record: &Record, remaining: &[Unfinished]) -> Result<(), DbError>;
    fn write_start(&mut self, record: &Record, rows: &OwnRows) -> Result<(), DbError>;
    /// Writes the start unless the record has anything to wait for or to read. Returns whether it
    /// wrote.
    fn write_start_if_clear(&mut self, record: &Record, rows: &OwnRows) -> Result<bool, DbError>;
    /// The newest first.
    fn runs_with_id(&mut self, key: Key, once: &Once) -> Result<Vec<PastRun>, DbError>;
    fn is_record_being_restored(&mut self) -> bool;
    /// Writes our rows again if the record lacks them. Returns whether it did.
    fn keep_rows(&mut self, rows: &OwnRows) -> Result<bool, DbError>;
    fn write_end(&mut self, rows: &OwnRows, ending: Ending) -> Result<(), DbError>;
}

/// From the start of the job to the release.
pub trait Holding {
    /// From now on no statement times out, and each answer is sent on as [`LockEvent::Heartbeat`].
    fn start_holding(&mut self);
    /// Renews the lease. Returns when the next heartbeat is due.
    fn heartbeat(&mut self, lock: &OwnLock) -> Result<Moment, DbError>;
    fn poll_as_holder(&mut self, keys: &[Key]) -> Result<Option<HolderPoll>, DbError>;
    /// Shows others the keepalive message, and when the lock was taken.
    fn show_holder(&mut self, lock: &OwnLock) -> Result<(), DbError>;
    fn cancel_index_builds(
        &mut self,
        sockets: &JobSockets,
        clock: Option<ServerClock>,
    ) -> Result<(), DbError>;
    /// One round of ending the sessions that the job has left. `key` is KEY itself.
    fn end_job_sessions(
        &mut self,
        sockets: &Arc<JobSockets>,
        key: Key,
        clock: Option<ServerClock>,
    ) -> Result<CleanupProgress, DbError>;
    /// The one of these blocked backends that waits for us alone.
    fn next_to_be_granted(&mut self, blocked: &[i32]) -> Result<Option<i32>, DbError>;
    /// Sends no more answers on. Only the release follows, and then the connection is closed.
    fn stop_holding(&mut self);
}

/// Taking the lock back on a new connection.
pub trait Reclaiming {
    /// Every lock on exactly these keys, held or waited for.
    fn claims(&mut self, keys: &[Key]) -> Result<Option<Vec<Claim>>, DbError>;
    fn terminate(&mut self, backend: &BackendId) -> Result<(), DbError>;
    fn cancel(&mut self, backends: &[i32]) -> Result<(), DbError>;
    fn drop_reclaim_markers(&mut self) -> Result<(), DbError>;
}

pub struct Connected<'a> {
    pub server: Box<dyn Server + 'a>,
    /// The keys in the order of the options, including those that only the server can work out.
    pub keys: Vec<Key>,
    /// Whether the first round trip tried for the set, and the slot if it won.
    pub has_tried: bool,
    pub slot: Option<u32>,
    /// False if it also saw that no session has the tag of an earlier run.
    pub may_have_earlier_sessions: bool,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Availability {
    Free,
    Held,
    /// It is held, and somebody has the low marker. That may be a waiter that has only just won.
    Contended,
}

/// A place in the line for a key.
#[derive(Clone, Copy)]
pub struct Ticket {
    pub key: Key,
    pub lock: Key,
}

pub enum Joining {
    /// `earlier` has the tickets that were there before ours, in order.
    Joined {
        tickets: Vec<Ticket>,
        earlier: Vec<Key>,
    },
    /// Another waiter was drawing its ticket, or the server was too slow.
    TryAgain,
    Forbidden,
}

/// A test of whether a set could be taken now, and another key exclusively.
pub struct Probe<'a> {
    pub set: &'a LockSet,
    pub exclusive: Option<Key>,
}

pub struct Watch {
    pub unfinished: Vec<Unfinished>,
    /// For each key, the backend that holds it exclusively and the time of its last statement. The
    /// text is only ever compared for equality.
    pub activity: Vec<Option<String>>,
}

pub struct Check {
    /// An earlier holder is taking a key back.
    pub is_wanted_back: bool,
    pub is_evicted: bool,
}

pub struct HolderPoll {
    pub is_evicted: bool,
    pub has_record: bool,
}

/// A row of `pg_locks`, with what `pg_stat_activity` shows of its backend.
pub struct Claim {
    pub backend: BackendId,
    pub key: Key,
    pub is_shared: bool,
    pub is_granted: bool,
    pub application: String,
    /// A pooled pglock shows no name while it replaces its transaction.
    pub is_renewing: bool,
    /// A pglock shows its keepalive message only once its job has started.
    pub shows_message: bool,
}
