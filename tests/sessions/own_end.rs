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
