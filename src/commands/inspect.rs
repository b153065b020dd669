//! The modes that take no lock: `--list`, `--check` and `--print-key`.

use std::process::ExitStatus;

use nix::unistd::Pid;

use super::dialer::Dialer;
use super::run;
use super::status::{Fatal, finish_printing, print};
use crate::connecting::Dial;
use crate::key::spec::KeySpec;
use crate::list::entry::{Entry, State};
use crate::list::inspect::{self, Listing};
use crate::list::output;
use crate::lock;
use crate::lock::check::Availability;
use crate::notice::Notice;
use crate::options::LockOptions;
use crate::outcome::{Outcome, code};
use crate::record::others;
use crate::report::subject::Subject;
use crate::report::{self, messages};

pub fn list(
    key: Option<KeySpec>,
    json: bool,
    all: bool,
    dialer: Dialer,
) -> Result<ExitStatus, Fatal> {
    let Listing {
        database,
        location,
        entries,
        ..
    } = dialer.ask(|dial| {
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

pub fn print_key(spec: KeySpec, dialer: Dialer) -> Result<ExitStatus, Fatal> {
    let key = match spec.known() {
        Some(key) => key,
        None => dialer.ask(|dial| inspect::resolve(dial, spec.clone()))?,
    };
    print(format!("{key}\n"))
}

pub fn check(options: LockOptions, dialer: Dialer) -> Result<ExitStatus, Fatal> {
    let settings = dialer.settings()?;
    let invocation = run::invocation(options, &settings, "pglock", Pid::this())?;
    let check = |dial: Dial<'_>| lock::check::check(&invocation, dial);
    match dialer.ask_as(&settings, &invocation.application, check)? {
        Availability::Free => Ok(code(0)),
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
            Ok(Outcome::Busy.status(invocation.options.busy_status))
        }
    }
}
