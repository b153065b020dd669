//! The judges. They read only what a run has seen, so they do not care where its server and
//! its jobs were.

use super::cases::Case;
use super::events::{Event, Outage};
use super::jobs::Job;
use super::setups::{Input, Roles};

/// What the job's caller got.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Ending {
    pub status: i32,
    pub stdout: String,
    /// Without pglock's own lines.
    pub stderr: String,
}

#[derive(Debug)]
pub struct Seen {
    pub ending: Ending,
    /// Who wrote to the log, in order. The job is A, and the next job is B.
    pub turns: String,
    /// What came through the job's pipeline, if it has one.
    pub piped: String,
    /// How many of the job's statements were running when the next job started.
    pub statements_left: u32,
    pub outage: Outage,
    /// Whether an ordinary job kept its lock until the other clients' statements had ended.
    pub has_waited_for_others: bool,
    pub errors_of_others: Vec<String>,
}

/// Whether the command ends with a status of its own, and pglock gets no signal. script(1) takes
/// the keyboard, so a Ctrl-C reaches only its child.
pub fn fails_by_itself(case: Case) -> bool {
    let is_ctrl_c = case.event == Event::Signal && case.setup.input == Input::Terminal;
    case.event == Event::Failure || (is_ctrl_c && case.job == Job::Script)
}

/// The limit in docs/limits.md, if there is one, by which the job's SQL may outlive its lock.
pub fn limit_on_sql(case: Case) -> Option<&'static str> {
    let is_ctrl_c = case.event == Event::Signal && case.setup.input == Input::Terminal;
    let has_ordinary_end =
        case.event == Event::Failure || (case.job.uses_hold() && case.event == Event::Signal);
    if case.job.uses_hold() && is_ctrl_c {
        Some("--hold frees the lock when the script ends, even if its children live on")
    } else if has_ordinary_end && case.setup.route.is_pooled() {
        Some("after an ordinary status, a statement behind a pooler is not looked for")
    } else if fails_by_itself(case)
        && case.setup.route.is_pooled()
        && case.setup.roles == Roles::TwoRoles
    {
        Some("after a job's own end, another role's statement behind a pooler is not found")
    } else {
        None
    }
}

pub fn overlaps(case: Case, seen: &Seen) -> Vec<String> {
    let mut faults = Vec::new();
    if seen.turns.contains("B A") {
        faults.push("the job's processes ran beside the next job".into());
    }
    if seen.outage.job_worked_on {
        faults.push("the job worked on during its pause".into());
    }
    if seen.statements_left > 0 && limit_on_sql(case).is_none() {
        faults.push("the job's statement ran beside the next job".into());
    }
    faults
}

/// `without_pglock` runs the job alone, and is given the event that the job itself would notice.
pub fn changes_to_the_job(
    case: Case,
    seen: &Seen,
    without_pglock: impl Fn(Event) -> Ending,
) -> Vec<String> {
    let got = &seen.ending;
    let expected = match case.event {
        Event::Nothing | Event::Silence => without_pglock(Event::Nothing),
        // What make or runuser says of a dying child depends on which process ends first.
        Event::Signal | Event::Failure => Ending {
            stderr: got.stderr.clone(),
            ..without_pglock(case.event)
        },
        Event::MaxRuntime => Ending {
            status: 124,
            ..got.clone()
        },
        // The job did not keep its lock.
        Event::Restart | Event::SmartShutdown | Event::Revocation if got.status == 0 => {
            return vec!["the job lost its lock, and its status is 0".into()];
        }
        Event::Restart | Event::SmartShutdown | Event::Revocation => return Vec::new(),
    };
    // With or without pglock, make exits 2 if Ctrl-C reaches it just as it reaps a child.
    let is_makes_race = (case.job, case.event) == (Job::Make, Event::Signal)
        && [got.status, expected.status]
            .iter()
            .all(|it| [2, 130].contains(it))
        && got.stdout == expected.stdout;
    if *got == expected || is_makes_race {
        Vec::new()
    } else {
        vec![format!("the job gave {got:?}, and not {expected:?}")]
    }
}

/// Without pglock, the pipeline counts from 1. However it was stopped, it wrote a start of that.
pub fn holes(case: Case, seen: &Seen) -> Vec<String> {
    let counted: String = (1..=seen.piped.lines().count())
        .map(|n| format!("{n}\n"))
        .collect();
    let is_missing = case.job == Job::Pipeline && seen.piped.is_empty();
    if counted.starts_with(&seen.piped) && !is_missing {
        return Vec::new();
    }
    vec!["what the job's pipeline wrote is no prefix of what it writes without pglock".into()]
}

pub fn delays(seen: &Seen) -> Vec<String> {
    if seen.has_waited_for_others {
        return vec!["an ordinary job's exit waited for another client".into()];
    }
    Vec::new()
}

pub fn harm_to_others(seen: &Seen) -> Vec<String> {
    let mut faults = Vec::new();
    for error in &seen.errors_of_others {
        faults.push(format!("another client got: {error}"));
    }
    if seen.outage.shutdown_outlasted_job {
        faults.push("the server's shutdown waited for the paused job".into());
    }
    faults
}
