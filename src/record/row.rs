//! The rows of `pglock.runs`, and what they mean for a run that is about to start.

use std::time::Duration;

use serde::Serialize;

use crate::invocation::RunId;
use crate::key::Key;
use crate::key::derived::LockMode;
use crate::key::set::LockSet;
use crate::list::entry::{Entry, State};

/// A row with no end, which nobody has waited out. Its job may be running.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Unfinished {
    pub run: RunId,
    pub key: Key,
    pub shared: bool,
    pub slot: Option<u32>,
    /// Its job is dead this long after its pglock last had the key.
    pub lease: Duration,
    /// Its program, host and start, for a message.
    pub description: String,
}

impl Unfinished {
    /// Whether this client is the run's pglock.
    pub fn is_held_by(&self, client: &Entry) -> bool {
        client.has_mark(&self.run.mark())
    }

    pub fn is_in_slot_of(&self, held: &LockSet) -> bool {
        held.slots
            .is_some_and(|slots| slots.key == self.key && Some(slots.first) == self.slot)
    }

    /// Whether its locks and these would exclude each other.
    pub fn conflicts_with(&self, held: &LockSet) -> bool {
        // Safeguard: two runs in one slot conflict, although both share the key.
        if self.is_in_slot_of(held) {
            return true;
        }
        held.keys.contains(&self.key) && !(held.shared && self.shared)
    }
}

/// The run that this holder waits for before it starts its job, if the record shows one: the holder
/// has no row, and the run's pglock is not among `holders`.
pub fn awaited_by<'a>(
    holder: &Entry,
    holders: &[Entry],
    runs: &'a [Unfinished],
) -> Option<&'a Unfinished> {
    let has_started = holder.message().is_some()
        || holder.has_timestamp
        || runs.iter().any(|run| run.is_held_by(holder));
    if holder.state != State::Held || holder.identity().is_none() || has_started {
        return None;
    }
    runs.iter().find(|run| {
        let conflicts = holder.mode == LockMode::Exclusive
            || !run.shared
            || (run.slot.is_some() && run.slot == holder.slot);
        run.key == holder.key && conflicts && !holders.iter().any(|it| run.is_held_by(it))
    })
}

/// How a run ended, in the words of `--log`. In the record, `error` means that no job started, and
/// `evicted` is told from `lost`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Ending {
    pub outcome: &'static str,
    /// That of a script under `--hold` is not known.
    pub status: Option<i32>,
}

/// A row, as `--history` and `--once` read it. The fields are documented, and scripts rely on them.
#[derive(Clone, Debug, Default, Serialize)]
pub struct PastRun {
    #[serde(skip)]
    pub run: RunId,
    /// How long ago it started, by the server's clock.
    #[serde(skip)]
    pub age: Duration,
    /// For `--status`, if its ID counts as a period: the same for that period's first run.
    #[serde(skip)]
    pub period_age: Option<Duration>,
    pub key: String,
    pub name: Option<String>,
    pub once: Option<String>,
    pub mode: String,
    pub slot: Option<u32>,
    pub host: Option<String>,
    pub pid: Option<u32>,
    pub program: Option<String>,
    pub user: String,
    /// In RFC 3339 and UTC.
    pub started: String,
    pub ran_seconds: Option<f64>,
    /// Also `running`, or `unconfirmed` for a run with no end whose pglock does not have the key.
    pub outcome: String,
    pub status: Option<i32>,
}

impl PastRun {
    pub fn has_period(&self) -> bool {
        self.period_age.is_some()
    }

    pub fn has_succeeded(&self) -> bool {
        self.outcome == "ran" && self.status == Some(0)
    }

    /// Whether the command ended by itself, and not with 0.
    pub fn has_failed(&self) -> bool {
        self.outcome == "ran" && self.status.is_some_and(|status| status != 0)
    }
}

/// What the runs with one ID say of another.
#[derive(Debug)]
pub enum Precedent<'a> {
    None,
    Running(&'a PastRun),
    Succeeded(&'a PastRun),
    Failed(&'a PastRun),
}

/// `runs` has the newest first. With `retry`, a failure does not count.
pub fn precedent(runs: &[PastRun], retry: bool) -> Precedent<'_> {
    if let Some(run) = runs.iter().find(|run| run.has_succeeded()) {
        return Precedent::Succeeded(run);
    }
    if let Some(run) = runs.iter().find(|run| run.outcome == "running") {
        return Precedent::Running(run);
    }
    match runs.iter().find(|run| run.outcome != "error") {
        Some(run) if !retry => Precedent::Failed(run),
        _ => Precedent::None,
    }
}

/// What a winner has to know of the record.
#[derive(Clone, Debug, Default)]
pub struct Reading {
    pub unfinished: Vec<Unfinished>,
    /// How long ago the record was made, if that was asked.
    pub age: Option<Duration>,
}
