//! What a failed command leaves running keeps the lock for a time, and gets no signal.

use crate::support::process::state;
use crate::support::statements::{WORK, WORKING};
use crate::support::*;

const WAITS: &str = "the command has failed, and has left";
const LETS_GO: &str = "--wait-all waits for all";

#[test]
fn the_next_job_starts_only_after_the_step() {
    let server = Server::start();
    let holder = server.start("pglock 1 -c 'set -e; stubborn A & false; wait'");
    server.await_file("log");
    let next = server.queue("pglock 1 -c 'echo B >>log; sleep .1'");
    holder.await_stderr(WAITS);
    holder.await_stderr("stubborn (pid ");
    server.open("A");
    holder.finish().exits(1).never_says(LETS_GO);
    next.finish().exits(0);
    assert_eq!(server.turns(), "A B");
}

#[test]
fn a_logger_that_ends_with_its_input_is_not_told_of() {
    Server::start()
        .run("pglock 1 bash -c 'exec > >(cat >out); echo it; exit 3'")
        .exits(3)
        .is_silent();
}

#[test]
fn whatever_ends_the_wait_the_daemon_lives_and_the_status_stays() {
    in_parallel(["ttl", "limit", "signal", "revoke", "evict"], |end| {
        let server = Server::start();
        let options = match end {
            "ttl" => "--ttl 3",
            "limit" => "--ttl 1h --max-runtime 3",
            _ => "--ttl 1h",
        };
        server.write("daemon", "trap 'echo >>got' TERM HUP INT CONT; echo $$ >pid; while [ -e alive ]; do sleep .05; done");
        let holder = server.start(&format!("pglock {options} 1 -c 'sh daemon & exit 3'"));
        holder.await_stderr(WAITS);
        match end {
            "signal" => holder.signal(SIGTERM),
            "revoke" => server.revoke(1),
            "evict" => drop(server.ok("pglock --evict 1")),
            _ => {}
        }
        holder.finish().exits(3).says(LETS_GO);
        assert!(!server.is_busy("1") && !server.has("got"), "{end}");
        assert!(state(&server.await_file("pid")).is_some_and(|it| it != 'T'));
    });
}

#[test]
fn a_daemon_that_runs_pglock_now_and_then_does_not_lengthen_the_wait() {
    let server = Server::start();
    server.write(
        "daemon",
        "while [ -e alive ]; do sleep 1; pglock 1 true; done",
    );
    server
        .run("pglock --ttl 4 1 -c 'sh daemon & exit 3'")
        .exits(3)
        .says(LETS_GO);
}

#[test]
fn past_the_ttl_its_statement_is_waited_for_and_not_the_next() {
    in_parallel(
        [(false, false), (true, false), (true, true)],
        |(over_tcp, by_signal)| {
            let server = Server::start();
            let shell = if over_tcp {
                server.tcp()
            } else {
                server.clone()
            };
            let step = format!("psql -c '{WORK}' -c '{WORK}' 2>/dev/null");
            let holder = shell.start(&format!("pglock --ttl 2 1 -c \"{step} & exit 3\""));
            holder.await_stderr("has left is in a statement");
            throughout(seconds(3), "the lock", || server.is_busy("1"));
            if by_signal {
                holder.signal(SIGTERM);
            } else {
                server.cancel(WORKING);
            }
            holder.finish().exits(3).says(LETS_GO);
            server.await_sql(WORKING, 1);
        },
    );
}

#[test]
fn a_replication_connection_is_not() {
    let server = Server::start();
    server
        .tcp()
        .run("mkdir wal; pglock --ttl 2 1 -c 'pg_receivewal -D wal & exit 3'")
        .exits(3)
        .says(LETS_GO);
}

#[test]
#[ignore = "needs PgBouncer"]
fn a_user_who_gave_tag_sessions_is_not_advised_to() {
    let server = Server::start();
    let pooler = Pooler::over_socket(&server, 4);
    let job = format!("setsid gate daemon & timeout 2 psql -c '{WORK}'");
    let holder = pooler.start(&format!("pglock --tag-sessions 1 -c \"{job}\""));
    holder.await_stderr("keeping the lock until it ends");
    server.cancel(WORKING);
    holder.finish().exits(124).never_says("--tag-sessions");
}

#[test]
fn the_commands_own_statement_is_ended_while_its_step_is_waited_for() {
    let server = Server::start();
    let job = format!("gate step & timeout 2 psql -c '{WORK}'");
    let holder = server.tcp().start(&format!("pglock 1 -c \"{job}\""));
    holder.await_stderr(WAITS);
    server.await_sql(WORKING, 0);
    assert!(server.is_busy("1"));
    server.open("step");
    holder.finish().exits(124);
}

#[test]
#[ignore = "needs PgBouncer"]
fn a_step_or_a_daemon_hides_no_pooled_statement() {
    let cases = [
        ("", "gate step", 124),
        ("--tag-sessions", "setsid gate daemon", 3),
    ];
    in_parallel(cases, |(options, other, status)| {
        let server = Server::start();
        let pooler = Pooler::over_socket(&server, 4);
        let job = format!("{other} & timeout 2 psql -c '{WORK}'; exit {status}");
        let holder = pooler.start(&format!("pglock {options} 1 -c \"{job}\""));
        holder.await_stderr("is still running (backend");
        server.open("step");
        throughout(seconds(1), "the lock", || server.is_busy("1"));
        server.cancel(WORKING);
        holder.finish().exits(status);
    });
}
