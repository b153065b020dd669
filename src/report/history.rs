//! What `--history` prints.

use std::time::Duration;

use super::listing::to_json;
use super::table;
use crate::model::duration::brief;
use crate::model::record::PastRun;

const HEADINGS: [&str; 8] =
    ["KEY", "STARTED", "RAN", "OUTCOME", "STATUS", "ONCE", "HOST", "PROGRAM"];

pub fn json(runs: &[PastRun]) -> serde_json::Result<String> {
    to_json(&runs)
}

pub fn table(runs: &[PastRun]) -> String {
    let row = |run: &PastRun| {
        vec![
            run.name.clone().or(Some(run.key.clone())),
            run.started.split_once('.').map(|(seconds, _)| format!("{seconds}Z")),
            run.ran_seconds.and_then(|it| Duration::try_from_secs_f64(it).ok()).map(brief),
            Some(run.outcome.clone()),
            run.status.map(|status| status.to_string()),
            run.once.clone(),
            run.host.clone(),
            run.program.clone(),
        ]
    };
    table::lay_out(&HEADINGS, runs.iter().map(row))
}
