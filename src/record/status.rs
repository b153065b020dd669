//! `--status`: how each key's job is, by its last runs. There is no I/O here.

use serde::{Deserialize, Serialize};

use super::period::{self, Period};
use super::row::PastRun;

/// The fields are documented, and scripts rely on them.
#[derive(Serialize, Deserialize)]
pub struct KeyStatus {
    pub key: String,
    pub name: Option<String>,
    pub state: String,
    pub last_run: PastRun,
    pub last_success: Option<PastRun>,
}

impl KeyStatus {
    /// `runs` are of one key, the newest first. They are its last success, its last run with no
    /// period, and for each length of period the last run of the newest.
    pub fn of(runs: &[PastRun]) -> Option<Self> {
        // A rerun of an old period says nothing of the schedule.
        let is_of_old_period = |run: &PastRun| {
            let length = period_of(run);
            length.is_some()
                && runs
                    .iter()
                    .any(|it| period_of(it) == length && it.once > run.once)
        };
        let current: Vec<&PastRun> = runs.iter().filter(|run| !is_of_old_period(run)).collect();
        let last_run = *current.first()?;
        let is_overdue = current
            .iter()
            .find_map(|run| Some(run.age > period_of(run)?.overdue_after()));
        let state = match last_run.outcome.as_str() {
            _ if is_overdue == Some(true) => "overdue",
            "ran" if !last_run.has_failed() => "ok",
            same @ ("running" | "unconfirmed" | "lost") => same,
            _ => "failed",
        };
        Some(Self {
            key: last_run.key.clone(),
            name: runs.iter().find_map(|run| run.name.clone()),
            state: state.to_owned(),
            last_run: last_run.clone(),
            last_success: runs.iter().find(|run| run.has_succeeded()).cloned(),
        })
    }

    pub fn is_healthy(&self) -> bool {
        ["ok", "running"].contains(&self.state.as_str())
    }
}

fn period_of(run: &PastRun) -> Option<Period> {
    Period::of_id(run.once.as_deref().filter(|id| period::may_be_id(id))?)
}
