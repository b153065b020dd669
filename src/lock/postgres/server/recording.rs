//! [`Recording`] on a real backend.

use super::RealServer;
use crate::connecting::DbError;
use crate::invocation::RunId;
use crate::key::Key;
use crate::key::set::LockSet;
use crate::lock::server::Recording;
use crate::options::Once;
use crate::record::errors;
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

    fn read_record(&mut self, record: &Record, set: &LockSet) -> Result<Reading, DbError> {
        let lease = self.invocation.options.lease;
        record.read(&mut self.backend, set, &lease)
    }

    fn wait_out(&mut self, record: &Record, runs: &[RunId]) -> Result<(), DbError> {
        let timeout = self.write_timeout();
        record.wait_out(&mut self.backend, runs, timeout)
    }

    fn hand_on_wait(&mut self, record: &Record, remaining: &[Unfinished]) -> Result<(), DbError> {
        let timeout = self.write_timeout();
        record.hand_on_wait(&mut self.backend, remaining, timeout)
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
        let backend = &mut self.backend;
        trust::require(record, once.option(), backend)?
            .runs_with_id(backend, key, &once.id, timeout)
    }

    fn is_record_being_restored(&mut self) -> bool {
        let timeout = self.write_timeout();
        errors::is_being_restored(&mut self.backend, timeout).unwrap_or(false)
    }

    fn keep_rows(&mut self, rows: &OwnRows) -> Result<bool, DbError> {
        let timeout = self.invocation.options.lease.diagnostic_timeout();
        let Some(record) = Record::open(&mut self.backend, timeout)? else {
            return Ok(false);
        };
        record.check_trust()?;
        if rows.is_present(&mut self.backend, timeout)? {
            return Ok(false);
        }
        rows.write_again(&record, &mut self.backend)?;
        Ok(true)
    }

    fn write_end(&mut self, rows: &OwnRows, ending: Ending) -> Result<(), DbError> {
        rows.end(&mut self.backend, ending)
    }
}
