//! A run's own rows: one for each key that it took itself.

use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::time::Duration;

use super::Record;
use super::trust::refusal;
use crate::lock::Request;
use crate::lock::server::backend::Backend;
use crate::lock::server::durable;
use crate::lock::sql::join;
use crate::lock::wait::attempt::Held;
use crate::model::key::Key;
use crate::model::lock_set::LockSet;
use crate::model::record::{Ending, RunId};
use crate::model::text::{in_ascii, sql_literal, without_password};
use crate::pg::DbError;
use crate::sys;

pub struct Entry {
    run: RunId,
    insert: String,
    /// With `--once`, losing the end would lose the run's result.
    has_id: bool,
    may_be_written: AtomicBool,
    has_ended: AtomicBool,
}

/// Text as the record has it. A database that is not in UTF-8 may lack a character.
pub(super) fn text(value: &str, backend: &Backend) -> String {
    if backend.server.encoding == "UTF8" {
        sql_literal(value)
    } else {
        sql_literal(&in_ascii(value))
    }
}

impl Entry {
    /// `keys` are the request's, in its order.
    pub fn new(request: &Request, keys: &[Key], held: &LockSet, backend: &Backend) -> Self {
        let (run, options) = (request.new_run(), &request.options);
        let optional =
            |value: Option<&str>| value.map_or("NULL".into(), |value| text(value, backend));
        let row = |key: Key| {
            let name = keys
                .iter()
                .position(|&it| it == key)
                .and_then(|index| options.keys[index].name.as_deref());
            let slot = held
                .slots
                .filter(|slots| slots.key == key)
                .map_or("NULL".into(), |slots| slots.first.to_string());
            let is_main = key == keys[0];
            format!(
                "('{run}', '{key}', {}, '{}', {slot}, '{} ms', {}, {}, {}, {}, {})",
                optional(name.map(without_password).as_deref()),
                if held.shared { "shared" } else { "exclusive" },
                options.lease.until_expiry().as_millis(),
                optional(options.once.as_deref().filter(|_| is_main)),
                optional(request.tag(key, &backend.server.database).as_deref().filter(|_| is_main)),
                text(&sys::host_name(), backend),
                request.pid,
                text(&request.program, backend),
            )
        };
        let insert = format!(
            "INSERT INTO pglock.runs (run, key, name, mode, slot, lease, once, tag, host, pid, program) VALUES {}",
            join(held.all_keys().into_iter().map(row), ", ")
        );
        let [may_be_written, has_ended] = [false; 2].map(AtomicBool::new);
        Self { run, insert, has_id: options.once.is_some(), may_be_written, has_ended }
    }

    pub fn has_ended(&self) -> bool {
        self.has_ended.load(SeqCst)
    }

    /// Writes the end, if there is a row. The job may have put anything in the record's place, so that
    /// is looked at anew.
    pub fn end(
        &self,
        backend: &mut Backend,
        ending: Ending,
        held: Option<&Held>,
        timeout: Duration,
    ) -> Result<Option<Record>, DbError> {
        self.has_ended.store(true, SeqCst);
        if !self.may_be_written.load(SeqCst) {
            return Ok(None);
        }
        let record = Record::open(backend, timeout)?
            .ok_or_else(|| refusal("the record has been dropped"))?;
        let sql = update(ending, self.run, self.run);
        match self.has_id && record.is_replicated && ending.outcome != "error" {
            true => durable::write_replicated(backend, &sql, timeout)?,
            false => backend.write(&sql, "local", timeout, held.and_then(Held::in_transaction))?,
        };
        Ok(Some(record))
    }
}

fn update(Ending { outcome, status }: Ending, first: RunId, last: RunId) -> String {
    format!(
        "UPDATE pglock.own_runs SET ended = clock_timestamp(), outcome = '{outcome}', status = {status} \
         WHERE run BETWEEN '{first}' AND '{last}'"
    )
}

/// Ends whichever rows this process has left unfinished.
pub fn end_all(request: &Request, backend: &mut Backend, ending: Ending) -> Result<(), DbError> {
    let timeout = durable::timeout(&request.options.lease);
    if !request.options.no_record && Record::open(backend, timeout)?.is_some() {
        let sql = update(ending, request.run.numbered(0), request.run.numbered(u32::MAX));
        backend.write(&sql, "local", timeout, None)?;
    }
    Ok(())
}

impl Record {
    /// Afterwards, every winner on this server or on its synchronous standby sees the rows, and the lock
    /// has been ours until then.
    pub fn start(
        &self,
        backend: &mut Backend,
        entry: &Entry,
        held: &Held,
        timeout: Duration,
    ) -> Result<(), DbError> {
        if !self.is_replicated {
            return self.start_locally(backend, entry, held, timeout);
        }
        entry.may_be_written.store(true, SeqCst);
        durable::write_replicated(backend, &entry.insert, timeout).map(drop)
    }

    /// It waits for no standby, which would stop the heartbeats of a job that is running.
    pub fn start_locally(
        &self,
        backend: &mut Backend,
        entry: &Entry,
        held: &Held,
        timeout: Duration,
    ) -> Result<(), DbError> {
        let was_written = entry.may_be_written.swap(true, SeqCst);
        let sql =
            format!("{}{}", entry.insert, if was_written { " ON CONFLICT DO NOTHING" } else { "" });
        let written = backend.write(&sql, "local", timeout, held.in_transaction());
        if written.as_ref().is_err_and(|error| error.is_rejection) {
            entry.may_be_written.store(was_written, SeqCst);
        }
        written.map(drop)
    }
}
