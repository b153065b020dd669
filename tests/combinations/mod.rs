//! Kinds of job, set-ups and events in combination, before these judges: no overlap, no change to a
//! job that kept its lock, no hole in a stopped job's output, no wait for others after an ordinary
//! job, and no harm to the server or its other clients.
//!
//! By default every pair of values is run once.
//!
//! | Variable | Effect |
//! |---|---|
//! | `COMBINATIONS=N` | Run N random cases instead |
//! | `COMBINATIONS_SEED=N` | Choose other cases |
//! | `COMBINATIONS_WITH=Script,Silence` | Choose among the cases that have these values |
//! | `COMBINATIONS_BINARY=FILE` | Test this pglock, such as an older release |

mod cases;
mod events;
mod holder;
mod jobs;
mod judges;
mod others;
mod run;
mod setups;

use std::env;
use std::panic::catch_unwind;
use std::path::Path;
use std::sync::Mutex;
use std::time::{Duration, Instant};

use crate::support::*;
use cases::Case;
use setups::Site;

/// Cases mostly wait.
const CASES_AT_ONCE: usize = 8;

/// Whether `condition` came true within `span`.
fn watch_for(span: Duration, mut condition: impl FnMut() -> bool) -> bool {
    let began = Instant::now();
    while !condition() {
        if began.elapsed() > span {
            return false;
        }
        std::thread::sleep(Duration::from_millis(10));
    }
    true
}

/// Like [`until`], but it fails one case and not the test.
fn wait_for(what: &str, condition: impl FnMut() -> bool) -> Result<(), String> {
    if watch_for(PATIENCE, condition) {
        Ok(())
    } else {
        Err(format!("gave up waiting for: {what}"))
    }
}

#[derive(Default)]
struct Verdict {
    faults: Vec<String>,
    /// The stated limit by which the job's statement did outlive its lock.
    limit: Option<&'static str>,
    stderr: String,
}

fn judge(case: Case, binary: &Path) -> Verdict {
    let site = Site::start(case.setup, binary);
    let seen = run::observe(&site, case);
    let mut verdict = Verdict {
        stderr: site.shell.read("stderr"),
        ..Verdict::default()
    };
    drop(site);
    match seen {
        Ok(seen) => {
            verdict.faults = [
                judges::overlaps(case, &seen),
                judges::changes_to_the_job(case, &seen, |event| run::without_pglock(case, event)),
                judges::holes(case, &seen),
                judges::delays(&seen),
                judges::harm_to_others(&seen),
            ]
            .concat();
            if seen.statements_left > 0 {
                verdict.limit = judges::limit_on_sql(case);
            }
        }
        Err(error) => verdict.faults.push(error),
    }
    verdict
}

fn report(case: Case, verdict: &Verdict) {
    let name = case.name();
    if let Some(limit) = verdict.limit {
        println!("{name}: its statement outlived the lock, by a stated limit: {limit}");
    }
    if verdict.faults.is_empty() {
        return;
    }
    let mut text = format!("FAILED {name}: {}\n", verdict.faults.join("; "));
    for line in verdict.stderr.lines() {
        text += &format!("    {line}\n");
    }
    text += "  Repeat it with: ";
    if let Ok(binary) = env::var("COMBINATIONS_BINARY") {
        text += &format!("COMBINATIONS_BINARY={binary} ");
    }
    println!("{text}COMBINATIONS_WITH={name} scripts/test --all --test behaviour combinations");
}

fn chosen_cases(seed: u64) -> Vec<Case> {
    let mut cases = cases::possible(seed);
    let values = env::var("COMBINATIONS_WITH");
    if let Ok(values) = &values {
        cases.retain(|case| case.has(values));
    }
    match env::var("COMBINATIONS") {
        Ok(count) => {
            let count = count.parse().unwrap();
            cases.into_iter().cycle().take(count).collect()
        }
        Err(_) if values.is_ok() => cases,
        Err(_) => cases::covering_all_pairs(&cases),
    }
}

#[test]
#[ignore = "needs PgBouncer, tmux, Python, make and script"]
fn no_job_overlaps_changes_or_harms_others() {
    let seed = env::var("COMBINATIONS_SEED").map_or(1, |seed| seed.parse().unwrap());
    let binary = env::var("COMBINATIONS_BINARY").unwrap_or(env!("CARGO_BIN_EXE_pglock").into());
    let binary = Path::new(&binary).canonicalize().unwrap();
    let cases = chosen_cases(seed);
    assert!(!cases.is_empty(), "no case has been chosen");

    let (queue, verdicts) = (Mutex::new(cases.iter()), Mutex::new(Vec::new()));
    let take = || queue.lock().unwrap().next();
    in_parallel(0..CASES_AT_ONCE, |_| {
        while let Some(&case) = take() {
            let verdict = catch_unwind(|| judge(case, &binary)).unwrap_or_else(|_| Verdict {
                faults: vec!["the test panicked".into()],
                ..Verdict::default()
            });
            report(case, &verdict);
            verdicts.lock().unwrap().push(verdict);
        }
    });

    let verdicts = verdicts.into_inner().unwrap();
    let failed = verdicts.iter().filter(|it| !it.faults.is_empty()).count();
    let limited = verdicts.iter().filter(|it| it.limit.is_some()).count();
    println!(
        "{} combinations with seed {seed}: {failed} failed, and {limited} met a stated limit",
        verdicts.len()
    );
    assert_eq!(failed, 0);
}

#[test]
fn with_no_lock_both_kinds_of_overlap_are_found() {
    let values = "Shell,Socket,NoRecord,OneRole,NoTerminal,Failure";
    let cases = cases::possible(1);
    let case = *cases.iter().find(|case| case.has(values)).unwrap();
    let faults = judge(case, &run::no_lock()).faults.join("; ");
    assert!(faults.contains("processes ran beside"), "{faults}");
    assert!(faults.contains("statement ran beside"), "{faults}");
}
