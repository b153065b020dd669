//! `--evict` ends the pglocks that hold a key, from any host, and nobody else.

use crate::support::statements::{WORK, WORKING};
use crate::support::*;

#[test]
#[ignore = "needs PgBouncer and Pgpool-II"]
fn a_holder_stops_its_job_under_the_lock_however_it_holds_it() {
    let primary = Server::start();
    let standby = primary.standby();
    let pooler = Pooler::start(&primary, "transaction", 4);
    let pgpool = Pooler::pgpool(&primary, &standby, "failover_on_backend_shutdown = on");
    for (shell, options) in [
        (&*primary, ""),
        (&*primary, "--survive 1"),
        (&*primary, "--xact --keepalive .5"),
        (&*primary, "--slots 2"),
        (&*pooler, ""),
        (&*pooler, "--xact"),
        (&*pgpool, ""),
    ] {
        primary.write("log", "");
        let holder = shell.start(&format!("pglock --kill-after .4 {options} 1 stubborn A"));
        primary.await_file("log");
        let next =
            primary.start("psql -c 'SELECT pg_advisory_lock(1)' -c '\\! echo B >>log; sleep .1'");
        primary.await_sql("SELECT count(*) FROM pg_locks WHERE NOT granted", 1);
        shell
            .run("pglock --evict 1")
            .exits(0)
            .says("evicted pglock stubborn@");
        holder.finish().exits(75).says("evicted");
        next.finish().exits(0);
        assert_eq!(primary.turns(), "A B", "{options}");
        until("no lock", || primary.advisory_locks() == 0);
    }
    assert!(
        !primary
            .read(&format!("{}.log", pgpool.port))
            .contains("degenerat")
    );
}

#[test]
fn it_needs_no_heartbeat_and_returns_once_the_sql_is_gone_too() {
    let server = Server::start();
    server
        .run("pglock --evict 1")
        .exits(0)
        .says("nobody holds 1 in postgres@");
    server.run("pglock -q --evict 1").exits(0).is_silent();
    let holders =
        [(); 2].map(|()| server.start(&format!("pglock --keepalive 1h -s 1 psql -c '{WORK}'")));
    server.await_sql(WORKING, 2);
    let mut other = server.hold("2", "other");
    server.ok("pglock --evict 1");
    assert!(server.sql(WORKING) == "0" && !server.is_busy("1") && other.is_running());
    for holder in holders {
        holder.finish().exits(75);
    }
}

#[test]
fn a_leader_follows_again_behind_the_others_and_a_winner_that_has_not_started_goes_too() {
    let server = Server::start();
    let leader = server.start("pglock --leader --kill-after .1 1 stubborn A");
    server.await_file("log");
    let follower = server.queue("pglock --leader 1 -c 'echo B >>log'");
    server.ok("pglock --evict 1");
    follower.finish().exits(0);
    until("the second term", || server.turns() == "A B A");
    server.open("A");
    leader.finish().exits(0);

    let delayed = server.start("pglock -v --survive 1h 1 true");
    delayed.await_stderr("starting in");
    server.ok("pglock --evict 1");
    delayed.finish().exits(75).says("evicted");
}

#[test]
fn another_client_or_a_holder_that_will_not_go_is_named_and_keeps_the_key() {
    let server = Server::start();
    let mut other = server.session("SELECT pg_advisory_lock(1)");
    server
        .run("pglock --evict 1")
        .exits(1)
        .says("bystander (backend")
        .says("is no pglock")
        .says("pg_terminate_backend(");
    other.batch_execute("SELECT pg_advisory_unlock(1)").unwrap();

    let relay = Relay::to(server.port);
    let _holder = server.over_tcp(relay.port).hold("1", "job");
    let backend = server.holders(1);
    server.await_sql(
        "SELECT count(*) FROM pg_stat_activity WHERE query LIKE 'SELECT ''pglock holds%'",
        1,
    );
    relay.set_silent(true);
    server
        .run("pglock -w .5 --evict 1")
        .exits(1)
        .says("pglock gate@")
        .says("probably cut off");
    assert_eq!(server.holders(1), backend);

    let slow = server.start("pglock --kill-after 1h 2 stubborn A");
    server.await_file("log");
    server
        .run("pglock -w 2 --evict 2")
        .exits(1)
        .says("still stopping its job")
        .says("longer -w");
    // Left behind without a server, the job would stay paused for its lease of hours.
    server.open("A");
    slow.finish().exits(75);
}

#[test]
fn it_takes_the_right_to_terminate_the_holder() {
    let server = Server::start();
    server.sql("CREATE ROLE odd LOGIN; CREATE ROLE other LOGIN; CREATE ROLE operator LOGIN IN ROLE pg_signal_backend");
    let as_role = |role| server.with("PGUSER", role).with("PGDATABASE", "postgres");
    let (mut holder, _root) = (
        as_role("odd").hold("--keepalive .1 1", "job"),
        server.hold("2", "root"),
    );
    as_role("other")
        .run("pglock --evict 1")
        .exits(69)
        .says("may not terminate");
    as_role("operator")
        .run("pglock --evict 2")
        .exits(69)
        .says("may not terminate");

    // The marker alone is not enough.
    let name = server.sql(&format!(
        "SELECT application_name FROM pg_stat_activity WHERE pid = {}",
        server.holders(1)
    ));
    let hash =
        format!("('x' || left(encode(sha256('pglock evict 1 {name}'), 'hex'), 8))::bit(32)::int");
    let take = format!(
        "(echo \"SELECT pg_advisory_lock_shared(1885826051, {hash});\"; gate forged) | psql"
    );
    let _forged = as_role("other").start(&take);
    server.await_sql(
        "SELECT count(*) FROM pg_locks WHERE classid = 1885826051 AND mode = 'ShareLock'",
        1,
    );
    throughout(seconds(1), "the job", || {
        holder.is_running() && holder.stderr().is_empty()
    });
    as_role("operator").ok("pglock --evict 1");
    holder.finish().exits(75);
}

#[test]
#[ignore = "needs namespaces"]
fn a_successor_with_the_same_program_host_and_pid_is_left_alone() {
    let server = Server::start();
    let as_pid_1 = "unshare --user --map-root-user --pid --fork --mount-proc --kill-child pglock 1";
    let first = server.start(&format!("{as_pid_1} gate first"));
    server.await_file("first.in");
    let second = server.start(&format!("{as_pid_1} gate second"));
    second.await_stderr("#1 in line");
    server.run("pglock --evict 1").exits(0).says(":1 (backend");
    first.finish().exits(75);
    server.await_file("second.in");
    server.open("second");
    second.finish().exits(0);
}

#[test]
fn with_the_record_it_waits_for_a_survivor_that_is_reconnecting() {
    let server = Server::with_record();
    server.sql("UPDATE pglock.format_1 SET created = created - interval '1 day'");
    let relay = Relay::to(server.port);
    let holder = server.over_tcp(relay.port).hold("--survive 1m 1", "job");
    relay.retarget(closed_port());
    server.revoke(1);
    holder.await_stderr("while we reconnect");
    server
        .run("pglock -w .5 --evict 1")
        .exits(1)
        .says("has not reconnected");

    let evictor = server.start("pglock --evict 1");
    evictor.await_stderr("has no connection");
    relay.retarget(server.port);
    evictor.finish().exits(0).says("evicted pglock gate@");
    assert!(
        server
            .ok("pglock --history 1 --json")
            .contains(r#""outcome": "evicted""#)
    );
    holder.finish().exits(75).says("evicted");
}

#[test]
fn a_follower_that_waits_for_a_dead_leader_is_listed_as_such_and_keeps_its_place() {
    let server = Server::with_record();
    server.sql("CREATE ROLE odd LOGIN");
    let leader = server.hold("--leader --survive 3m 1", "leader");
    assert!(
        server
            .ok("pglock --list --json 1")
            .contains(r#""waits_for": null"#)
    );
    let follower = server.queue("pglock --leader --survive 3m 1 gate follower");
    leader.signal(SIGSTOP);
    leader.signal_monitor(SIGKILL);
    leader.signal(SIGKILL);
    follower.await_stderr("recorded no end");
    for role in ["postgres", "odd"] {
        let listing = server.ok(&format!("pglock -U {role} -d postgres --list 1"));
        assert!(
            listing.contains(" starting ")
                && listing.contains("job not started; waits for gate on"),
            "{listing}"
        );
    }

    let backend = server.holders(1);
    let said = server
        .run("pglock -w 2 --evict 1")
        .exits(1)
        .says("not started its job")
        .stderr;
    assert!(server.holders(1) == backend && !follower.stderr().contains("evicted"));
    let statement = said
        .lines()
        .find_map(|line| line.split_once("that run with: "));
    server.sql(statement.unwrap().1);
    server.await_file("follower.in");
}

#[test]
fn a_dead_hosts_run_shields_no_other_holder_and_is_waited_for_only_once() {
    let cases = [
        "--no-record 1 gate job",
        "1 gate job",
        "--leader 1 gate job",
    ];
    in_parallel(cases, |line| {
        let server = Server::with_record();
        server.sql("CREATE ROLE odd LOGIN");
        server.sql(
            "INSERT INTO pglock.runs (run, key, mode, lease) VALUES (gen_random_uuid(), 1, 'exclusive', '5 s')",
        );
        let holder = server.start(&format!("pglock {line}"));
        let starts_at_once = line.contains("--no-record");
        if starts_at_once {
            server.await_file("job.in");
            until("another role sees that the job runs", || {
                server
                    .ok("pglock -U odd -d postgres --list 1")
                    .contains(" held ")
            });
        } else {
            holder.await_stderr("recorded no end");
        }
        server
            .run("pglock --evict 1")
            .exits(0)
            .says("evicted pglock");
        if line.contains("--leader") {
            server.await_file("job.in");
            assert_eq!(holder.stderr().matches("recorded no end").count(), 1);
        } else {
            holder.finish().exits(75).says("evicted");
            assert_eq!(server.has("job.in"), starts_at_once);
        }
    });
}
