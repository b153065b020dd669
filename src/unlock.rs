//! `pglock -u`: asking the caller's own keeper to let go. It needs no server.

use nix::unistd::Pid;

use crate::connect::{Flags, Settings};
use crate::door::{self, Relation, Visit};
use crate::exit::{Exit, Failure};
use crate::key::Spec;
use crate::process::tree::ancestry;
use crate::say;

/// The same for every way of typing a key, as far as that can be told without a server.
pub fn spelling(key: &Spec) -> String {
    key.known().map_or_else(|| key.to_string(), |key| key.to_string())
}

pub fn run(key: &Spec, pid: Option<Pid>, flags: &Flags) -> Result<Exit, Failure> {
    let typed = spelling(key);
    let has_key = |visit: &Visit| {
        visit.sign.holdings.iter().any(|holding| Some(holding.key) == key.known())
            || visit.sign.hold.as_ref().is_some_and(|hold| hold.typed.contains(&typed))
    };
    let owners: Vec<Pid> = match pid {
        Some(pid) => vec![pid],
        // A shell may exec its last command, which makes us the script.
        None => ancestry(Pid::this()).map(|ancestor| ancestor.pid).collect(),
    };
    // The nearest owner's, so that a script under its caller's hold undoes only its own.
    let nearest = owners.into_iter().map(door::visit).find_map(|mut visits| {
        visits.retain(|visit| {
            has_key(visit) && (pid.is_some() || visit.relation != Relation::SameUser)
        });
        (!visits.is_empty()).then_some(visits)
    });
    let Some(visits) =
        nearest.filter(|visits| visits.iter().all(|visit| visit.sign.hold.is_some()))
    else {
        return Err(Exit::USAGE.because(format_args!(
            "this script does not hold {key}; -u releases only what its own --hold took"
        )));
    };

    let visits = in_one_database(visits, flags).map_err(|places| {
        Exit::USAGE.because(format_args!(
            "this script holds {key} in {}; give -u the connection options of that --hold",
            places.join(" and ")
        ))
    })?;
    // Holding a key twice nests the second hold in the first, which waits for it to end.
    visits.iter().for_each(Visit::ask_to_unlock);
    if !visits.into_iter().all(Visit::await_unlock) {
        return Err(
            Exit::LOCK_LOST.because(format_args!("{key} was lost before it could be released"))
        );
    }
    say::step(format_args!("released {key}"));
    Ok(Exit::SUCCESS)
}

/// Picks the holds that the connection settings mean, or lists the places to choose from.
fn in_one_database(mut visits: Vec<Visit>, flags: &Flags) -> Result<Vec<Visit>, Vec<String>> {
    let place = |visit: &Visit| visit.sign.hold.as_ref().map(|hold| hold.place.clone());
    let meant = Settings::resolve(flags).ok().map(|settings| settings.place());
    let mut places: Vec<String> = visits.iter().filter_map(place).collect();
    places.sort();
    places.dedup();
    if meant.as_ref().is_some_and(|meant| places.contains(meant)) {
        visits.retain(|visit| place(visit) == meant);
    } else if places.len() > 1 || *flags != Flags::default() {
        return Err(places);
    }
    Ok(visits)
}
