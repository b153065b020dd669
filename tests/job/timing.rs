//! Holding for longer with `--min-hold`, and for less with `--max-runtime`.

use std::time::Instant;

use crate::support::*;

#[test]
#[ignore = "needs PgBouncer"]
fn min_hold_keeps_the_lock_whatever_the_status_until_a_signal() {
    let server = Server::start();
    let pooler = Pooler::start(&server, "transaction", 3);
    for (shell, job, status) in [(&*server, "true", 0), (&*pooler, "false", 1)] {
        let holder = shell.start(&format!("pglock -v --min-hold 1h 1 {job}"));
        holder.await_stderr("ended");
        assert!(server.is_busy("1"));
        holder.signal(SIGTERM);
        holder.finish().exits(status);
        assert_eq!(server.advisory_locks(), 0);
    }
}

#[test]
fn min_hold_does_not_keep_the_lock_for_a_command_that_could_not_start() {
    let server = Server::start();
    server
        .run("pglock --min-hold 1h 1 no-such-program")
        .exits(127);
    server.run("pglock --min-hold 1h 1 ./alive").exits(126);
    assert_eq!(server.advisory_locks(), 0);
}

#[test]
fn min_hold_ends_by_itself_and_no_sooner() {
    let server = Server::start();
    for line in [
        "pglock --min-hold 1 1 true",
        "pglock --hold --min-hold 1 1; pglock -u 1",
    ] {
        let began = Instant::now();
        server.run(line).exits(0).is_silent();
        assert!(began.elapsed() >= seconds(1));
        assert_eq!(server.advisory_locks(), 0);
    }
}

#[test]
fn a_signal_during_the_job_cancels_min_hold() {
    let server = Server::start();
    let holder = server.hold("--min-hold 1h 1", "job");
    holder.signal(SIGTERM);
    holder.finish().dies_of(SIGTERM);
}

#[test]
fn max_runtime_stops_the_tree_and_exits_124() {
    let server = Server::start();
    let holder =
        server.start("pglock --max-runtime 1 --kill-after .3 1 -c 'setsid stubborn A & wait'");
    server.await_file("log");
    server.ok("pglock -q 1 -c 'echo B >>log; sleep .1'");
    holder.finish().exits(124).says("--max-runtime of 1s");
    assert_eq!(server.turns(), "A B");
    server.run("pglock --max-runtime 1h 1 -c 'exit 3'").exits(3);
    server
        .run("pglock --max-runtime .2 --wait-all 1 -c 'gate daemon &'")
        .exits(124);
}
