//! `pglock -u`: asking the caller's own holder to let go. It needs no server.

use std::process::ExitStatus;

use anyhow::Context;
use nix::unistd::Pid;

use super::status::Fatal;
use crate::cli::ConnectionOptions;
use crate::connecting::Settings;
use crate::job::NO_UNIX_SOCKET;
use crate::job::tree::ancestry;
use crate::key::spec::KeySpec;
use crate::nest::client::{self, ControlClient};
use crate::nest::protocol::Relation;
use crate::outcome::{Outcome, code};
use crate::{report, sys};

pub fn run(
    key: &KeySpec,
    pid: Option<Pid>,
    connection: &ConnectionOptions,
) -> Result<ExitStatus, Fatal> {
    sys::nonblocking_unix_socket().context(NO_UNIX_SOCKET)?;
    let typed = key.canonical();
    let has_key = |holder: &ControlClient| {
        holder
            .info
            .keys
            .iter()
            .any(|held| Some(held.key) == key.known())
            || holder
                .info
                .hold
                .as_ref()
                .is_some_and(|hold| hold.typed.contains(&typed))
    };
    let owners: Vec<Pid> = match pid {
        Some(pid) => vec![pid],
        // A shell may exec its last command, which makes us the script.
        None => ancestry(Pid::this()).map(|ancestor| ancestor.pid).collect(),
    };
    // The nearest owner's, so that a script under its caller's hold undoes only its own.
    let nearest = owners
        .into_iter()
        .map(client::holders_for)
        .find_map(|mut holders| {
            holders.retain(|holder| {
                has_key(holder) && (pid.is_some() || holder.relation != Relation::SameUser)
            });
            (!holders.is_empty()).then_some(holders)
        });
    let Some(holders) =
        nearest.filter(|holders| holders.iter().all(|holder| holder.info.hold.is_some()))
    else {
        return Err(Fatal::usage(format_args!(
            "this script does not hold {key}; -u releases only what its own --hold took"
        )));
    };

    let holders = in_one_database(holders, connection).map_err(|locations| {
        Fatal::usage(format_args!(
            "this script holds {key} in {}; give -u the connection options of that --hold",
            locations.join(" and ")
        ))
    })?;
    // Holding a key twice nests the second hold in the first, which waits for it to end.
    for holder in &holders {
        holder.ask_to_unlock();
    }
    if !holders.into_iter().all(ControlClient::await_unlock) {
        return Err(Fatal::new(
            Outcome::Lost,
            format_args!("{key} was lost before it could be released"),
        ));
    }
    report::step(format_args!("released {key}"));
    Ok(code(0))
}

/// Picks the holds that the connection settings mean, or lists the locations to choose from.
fn in_one_database(
    mut holders: Vec<ControlClient>,
    connection: &ConnectionOptions,
) -> Result<Vec<ControlClient>, Vec<String>> {
    let location =
        |holder: &ControlClient| holder.info.hold.as_ref().map(|hold| hold.location.clone());
    let meant = Settings::resolve(&connection.flags)
        .ok()
        .map(|settings| settings.location());
    let mut locations: Vec<String> = holders.iter().filter_map(location).collect();
    locations.sort();
    locations.dedup();
    if meant
        .as_ref()
        .is_some_and(|meant| locations.contains(meant))
    {
        holders.retain(|holder| location(holder) == meant);
    } else if locations.len() > 1 || connection.is_on_command_line {
        return Err(locations);
    }
    Ok(holders)
}
