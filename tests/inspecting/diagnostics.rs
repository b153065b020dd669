//! Looking at who holds a lock never changes the lock, the job, the status or the server.

use crate::support::process::Process;
use crate::support::*;

/// One holder for each way of keeping a lock, under keys 1 to 4. They look after about a second.
fn holders(direct: &Shell, pooled: &Shell) -> [Process; 4] {
    [
        (direct, "1"),
        (direct, "2 --xact"),
        (pooled, "3"),
        (pooled, "4 --xact"),
    ]
    .map(|(shell, key)| {
        let holder = shell.start(&format!("pglock --keepalive .4 {key} gate job"));
        until("the lock", || {
            shell.run(&format!("pglock --check {}", &key[..1])).status == 1
        });
        holder
    })
}

#[track_caller]
fn assert_undisturbed(server: &Server, observer: &mut postgres::Client, holders: [Process; 4]) {
    let mut held = || {
        let rows = observer.simple_query("SELECT pg_try_advisory_xact_lock(1), pg_try_advisory_xact_lock(2), pg_try_advisory_xact_lock(3), pg_try_advisory_xact_lock(4)");
        rows.unwrap().iter().any(|row| matches!(row, postgres::SimpleQueryMessage::Row(row) if (0..4).all(|it| row.get(it) == Some("f"))))
    };
    throughout(seconds(3), "all four locks", &mut held);
    server.open("job");
    for holder in holders {
        holder.finish().exits(0).is_silent();
    }
}

fn as_odd(shell: &Shell) -> Shell {
    shell.with("PGUSER", "odd").with("PGDATABASE", "postgres")
}

#[test]
#[ignore = "needs PgBouncer"]
fn with_the_views_revoked_it_does_without_the_names() {
    let server = Server::start();
    server.sql(
        "CREATE ROLE odd LOGIN; REVOKE SELECT ON pg_stat_activity, pg_locks, pg_roles FROM PUBLIC",
    );
    let pooler = Pooler::start(&server, "transaction", 6);
    let holders = holders(&as_odd(&server), &as_odd(&pooler));
    for shell in [as_odd(&server), as_odd(&pooler)] {
        shell
            .run("pglock -n 1 true")
            .exits(1)
            .says("held by another client (backend");
        shell.run("pglock -w .3 1 true").exits(1);
        shell.ok("pglock 9 pglock -n 9 true");
        assert_eq!(shell.ok("pglock --list | grep -c held"), "4");
    }
    assert_undisturbed(&server, &mut server.client(), holders);
}

#[test]
#[ignore = "needs PgBouncer"]
fn with_no_way_to_read_the_locks_it_does_without_the_order() {
    let server = Server::start();
    server.sql("CREATE ROLE odd LOGIN; REVOKE EXECUTE ON FUNCTION pg_lock_status, pg_stat_get_activity FROM PUBLIC");
    let (odd, pooler) = (as_odd(&server), Pooler::start(&server, "transaction", 3));
    let holder = odd.hold("--keepalive .2 --tag-sessions 1", "job");
    odd.run("pglock -n 1 true").exits(1).says("is busy");
    let waiter = odd.start("pglock 1 true");
    waiter.await_stderr("waiting");
    server.open("job");
    holder.finish().exits(0);
    waiter.finish().exits(0);
    as_odd(&pooler)
        .run("pglock 1 true")
        .exits(69)
        .says("behind a pooler pglock needs it");
    assert_eq!(server.advisory_locks(), 0);
}

#[test]
#[ignore = "needs PgBouncer"]
fn a_job_may_lock_the_catalogs() {
    for catalog in ["pg_attribute", "pg_database", "pg_authid"] {
        let server = Server::start();
        let pooler = Pooler::start(&server, "transaction", 6);
        let mut observer = server.session("SELECT pg_try_advisory_xact_lock(0)");
        let holders = holders(&server, &pooler);
        let _job = server.session(&format!("BEGIN; LOCK {catalog}"));
        assert_undisturbed(&server, &mut observer, holders);
    }
}

#[test]
#[ignore = "needs PgBouncer"]
fn a_holder_keeps_no_lock_on_a_catalog() {
    let server = Server::with_settings("log_statement = all");
    let pooler = Pooler::start(&server, "transaction", 6);
    let _holders = holders(&server, &pooler);
    let log = server.log().len();
    until("each holder's look", || {
        server.log()[log..].matches("FROM pg_stat_activity").count() >= 8
    });
    for catalog in ["pg_database", "pg_authid", "pg_class"] {
        server.sql(&format!("VACUUM FULL {catalog}"));
    }
}

#[test]
#[ignore = "needs PgBouncer"]
fn a_full_lock_table_stops_no_job() {
    let server = Server::with_settings("max_locks_per_transaction = 10\nmax_connections = 20");
    let pooler = Pooler::start(&server, "transaction", 6);
    let (mut observer, mut greedy) = (
        server.session("SELECT pg_try_advisory_xact_lock(0)"),
        server.client(),
    );
    let holders = holders(&server, &pooler);
    assert!(
        greedy
            .batch_execute("SELECT pg_advisory_lock(9, n) FROM generate_series(1, 1000000) n")
            .is_err()
    );
    throughout(seconds(3), "silence", || {
        holders.iter().all(|holder| holder.stderr().is_empty())
    });
    // Nobody can log in until the table has room again.
    greedy.batch_execute("DISCARD ALL").unwrap();
    server.await_sql("SELECT count(*) FROM pg_locks WHERE classid = 9", 0);
    assert_undisturbed(&server, &mut observer, holders);
}

#[test]
fn a_query_text_with_no_utf8_form_stops_no_job_and_no_listing() {
    let server = Server::start();
    server.sql("CREATE DATABASE old ENCODING WIN1252 TEMPLATE template0");
    let old = server.with("PGDATABASE", "old");
    let holder = old.hold("--keepalive .2 1", "job");
    let _blocked =
        old.start(r"PGCLIENTENCODING=WIN1252 psql -c $'SELECT pg_advisory_lock(1) /* \x81 */'");
    holder.await_stderr("is blocked on key 1");
    assert!(old.ok("pglock --list").contains("/* ? */"));
    old.run("pglock -n 1 true")
        .exits(1)
        .says("held by pglock gate@");
    server.open("job");
    holder.finish().exits(0);
}

#[test]
fn a_hundred_thousand_locks_change_no_status_and_write_no_file() {
    let server = Server::with_settings("max_locks_per_transaction = 1500\nlog_temp_files = 0");
    let _many = server.session("SELECT pg_advisory_lock(9, generate_series(1, 100000))");
    let _holder = server.hold("1", "job");
    let crowd: Vec<_> = (0..12)
        .map(|_| server.start("pglock -w 1 1 true"))
        .collect();
    for waiter in crowd {
        waiter.finish().exits(1);
    }
    assert!(!server.log().contains("temporary file"));
}

#[test]
fn a_locked_view_of_the_sessions_does_not_use_up_a_nested_pglocks_wait() {
    let server = Server::start();
    let _migration =
        server.session("BEGIN; ALTER VIEW pg_stat_activity SET (security_barrier = false)");
    server.ok("pglock 1 pglock -w 1 1 true");
    assert!(server.log().contains("statement timeout"));
}

#[test]
fn another_programs_failed_rollback_is_no_reason_to_look_again() {
    let server = Server::with_settings("log_statement = all");
    let mut other = server.session("SELECT pg_advisory_lock(1); BEGIN");
    other.batch_execute("ROLLBACK TO gone").unwrap_err();
    server.run("pglock --check 1").exits(1);
    assert_eq!(server.log().matches("AS shared, granted").count(), 1);
}
