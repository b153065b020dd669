//! Real machines contend for one key on a model server, through random faults, in simulated time.
//!
//! `SIMULATION_SCHEDULES` sets how many schedules run, and `SIMULATION_SEED` runs one alone.

mod contender;
mod server;
mod worker;

use std::collections::BTreeMap;
use std::time::Duration;

use fastrand::Rng;
use libc::{SIGHUP, SIGINT, SIGTERM, SIGUSR1};

use super::machine::{Event, Policy, Work};
use crate::model::lease::Lease;
use crate::model::signal::Origin;
use crate::model::time::{Moment, WaitPolicy};
use contender::Contender;
use server::Server;
use worker::{Packet, Reply};

const OUTAGE: Duration = Duration::from_secs(2);
/// Faults and arrivals happen before this.
const ACTIVE_MILLIS: u64 = 12_000;
/// By then everybody has been asked to end, and has had time to.
const END: Moment = Moment(Duration::from_secs(120));

/// What a schedule is made of, which decides what is promised in it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Kind {
    /// Signals and silences, with and without `--survive`. No two jobs overlap.
    NoRevocation,
    /// Revocations of holders that hear of them. Only a newcomer in the gap may overlap.
    Revocation,
    /// Any fault, with `--survive` everywhere. No two jobs overlap.
    Surviving,
    /// Any fault and any options. No two jobs under `--survive` overlap.
    Mixed,
    /// One outage that is shorter than `--survive`. No job is stopped.
    ShortOutage,
}

/// What is due to happen. A number is a contender's.
#[derive(Clone, Debug)]
enum Happening {
    Arrive(usize),
    Timer(usize),
    /// With the run that it belongs to.
    Deliver(usize, u32, Event),
    CommandEnds(usize, u32, i32),
    DescendantsEnd(usize, u32),
    Signal(usize, i32, Origin),
    KillParent(usize),
    /// With the worker's number.
    WorkerWakes(usize, u32),
    ToServer(Packet),
    ToWorker(usize, u32, Reply),
    IdleTimeout(usize),
    Silence(usize, Duration),
    Terminate(usize),
    Restart(Duration),
}

struct World {
    kind: Kind,
    random: Rng,
    now: Moment,
    agenda: BTreeMap<(Moment, usize), Happening>,
    scheduled: usize,
    server: Server,
    contenders: Vec<Contender>,
    trace: Option<Vec<String>>,
    counts: BTreeMap<&'static str, u32>,
    violation: Option<String>,
}

fn millis(count: u64) -> Duration {
    Duration::from_millis(count)
}

impl World {
    fn new(seed: u64, with_trace: bool) -> Self {
        use Kind::*;
        let kind = [NoRevocation, Revocation, Surviving, Mixed, ShortOutage][seed as usize % 5];
        let mut world = Self {
            kind,
            random: Rng::with_seed(seed),
            now: Moment(Duration::ZERO),
            agenda: BTreeMap::new(),
            scheduled: 0,
            server: Server::default(),
            contenders: Vec::new(),
            trace: with_trace.then(Vec::new),
            counts: BTreeMap::new(),
            violation: None,
        };
        for number in 0..world.random.usize(2..=4) {
            let arrival = world.any_time(ACTIVE_MILLIS / 2);
            let contender = Contender::new(world.any_policy(arrival), world.random.u8(..5) == 0);
            world.contenders.push(contender);
            world.schedule(arrival, Happening::Arrive(number));
            world.schedule(
                millis(4 * ACTIVE_MILLIS),
                Happening::Signal(number, SIGTERM, Origin::Process),
            );
            // A newcomer in the gap after a revocation runs beside the holder. Both may then reclaim.
            if matches!(kind, Revocation | Mixed) && world.random.bool() {
                let again = arrival + world.any_time(300);
                for who in 0..number {
                    world.schedule(arrival.saturating_sub(millis(2)), Happening::Terminate(who));
                }
                world.schedule(again, Happening::Terminate(number));
            }
        }
        if matches!(kind, Surviving | Mixed) {
            let time = 2 * OUTAGE + world.any_time(ACTIVE_MILLIS / 2);
            world.revoke_and_cut_off(time, 0);
        }
        for _ in 0..if kind == ShortOutage { 1 } else { world.random.usize(..=6) } {
            let (time, fault) = (world.any_time(ACTIVE_MILLIS), world.any_fault());
            world.schedule(time, fault.clone());
            // Faults in quick succession reach the states that last only a moment.
            if kind != ShortOutage && world.random.bool() {
                let (pause, second) = (world.any_time(300), world.any_fault());
                world.schedule(time + pause, second);
            }
        }
        world
    }

    fn any_time(&mut self, most: u64) -> Duration {
        millis(self.random.u64(..=most))
    }

    fn any_policy(&mut self, arrival: Duration) -> Policy {
        let survives = match self.kind {
            Kind::Surviving | Kind::ShortOutage => true,
            Kind::Revocation => false,
            Kind::NoRevocation | Kind::Mixed => self.random.bool(),
        };
        let kill_after = Some(self.any_time(1000));
        let lease = match survives {
            true => Lease::surviving(OUTAGE, None, None, kill_after),
            false => Lease::new(Some(2 * OUTAGE), None, kill_after),
        };
        let mut sometimes = |most| (self.random.u8(..4) == 0).then(|| self.any_time(most));
        let (lock_delay, min_hold, max_runtime) =
            (sometimes(500), sometimes(3000), sometimes(4000));
        let deadline = Moment(arrival + self.any_time(8000));
        let waits = [
            WaitPolicy::NoWait,
            WaitPolicy::Until(deadline),
            WaitPolicy::Forever,
            WaitPolicy::Leader,
        ];
        Policy {
            lease: lease.unwrap(),
            wait: waits[self.random.usize(..6).min(3)],
            connect_until: None,
            lock_delay: lock_delay.unwrap_or_default(),
            min_hold: min_hold.unwrap_or_default(),
            stop_signal: (self.random.u8(..4) == 0).then_some(SIGINT),
            ignored: Vec::new(),
            work: Work::Command {
                wait_all: self.random.bool(),
                max_runtime,
                at_terminal: self.random.bool(),
            },
        }
    }

    fn any_fault(&mut self) -> Happening {
        let who = self.random.usize(..self.contenders.len());
        let span = self.any_time(if self.kind == Kind::ShortOutage { 1990 } else { 7000 });
        loop {
            return match (self.random.u8(..12), self.kind) {
                (0..3, kind) if kind != Kind::Revocation => Happening::Silence(who, span),
                (3..6, kind) if kind != Kind::NoRevocation => Happening::Terminate(who),
                (6, kind) if kind != Kind::NoRevocation => Happening::Restart(span),
                (_, Kind::ShortOutage) | (0..7, _) => continue,
                (7, _) => Happening::KillParent(who),
                (8, _) => Happening::Signal(who, SIGINT, Origin::Terminal),
                (other, _) => Happening::Signal(
                    who,
                    [SIGTERM, SIGHUP, SIGUSR1][usize::from(other - 9)],
                    Origin::Process,
                ),
            };
        }
    }

    /// Random faults seldom strike a start delay while the job that it protects is still running.
    fn aim_at_delay(&mut self, who: usize, delay: Duration) {
        let is_needed = self.contenders.iter().any(|other| other.job.is_alive());
        if is_needed && matches!(self.kind, Kind::Surviving | Kind::Mixed) {
            let time = self.any_time(delay.as_millis() as u64);
            match self.random.u8(..3) {
                0 => self.revoke_and_cut_off(time, who),
                1 => self.schedule(time, Happening::Signal(who, SIGTERM, Origin::Process)),
                _ => {}
            }
        }
    }

    fn revoke_and_cut_off(&mut self, time: Duration, who: usize) {
        let span = OUTAGE / 2 + self.any_time(4000);
        self.schedule(time, Happening::Silence(who, span));
        self.schedule(time, Happening::Terminate(who));
    }

    fn schedule(&mut self, delay: Duration, happening: Happening) {
        self.scheduled += 1;
        self.agenda.insert((self.now + delay, self.scheduled), happening);
    }

    fn log(&mut self, line: impl FnOnce() -> String) {
        if let Some(trace) = &mut self.trace {
            trace.push(format!("{:6} {}", self.now.0.as_millis(), line()));
        }
    }

    fn count(&mut self, what: &'static str) {
        *self.counts.entry(what).or_default() += 1;
    }

    fn require(&mut self, holds: bool, who: usize, otherwise: &str) {
        if !holds {
            self.violation.get_or_insert_with(|| format!("contender {who} {otherwise}"));
        }
    }

    fn run(mut self) -> Self {
        while self.violation.is_none()
            && let Some(((time, _), happening)) = self.agenda.pop_first()
            && time < END
            && self.scheduled < 1_000_000
        {
            self.now = time;
            if !matches!(
                happening,
                Happening::Timer(_) | Happening::WorkerWakes(..) | Happening::IdleTimeout(_)
            ) {
                self.log(|| format!("{happening:?}"));
            }
            self.dispatch(happening);
        }
        for who in 0..self.contenders.len() {
            self.require(self.contenders[who].has_ended, who, "never ended");
            self.require(!self.server.holds(who), who, "left a lock behind");
        }
        self
    }

    fn dispatch(&mut self, happening: Happening) {
        match happening {
            Happening::Arrive(who) => self.arrive(who),
            Happening::Timer(who) => self.on_timer(who),
            Happening::Deliver(who, run, event) => self.deliver(who, run, event),
            Happening::CommandEnds(who, run, status) => self.command_ends(who, run, status),
            Happening::DescendantsEnd(who, run) => self.descendants_end(who, run),
            Happening::Signal(who, number, origin) => self.signal(who, number, origin),
            Happening::KillParent(who) => self.relay(who, Event::ParentDied),
            Happening::WorkerWakes(who, worker) => self.wake_worker(who, worker),
            Happening::ToServer(packet) => self.serve(packet),
            Happening::ToWorker(who, worker, reply) => self.on_reply(who, worker, reply),
            Happening::IdleTimeout(session) => self.check_idle(session),
            Happening::Silence(who, span) => {
                let until = &mut self.contenders[who].silent_until;
                *until = (self.now + span).max(*until);
            }
            Happening::Terminate(who) => self.end_sessions(|owner| owner == who),
            Happening::Restart(span) => {
                self.server.down_until = (self.now + span).max(self.server.down_until);
                self.end_sessions(|_| true);
            }
        }
    }
}

#[test]
fn every_schedule_keeps_the_promise() {
    let setting = |name| std::env::var(name).ok().map(|value| value.parse::<u64>().unwrap());
    let only = setting("SIMULATION_SEED");
    let seeds =
        only.map_or(0..setting("SIMULATION_SCHEDULES").unwrap_or(10_000), |seed| seed..seed + 1);
    let mut counts = BTreeMap::<&str, u32>::new();
    for seed in seeds {
        let world = World::new(seed, false).run();
        if let Some(violation) = world.violation {
            let trace = World::new(seed, true).run().trace.unwrap_or_default().join("\n");
            panic!("{trace}\nSIMULATION_SEED={seed} ({:?}): {violation}", world.kind);
        }
        world
            .counts
            .into_iter()
            .for_each(|(what, count)| *counts.entry(what).or_default() += count);
    }
    println!("{counts:#?}");
    // A simulation that never got there would prove nothing.
    for what in [
        "jobs",
        "kills",
        "give-backs",
        "survived outages",
        "hand-overs",
        "two claimants",
        "leases run out",
    ] {
        assert!(only.is_some() || counts.get(what) > Some(&0), "no schedule had {what}");
    }
}
