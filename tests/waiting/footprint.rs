//! The server is left as it was.

use crate::support::*;

#[test]
fn a_crowd_of_waiters_leaves_connections_for_the_job_and_all_of_them_run() {
    for limit in [
        "ALTER SYSTEM SET max_connections = 23",
        "ALTER ROLE odd CONNECTION LIMIT 20",
        "ALTER DATABASE app CONNECTION LIMIT 20",
    ] {
        let server = Server::start();
        for statement in ["CREATE ROLE odd LOGIN", "CREATE DATABASE app", limit] {
            server.sql(statement);
        }
        server.control("restart");
        let odd = server.with("PGUSER", "odd").with("PGDATABASE", "app");
        let holder = odd.hold("1", "job");
        let waiters: Vec<_> = (0..24)
            .map(|n| odd.start(&format!("pglock 1 -c 'echo {n} >>log'")))
            .collect();
        for waiter in &waiters {
            waiter.await_stderr("waiting");
        }
        server.await_sql("SELECT count(*) <= 16 FROM pg_stat_activity WHERE usename = 'odd' AND backend_start < now() - '1s'::interval", "t");
        until("the job's connection", || {
            odd.run("psql -c 'SELECT 1'").status == 0
        });
        server.open("job");
        for process in waiters.into_iter().chain([holder]) {
            process.finish().exits(0);
        }
        assert_eq!(server.read("log").lines().count(), 24);
    }
}

#[test]
fn waiters_with_no_room_log_in_ever_more_rarely_and_none_gives_up() {
    let server = Server::with_settings("log_connections = on");
    server.sql("CREATE ROLE odd LOGIN CONNECTION LIMIT 2");
    let odd = server.with("PGUSER", "odd").with("PGDATABASE", "postgres");
    let _holder = odd.hold("1", "job");
    let mut waiters: Vec<_> = (0..20).map(|_| odd.start("pglock 1 true")).collect();
    let mut logins_after = |span| {
        throughout(seconds(span), "every waiter", || {
            waiters.iter_mut().all(|it| it.is_running())
        });
        server.log().matches("authorized: user=odd").count()
    };
    let [early, late] = [15, 6].map(&mut logins_after);
    assert!(late - early <= 6 * 20 / 5, "{early} {late}");
}

#[test]
fn a_waiter_that_could_not_draw_a_ticket_tries_again_and_logs_no_error() {
    let server = Server::start();
    let _holder = server.hold("12345", "job");
    let turnstile = server.session("SELECT pg_advisory_lock(1454277111836573696)");
    let waiter = server.start("pglock -v 12345 true");
    waiter.await_stderr("waiting");
    throughout(seconds(3), "no place", || {
        !waiter.stderr().contains("joined")
    });
    drop(turnstile);
    waiter.await_stderr("joined the line as #1");
    assert!(!server.log().contains("ERROR"));
}

#[test]
#[ignore = "needs pg_stat_statements"]
fn runs_add_no_rows_to_pg_stat_statements() {
    let server = Server::with_settings("shared_preload_libraries = pg_stat_statements");
    server.sql("CREATE EXTENSION pg_stat_statements");
    let rows =
        "SELECT count(*) FROM pg_stat_statements WHERE query NOT LIKE '%pg_stat_statements%'";
    // The first runs add each statement once, and a slow run may add one that the others never
    // sent.
    let mut names = 0..;
    until("three runs that add nothing", || {
        let before = server.sql(rows);
        for n in names.by_ref().take(3) {
            server.ok(&format!("pglock name{n} -m 'message {n}' sleep .2"));
        }
        server.sql(rows) == before
    });
}

#[test]
fn a_role_that_sets_its_role_can_leave_the_servers_queue() {
    let server = Server::start();
    server.sql(
        "CREATE ROLE owner; CREATE ROLE odd LOGIN IN ROLE owner; ALTER ROLE odd SET role = owner",
    );
    let odd = server.with("PGUSER", "odd").with("PGDATABASE", "postgres");
    let _holder = server.hold("1", "job");
    odd.run("pglock --server-queue -w1 1 true")
        .exits(1)
        .says("timed out");
    let waiter = server.queue_from(&odd, "pglock --server-queue 1 true");
    waiter.signal(SIGTERM);
    waiter.finish().dies_of(SIGTERM);
    assert_eq!(
        server.sql("SELECT count(*) FROM pg_locks WHERE NOT granted"),
        "0"
    );
}
