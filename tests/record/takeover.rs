//! `--once-per --retry` waits for the period's run, and takes over if that fails.

use crate::support::process::Process;
use crate::support::*;

fn waiter(server: &Server, job: &str) -> Process {
    let waiter = server.start(&format!("pglock -v --retry --once-per 1month 1 -c '{job}'"));
    waiter.await_stderr("to take over if it fails");
    waiter
}

#[test]
fn a_replacement_runs_once_the_drained_pod_has_cleaned_up() {
    let server = Server::with_record();
    let drained =
        server.start("pglock --retry --signal TERM --kill-after 20 --once-per 1month 1 stubborn A");
    server.await_file("log");
    drained.signal(SIGTERM);
    let replacement = waiter(&server, "echo B >>log; exit 4");
    server.open("A");
    replacement.finish().exits(4);
    assert_eq!(server.turns(), "A B");
}

#[test]
fn one_host_takes_over_and_the_others_do_not_follow_it() {
    let server = Server::with_record();
    let _first = server.start("pglock --min-hold 5 --once-per 1month 1 -c 'gate first; exit 3'");
    server.await_file("first.in");
    // The winner has no row for a second, long after the others have connected.
    let line = "pglock -v --lock-delay 1 --retry --once-per 1month 1 -c 'echo B >>log; exit 4'";
    let hosts = [(); 4].map(|()| server.start(line));
    for host in &hosts {
        host.await_stderr("to take over if it fails");
    }
    server.open("first");
    for host in hosts {
        let output = host.finish();
        assert!([0, 4].contains(&output.status), "{output:?}");
    }
    assert_eq!(server.read("log"), "B\n");
}

#[test]
fn not_after_a_success_an_eviction_or_max_runtime() {
    in_parallel(
        [("success", 0), ("evict", 75), ("limit", 124)],
        |(end, status)| {
            let server = Server::with_record();
            let limit = if end == "limit" { 4 } else { 0 };
            let _first = server.hold(
                &format!("--max-runtime {limit} --once-per 1month 1"),
                "first",
            );
            let host = waiter(&server, "touch ran");
            match end {
                "success" => server.open("first"),
                "evict" => drop(server.ok("pglock --evict 1")),
                _ => {}
            }
            host.finish().exits(status);
            assert!(!server.has("ran"), "{end}");
        },
    );
}

#[test]
fn also_from_a_host_that_died_and_through_a_restart() {
    in_parallel([false, true], |restarts| {
        let server = Server::with_record();
        let first = server.hold("--ttl 3 --once-per 1month 1", "first");
        let host = waiter(&server, "touch ran");
        if restarts {
            server.control("stop");
            host.await_stderr("trying again");
            server.control("start");
        } else {
            first.signal(SIGSTOP);
            first.signal_monitor(SIGKILL);
            first.signal(SIGKILL);
        }
        host.finish().exits(0);
        assert!(server.has("ran"));
    });
}

#[test]
#[ignore = "needs faketime"]
fn the_wait_ends_with_the_period() {
    let server = Server::with_record();
    let at = |time| format!("TZ=UTC DONT_FAKE_MONOTONIC=1 faketime '2026-06-01 {time}'");
    let _first = server.start(&format!(
        "{} pglock --once-per 20 1 gate first",
        at("12:00:01")
    ));
    server.await_file("first.in");
    server
        .run(&format!(
            "{} pglock --retry --once-per 20 1 touch ran",
            at("12:00:15")
        ))
        .exits(0)
        .is_silent();
    assert!(!server.has("ran"));
}

#[test]
fn not_from_a_run_so_long_that_a_second_would_keep_the_next_period_out() {
    let server = Server::with_record();
    let _first = server.start("pglock --once-per 1month 1 -c 'gate first; exit 3'");
    server.await_file("first.in");
    let host = waiter(&server, "touch ran");
    server.sql("UPDATE pglock.runs SET started = now() - interval '16 days'");
    server.open("first");
    host.finish().exits(3);
    assert!(!server.has("ran"));
}

#[test]
fn hosts_that_lose_after_an_outage_skip_the_period_as_usual() {
    let server = Server::with_record();
    server.control("stop");
    let line = "pglock -v --lock-delay 2 --once-per 1month 1 -c 'echo A >>log'";
    let mut hosts = [(); 3].map(|()| server.start(line));
    // That is longer than a holder gets to start its run.
    throughout(seconds(6), "they keep trying", || {
        hosts.iter_mut().all(Process::is_running)
    });
    server.control("start");
    for host in hosts {
        host.finish().exits(0);
    }
    assert_eq!(server.read("log"), "A\n");
}

#[test]
fn also_after_another_job_that_was_in_line_for_the_key() {
    let server = Server::with_record();
    let _first = server.start("pglock --once-per 1month 1 -c 'gate first; exit 3'");
    server.await_file("first.in");
    let mut host = waiter(&server, "exit 4");
    let _other = server.queue("pglock 1 gate other");
    server.open("first");
    server.await_file("other.in");
    throughout(seconds(2), "the wait", || host.is_running());
    server.open("other");
    host.finish().exits(4);
}

#[test]
fn also_after_the_record_was_missing_for_a_time() {
    let server = Server::with_record();
    let _first = server.start("pglock --once-per 1month 1 -c 'gate first; exit 3'");
    server.await_file("first.in");
    let host = waiter(&server, "exit 4");
    server.sql("ALTER SCHEMA pglock RENAME TO away");
    host.await_stderr("trying again");
    server.sql("ALTER SCHEMA away RENAME TO pglock");
    server.open("first");
    host.finish().exits(4);
}
