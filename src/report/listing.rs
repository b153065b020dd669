//! What `--list` prints: a table for people, JSON for programs.

use std::io::stdout;

use serde::Serialize;
use unicode_width::UnicodeWidthStr;

use crate::model::duration::brief;
use crate::model::key::derived::LockMode;
use crate::model::listing::{Entry, State};
use crate::model::text::{fit, fit_host, is_control, printable};

const HEADINGS: [&str; 11] = [
    "DATABASE", "KEY", "MODE", "STATE", "HOST", "PROGRAM", "PID", "USER", "BACKEND", "AGE",
    "MESSAGE",
];
/// The columns that may be cut to fit a terminal, down to the width of their headings.
const ELASTIC: [&str; 5] = ["DATABASE", "HOST", "PROGRAM", "USER", "MESSAGE"];

/// The fields are documented, and scripts rely on them.
#[derive(Serialize)]
struct Record<'a> {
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
    message: Option<String>,
    query: Option<&'a str>,
}

fn records(entries: &[Entry]) -> impl Iterator<Item = Record<'_>> {
    let groups = entries.chunk_by(|left, right| {
        (left.key, &left.database, left.state == State::Held)
            == (right.key, &right.database, right.state == State::Held)
    });
    groups.flat_map(|group| group.iter().zip(1..)).map(|(entry, position)| {
        let (identity, is_held, activity) =
            (entry.identity(), entry.state == State::Held, &entry.activity);
        Record {
            key: entry.key.to_string(),
            name: entry.name.as_deref(),
            database: entry.database.as_deref(),
            mode: if entry.mode == LockMode::Exclusive { "exclusive" } else { "shared" },
            state: if is_held { "held" } else { "waiting" },
            position: (!is_held).then_some(position),
            slot: entry.slot,
            pglock: identity.is_some(),
            host: identity.as_ref().map(|who| who.host).or(activity.client.as_deref()),
            program: identity.as_ref().map(|who| who.program).or(activity.application.as_deref()),
            pid: identity.as_ref().map(|who| who.pid),
            user: activity.user.as_deref(),
            backend_pid: entry.backend,
            application_name: activity.application.as_deref(),
            age_seconds: activity.age.map(|age| age.as_secs()),
            held_seconds: entry.held.map(|held| held.as_secs()),
            message: entry.message(),
            query: activity.query.as_deref().filter(|_| identity.is_none()),
        }
    })
}

pub fn json(entries: &[Entry]) -> serde_json::Result<String> {
    Ok(escape_controls(&serde_json::to_string_pretty(&records(entries).collect::<Vec<_>>())?)
        + "\n")
}

/// JSON itself escapes only the control characters below space.
pub(super) fn escape_controls(json: &str) -> String {
    let escape = |c: char| match c != '\n' && is_control(c) {
        true => format!("\\u{:04x}", u32::from(c)),
        false => c.to_string(),
    };
    json.chars().map(escape).collect()
}

/// At a terminal, fits the table into its width as far as cutting text can.
pub fn table(entries: &[Entry], with_database: bool) -> String {
    let first = usize::from(!with_database);
    let headings = &HEADINGS[first..];
    let rows = records(entries).zip(entries).map(|(record, entry)| {
        let query =
            record.query.map(|query| query.split_whitespace().collect::<Vec<_>>().join(" "));
        let cells = [
            record.database.map(str::to_owned),
            Some(record.name.map_or(record.key, str::to_owned)),
            Some(record.slot.map_or(record.mode.into(), |slot| format!("slot {slot}"))),
            Some(record.state.into()),
            record.host.map(str::to_owned),
            record.program.map(str::to_owned),
            record.pid.map(|pid| pid.to_string()),
            record.user.map(str::to_owned),
            record.backend_pid.map(|pid| pid.to_string()),
            entry.age().map(brief),
            record.message.or(query),
        ];
        cells.into_iter().skip(first).map(|cell| printable(&cell.unwrap_or_default())).collect()
    });
    let rows: Vec<Vec<String>> =
        [headings.iter().map(|&it| it.to_owned()).collect()].into_iter().chain(rows).collect();

    let widest_cell = |column: usize| rows.iter().map(|row| row[column].width()).max().unwrap_or(0);
    let mut widths: Vec<usize> = (0..headings.len()).map(widest_cell).collect();
    let total =
        |widths: &[usize], gap: usize| widths.iter().sum::<usize>() + (widths.len() - 1) * gap;
    let width =
        terminal_size::terminal_size_of(stdout()).map_or(usize::MAX, |(width, _)| width.0.into());
    let gap = if total(&widths, 2) <= width { 2 } else { 1 };
    while total(&widths, gap) > width {
        let can_shrink = |&column: &usize| {
            ELASTIC.contains(&headings[column]) && widths[column] > headings[column].len()
        };
        match (0..headings.len()).filter(can_shrink).max_by_key(|&column| widths[column]) {
            Some(widest) => widths[widest] -= 1,
            None => break,
        }
    }

    let line = |row: &Vec<String>| {
        let cells = row.iter().zip(&widths).zip(headings).map(|((cell, &width), &heading)| {
            let cell =
                if heading == "HOST" { fit_host(cell, width, '…') } else { fit(cell, width) };
            let padding = " ".repeat(width + gap - cell.width().min(width));
            cell + &padding
        });
        cells.collect::<String>().trim_end().to_owned() + "\n"
    };
    rows.iter().map(line).collect()
}
