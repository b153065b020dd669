//! The columns of `--history` and `--status`.

use std::borrow::Cow;
use std::time::Duration;

use super::row::PastRun;
use super::status::KeyStatus;
use crate::duration::brief;
use crate::table::Cell;

impl PastRun {
    pub const HEADINGS: &[&str] = &[
        "KEY", "STARTED", "RAN", "OUTCOME", "STATUS", "ONCE", "HOST", "PROGRAM",
    ];

    pub fn cells(&self) -> [Cell<'_>; 8] {
        let outcome = if self.has_failed() {
            "failed"
        } else {
            &self.outcome
        };
        [
            Some(self.name.as_ref().unwrap_or(&self.key).into()),
            start(self),
            self.ran_seconds
                .and_then(|it| Duration::try_from_secs_f64(it).ok())
                .map(|ran| brief(ran).into()),
            Some(outcome.into()),
            self.status.map(|status| status.to_string().into()),
            self.once.as_ref().map(Cow::from),
            self.host.as_ref().map(Cow::from),
            self.program.as_ref().map(Cow::from),
        ]
    }
}

impl KeyStatus<'_> {
    pub const HEADINGS: &'static [&'static str] = &[
        "KEY",
        "STATE",
        "LAST_RUN",
        "HOST",
        "STATUS",
        "LAST_SUCCESS",
        "FAILED_RUN",
    ];

    pub fn cells(&self) -> [Cell<'_>; 7] {
        [
            Some(self.name.unwrap_or(self.key).into()),
            Some(self.state.into()),
            start(self.last_run),
            self.last_run.host.as_ref().map(Cow::from),
            self.last_run.status.map(|status| status.to_string().into()),
            self.last_success.and_then(start),
            self.failed_run.and_then(start),
        ]
    }
}

/// To the second.
fn start(run: &PastRun) -> Cell<'_> {
    let (seconds, _) = run.started.split_once('.')?;
    Some([seconds, "Z"].concat().into())
}
