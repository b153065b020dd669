//! By default, a holder that loses its connection takes the lock back, and its job dies under it.

use crate::support::process::Process;
use crate::support::*;

/// It outlasts the second that a waiter leaves a silent holder.
const DYING: &str = "--kill-after 2.5";
const NEXT: &str = "-c 'echo B >>log; sleep .1'";

/// Has B wait behind A, revokes A's lock, and checks that B runs only once A is dead.
#[track_caller]
fn contest(
    server: &Server,
    holder: Process,
    waiter: Process,
    revoke: impl FnOnce(),
) -> process::Output {
    waiter.await_stderr("waiting");
    revoke();
    waiter.finish().exits(0);
    let output = holder.finish();
    assert_eq!(server.turns(), "A B", "{output:?}");
    assert!(!output.stderr.contains("first"), "{output:?}");
    output
}

fn start_a(server: &Server, shell: &Shell, line: &str) -> Process {
    let holder = shell.start(line);
    server.await_file("log");
    holder
}

#[test]
fn in_every_mode_after_a_terminated_backend() {
    let cases = [
        ("1", "1"),
        ("--xact 1", "-s 1"),
        ("-s 1", "1"),
        ("--slots 1 1", "--slots 1 1"),
        ("2 --also 1", "1"),
        ("--hold 1;", "1"),
    ];
    std::thread::scope(|threads| {
        for (first, second) in cases {
            threads.spawn(move || {
                let server = Server::start();
                let holder = start_a(
                    &server,
                    &server,
                    &format!("pglock {DYING} {first} stubborn A; exit"),
                );
                let waiter = server.start(&format!("pglock {second} {NEXT}"));
                let status = contest(&server, holder, waiter, || server.revoke(1)).status;
                assert_eq!(status, if first.contains("hold") { -15 } else { 75 });
            });
        }
    });
}

#[test]
fn after_a_restart() {
    for mode in ["fast", "immediate"] {
        let server = Server::start();
        let holder = start_a(&server, &server, "pglock --kill-after 4 1 stubborn A");
        let waiter = server.start(&format!("pglock 1 {NEXT}"));
        contest(&server, holder, waiter, || {
            server.control(&format!("restart -m {mode}"))
        })
        .exits(75);
    }
}

#[test]
fn after_a_promotion() {
    let primary = Server::start();
    let standby = primary.standby();
    let list = primary.host_list(&standby);
    let holder = start_a(&primary, &list, "pglock --kill-after 5 1 stubborn A");
    let waiter = list.start(&format!("pglock 1 {NEXT}"));
    let fail_over = || {
        primary.control("stop -m immediate");
        standby.control("promote");
    };
    contest(&primary, holder, waiter, fail_over).exits(75);
}

#[test]
#[ignore = "needs PgBouncer"]
fn after_a_poolers_restart_or_a_proxys_cut() {
    let server = Server::start();
    let mut pooler = Pooler::start(&server, "transaction", 4);
    let holder = start_a(&server, &pooler, &format!("pglock {DYING} 1 stubborn A"));
    let waiter = pooler.start(&format!("pglock 1 {NEXT}"));
    contest(&server, holder, waiter, || pooler.restart()).exits(75);

    server.write("log", "");
    let relay = Relay::to(server.port);
    let holder = start_a(
        &server,
        &server.over_tcp(relay.port),
        &format!("pglock {DYING} 1 stubborn A"),
    );
    let waiter = server.start(&format!("pglock 1 {NEXT}"));
    contest(&server, holder, waiter, || relay.reset(true)).exits(75);
}

#[test]
fn a_waiter_that_wins_first_gives_the_key_back_and_keeps_its_place() {
    let server = Server::start();
    let relay = Relay::to(server.port);
    let holder = start_a(
        &server,
        &server.over_tcp(relay.port),
        &format!("pglock {DYING} 1 stubborn A"),
    );
    let first = server.queue("pglock -v 1 -c 'echo B >>log; gate B'");
    let link = Relay::to(server.port);
    let second = server.queue_from(&server.over_tcp(link.port), "pglock -v 1 -c 'echo C >>log'");
    first.await_stderr("waiting");
    relay.set_silent(true);
    server.revoke(1);
    first.await_stderr("starting in");
    relay.set_silent(false);
    holder.finish().exits(75);
    server.await_file("B.in");
    // A try between the release and its NOTIFY would rightly begin to wait, until that came.
    link.set_silent(true);
    server.open("B");
    let first = first.finish().exits(0);
    link.set_silent(false);
    first.says("back to a holder that lost its connection");
    second.finish().exits(0).never_says("starting in");
    assert_eq!(server.turns(), "A B C");
}

#[test]
fn a_newcomer_and_a_pglock_in_the_servers_queue_leave_the_key_to_the_holder() {
    let server = Server::start();
    let holder = start_a(&server, &server, &format!("pglock {DYING} 1 stubborn A"));
    let waiter = server.start(&format!("pglock --server-queue --lock-delay 1 1 {NEXT}"));
    let revoke = || {
        server.revoke(1);
        holder_is_back(&server);
        assert!(server.is_busy("1"));
    };
    contest(&server, holder, waiter, revoke).exits(75);
}

fn holder_is_back(server: &Server) {
    until("the holder", || {
        server
            .ok("pglock --list 1")
            .lines()
            .any(|line| line.contains("held") && line.contains("stubborn"))
    });
}

#[test]
fn the_holder_says_who_got_the_key_first_and_keeps_later_ones_out() {
    let server = Server::start();
    let holder = start_a(&server, &server, "pglock --kill-after 5 1 stubborn A");
    let blocked = server.start("(echo 'SELECT pg_advisory_lock(1);'; gate psql) | psql");
    server.await_sql("SELECT count(*) FROM pg_locks WHERE NOT granted", 1);
    server.revoke(1);
    holder.await_stderr("psql (backend");
    let waiter = server.queue(&format!("pglock 1 {NEXT}"));
    server.open("psql");
    blocked.finish();
    waiter.finish().exits(0);
    holder
        .finish()
        .exits(75)
        .says("first, so the job will not run again");
    assert_eq!(server.turns(), "A B");
}

#[test]
fn an_old_backend_that_still_has_the_key_is_ended_once_the_job_is_gone() {
    let server = Server::start();
    let relay = Relay::to(server.port);
    let holder = start_a(
        &server,
        &server.over_tcp(relay.port),
        "pglock --ttl 1h --kill-after 1 1 stubborn A",
    );
    let waiter = server.start(&format!("pglock --server-queue 1 {NEXT}"));
    contest(&server, holder, waiter, || relay.reset(false)).exits(75);
}
