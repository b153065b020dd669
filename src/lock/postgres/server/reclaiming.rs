//! [`Reclaiming`] on a real backend.

use super::RealServer;
use crate::backend::signal::{self, BackendId};
use crate::connecting::DbError;
use crate::key::Key;
use crate::lock::postgres::locks;
use crate::lock::server::{Claim, Reclaiming};

impl Reclaiming for RealServer<'_> {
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
