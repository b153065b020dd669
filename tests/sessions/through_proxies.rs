//! Through a pooler or a proxy, a stopped job's statement is gone before the lock is.

use crate::support::process::Process;
use crate::support::statements::{STANDING_BY, WORK, WORKING};
use crate::support::*;

const BYSTANDER: &str = "SELECT pg_sleep(600) AS bystander";
const NOTICES: &str = "DO $$ BEGIN LOOP PERFORM pg_sleep(.3); RAISE NOTICE 'still here'; \
                       EXIT WHEN EXISTS (SELECT FROM done); END LOOP; END $$; SELECT 1 AS job";

/// Each kind of statement, as psql's arguments, with how long it has to have run.
fn statements(server: &Server) -> [(String, &'static str); 4] {
    server.sql(
        "CREATE TABLE done (); CREATE TABLE t (n int);
         CREATE FUNCTION slow() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN PERFORM pg_sleep(600); END $$;
         CREATE TRIGGER slow AFTER INSERT ON t EXECUTE FUNCTION slow()",
    );
    server.write(
        "notices.sql",
        &NOTICES.replace("$$; SELECT", r"$$\; SELECT"),
    );
    [
        (format!("-c 'SELECT pg_sleep(.3)' -c '{WORK}'"), "0 s"),
        (format!("-c 'SELECT pg_sleep(.5); {WORK}'"), "0.7 s"),
        ("-f notices.sql".into(), "0.7 s"),
        (
            "-c 'COPY t FROM STDIN -- AS job' < <(echo 1; sleep .5; echo 2)".into(),
            "1 s",
        ),
    ]
}

fn await_work(server: &Server, age: &str) -> String {
    let running = WORKING.replace("% AS job", "% AS job%") + " AND pid <> pg_backend_pid()";
    server.await_sql(&format!("{running} AND now() > query_start + '{age}'"), 1);
    server.sql(&running.replace("count(*)", "pid"))
}

fn is_active(server: &Server, backend: &str) -> bool {
    let sql = format!("SELECT state FROM pg_stat_activity WHERE pid = {backend}");
    server.sql(&sql) == "active"
}

/// An unnamed client with a long statement.
fn bystander(server: &Server, shell: &Shell) -> Process {
    let before: u32 = server.sql(STANDING_BY).parse().unwrap();
    let bystander = shell.start(&format!("psql -d application_name= -c '{BYSTANDER}'"));
    server.await_sql(
        &format!("{STANDING_BY} AND now() > query_start + '0.1 s'"),
        before + 1,
    );
    bystander
}

#[test]
#[ignore = "needs namespaces"]
fn through_a_proxy_every_kind_of_statement_is_cancelled() {
    let server = Server::start();
    let relay = Relay::to(server.port);
    let shell = server.over_tcp(relay.port);
    let _earlier = bystander(&server, &shell);
    for (arguments, age) in statements(&server) {
        let holder = shell.start(&format!("{HIDDEN} pglock 1 psql {arguments}"));
        let backend = await_work(&server, age);
        let _later = bystander(&server, &shell);
        holder.signal_monitor(SIGTERM);
        holder.finish().never_says("pglock:");
        assert!(!is_active(&server, &backend), "{arguments}");
    }
    assert_eq!(server.sql(STANDING_BY), "5");
}

#[test]
#[ignore = "needs PgBouncer"]
fn behind_a_pooler_the_lock_is_kept_until_every_kind_of_statement_has_ended() {
    // Over the Unix socket, the pooler's connections cannot be seen, as on another host.
    in_parallel(
        [(false, false), (false, true), (true, false)],
        |(only_the_job, over_socket)| {
            let server = Server::start();
            let pooler = if over_socket {
                Pooler::over_socket(&server, 8)
            } else {
                Pooler::start(&server, "transaction", 8)
            };
            let lock = if only_the_job {
                format!("-p {}", server.port)
            } else {
                String::new()
            };
            let _earlier = bystander(&server, &pooler);
            for (arguments, age) in statements(&server) {
                let holder =
                    pooler.start(&format!("exec pglock --ttl 2 {lock} 1 psql {arguments}"));
                let backend = await_work(&server, age);
                holder.signal(SIGTERM);
                // A notice ends it, since it has nowhere to go.
                if !arguments.contains("notices") {
                    holder.await_stderr(&format!(
                        "(backend {backend}); keeping the lock until it ends, or"
                    ));
                    holder.await_stderr("--tag-sessions");
                    throughout(seconds(3), "the lock", || !server.holders(1).is_empty());
                    server.sql(&format!("SELECT pg_cancel_backend({backend})"));
                }
                holder.finish().dies_of(SIGTERM).never_says("may still run");
                assert!(!is_active(&server, &backend), "{arguments}");
            }
            assert_eq!(server.sql(STANDING_BY), "1");
        },
    );
}

#[test]
#[ignore = "needs PgBouncer"]
fn whatever_stops_the_job_the_wait_lasts_until_a_signal_is_repeated() {
    in_parallel(
        ["parent", "monitor", "revoke", "command", "limit", "evict"],
        |stop| {
            let server = Server::start();
            let pooler = Pooler::start(&server, "transaction", 6);
            let limit = if stop == "limit" { 2 } else { 0 };
            let job = format!("-c \"echo \\$\\$ >pid; exec psql -c '{WORK}'\"");
            let holder = pooler.start(&format!("pglock --ttl 3 --max-runtime {limit} 1 {job}"));
            await_work(&server, "1.2 s");
            let monitor = holder.monitor().unwrap();
            let _next = server.queue("pglock 1 touch ran");
            let _evictor = (stop == "evict").then(|| server.start("pglock --evict 1"));
            match stop {
                "parent" => holder.signal(SIGKILL),
                "monitor" => holder.signal_monitor(SIGKILL),
                "revoke" => server.revoke(1),
                "command" => drop(server.ok("kill -9 $(cat pid)")),
                _ => {}
            }
            holder.await_stderr("keeping the lock until it ends");
            holder.await_stderr("comes twice");
            let target = if stop == "parent" {
                monitor
            } else {
                holder.pid()
            };
            for signal in [SIGINT, SIGTERM] {
                nix::sys::signal::kill(target, signal).unwrap();
            }
            throughout(seconds(5), stop, || !server.has("ran"));
            nix::sys::signal::kill(target, SIGTERM).unwrap();
            holder.await_stderr("SQL may still run");
            until("the next job", || server.has("ran"));
        },
    );
}

#[test]
#[ignore = "needs PgBouncer"]
fn a_statement_that_was_queued_or_is_on_its_way_is_not_missed() {
    let server = Server::start();
    let pooler = Pooler::start(&server, "transaction", 1);
    let line = format!(
        "pglock -p {} 1 psql -c '\\! gate go' -c '{WORK}'",
        server.port
    );
    let holder = pooler.start(&line);
    server.await_file("go.in");
    let _filler = bystander(&server, &pooler);
    server.open("go");
    pooler.await_queued_client();
    throughout(seconds(1), "the queue", || server.sql(WORKING) == "0");
    server.cancel(STANDING_BY);
    let backend = await_work(&server, "0 s");
    holder.signal(SIGTERM);
    holder.await_stderr(&format!("(backend {backend})"));
    server.sql(&format!("SELECT pg_cancel_backend({backend})"));
    holder.finish().dies_of(SIGTERM);

    // It reaches the server only after the job has died.
    let relay = Relay::to(server.port);
    relay.hold_back("AS job");
    let job = format!("-c \"echo \\$\\$ >pid; exec psql -c '{WORK}'\"");
    let shell = server.over_tcp(relay.port).with("PGSSLMODE", "disable");
    let holder = shell.start(&format!("pglock -p {} 1 {job}", server.port));
    until("the statement", || relay.is_holding_back("AS job"));
    holder.signal(SIGTERM);
    until("the job's death", || {
        process::state(server.read("pid").trim()).is_none()
    });
    relay.pass("AS job");
    holder.await_stderr("keeping the lock");
}

/// The kernel mostly gives the answer and the statement the same time, as for an idle connection.
#[test]
fn a_queued_statement_that_was_sent_right_after_a_long_answer_is_not_missed() {
    let server = Server::start();
    let relay = Relay::to(server.port);
    let shell = server.over_tcp(relay.port).with("PGSSLMODE", "disable");
    let long_answer = "SELECT repeat('x', 50000) FROM pg_sleep(.1)";
    for _ in 0..3 {
        relay.hold_back("AS job");
        let holder = shell.start(&format!(
            "pglock -p {} 1 psql -Ato /dev/null -c \"{long_answer}\" -c '{WORK}'",
            server.port
        ));
        until("the statement", || relay.is_holding_back("AS job"));
        throughout(seconds(1) / 2, "the queue", || server.sql(WORKING) == "0");
        relay.pass("AS job");
        let backend = await_work(&server, "0 s");
        holder.signal(SIGTERM);
        holder.await_stderr(&format!("(backend {backend})"));
        server.sql(&format!("SELECT pg_cancel_backend({backend})"));
        holder.finish().dies_of(SIGTERM);
    }
}

#[test]
#[ignore = "needs PgBouncer"]
fn a_client_that_inherits_the_tag_while_the_job_is_queued_is_not_cancelled() {
    let server = Server::start();
    let pooler = Pooler::start(&server, "transaction", 1);
    let gate = server.session("SELECT pg_advisory_lock(7)");
    let job = format!("psql -c 'SELECT pg_advisory_xact_lock(7)' -c '{WORK}'");
    let holder = pooler.start(&format!(
        "pglock --ttl 2 -p {} --tag-sessions 1 {job}",
        server.port
    ));
    server.await_sql("SELECT count(*) FROM pg_stat_activity WHERE wait_event = 'advisory' AND now() > query_start + '0.1 s'", 1);
    let _inheritor = pooler.start(&format!(
        "client.py 127.0.0.1 {} '{BYSTANDER}'",
        pooler.port
    ));
    pooler.await_queued_client();
    drop(gate);
    server.await_sql(
        &format!("{STANDING_BY} AND application_name LIKE 'pgl.%'"),
        1,
    );

    holder.signal(SIGTERM);
    holder.await_stderr("could be another client's");
    holder.signal(SIGTERM);
    holder.finish();
    server
        .run("pglock --tag-sessions 1 true")
        .exits(0)
        .is_silent();
    assert_eq!(server.sql(STANDING_BY), "1");
}

#[test]
#[ignore = "needs PgBouncer"]
fn a_client_that_inherits_the_tag_is_not_cancelled_once_the_jobs_statement_has_ended() {
    let server = Server::start();
    let pooler = Pooler::over_socket(&server, 2);
    let gate = |key: u32| server.session(&format!("SELECT pg_advisory_lock({key})"));
    let pass = |key: u32| format!("-c 'SELECT pg_advisory_xact_lock({key})'");
    let at_gate =
        |key: u32| format!("SELECT count(*) FROM pg_locks WHERE objid = {key} AND NOT granted");
    let (first, other, second) = (gate(7), gate(8), gate(9));
    let _other_client = pooler.start(&format!("psql {}", pass(8)));
    server.await_sql(&at_gate(8), 1);
    let holder = pooler.start(&format!(
        "pglock -p {} --tag-sessions 1 psql {} {}",
        server.port,
        pass(7),
        pass(9)
    ));
    server.await_sql(&at_gate(7), 1);
    let _inheritor = pooler.start(&format!(
        "client.py 127.0.0.1 {} '{BYSTANDER}'",
        pooler.port
    ));
    pooler.await_queued_client();
    drop(first);
    server.await_sql(
        &format!("{STANDING_BY} AND application_name LIKE 'pgl.%'"),
        1,
    );
    drop(other);
    server.await_sql(&at_gate(9), 1);

    holder.signal(SIGTERM);
    holder.await_stderr("another client's");
    drop(second);
    server.await_sql(&at_gate(9), 0);
    // pglock reads the sessions twice more.
    for _ in 0..2 {
        let now = server.sql("SELECT now()");
        server.await_sql(&format!("SELECT count(*) FROM pg_stat_activity WHERE application_name LIKE 'pglock %' AND query_start > '{now}'"), 1);
    }
    assert_eq!(server.sql(STANDING_BY), "1");
    holder.signal(SIGTERM);
    holder.finish();
}

#[test]
#[ignore = "needs PgBouncer"]
fn a_tag_that_may_be_inherited_keeps_the_next_run_from_starting_and_is_not_cancelled() {
    let server = Server::start();
    let pooler = Pooler::over_socket(&server, 2);
    let tag = pooler.ok("pglock --tag-sessions 1 printenv PGAPPNAME");
    let _inheritor = pooler
        .with("PGAPPNAME", tag)
        .start(&format!("psql -c '{BYSTANDER}'"));
    server.await_sql(STANDING_BY, 1);
    let backend = server.sql(&STANDING_BY.replace("count(*)", "pid"));
    pooler
        .run("pglock --ttl 2 --tag-sessions 1 touch ran")
        .exits(69)
        .says(&format!("(backend {backend})"));
    pooler.run("pglock -n --tag-sessions 1 touch ran").exits(1);
    assert!(server.sql(STANDING_BY) == "1" && !server.has("ran"));
}

#[test]
#[ignore = "needs PgBouncer"]
fn a_job_that_is_idle_or_talks_to_other_services_stops_at_once_on_a_busy_server() {
    let server = Server::start();
    let (pooler, relay) = (
        Pooler::start(&server, "transaction", 10),
        Relay::to(server.port),
    );
    let service = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let talk = format!(
        "client.py 127.0.0.1 {} ''",
        service.local_addr().unwrap().port()
    );
    let mut bystanders = Vec::new();
    for shell in [&*pooler, &server.over_tcp(relay.port)] {
        bystanders.push(bystander(&server, shell));
        // The kernel mostly gives a quick statement and its answer the same time.
        for statements in [
            "-c 'SELECT pg_sleep(.03)'",
            "-c 'SELECT 1'",
            "-c 'SELECT pg_sleep(.1)' -c 'SELECT 1'",
        ] {
            let idle = format!("psql {statements} -c '\\! sleep .2; gate job'");
            let holder = shell.start(&format!("pglock --ttl 1h 1 -c \"{talk} & {idle}\""));
            server.await_file("job.in");
            bystanders.push(bystander(&server, shell));
            holder.signal(SIGTERM);
            holder.finish().dies_of(SIGTERM).never_says("pglock:");
            server.ok("rm job.in");
        }
    }
    assert_eq!(server.sql(STANDING_BY), "8");
}

#[test]
fn a_failed_reading_of_the_sessions_is_tried_again() {
    let server = Server::start();
    let holder = server.tcp().start(&format!("pglock 1 psql -c '{WORK}'"));
    await_work(&server, "0.2 s");
    let mut blocker = server.client();
    blocker
        .batch_execute("BEGIN; LOCK pg_catalog.pg_operator")
        .unwrap();
    holder.signal(SIGTERM);
    until("a timeout", || server.log().contains("statement timeout"));
    drop(blocker);
    holder.finish().dies_of(SIGTERM).is_silent();
    assert_eq!(server.sql(WORKING), "0");
}

/// PgBouncer does not notice the death of a client in its queue, and runs the statement later.
#[test]
#[ignore = "needs PgBouncer"]
fn a_statement_that_is_still_queued_when_the_job_dies_is_waited_for() {
    let server = Server::start();
    let pooler = Pooler::start(&server, "transaction", 1);
    // Of a short one, it reads the end of the connection first.
    let shell = pooler.with("SQL", format!("{WORK}{}", " ".repeat(10_000)));
    let holder = shell.start(&format!(
        "pglock -p {} 1 psql -c '\\! gate go' -c \"$SQL\"",
        server.port
    ));
    server.await_file("go.in");
    let _filler = bystander(&server, &pooler);
    server.open("go");
    pooler.await_queued_client();
    holder.signal(SIGTERM);
    holder.await_stderr("has not closed the job's connection");
    throughout(seconds(3), "the lock", || !server.holders(1).is_empty());

    server.cancel(STANDING_BY);
    let backend = await_work(&server, "0 s");
    holder.await_stderr(&format!("(backend {backend})"));
    server.sql(&format!("SELECT pg_cancel_backend({backend})"));
    holder.finish().dies_of(SIGTERM).never_says("may still run");
}

#[test]
#[ignore = "needs PgBouncer"]
fn a_tagged_statement_is_waited_for_past_the_ttl_if_the_pooler_does_not_notice_the_jobs_death() {
    let server = Server::start();
    let pooler = Pooler::over_socket(&server, 2);
    // With another client beside the job, the tag alone is no reason to cancel.
    let _named_client = pooler.start(&format!("psql -c '{BYSTANDER}'"));
    server.await_sql(
        &format!("{STANDING_BY} AND now() > query_start + '0.1 s'"),
        1,
    );
    let relay = Relay::to(pooler.port);
    let holder = server.over_tcp(relay.port).start(&format!(
        "pglock --ttl 2 -p {} --tag-sessions 1 psql -c '{WORK}'",
        server.port
    ));
    let backend = await_work(&server, "0.2 s");
    relay.set_silent(true);
    holder.signal(SIGTERM);
    holder.await_stderr(&format!("(backend {backend})"));
    throughout(seconds(4), "the lock", || !server.holders(1).is_empty());

    server.sql(&format!("SELECT pg_cancel_backend({backend})"));
    holder.finish().dies_of(SIGTERM);
}
