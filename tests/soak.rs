//! Random faults against contenders whose jobs share an unprotected counter.
//!
//! `SOAK_FAULTS` sets the number of faults for each set-up, and `SOAK_SEED` their sequence. The
//! moments at which they land still depend on the machine.

use std::collections::{BTreeMap, HashSet};
use std::time::{Duration, Instant};

use nix::sys::signal::{Signal, kill, killpg};

use crate::support::process::Process;
use crate::support::*;

const TTL: Duration = Duration::from_secs(2);
/// The outage of `--survive`.
const OUTAGE: Duration = Duration::from_secs(3);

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
    // These revoke the lock.
    ResetBoth,
    Terminate,
    Crash,
    Restart,
    Promote,
    /// The link forgets its connections, and the old backend keeps the key.
    Forget,
}
use Fault::*;

const SIGNALS: [Fault; 5] = [TermParent, TermMonitor, KillParent, KillMonitor, KillGroup];
const NOT_REVOKING: [Fault; 9] = [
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
const OUTAGES: [Fault; 8] =
    [Silence, ResetClient, ResetBoth, Terminate, Crash, Restart, Forget, Promote];

#[derive(Clone, Copy, PartialEq, Eq)]
enum Route {
    /// With nothing in between, so that sessions are found by their sockets.
    Plain,
    Direct,
    Pooled,
}

struct Setup<'a> {
    route: Route,
    faults: &'a [Fault],
    count: u64,
    /// pglock's options and key for the contender with this id.
    options: &'a dyn Fn(u32) -> String,
    /// `count` or `count-sql`.
    job: &'a str,
}

#[derive(Debug, Default)]
struct Findings {
    /// Lost updates, and jobs that wrote in between another's writes.
    anomalies: usize,
    /// How long each overlap lasted.
    overlaps: Vec<Duration>,
    /// Jobs that pglock stopped because it had lost the lock.
    stopped: u32,
    /// Under `--survive`, each fault that stopped a job, and how long its outage lasted.
    stopped_by: Vec<(Fault, Duration)>,
}

struct Contender {
    id: u32,
    process: Process,
    relay: Relay,
}

struct Soak<'a> {
    setup: &'a Setup<'a>,
    /// The first server, whose directory the jobs work in.
    server: &'a Server,
    promoted: Option<Server>,
    port: u16,
    random: fastrand::Rng,
    contenders: Vec<Contender>,
    /// The link of a contender that has ended stays as it is, until the server has given up on it.
    old_relays: Vec<(Relay, Instant)>,
    started: u32,
    findings: Findings,
}

impl Soak<'_> {
    fn primary(&self) -> &Server {
        self.promoted.as_ref().unwrap_or(self.server)
    }

    fn survives(&self) -> bool {
        (self.setup.options)(0).contains("--survive")
    }

    /// Keeps four contenders going, and lets all but `lingering` finish after a short while.
    fn run_for(&mut self, span: Duration, lingering: Option<u32>) {
        let began = Instant::now();
        loop {
            for Contender { process, relay, .. } in
                self.contenders.extract_if(.., |it| !it.process.is_running())
            {
                let output = process.finish();
                assert!([0, 69, 70, 75, -9, -15].contains(&output.status), "{output:?}");
                self.findings.stopped += u32::from(output.stderr.contains("stopping the job"));
                self.old_relays.push((relay, Instant::now()));
            }
            self.old_relays.retain(|(_, since)| since.elapsed() < 2 * TTL);
            while self.contenders.len() < 4 {
                self.started += 1;
                let (id, relay) = (self.started, Relay::to(self.port));
                let (options, job) = ((self.setup.options)(id), self.setup.job);
                let ttl = if self.survives() {
                    String::new()
                } else {
                    format!("--ttl {}", TTL.as_secs())
                };
                let port = if self.setup.route == Route::Plain { self.port } else { relay.port };
                let line = format!("pglock -p {port} {ttl} --kill-after 50ms {options} {job} {id}");
                // The job's own connections do not go through the relay.
                let process = self.server.over_tcp(self.port).start(&line);
                self.contenders.push(Contender { id, process, relay });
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
    /// Under `--survive` all wait for one, which then runs until its pglock is back.
    fn strike(&mut self, fault: Fault) {
        let pause = Duration::from_micros(self.random.u64(..60_000));
        let (at_holder, other) = (self.random.bool() || self.survives(), self.random.usize(..4));
        let span =
            if self.survives() { OUTAGE * 9 / 10 } else { TTL * 3 / 2 }.mul_f64(self.random.f64());
        let standby = (fault == Promote).then(|| self.primary().standby());
        until("some contender to get the lock", || {
            // Behind a pooler each new job would wait out the start delay.
            let lingers = self.survives() && fastrand::u8(..4) > 0;
            self.run_for(
                pause,
                self.working().filter(|_| lingers).map(|it| self.contenders[it].id),
            );
            !at_holder || self.working().is_some()
        });
        let victim = &self.contenders[self.working().filter(|_| at_holder).unwrap_or(other)];
        let (id, parent, monitor) = (victim.id, victim.process.pid(), victim.process.monitor());
        // Any of them may have just ended, or not exist yet.
        let to_parent = |signal: Signal| _ = kill(parent, signal);
        let to_monitor = |signal: Signal| _ = monitor.map(|monitor| kill(monitor, signal));
        let (began, stopped) = (Instant::now(), self.findings.stopped);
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
            Forget => victim.relay.forget(),
            Terminate => drop(self.primary().sql("SELECT pg_terminate_backend(pid) FROM pg_locks WHERE locktype = 'advisory' AND objid = 1")),
            Crash => self.primary().control("restart -m immediate"),
            Restart => self.primary().control("restart"),
            Promote => {
                self.primary().control("stop -m immediate");
                let standby = standby.unwrap();
                standby.control("promote");
                self.port = standby.port;
                self.contenders.iter().for_each(|it| it.relay.retarget(standby.port));
                self.promoted = Some(standby);
            }
        }
        if self.survives() {
            let outage = began.elapsed();
            self.await_return(id);
            if self.findings.stopped > stopped {
                self.findings.stopped_by.push((fault, outage));
            }
        }
    }

    /// Until the contender's heartbeats reach the server again, or it has ended.
    fn await_return(&mut self, id: u32) {
        let since = self.primary().sql("SELECT clock_timestamp()");
        until("the holder's return", || {
            self.run_for(Duration::ZERO, Some(id));
            self.contenders.iter().find(|it| it.id == id).is_none_or(|holder| {
                let heard = format!(
                    "SELECT count(*) FROM pg_stat_activity WHERE query LIKE '%pglock holds%' AND \
                     query_start > '{since}' AND application_name ~ ':{}$'",
                    holder.process.pid()
                );
                self.server.has(&format!("{id}.go")) || self.primary().sql(&heard) != "0"
            })
        });
    }
}

fn setting(name: &str, default: u64) -> u64 {
    std::env::var(name).map_or(default, |value| value.parse().unwrap())
}

/// A leaked lock, a stray process or a hang fails by itself.
fn soak(setup: &Setup<'_>) -> Findings {
    let server = Server::start();
    let pooler = Pooler::start(&server, "transaction", 8);
    server.write("log", "0 0 0\n");
    server.sql("CREATE TABLE log AS SELECT 0 AS n, 0 AS job, 'epoch'::timestamptz AS time");
    let pooled = setup.route == Route::Pooled;
    let seed = setting("SOAK_SEED", 1) * 100 + 2 * setup.faults.len() as u64 + u64::from(pooled);
    let mut soak = Soak {
        setup,
        server: &server,
        promoted: None,
        port: if pooled { pooler.port } else { server.port },
        random: fastrand::Rng::with_seed(seed),
        contenders: vec![],
        old_relays: vec![],
        started: 0,
        findings: Findings::default(),
    };
    let mut struck = BTreeMap::<Fault, u32>::new();
    let mut plan: Vec<Fault> =
        setup.faults.iter().copied().cycle().take(setup.count as usize).collect();
    soak.random.shuffle(&mut plan);
    for fault in plan {
        soak.strike(fault);
        *struck.entry(fault).or_default() += 1;
    }
    soak.contenders.iter().for_each(|it| server.open(&it.id.to_string()));
    until("every contender to end", || {
        soak.contenders.iter_mut().all(|it| !it.process.is_running())
    });
    until("no lock left", || soak.primary().advisory_locks() == 0);
    until("no process left", || server.processes().is_empty());

    let log = match setup.job {
        "count" => server.read("log"),
        _ => server.sql(
            "SELECT n || ' ' || job || ' ' || date_part('epoch', time) FROM log ORDER BY time",
        ),
    };
    let (jobs, increments) = examine(&log, &mut soak.findings);
    let name = std::thread::current().name().unwrap_or_default().to_owned();
    println!("{name}: {jobs} jobs, {increments} increments, {:?}, {struck:?}", soak.findings);
    assert!(jobs > 1);
    soak.findings
}

/// Each line of the log is a value of the counter, a job and a time. Returns the numbers of both.
fn examine(log: &str, findings: &mut Findings) -> (usize, usize) {
    let lines: Vec<Vec<&str>> = log.lines().map(|line| line.split(' ').collect()).collect();
    let lost_updates = lines.len() - lines.iter().map(|line| line[0]).collect::<HashSet<_>>().len();
    let turns = lines.chunk_by(|left, right| left[1] == right[1]).count();
    let mut spans = BTreeMap::<&str, (f64, f64)>::new();
    for line in &lines {
        // A signal can kill `date`.
        if let Ok(time) = line[2].parse() {
            spans.entry(line[1]).or_insert((time, time)).1 = time;
        }
    }
    let jobs = lines.iter().map(|line| line[1]).collect::<HashSet<_>>().len();
    findings.anomalies = lost_updates + turns - jobs;
    let mut spans: Vec<(f64, f64)> = spans.into_values().collect();
    spans.sort_by(|left, right| left.0.total_cmp(&right.0));
    let overlaps = spans.windows(2).map(|pair| pair[0].1.min(pair[1].1) - pair[1].0);
    findings.overlaps =
        overlaps.filter(|&length| length > 0.0).map(Duration::from_secs_f64).collect();
    (jobs, lines.len())
}

fn run(route: Route, faults: &[Fault], options: &str, job: &str) -> Findings {
    let count = setting("SOAK_FAULTS", faults.len().max(10) as u64);
    soak(&Setup { route, faults, count, options: &|_| format!("{options} 1"), job })
}

fn with_lock_delay(route: Route) {
    let faults = [&REVOKING[..], &NOT_REVOKING].concat();
    assert_eq!(run(route, &faults, "--lock-delay 500ms", "count").anomalies, 0);
}

/// A newcomer in the gap may run beside a dying job, but for no longer than that takes to die.
fn with_no_delay(route: Route) {
    assert!(run(route, &REVOKING, "", "count").overlaps.iter().all(|&length| length < TTL));
}

fn surviving(route: Route, faults: &[Fault]) {
    let findings = run(route, faults, &format!("--survive {}", OUTAGE.as_secs()), "count");
    assert_eq!(findings.anomalies, 0);
    // On a busy machine a restart can take longer than that.
    let excused = findings.stopped_by.iter().filter(|(_, outage)| *outage > OUTAGE).count();
    assert_eq!(findings.stopped as usize, excused, "{findings:?}");
}

#[test]
fn direct() {
    assert_eq!(run(Route::Direct, &NOT_REVOKING, "", "count").anomalies, 0);
}

#[test]
fn pooled() {
    assert_eq!(run(Route::Pooled, &NOT_REVOKING, "", "count").anomalies, 0);
}

#[test]
fn direct_with_revocations_and_lock_delay() {
    with_lock_delay(Route::Direct);
}

#[test]
fn pooled_with_revocations_and_lock_delay() {
    with_lock_delay(Route::Pooled);
}

#[test]
fn direct_with_revocations_and_no_delay() {
    with_no_delay(Route::Direct);
}

#[test]
fn pooled_with_revocations_and_no_delay() {
    with_no_delay(Route::Pooled);
}

#[test]
fn direct_surviving() {
    surviving(Route::Direct, &OUTAGES);
}

#[test]
fn pooled_surviving() {
    surviving(Route::Pooled, &OUTAGES[..7]);
}

#[test]
fn sql_job_found_by_its_sockets() {
    assert_eq!(run(Route::Plain, &SIGNALS, "", "count-sql").anomalies, 0);
}

#[test]
fn sql_job_pooled_and_tagged() {
    assert_eq!(run(Route::Pooled, &NOT_REVOKING, "--tag-sessions", "count-sql").anomalies, 0);
}

#[test]
fn overlaps_are_found_when_each_contender_has_a_key_of_its_own() {
    for job in ["count", "count-sql"] {
        let (faults, options) = (&[TermParent, KillParent], &|id: u32| id.to_string());
        assert!(
            soak(&Setup { route: Route::Plain, faults, count: 20, options, job }).anomalies > 0
        );
    }
}
