//! `--init`, `--forget`, `--history` and `--status`.

use std::process::ExitStatus;
use std::time::Duration;

use super::dialer::Dialer;
use super::status::{Fatal, finish_printing};
use crate::duration::brief;
use crate::key::spec::KeySpec;
use crate::lease::LONGEST_TTL;
use crate::outcome::code;
use crate::record::forget::{self, Forgotten};
use crate::record::history::{self, Selection};
use crate::record::init::{self, Setup};
use crate::record::row::PastRun;
use crate::record::status::KeyStatus;
use crate::report;
use crate::table::Printout;

const ROWS_IN_TABLE: u32 = 20;

pub fn init(dialer: Dialer) -> Result<ExitStatus, Fatal> {
    let Setup {
        location,
        old_owner,
        owner,
        is_superusers,
        age,
    } = dialer.ask(init::init)?;
    let what = match old_owner {
        None => format!(
            "created the record in {location}: the schema pglock, with the table pglock.runs, \
             a version table and three views"
        ),
        Some(old_owner) if old_owner != owner => {
            format!("took the record in {location} over from {old_owner}, with its rows")
        }
        Some(_) => format!("the record in {location} is ready"),
    };
    let limit = if is_superusers {
        ""
    } else {
        ", so a superuser's runs will not be recorded until a superuser runs --init"
    };
    let delay = if age < LONGEST_TTL {
        format!(
            "; --survive DUR will still delay its starts until twice DUR after the record was made, \
             which was {} ago",
            brief(Duration::from_secs(age.as_secs()))
        )
    } else {
        String::new()
    };
    report::warn(format_args!("{what}; it belongs to {owner}{limit}{delay}"));
    Ok(code(0))
}

pub fn forget(key: &KeySpec, dialer: Dialer) -> Result<ExitStatus, Fatal> {
    let Forgotten {
        location,
        deleted,
        kept,
    } = dialer.ask(|dial| forget::forget(dial, key.clone()))?;
    let why = if kept > 0 {
        ": those have no end, an ID of --once, or a period that is not yet overdue"
    } else {
        ""
    };
    report::warn(format_args!(
        "deleted {deleted} of the runs of {key} in {location}, and kept {kept}{why}"
    ));
    Ok(code(0))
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
