//! `--init` and `--history`.

use std::process::ExitStatus;

use anyhow::Context;

use super::inspect::ask;
use super::print::print;
use super::status::{self, Fatal};
use crate::cli::ConnectionOptions;
use crate::model::key::KeySpec;
use crate::report::history;
use crate::sys::SingleThreaded;
use crate::{lock, report};

const ROWS_IN_TABLE: u32 = 20;

pub fn init(
    connection: &ConnectionOptions,
    single_threaded: SingleThreaded,
) -> Result<ExitStatus, Fatal> {
    if let Some(owner) = ask(connection, single_threaded, lock::init)? {
        report::warn(format_args!(
            "the record belongs to {owner}, who is no superuser, so a pglock that logs in as a superuser \
             will refuse it; if there is one, drop the schema pglock and run --init as a superuser"
        ));
    }
    report::step("the record is ready");
    Ok(status::code(0))
}

pub fn history(
    key: Option<KeySpec>,
    json: bool,
    connection: &ConnectionOptions,
    single_threaded: SingleThreaded,
) -> Result<ExitStatus, Fatal> {
    let limit = (!json).then_some(ROWS_IN_TABLE);
    let (runs, location) =
        ask(connection, single_threaded, |dial| lock::history(dial, key.clone(), limit))?;
    if json {
        return print(history::json(&runs).context("cannot write JSON")?);
    }
    if runs.is_empty() {
        let of_key = key.map(|key| format!(" of {key}")).unwrap_or_default();
        report::warn(format_args!("no run{of_key} is recorded in {location}"));
    }
    print(history::table(&runs))
}
