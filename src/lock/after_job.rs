//! What is left to do once the job's processes are gone: ending its sessions, and recording its
//! end.
//!
//! Neither needs the lock, so whichever connection there is does them.

use std::sync::Arc;
use std::time::Duration;

use super::messages::{LockEvent, OwnLock};
use super::server::{Connected, Server};
use super::worker::{Orders, Worker};
use crate::connecting::{DbError, allow_rejection};
use crate::key::Key;
use crate::notice::Notice;
use crate::record::errors;
use crate::record::own::OwnRows;
use crate::record::row::Ending;
use crate::sessions::cleanup::CleanupProgress;
use crate::sessions::evidence::{JobSockets, ServerClock};
use crate::time::Moment;

/// The pause before an end that the server has rejected is tried again.
const END_PAUSE: Duration = Duration::from_millis(500);
const RECONNECT_PAUSE: Duration = Duration::from_millis(200);
/// A pg_repack can begin another index build just after its signal, so they are looked for again.
const INDEX_BUILDS_PAUSE: Duration = Duration::from_millis(200);
const INDEX_BUILDS_TIME: Duration = Duration::from_secs(5);

/// One for each connection, since what was found out on another may be of another server.
#[derive(Default)]
pub struct AfterJob {
    has_ended_commands_sessions: bool,
    has_ended_sessions: bool,
    next_round: Option<Moment>,
    next_cancel: Option<Moment>,
    has_recorded_end: bool,
    next_end_try: Option<Moment>,
}

impl AfterJob {
    /// Carries out whatever has been ordered and is due. Returns when to call it again.
    pub fn advance(
        &mut self,
        worker: &Worker<'_>,
        orders: &Orders,
        server: &mut dyn Server,
        lock: &OwnLock,
    ) -> Result<Option<Moment>, DbError> {
        if let Some(ending) = orders.record_end {
            return self.record_end(worker, server, &lock.rows, ending);
        }
        let (key, clock) = (lock.info.keys[0].key, lock.clock.get().copied());
        self.end_sql(worker, orders, server, key, clock)
    }

    fn end_sql(
        &mut self,
        worker: &Worker<'_>,
        orders: &Orders,
        server: &mut dyn Server,
        key: Key,
        clock: Option<ServerClock>,
    ) -> Result<Option<Moment>, DbError> {
        if let Some(sockets) = &orders.commands_sessions
            && !self.has_ended_commands_sessions
        {
            self.has_ended_commands_sessions =
                self.end_sessions(worker, server, sockets, key, clock)?;
            if !self.has_ended_commands_sessions {
                return Ok(self.next_round);
            }
        }
        if let Some(sockets) = &orders.end_sessions {
            if !self.has_ended_sessions && self.end_sessions(worker, server, sockets, key, clock)? {
                self.has_ended_sessions = true;
                worker.send(LockEvent::SessionsEnded);
            }
            return Ok(self.next_round);
        }
        let sockets = orders.index_builds.as_ref();
        let Some(sockets) = sockets.filter(|it| worker.now() < it.ended_at + INDEX_BUILDS_TIME)
        else {
            return Ok(None);
        };
        if self.next_cancel.is_none_or(|due| due <= worker.now()) {
            allow_rejection(server.cancel_index_builds(sockets, clock))?;
            self.next_cancel = Some(worker.now() + INDEX_BUILDS_PAUSE);
        }
        Ok(self.next_cancel)
    }

    /// Makes a round if one is due. Returns whether that was the last.
    fn end_sessions(
        &mut self,
        worker: &Worker<'_>,
        server: &mut dyn Server,
        sockets: &Arc<JobSockets>,
        key: Key,
        clock: Option<ServerClock>,
    ) -> Result<bool, DbError> {
        if self.next_round.is_some_and(|due| worker.now() < due) {
            return Ok(false);
        }
        self.next_round = match server.end_job_sessions(sockets, key, clock)? {
            CleanupProgress::Done | CleanupProgress::GaveUp => None,
            CleanupProgress::Waiting {
                can_only_wait,
                pause,
            } => {
                worker.send(LockEvent::SessionsRemain { can_only_wait });
                let keepalive = worker.invocation.options.lease.keepalive;
                Some(worker.now() + pause.min(keepalive))
            }
        };
        Ok(self.next_round.is_none())
    }

    fn record_end(
        &mut self,
        worker: &Worker<'_>,
        server: &mut dyn Server,
        rows: &OwnRows,
        ending: Ending,
    ) -> Result<Option<Moment>, DbError> {
        if self.has_recorded_end || self.next_end_try.is_some_and(|due| worker.now() < due) {
            return Ok(self.next_end_try);
        }
        match server.write_end(rows, ending) {
            Ok(()) => {}
            Err(error) if !error.is_rejection => return Err(error),
            Err(error) if error.kind.is_transient() || errors::is_passing(&error) => {
                self.next_end_try = Some(worker.now() + END_PAUSE);
                return Ok(self.next_end_try);
            }
            Err(error) => worker.tell(Notice::EndNotRecorded(Some(errors::explain(&error)))),
        }
        self.has_recorded_end = true;
        self.next_end_try = None;
        worker.send(LockEvent::EndRecorded);
        Ok(None)
    }
}

/// For a run whose locks are all borrowed. It needs no connection, unless its job has to be
/// stopped.
pub fn serve_borrowed(worker: &Worker<'_>) {
    loop {
        let orders = worker.orders();
        if orders.is_abandoned || orders.release.is_some() {
            return worker.send(LockEvent::Released);
        }
        if orders.end_sessions.is_none() && orders.index_builds.is_none() {
            worker.environment.sleep(None);
        } else if end_sessions_on_new_connection(worker).is_err() {
            // The monitor gives up if it hears nothing for too long.
            worker
                .environment
                .sleep(Some(worker.now() + RECONNECT_PAUSE));
        }
    }
}

/// Returns once the run is over.
fn end_sessions_on_new_connection(worker: &Worker<'_>) -> Result<(), DbError> {
    let Connected {
        mut server, keys, ..
    } = worker.environment.connect(None)?;
    let mut after_job = AfterJob::default();
    loop {
        let orders = worker.orders();
        if orders.is_abandoned || orders.release.is_some() {
            return Ok(());
        }
        let next_round = after_job.end_sql(worker, &orders, &mut *server, keys[0], None)?;
        worker.environment.sleep(next_round);
    }
}
