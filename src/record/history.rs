//! Reading whole rows, for `--history`, `--status` and `--once`.

use std::collections::{HashMap, HashSet};
use std::time::Duration;

use super::errors::explain;
use super::fragments::{REMAINING_WAIT, STARTED, literals};
use super::period::ID_PATTERN;
use super::row::PastRun;
use super::trust::{Record, require};
use crate::backend::sql::THIS_DATABASE;
use crate::backend::startup;
use crate::backend::transaction::{Backend, KEEP, Then};
use crate::connecting::{ConnectNotice, DbError, Dial, Row, allow_rejection};
use crate::invocation::RunId;
use crate::key::Key;
use crate::key::spec::KeySpec;
use crate::list::entry::{Entry, State};
use crate::list::inspect::{self, LISTING_TIMEOUT, LISTING_TTL};

/// The server sorts the whole record before it sends the first row.
const HISTORY_TIMEOUT: Duration = Duration::from_secs(600);
const ROWS_AT_A_TIME: usize = 2000;

/// Those that are stored, and that a [`PastRun`] is made of.
const COLUMNS: &str = "run, key, name, once, mode, slot, host, pid, program, role, status, started, ended, outcome, waited_out";
const HAS_SUCCEEDED: &str = "outcome = 'ran' AND status = 0";

/// `rows` is what follows `FROM`, and `period_started` is an expression on them.
pub fn select(rows: &str, period_started: &str) -> String {
    format!(
        "SELECT run, key, name, once, mode, slot, host, pid, program, role, status, {STARTED} AS since,
             date_part('epoch', ended) - date_part('epoch', started) AS ran,
             date_part('epoch', now()) - date_part('epoch', started) AS age,
             date_part('epoch', now()) - date_part('epoch', {period_started}::timestamptz) AS period_age,
             CASE WHEN ended IS NOT NULL THEN outcome
                  WHEN waited_out THEN 'lost'
                  ELSE 'running' END AS outcome
         FROM {rows}"
    )
}

pub fn past_run(row: &Row) -> PastRun {
    // The server's clock may have been set back.
    let ran = row
        .optional("ran")
        .filter(|seconds: &f64| seconds.is_finite());
    let age = |column| Some(Duration::try_from_secs_f64(row.optional(column)?).unwrap_or_default());
    PastRun {
        run: row.optional("run").unwrap_or_default(),
        age: age("age").unwrap_or_default(),
        period_age: age("period_age"),
        key: row.optional("key").unwrap_or_default(),
        name: row.optional("name"),
        once: row.optional("once"),
        mode: row.optional("mode").unwrap_or_default(),
        slot: row.optional("slot"),
        host: row.optional("host"),
        pid: row.optional("pid"),
        program: row.optional("program"),
        user: row.optional("role").unwrap_or_default(),
        started: row.optional("since").unwrap_or_default(),
        ran_seconds: ran.map(|seconds| (seconds.max(0.0) * 1000.0).round() / 1000.0),
        outcome: row.optional("outcome").unwrap_or_default(),
        status: row.optional("status"),
    }
}

/// Which runs to read.
#[derive(Clone, Copy)]
pub enum Selection {
    /// A key's runs, the newest first. With no key, each key's last run and last success.
    History { limit: Option<u32> },
    /// For each key, the runs that `status` judges it by.
    Status,
}

impl Selection {
    fn option(self) -> &'static str {
        match self {
            Self::History { .. } => "--history",
            Self::Status => "--status",
        }
    }

    /// A key's rows come together, the newest first.
    fn query(self, only: Option<Key>) -> String {
        let of_key = only.map_or("true".into(), |key| format!("key = '{key}'"));
        let mut runs =
            format!("pglock.runs WHERE {of_key} AND tag IS DISTINCT FROM '{REMAINING_WAIT}'");
        let (kind, period) = match (self, only) {
            (Self::History { limit }, Some(_)) => {
                let limit = limit.map_or("ALL".into(), |limit| limit.to_string());
                return select(
                    &format!("{runs} ORDER BY started DESC LIMIT {limit}"),
                    "NULL",
                );
            }
            (Self::History { .. }, None) => ("''::text", "NULL::text".to_owned()),
            (Self::Status, _) => {
                // Any other run that did not start has left the job to the next caller.
                runs += " AND (outcome IS DISTINCT FROM 'error' OR status IN (126, 127))";
                // A period that is far ahead of its run comes from a host whose clock was wrong.
                let period = format!(
                    "CASE WHEN once ~ '{ID_PATTERN}'
                           AND left(once, 10) <= to_char(started AT TIME ZONE 'UTC' + '2 days', 'YYYY-MM-DD')
                          THEN once END"
                );
                ("COALESCE(split_part(period, '/', 2), mode)", period)
            }
        };
        let runs = format!("SELECT {COLUMNS}, {period} COLLATE \"C\" AS period FROM {runs}");
        let has_several = "EXISTS (SELECT FROM several WHERE several.key = runs.key)";
        // Each kind of run under a key has its own last run and last success. A window costs much
        // for each key, so the keys with one run go past them.
        let rows = format!(
            "(WITH several AS (SELECT key FROM pglock.runs WHERE {of_key} GROUP BY key HAVING count(*) > 1)
              SELECT *, name AS key_name, started AS period_started FROM ({runs} AND NOT {has_several}) runs
              UNION ALL
              SELECT {COLUMNS}, period, key_name, period_started
              FROM (SELECT *,
                        max(name) OVER (PARTITION BY key) AS key_name,
                        row_number() OVER newest_first AS place,
                        max(started) FILTER (WHERE {HAS_SUCCEEDED}) OVER newest_first AS succeeded,
                        min(started) OVER (of_kind ORDER BY period DESC RANGE CURRENT ROW) AS period_started
                    FROM ({runs} AND {has_several}) runs
                    WINDOW of_kind AS (PARTITION BY key, {kind}),
                        newest_first AS (of_kind ORDER BY period DESC, started DESC
                            ROWS BETWEEN UNBOUNDED PRECEDING AND UNBOUNDED FOLLOWING)) runs
              WHERE place = 1 OR {HAS_SUCCEEDED} AND started = succeeded
              ORDER BY key_name, key, started DESC) runs
             ORDER BY key_name, key, started DESC"
        );
        select(
            &rows,
            "CASE WHEN period IS NOT NULL THEN period_started END",
        )
    }
}

/// Passes the runs on. `on_run` must not block, since the cursor holds a snapshot. Returns the
/// database and host.
pub fn read(
    dial: Dial<'_>,
    only: Option<KeySpec>,
    selection: Selection,
    on_run: &mut dyn FnMut(PastRun),
) -> Result<String, DbError> {
    let (mut backend, keys) = startup::connect_resolving(dial, LISTING_TTL, only.as_slice())?;
    if backend.server.is_standby {
        (dial.notify)(ConnectNotice::ReadingStandby {
            location: backend.server.location.clone(),
        });
    }
    backend.timeout = Some(HISTORY_TIMEOUT);
    read_rows(&mut backend, keys.first().copied(), selection, on_run).map_err(|error| {
        if error.is_rejection {
            error.reworded(format_args!("cannot use the record: {}", explain(&error)))
        } else {
            error
        }
    })?;
    Ok(backend.server.location.clone())
}

fn read_rows(
    backend: &mut Backend,
    only: Option<Key>,
    selection: Selection,
    on_run: &mut dyn FnMut(PastRun),
) -> Result<(), DbError> {
    require(
        Record::open(backend, HISTORY_TIMEOUT)?,
        selection.option(),
        backend,
    )?;
    // With stale statistics, the planner could compare each key with every other.
    let declare = format!(
        "SET LOCAL row_security = off; SET LOCAL lock_timeout = '30s';
         SET LOCAL enable_nestloop = off; SET LOCAL cursor_tuple_fraction = 1;
         DECLARE history NO SCROLL CURSOR FOR {}; {KEEP}",
        selection.query(only)
    );
    backend.query(&declare, Then::StayOpen)?;
    // Read after the cursor's snapshot, so that a run that is missing here has ended or is cut off.
    let holders = holders(backend)?;

    loop {
        let answer = backend.query(
            &format!("FETCH {ROWS_AT_A_TIME} FROM history"),
            Then::Unchanged,
        )?;
        let mut runs: Vec<PastRun> = answer.rows_with("since").map(past_run).collect();
        mark_unconfirmed(backend, holders.as_ref(), &mut runs)?;
        let is_last = runs.len() < ROWS_AT_A_TIME;
        for run in runs {
            on_run(run);
        }
        if is_last {
            return backend.query("", Then::Commit).map(drop);
        }
    }
}

/// A run whose pglock does not have the key may be riding out an outage. It is lost only once
/// somebody has waited its lease out.
fn mark_unconfirmed(
    backend: &mut Backend,
    holders: Option<&Holders>,
    runs: &mut [PastRun],
) -> Result<(), DbError> {
    let Some(holders) = holders else {
        return Ok(());
    };
    let is_gone = |run: &PastRun| {
        let may_be_its_pglock = |it: &Entry| !it.activity.is_known || it.has_mark(&run.run.mark());
        run.outcome == "running"
            && !holders
                .get(&run.key)
                .is_some_and(|all| all.iter().any(may_be_its_pglock))
    };
    let gone: Vec<RunId> = runs
        .iter()
        .filter(|run| is_gone(run))
        .map(|run| run.run)
        .collect();
    if gone.is_empty() {
        return Ok(());
    }
    let sql = format!(
        "SELECT run FROM pglock.runs WHERE run IN ({}) AND ended IS NOT NULL",
        literals(gone)
    );
    let answer = backend.query(&sql, Then::Unchanged)?;
    let ended_since: HashSet<RunId> = answer
        .rows_with("run")
        .filter_map(|row| row.optional("run"))
        .collect();
    for run in runs {
        if is_gone(run) && !ended_since.contains(&run.run) {
            run.outcome = "unconfirmed".into();
        }
    }
    Ok(())
}

/// Those who hold or reclaim each key.
type Holders = HashMap<String, Vec<Entry>>;

/// `None` if the server does not give them.
fn holders(backend: &mut Backend) -> Result<Option<Holders>, DbError> {
    let mut holders = Holders::new();
    // It cannot see the primary's locks.
    if backend.server.is_standby {
        return Ok(Some(holders));
    }
    let entries = inspect::entries(backend, THIS_DATABASE, &[], false, LISTING_TIMEOUT);
    let Some(entries) = allow_rejection(entries)? else {
        return Ok(None);
    };
    for entry in entries {
        if entry.state <= State::Reclaiming {
            holders
                .entry(entry.key.to_string())
                .or_default()
                .push(entry);
        }
    }
    Ok(Some(holders))
}
