//! Behind a pooler the lock still excludes, or pglock refuses. The pool is left as it was found.

use crate::support::*;

const MODES: [&str; 2] = ["session", "transaction"];

#[test]
#[ignore = "needs PgBouncer"]
fn the_lock_excludes_and_nothing_stays_on_the_backend() {
    for mode in MODES {
        let server = Server::start();
        let pooler = Pooler::start(&server, mode, 3);
        let settings = "psql -Atc \"SELECT name, setting FROM pg_settings WHERE source = 'session' AND name ~ 'timeout|search|default'\"";
        for options in ["", "--xact", "--fence", "--xact --fence", "--slots 1"] {
            let name = format!("job{}", options.replace(' ', ""));
            let holder = pooler.hold(&format!("{options} 1"), &name);
            assert!(pooler.is_busy("1") && pooler.is_busy("--xact 1") && server.is_busy("1"));
            server.open(&name);
            holder.finish().exits(0).is_silent();
            assert_eq!(
                (server.advisory_locks(), pooler.ok(settings).as_str()),
                (0, "")
            );
        }
        for name in ["parent", "both"] {
            let holder = pooler.hold("1", name);
            if name == "both" {
                holder.signal(SIGSTOP);
                holder.signal_monitor(SIGKILL);
            }
            holder.signal(SIGKILL);
            until("no lock", || server.advisory_locks() == 0);
            assert_eq!(pooler.ok(settings), "");
        }
    }
}

#[test]
#[ignore = "needs PgBouncer"]
fn eight_contenders_that_also_query_share_a_pool_of_three() {
    for mode in MODES {
        let server = Server::start();
        let pooler = Pooler::start(&server, mode, 3);
        let job = |n| {
            format!(
                "pglock -q 1 -c 'echo {n} >>log; psql -c \"SELECT pg_sleep(.1)\"; echo {n} >>log'"
            )
        };
        let contenders: Vec<_> = (0..8).map(|n| pooler.start(&job(n))).collect();
        for contender in contenders {
            contender.finish().exits(0);
        }
        assert_eq!(server.turns().split(' ').count(), 8);
    }
}

#[test]
#[ignore = "needs PgBouncer"]
fn in_transaction_mode_a_waiter_stays_logged_in() {
    let server = Server::start();
    let pooler = Pooler::start(&server, "transaction", 3);
    let _holder = pooler.hold("1", "job");
    let waiter = pooler.start("pglock 1 true");
    waiter.await_stderr("waiting");
    let logins = pooler.logins();
    throughout(seconds(2), "no new login", || pooler.logins() == logins);
    server.open("job");
    waiter.finish().exits(0);
}

#[test]
#[ignore = "needs PgBouncer"]
fn a_waiter_polls_sooner_only_a_few_times_and_keeps_no_marker_under_its_job() {
    let server = Server::start();
    let pooler = Pooler::start(&server, "transaction", 3);
    let relay = Relay::to(pooler.port);
    let _holder = server.hold("1", "first");
    // It has the low marker all the time.
    let _direct = server.queue("pglock 1 true");
    let shell = server.over_tcp(relay.port).with("PGSSLMODE", "disable");
    let _waiter = shell.start("pglock -q 1 gate second");
    until("the quick polls", || relay.queries() > 20);
    let (began, before) = (std::time::Instant::now(), relay.queries());
    until("more polls", || relay.queries() > before + 5);
    assert!(began.elapsed() >= seconds(1));

    server.open("first");
    server.await_file("second.in");
    server.await_sql(
        "SELECT count(*) FROM pg_locks WHERE classid = x'70676C00'::int",
        0,
    );
}

#[test]
#[ignore = "needs PgBouncer"]
fn statement_mode_is_refused() {
    let server = Server::start();
    let pooler = Pooler::start(&server, "statement", 3);
    for options in ["", "--xact", "--leader"] {
        pooler
            .run(&format!("pglock {options} 1 touch ran"))
            .exits(69)
            .says("statement pooling");
    }
    until("no lock", || server.advisory_locks() == 0);
    assert!(!server.has("ran"));
}

#[test]
#[ignore = "needs PgBouncer"]
fn a_lock_that_another_client_left_on_the_backend_is_not_taken_for_ours() {
    let server = Server::start();
    let pooler = Pooler::start(&server, "transaction", 1);
    pooler.ok("psql -c 'SELECT pg_advisory_lock(1)'");
    pooler
        .run("pglock -n 1 true")
        .exits(1)
        .says("another client left it");
    pooler.run("pglock -w .5 1 true").exits(1);
    assert!(!pooler.is_busy("2"));
    assert_eq!(server.advisory_locks(), 1);
}

#[test]
#[ignore = "needs PgBouncer"]
fn the_pinning_transaction_is_renewed_and_holds_no_snapshot() {
    let server = Server::start();
    let pooler = Pooler::start(&server, "transaction", 3);
    let _holder = pooler.hold("--keepalive 1h 1", "job");
    let of_holder = |what| {
        format!(
            "SELECT {what} FROM pg_stat_activity WHERE pid = {}",
            server.holders(1)
        )
    };
    server.await_sql(&of_holder("state, backend_xmin"), "idle in transaction|");
    let first = server.sql(&of_holder("xact_start"));
    until("a new transaction", || {
        server.sql(&of_holder("xact_start")) != first
    });
}

#[test]
#[ignore = "needs PgBouncer"]
fn xact_holds_a_transaction_lock_in_a_transaction_that_is_renewed() {
    let server = Server::with_settings("log_statement = all");
    let pooler = Pooler::start(&server, "transaction", 3);
    let _holder = pooler.hold("--xact 1", "pooled");
    let _waiter = server.queue("pglock --xact 1 gate direct");
    server.open("pooled");
    server.await_file("direct.in");
    let began = || {
        server.sql(&format!(
            "SELECT xact_start FROM pg_stat_activity WHERE pid = {}",
            server.holders(1)
        ))
    };
    let first = began();
    until("another transaction", || {
        let now = began();
        assert!(!now.is_empty() && pooler.is_busy("1"));
        now != first
    });
    assert!(server.log().contains("xact_lock('1'::int8)"));
}

#[test]
#[ignore = "needs PgBouncer"]
fn no_name_is_left_on_a_pooled_backend() {
    let server = Server::with_record();
    let pooler = Pooler::start(&server, "transaction", 2);
    let _holder = server.hold("2", "job");
    let names = "SELECT count(*) FROM pg_stat_activity WHERE application_name LIKE 'pglock%' AND client_port > 0";
    for line in [
        "1 true",
        "--no-record 1 true",
        "--xact 1 sleep .1",
        "-w .5 2 true",
        "--list",
        "--once a 1 true",
    ] {
        pooler.run(&format!("pglock {line}"));
        assert_eq!(server.sql(names), "0", "{line}");
    }
}

/// This is PgDog's answer to a message that begins a transaction and has settings.
#[test]
fn pgdog_is_refused_with_what_it_needs() {
    let pgdog = Impostor::rejecting("multi-statement queries cannot mix SET with other commands");
    pgdog
        .shell()
        .run("pglock 1 touch ran")
        .exits(69)
        .says("PgDog")
        .says("direct connection");
}
