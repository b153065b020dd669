//! [`Starting`] on a real backend.

use super::RealServer;
use crate::backend::durable;
use crate::backend::sql::{self, RECORD};
use crate::backend::transaction::Then;
use crate::connecting::DbError;
use crate::key::Key;
use crate::lock::evict;
use crate::lock::server::{Check, Starting};
use crate::notice::Notice;
use crate::record::fragments::{KEPT, SETTINGS};
use crate::record::trust::Record;
use crate::sessions::cleanup::{Cleanup, CleanupProgress};
use crate::sessions::tag::lock_tag;

/// A transaction id goes backwards after a crash unless the transaction wrote something and waited
/// for the disk. An empty logical message is the write that needs no table and no privilege.
const TOKEN: &str =
    "SELECT txid_current() AS token, pg_logical_emit_message(true, 'pglock', ''::text)";

impl RealServer<'_> {
    /// The tags of the runs under these keys that did not end normally, or their common starts.
    fn earlier_tags(
        &mut self,
        record: Option<&Record>,
        keys: &[Key],
    ) -> Result<Vec<String>, DbError> {
        let starts: Vec<String> = keys
            .iter()
            .map(|&key| lock_tag(key, &self.backend.server.database))
            .collect();
        if !record.is_some_and(Record::is_trusted) {
            return Ok(starts);
        }
        let each = keys.iter().map(|key| {
            format!(
                "SELECT DISTINCT tag
                 FROM (SELECT tag, outcome FROM pglock.runs WHERE key = '{key}'
                       ORDER BY started DESC LIMIT {KEPT}) latest
                 WHERE outcome IS DISTINCT FROM 'ran'"
            )
        });
        let sql = format!("{SETTINGS}; {}", sql::join(each, "; "));
        let answer = self.backend.guarded(&sql, self.write_timeout())?;
        let rows = answer.rows_with("tag");
        let mut tags: Vec<String> = rows.filter_map(|row| row.optional("tag")).collect();
        // Any role can write a row, so a tag counts only if it is of one of our keys.
        tags.retain(|tag| {
            starts
                .iter()
                .any(|start| tag.len() > start.len() && tag.starts_with(start))
        });
        Ok(tags)
    }
}

impl Starting for RealServer<'_> {
    fn check(&mut self, keys: &[Key]) -> Result<Check, DbError> {
        let application = &self.invocation.application;
        let answer = self.backend.query(
            &format!(
                "SELECT {} AS unclaimed, {}, {RECORD}",
                sql::nobody_reclaims(keys),
                evict::is_asked(keys, application)
            ),
            Then::Renew,
        )?;
        self.note_record(&answer);
        let backend = &mut self.backend;
        Ok(Check {
            is_wanted_back: !answer.is_true("unclaimed"),
            is_evicted: answer.is_true("evicted")
                && evict::is_rightful(backend, keys, application)?,
        })
    }

    fn end_earlier_sessions(
        &mut self,
        record: Option<&Record>,
        keys: &[Key],
    ) -> Result<CleanupProgress, DbError> {
        if let Some(cleanup) = self.cleanup.take() {
            return self.run_cleanup(cleanup, Notice::EarlierCleanup);
        }
        let tags = self.earlier_tags(record, keys)?;
        if tags.is_empty() {
            return Ok(CleanupProgress::Done);
        }
        let cleanup = Cleanup::of_earlier_runs(tags, self.invocation.options.lease.ttl);
        self.run_cleanup(cleanup, Notice::EarlierCleanup)
    }

    fn fencing_token(&mut self) -> Result<i64, DbError> {
        let timeout = self.write_timeout();
        durable::write_replicated(&mut self.backend, TOKEN, timeout)?.get("token")
    }
}
