//! Reading whole rows, for `--history` and `--once`.

use std::time::Duration;

use super::entry::text;
use super::{Record, STARTED};
use crate::lock::server::backend::Backend;
use crate::lock::server::inspect::{self, LISTING_TIMEOUT, LISTING_TTL, Whom};
use crate::lock::server::startup;
use crate::model::key::{Key, KeySpec};
use crate::model::listing::State;
use crate::model::record::PastRun;
use crate::pg::{DbError, Dial, Row};

/// `rows` is what follows `FROM`.
fn read(backend: &mut Backend, rows: &str, timeout: Duration) -> Result<Vec<PastRun>, DbError> {
    let sql = format!(
        "SELECT key, name, once, mode, slot, host, pid, program, role, {STARTED} AS since, \
           date_part('epoch', ended) - date_part('epoch', started) AS ran, status, \
           CASE WHEN ended IS NOT NULL THEN outcome WHEN waited_out THEN 'lost' ELSE 'running' END AS outcome \
         FROM {rows}"
    );
    let run = |row: &Row| PastRun {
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
        // The server's clock may have been set back.
        ran_seconds: row
            .optional("ran")
            .filter(|it: &f64| it.is_finite())
            .map(|it| (it.max(0.0) * 1000.0).round() / 1000.0),
        outcome: row.optional("outcome").unwrap_or_default(),
        status: row.optional("status"),
    };
    Ok(backend.guarded(&sql, timeout)?.rows_with("since").map(run).collect())
}

impl Record {
    /// The newest first.
    pub fn runs_with_id(
        &self,
        backend: &mut Backend,
        key: Key,
        id: &str,
        timeout: Duration,
    ) -> Result<Vec<PastRun>, DbError> {
        let id = text(id, backend);
        read(
            backend,
            &format!("pglock.runs WHERE key = '{key}' AND once = {id} ORDER BY started DESC"),
            timeout,
        )
    }
}

/// A key's runs, the newest first. With no key, each key's last run and last success. Also returns
/// where that was.
pub fn history(
    dial: Dial<'_>,
    only: Option<KeySpec>,
    limit: Option<u32>,
) -> Result<(Vec<PastRun>, String), DbError> {
    let (mut backend, keys) = startup::connect_resolving(dial, LISTING_TTL, only.as_slice())?;
    Record::require(&mut backend, "--history", LISTING_TIMEOUT)?;
    let last = |condition| {
        format!(
            "SELECT DISTINCT ON (key) * FROM pglock.runs WHERE {condition} ORDER BY key DESC, started DESC"
        )
    };
    let rows = match keys.first() {
        Some(key) => {
            let limit = limit.map_or("ALL".into(), |limit| limit.to_string());
            format!("pglock.runs WHERE key = '{key}' ORDER BY started DESC LIMIT {limit}")
        }
        None => format!(
            "(({}) UNION ({})) runs ORDER BY max(name) OVER (PARTITION BY key), key, started DESC",
            last("true"),
            last("outcome = 'ran' AND status = 0")
        ),
    };
    let mut runs = read(&mut backend, &rows, LISTING_TIMEOUT)?;

    // The row of a host that has died stays unfinished until somebody waits it out.
    let key_of =
        |run: &PastRun| KeySpec::parse(&run.key).ok()?.known().filter(|_| run.outcome == "running");
    let running: Vec<Key> = runs.iter().filter_map(key_of).collect();
    if !running.is_empty()
        && let Some(holders) =
            inspect::on_keys(&mut backend, &running, Whom::Holders, LISTING_TIMEOUT)?
    {
        let is_held = |key| holders.iter().any(|it| it.key == key && it.state <= State::Reclaiming);
        // One of them may have ended meanwhile.
        if !running.iter().copied().all(is_held) {
            let before = std::mem::replace(&mut runs, read(&mut backend, &rows, LISTING_TIMEOUT)?);
            for run in &mut runs {
                let was_there =
                    before.iter().any(|it| (&it.key, &it.started) == (&run.key, &run.started));
                if was_there && key_of(run).is_some_and(|key| !is_held(key)) {
                    run.outcome = "lost".into();
                }
            }
        }
    }
    Ok((runs, backend.location().to_owned()))
}
