//! Ending a job's sessions harms nobody else, and fails no primary over.

use crate::support::statements::{STANDING_BY, WORK, WORKING};
use crate::support::*;

const BYSTANDER: &str = "SELECT pg_sleep(600) AS bystander";
/// It goes on after a cancel.
const STUBBORN: &str = "DO $$ BEGIN LOOP BEGIN PERFORM pg_sleep(600); \
    EXCEPTION WHEN query_canceled THEN END; END LOOP; END $$; SELECT 1 AS job";

/// Lets the job and a bystander log in, and begin their statements at the same moment. `start` is the
/// session whose table lock holds both back.
fn start_together(server: &Server, start: postgres::Client) {
    server.await_sql(
        "SELECT count(*) FROM pg_stat_activity WHERE application_name = 'psql'",
        2,
    );
    server.open("go");
    server.await_sql("SELECT count(*) FROM pg_locks WHERE NOT granted", 2);
    drop(start);
    server.await_sql(WORKING, 1);
    server.await_sql(STANDING_BY, 1);
}

#[test]
#[ignore = "needs Pgpool-II"]
fn no_termination_makes_pgpool_fail_over() {
    let primary = Server::start();
    let standby = primary.standby();
    let pgpool = Pooler::pgpool(&primary, &standby, "failover_on_backend_shutdown = on");
    let assert_is_up = |after: &str| {
        let log = primary.read(&format!("{}.log", pgpool.port));
        assert!(!log.contains("degenerat"), "{after}: {log}");
        assert!(
            !pgpool.ok("psql -Atc 'SHOW pool_nodes'").contains("down"),
            "{after}"
        );
    };

    let relay = Relay::to(pgpool.port);
    let holder = primary.over_tcp(relay.port).hold("--survive 3 1", "job");
    relay.forget();
    holder.await_stderr(" again");
    primary.open("job");
    holder.finish().exits(0);
    assert_is_up("a reclaim");

    for sql in [WORK, STUBBORN] {
        let job = pgpool.with("SQL", format!("/*NO LOAD BALANCE*/ {sql}"));
        let holder = job.start("pglock --tag-sessions 1 psql -c \"$SQL\"");
        primary.await_sql(WORKING, 1);
        holder.signal(SIGTERM);
        holder.finish().dies_of(SIGTERM).is_silent();
        assert_eq!(primary.sql(WORKING), "0");
        assert_is_up(sql);
    }

    // With the lock elsewhere, this looks like a stranger that has inherited the tag in a full pool.
    let holder = pgpool.start(&format!(
        "pglock -p {} --tag-sessions 1 psql -c '/*NO LOAD BALANCE*/ {WORK}'",
        primary.port
    ));
    primary.await_sql(WORKING, 1);
    holder.signal(SIGTERM);
    holder.await_stderr("keeping the lock until it ends");
    assert!(primary.is_busy("1"));
    assert_eq!(primary.cancel(WORKING), "t");
    holder.finish().dies_of(SIGTERM);
    assert_is_up("a direct lock");
}

#[test]
#[ignore = "needs Pgpool-II"]
fn a_tagged_statement_that_pgpool_was_slow_to_begin_is_cancelled() {
    let primary = Server::start();
    let standby = primary.standby();
    let pgpool = Pooler::pgpool(&primary, &standby, "");
    let relay = Relay::to(pgpool.port);
    relay.hold_back("AS job");
    let shell = primary.over_tcp(relay.port).with("PGSSLMODE", "disable");
    let holder = shell.start(&format!(
        "pglock --tag-sessions 1 psql -c '\\! sleep .1' -c '/*NO LOAD BALANCE*/ {WORK}'"
    ));
    until("the statement", || relay.is_holding_back("AS job"));
    throughout(seconds(1) / 2, "the delay", || primary.sql(WORKING) == "0");
    relay.pass("AS job");
    primary.await_sql(WORKING, 1);
    holder.signal(SIGTERM);
    holder.finish().dies_of(SIGTERM).is_silent();
    assert_eq!(primary.sql(WORKING), "0");
}

#[test]
fn a_standby_that_was_made_under_a_tag_is_left_alone() {
    let server = Server::start();
    let tag = server.ok("pglock --tag-sessions 1 printenv PGAPPNAME");
    let standby = server.standby();
    let source = format!(
        "host=127.0.0.1 port={} user=postgres application_name={tag}",
        server.port
    );
    standby.sql(&format!("ALTER SYSTEM SET primary_conninfo = '{source}'"));
    standby.control("restart");
    let sender = "SELECT pid FROM pg_stat_replication WHERE application_name LIKE 'pgl.%'";
    until("the standby", || !server.sql(sender).is_empty());
    let before = server.sql(sender);
    server
        .run("pglock --tag-sessions 1 true")
        .exits(0)
        .is_silent();
    assert_eq!(server.sql(sender), before);
}

#[test]
#[ignore = "needs namespaces"]
fn a_client_with_the_jobs_source_port_and_another_server_address_is_left_alone() {
    let hidden = "exec unshare --user --map-current-user --pid --fork --mount-proc";
    for prefix in ["", hidden] {
        let server = Server::with_settings("listen_addresses = '127.0.0.1,127.0.0.2'");
        let (port, source) = (server.port, server.reserve_port());
        let job = format!("client.py 127.0.0.1 {port} '{WORK}' {source}");
        let holder = server.tcp().start(&format!("{prefix} pglock 1 {job}"));
        server.await_sql(&format!("{WORKING} AND now() > query_start + '0.3 s'"), 1);
        let _bystander = server.start(&format!(
            "client.py 127.0.0.2 {port} '{BYSTANDER}' {source}"
        ));
        server.await_sql(STANDING_BY, 1);
        holder.signal_monitor(SIGTERM);
        // The port proves nothing there.
        if prefix == hidden {
            holder.await_stderr("keeping the lock until it ends");
            assert_eq!(server.cancel(WORKING), "t");
        }
        let said = holder.finish().stderr;
        assert_eq!([server.sql(WORKING), server.sql(STANDING_BY)], ["0", "1"]);
        assert_eq!(said.lines().count(), usize::from(prefix == hidden));
    }
}

#[test]
fn with_track_activities_off_only_a_session_at_work_is_busy() {
    let server = Server::with_settings("track_activities = off");
    let tag = server.ok("pglock --tag-sessions 1 printenv PGAPPNAME");
    let mut idle = server.session(&format!("SET application_name = '{tag}'"));
    let working = server
        .with("PGAPPNAME", &tag)
        .start(&format!("psql -c '{WORK}'"));
    server.await_sql("SELECT count(*) FROM pg_stat_activity WHERE backend_xmin IS NOT NULL AND application_name LIKE 'pgl.%'", 1);
    server
        .run("pglock --tag-sessions 1 true")
        .exits(0)
        .says("ended 1 session");
    working.finish().exits(1);
    idle.batch_execute("SELECT 1").unwrap();
}

#[test]
#[ignore = "needs namespaces"]
fn a_client_of_pglocks_role_that_starts_with_another_roles_job_is_left_alone() {
    let server = Server::start();
    server.sql("CREATE ROLE odd LOGIN; CREATE TABLE start (); GRANT SELECT ON start TO PUBLIC");
    let relay = Relay::to(server.port);
    let shell = server.over_tcp(relay.port).with("PGDATABASE", "postgres");
    let start = server.session("BEGIN; LOCK start");
    let psql = |sql| format!("psql -c '\\! gate go' -c '\\c' -c 'TABLE start' -c '{sql}'");
    let holder = shell.start(&format!("{HIDDEN} pglock -U odd 1 {}", psql(WORK)));
    server.await_file("go.in");
    let _bystander = shell.with("PGUSER", "odd").start(&psql(BYSTANDER));
    start_together(&server, start);
    let backend = server.sql(&WORKING.replace("count(*)", "pid"));

    holder.signal_monitor(SIGTERM);
    // On a busy machine, a line about the open connection comes first.
    holder.await_stderr("keeping the lock until it ends");
    assert!(holder.stderr().contains(&backend));
    assert_eq!(server.sql(STANDING_BY), "1");
}

#[test]
#[ignore = "needs Python and namespaces"]
fn a_later_client_with_a_port_that_the_job_once_had_is_left_alone() {
    let server = Server::start();
    let (port, source) = (server.port, server.reserve_port());
    server.write(
        "job",
        &format!(
            "client.py 127.0.0.1 {port} 'SELECT 1 AS first' {source} & gate first; wait; gate job"
        ),
    );
    let holder = server
        .tcp()
        .start(&format!("{HIDDEN} pglock --ttl 3 1 sh job"));
    let first = "SELECT count(*) FROM pg_stat_activity WHERE query LIKE '% AS first'";
    server.await_sql(&format!("{first} AND now() > query_start + '1.2 s'"), 1);
    server.sql(&first.replace("count(*)", "pg_terminate_backend(pid)"));
    server.open("first");
    server.await_file("job.in");

    // As with a client in another container, no open socket here shows that the port is in use.
    let bystander = server.start(&format!(
        "client.py 127.0.0.1 {port} '{BYSTANDER}' {source}"
    ));
    server.await_sql(STANDING_BY, 1);
    bystander.signal(SIGKILL);
    bystander.finish();
    holder.signal_monitor(SIGTERM);
    holder.finish();
    assert_eq!(server.sql(STANDING_BY), "1");
}

#[test]
#[ignore = "needs namespaces"]
fn a_statement_that_starts_with_the_jobs_and_has_lost_its_own_client_is_left_alone() {
    in_parallel(["odd", "postgres"], |job_role| {
        let server = Server::start();
        server.sql("CREATE ROLE odd LOGIN; CREATE TABLE start (); GRANT SELECT ON start TO PUBLIC");
        let relay = Relay::to(server.port);
        let shell = server.over_tcp(relay.port).with("PGDATABASE", "postgres");
        let start = server.session("BEGIN; LOCK start");
        let psql = |role, sql| {
            format!("psql -U {role} -c '\\! gate go' -c '\\c' -c 'TABLE start' -c '{sql}'")
        };
        let holder = shell.start(&format!(
            "{HIDDEN} pglock -U odd 1 {}",
            psql(job_role, WORK)
        ));
        server.await_file("go.in");
        let bystander = shell.start(&psql("odd", BYSTANDER));
        start_together(&server, start);
        bystander.signal(SIGKILL);

        holder.signal_monitor(SIGTERM);
        until("a verdict", || {
            holder.stderr().contains("keeping the lock") || server.sql(WORKING) == "0"
        });
        server.cancel(WORKING);
        throughout(seconds(2), "the other statement", || {
            server.sql(STANDING_BY) == "1"
        });
    });
}
