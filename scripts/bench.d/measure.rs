//! The measurements of `scripts/bench`, which sets up the servers and the PATH.

mod exits;
mod features;
#[allow(
    dead_code,
    clippy::disallowed_methods,
    reason = "it is written for the tests"
)]
#[path = "../../tests/support/relay.rs"]
mod relay;
mod scale;

use std::io::{BufRead, BufReader};
use std::process::{Child, Command, Stdio};
use std::thread::sleep;
use std::time::{Duration, Instant, SystemTime, UNIX_EPOCH};
use std::{env, fs};

/// Each wrapper's name and the words before its command. The first is the one compared with.
const WRAPPERS: [(&str, &str); 5] = [
    ("baseline", "baseline 1"),
    ("pglock", "pglock -q 1 --"),
    ("psql script", "psql-lock 1"),
    ("etcdctl lock", "etcdctl lock 1 --"),
    ("flock", "flock 1"),
];
const BASELINE: &str = WRAPPERS[0].1;
const PGLOCK: &str = WRAPPERS[1].1;

#[derive(Clone, Copy, PartialEq)]
enum Transport {
    Socket,
    Tls,
    /// TLS by the default `sslmode`.
    Prefer,
}

fn command(transport: Transport, wrapper: &str, job: &str) -> Command {
    let mut words = wrapper
        .split(' ')
        .chain(job.split(' '))
        .filter(|word| !word.is_empty());
    let mut command = Command::new(words.next().unwrap());
    let (host, mode) = match transport {
        Transport::Socket => (env::current_dir().unwrap().display().to_string(), "disable"),
        Transport::Tls => ("127.0.0.1".into(), "require"),
        Transport::Prefer => ("127.0.0.1".into(), "prefer"),
    };
    command
        .args(words)
        .env("PGHOST", host)
        .env("PGSSLMODE", mode);
    command.stdin(Stdio::null()).stdout(Stdio::piped());
    command
}

fn output(mut command: Command) -> String {
    let output = command.output().unwrap();
    assert!(output.status.success(), "{command:?}: {output:?}");
    String::from_utf8(output.stdout).unwrap()
}

fn milliseconds(command: Command) -> f64 {
    let began = Instant::now();
    output(command);
    began.elapsed().as_secs_f64() * 1000.0
}

fn median(mut samples: Vec<f64>) -> f64 {
    samples.sort_by(f64::total_cmp);
    samples[samples.len() / 2]
}

/// The next line that `stamp` wrote. Some wrappers add lines of their own.
fn read_line(child: &mut Child) -> String {
    // A buffer of one byte leaves the following lines in the pipe.
    let mut lines = BufReader::with_capacity(1, child.stdout.as_mut().unwrap())
        .lines()
        .map(Result::unwrap);
    lines
        .find(|line| line == "ready" || line.parse::<u64>().is_ok())
        .unwrap()
}

/// When the child's `stamp` ran, in milliseconds.
fn stamp(child: &mut Child) -> f64 {
    read_line(child).parse::<f64>().unwrap() / 1000.0
}

fn make_gate() {
    let _ = fs::remove_file("gate");
    output(command(Transport::Socket, "mkfifo", "gate"));
}

/// A wrapper whose command has started, and waits for [`release`].
fn holder(transport: Transport, wrapper: &str) -> Child {
    make_gate();
    // Not every wrapper passes its own input on.
    let mut holder = command(transport, wrapper, "sh gated").spawn().unwrap();
    assert_eq!(read_line(&mut holder), "ready");
    holder
}

/// Ends the holder's command and returns when that was. We sleep in `then`, out of the way.
fn release<T>(mut holder: Child, then: impl FnOnce() -> T) -> (f64, T) {
    fs::write("gate", "\n").unwrap();
    let result = then();
    let ended = stamp(&mut holder);
    holder.wait().unwrap();
    (ended, result)
}

fn waiter(wrapper: &str) -> Child {
    command(Transport::Socket, wrapper, "stamp")
        .spawn()
        .unwrap()
}

fn finish(mut waiter: Child) -> f64 {
    assert!(waiter.wait().unwrap().success());
    stamp(&mut waiter)
}

/// Long enough for any wrapper to start waiting, and out of step with any polling.
fn settle() {
    sleep(Duration::from_millis(fastrand::u64(800..1000)));
}

fn hand_off(from: &str, to: &str) -> f64 {
    let (holder, waiter) = (holder(Transport::Socket, from), waiter(to));
    settle();
    let (ended, started) = release(holder, || finish(waiter));
    started - ended
}

/// A pglock's parent and monitor.
fn both_processes(parent: &Child) -> [String; 2] {
    let children = fs::read_to_string(format!("/proc/{0}/task/{0}/children", parent.id())).unwrap();
    [parent.id().to_string(), children.trim().into()]
}

fn hand_off_after_crash() -> f64 {
    let (mut holder, waiter) = (holder(Transport::Socket, PGLOCK), waiter(PGLOCK));
    settle();
    let pids = both_processes(&holder).map(|pid| nix::unistd::Pid::from_raw(pid.parse().unwrap()));
    let killed = SystemTime::now()
        .duration_since(UNIX_EPOCH)
        .unwrap()
        .as_secs_f64()
        * 1000.0;
    for pid in pids {
        nix::sys::signal::kill(pid, nix::sys::signal::SIGKILL).unwrap();
    }
    holder.wait().unwrap();
    finish(waiter) - killed
}

/// Measures each wrapper once in each round, in a new order each time.
fn compare(title: &str, wrappers: &[(&str, &str)], rounds: usize, measure: impl Fn(&str) -> f64) {
    let mut samples = vec![vec![]; wrappers.len()];
    let mut order: Vec<usize> = (0..wrappers.len()).collect();
    for _ in 0..rounds {
        fastrand::shuffle(&mut order);
        for &index in &order {
            samples[index].push(measure(wrappers[index].1));
        }
    }
    println!("\n{title}, median of {rounds}");
    let medians: Vec<f64> = samples.into_iter().map(median).collect();
    for ((name, _), time) in wrappers.iter().zip(&medians) {
        println!("  {name:<34}{time:9.2} ms {:7.2} x", time / medians[0]);
    }
}

/// The wrappers, with another pglock after this one if `BENCH_OTHER` names one.
fn with_other(wrappers: &[(&'static str, &'static str)]) -> Vec<(&'static str, &'static str)> {
    let other = env::var("BENCH_OTHER")
        .ok()
        .map(|path| ("the other pglock", &*format!("{path} -q 1 --").leak()));
    wrappers.iter().copied().chain(other).collect()
}

/// This pglock, and the one that `BENCH_OTHER` names.
fn binaries() -> Vec<(&'static str, &'static str)> {
    let other = env::var("BENCH_OTHER").map(|path| ("the other pglock", &*path.leak()));
    [("pglock", "pglock")].into_iter().chain(other).collect()
}

fn start_up(transport: Transport, title: &str, wrappers: &[(&'static str, &'static str)]) {
    compare(title, &with_other(wrappers), 101, |wrapper| {
        // The last backend is still exiting.
        sleep(Duration::from_millis(5));
        milliseconds(command(transport, wrapper, "true"))
    });
}

fn slow_hand_offs() {
    println!("\nHand-off with no notification, median and worst of 20");
    let after_other: &dyn Fn() -> f64 = &|| hand_off(BASELINE, PGLOCK);
    for (name, measure) in [
        ("from another program", after_other),
        ("after a crash", &hand_off_after_crash),
    ] {
        let samples: Vec<f64> = (0..20).map(|_| measure()).collect();
        let worst = samples.iter().copied().fold(0.0, f64::max);
        println!("  {name:<34}{:9.0} ms {worst:7.0} ms", median(samples));
    }
}

/// The sum of the numbers on the lines that start with `label`.
fn total(file: &str, label: &str) -> f64 {
    let text = fs::read_to_string(file).unwrap();
    let numbers = text
        .lines()
        .filter_map(|line| line.strip_prefix(label)?.split_whitespace().next());
    numbers.map(|number| number.parse::<f64>().unwrap()).sum()
}

fn footprint() {
    let holder = holder(Transport::Tls, PGLOCK);
    let pids = both_processes(&holder);
    let wake_ups = || -> f64 {
        let threads = pids
            .iter()
            .flat_map(|pid| fs::read_dir(format!("/proc/{pid}/task")).unwrap());
        let status = threads.map(|thread| format!("{}/status", thread.unwrap().path().display()));
        status
            .map(|file| total(&file, "voluntary_ctxt_switches:"))
            .sum()
    };
    let counts = [1, 8, 2].map(|seconds| {
        sleep(Duration::from_secs(seconds));
        wake_ups()
    });
    let [memory, private] = ["Pss:", "Pss_Anon:"].map(|label| {
        pids.iter()
            .map(|pid| total(&format!("/proc/{pid}/smaps_rollup"), label))
            .sum::<f64>()
    });
    release(holder, || ());
    let holders: Vec<Child> = (0..20)
        .map(|_| {
            command(Transport::Tls, "pglock -s 1 --", "sleep 4")
                .spawn()
                .unwrap()
        })
        .collect();
    sleep(Duration::from_secs(3));
    let pids = holders.iter().flat_map(both_processes);
    let of_twenty: f64 = pids
        .map(|pid| total(&format!("/proc/{pid}/smaps_rollup"), "Pss:"))
        .sum();
    for mut holder in holders {
        assert!(holder.wait().unwrap().success());
    }
    println!("\nHolding over TLS, all threads of both processes");
    println!("  {:<34}{:9.2} MiB", "memory (PSS)", memory / 1024.0);
    println!(
        "  {:<34}{:9.2} MiB",
        "of which not shared code",
        private / 1024.0
    );
    println!(
        "  {:<34}{:9.2} MiB",
        "PSS for each of 20 holders",
        of_twenty / 20.0 / 1024.0
    );
    println!(
        "  {:<34}{:9}",
        "wake-ups in 8 s with one heartbeat",
        counts[1] - counts[0]
    );
    println!(
        "  {:<34}{:9}",
        "wake-ups for one heartbeat",
        counts[2] - counts[1]
    );
}

/// Lines up `count` waiters behind a holder.
fn line_up(count: usize) -> Vec<Child> {
    let waiters = (0..count).map(|_| waiter(PGLOCK)).collect();
    while output(command(Transport::Socket, "pglock", "--list"))
        .matches("waiting")
        .count()
        < count
    {
        sleep(Duration::from_millis(200));
    }
    waiters
}

fn drain(count: usize) -> f64 {
    let (holder, waiters) = (holder(Transport::Socket, PGLOCK), line_up(count));
    sleep(Duration::from_secs(2));
    settle();
    let (ended, last) = release(holder, || {
        waiters.into_iter().map(finish).fold(0.0, f64::max)
    });
    (last - ended) / count as f64
}

fn drain_pooled(wrapper: &str) -> f64 {
    let wrapper = wrapper.replace(" -q ", " -q -p 6432 ");
    let (holder, waiters): (_, Vec<_>) = (
        holder(Transport::Socket, &wrapper),
        (0..20).map(|_| waiter(&wrapper)).collect(),
    );
    sleep(Duration::from_secs(2));
    settle();
    let (ended, last) = release(holder, || {
        waiters.into_iter().map(finish).fold(0.0, f64::max)
    });
    last - ended
}

fn repack(wrapper: &str) -> f64 {
    let repack = "pg_repack -d postgres";
    if wrapper.is_empty() {
        return milliseconds(command(Transport::Socket, "", repack));
    }
    let (holder, waiters) = (holder(Transport::Socket, wrapper), line_up(3));
    let time = milliseconds(command(Transport::Socket, "", repack));
    release(holder, || waiters.into_iter().map(finish).count());
    time
}

fn main() {
    fs::write("gated", "exec stamp wait 0<>gate").unwrap();
    let chosen: Vec<String> = env::args().skip(1).collect();
    let wanted = |name: &str| chosen.is_empty() || chosen.iter().any(|word| word == name);
    if wanted("socket") {
        start_up(Transport::Socket, "Running true, Unix socket", &WRAPPERS);
    }
    if wanted("record") {
        let wrappers = [
            WRAPPERS[0],
            ("pglock, no record", PGLOCK),
            ("with the record", "pglock -q -d recorded 1 --"),
            ("and --survive", "pglock -q -d recorded --survive 1 1 --"),
            ("a million rows under the key", "pglock -q -d one_key 1 --"),
            (
                "a million under a thousand keys",
                "pglock -q -d many_keys 1 --",
            ),
            WRAPPERS[3],
        ];
        start_up(
            Transport::Socket,
            "Running true with the record, Unix socket",
            &wrappers,
        );
    }
    if wanted("status") {
        let binaries = binaries();
        for option in ["--status", "--history"] {
            for keys in [100_000, 1_000_000] {
                let (title, arguments) = (
                    format!("{option} for {keys} keys"),
                    format!("-d keys_{keys} {option}"),
                );
                compare(&title, &binaries, 3, |binary| {
                    milliseconds(command(Transport::Socket, binary, &arguments))
                });
            }
        }
    }
    if wanted("tls") {
        start_up(
            Transport::Tls,
            "Running true, TCP with TLS and SCRAM",
            &WRAPPERS[..3],
        );
        start_up(
            Transport::Prefer,
            "The same with sslmode=prefer",
            &WRAPPERS[..3],
        );
    }
    if wanted("hand-off") {
        let wrappers = [
            &WRAPPERS[..],
            &[("pglock --server-queue", "pglock -q --server-queue 1 --")],
        ]
        .concat();
        compare("Hand-off", &with_other(&wrappers), 21, |wrapper| {
            hand_off(wrapper, wrapper)
        });
    }
    if wanted("crash") {
        slow_hand_offs();
    }
    if wanted("footprint") {
        footprint();
    }
    if wanted("drain") {
        let lines = [("50 waiters", "50"), ("500 waiters", "500")];
        compare("Time for each hand-off in a line", &lines, 5, |count| {
            drain(count.parse().unwrap())
        });
    }
    if wanted("pooled") {
        compare(
            "A line of 20 behind PgBouncer",
            &with_other(&WRAPPERS[1..2]),
            5,
            drain_pooled,
        );
    }
    if wanted("features") {
        features::measure();
    }
    if wanted("exit") {
        exits::measure();
    }
    if wanted("scale") {
        scale::measure();
    }
    if wanted("pause") {
        scale::measure_pauses();
    }
    if wanted("repack") {
        let holders = [
            ("alone", ""),
            ("a holder and three waiters", PGLOCK),
            (
                "the same, holding through PgBouncer",
                "pglock -q -p 6432 1 --",
            ),
        ];
        compare("pg_repack of ten tables", &holders, 5, repack);
    }
}
