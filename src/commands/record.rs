//! `--init`, `--forget`, `--history` and `--status`.

use std::process::ExitStatus;
use std::time::Duration;

use super::dialer::Dialer;
use super::status::{Fatal, finish_printing};
use crate::key::spec::KeySpec;
use crate::outcome::code;
use crate::record::history::{self, Selection};
use crate::record::row::PastRun;
use crate::record::status::KeyStatus;
use crate::record::{forget, init};
use crate::report;
use crate::table::Printout;

const ROWS_IN_TABLE: u32 = 20;

pub fn init(dialer: Dialer) -> Result<ExitStatus, Fatal> {
    report::warn(dialer.ask_primary(None, |backend, _| init::init(backend))?);
    Ok(code(0))
}

pub fn forget(key: &KeySpec, dialer: Dialer) -> Result<ExitStatus, Fatal> {
    dialer.ask_primary(Some(key), |backend, keys| {
        let (deleted, kept) = forget::forget(backend, keys[0])?;
        let why = if kept > 0 {
            ": those have no end, an ID of --once, or a period that is not yet overdue"
        } else {
            ""
        };
        report::warn(format_args!(
            "deleted {deleted} of the runs of {key} in {}, and kept {kept}{why}",
            backend.server.location
        ));
        Ok(code(0))
    })
}

pub fn history(key: Option<KeySpec>, json: bool, dialer: Dialer) -> Result<ExitStatus, Fatal> {
    let limit = (!json).then_some(ROWS_IN_TABLE);
    let (runs, location) = dialer.ask(|dial| {
        let mut runs = Printout::new(PastRun::HEADINGS, json);
        let selection = Selection::History { limit };
        let location = history::read(dial, key.clone(), selection, &mut |run| {
            runs.add(&run, &run.cells())
        })?;
        Ok((runs, location))
    })?;
    print(runs, key.as_ref(), json, &location)
}

/// With a key, it is a health check.
pub fn health(
    key: Option<KeySpec>,
    max_age: Option<Duration>,
    json: bool,
    dialer: Dialer,
) -> Result<ExitStatus, Fatal> {
    let (statuses, is_healthy, location) = dialer.ask(|dial| {
        let (mut statuses, mut is_healthy) = (Printout::new(KeyStatus::HEADINGS, json), false);
        let mut judge = |runs: &[PastRun]| {
            if let Some(status) = KeyStatus::of(runs, max_age) {
                is_healthy = status.is_healthy();
                statuses.add(&status, &status.cells());
            }
        };
        let mut of_one_key: Vec<PastRun> = Vec::new();
        let location = history::read(dial, key.clone(), Selection::Status, &mut |run| {
            if of_one_key.last().is_some_and(|last| last.key != run.key) {
                judge(&of_one_key);
                of_one_key.clear();
            }
            of_one_key.push(run);
        })?;
        judge(&of_one_key);
        Ok((statuses, is_healthy, location))
    })?;
    let printed = print(statuses, key.as_ref(), json, &location)?;
    Ok(if key.is_some() && !is_healthy {
        code(1)
    } else {
        printed
    })
}

fn print(
    printout: Printout,
    key: Option<&KeySpec>,
    json: bool,
    location: &str,
) -> Result<ExitStatus, Fatal> {
    if printout.is_empty && !json {
        let of_key = key.map(|key| format!(" of {key}")).unwrap_or_default();
        report::warn(format_args!("no run{of_key} is recorded in {location}"));
    }
    finish_printing(printout.print())
}
