//! The record is dumped, restored, locked and emptied, and neither gets in the way nor forgets.

use crate::support::roles::{as_role, with_roles};
use crate::support::*;

const UNFINISHED: &str = "SELECT count(*) FROM pglock.unfinished_runs";

#[test]
fn a_record_with_no_grants_names_its_repair() {
    let server = with_roles();
    let (root, odd) = (as_role(&server, "postgres"), as_role(&server, "odd"));
    root.ok("pglock --init && pg_dump -Fc >dump && pg_restore --clean --no-acl -d app dump");
    server.await_sql(
        "SELECT count(*) FROM pg_stat_activity WHERE application_name = 'pg_restore'",
        0,
    );
    for line in [
        "1 touch ran",
        "--leader 1 touch ran",
        "--once a 1 touch ran",
        "--history",
    ] {
        odd.run(&format!("pglock {line}"))
            .exits(69)
            .says("pglock --init repairs");
    }
    assert!(!server.has("ran"));
    root.ok("pglock --init");
    odd.run("pglock 1 true").exits(0).is_silent();
}

#[test]
fn a_restore_gets_no_row_from_a_holder_and_is_waited_for() {
    let server = with_roles();
    let (root, odd) = (as_role(&server, "postgres"), as_role(&server, "odd"));
    root.ok("pglock --init");
    let holder = root.hold("--keepalive .05 --once a 1", "job");
    root.ok("pg_dump -Fc >dump && pg_restore --clean --no-acl -L <(pg_restore -l dump | grep -Ev ' (DATA|CONSTRAINT|INDEX) ') -d app dump");
    let waiters = [
        root.start("pglock 2 true"),
        odd.start("pglock --leader 3 true"),
    ];
    for waiter in &waiters {
        waiter.await_stderr("half restored");
    }
    odd.run("pglock -n --ttl 1 4 true")
        .exits(69)
        .says("half restored")
        .says("pglock --init");
    let rows = "psql -Atc 'SELECT count(*) FROM pglock.runs'";
    throughout(seconds(1), "no row", || root.ok(rows) == "0");

    root.ok("pg_restore --exit-on-error --section data --section post-data -d app dump");
    waiters[1].await_stderr("permission denied");
    root.ok("pg_restore -L <(pg_restore -l dump | grep ' ACL ') -d app dump");
    server.open("job");
    for process in waiters.into_iter().chain([holder]) {
        process.finish().exits(0).never_says("cannot record");
    }
    root.ok("pglock --once a 1 false");
}

#[test]
fn a_waiter_that_finds_the_table_locked_leaves_the_key_to_a_survivor() {
    let server = Server::with_record();
    let relay = Relay::to(server.port);
    let holder = server
        .over_tcp(relay.port)
        .start("pglock --survive 4 1 stubborn A");
    server.await_file("log");
    let waiter = server.queue("pglock 1 -c 'echo B >>log'");
    let blocker = server.session("BEGIN; LOCK pglock.runs");
    relay.set_silent(true);
    server.revoke(1);
    waiter.await_stderr("has locked the table");
    relay.set_silent(false);
    holder.await_stderr(" again");
    drop(blocker);
    server.open("A");
    holder.finish().exits(0);
    waiter.finish().exits(0);
    assert_eq!(server.turns(), "A B");
}

#[test]
fn a_once_job_that_restores_or_empties_its_own_record_is_remembered() {
    let server = Server::with_record();
    server.ok("pg_dump -Fc >dump");
    for (id, job) in [
        ("a", "pg_restore --clean -d postgres dump"),
        ("b", "psql -c 'TRUNCATE pglock.runs'"),
        ("c", "psql -c 'DELETE FROM pglock.runs'"),
    ] {
        server
            .run(&format!("pglock --once {id} 1 {job}"))
            .exits(0)
            .never_says("cannot");
        server.ok(&format!("pglock --once {id} 1 false"));
        assert_eq!(server.sql(UNFINISHED), "0");
    }
    let drops = "pglock -q --once d 1 psql -c 'DROP SCHEMA pglock CASCADE'";
    server.run(drops).exits(0).says("cannot record the end");
}

#[test]
fn a_survivor_writes_its_row_again() {
    let server = Server::with_record();
    let relay = Relay::to(server.port);
    let holder = server
        .over_tcp(relay.port)
        .start("pglock --survive 2 1 stubborn A");
    server.await_file("log");
    for sql in [
        "TRUNCATE pglock.runs",
        "DELETE FROM pglock.runs",
        "UPDATE pglock.unfinished_runs SET waited_out = true",
    ] {
        server.sql(sql);
        server.await_sql(UNFINISHED, 1);
    }
    relay.set_silent(true);
    server.revoke(1);
    server
        .run("pglock 1 -c 'echo B >>log; sleep .1'")
        .exits(0)
        .says("recorded no end");
    holder.finish().exits(75);
    assert_eq!(server.turns(), "A B");
}
