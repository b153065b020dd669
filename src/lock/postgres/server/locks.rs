//! [`Locks`] on a real backend.

use std::time::Duration;

use super::RealServer;
use crate::backend::sql::{self, AcquireMode, RECORD};
use crate::connecting::DbError;
use crate::key::Key;
use crate::key::set::LockSet;
use crate::list::entry::Entry;
use crate::list::inspect::{self, Whom};
use crate::lock::announcement::Announcement;
use crate::lock::postgres::locks;
use crate::lock::server::Locks;

impl Locks for RealServer<'_> {
    fn take(&mut self, set: &LockSet, mode: AcquireMode) -> Result<Option<u32>, DbError> {
        let answer = locks::take(self.backend()?, set, mode)?;
        if mode != AcquireMode::Reclaim {
            return self.note_try(&answer, set);
        }
        // The transaction has the reclaim markers, and stays open.
        let slot = self.note_locks(&answer, set)?;
        if slot.is_none() && self.backend()?.locks_in_transaction {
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
}
