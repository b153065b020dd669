//! What `--list` prints: a table for people, JSON for programs.

use std::borrow::Cow;

use serde::Serialize;

use super::entry::{Entry, State};
use crate::duration::brief;
use crate::key::derived::LockMode;
use crate::table::Printout;

const HEADINGS: [&str; 11] = [
    "DATABASE", "KEY", "MODE", "STATE", "HOST", "PROGRAM", "PID", "USER", "BACKEND", "AGE",
    "MESSAGE",
];

/// The fields are documented, and scripts rely on them.
#[derive(Serialize)]
struct Fields<'a> {
    key: String,
    name: Option<&'a str>,
    database: Option<&'a str>,
    mode: &'static str,
    state: &'static str,
    position: Option<usize>,
    slot: Option<u32>,
    pglock: bool,
    host: Option<&'a str>,
    program: Option<&'a str>,
    pid: Option<u32>,
    user: Option<&'a str>,
    backend_pid: Option<i32>,
    application_name: Option<&'a str>,
    age_seconds: Option<u64>,
    held_seconds: Option<u64>,
    waits_for: Option<&'a str>,
    message: Option<String>,
    query: Option<&'a str>,
}

fn records(entries: &[Entry]) -> impl Iterator<Item = Fields<'_>> {
    let groups = entries.chunk_by(|left, right| {
        (left.key, &left.database, left.state == State::Held)
            == (right.key, &right.database, right.state == State::Held)
    });
    groups
        .flat_map(|group| group.iter().zip(1..))
        .map(|(entry, position)| {
            let (identity, activity) = (entry.identity(), &entry.activity);
            let is_held = entry.state == State::Held;
            Fields {
                key: entry.key.to_string(),
                name: entry.name.as_deref(),
                database: entry.database.as_deref(),
                mode: if entry.mode == LockMode::Exclusive {
                    "exclusive"
                } else {
                    "shared"
                },
                state: if is_held { "held" } else { "waiting" },
                position: (!is_held).then_some(position),
                slot: entry.slot,
                pglock: identity.is_some(),
                host: identity.map(|who| who.host).or(activity.client.as_deref()),
                program: identity
                    .map(|who| who.program)
                    .or(activity.application.as_deref()),
                pid: identity.map(|who| who.pid),
                user: activity.user.as_deref(),
                backend_pid: entry.backend,
                application_name: activity.application.as_deref(),
                age_seconds: activity.age.map(|age| age.as_secs()),
                held_seconds: entry.held.map(|held| held.as_secs()),
                waits_for: entry.waits_for.as_deref(),
                message: entry.message(),
                query: activity.query.as_deref().filter(|_| identity.is_none()),
            }
        })
}

pub fn printout(entries: &[Entry], as_json: bool, with_database: bool) -> Printout {
    let first = usize::from(!with_database);
    let mut printout = Printout::new(&HEADINGS[first..], as_json);
    for (record, entry) in records(entries).zip(entries) {
        let query = record
            .query
            .map(|query| query.split_whitespace().collect::<Vec<_>>().join(" "));
        let wait = record
            .waits_for
            .map(|run| format!("job not started; waits for {run}"));
        let slot = record.slot.map(|slot| format!("slot {slot}"));
        let cells = [
            record.database.map(Cow::from),
            Some(record.name.unwrap_or(&record.key).into()),
            Some(slot.as_deref().unwrap_or(record.mode).into()),
            Some(record.waits_for.map_or(record.state, |_| "starting").into()),
            record.host.map(Cow::from),
            record.program.map(Cow::from),
            record.pid.map(|pid| pid.to_string().into()),
            record.user.map(Cow::from),
            record.backend_pid.map(|pid| pid.to_string().into()),
            entry.age().map(|age| brief(age).into()),
            wait.or(entry.message()).or(query).map(Cow::from),
        ];
        printout.add(&record, &cells[first..]);
    }
    printout
}
