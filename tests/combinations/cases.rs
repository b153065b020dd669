//! Which combinations there are, and which of them a run takes.

use std::collections::HashSet;

use nix::unistd::Uid;

use super::events::Event;
use super::jobs::Job;
use super::setups::Setup;

/// Faults that take more than a pair of values to show. Every run of all pairs has these.
const KNOWN: [&str; 7] = [
    "Shell,PgBouncer,OneRole,NoTerminal,Failure",
    "Shell,RemoteProxy,OneRole,NoTerminal,Failure",
    "Hold,Terminal,Silence",
    "HoldThreads,Terminal,Restart",
    "Replication,Tcp,Restart",
    "Migration,Socket,OneRole,Failure",
    "Shell,Proxy,TwoRoles,NoTerminal,Signal",
];

#[derive(Clone, Copy, Debug)]
pub struct Case {
    pub job: Job,
    pub setup: Setup,
    pub event: Event,
}

impl Case {
    fn values(self) -> [String; 6] {
        [
            format!("{:?}", self.job),
            format!("{:?}", self.setup.route),
            format!("{:?}", self.setup.record),
            format!("{:?}", self.setup.roles),
            format!("{:?}", self.setup.input),
            format!("{:?}", self.event),
        ]
    }

    pub fn name(self) -> String {
        self.values().join(",")
    }

    /// Whether it has each of these values, which commas separate.
    pub fn has(self, values: &str) -> bool {
        let own = self.values();
        values.split(',').all(|value| own.contains(&value.into()))
    }

    fn pairs(self) -> Vec<String> {
        let values = self.values();
        let mut pairs = Vec::new();
        for (index, second) in values.iter().enumerate() {
            for first in &values[..index] {
                pairs.push(format!("{first},{second}"));
            }
        }
        pairs
    }

    fn why_impossible(self) -> Option<&'static str> {
        if self.job.uses_hold() && self.event == Event::MaxRuntime {
            Some("--hold takes no --max-runtime")
        } else if self.job == Job::Runuser && !Uid::effective().is_root() {
            Some("only root may use runuser")
        } else if self.has("Script,Terminal,Signal") && self.setup.route.is_pooled() {
            Some("script(1) kills psql in its cancel request, which crashes PgBouncer 1.18")
        } else {
            None
        }
    }
}

/// Every case that can exist, in an order that depends on the seed. It prints what it leaves out.
pub fn possible(seed: u64) -> Vec<Case> {
    let (mut cases, mut reasons) = (Vec::new(), HashSet::new());
    for job in Job::ALL {
        for setup in Setup::all() {
            for event in Event::ALL {
                let case = Case { job, setup, event };
                match case.why_impossible() {
                    None => cases.push(case),
                    Some(reason) if reasons.insert(reason) => println!("left out: {reason}"),
                    Some(_) => {}
                }
            }
        }
    }
    fastrand::Rng::with_seed(seed).shuffle(&mut cases);
    cases
}

/// Few cases, among which is every pair of values that `cases` has.
pub fn covering_all_pairs(cases: &[Case]) -> Vec<Case> {
    let (mut chosen, mut covered) = (Vec::new(), HashSet::new());
    for values in KNOWN {
        let case = *cases.iter().find(|case| case.has(values)).unwrap();
        covered.extend(case.pairs());
        chosen.push(case);
    }
    let pairs: Vec<Vec<String>> = cases.iter().map(|case| case.pairs()).collect();
    // Those that add the most pairs come first.
    for wanted in (1..=pairs[0].len()).rev() {
        for (case, pairs) in cases.iter().zip(&pairs) {
            if pairs.iter().filter(|it| !covered.contains(*it)).count() >= wanted {
                covered.extend(pairs.iter().cloned());
                chosen.push(*case);
            }
        }
    }
    chosen
}

#[test]
fn few_cases_have_every_pair_of_values() {
    let all = possible(1);
    let chosen = covering_all_pairs(&all);
    let pairs = |cases: &[Case]| -> HashSet<String> {
        cases.iter().flat_map(|case| case.pairs()).collect()
    };
    assert_eq!(pairs(&chosen), pairs(&all));
    assert!(chosen.len() < 120, "{}", chosen.len());
}
