//! The modes that take no lock: `--list`, `--check` and `--print-key`.

use std::process::ExitStatus;

use nix::unistd::Pid;

use super::dialer::Dialer;
use super::run;
use super::status::{Fatal, finish_printing, print};
use crate::backend::startup;
use crate::key::set::LockSet;
use crate::key::spec::KeySpec;
use crate::list::entry::{Entry, State};
use crate::list::inspect::{self, LISTING_TIMEOUT, Whom};
use crate::list::{blocker, output};
use crate::nest::client;
use crate::nest::loans::Borrowed;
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
    let (entries, server) = dialer.ask_primary(key.as_ref(), |backend, keys| {
        let mut entries = inspect::list(backend, key.as_ref(), keys)?;
        others::note_waits(backend, &mut entries)?;
        Ok((entries, backend.server.clone()))
    })?;
    let (shown, elsewhere): (Vec<Entry>, Vec<Entry>) = entries
        .into_iter()
        .partition(|entry| all || entry.database.as_ref() == Some(&server.database));
    let status = finish_printing(output::printout(&shown, json, all).print())?;
    if shown.is_empty() && !json {
        let what = key.as_ref().map_or("no advisory locks".into(), |key| {
            format!("nobody holds {key}")
        });
        let scope = if all { "any database beside " } else { "" };
        report::warn(format_args!("{what} in {scope}{}", server.location));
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
        None => dialer.ask_primary(Some(&spec), |_, keys| Ok(keys[0]))?,
    };
    print(format!("{key}\n"))
}

/// Whether `-n` would get the lock. It reads `pg_locks`, and takes nothing.
pub fn check(options: LockOptions, dialer: Dialer) -> Result<ExitStatus, Fatal> {
    let settings = dialer.settings()?;
    let invocation = run::invocation(options, &settings, "pglock", Pid::this())?;
    let options = &invocation.options;
    dialer.ask_as(&settings, &invocation.application, |dial| {
        let (mut backend, keys) =
            startup::connect_resolving(dial, options.lease.ttl, &options.keys)?;
        let mut set = LockSet::new(&keys, options.sharing);
        let outers = client::outer_holders(&set.keys);
        let all = set.all_keys();
        let entries = inspect::on_keys(&mut backend, &all, Whom::Contenders, LISTING_TIMEOUT)?;
        Borrowed::default().take(&invocation, keys[0], &mut set, outers, &entries)?;
        let Some(blocker) = blocker::find(&entries, &set, backend.pid) else {
            return Ok(code(0));
        };
        let busy = Notice::Busy {
            location: backend.server.location,
            blocker: Some(blocker.named(&keys, &options.keys)),
            timed_out: false,
        };
        messages::show(&Subject::new(options), &busy);
        Ok(Outcome::Busy.status(options.busy_status))
    })
}
