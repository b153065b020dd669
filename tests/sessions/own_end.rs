//! A job that ends by itself, and leaves a statement whose client has been killed.

use crate::support::process::Process;
use crate::support::statements::{STANDING_BY, WORK, WORKING};
use crate::support::*;

/// Starts `pglock OPTIONS 1`. Its script kills its own client, and then exits with `status`.
fn abandon_statement(
    server: &Server,
    shell: &Shell,
    pglock: &str,
    sql: &str,
    status: u8,
) -> Process {
    server.write(
        "job",
        &format!("psql -c \"$SQL\" & gate job; kill $!; wait; exit {status}"),
    );
    server.ok("rm -f job.go");
    let holder = shell.with("SQL", sql).start(&format!("{pglock} 1 sh job"));
    // By then pglock has looked at the job's sockets.
    server.await_sql(&format!("{WORKING} AND now() > query_start + '1.2s'"), 1);
    server.open("job");
    holder
}

fn on_each_route(server: &Server, test: impl Fn(&Shell, &str)) {
    let relay = Relay::to(server.port);
    let hidden = format!("{HIDDEN} pglock");
    test(server, "pglock");
    test(&server.tcp(), "pglock");
    test(&server.tcp(), &hidden);
    test(&server.over_tcp(relay.port), &hidden);
}

#[test]
fn a_statement_that_timed_out_is_gone_before_the_next_job() {
    let server = Server::start();
    server
        .run(&format!("pglock k -- timeout 2 psql -c '{WORK}'"))
        .exits(124)
        .is_silent();
    assert_eq!(server.sql(WORKING), "0");
}

#[test]
#[ignore = "needs namespaces"]
fn after_a_failure_the_statement_is_ended() {
    let server = Server::start();
    on_each_route(&server, |shell, pglock| {
        abandon_statement(&server, shell, pglock, WORK, 3)
            .finish()
            .exits(3)
            .is_silent();
        assert_eq!(server.sql(WORKING), "0", "{pglock}");
    });
}

#[test]
#[ignore = "needs namespaces"]
fn after_a_success_it_is_waited_for() {
    let server = Server::start();
    on_each_route(&server, |shell, pglock| {
        let holder = abandon_statement(&server, shell, pglock, WORK, 0);
        holder.await_stderr("left a statement running");
        throughout(seconds(1), "the wait", || {
            server.sql(WORKING) == "1" && server.is_busy("1")
        });
        server.cancel(WORKING);
        holder.finish().exits(0);
    });
}

#[test]
#[ignore = "needs PgBouncer"]
fn behind_a_pooler_it_is_waited_for_and_cancelled_only_with_a_tag() {
    let server = Server::start();
    let pooler = Pooler::start(&server, "transaction", 4);
    for status in [0, 3] {
        let holder = abandon_statement(&server, &pooler, "pglock", WORK, status);
        holder.await_stderr("keeping the lock until it ends");
        assert!(server.is_busy("1"));
        server.cancel(WORKING);
        holder.finish().exits(status.into());
    }
    let holder = abandon_statement(&server, &pooler, "pglock --tag-sessions", WORK, 3);
    holder.finish().exits(3).is_silent();
    assert_eq!(server.sql(WORKING), "0");
}

#[test]
#[ignore = "needs namespaces"]
fn one_that_cannot_be_told_is_waited_for_by_its_connection() {
    let server = Server::start();
    server.sql("CREATE ROLE odd LOGIN");
    for (shell, options) in [(&*server, ""), (&server.tcp(), "-U odd -d postgres")] {
        let holder = abandon_statement(
            &server,
            shell,
            &format!("{HIDDEN} pglock {options}"),
            WORK,
            3,
        );
        holder.await_stderr("has not closed the job's connection");
        assert!(server.is_busy("1"));
        server.cancel(WORKING);
        holder.finish().exits(3).never_says("may still run");
    }
}

#[test]
fn whatever_would_stop_a_job_ends_that_wait_and_leaves_the_success() {
    in_parallel(["signal", "limit", "revoke", "evict"], |stop| {
        let server = Server::with_record();
        let options = if stop == "limit" {
            "--max-runtime 6"
        } else {
            "--leader"
        };
        let holder = abandon_statement(&server, &server, &format!("pglock {options}"), WORK, 0);
        holder.await_stderr("left a statement running");
        match stop {
            "signal" => holder.signal(SIGTERM),
            "revoke" => server.revoke(1),
            "evict" => drop(server.ok("pglock --evict 1")),
            _ => {}
        }
        holder.finish().exits(0);
        assert_eq!(server.sql(WORKING), "0", "{stop}");
        assert_eq!(
            server.sql("SELECT outcome, status FROM pglock.runs"),
            "ran|0"
        );
    });
}

#[test]
fn a_statement_that_waits_for_our_own_key_is_not_waited_for() {
    let server = Server::start();
    let sql = "SELECT pg_advisory_lock(1) AS job";
    abandon_statement(&server, &server, "pglock", sql, 0)
        .finish()
        .exits(0);
}

#[test]
fn the_end_of_a_hold_waits_too() {
    let server = Server::start();
    let script = server.start(&format!(
        "pglock --hold 1; timeout 2 psql -c '{WORK}'; exit 0"
    ));
    script.await_stderr("left a statement running");
    assert!(server.is_busy("1"));
    server.cancel(WORKING);
    server.await_no_pglock();
}

#[test]
fn a_daemon_and_its_statement_are_left_alone() {
    let server = Server::start();
    let relay = Relay::to(server.port);
    for shell in [&*server, &server.tcp(), &server.over_tcp(relay.port)] {
        for (options, status) in [("", 0), ("", 3), ("--tag-sessions", 3)] {
            server.ok("rm -f job.go");
            let job = format!("psql -c '{WORK}' 2>/dev/null & gate job; exit {status}");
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
fn while_the_server_is_out_of_reach_the_sessions_are_looked_for_until_the_lease_ends() {
    let server = Server::with_record();
    let relay = Relay::to(server.port);
    let holder = server.tcp().start(&format!(
        "pglock --tag-sessions -p {} 1 psql -c '{WORK}'",
        relay.port
    ));
    server.await_sql(WORKING, 1);
    relay.retarget(closed_port());
    relay.reset(true);
    holder.await_stderr("paused");
    holder.signal(SIGTERM);
    holder.repeat_signal(SIGTERM);
    holder.await_stderr("cannot reach the server to end the job's SQL");
    assert_eq!(server.sql("SELECT ended IS NULL FROM pglock.runs"), "t");

    relay.retarget(server.port);
    holder.finish().exits(75).never_says("may still run");
    assert_eq!(server.sql(WORKING), "0");
    assert_eq!(server.sql("SELECT outcome FROM pglock.runs"), "lost");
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
