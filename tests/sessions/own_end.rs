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
    let hidden = format!("{HIDDEN} pglock");
    test(server, "pglock");
    test(&server.tcp(), "pglock");
    test(&server.tcp(), &hidden);
    // The lock takes another way than the job.
    test(&server.tcp(), &format!("{hidden} -h $PWD"));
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
fn it_is_found_although_the_server_was_slow_to_accept_its_connection() {
    let server = Server::start();
    let postmaster = server.ok("head -n 1 data/postmaster.pid");
    let job = format!("gate before; psql -c \"{WORK}\" & gate job; kill $!; wait; exit 3");
    let holder = server.start(&format!("pglock 1 sh -c '{job}'"));
    server.await_file("before.in");
    server.ok(&format!("kill -STOP {postmaster}"));
    server.open("before");
    server.await_file("job.in");
    throughout(seconds(3), "the wait to be accepted", || {
        holder.stderr().is_empty()
    });
    server.ok(&format!("kill -CONT {postmaster}"));
    server.await_sql(&format!("{WORKING} AND now() > query_start + '1.2s'"), 1);
    server.open("job");
    holder.finish().exits(3);
    assert_eq!(server.sql(WORKING), "0");
}

#[test]
#[ignore = "needs HAProxy"]
fn behind_a_proxy_it_is_cancelled_after_timeouts_status_and_otherwise_waited_for() {
    in_parallel([Pooler::haproxy, Pooler::remote_haproxy], |start| {
        let server = Server::start();
        let proxy = start(&server);
        for status in [0, 3, 141] {
            let holder = abandon_statement(&server, &proxy, "pglock", WORK, status);
            holder.await_stderr("has not closed the job's connection");
            assert!(server.is_busy("1"));
            server.cancel(WORKING);
            holder
                .finish()
                .exits(status.into())
                .never_says("may still run");
        }
        for status in [124, 137] {
            let holder = abandon_statement(&server, &proxy, "pglock", WORK, status);
            holder.finish().exits(status.into()).is_silent();
            assert_eq!(server.sql(WORKING), "0");
        }
    });
}

#[test]
#[ignore = "needs PgBouncer"]
fn behind_a_pooler_it_takes_timeouts_status_or_a_tag() {
    in_parallel([false, true], |is_remote| {
        let server = Server::start();
        let pooler = if is_remote {
            Pooler::over_socket(&server, 4)
        } else {
            Pooler::start(&server, "transaction", 4)
        };
        let holder = abandon_statement(&server, &pooler, "pglock", WORK, 124);
        holder.await_stderr("keeping the lock until it ends");
        assert!(server.is_busy("1"));
        server.cancel(WORKING);
        holder.finish().exits(124);

        let tagging = format!("pglock -p {} --tag-sessions", server.port);
        let holder = abandon_statement(&server, &pooler, &tagging, WORK, 3);
        holder.finish().exits(3).is_silent();
        assert_eq!(server.sql(WORKING), "0");
    });
}

#[test]
#[ignore = "needs socat"]
fn behind_a_proxy_that_closes_its_connection_a_tagged_one_is_waited_for_after_a_success() {
    let server = Server::start();
    let port = server.reserve_port();
    let _proxy = server.start(&format!(
        "socat TCP-LISTEN:{port},bind=127.0.0.1,reuseaddr,fork UNIX:.s.PGSQL.$PGPORT"
    ));
    // It seems to come from the same place, as a pooler's other clients would.
    let _other = server.start("psql -c 'SELECT pg_sleep(600) AS bystander'");
    server.await_sql(STANDING_BY, 1);
    let shell = server.over_tcp(port);
    for daemon in [
        "",
        "setsid gate daemon &",
        "setsid psql -c '\\! gate daemon' &",
    ] {
        server.ok("rm -f job.go");
        server.write(
            "job",
            &format!("{daemon} psql -c '{WORK}' & gate job; kill $!; wait $!; exit 0"),
        );
        let holder = shell.start("pglock --connect-wait 30 --tag-sessions 1 sh job");
        server.await_sql(&format!("{WORKING} AND now() > query_start + '1.2s'"), 1);
        server.open("job");
        holder.await_stderr("left a statement running");
        server.cancel(WORKING);
        holder.finish().exits(0);
    }
}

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
        let holder = proxy.start(&format!("pglock --ttl 3 1 -c \"{job}; exit {status}\""));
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
        holder.await_stderr("keeping the lock");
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
#[ignore = "needs socat and namespaces"]
fn a_connection_that_linux_forgets_is_warned_of() {
    let server = Server::start();
    server.write(
        "inside",
        &format!(
            "ip link set lo up; echo 4 >/proc/sys/net/ipv4/tcp_fin_timeout
             socat -t 600 TCP-LISTEN:5432,bind=127.0.0.1,fork UNIX:.s.PGSQL.$PGPORT &
             export PGHOST=127.0.0.1 PGPORT=5432
             pglock --connect-wait 30 --ttl 1h 1 -c \"timeout 2 psql -c '{WORK}'; exit 3\""
        ),
    );
    server
        .run("unshare --user --map-root-user --net sh inside")
        .exits(3)
        .says("was not seen to close its connection");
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
fn one_that_waits_for_another_advisory_lock_is() {
    let server = Server::start();
    let other = server.session("SELECT pg_advisory_lock(7)");
    let sql = "SELECT pg_advisory_lock(7) AS job";
    let holder = abandon_statement(&server, &server, "pglock", sql, 0);
    holder.await_stderr("left a statement running");
    assert!(server.is_busy("1"));
    drop(other);
    holder.finish().exits(0);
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
