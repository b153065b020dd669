//! The command runs as it would without pglock, under a keepalive that no default disturbs.

use crate::support::*;

const KEEPALIVE: &str = "SELECT query FROM pg_stat_activity WHERE application_name LIKE 'pglock%'";

#[test]
fn statuses_and_signals_are_mirrored() {
    let server = Server::start();
    server.run("pglock 1 true").exits(0).is_silent();
    server.run("pglock 1 -c 'exit 42'").exits(42).is_silent();
    server.run("pglock 1 -c 'kill -USR1 $$'").dies_of(SIGUSR1);
    server.run("pglock 1 -c 'kill -PIPE $$'").dies_of(SIGPIPE);
    server.run("pglock 1 -c 'kill -40 $$'").exits(-40);
    server
        .run("pglock 1 no-such-program")
        .exits(127)
        .says("cannot run no-such-program");
    server
        .run("pglock 1 ./alive")
        .exits(126)
        .says("Permission denied");
    assert_eq!(server.advisory_locks(), 0);
}

#[test]
fn arguments_arrive_untouched() {
    let server = Server::start();
    assert_eq!(
        server.ok(r#"pglock 1 -s printf '[%s]' -n -- '' 'a b' '$x' --help"#),
        "[-n][--][][a b][$x][--help]"
    );
    assert_eq!(
        server.ok(r"pglock 1 -- printf %s $'\xff' | od -An -tx1"),
        " ff"
    );
    assert_eq!(server.ok("echo in | pglock 1 cat"), "in");
    assert_eq!(server.ok("SHELL=/bin/echo pglock 1 -c 'a b'"), "-c a b");
    assert_eq!(server.ok("SHELL= pglock 1 -c 'echo $0'"), "/bin/sh");
}

#[test]
fn the_environment_gains_two_variables() {
    let server = Server::start();
    let gained =
        server.ok("comm -3 <(env | grep -v ^_= | sort) <(pglock 0x2a env | grep -v ^_= | sort)");
    let gained: Vec<&str> = gained.split_whitespace().collect();
    assert!(
        matches!(gained[..], [pid, "PGLOCK_KEY=42"] if pid.starts_with("PGLOCK_BACKEND_PID=")),
        "{gained:?}"
    );
    let holder =
        "psql -Atc \"SELECT pid = $PGLOCK_BACKEND_PID FROM pg_locks WHERE objid = $PGLOCK_KEY\"";
    assert_eq!(server.ok(&format!("pglock 7 -c '{holder}'")), "t");
}

#[test]
fn descriptors_and_signal_dispositions_are_inherited_exactly() {
    let server = Server::start();
    for setup in [
        "env",
        "env --ignore-signal=PIPE,HUP,CHLD,INT --block-signal=USR1,TERM",
    ] {
        for probe in [
            "grep -E '^Sig(Ign|Blk)' /proc/self/status",
            "ls /proc/self/fd 7<alive <&-",
        ] {
            assert_eq!(
                server.ok(&format!("{setup} pglock 1 {probe}")),
                server.ok(&format!("{setup} {probe}"))
            );
        }
    }
}

#[test]
fn every_form_of_key_takes_the_lock_that_sql_takes() {
    let server = Server::start();
    for (typed, in_sql) in [
        ("12345", "12345"),
        ("-5", "-5"),
        ("-9223372036854775808", "-9223372036854775808"),
        ("100,42", "100,42"),
        ("100 -42", "100,-42"),
        ("-2147483648,0x2a", "-2147483648,42"),
        ("$' nightly-report\\r\\n'", "7440995589958059143"),
    ] {
        assert_eq!(server.ok(&format!("pglock --print-key {typed}")), in_sql);
        assert!(!server.is_busy(typed));
        let _holder = server.session(&format!("SELECT pg_advisory_lock({in_sql})"));
        assert!(server.is_busy(typed), "{typed}");
    }
    let _pair = server.session("SELECT pg_advisory_lock(0, 7)");
    assert!(!server.is_busy("7"));
}

#[test]
fn the_keepalive_selects_the_message_as_text() {
    let server = Server::with_settings("standard_conforming_strings = off");
    for (message, query) in [
        ("repacking é", "SELECT 'repacking é'"),
        (
            r"it's \'; DROP TABLE t; --",
            r"SELECT E'it''s \\''; DROP TABLE t; --'",
        ),
    ] {
        let _holder = server
            .with("TEXT", message)
            .start(r#"pglock 1 -m "$TEXT" gate job"#);
        server.await_sql(KEEPALIVE, query);
    }
}

#[test]
fn heartbeats_repeat_and_show_no_argument() {
    let server = Server::start();
    let holder = server.start("pglock --keepalive .05 nightly gate job secret");
    server.await_sql(KEEPALIVE, "SELECT 'pglock holds nightly'");
    let of_holder = |column| server.sql(&KEEPALIVE.replacen("query", column, 1));
    let first = of_holder("query_start");
    until("another heartbeat", || of_holder("query_start") != first);
    let host = server.ok("uname -n");
    assert!(
        of_holder("application_name")
            .starts_with(&format!("pglock gate@{}", &host[..host.len().min(30)]))
    );
    assert!(of_holder("application_name").contains(&format!(":{}", holder.pid())));
    assert!(!of_holder("application_name").contains("secret"));
}

#[test]
fn a_message_outside_the_databases_encoding_does_not_cost_the_lock() {
    let server = Server::start();
    server.sql("CREATE DATABASE old ENCODING LATIN1 TEMPLATE template0");
    let holder = server.hold("-d old 日本", "job");
    server.await_sql(KEEPALIVE, r"SELECT E'pglock holds \\u{65e5}\\u{672c}'");
    server.open("job");
    holder.finish().exits(0).is_silent();
}

#[test]
#[ignore = "needs PgBouncer"]
fn role_defaults_change_nothing() {
    let server = Server::start();
    server.sql(
        "CREATE ROLE odd LOGIN; CREATE SCHEMA trap; GRANT USAGE ON SCHEMA trap TO odd;
         CREATE FUNCTION trap.pg_try_advisory_lock(int8) RETURNS bool LANGUAGE sql AS 'SELECT true';
         CREATE VIEW trap.pg_locks AS SELECT 1",
    );
    let mut defaults = vec![
        "search_path = trap, pg_catalog",
        "statement_timeout = 300",
        "lock_timeout = 1",
        "idle_in_transaction_session_timeout = 300",
        "default_transaction_isolation = serializable",
        "default_transaction_read_only = on",
        "default_transaction_deferrable = on",
        "standard_conforming_strings = off",
        "application_name = other",
    ];
    defaults.extend((server.version() >= 14).then_some("idle_session_timeout = 700"));
    defaults.extend((server.version() >= 17).then_some("transaction_timeout = 300"));
    for default in defaults {
        server.sql(&format!("ALTER ROLE odd SET {default}"));
    }
    let _writer = server.session("BEGIN ISOLATION LEVEL SERIALIZABLE; CREATE TABLE t ()");
    let pooler = Pooler::start(&server, "transaction", 3);
    let [direct, pooled] = [&*server, &*pooler]
        .map(|shell| shell.with("PGUSER", "odd").with("PGDATABASE", "postgres"));
    let holders = [
        direct.hold("1 --fence", "a"),
        direct.hold("2 --xact", "b"),
        pooled.hold("3", "c"),
    ];
    let waiters = ["1", "2 --server-queue", "3 --xact"]
        .map(|key| server.queue_from(&direct, &format!("pglock -w 1m {key} true")));
    let backends = "SELECT pid FROM pg_locks WHERE locktype = 'advisory' AND objid < 4 AND classid = 0 AND objid > 0 ORDER BY 1";
    let before = server.sql(backends);
    throughout(seconds(2), "the same holders", || {
        server.sql(backends) == before
    });
    assert!(direct.is_busy("1") && pooled.is_busy("2"));
    for name in ["a", "b", "c"] {
        server.open(name);
    }
    for process in holders.into_iter().chain(waiters) {
        assert!(!process.finish().exits(0).stderr.contains("trying again"));
    }
}
