//! [`Server`] on a real backend. Each role has a file.

mod holding;
pub mod locks;
mod notifications;
pub mod reclaiming;
mod recording;
mod starting;
mod waiting;

use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::time::Duration;

use super::channel::Channel;
use crate::backend::transaction::{Backend, ServerInfo};
use crate::connecting::{Answer, DbError};
use crate::invocation::Invocation;
use crate::key::Key;
use crate::key::set::LockSet;
use crate::lock::messages::{LockEvent, Order};
use crate::lock::server::Server;
use crate::notice::Notice;
use crate::record::trust::Record;
use crate::sessions::cleanup::{Cleanup, CleanupNotice, CleanupProgress};
use crate::time::Moment;

pub struct RealServer<'a> {
    invocation: &'a Invocation,
    monitor: &'a Channel<LockEvent, Order>,
    pub backend: Backend,
    /// Whether the record's schema was there at the last try or poll.
    may_have_record: bool,
    /// The record as the first round trip found it, until a try fails.
    pub first_record: Option<Record>,
    cleanup: Option<Cleanup>,
    has_settled_in: bool,
    /// The locks that tell `--list` when the keys were taken, once that has been seen to.
    timestamps: Option<Vec<Key>>,
}

impl<'a> RealServer<'a> {
    pub fn new(
        invocation: &'a Invocation,
        monitor: &'a Channel<LockEvent, Order>,
        mut backend: Backend,
    ) -> Self {
        backend.locks_in_transaction |= invocation.options.xact;
        Self {
            invocation,
            monitor,
            backend,
            may_have_record: false,
            first_record: None,
            cleanup: None,
            has_settled_in: false,
            timestamps: None,
        }
    }

    fn write_timeout(&self) -> Duration {
        self.invocation.options.lease.write_timeout()
    }

    fn note_record(&mut self, answer: &Answer) {
        self.may_have_record =
            answer.text("record").is_some() && !self.invocation.options.no_record;
    }

    /// Reads the answer to a try. After one that lost, no transaction is left open.
    pub fn note_try(&mut self, answer: &Answer, set: &LockSet) -> Result<Option<u32>, DbError> {
        self.note_record(answer);
        let slot = self.note_locks(answer, set);
        if slot.is_none() {
            self.first_record = None;
            self.backend.end_transaction()?;
        }
        Ok(slot)
    }

    fn note_locks(&mut self, answer: &Answer, set: &LockSet) -> Option<u32> {
        let slot = answer.optional("slot");
        if let Some(slot) = slot
            && self.backend.locks_in_transaction
        {
            self.backend
                .add_transaction_locks(set.with_slot(slot).locks());
        }
        slot
    }

    fn run_cleanup(
        &mut self,
        mut cleanup: Cleanup,
        notice: fn(CleanupNotice) -> Notice,
    ) -> Result<CleanupProgress, DbError> {
        let notify = |it| self.monitor.sender.send(LockEvent::Notice(notice(it)));
        let progress = cleanup.round(&mut self.backend, &notify)?;
        if let CleanupProgress::Waiting { .. } = progress {
            self.cleanup = Some(cleanup);
        }
        Ok(progress)
    }
}

impl Server for RealServer<'_> {
    fn info(&self) -> &ServerInfo {
        &self.backend.server
    }

    fn backend_pid(&self) -> i32 {
        self.backend.pid
    }

    fn socket(&self) -> Option<Arc<OwnedFd>> {
        Some(self.backend.connection.socket())
    }

    fn last_ack_sent_at(&self) -> Moment {
        self.backend.last_ack_sent_at
    }
}
