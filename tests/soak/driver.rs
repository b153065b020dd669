//! Keeps four contenders going, and strikes them with faults.

use std::collections::BTreeMap;
use std::time::{Duration, Instant, UNIX_EPOCH};

use nix::sys::signal::{Signal, kill, killpg};

use super::overlaps::{Writes, examine, simultaneous};
use crate::support::process::Process;
use crate::support::*;

const TERMINATE: &str =
    "SELECT pg_terminate_backend(pid) FROM pg_locks WHERE locktype = 'advisory' AND objid = 1";
pub const TTL: Duration = Duration::from_secs(2);
/// For the job `tick`. A hung primary is replaced after the pause that this ttl leads to, at 1.5 s.
pub const PAUSING: &str = "--ttl 6 --kill-after .6";
const HANG: Duration = Duration::from_secs(2);
/// How long a holder may take to hear that its connection has ended, on a busy machine.
const HEARING: Duration = Duration::from_millis(250);
/// The outage of `--survive`.
pub const OUTAGE: Duration = Duration::from_secs(3);

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Fault {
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
    /// The primary goes silent, and its synchronous standby is promoted.
    Hang,
    TerminateAndSilence,
}
use Fault::*;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Route {
    /// With nothing in between, so that sessions are found by their sockets.
    Plain,
    Direct,
    Pooled,
}

pub struct Setup<'a> {
    pub route: Route,
    pub faults: &'a [Fault],
    pub count: u64,
    pub has_record: bool,
    /// pglock's options and key for the contender with this id.
    pub options: &'a dyn Fn(u32) -> String,
    /// `count`, `count-sql` or `tick`.
    pub job: &'a str,
}

#[derive(Debug, Default)]
pub struct Findings {
    /// Lost updates, and jobs that wrote in between another's writes. For `tick`, the overlaps that
    /// are not in the moment before a holder hears of a revocation.
    pub anomalies: usize,
    /// How long each overlap lasted.
    pub overlaps: Vec<Duration>,
    /// Jobs under `--survive` that pglock stopped because it had lost the lock.
    pub stopped: u32,
    /// Under `--survive`, each fault that stopped a job, and how long its outage lasted.
    pub stopped_by: Vec<(Fault, Duration)>,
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
    promoted: Option<(Pooler, Server)>,
    port: u16,
    random: fastrand::Rng,
    contenders: Vec<Contender>,
    /// The link of a contender that has ended stays as it is, until the server has given up on it.
    old_relays: Vec<(Relay, Instant)>,
    started: u32,
    /// For each revocation of a live connection, when it began and when its holder must have heard.
    revocations: Vec<(f64, f64)>,
    findings: Findings,
}

impl Soak<'_> {
    fn primary(&self) -> &Server {
        self.promoted
            .as_ref()
            .map_or(self.server, |(_, server)| server)
    }

    fn survives(&self, id: u32) -> bool {
        (self.setup.options)(id).contains("--survive")
    }

    fn promote(&mut self, standby: Server) {
        standby.sql("ALTER SYSTEM SET synchronous_standby_names = ''");
        standby.control("reload");
        standby.control("promote");
        let pooler = Pooler::start(&standby, "transaction", 8);
        self.port = if self.setup.route == Route::Pooled {
            pooler.port
        } else {
            standby.port
        };
        for each in &self.contenders {
            each.relay.retarget(self.port);
        }
        self.promoted = Some((pooler, standby));
    }

    /// With a record, it is synchronous, and has every row so far.
    fn standby(&self) -> Server {
        let (primary, standby) = (self.primary(), self.primary().standby());
        if self.setup.has_record {
            primary.sql("ALTER SYSTEM SET synchronous_standby_names = '*'");
            primary.control("reload");
            primary.await_sql("SELECT sync_state FROM pg_stat_replication", "sync");
            primary.sql("SELECT pg_logical_emit_message(true, 'soak', '')");
        }
        standby
    }

    /// Keeps four contenders going, and lets all but `lingering` finish after a short while.
    fn run_for(&mut self, span: Duration, lingering: Option<u32>) {
        let began = Instant::now();
        loop {
            for Contender { id, process, relay } in self
                .contenders
                .extract_if(.., |it| !it.process.is_running())
            {
                let output = process.finish();
                assert!(
                    [0, 69, 70, 75, -9, -15].contains(&output.status)
                        || output.stderr.contains("timed out: "),
                    "{output:?}"
                );
                let was_stopped = output.stderr.contains("stopping the job")
                    && (self.setup.options)(id).contains("--survive");
                self.findings.stopped += u32::from(was_stopped);
                if was_stopped {
                    println!("{}", output.stderr);
                }
                self.old_relays.push((relay, Instant::now()));
            }
            self.old_relays
                .retain(|(_, since)| since.elapsed() < 2 * TTL);
            while self.contenders.len() < 4 {
                self.started += 1;
                let (id, relay) = (self.started, Relay::to(self.port));
                let (options, job) = ((self.setup.options)(id), self.setup.job);
                let ttl = if self.survives(id) {
                    String::new()
                } else {
                    format!("--ttl {}", TTL.as_secs())
                };
                let port = if self.setup.route == Route::Plain {
                    self.port
                } else {
                    relay.port
                };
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
        self.contenders
            .iter()
            .position(|it| self.server.has(&format!("{}.in", it.id)))
    }

    /// Half the faults wait for a job to strike. The rest hit a waiter, a start-up or a hand-off.
    /// Under `--survive` all wait for one, which then runs until its pglock is back.
    fn strike(&mut self, fault: Fault) {
        let pause = Duration::from_micros(self.random.u64(..60_000));
        let (at_holder, other) = (
            self.random.bool() || self.survives(0),
            self.random.usize(..4),
        );
        let standby = matches!(fault, Promote | Hang).then(|| self.standby());
        until("some contender to get the lock", || {
            // Behind a pooler each new job would wait out the start delay.
            let lingers = self.survives(0) && !self.setup.has_record && fastrand::u8(..4) > 0;
            self.run_for(
                pause,
                if lingers {
                    self.working().map(|it| self.contenders[it].id)
                } else {
                    None
                },
            );
            !at_holder || self.working().is_some()
        });
        let victim = &self.contenders[if at_holder {
            self.working().unwrap_or(other)
        } else {
            other
        }];
        let (id, parent, monitor) = (victim.id, victim.process.pid(), victim.process.monitor());
        let span = if self.survives(id) {
            OUTAGE * 9 / 10
        } else {
            TTL * 3 / 2
        }
        .mul_f64(self.random.f64());
        // Any of them may have just ended, or not exist yet.
        let to_parent = |signal: Signal| _ = kill(parent, signal);
        let to_monitor = |signal: Signal| _ = monitor.map(|monitor| kill(monitor, signal));
        let (began, stopped) = (Instant::now(), self.findings.stopped);
        let struck_at = unix_time();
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
            Silence | TerminateAndSilence => {
                victim.relay.set_silent(true);
                if fault == TerminateAndSilence {
                    self.primary().sql(TERMINATE);
                }
                self.run_for(span, Some(id));
                for each in &self.contenders {
                    each.relay.set_silent(false);
                }
            }
            ResetClient => victim.relay.reset(false),
            ResetBoth => victim.relay.reset(true),
            Forget => victim.relay.forget(),
            Terminate => drop(self.primary().sql(TERMINATE)),
            Crash => self.primary().control("restart -m immediate"),
            Restart => self.primary().control("restart"),
            Promote => {
                self.primary().control("stop -m immediate");
                self.promote(standby.unwrap());
            }
            Hang => {
                let standby = standby.unwrap();
                for Contender { relay, .. } in &self.contenders {
                    relay.retarget(standby.port);
                    relay.forget();
                }
                self.port = standby.port;
                if self.setup.job == "tick" {
                    self.run_for(HANG, Some(id));
                }
                self.promote(standby);
            }
        }
        if matches!(fault, Terminate | ResetBoth) {
            self.revocations
                .push((struck_at, unix_time() + HEARING.as_secs_f64()));
        }
        if self.survives(id) && ![KillBoth, KillMonitor].contains(&fault) {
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
                     query_start > '{since}' AND application_name ~ ':{} '",
                    holder.process.pid()
                );
                let is_back =
                    self.server.has(&format!("{id}.go")) || self.primary().sql(&heard) != "0";
                // One that has stopped its job can reach the server again before it ends.
                is_back && !holder.process.stderr().contains("stopping the job")
            })
        });
    }
}

fn unix_time() -> f64 {
    UNIX_EPOCH.elapsed().unwrap().as_secs_f64()
}

pub fn setting(name: &str, default: u64) -> u64 {
    std::env::var(name).map_or(default, |value| value.parse().unwrap())
}

/// A leaked lock, a stray process or a hang fails by itself.
pub fn soak(setup: &Setup<'_>) -> Findings {
    let server = if setup.has_record {
        Server::with_record()
    } else {
        Server::start()
    };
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
        revocations: vec![],
        findings: Findings::default(),
    };
    let mut struck = BTreeMap::<Fault, u32>::new();
    let mut plan: Vec<Fault> = setup
        .faults
        .iter()
        .copied()
        .cycle()
        .take(setup.count as usize)
        .collect();
    soak.random.shuffle(&mut plan);
    for fault in plan {
        soak.strike(fault);
        *struck.entry(fault).or_default() += 1;
    }
    for each in &soak.contenders {
        server.open(&each.id.to_string());
    }
    until("every contender to end", || {
        soak.contenders
            .iter_mut()
            .all(|it| !it.process.is_running())
    });
    until("no lock left", || soak.primary().advisory_locks() == 0);
    until("no process left", || server.processes().is_empty());

    let name = std::thread::current().name().unwrap_or_default().to_owned();
    if setup.job == "tick" {
        for (start, end) in simultaneous(&server.read("ticks")) {
            let is_excused = soak
                .revocations
                .iter()
                .any(|&(from, to)| from <= start && end <= to);
            soak.findings.anomalies += usize::from(!is_excused);
            soak.findings
                .overlaps
                .push(Duration::from_secs_f64(end - start));
        }
        let jobs = (1..=soak.started)
            .filter(|id| server.has(&format!("{id}.in")))
            .count();
        println!("{name}: {jobs} jobs, {:?}, {struck:?}", soak.findings);
        assert!(jobs > 1);
        return soak.findings;
    }
    let log = match setup.job {
        "count" => server.read("log"),
        _ => server.sql(
            "SELECT n || ' ' || job || ' ' || date_part('epoch', time) FROM log ORDER BY time",
        ),
    };
    let Writes {
        jobs,
        increments,
        anomalies,
        overlaps,
    } = examine(&log);
    (soak.findings.anomalies, soak.findings.overlaps) = (anomalies, overlaps);
    println!(
        "{name}: {jobs} jobs, {increments} increments, {:?}, {struck:?}",
        soak.findings
    );
    assert!(jobs > 1);
    soak.findings
}
