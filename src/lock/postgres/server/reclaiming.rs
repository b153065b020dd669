//! [`Reclaiming`] on a real backend.

use std::time::Duration;

use super::RealServer;
use crate::backend::signal::{self, BackendId};
use crate::backend::sql::{self, BACKEND_START, LOCKS, THIS_DATABASE};
use crate::backend::transaction::{Then, is_between_transactions};
use crate::connecting::DbError;
use crate::key::Key;
use crate::lock::server::{Claim, Reclaiming};

pub const CLAIMS_TIMEOUT: Duration = Duration::from_millis(500);

impl Reclaiming for RealServer<'_> {
    fn claims(&mut self, keys: &[Key]) -> Result<Option<Vec<Claim>>, DbError> {
        let sql = format!(
            "SET LOCAL role = none;
             SELECT pid, classid, objid, objsubid, granted, mode = 'ShareLock' AS shared, application_name,
                    {BACKEND_START} AS started, {} AS is_renewing,
                    starts_with(query, 'SELECT ''') OR starts_with(query, 'SELECT E''') AS shows_message
             FROM {LOCKS}
             LEFT JOIN pg_stat_get_activity(NULL) USING (pid)
             WHERE locktype = 'advisory' AND {THIS_DATABASE} AND ({})",
            is_between_transactions(),
            sql::join(keys.iter().copied().map(sql::is_lock_on), " OR ")
        );
        let Some(answer) = self.backend.optional(&sql, CLAIMS_TIMEOUT)? else {
            return Ok(None);
        };
        let mut claims = Vec::new();
        for row in answer.rows_with("classid") {
            claims.push(Claim {
                backend: BackendId {
                    pid: row.optional("pid").unwrap_or(0),
                    started: row.optional("started"),
                },
                key: Key::from_columns(
                    row.get("classid")?,
                    row.get("objid")?,
                    row.get("objsubid")?,
                ),
                is_shared: row.is_true("shared"),
                is_granted: row.is_true("granted"),
                application: row.optional("application_name").unwrap_or_default(),
                is_renewing: row.is_true("is_renewing"),
                shows_message: row.is_true("shows_message"),
            });
        }
        Ok(Some(claims))
    }

    fn terminate(&mut self, backend: &BackendId) -> Result<(), DbError> {
        signal::terminate(&mut self.backend, backend)
    }

    fn cancel(&mut self, backends: &[i32]) -> Result<(), DbError> {
        let ids: Vec<BackendId> = backends
            .iter()
            .map(|&pid| BackendId { pid, started: None })
            .collect();
        signal::cancel(&mut self.backend, &ids.iter().collect::<Vec<_>>())
    }

    fn drop_reclaim_markers(&mut self) -> Result<(), DbError> {
        // They go with the transaction.
        self.backend.query("", Then::Renew).map(drop)
    }
}
