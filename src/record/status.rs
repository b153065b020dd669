//! `--status`: how each key's job is, by its last runs. There is no I/O here.

use std::time::Duration;

use serde::Serialize;

use super::period::Period;
use super::row::PastRun;

/// The fields are documented, and scripts rely on them.
#[derive(Serialize)]
pub struct KeyStatus<'a> {
    pub key: &'a str,
    pub name: Option<&'a str>,
    pub state: &'a str,
    pub last_run: &'a PastRun,
    pub last_success: Option<&'a PastRun>,
    /// The run for which the state is `failed`.
    pub failed_run: Option<&'a PastRun>,
}

impl<'a> KeyStatus<'a> {
    /// `runs` are of one key, the newest first. Each length of period has the last run of its newest
    /// period, and the runs with no period have the last of each mode. Each also has its last success.
    pub fn of(runs: &'a [PastRun], max_age: Option<Duration>) -> Option<Self> {
        // A rerun of an old period says nothing of the schedule.
        let is_of_old_period = |run: &PastRun| {
            let is_of_same_length =
                |it| period_of(run).is_some() && period_of(it) == period_of(run);
            runs.iter()
                .any(|it| it.once > run.once && is_of_same_length(it))
        };
        let current: Vec<&PastRun> = runs.iter().filter(|run| !is_of_old_period(run)).collect();
        let last_run = *current.first()?;
        // `None` for a run with no period.
        let is_late = |run: &PastRun| {
            Some(
                run.period_age?
                    > period_of(run)?
                        .overdue_after()
                        .max(max_age.unwrap_or_default()),
            )
        };
        let is_overdue = match max_age {
            Some(max_age) => runs[0].age > max_age,
            None => current.iter().find_map(|run| is_late(run)) == Some(true),
        };

        // A success of another kind of run, such as a shared or an hourly one, repairs none of these.
        let mut deciding = vec![last_run];
        deciding.extend(current.iter().find(|run| run.mode == "exclusive"));
        for (index, run) in current.iter().enumerate() {
            let is_last_of_period = !current[..index].iter().any(|later| later.once == run.once);
            if is_last_of_period && is_late(run) == Some(false) {
                deciding.push(run);
            }
        }
        let failed_run = deciding
            .into_iter()
            .find(|run| ["failed", "lost"].contains(&state_of(run)));
        let state = match state_of(last_run) {
            _ if is_overdue => "overdue",
            "ok" | "running" if failed_run.is_some() => "failed",
            state => state,
        };
        let has_periods = runs.iter().any(|run| run.has_period());
        Some(Self {
            key: &last_run.key,
            name: runs.iter().find_map(|run| run.name.as_deref()),
            state,
            last_run,
            last_success: runs
                .iter()
                .find(|run| run.has_succeeded() && run.has_period() == has_periods),
            failed_run: failed_run.filter(|_| state == "failed"),
        })
    }

    pub fn is_healthy(&self) -> bool {
        ["ok", "running"].contains(&self.state)
    }
}

fn state_of(run: &PastRun) -> &str {
    match run.outcome.as_str() {
        "ran" if !run.has_failed() => "ok",
        same @ ("running" | "unconfirmed" | "lost") => same,
        _ => "failed",
    }
}

fn period_of(run: &PastRun) -> Option<Period> {
    Period::of_id(run.once.as_deref().filter(|_| run.has_period())?)
}
