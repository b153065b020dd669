//! [`Holding`] on a real backend.

use std::os::fd::AsFd;
use std::sync::Arc;
use std::time::Duration;

use super::RealServer;
use crate::backend::sql::{self};
use crate::connecting::DbError;
use crate::key::Key;
use crate::key::set::LockSet;
use crate::lock::announcement::Announcement;
use crate::lock::messages::{LockEvent, OwnLock};
use crate::lock::postgres::{holding, locks};
use crate::lock::server::{HolderPoll, Holding};
use crate::sessions::cleanup::{Cleanup, CleanupProgress};
use crate::sessions::evidence::JobSockets;
use crate::sessions::evidence::ServerClock;
use crate::sessions::repack;
use crate::sys;
use crate::time::Moment;

const HAND_OVER_TIMEOUT: Duration = Duration::from_secs(2);

impl Holding for RealServer<'_> {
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

    fn show_holder(&mut self, lock: &OwnLock) -> Result<(), DbError> {
        let invocation = self.invocation;
        if self.timestamps.is_none() {
            let timeout = invocation.options.lease.diagnostic_timeout();
            self.timestamps = Some(holding::take_timestamps(self.backend()?, lock, timeout)?);
        }
        holding::show_message(self.backend()?, invocation)
    }

    fn cancel_index_builds(
        &mut self,
        sockets: &JobSockets,
        clock: Option<ServerClock>,
    ) -> Result<(), DbError> {
        repack::cancel_index_builds(self.backend()?, sockets, clock)
    }

    fn end_job_sessions(
        &mut self,
        sockets: &Arc<JobSockets>,
        key: Key,
        clock: Option<ServerClock>,
    ) -> Result<CleanupProgress, DbError> {
        let mut cleanup = self.cleanup.take().unwrap_or_else(|| {
            let tag = self.invocation.tag(key, &self.info.database);
            Cleanup::of_job(
                JobSockets::clone(sockets),
                tag,
                clock,
                self.invocation.options.lease.ttl,
            )
        });
        cleanup.update(sockets);
        self.run_cleanup(cleanup)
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
}
