//! What `--list` prints: a table for people, JSON for programs.

use serde::Serialize;
use unicode_width::UnicodeWidthStr;

use crate::duration::brief;
use crate::key::derived::Want;
use crate::lock::list::{Entry, State};
use crate::text::{fit, printable, steers_a_terminal};

const HEADINGS: [&str; 9] =
    ["KEY", "MODE", "STATE", "HOST", "PROGRAM", "USER", "BACKEND", "AGE", "MESSAGE"];
/// The columns that may be cut to fit a terminal: host, program, user and message.
const ELASTIC: [usize; 4] = [3, 4, 5, 8];
const NARROWEST: usize = 7;

/// The fields are documented, and scripts rely on them.
#[derive(Serialize)]
struct Record<'a> {
    key: String,
    name: Option<&'a str>,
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
    message: Option<String>,
    query: Option<&'a str>,
}

fn records(entries: &[Entry]) -> impl Iterator<Item = Record<'_>> {
    let groups = entries.chunk_by(|left, right| {
        (left.key, left.state == State::Held) == (right.key, right.state == State::Held)
    });
    groups.flat_map(|group| group.iter().zip(1..)).map(|(entry, position)| {
        let (identity, is_held) = (entry.identity(), entry.state == State::Held);
        Record {
            key: entry.key.to_string(),
            name: entry.name.as_deref(),
            mode: if entry.want == Want::Exclusive { "exclusive" } else { "shared" },
            state: if is_held { "held" } else { "waiting" },
            position: (!is_held).then_some(position),
            slot: entry.slot,
            pglock: identity.is_some(),
            host: identity.as_ref().map(|who| who.host).or(entry.client.as_deref()),
            program: identity.as_ref().map(|who| who.program).or(entry.application.as_deref()),
            pid: identity.as_ref().map(|who| who.pid),
            user: entry.user.as_deref(),
            backend_pid: entry.backend,
            application_name: entry.application.as_deref(),
            age_seconds: entry.age.map(|age| age.as_secs()),
            message: entry.message(),
            query: entry.query.as_deref().filter(|_| identity.is_none()),
        }
    })
}

pub fn json(entries: &[Entry]) -> serde_json::Result<String> {
    let json = serde_json::to_string_pretty(&records(entries).collect::<Vec<_>>())?;
    // JSON itself escapes only the control characters below space.
    let escape = |c: char| match c != '\n' && steers_a_terminal(c) {
        true => format!("\\u{:04x}", u32::from(c)),
        false => c.to_string(),
    };
    Ok(json.chars().map(escape).collect::<String>() + "\n")
}

/// Fits the table into `width` columns, if one is given, as far as cutting text can.
pub fn table(entries: &[Entry], width: Option<usize>) -> String {
    let rows = records(entries).map(|record| {
        let query =
            record.query.map(|query| query.split_whitespace().collect::<Vec<_>>().join(" "));
        let cells = [
            Some(record.name.map_or(record.key, str::to_owned)),
            Some(record.slot.map_or(record.mode.into(), |slot| format!("slot {slot}"))),
            Some(record.state.into()),
            record.host.map(str::to_owned),
            record.program.map(str::to_owned),
            record.user.map(str::to_owned),
            record.backend_pid.map(|pid| pid.to_string()),
            record.age_seconds.map(|age| brief(std::time::Duration::from_secs(age))),
            record.message.or(query),
        ];
        cells.map(|cell| printable(&cell.unwrap_or_default()))
    });
    let rows: Vec<[String; 9]> = [HEADINGS.map(str::to_owned)].into_iter().chain(rows).collect();

    let mut widths: [usize; 9] =
        std::array::from_fn(|column| rows.iter().map(|row| row[column].width()).max().unwrap_or(0));
    let total = |widths: &[usize; 9], gap: usize| widths.iter().sum::<usize>() + 8 * gap;
    let width = width.unwrap_or(usize::MAX);
    let gap = if total(&widths, 2) <= width { 2 } else { 1 };
    while total(&widths, gap) > width {
        match ELASTIC.into_iter().max_by_key(|&column| widths[column]) {
            Some(widest) if widths[widest] > NARROWEST => widths[widest] -= 1,
            _ => break,
        }
    }

    let line = |row: &[String; 9]| {
        let cells = row.iter().zip(widths).map(|(cell, width)| {
            let cell = fit(cell, width);
            let padding = " ".repeat(width + gap - cell.width().min(width));
            cell + &padding
        });
        cells.collect::<String>().trim_end().to_owned() + "\n"
    };
    rows.iter().map(line).collect()
}
