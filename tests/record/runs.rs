//! With the record, no job starts beside another, whatever options each gives.

use std::time::Instant;

use crate::support::statements::{WORK, WORKING};
use crate::support::*;

const NEXT: &str = "-c 'echo B >>log; sleep .1'";
const UNFINISHED: &str = "SELECT count(*) FROM pglock.runs WHERE ended IS NULL AND NOT waited_out";
const OUTCOMES: &str =
    "SELECT string_agg(outcome || ' ' || status, ', ' ORDER BY started) FROM pglock.runs";

#[test]
#[ignore = "needs PgBouncer"]
fn a_newcomer_waits_out_a_holder_that_is_revoked_and_cut_off_in_every_mode() {
    let cases = [
        (false, "1", "-n 1"),
        (true, "--xact 1", "-w .1 -s 1"),
        (false, "-s 1", "--server-queue 1"),
        (true, "--slots 1 1", "--slots 1 1"),
        (false, "2 --also 1", "--survive 1 1"),
        (false, "--survive 1.5 1", "--leader --xact 1"),
        (true, "--hold 1;", "3 --also 1"),
    ];
    std::thread::scope(|threads| {
        for (is_pooled, first, second) in cases {
            threads.spawn(move || {
                let server = Server::with_record();
                let pooler = Pooler::start(&server, "transaction", 4);
                let port = if is_pooled { pooler.port } else { server.port };
                let relay = Relay::to(port);
                let holder = server
                    .over_tcp(relay.port)
                    .start(&format!("pglock --ttl 3 {first} stubborn A; exit"));
                server.await_file("log");
                relay.set_silent(true);
                server.revoke(1);
                let next = server
                    .over_tcp(port)
                    .run(&format!("pglock {second} {NEXT}"));
                next.exits(0).says("a run that recorded no end");
                holder.finish();
                assert_eq!(server.turns(), "A B", "{first} and {second}");
                // Nobody waits for it again.
                server.run("pglock -n 1 true").exits(0).is_silent();
            });
        }
    });
}

#[test]
fn a_standby_that_is_promoted_past_a_hung_primary_knows_of_the_job() {
    let primary = Server::with_settings("synchronous_standby_names = '*'");
    let (standby, relay) = (primary.standby(), Relay::to(primary.port));
    primary.ok("pglock --init");
    let holder = primary
        .over_tcp(relay.port)
        .start("pglock --ttl 4 1 stubborn A");
    primary.await_file("log");
    standby.await_sql(UNFINISHED, 1);
    relay.set_silent(true);
    standby.sql("ALTER SYSTEM SET synchronous_standby_names = ''");
    standby.control("reload");
    standby.control("promote");
    primary
        .over_tcp(standby.port)
        .run(&format!("pglock -n 1 {NEXT}"))
        .exits(0)
        .says("recorded no end");
    holder.finish().exits(75).says("cannot record the end");
    assert_eq!(primary.turns(), "A B");
}

#[test]
fn runs_that_do_not_conflict_are_not_waited_for_and_an_end_ends_the_wait() {
    let server = Server::with_record();
    let _holders =
        [("-s 1", "a"), ("--slots 2 1", "b")].map(|(options, name)| server.hold(options, name));
    for options in ["-s 1", "--slots 2 1", "2", "2 pglock 2"] {
        server
            .run(&format!("pglock -n {options} true"))
            .exits(0)
            .is_silent();
    }
    let relay = Relay::to(server.port);
    let holder = server.over_tcp(relay.port).hold("--ttl 1h 3", "job");
    relay.set_silent(true);
    server.revoke(3);
    let next = server.start("pglock 3 true");
    next.await_stderr("starting in 59m");
    relay.set_silent(false);
    holder.finish().exits(75);
    next.finish().exits(0);
}

#[test]
#[ignore = "needs PgBouncer"]
fn survive_has_no_delay_but_while_the_record_is_young() {
    let server = Server::with_record();
    let pooler = Pooler::start(&server, "transaction", 4);
    for shell in [&*server, &*pooler] {
        let holder = shell.hold("--leader --survive 10m 1", "job");
        let next = shell.start("pglock --survive 20m 1 true");
        next.await_stderr("waiting");
        server.revoke(1);
        holder.await_stderr(" again");
        holder.signal(SIGTERM);
        next.finish().exits(0);
        server.ok("rm job.in");
    }
    server.sql("UPDATE pglock.format_1 SET created = now() - interval '1197 s'");
    server
        .run("pglock --survive 10m 1 true")
        .exits(0)
        .says("the record is newer than the start delay");
}

#[test]
#[ignore = "needs PgBouncer"]
fn holders_and_waiters_find_a_record_that_is_made_or_replaced_later() {
    let server = Server::start();
    let pooler = Pooler::start(&server, "transaction", 8);
    let modes = [
        (&*server, "1"),
        (&*server, "2 --xact"),
        (&*pooler, "3"),
        (&*pooler, "4 --xact"),
    ];
    let holders = modes.map(|(shell, key)| shell.hold(&format!("--keepalive .1 {key}"), &key[..1]));
    let waiters = [
        (&*server, "1"),
        (&*server, "2 --server-queue"),
        (&*pooler, "3"),
        (&*pooler, "4 --server-queue"),
    ]
    .map(|(shell, key)| shell.start(&format!("pglock {key} true")));
    for waiter in &waiters {
        waiter.await_stderr("waiting");
    }
    for _ in 0..2 {
        server.sql("DROP SCHEMA IF EXISTS pglock CASCADE");
        server.ok("pglock --init");
        server.await_sql(UNFINISHED, 4);
    }
    assert!(["1", "2", "3", "4"].iter().all(|key| server.is_busy(key)));
    for name in ["1", "2", "3", "4"] {
        server.open(name);
    }
    for each in holders.into_iter().chain(waiters) {
        each.finish().exits(0);
    }
    assert_eq!(
        server.sql("SELECT count(*), count(*) FILTER (WHERE outcome = 'ran') FROM pglock.runs"),
        "8|8"
    );
    assert_eq!(server.advisory_locks(), 0);
}

#[test]
#[ignore = "needs PgBouncer"]
fn a_waiter_that_saw_the_holder_go_silent_does_not_wait_for_it_twice() {
    for is_pooled in [false, true] {
        let server = Server::with_record();
        let (pooler, relay) = (
            Pooler::start(&server, "transaction", 4),
            Relay::to(server.port),
        );
        let holder = server
            .over_tcp(relay.port)
            .start("pglock --ttl 8 1 stubborn A");
        server.await_file("log");
        let shell: &Shell = if is_pooled { &pooler } else { &server };
        let next = shell.start(&format!("pglock -v 1 {NEXT}"));
        next.await_stderr("waiting");
        relay.set_silent(true);
        next.finish()
            .exits(0)
            .never_says("starting in 7.")
            .never_says("starting in 8s");
        holder.finish().exits(75);
        assert_eq!(server.turns(), "A B");
    }
}

#[test]
#[ignore = "needs PgBouncer"]
fn every_way_of_ending_is_recorded_and_no_argument() {
    let server = Server::with_record();
    server
        .run("pglock nightly --also 5 -c 'exit 3 # secret'")
        .exits(3);
    assert_eq!(
        server.sql(
            "SELECT name, mode, lease, role, program, status FROM pglock.runs ORDER BY name DESC"
        ),
        "|exclusive|00:01:00|postgres|sh|3\nnightly|exclusive|00:01:00|postgres|sh|3"
    );
    server.sql("DELETE FROM pglock.runs");
    server.run("pglock 1 ./absent").exits(127);
    server.run("pglock --max-runtime .1 1 gate slow").exits(124);
    let holders = [0, 1, 2, 3].map(|key| server.hold(&key.to_string(), &key.to_string()));
    holders[0].signal(SIGTERM);
    holders[1].signal(SIGKILL);
    holders[2].signal_monitor(SIGKILL);
    server.revoke(3);
    server.await_sql(
        OUTCOMES,
        "error 127, stopped 124, stopped 143, stopped 143, stopped 70, lost 75",
    );
}

#[test]
#[ignore = "needs PgBouncer"]
fn only_a_start_and_an_end_are_written_and_a_holder_keeps_nothing() {
    let server = Server::with_record();
    let pooler = Pooler::start(&server, "transaction", 6);
    let _holders = [
        (&*server, "1"),
        (&*server, "2 --xact"),
        (&*pooler, "3"),
        (&*pooler, "4 --xact"),
    ]
    .map(|(shell, key)| shell.hold(&format!("--keepalive .05 {key}"), &key[..1]));
    let next_id = "SELECT txid_snapshot_xmax(txid_current_snapshot())";
    let before = server.sql(next_id);
    throughout(seconds(1), "no write", || {
        server.is_busy("1") && pooler.is_busy("3") && server.sql(next_id) == before
    });
    server.await_sql("SELECT count(*) FROM pg_stat_activity WHERE application_name LIKE 'pglock%' AND backend_xmin IS NULL AND backend_xid IS NULL", 4);
    server.sql("VACUUM FULL pglock.runs");
}

#[test]
#[ignore = "needs PgBouncer"]
fn a_start_that_cannot_be_written_stops_only_the_runs_that_need_their_row() {
    let server = Server::with_record();
    let pooler = Pooler::start(&server, "transaction", 4);
    let ways = [
        (&*server, ""),
        (&*server, "--xact"),
        (&*pooler, ""),
        (&*pooler, "--xact"),
    ];
    let refused = |options: &str, cause: &str| {
        for (shell, way) in ways {
            shell
                .run(&format!("pglock -n {options} {way} 1 touch ran"))
                .exits(69)
                .says(cause);
            until("no lock", || server.advisory_locks() == 0);
        }
        assert_eq!(server.sql(UNFINISHED), "0");
    };
    let blocker = server.session("BEGIN; LOCK pglock.runs IN SHARE MODE");
    for (shell, way) in ways {
        let output = shell
            .run(&format!("pglock {way} 1 true"))
            .exits(0)
            .says("with no row");
        assert_eq!(output.stderr.lines().count(), 1);
    }
    refused("--ttl 1 --once a", "has locked the table");
    drop(blocker);

    server.sql("ALTER SYSTEM SET synchronous_standby_names = 'absent'");
    server.sql("ALTER SYSTEM SET client_min_messages = error");
    server.control("restart");
    until("the pooler", || {
        pooler.run("psql -c 'SELECT 1'").status == 0
    });
    for (shell, way) in ways {
        shell
            .run(&format!("pglock {way} 1 true"))
            .exits(0)
            .is_silent();
    }
    assert_eq!(
        server.sql("SELECT count(*) FROM pglock.runs WHERE outcome = 'ran'"),
        "4"
    );
    for options in ["--ttl 1 --once a", "--survive 1", "--ttl 1 --fence"] {
        refused(options, "no synchronous standby");
    }
    assert_eq!(
        server.sql("SELECT count(*) FROM pg_stat_activity WHERE wait_event = 'SyncRep'"),
        "0"
    );
    assert!(!server.has("ran"));
    server
        .run("pglock --no-record --survive 5 1 true")
        .exits(64);
}

#[test]
#[ignore = "needs PgBouncer"]
fn an_end_that_cannot_be_written_is_tried_for_the_lease_and_is_then_a_warning() {
    let server = Server::with_record();
    let holder = server.hold("1", "job");
    server.control("stop");
    holder.await_stderr("will stop it");
    server.control("start");
    holder.finish().exits(75).never_says("cannot record");
    assert_eq!(server.sql(OUTCOMES), "lost 75");

    let holder = server.start("pglock --ttl 2 1 -c 'gate late; exit 3'");
    server.await_file("late.in");
    let (blocker, began) = (
        server.session("BEGIN; LOCK pglock.runs IN SHARE MODE"),
        Instant::now(),
    );
    server.open("late");
    holder.finish().exits(3).says("cannot record the end");
    assert!(began.elapsed() >= seconds(1));
    drop(blocker);
    let output =
        server.run("pglock 2 -c 'psql -qc \"DROP SCHEMA pglock CASCADE\" 2>/dev/null; exit 4'");
    output.exits(4).says("the record has been dropped");
    server.run("pglock 1 true").exits(0).is_silent();
}

#[test]
fn tags_end_the_statements_of_a_lost_run_and_spare_the_daemon_of_a_normal_one() {
    let server = Server::with_record();
    server.ok("pglock --tag-sessions 1 -c \"psql -c 'SELECT pg_sleep(600) AS bystander' >/dev/null 2>&1 &\"");
    server.await_sql(crate::support::statements::STANDING_BY, 1);
    let relay = Relay::to(server.port);
    let job = format!("psql -p {} -c '{WORK}'", server.port);
    let _holder = server
        .over_tcp(relay.port)
        .start(&format!("pglock --ttl 2 --tag-sessions 1 {job}"));
    server.await_sql(WORKING, 1);
    relay.set_silent(true);
    let next = server
        .with("SQL", WORKING)
        .run("pglock --tag-sessions 1 psql -Atc \"$SQL\"");
    assert_eq!(next.exits(0).says("ended 1 session").stdout, "0\n");
    assert_eq!(server.sql(crate::support::statements::STANDING_BY), "1");
}

#[test]
fn finished_rows_are_trimmed_by_age_and_by_count_and_an_id_never_is() {
    let server = Server::start();
    // The view in this dump lets IDs expire.
    server.write("dump.sql", include_str!("../fixtures/record-format-1.sql"));
    server.ok("psql -q -v ON_ERROR_STOP=1 -f dump.sql -c 'TRUNCATE pglock.runs'");
    let insert = |key: u32, count: u32, age: &str, ended: &str, once: &str| {
        server.sql(&format!(
            "INSERT INTO pglock.runs (run, key, mode, lease, started, ended, once) SELECT gen_random_uuid(), '{key}', \
             'shared', '1 s', now() - '{age}'::interval - n * '1 s'::interval, {ended}, {once} FROM generate_series(1, {count}) n"
        ))
    };
    insert(1, 1, "200 days", "NULL", "NULL");
    insert(1, 1002, "1 day", "now()", "NULL");
    insert(1, 10, "2 days", "now()", "n");
    insert(2, 5, "91 days", "now()", "NULL");
    insert(3, 5, "91 days", "now()", "n");
    insert(4, 5, "89 days", "now()", "NULL");
    let rows =
        "SELECT key, count(*), count(ended), count(once) FROM pglock.runs GROUP BY 1 ORDER BY 1";
    until("a run that trims", || {
        server.ok("pglock -s 1 true");
        server.sql(rows) == "1|1011|1010|10\n3|5|5|5\n4|5|5|0"
    });

    server.ok("pglock --init");
    server.sql("DELETE FROM pglock.expired_runs");
    assert_eq!(server.sql("SELECT count(once) FROM pglock.runs"), "15");
}

#[test]
#[ignore = "needs jq"]
fn an_interrupted_wait_counts() {
    let server = Server::with_record();
    server.sql(
        "INSERT INTO pglock.runs (run, key, mode, lease, program) \
         SELECT md5('a')::uuid, key, 'exclusive', '4 s', 'killed' FROM generate_series(1, 2) key",
    );
    let mut statuses = Vec::new();
    until("a run", || {
        statuses.push(server.run("timeout 1.5 pglock -n 1 touch ran").status);
        server.has("ran")
    });
    assert!(statuses.len() >= 3 && statuses[0] == 124, "{statuses:?}");
    assert_eq!(server.sql(UNFINISHED), "0");
    assert_eq!(
        server.ok("pglock --history 1 --json | jq -r '.[1:][].outcome'"),
        "lost"
    );
}

#[test]
fn no_setting_of_a_role_changes_how_a_row_is_read() {
    let server = Server::with_record();
    server.sql(
        "INSERT INTO pglock.runs (run, key, mode, lease, started, ended, outcome, status) VALUES \
         (gen_random_uuid(), 1, 'exclusive', '149 s', now(), NULL, NULL, NULL), \
         (gen_random_uuid(), 2, 'exclusive', '1 s', '2020-02-01 03:04:05Z', '2020-02-01 03:04:06.25Z', 'ran', 0)",
    );
    let history = server.ok("pglock --history --json");
    for setting in [
        "extra_float_digits = -15",
        "DateStyle = 'SQL, DMY'",
        "IntervalStyle = sql_standard",
        "TimeZone = 'Asia/Kathmandu'",
        "standard_conforming_strings = off",
        "array_nulls = off",
    ] {
        server.sql(&format!("ALTER ROLE postgres SET {setting}"));
    }
    assert_eq!(server.ok("pglock --history --json"), history);
    server
        .start("pglock 1 true")
        .await_stderr("starting in 2m2");
}

#[test]
fn a_run_takes_five_round_trips_and_once_takes_six() {
    let server = Server::with_record();
    let relay = Relay::to(server.port);
    let shell = server.over_tcp(relay.port).with("PGSSLMODE", "disable");
    for (options, before, after) in [("", 3, 2), ("--survive 10h", 3, 2), ("--once a", 4, 2)] {
        // The first heartbeat comes after the start. Its second round trip is held back.
        relay.hold_back("AS started");
        let first = relay.queries();
        let holder = shell.hold(&format!("--keepalive 1h -q {options} 1"), "job");
        until("the heartbeat", || relay.is_holding_back("AS started"));
        assert_eq!(relay.queries() - first, before + 2, "{options}");
        relay.pass("AS started");
        server.await_sql("SELECT count(*) FROM pg_stat_activity WHERE query LIKE 'SELECT _pglock holds 1_' AND state <> 'active'", 1);

        let first = relay.queries();
        server.open("job");
        holder.finish().exits(0);
        assert_eq!(relay.queries() - first, after, "{options}");
        server.ok("rm job.in job.go");
    }
}

#[test]
fn a_wait_that_another_shared_winner_is_in_is_not_cut_short() {
    let server = Server::with_record();
    server.sql(
        "INSERT INTO pglock.runs (run, key, mode, lease) VALUES (md5('a')::uuid, 1, 'exclusive', '1 h')",
    );
    let winners = [(); 2].map(|()| server.start("pglock -s 1 true"));
    for winner in &winners {
        winner.await_stderr("recorded no end");
    }
    let leases =
        "SELECT string_agg((lease < '1 h')::text, ' ') FROM pglock.runs WHERE NOT waited_out";
    for (winner, is_shortened) in winners.into_iter().zip(["false", "true"]) {
        // It has to have waited for some time.
        throughout(seconds(1) / 2, "the wait", || server.sql(leases) == "false");
        winner.signal(SIGTERM);
        winner.finish().dies_of(SIGTERM);
        assert_eq!(server.sql(leases), is_shortened);
    }
}
