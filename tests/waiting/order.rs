//! Waiters on direct connections run in the order in which they came.

use crate::support::process::Process;
use crate::support::*;

fn line_up(server: &Server, options: &str, name: impl ToString) -> Process {
    server.queue(&format!(
        "pglock -q {options} 1 -c 'echo {} >>log'",
        name.to_string()
    ))
}

#[test]
fn a_long_line_keeps_its_order_when_waiters_drop_out() {
    let server = Server::start();
    let _holder = server.hold("1", "job");
    let mut waiters: Vec<_> = (0..20)
        .map(|n| line_up(&server, if n % 5 == 2 { "--xact" } else { "" }, n))
        .collect();
    for (n, signal) in [(12, SIGKILL), (4, SIGTERM), (0, SIGKILL)] {
        waiters.remove(n).signal_group(signal);
    }
    waiters.push(line_up(&server, "", 20));
    server.open("job");
    for waiter in waiters {
        waiter.finish().exits(0);
    }
    assert_eq!(
        server.turns(),
        "1 2 3 5 6 7 8 9 10 11 13 14 15 16 17 18 19 20"
    );
    assert_eq!(server.advisory_locks(), 0);
}

#[test]
#[ignore = "needs PgBouncer"]
fn shared_newcomers_wait_behind_an_exclusive_waiter_and_then_run_together() {
    let server = Server::start();
    let pooler = Pooler::start(&server, "transaction", 3);
    let _reader = server.hold("-s 1", "reader");
    assert!(!server.is_busy("-s 1"));
    let _writer = server.queue("pglock 1 gate writer");
    server.run("pglock -ns 1 true").exits(1).says("is next");
    pooler.run("pglock -w .5 -s 1 true").exits(1);
    let _late = ["a", "b"].map(|name| server.queue(&format!("pglock -s 1 gate {name}")));
    server.open("reader");
    server.await_file("writer.in");
    assert!(!server.has("a.in") && !server.has("b.in"));
    server.open("writer");
    server.await_file("a.in");
    server.await_file("b.in");
}

#[test]
fn simultaneous_tries_are_never_refused_without_cause() {
    let server = Server::start();
    let tries: Vec<_> = (0..6)
        .map(|_| server.start("for i in {1..10}; do pglock -ns 1 true || exit; done"))
        .collect();
    for try_ in tries {
        try_.finish().exits(0);
    }
}

#[test]
fn a_stopped_waiter_does_not_hold_up_a_free_key() {
    let server = Server::start();
    let holder = server.hold("1", "job");
    let (stopped, next) = (
        line_up(&server, "--ttl 1h", "stopped"),
        line_up(&server, "", "next"),
    );
    stopped.signal_group(SIGSTOP);
    server.open("job");
    holder.finish().exits(0);
    next.finish().exits(0);
    assert!(!server.is_busy("1"));
    stopped.signal_group(SIGCONT);
    stopped.finish().exits(0);
    assert_eq!(server.turns(), "next stopped");
}

#[test]
#[ignore = "needs PgBouncer"]
fn server_queue_blocks_in_the_server_and_leaves_nothing_there() {
    let server = Server::start();
    let pooler = Pooler::start(&server, "transaction", 3);
    let blocked = "SELECT count(*) FROM pg_locks WHERE NOT granted";
    for shell in [&*server, &*pooler] {
        let other = server.session("SELECT pg_advisory_lock(1)");
        shell
            .run("pglock --server-queue -w .3 1 true")
            .exits(1)
            .says("held by bystander");
        for signal in [SIGTERM, SIGKILL] {
            server.await_sql(blocked, 0);
            let waiter = server.queue_from(shell, "pglock --server-queue 1 true");
            waiter.signal(signal);
            waiter.finish().dies_of(signal);
        }
        server.await_sql(blocked, 0);
        let patient = server.queue_from(shell, "pglock --server-queue --ttl 2 1 --also 2 true");
        throughout(seconds(2), "one blocked backend", || {
            server.sql(blocked) == "1"
        });
        drop(other);
        patient.finish().exits(0).never_says("pglock: lost");
    }
}
