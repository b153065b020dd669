//! `--once` runs a command once for each ID, and `--history` tells what ran.

use std::collections::HashMap;

use serde_json::{Value, json};

use crate::support::*;

#[test]
fn a_success_is_not_repeated_and_waits_for_no_lock() {
    let server = Server::with_record();
    server.ok("pglock --once v1 job --also 2 -c 'echo v1 >>log'");
    let _holder = server.hold("job", "other");
    for options in ["--once v1", "--once $' v1\\r\\n' --retry -n"] {
        let said = server
            .run(&format!("pglock {options} job touch ran"))
            .exits(0);
        let said = said.says("ID v1, started 20").says(&server.ok("uname -n"));
        assert_eq!(said.stderr.lines().count(), 1);
    }
    for options in ["-q", "-E 0"] {
        server
            .run(&format!("pglock {options} --once v1 job touch ran"))
            .exits(0)
            .is_silent();
    }
    server.ok("pglock --once v1 2 -c 'echo also >>log'");
    assert!(server.turns() == "v1 also" && !server.has("ran"));
}

#[test]
fn a_failure_is_reported_with_its_status_until_it_is_retried() {
    let server = Server::with_record();
    server.run("pglock --once v1 job ./absent").exits(127);
    server.run("pglock --once v1 job -c ./absent").exits(127);
    let host = server.ok("uname -n");
    let said = server
        .run("pglock --once v1 job touch ran")
        .exits(127)
        .says(&host)
        .says("status 127")
        .says("--retry");
    assert_eq!(said.stderr.lines().count(), 1);
    server
        .run("pglock -E 9 --once v1 job touch ran")
        .exits(9)
        .says("--retry");
    server
        .run("pglock -E 0 --once v1 job touch ran")
        .exits(0)
        .is_silent();
    server
        .run("pglock --retry --once v1 job -c 'exit 3'")
        .exits(3);
    server.run("pglock --once v1 job touch ran").exits(3);
    server.ok("pglock --retry --once v1 job true && pglock --once v1 job touch ran");

    let stopped = server.start("pglock --once v2 job -c 'trap \"exit 0\" TERM; gate job & wait'");
    server.await_file("job.in");
    stopped.signal(SIGTERM);
    stopped.finish().exits(0);
    server
        .run("pglock --once v2 job touch ran")
        .exits(75)
        .says("was stopped");
    assert!(!server.has("ran"));
}

#[test]
fn a_command_that_ends_just_before_pglock_is_killed_is_recorded_with_its_own_status() {
    let server = Server::with_record();
    let holder = server.start("pglock -v --once v1 1 -c 'gate child & gate job; exit 3'");
    server.await_file("job.in");
    // With a child left over, the monitor waits to hear from the parent before it ends the run.
    holder.signal(SIGSTOP);
    server.open("job");
    holder.await_stderr("ended with status 3");
    holder.signal(SIGKILL);
    holder.finish().dies_of(SIGKILL);
    server
        .run("pglock --once v1 1 touch ran")
        .exits(3)
        .says("with status 3");
    server.open("child");
    assert!(!server.has("ran"));
}

#[test]
fn a_run_that_is_under_way_is_waited_for_and_then_looked_at_again() {
    for (how, status) in [("ends", 0), ("is lost", 75)] {
        let server = Server::with_record();
        let relay = Relay::to(server.port);
        let _first = server
            .over_tcp(relay.port)
            .hold("--ttl 2 --once v1 1", "job");
        server.run("pglock -n --once v1 1 touch ran").exits(1);
        let second = server.queue("pglock --once v1 1 touch ran");
        if how == "ends" {
            server.open("job")
        } else {
            relay.set_silent(true)
        }
        second.finish().exits(status);
        server.run("pglock --once v1 1 touch ran").exits(status);
        assert!(!server.has("ran"));
    }
}

#[test]
fn its_end_waits_for_a_synchronous_standby() {
    let primary = Server::with_settings("synchronous_standby_names = '*'");
    let standby = primary.standby();
    primary.ok("pglock --init");
    let holder = primary.hold("--once v1 1", "job");
    standby.control("stop");
    primary.open("job");
    primary.await_sql(
        "SELECT count(*) FROM pg_stat_activity WHERE wait_event = 'SyncRep'",
        1,
    );
    assert!(primary.is_busy("1"));
    standby.control("start");
    holder.finish().exits(0).is_silent();
}

#[test]
fn what_makes_no_sense_is_refused() {
    let server = Server::start();
    for line in ["--once v1 1 touch ran", "--history"] {
        server
            .run(&format!("pglock {line}"))
            .exits(69)
            .says("pglock --init");
    }
    server.ok("pglock --init");
    for (line, cause) in [
        ("pglock --once ''", "ID is empty"),
        ("pglock --once $(printf %0257d 0)", "at most 256 bytes"),
        ("pglock --once '$(GIT_SHA)'", "not expanded"),
        ("pglock --once 'v-${sha}'", "not expanded"),
        ("pglock --once 'v-$GIT_SHA'", "not expanded"),
        ("pglock --once '$sha'", "not expanded"),
        ("pglock --once '{{ .Values.tag }}'", "not expanded"),
        (
            "pglock --once '<< pipeline.git.revision >>'",
            "not expanded",
        ),
        ("pglock --once 'v<no value>'", "not expanded"),
        ("pglock --once 'v-%BUILD_ID%'", "not expanded"),
        ("pglock --once v1 --leader", "--leader"),
        ("pglock --once v1 -s", "--shared"),
        ("pglock --once v1 --slots 2", "--slots"),
        ("pglock --once v1 --no-record", "--no-record"),
        ("pglock --retry", "--retry needs --once or --once-per"),
        ("PGLOCK_OPTIONS='--once v1' pglock", "PGLOCK_OPTIONS"),
        ("pglock 1 pglock --once v1", "inside a pglock that holds 1"),
    ] {
        server
            .run(&format!("{line} 1 touch ran"))
            .exits(64)
            .says(cause);
    }
    server.run("pglock --once v1 --hold 1").exits(64);
    for id in ["refund-5$", "US$20", "caf%C3%A9", "100%", "{a}"] {
        server.ok(&format!("pglock --once '{id}' 1 true"));
    }
    assert!(!server.has("ran"));
    server.ok(
        "pglock 2 pglock --once \"it's \\\\ é\" 1 true && pglock --once \"it's \\\\ é\" 1 false",
    );
}

#[test]
fn history_lists_a_keys_runs_or_each_keys_last_run_and_last_success() {
    let server = Server::with_record();
    server
        .run("pglock --history")
        .exits(0)
        .says("no run is recorded");
    server
        .run("for n in $(seq 21); do pglock --once $n nightly true; done; pglock nightly false")
        .exits(1);
    let _holder = server.hold("--slots 2 5", "job");
    server.ok("pglock --once $'\\e[2J' 6 true");
    let read = |key: &str| {
        serde_json::from_str::<Vec<Value>>(&server.ok(&format!("pglock --history {key} --json")))
            .unwrap()
    };

    let mut runs = read("nightly");
    assert_eq!(
        (
            runs.len(),
            server.ok("pglock --history nightly").lines().count()
        ),
        (22, 21)
    );
    let [started, ran, pid] = ["started", "ran_seconds", "pid"].map(|field| runs[1][field].take());
    assert!(
        humantime::parse_rfc3339(started.as_str().unwrap()).is_ok() && ran.is_f64() && pid.is_u64()
    );
    let expected = json!({
        "key": server.ok("pglock --print-key nightly"), "name": "nightly", "once": "21", "mode": "exclusive",
        "slot": null, "host": server.ok("uname -n"), "pid": null, "program": "true", "user": "postgres",
        "started": null, "ran_seconds": null, "outcome": "ran", "status": 0,
    });
    assert_eq!(runs[1], expected);
    let brief = |run: &Value| format!("{} {} {}", run["slot"], run["outcome"], run["status"]);
    let last: Vec<String> = read("").iter().map(brief).collect();
    assert_eq!(
        last,
        [
            r#"null "ran" 1"#,
            r#"null "ran" 0"#,
            r#"1 "running" null"#,
            r#"null "ran" 0"#
        ]
    );
    assert!(
        !server
            .ok("pglock --history; pglock --history --json")
            .contains('\x1b')
    );
}

/// `ONCE_CONTENDERS` and `ONCE_IDS` set its size.
#[test]
fn under_restarts_and_kills_no_id_runs_twice_and_each_is_run_or_reported() {
    let setting =
        |name, default| std::env::var(name).map_or(default, |it| it.parse::<usize>().unwrap());
    let (server, mut random) = (Server::with_record(), fastrand::Rng::with_seed(21));
    let (contenders, ids, mut failed) = (setting("ONCE_CONTENDERS", 12), setting("ONCE_IDS", 6), 0);
    for id in 0..ids {
        let line = format!(
            "pglock --ttl 4 --connect-wait 1m --once {id} 1 -c 'echo {id} $PPID >>log; gate {id}; sleep .1; echo >{id}.done'"
        );
        let all: Vec<_> = (0..contenders).map(|_| server.start(&line)).collect();
        // Every other fault waits for the job, and every third for its last step.
        if id % 3 == 2 {
            server.open(&id.to_string());
            server.await_file(&format!("{id}.done"));
        }
        let is_started = || {
            server
                .read("log")
                .lines()
                .any(|line| line.starts_with(&format!("{id} ")))
        };
        until("the job", || id % 2 == 0 || is_started());
        let monitor = server
            .read("log")
            .lines()
            .last()
            .and_then(|line| line.split(' ').nth(1)?.parse().ok());
        let victim = all
            .iter()
            .find(|it| it.monitor().map(|pid| pid.as_raw()) == monitor)
            .unwrap_or(&all[random.usize(..contenders)]);
        match id % 5 {
            0 => server.control("restart"),
            1 => server.control("restart -m immediate"),
            fault => {
                let targets = [
                    if fault > 2 { victim.monitor() } else { None },
                    (fault != 3).then(|| victim.pid()),
                ];
                for pid in targets.into_iter().flatten() {
                    let _ = nix::sys::signal::kill(pid, SIGKILL);
                }
            }
        }
        server.open(&id.to_string());
        let outputs: Vec<_> = all.into_iter().map(process::Process::finish).collect();
        let late = server.run(&line);
        assert!(
            late.status == 0 || late.stderr.contains("--retry"),
            "{late:?}"
        );
        failed += usize::from(late.status != 0);
        for output in outputs.iter().chain([&late]) {
            assert!([0, 70, 75, 143, -9].contains(&output.status), "{output:?}");
            assert!(
                output.status != 0 || server.has(&format!("{id}.done")),
                "{output:?}"
            );
        }
    }
    let mut runs = HashMap::<String, u32>::new();
    for line in server.read("log").lines() {
        *runs
            .entry(line.split(' ').next().unwrap().into())
            .or_default() += 1;
    }
    println!(
        "{contenders} contenders for each of {ids} IDs: {} ran, {failed} were reported as failed",
        runs.len()
    );
    assert!(
        runs.values().all(|&count| count == 1) && failed > 0,
        "{runs:?}"
    );
}

#[test]
fn an_id_that_means_a_period_is_refused_unless_the_key_has_it() {
    let server = Server::with_record();
    for (id, length) in [
        ("1d", "1d"),
        ("Daily", "1d"),
        ("hourly", "1h"),
        ("15m", "15m"),
        ("1d@22:00", "1d@22:00"),
    ] {
        let output = server.run(&format!("pglock --once {id} 1 touch ran"));
        output.exits(64).says(&format!("--once-per {length}"));
    }
    server
        .run("pglock --once-per daily 1 touch ran")
        .exits(64)
        .says("write 1d");
    for id in ["3600", "1e1", "7m", "daily-2"] {
        server.ok(&format!("pglock --once {id} 1 true"));
    }
    server.sql("UPDATE pglock.runs SET once = 'daily' WHERE once = 'daily-2'");
    server
        .run("pglock --once daily 1 touch ran")
        .exits(0)
        .says("succeeded");
    assert!(!server.has("ran"));
}
