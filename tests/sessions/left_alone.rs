//! A job that ends by itself neither waits for nor cancels what is not its own statement.

use crate::support::statements::{STANDING_BY, WORK, WORKING};
use crate::support::*;

#[test]
#[ignore = "needs PgBouncer"]
fn after_timeouts_status_the_backends_next_statement_is_not_waited_for() {
    let server = Server::start();
    let pooler = Pooler::over_socket(&server, 4);
    server.sql("CREATE TABLE start (); CREATE TABLE finish ()");
    let [start, finish] =
        ["start", "finish"].map(|it| server.session(&format!("BEGIN; LOCK {it}")));
    // The two begin their second statements together.
    let psql = "psql -o /dev/null -c 'TABLE start' -c 'TABLE finish'";
    server.write(
        "job",
        &format!("{psql} & gate job; kill $!; wait; exit 124"),
    );
    let holder = pooler.start(&format!("pglock --ttl 1h -p {} 1 sh job", server.port));
    let _stranger = pooler.start(&format!("{psql} -c 'SELECT pg_sleep(600) AS bystander'"));
    server.await_sql("SELECT count(*) FROM pg_locks WHERE NOT granted", 2);
    drop(start);
    server.await_sql(
        "SELECT count(*) FROM pg_stat_activity WHERE query = 'TABLE finish' AND now() > query_start + '1.2s'",
        2,
    );
    server.open("job");
    holder.await_stderr("keeping the lock until");
    drop(finish);
    holder.finish().exits(124);
    server.await_sql(STANDING_BY, 1);
}

#[test]
#[ignore = "needs HAProxy"]
fn a_backend_that_is_slow_to_exit_costs_no_stranger_its_statement() {
    in_parallel([3, 124], |status| {
        let server = Server::start();
        server.sql("CREATE TABLE start ()");
        let proxy = Pooler::remote_haproxy(&server);
        let start = server.session("BEGIN; LOCK start");
        let psql = |sql| {
            format!("psql -o /dev/null -c '\\! gate go' -c '\\c' -c 'TABLE start' -c '{sql}'")
        };
        // Its exit has to drop the table, and waits for the lock on that.
        let job = psql("BEGIN; CREATE TEMP TABLE scratch (); COMMIT; SELECT pg_sleep(2.5)");
        let mut holder = proxy.start(&format!("pglock --ttl 3 1 -c \"{job}; exit {status}\""));
        let _stranger = proxy.start(&psql("SELECT pg_sleep(600) AS bystander"));
        server.await_sql(
            "SELECT count(*) FROM pg_stat_activity WHERE application_name = 'psql'",
            2,
        );
        server.open("go");
        server.await_sql("SELECT count(*) FROM pg_locks WHERE NOT granted", 2);
        drop(start);
        let table = "SELECT oid::regclass FROM pg_class WHERE relname = 'scratch'";
        until("the table", || !server.sql(table).is_empty());
        let _reader = server.session(&format!(
            "BEGIN; LOCK {} IN ACCESS SHARE MODE",
            server.sql(table)
        ));
        // After an ordinary status there is no wait if pglock has happened to see the answer.
        until("the wait", || {
            holder.stderr().contains("keeping the lock") || (status == 3 && !holder.is_running())
        });
        throughout(seconds(1), "the stranger", || {
            server.sql(STANDING_BY) == "1"
        });
    });
}

#[test]
#[ignore = "needs PgBouncer"]
fn a_client_that_inherits_the_tag_after_the_jobs_has_ended_is_not_cancelled() {
    // The job's client has ended too, or is idle.
    let (ended, idle) = ("; sleep .5; gate job", r#" -c "\! sleep .5; gate job""#);
    in_parallel(
        [(false, ended), (true, ended), (false, idle), (true, idle)],
        |(is_stopped, rest)| {
            let server = Server::start();
            let pooler = Pooler::over_socket(&server, 1);
            let holder = pooler.start(&format!(
            "pglock --ttl 2 -p {} --tag-sessions 1 -c 'psql -c \"SELECT pg_sleep(.3)\"{rest}; exit 3'",
            server.port
        ));
            server.await_file("job.in");
            let _heir =
                pooler.start("psql -d application_name= -c 'SELECT pg_sleep(600) AS bystander'");
            server.await_sql(
                &format!("{STANDING_BY} AND application_name LIKE 'pgl.%'"),
                1,
            );
            if is_stopped {
                holder.signal(SIGTERM);
            } else {
                server.open("job");
            }
            holder.finish();
            assert_eq!(server.sql(STANDING_BY), "1");
        },
    );
}

#[test]
fn an_idle_connection_that_a_nat_has_forgotten_is_not_waited_for() {
    let server = Server::start();
    let relay = Relay::to(server.port);
    let holder = server.over_tcp(relay.port).start(
        "pglock --ttl 1h 1 -c \"psql -o /dev/null -c 'SELECT pg_sleep(.1)' -c '\\! sleep 1.5; gate job'\"",
    );
    server.await_file("job.in");
    relay.stall_last_connection();
    server.open("job");
    holder.finish().exits(0).is_silent();
}

#[test]
fn an_ordinary_job_that_had_a_connection_takes_one_round_trip_more() {
    let server = Server::with_settings("log_statement = all");
    let relay = Relay::to(server.port);
    for shell in [&*server, &server.tcp(), &server.over_tcp(relay.port)] {
        for status in [0, 3] {
            let before = server.log().len();
            let job = format!("psql -c 'SELECT pg_sleep(.3)'; exit {status}");
            shell
                .run(&format!("pglock -q 1 -c \"{job}\""))
                .exits(status);
            let log = &server.log()[before..];
            assert_eq!(log.matches("AS is_copy").count(), 1, "{log}");
        }
    }
}

#[test]
fn a_daemon_and_its_statement_are_left_alone() {
    let server = Server::start();
    let relay = Relay::to(server.port);
    for shell in [&*server, &server.tcp(), &server.over_tcp(relay.port)] {
        for (options, status) in [("", 0), ("", 3), ("--tag-sessions", 3)] {
            server.ok("rm -f job.go");
            let job = format!("setsid psql -c '{WORK}' 2>/dev/null & gate job; exit {status}");
            let holder = shell.start(&format!("pglock {options} 1 -c \"{job}\""));
            server.await_sql(&format!("{WORKING} AND now() > query_start + '0.3s'"), 1);
            server.open("job");
            holder.finish().exits(status).is_silent();
            assert_eq!(server.cancel(WORKING), "t");
            server.await_sql(WORKING, 0);
        }
    }
}

#[test]
#[ignore = "needs PgBouncer"]
fn a_success_does_not_wait_for_a_daemons_tagged_statement() {
    let server = Server::start();
    let pooler = Pooler::over_socket(&server, 4);
    server.sql("CREATE TABLE start ()");
    let start = server.session("BEGIN; LOCK start");
    let psql = "psql -o /dev/null -c 'TABLE start'";
    server.write(
        "job",
        &format!("setsid {psql} -c '{WORK}' 2>/dev/null & {psql} -c 'SELECT pg_sleep(1.5)'"),
    );
    let holder = pooler.start("pglock --ttl 1h --tag-sessions 1 sh job");
    server.await_sql("SELECT count(*) FROM pg_locks WHERE NOT granted", 2);
    drop(start);
    holder.finish().exits(0).is_silent();
    assert_eq!(server.sql(WORKING), "1");
}

#[test]
#[ignore = "needs PgBouncer and namespaces"]
fn an_ordinary_job_waits_for_no_stranger_that_began_with_it() {
    let server = Server::start();
    server.sql("CREATE ROLE odd LOGIN; CREATE TABLE start (); GRANT SELECT ON start TO PUBLIC");
    let (relay, pooler) = (
        Relay::to(server.port),
        Pooler::start(&server, "transaction", 20),
    );
    let mut strangers = Vec::new();
    for shell in [
        &*server,
        &server.tcp(),
        &server.over_tcp(relay.port),
        &pooler,
    ] {
        for (role, status) in [("postgres", 0), ("postgres", 3), ("odd", 3)] {
            let start = server.session("BEGIN; LOCK start");
            let psql = |sql| format!("psql -o /dev/null -c 'TABLE start' -c '{sql}'");
            let job = psql("SELECT pg_sleep(.7)");
            let holder = shell.start(&format!(
                "{HIDDEN} pglock -U {role} -d postgres 1 -c \"{job}; exit {status}\""
            ));
            strangers.push(shell.start(&psql("SELECT pg_sleep(600) AS bystander")));
            server.await_sql("SELECT count(*) FROM pg_locks WHERE NOT granted", 2);
            drop(start);
            holder.finish().exits(status).is_silent();
        }
    }
    assert_eq!(server.sql(STANDING_BY), "12");
}

#[test]
fn a_connection_to_another_server_is_not_waited_for() {
    let (server, other) = (Server::start(), Server::start());
    let hung = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let (dir, port) = (other.dir.display(), other.port);
    for client in [
        format!(
            "pg_isready -q -t 2 -h 127.0.0.1 -p {}",
            hung.local_addr().unwrap().port()
        ),
        format!("timeout 1.5 psql -h 127.0.0.1 -p {port} -c '{WORK}'"),
        format!("timeout 1.5 psql -h {dir} -p {port} -c '{WORK}'"),
    ] {
        in_parallel([0, 3], |status| {
            let line = format!("pglock --ttl 1h {status} -c \"{client}; exit {status}\"");
            server.tcp().run(&line).exits(status).is_silent();
        });
    }
}
