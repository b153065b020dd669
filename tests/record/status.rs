//! `--status` says how each key's job is.

use serde_json::Value;

use crate::support::*;

/// Adds a finished run that started so long ago.
fn add_run(server: &Server, key: u32, once: &str, age: &str, status: u8) {
    server.sql(&format!(
        "INSERT INTO pglock.runs (run, key, mode, lease, once, host, started, ended, outcome, status)
         VALUES (gen_random_uuid(), {key}, 'exclusive', '1 min', NULLIF('{once}', ''), 'web1',
                 now() - interval '{age}', now(), 'ran', {status})"
    ));
}

/// The state of one key, which the exit status has to agree with.
#[track_caller]
fn state(server: &Server, key: u32) -> String {
    let output = server.run(&format!("pglock --status {key}"));
    let line = output.stdout.lines().nth(1).unwrap();
    let state = line.split_whitespace().nth(1).unwrap().to_owned();
    output.exits(i32::from(state != "ok" && state != "running"));
    state
}

#[test]
fn each_key_has_a_line_with_its_last_run_and_last_success() {
    let server = Server::with_record();
    server
        .run("pglock --status")
        .exits(0)
        .says("no run is recorded");
    server.run("pglock --status 1").exits(1).says("no run of 1");
    server.run(
        "pglock 1 true; pglock 2 true; pglock 2 -c 'exit 3'; pglock --max-runtime .1 3 sleep 9",
    );
    let _running = server.hold("4", "running");
    let lost = server.hold("5", "lost");
    server.revoke(5);
    lost.finish().exits(75);
    server.run("pglock 6 ./absent; pglock --hold 7; pglock -u 7");
    let states = [1, 2, 3, 4, 5, 6, 7].map(|key| state(&server, key));
    assert_eq!(
        states,
        ["ok", "failed", "failed", "running", "lost", "failed", "ok"]
    );

    assert_eq!(server.ok("pglock --status").lines().count(), 8);
    let all: Value = serde_json::from_str(&server.ok("pglock --status --json")).unwrap();
    let failed = &all[1];
    assert_eq!(
        (&failed["key"], &failed["state"]),
        (&"2".into(), &"failed".into())
    );
    assert_eq!(failed["last_run"]["status"], 3);
    assert_eq!(failed["last_run"]["host"], server.ok("uname -n"));
    assert_eq!(failed["last_success"]["status"], 0);
    assert!(all[2]["last_success"].is_null());
}

#[test]
fn a_run_with_no_end_is_lost_only_once_it_has_been_waited_out() {
    let server = Server::with_record();
    server.sql("INSERT INTO pglock.runs (run, key, mode, lease) VALUES (gen_random_uuid(), 1, 'exclusive', '1 min')");
    assert_eq!(state(&server, 1), "unconfirmed");
    server.sql("UPDATE pglock.unfinished_runs SET waited_out = true");
    assert_eq!(state(&server, 1), "lost");
}

#[test]
fn a_period_is_overdue_after_its_length_and_a_margin() {
    let server = Server::with_record();
    let cases = [
        ("2020-01-01/P1D", "25 h 20 min", "25 h 40 min"),
        ("2020-01-01T00:05:00Z/PT5M", "5 min", "6 min 10 s"),
        ("2020-01-06/P1W", "7 days 1 h", "7 days 2 h"),
        ("2020-01-01/P1M", "31 days 1 h", "31 days 2 h"),
    ];
    for ((id, in_time, late), key) in cases.into_iter().zip(1..) {
        add_run(&server, key, id, in_time, 0);
        add_run(&server, key + 10, id, late, 0);
        assert_eq!(
            [key, key + 10].map(|key| state(&server, key)),
            ["ok", "overdue"],
            "{id}"
        );
    }
    add_run(&server, 20, "v1", "1 year", 0);
    assert_eq!(state(&server, 20), "ok");
}

#[test]
fn it_goes_by_the_newest_period_and_not_by_a_rerun() {
    let server = Server::with_record();
    add_run(&server, 1, "2020-01-02/P1D", "2 days", 0);
    add_run(&server, 1, "2020-01-01/P1D", "1 h", 0);
    add_run(&server, 1, "", "1 min", 0);
    assert_eq!(state(&server, 1), "overdue");
    add_run(&server, 1, "2020-01-02/P1D", "1 s", 0);
    assert_eq!(state(&server, 1), "overdue");
    add_run(&server, 2, "2020-01-02/P1D", "2 h", 3);
    add_run(&server, 2, "2020-01-01/P1D", "1 h", 0);
    assert_eq!(state(&server, 2), "failed");
    add_run(&server, 2, "2020-01-02/P1D", "1 min", 0);
    assert_eq!(state(&server, 2), "ok");
    // Its schedule has changed from daily to monthly.
    add_run(&server, 3, "2020-01-15/P1D", "9 days", 0);
    add_run(&server, 3, "2020-01-01/P1M", "8 days", 0);
    assert_eq!(state(&server, 3), "ok");
}

#[test]
fn it_needs_the_record_and_init_tells_of_the_start_delay() {
    let server = Server::start();
    server
        .run("pglock --status")
        .exits(69)
        .says("--status needs the record");
    server
        .run("pglock --init")
        .exits(0)
        .says("until twice DUR after the record was made");
    server.sql("UPDATE pglock.format_1 SET created = now() - interval '1 year'");
    server.run("pglock --init").exits(0).never_says("--survive");
}

fn last_success(server: &Server, key: u32) -> Value {
    let status = server.run(&format!("pglock --status --json {key}")).stdout;
    serde_json::from_str::<Value>(&status).unwrap()[0]["last_success"]["once"].clone()
}

#[test]
fn another_kind_of_success_hides_no_failure() {
    let server = Server::with_record();
    for (key, other) in [(1, "-s 1"), (2, "9 --also 2"), (3, "--once-per 1h 3")] {
        add_run(&server, key, "2020-01-01/P1D", "26 h", 0);
        add_run(&server, key, "2020-01-02/P1D", "2 h", 3);
        server.ok(&format!("pglock {other} true"));
        assert_eq!(state(&server, key), "failed", "{other}");
    }
    assert_eq!(
        [1, 2].map(|key| last_success(&server, key)),
        ["2020-01-01/P1D"; 2]
    );
    assert!(
        server
            .run("pglock --status --json 3")
            .stdout
            .contains("\"status\": 3")
    );

    server.ok("pglock 4 false; pglock -s 4 true");
    assert_eq!(state(&server, 4), "failed");
    server.ok("pglock 4 true");
    assert_eq!(state(&server, 4), "ok");

    // The daily job has been retired, and the hourly one goes on.
    add_run(&server, 5, "2020-01-02/P1D", "3 days", 3);
    server.ok("pglock --once-per 1h 5 true");
    assert_eq!(state(&server, 5), "ok");
}

#[test]
fn a_period_from_a_clock_that_was_far_ahead_is_passed_over() {
    let server = Server::with_record();
    add_run(&server, 1, "2999-01-01/P1D", "10 h", 0);
    add_run(&server, 1, "2020-01-02/P1D", "2 h", 3);
    assert_eq!(state(&server, 1), "failed");
    assert!(last_success(&server, 1).is_null());
}

#[test]
fn max_age_replaces_the_period_and_needs_none() {
    let server = Server::with_record();
    add_run(&server, 1, "2020-01-03/P1D", "2 days", 0);
    add_run(&server, 2, "", "2 days", 0);
    for key in [1, 2] {
        server.ok(&format!("pglock --status --max-age 3d {key}"));
        let output = server.run(&format!("pglock --status --max-age 1d {key}"));
        assert!(output.exits(1).stdout.contains(" overdue "));
    }
    add_run(&server, 3, "2020-01-03/P1D", "3 hours", 1);
    add_run(&server, 3, "2020-01-03T03:00:00Z/PT1H", "1 min", 0);
    let output = server.run("pglock --status --max-age 2h 3");
    assert!(output.exits(1).stdout.contains(" failed "));
    server
        .run("pglock --max-age 1d 1 true")
        .exits(64)
        .says("needs --status");
}

#[test]
fn forget_deletes_no_row_that_keeps_a_job_from_running() {
    let server = Server::with_record();
    server.sql("CREATE ROLE odd LOGIN");
    for key in [1, 2, 3] {
        add_run(&server, key, "2020-01-01/P1D", "3 days", 3);
        add_run(&server, key, "2020-01-01/P1D", "1 h", 0);
        add_run(&server, key, "", "1 h", 0);
    }
    add_run(&server, 2, "v1", "1 year", 0);
    add_run(&server, 2, "2020-01-02/P1D", "25 h", 0);
    let _running = server.hold("2", "job");
    server
        .run("pglock -U odd -d postgres --forget 1")
        .exits(69)
        .says("only the record's owner");

    server
        .run("pglock --forget 1")
        .exits(0)
        .says("deleted 3 of")
        .says("kept 0");
    server.run("pglock --status 1").says("no run of 1");
    server
        .run("pglock --forget 2")
        .exits(0)
        .says("deleted 3 of")
        .says("kept 3");
    assert_eq!(
        server.sql("SELECT key, count(*) FROM pglock.runs GROUP BY 1 ORDER BY 1"),
        "2|3\n3|3"
    );
}

#[test]
fn a_standby_is_read_only_for_want_of_a_primary_and_guesses_nothing() {
    let primary = Server::with_record();
    primary.ok("pglock 1 true");
    let _running = primary.hold("2", "job");
    let standby = primary.standby();
    assert_eq!(
        [1, 2].map(|key| state(&standby, key)),
        ["ok", "unconfirmed"]
    );
    standby
        .run("pglock --history")
        .exits(0)
        .says("is a standby");
    standby.run("pglock --forget 1").exits(69);
    standby
        .host_list(&primary)
        .run("pglock --status 2")
        .exits(0)
        .never_says("standby");
}

#[test]
fn a_standby_hides_no_primary_that_refuses_or_is_being_waited_for() {
    let primary = Server::with_record();
    primary.sql("CREATE ROLE monitor LOGIN IN ROLE pg_monitor");
    primary.ok("pglock 1 true");
    let standby = primary.standby();
    let both = standby.host_list(&primary);
    let rules = primary.read("data/pg_hba.conf");
    primary.write(
        "data/pg_hba.conf",
        &format!("host all monitor all reject\n{rules}"),
    );
    primary.control("restart");
    both.run("pglock -U monitor -d postgres --status 1")
        .exits(69)
        .says("pg_hba.conf rejects");

    primary.control("stop");
    both.run("pglock --connect-wait .5 --status 1")
        .exits(0)
        .says("is a standby");
    let mut patient = both.start("pglock --connect-wait 1m --status 1");
    throughout(seconds(1), "the wait", || patient.is_running());
    primary.control("start");
    patient.finish().exits(0).never_says("standby");
}
