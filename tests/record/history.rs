//! `--history` tells the truth, about any number of keys.

use crate::support::*;

const OUTCOMES: &str = r#"pglock --history 1 --json | jq -r '.[] | "\(.outcome) \(.status)"'"#;

#[test]
#[ignore = "needs jq"]
fn a_run_is_running_only_while_its_own_pglock_has_the_key() {
    let server = Server::with_record();
    server.sql(
        "INSERT INTO pglock.runs (run, key, mode, lease, pid, host) \
         VALUES (gen_random_uuid(), 1, 'shared', '1 h', 1, 'gone')",
    );
    let application = server.session("SELECT pg_advisory_lock(1)");
    assert_eq!(server.ok(OUTCOMES), "unconfirmed null");
    drop(application);
    let _other = server.hold("-s 1", "other");
    assert_eq!(server.ok(OUTCOMES), "running null\nunconfirmed null");
}

#[test]
#[ignore = "needs jq"]
fn the_status_of_a_script_is_not_known() {
    let server = Server::with_record();
    server.run("pglock --hold 1; exit 3").exits(3);
    server.await_no_pglock();
    assert_eq!(server.ok(OUTCOMES), "ran null");
}

#[test]
#[ignore = "needs PgBouncer"]
fn every_statement_runs_with_jit_off() {
    let server = Server::with_record();
    server.sql(
        "ALTER ROLE postgres SET jit = on;
         CREATE FUNCTION refuse_jit() RETURNS trigger LANGUAGE plpgsql AS
             $$ BEGIN ASSERT NOT current_setting('jit')::bool; RETURN NULL; END $$;
         CREATE TRIGGER t AFTER INSERT OR UPDATE ON pglock.runs EXECUTE FUNCTION refuse_jit();
         ALTER ROLE postgres SET jit_above_cost = 0;
         ALTER ROLE postgres SET client_min_messages = error;
         ALTER ROLE postgres SET session_preload_libraries = auto_explain;
         ALTER ROLE postgres SET auto_explain.log_min_duration = 0",
    );
    let pooler = Pooler::start(&server, "transaction", 4);
    for shell in [&*server, &*pooler] {
        let line = "pglock --fence --once $PGPORT 1 sleep .1 && pglock --list && pglock --history";
        shell.run(line).exits(0).never_says("record");
    }
    let log = server.log();
    assert!(log.contains("Query Text") && !log.contains("JIT:"), "{log}");
}

/// `HISTORY_KEYS` sets its size.
#[test]
fn many_unfinished_runs_are_listed_in_little_memory() {
    let keys = std::env::var("HISTORY_KEYS").unwrap_or("30000".into());
    let server = Server::with_record();
    server.sql(&format!(
        "INSERT INTO pglock.runs (run, key, mode, lease, host, program) SELECT gen_random_uuid(), n, \
         'exclusive', '1 min', repeat('h', 250), repeat('p', 250) FROM generate_series(1, {keys}) n"
    ));
    // A copy of each row and of its text would not fit.
    let limited = "prlimit --data=$((32 << 20)) pglock --history";
    assert_eq!(
        server.ok(&format!("{limited} | grep -c ' unconfirmed '")),
        keys
    );
    assert_eq!(
        server.ok(&format!("{limited} --json | grep -c '\"unconfirmed\"'")),
        keys
    );
    let limited = limited.replace("--history", "--status");
    assert_eq!(
        server.ok(&format!("{limited} | grep -c ' unconfirmed '")),
        keys
    );
}

#[test]
fn only_the_table_calls_a_failure_failed() {
    let server = Server::with_record();
    server.run("pglock 1 false").exits(1);
    assert!(server.ok("pglock --history").contains(" failed "));
    assert!(
        server
            .ok("pglock --history --json")
            .contains(r#""outcome": "ran""#)
    );
}

#[test]
fn a_pglock_with_no_mark_still_excludes_and_its_row_is_read() {
    let server = Server::with_record();
    server.sql(
        "INSERT INTO pglock.runs (run, key, mode, lease, pid, host) \
         VALUES (gen_random_uuid(), 1, 'exclusive', '1 h', 7, 'old')",
    );
    let _old =
        server.session("SET application_name = 'pglock job@old:7'; SELECT pg_advisory_lock(1)");
    server
        .run("pglock -n 1 true")
        .exits(1)
        .says("held by pglock job@old:7");
    assert!(server.ok("pglock --history 1").contains(" unconfirmed "));
}
