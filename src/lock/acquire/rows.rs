//! What a waiter reads and writes in the record, and what it makes of a failure there.

use std::sync::Arc;

use postgres::error::SqlState;

use super::attempt::Attempt;
use super::predecessors::Win;
use super::waiter::Waiter;
use crate::connecting::{DbError, DbErrorKind, allow_rejection};
use crate::invocation::RunId;
use crate::notice::Notice;
use crate::record::errors;
use crate::record::own::OwnRows;
use crate::record::row::{Ending, Reading};
use crate::record::trust::Record;
use crate::time::WaitPolicy;

impl Waiter<'_> {
    /// Reads what a winner has to wait for. If `rows` are given and there is nothing, it writes
    /// those instead, and returns true.
    pub fn read_record(
        &mut self,
        attempt: &mut Attempt<'_>,
        win: &mut Win,
        rows: Option<&Arc<OwnRows>>,
    ) -> Result<bool, DbError> {
        let mut is_recorded = false;
        let mut read = || {
            self.end_unstarted(attempt)?;
            win.record = attempt.server.open_record()?;
            let Some(record) = &win.record else {
                return Ok(Reading::default());
            };
            if let Some(rows) = rows {
                is_recorded = self.write_start_if_clear(attempt, record, rows)?;
            }
            if is_recorded {
                return Ok(Reading::default());
            }
            attempt.server.read_record(record, &win.held)
        };
        let reading = read().map_err(|error| self.record_failed(attempt, error))?;
        win.note_reading(self.now(), reading, &self.options().lease);
        Ok(is_recorded)
    }

    fn write_start_if_clear(
        &mut self,
        attempt: &mut Attempt<'_>,
        record: &Record,
        rows: &Arc<OwnRows>,
    ) -> Result<bool, DbError> {
        self.unstarted = Some(Arc::clone(rows));
        match attempt.server.write_start_if_clear(record, rows) {
            Ok(true) => Ok(true),
            Err(error) if !error.is_rejection || rows.is_needed() => Err(error),
            Ok(false) | Err(_) => {
                self.unstarted = None;
                Ok(false)
            }
        }
    }

    /// Returns whether it wrote. A plain run goes on if it cannot.
    pub fn write_start(
        &mut self,
        attempt: &mut Attempt<'_>,
        record: &Record,
        rows: &Arc<OwnRows>,
    ) -> Result<bool, DbError> {
        self.unstarted = Some(Arc::clone(rows));
        // Safeguard: a run's start is recorded before its job begins.
        if let Err(error) = attempt.server.write_start(record, rows) {
            if !error.is_rejection || rows.is_needed() {
                return Err(self.record_failed(attempt, error));
            }
            self.worker
                .tell(Notice::NotRecorded(errors::explain(&error)));
            return Ok(false);
        }
        Ok(true)
    }

    /// If the server rejects it, the next run waits for them again.
    pub fn mark_waited_out(&mut self, attempt: &mut Attempt<'_>, win: &Win) -> Result<(), DbError> {
        let Some(record) = win.record.as_ref().filter(|_| !win.unfinished.is_empty()) else {
            return Ok(());
        };
        for run in &win.unfinished {
            if !run.run.is_of_same_process(self.worker.invocation.run) {
                self.worker.tell(Notice::FoundLost(run.clone()));
            }
        }
        let runs: Vec<RunId> = win.unfinished.iter().map(|run| run.run).collect();
        allow_rejection(attempt.server.wait_out(record, &runs)).map(drop)
    }

    /// Ends the rows of a job that did not start after all.
    pub fn end_unstarted(&mut self, attempt: &mut Attempt<'_>) -> Result<(), DbError> {
        let Some(rows) = &self.unstarted else {
            return Ok(());
        };
        if let Err(error) = attempt.server.write_end(
            rows,
            Ending {
                outcome: "error",
                status: Some(69),
            },
        ) && (!error.is_rejection || errors::is_passing(&error))
        {
            return Err(error);
        }
        self.unstarted = None;
        Ok(())
    }

    /// While the record is only locked or being restored, the error is one to try again after.
    pub fn record_failed(&mut self, attempt: &mut Attempt<'_>, error: DbError) -> DbError {
        if !error.is_rejection || error.kind == DbErrorKind::Unreachable {
            return error;
        }
        let options = self.options();
        let mut text = format!("cannot use the record: {}", errors::explain(&error));
        if options.once.is_none() && options.lease.survive.is_none() {
            text += "; --no-record runs without it";
        }
        let lacks_grants_yet = error.is(&SqlState::INSUFFICIENT_PRIVILEGE)
            && (self.retry.record_until.is_some() || attempt.server.is_record_being_restored());
        if errors::is_passing(&error) || lacks_grants_yet {
            let until = self.now() + options.lease.write_timeout();
            self.retry.record_until.get_or_insert(until);
            return DbErrorKind::Declined.rejection(text);
        }
        self.refusal(error.reworded(text))
    }

    /// A statement that failed on a connection that works ends the run, unless a leader can wait
    /// for the cause to pass.
    pub fn refusal(&self, error: DbError) -> DbError {
        if error.kind == DbErrorKind::Unreachable {
            return error;
        }
        // Class 42 is a missing privilege or object.
        let is_lasting = error
            .code
            .as_ref()
            .is_some_and(|code| code.code().starts_with("42"));
        let may_pass = self.options().wait == WaitPolicy::Leader && !is_lasting;
        let kind = if may_pass {
            DbErrorKind::Declined
        } else {
            DbErrorKind::Refused
        };
        DbError { kind, ..error }
    }
}
