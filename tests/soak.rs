//! Random faults against contenders whose grandchildren share an unprotected counter.
//!
//! `SOAK_FAULTS` sets the number of faults for each of the four set-ups, and `SOAK_SEED` their
//! sequence. The moments at which they land still depend on the machine.

use std::collections::{BTreeMap, HashSet};
use std::time::{Duration, Instant};

use nix::sys::signal::{Signal, kill, killpg};

use crate::support::process::Process;
use crate::support::*;

const TTL: Duration = Duration::from_secs(2);

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Fault {
    TermParent,
    TermMonitor,
    KillParent,
    KillMonitor,
    KillGroup,
    KillBoth,
    Stop,
    Silence,
    ResetClient,
    // These revoke the lock, so they are survivable only with --lock-delay.
    ResetBoth,
    Terminate,
    Crash,
}
use Fault::*;

const SURVIVABLE: [Fault; 9] = [
    TermParent,
    TermMonitor,
    KillParent,
    KillMonitor,
    KillGroup,
    KillBoth,
    Stop,
    Silence,
    ResetClient,
];
const REVOKING: [Fault; 3] = [ResetBoth, Terminate, Crash];

struct Contender {
    id: u32,
    process: Process,
    relay: Relay,
}

struct Soak<'a> {
    server: &'a Server,
    port: u16,
    /// pglock's options and key for the contender with this id.
    options: &'a dyn Fn(u32) -> String,
    random: fastrand::Rng,
    contenders: Vec<Contender>,
    /// The link of a contender that has ended stays as it is, until the server has given up on it.
    old_relays: Vec<(Relay, Instant)>,
    started: u32,
}

impl Soak<'_> {
    /// Keeps four contenders going, and lets all but `lingering` finish after a short while.
    fn run_for(&mut self, span: Duration, lingering: Option<u32>) {
        let began = Instant::now();
        loop {
            for Contender { process, relay, .. } in
                self.contenders.extract_if(.., |it| !it.process.is_running())
            {
                let output = process.finish();
                assert!([0, 69, 70, 75, -9, -15].contains(&output.status), "{output:?}");
                self.old_relays.push((relay, Instant::now()));
            }
            self.old_relays.retain(|(_, since)| since.elapsed() < 2 * TTL);
            while self.contenders.len() < 4 {
                self.started += 1;
                let (id, relay) = (self.started, Relay::to(self.port));
                let line = format!(
                    "pglock --ttl {}s --kill-after 50ms {} count {id}",
                    TTL.as_secs(),
                    (self.options)(id)
                );
                self.contenders.push(Contender {
                    id,
                    process: self.server.over_tcp(relay.port).start(&line),
                    relay,
                });
            }
            if let Some(id) = self.working().map(|index| self.contenders[index].id)
                && Some(id) != lingering
                && fastrand::u8(..12) == 0
            {
                self.server.open(&id.to_string());
            }
            if began.elapsed() >= span {
                return;
            }
            std::thread::sleep(Duration::from_millis(2));
        }
    }

    fn working(&self) -> Option<usize> {
        self.contenders.iter().position(|it| self.server.has(&format!("{}.in", it.id)))
    }

    /// Half the faults wait for a job to strike. The rest hit a waiter, a start-up or a hand-off.
    fn strike(&mut self, fault: Fault) {
        let pause = Duration::from_micros(self.random.u64(..60_000));
        let (at_holder, other, span) =
            (self.random.bool(), self.random.usize(..4), TTL.mul_f64(self.random.f64() * 1.5));
        until("some contender to get the lock", || {
            self.run_for(pause, None);
            !at_holder || self.working().is_some()
        });
        let victim = &self.contenders[self.working().filter(|_| at_holder).unwrap_or(other)];
        let (id, parent, monitor) = (victim.id, victim.process.pid(), victim.process.monitor());
        // Any of them may have just ended, or not exist yet.
        let to_parent = |signal: Signal| _ = kill(parent, signal);
        let to_monitor = |signal: Signal| _ = monitor.map(|monitor| kill(monitor, signal));
        match fault {
            TermParent => to_parent(SIGTERM),
            TermMonitor => to_monitor(SIGTERM),
            KillParent => to_parent(SIGKILL),
            KillMonitor => to_monitor(SIGKILL),
            KillGroup => _ = killpg(parent, SIGKILL),
            KillBoth => {
                to_monitor(SIGKILL);
                to_parent(SIGKILL);
            }
            Stop => {
                to_parent(SIGSTOP);
                to_monitor(SIGSTOP);
                self.run_for(span, Some(id));
                if self.contenders.iter().any(|it| it.id == id) {
                    to_parent(SIGCONT);
                    let _ = killpg(parent, SIGCONT);
                }
            }
            Silence => {
                victim.relay.set_silent(true);
                self.run_for(span, Some(id));
                self.contenders.iter().for_each(|it| it.relay.set_silent(false));
            }
            ResetClient => victim.relay.reset(false),
            ResetBoth => victim.relay.reset(true),
            Terminate => drop(self.server.sql("SELECT pg_terminate_backend(pid) FROM pg_locks WHERE locktype = 'advisory' AND objid = 1")),
            Crash => self.server.control("restart -m immediate"),
        }
    }
}

fn setting(name: &str, default: u64) -> u64 {
    std::env::var(name).map_or(default, |value| value.parse().unwrap())
}

/// Returns the number of overlaps. A leaked lock, a stray process or a hang fails by itself.
fn soak(pooled: bool, faults: &[Fault], count: u64, options: &dyn Fn(u32) -> String) -> usize {
    let server = Server::start();
    let pooler = Pooler::start(&server, "transaction", 8);
    server.write("log", "0 0\n");
    let seed = setting("SOAK_SEED", 1) * 100 + 2 * faults.len() as u64 + u64::from(pooled);
    let mut soak = Soak {
        server: &server,
        port: if pooled { pooler.port } else { server.port },
        options,
        random: fastrand::Rng::with_seed(seed),
        contenders: vec![],
        old_relays: vec![],
        started: 0,
    };
    let mut struck = BTreeMap::<Fault, u32>::new();
    let mut plan: Vec<Fault> = faults.iter().copied().cycle().take(count as usize).collect();
    soak.random.shuffle(&mut plan);
    for fault in plan {
        soak.strike(fault);
        *struck.entry(fault).or_default() += 1;
    }
    soak.contenders.iter().for_each(|it| server.open(&it.id.to_string()));
    until("every contender to end", || {
        soak.contenders.iter_mut().all(|it| !it.process.is_running())
    });
    until("no lock left", || server.advisory_locks() == 0);
    until("no process left", || server.processes().is_empty());

    let log = server.read("log");
    let lines: Vec<(&str, &str)> = log.lines().map(|line| line.split_once(' ').unwrap()).collect();
    let lost_updates = lines.len() - lines.iter().map(|line| line.0).collect::<HashSet<_>>().len();
    let turns = lines.chunk_by(|left, right| left.1 == right.1).count();
    let jobs = lines.iter().map(|line| line.1).collect::<HashSet<_>>().len();
    println!(
        "pooled: {pooled}, jobs: {jobs}, increments: {}, lost: {lost_updates}, faults: {struck:?}",
        lines.len()
    );
    assert!(jobs > 2);
    lost_updates + turns - jobs
}

fn without_revocation(pooled: bool) {
    assert_eq!(soak(pooled, &SURVIVABLE, setting("SOAK_FAULTS", 12), &|_| "1".into()), 0);
}

fn with_revocation(pooled: bool) {
    let faults = [&REVOKING[..], &SURVIVABLE].concat();
    assert_eq!(
        soak(pooled, &faults, setting("SOAK_FAULTS", 12), &|_| "--lock-delay 500ms 1".into()),
        0
    );
}

#[test]
fn direct() {
    without_revocation(false);
}

#[test]
fn pooled() {
    without_revocation(true);
}

#[test]
fn direct_with_revocations() {
    with_revocation(false);
}

#[test]
fn pooled_with_revocations() {
    with_revocation(true);
}

#[test]
fn overlaps_are_found_when_each_contender_has_a_key_of_its_own() {
    assert!(soak(false, &[TermParent, KillParent], 10, &|id| id.to_string()) > 0);
}
