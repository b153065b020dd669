//! The modes that take no lock: `--list`, `--check` and `--print-key`.

use std::process::ExitStatus;
use std::time::Duration;

use nix::unistd::Pid;

use super::print::{finish_printing, print};
use super::run;
use super::status::{self, Fatal};
use crate::cli::ConnectionOptions;
use crate::connecting::{DbError, Dial, Settings};
use crate::invocation::RunId;
use crate::key::spec::KeySpec;
use crate::list::entry::{Entry, State};
use crate::list::inspect::{self, Listing};
use crate::list::output;
use crate::lock;
use crate::lock::check::Availability;
use crate::notice::Notice;
use crate::options::LockOptions;
use crate::outcome::Outcome;
use crate::record::others;
use crate::report::subject::Subject;
use crate::report::{self, messages};
use crate::sys::SingleThreaded;
use crate::time::Moment;

pub fn list(
    key: Option<KeySpec>,
    json: bool,
    all: bool,
    connection: &ConnectionOptions,
    single_threaded: SingleThreaded,
) -> Result<ExitStatus, Fatal> {
    let Listing {
        database,
        location,
        entries,
        ..
    } = ask(connection, single_threaded, |dial| {
        let mut listing = inspect::list(dial, key.clone())?;
        others::note_waits(&mut listing)?;
        Ok(listing)
    })?;
    let (shown, elsewhere): (Vec<Entry>, Vec<Entry>) = entries
        .into_iter()
        .partition(|entry| all || entry.database.as_ref() == Some(&database));
    let status = finish_printing(output::printout(&shown, json, all).print())?;
    if shown.is_empty() && !json {
        let what = key.as_ref().map_or("no advisory locks".into(), |key| {
            format!("nobody holds {key}")
        });
        let scope = if all { "any database beside " } else { "" };
        report::warn(format_args!("{what} in {scope}{location}"));
    }
    let held = elsewhere.iter().filter(|entry| entry.state == State::Held);
    let mut databases: Vec<&str> = held.filter_map(|entry| entry.database.as_deref()).collect();
    databases.dedup();
    if let Some(key) = key
        && !databases.is_empty()
    {
        report::warn(format_args!(
            "{key} is held in database {}, where it is another lock; see --list --all or --lock-db",
            databases.join(" and ")
        ));
    }
    Ok(status)
}

pub fn print_key(
    spec: KeySpec,
    connection: &ConnectionOptions,
    single_threaded: SingleThreaded,
) -> Result<ExitStatus, Fatal> {
    let key = match spec.known() {
        Some(key) => key,
        None => ask(connection, single_threaded, |dial| {
            inspect::resolve(dial, spec.clone())
        })?,
    };
    print(format!("{key}\n"))
}

pub fn check(
    options: LockOptions,
    connection: &ConnectionOptions,
    single_threaded: SingleThreaded,
) -> Result<ExitStatus, Fatal> {
    let settings = connect_settings(connection, single_threaded)?;
    let invocation = run::invocation(options, &settings, "pglock", Pid::this())?;
    match retrying(connection, || {
        lock::check::check(
            &invocation,
            Dial::new(
                &settings,
                &invocation.application,
                &messages::show_connecting,
            ),
        )
    })? {
        Availability::Free => Ok(status::code(0)),
        Availability::Busy { location, blocker } => {
            let subject = Subject::new(&invocation.options);
            messages::show(
                &subject,
                &Notice::Busy {
                    location,
                    blocker: Some(blocker),
                    timed_out: false,
                },
            );
            Ok(status::of(Outcome::Busy, invocation.options.busy_status))
        }
    }
}

fn connect_settings(
    connection: &ConnectionOptions,
    single_threaded: SingleThreaded,
) -> Result<Settings, Fatal> {
    let settings = super::settings::read(connection, &single_threaded)?;
    single_threaded.allow_threads();
    Ok(settings)
}

pub fn ask<T>(
    connection: &ConnectionOptions,
    single_threaded: SingleThreaded,
    question: impl Fn(Dial<'_>) -> Result<T, DbError>,
) -> Result<T, Fatal> {
    let settings = connect_settings(connection, single_threaded)?;
    let run = RunId(super::settings::random()?);
    let application = run::application("pglock", Pid::this(), None, run);
    Ok(retrying(connection, || {
        question(Dial::new(
            &settings,
            &application,
            &messages::show_connecting,
        ))
    })?)
}

/// `--connect-wait`.
fn retrying<T>(
    connection: &ConnectionOptions,
    attempt: impl Fn() -> Result<T, DbError>,
) -> Result<T, DbError> {
    let until = Moment::after(connection.connect_wait.unwrap_or_default());
    loop {
        match attempt() {
            Err(error) if error.kind.is_transient() && !until.has_passed() => {
                std::thread::sleep(until.remaining().min(Duration::from_millis(250)));
            }
            result => return result,
        }
    }
}
