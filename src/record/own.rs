//! A run's own rows: one for each key that it took itself.
//!
//! Rows can vanish or come back, by a restore, a TRUNCATE or an asynchronous failover. A missing
//! row is written again under a new run number, since the old one may be about to be loaded.

use std::sync::Mutex;

use super::fragments::{AGE, KEPT, REMAINING_WAIT, SETTINGS, literals};
use super::period::ID_PATTERN;
use super::row::Ending;
use super::trust::Record;
use crate::backend::durable;
use crate::backend::transaction::{Backend, ServerInfo};
use crate::connecting::{Answer, DbError, DbErrorKind};
use crate::invocation::{Invocation, RunId};
use crate::key::Key;
use crate::key::set::LockSet;
use crate::lease::Lease;
use crate::sys;
use crate::text::without_password;

/// One run in this many trims the record. It deletes at most so many rows by age, and for each key.
const RUNS_PER_TRIM: u32 = 16;
const TRIMMED_BY_AGE: u32 = 400;
const TRIMMED_BY_KEY: u32 = 100;

pub struct OwnRows {
    process: RunId,
    held: LockSet,
    lease: Lease,
    /// Each row's values, apart from the run.
    rows: Vec<String>,
    /// With `--once`, a condition for the rows of this ID.
    has_our_id: Option<String>,
    state: Mutex<Written>,
}

#[derive(Clone, Default)]
struct Written {
    /// Each number under which the rows may have been written, the latest last.
    runs: Vec<RunId>,
    record: Option<Record>,
    has_ended: bool,
}

impl OwnRows {
    /// `keys` are all of the invocation's, in its order.
    pub fn new(invocation: &Invocation, keys: &[Key], held: &LockSet, server: &ServerInfo) -> Self {
        let options = &invocation.options;
        let optional = |value: Option<&str>| value.map_or("NULL".into(), |it| server.literal(it));
        let id = options.once.as_ref().map(|once| once.id.as_str());
        let row = |key: Key| {
            let index = keys.iter().position(|&it| it == key);
            let name = index.and_then(|index| options.keys[index].name.as_deref());
            let slot = match held.slots {
                Some(slots) if slots.key == key => slots.first.to_string(),
                _ => "NULL".into(),
            };
            let (once, tag) = if key == keys[0] {
                (id, invocation.tag(key, &server.database))
            } else {
                (None, None)
            };
            format!(
                "('{key}', {}, '{}', {slot}::int, '{} ms'::interval, {}, {}, {}, {}, {})",
                optional(name.map(without_password).as_deref()),
                if held.shared { "shared" } else { "exclusive" },
                options.lease.until_expiry().as_millis(),
                optional(once),
                optional(tag.as_deref()),
                server.literal(&sys::host_name()),
                invocation.pid,
                server.literal(&invocation.program),
            )
        };
        let has_id = |id: &str| format!("key = '{}' AND once = {}", keys[0], server.literal(id));
        Self {
            process: invocation.run,
            held: held.clone(),
            lease: options.lease,
            rows: held.all_keys().into_iter().map(row).collect(),
            has_our_id: id.map(has_id),
            state: Mutex::default(),
        }
    }

    pub fn held(&self) -> &LockSet {
        &self.held
    }

    /// From now on the rows are not written again. Returns whether this is the first call.
    pub fn note_end(&self) -> bool {
        !std::mem::replace(&mut self.state.lock().unwrap().has_ended, true)
    }

    pub fn has_ended(&self) -> bool {
        self.state.lock().unwrap().has_ended
    }

    /// Whether others rely on the row. A plain run is paused while its lock is in doubt, and needs
    /// none.
    pub fn is_needed(&self) -> bool {
        self.has_our_id.is_some() || self.lease.survive.is_some()
    }

    /// Writes the start. Where it is needed, a synchronous standby has it too afterwards.
    pub fn start(&self, record: &Record, backend: &mut Backend) -> Result<(), DbError> {
        self.insert(record, backend, "true", self.is_needed())
            .map(drop)
    }

    /// The same, unless the record has anything to wait for or to read. Returns whether it wrote.
    pub fn start_if_clear(&self, record: &Record, backend: &mut Backend) -> Result<bool, DbError> {
        let mut conflicts = format!(
            "key IN ({}) AND ended IS NULL AND NOT waited_out",
            literals(self.held().all_keys())
        );
        if self.held.shared {
            let slot = self.held.slots.map_or(0, |slots| slots.first);
            conflicts += &format!(" AND (mode <> 'shared' OR slot = {slot})");
        }
        let mut is_clear = format!("NOT EXISTS (SELECT FROM pglock.runs WHERE {conflicts})");
        if let Some(has_our_id) = &self.has_our_id {
            is_clear += &format!(" AND NOT EXISTS (SELECT FROM pglock.runs WHERE {has_our_id})");
        }
        if self.lease.survive.is_some() {
            let delay = self.lease.start_delay().as_secs_f64();
            is_clear += &format!(" AND {delay} <= ALL ({AGE} FROM pglock.format_1)");
        }
        self.insert(record, backend, &is_clear, self.is_needed())
    }

    /// Writes the rows of a job that is running, unless the next winner would find them. Returns
    /// whether it wrote. A wait for a standby would stop the job's heartbeats.
    pub fn keep(&self, record: &Record, backend: &mut Backend) -> Result<bool, DbError> {
        record.check_trust()?;
        let latest = self.state.lock().unwrap().runs.last().copied();
        if let Some(run) = latest {
            let sql = format!(
                "{SETTINGS}; SELECT count(*) AS rows FROM pglock.unfinished_runs WHERE run = '{run}'"
            );
            let answer = backend.guarded(&sql, self.lease.diagnostic_timeout())?;
            if answer.optional("rows") == Some(self.rows.len()) {
                return Ok(false);
            }
        }
        self.insert(record, backend, "true", false)?;
        Ok(true)
    }

    fn insert(
        &self,
        record: &Record,
        backend: &mut Backend,
        condition: &str,
        is_replicated: bool,
    ) -> Result<bool, DbError> {
        record.check_trust()?;
        let run = self.add_run(record);
        let sql = format!(
            "{SETTINGS}; {} WHERE {condition} RETURNING run",
            self.insert_sql(run)
        );
        let result = self.commit(backend, &sql, is_replicated);
        let is_written = result.map(|answer| answer.text("run").is_some());
        let may_be_written = match &is_written {
            Ok(is_written) => *is_written,
            Err(error) => !error.is_rejection || error.may_have_committed,
        };
        if !may_be_written {
            self.state
                .lock()
                .unwrap()
                .runs
                .retain(|&other| other != run);
        }
        is_written
    }

    fn add_run(&self, record: &Record) -> RunId {
        let run = self.process.next();
        let mut state = self.state.lock().unwrap();
        state.runs.push(run);
        state.record = Some(record.clone());
        run
    }

    fn insert_sql(&self, run: RunId) -> String {
        format!(
            "INSERT INTO pglock.runs (run, key, name, mode, slot, lease, once, tag, host, pid, program)
             SELECT '{run}', * FROM (VALUES {}) new",
            self.rows.join(", ")
        )
    }

    fn commit(
        &self,
        backend: &mut Backend,
        sql: &str,
        is_replicated: bool,
    ) -> Result<Answer, DbError> {
        let timeout = self.lease.write_timeout();

        if is_replicated {
            durable::write_replicated(backend, sql, timeout)
        } else {
            backend.write(sql, "local", timeout)
        }
    }

    /// Writes the end, if there was a start. Under `--once`, losing it would lose the run's result.
    pub fn end(&self, backend: &mut Backend, ending: Ending) -> Result<(), DbError> {
        let is_first_try = self.note_end();
        let Written {
            mut runs,
            record: Some(record),
            ..
        } = self.state.lock().unwrap().clone()
        else {
            return Ok(());
        };
        if runs.is_empty() {
            return Ok(());
        }
        let has_run = ending.outcome != "error";
        let is_replicated = self.has_our_id.is_some() && has_run;

        if is_first_try && runs.len() == 1 {
            let update = update(ending, &format!("run = '{}'", runs[0]));
            let mut sql = format!("{SETTINGS}; {}; {update}", record.unchanged());
            if fastrand::u32(..RUNS_PER_TRIM) == 0 {
                sql = format!("{sql}; {}", trim(&self.held.all_keys()));
            }
            match self.commit(backend, &sql, is_replicated) {
                Ok(answer) if answer.rows_with("run").count() == self.rows.len() => return Ok(()),
                Err(error) if !error.is_rejection || error.may_have_committed => return Err(error),
                _ => {}
            }
        }

        // The job may have put anything in the record's place.
        let Some(record) = Record::open(backend, self.lease.write_timeout())? else {
            return Err(DbErrorKind::Refused.rejection("the record has been dropped"));
        };
        record.check_trust()?;
        let mut statements = vec![SETTINGS.to_owned()];
        if has_run {
            let run = self.add_run(&record);
            statements.push(format!(
                "{} WHERE NOT EXISTS (SELECT FROM pglock.runs WHERE run IN ({}))",
                self.insert_sql(run),
                literals(&runs)
            ));
            runs.push(run);
        }
        statements.push(update(ending, &format!("run IN ({})", literals(&runs))));
        statements.push(format!(
            "UPDATE pglock.unfinished_runs SET waited_out = true
             WHERE run IN (SELECT run FROM pglock.runs WHERE {} AND tag = '{REMAINING_WAIT}')",
            is_of_process(self.process)
        ));
        // A trigger or a rule can keep the end out with no error.
        statements.push(format!(
            "SELECT count(*) > 0 AS is_ended FROM pglock.runs WHERE run IN ({}) AND ended IS NOT NULL",
            literals(&runs)
        ));
        let answer = self.commit(backend, &statements.join(";\n"), is_replicated)?;
        if has_run && !answer.is_true("is_ended") {
            return Err(DbErrorKind::Refused.rejection("the server changed no row"));
        }
        Ok(())
    }
}

fn is_of_process(process: RunId) -> String {
    format!(
        "run BETWEEN '{}' AND '{}'",
        process.numbered(0),
        process.numbered(u32::MAX)
    )
}

fn update(Ending { outcome, status }: Ending, condition: &str) -> String {
    let status = status.map_or("NULL".into(), |status| status.to_string());
    format!(
        "UPDATE pglock.own_runs
         SET ended = clock_timestamp(), outcome = '{outcome}', status = {status}
         WHERE {condition}
         RETURNING run"
    )
}

/// Deletes some of the rows that are past the limits. The view that 0.3 made would let any ID go.
fn trim(keys: &[Key]) -> String {
    let may_go = format!(
        "CASE WHEN once IS NULL THEN true
              WHEN once ~ '{ID_PATTERN}' THEN started < now() - 2 * split_part(once, '/', 2)::interval
              ELSE false END"
    );
    let oldest = |condition: &str| {
        format!(
            "(SELECT ctid FROM pglock.runs
              WHERE {condition} AND {may_go}
                AND started < now() - interval '90 days' AND (ended IS NOT NULL OR waited_out)
              ORDER BY started LIMIT {TRIMMED_BY_AGE})"
        )
    };
    // Each of these conditions has an index.
    let mut places = vec![
        oldest("once IS NULL"),
        oldest("once LIKE '%/P%' AND to_regclass('pglock.runs_of_periods') IS NOT NULL"),
    ];
    for key in keys {
        places.push(format!(
            "(SELECT ctid FROM (
                SELECT ctid, once, started FROM pglock.runs
                WHERE key = '{key}' AND started < greatest(now() - interval '90 days', (
                  SELECT started FROM pglock.runs WHERE key = '{key}'
                  ORDER BY started DESC OFFSET {} LIMIT 1))
                ORDER BY started DESC LIMIT {TRIMMED_BY_KEY}) old
              WHERE {may_go})",
            KEPT - 1
        ));
    }
    format!(
        "SET LOCAL statement_timeout = 500;
         DELETE FROM pglock.expired_runs WHERE place = ANY (ARRAY({}))",
        places.join(" UNION ALL ")
    )
}

/// Ends whichever rows this process has left unfinished.
pub fn end_all(
    invocation: &Invocation,
    backend: &mut Backend,
    ending: Ending,
) -> Result<(), DbError> {
    let timeout = invocation.options.lease.write_timeout();
    if !invocation.options.no_record
        && Record::open(backend, timeout)?.is_some_and(|it| it.is_trusted())
    {
        backend.write(
            &update(ending, &is_of_process(invocation.run)),
            "local",
            timeout,
        )?;
    }
    Ok(())
}
