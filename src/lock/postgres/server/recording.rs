//! [`Recording`] on a real backend.

use std::time::Duration;

use super::RealServer;
use crate::backend::sql::join;
use crate::connecting::DbError;
use crate::invocation::RunId;
use crate::key::Key;
use crate::key::set::LockSet;
use crate::lock::server::Recording;
use crate::options::Once;
use crate::record::fragments::{AGE, REMAINING_WAIT, SETTINGS};
use crate::record::history::{past_run, select};
use crate::record::others::mark_waited_out;
use crate::record::own::OwnRows;
use crate::record::row::{Ending, PastRun, Reading, Unfinished};
use crate::record::trust::{self, Record};

impl Recording for RealServer<'_> {
    fn open_record(&mut self) -> Result<Option<Record>, DbError> {
        let timeout = self.write_timeout();
        match self.first_record.take() {
            _ if !self.may_have_record => Ok(None),
            Some(record) => Ok(Some(record)),
            None => Record::open(&mut self.backend, timeout),
        }
    }

    /// Only `--survive` asks how old the record is.
    fn read_record(&mut self, record: &Record, set: &LockSet) -> Result<Reading, DbError> {
        let (timeout, mut then) = (self.write_timeout(), String::new());
        if self.invocation.options.lease.survive.is_some() {
            record.check_trust()?;
            then = format!("{AGE} FROM pglock.format_1");
        }
        let (unfinished, answer) =
            record.unfinished(&mut self.backend, &set.all_keys(), &then, timeout)?;
        let age = answer
            .optional("age")
            .map(|age: f64| Duration::try_from_secs_f64(age).unwrap_or_default());
        Ok(Reading { unfinished, age })
    }

    /// It marks every row of these runs. A job that is dead under one key is dead under all.
    fn wait_out(&mut self, record: &Record, runs: &[RunId]) -> Result<(), DbError> {
        record.check_trust()?;
        let sql = format!("{SETTINGS}; {}", mark_waited_out(runs));
        self.backend
            .write(&sql, "local", self.write_timeout())
            .map(drop)
    }

    /// It replaces the runs of these rows by copies, in which these rows have the lease that remains.
    fn hand_on_wait(&mut self, record: &Record, remaining: &[Unfinished]) -> Result<(), DbError> {
        record.check_trust()?;
        let mut statements = vec![SETTINGS.to_owned()];
        let mut runs: Vec<RunId> = remaining.iter().map(|row| row.run).collect();
        runs.sort_by_key(|run| run.0);
        runs.dedup();
        for run in runs {
            let rows = remaining.iter().filter(|row| row.run == run);
            let leases = rows
                .map(|row| format!("WHEN '{}' THEN '{} ms'", row.key, row.lease.as_millis() + 1));
            // With the same first bits, a holder that turns out to be alive can mark it.
            let copy = run.numbered(fastrand::u32(1 << 31..));
            statements.push(format!(
                "INSERT INTO pglock.runs (run, key, name, mode, slot, lease, tag, host, program)
                 SELECT '{copy}', key, name, mode, slot, CASE key {} ELSE lease END,
                        '{REMAINING_WAIT}', host, program
                 FROM pglock.runs
                 WHERE run = '{run}' AND ended IS NULL AND NOT waited_out",
                join(leases, " ")
            ));
            statements.push(mark_waited_out(&[run]));
        }
        let sql = statements.join(";\n");
        self.backend
            .write(&sql, "local", self.write_timeout())
            .map(drop)
    }

    fn write_start(&mut self, record: &Record, rows: &OwnRows) -> Result<(), DbError> {
        rows.start(record, &mut self.backend)
    }

    fn write_start_if_clear(&mut self, record: &Record, rows: &OwnRows) -> Result<bool, DbError> {
        rows.start_if_clear(record, &mut self.backend)
    }

    fn runs_with_id(&mut self, key: Key, once: &Once) -> Result<Vec<PastRun>, DbError> {
        let timeout = self.write_timeout();
        let record = match self.first_record.clone() {
            Some(record) => Some(record),
            None => Record::open(&mut self.backend, timeout)?,
        };
        trust::require(record, once.option(), &self.backend)?;
        let id = self.backend.server.literal(&once.id);
        let rows = format!("pglock.runs WHERE key = '{key}' AND once = {id} ORDER BY started DESC");
        let sql = format!("{SETTINGS}; {}", select(&rows, "NULL"));
        let answer = self.backend.guarded(&sql, timeout)?;
        Ok(answer.rows_with("since").map(past_run).collect())
    }

    /// pg_restore grants privileges last of all.
    fn is_record_being_restored(&mut self) -> bool {
        let sql = "SELECT true AS restoring
                   FROM pg_stat_activity
                   WHERE application_name = 'pg_restore' AND datname = current_database()";
        let answer = self.backend.guarded(sql, self.write_timeout());
        answer.is_ok_and(|answer| answer.is_true("restoring"))
    }

    fn keep_rows(&mut self, rows: &OwnRows) -> Result<bool, DbError> {
        let timeout = self.invocation.options.lease.diagnostic_timeout();
        match Record::open(&mut self.backend, timeout)? {
            Some(record) => rows.keep(&record, &mut self.backend),
            None => Ok(false),
        }
    }

    fn write_end(&mut self, rows: &OwnRows, ending: Ending) -> Result<(), DbError> {
        rows.end(&mut self.backend, ending)
    }
}
