//! The commands in docs/recipes.md, taken from the page itself, do what it says.

use crate::support::process::Process;
use crate::support::*;

/// The page's one line that has `text`. Its job is made a gate named after `$NAME`.
fn line_with(server: &Server, text: &str) -> &'static str {
    let mut lines = include_str!("../../docs/recipes.md")
        .lines()
        .filter(|line| line.contains(text));
    let (Some(line), None) = (lines.next(), lines.next()) else {
        panic!("not one recipe for {text}")
    };
    let Some((_, job)) = line.split_once("./") else {
        return line;
    };
    let job = job.split([' ', ']']).next().unwrap();
    server.write(
        job,
        "#!/bin/bash\necho \"$NAME\" >>log; gate \"$NAME\"; exit ${STATUS:-0}",
    );
    server.ok(&format!("chmod +x {job}"));
    line
}

/// That line from `pglock` on.
fn recipe(server: &Server, text: &str) -> String {
    let line = line_with(server, text);
    line[line.find("pglock ").unwrap()..].to_owned()
}

/// A host whose cron runs the recipe, and whose clock shows `time`.
fn cron(server: &Server, text: &str, time: &str) -> Process {
    let line = recipe(server, text);
    assert!(!line.contains('%'), "cron would cut the line there");
    server.with("NAME", time).start(&format!(
        "TZ=UTC DONT_FAKE_MONOTONIC=1 faketime '{time}' {line}"
    ))
}

#[test]
#[ignore = "needs faketime"]
fn cron_runs_each_tick_once_although_a_host_is_late() {
    for (job, [tick, late, next]) in [
        (
            "./report.sh",
            ["2027-01-01 02:00", "2027-01-01 23:00", "2027-01-02 02:00"],
        ),
        (
            "./digest.sh",
            ["2027-01-01 15:00", "2027-01-01 16:00", "2027-01-02 00:00"],
        ),
        (
            "./offsite.sh",
            ["2027-01-01 23:42", "2027-01-02 00:02", "2027-01-02 23:42"],
        ),
        (
            "./poll.sh",
            [
                "2027-01-01 02:00",
                "2027-01-01 02:04:30",
                "2027-01-01 02:05",
            ],
        ),
    ] {
        let server = Server::with_record();
        let first = cron(&server, job, tick);
        server.await_file(&format!("{tick}.in"));
        cron(&server, job, late).finish().exits(0).is_silent();
        for name in [tick, next] {
            server.open(name);
        }
        first.finish().exits(0).is_silent();
        for time in [late, next] {
            cron(&server, job, time).finish().exits(0).is_silent();
        }
        assert_eq!(server.read("log"), format!("{tick}\n{next}\n"));
    }
}

#[test]
fn with_no_record_min_hold_keeps_slower_hosts_out() {
    let server = Server::start();
    let line = recipe(&server, "./sweep.sh");
    server.open("tick");
    let host = server.with("NAME", "tick");
    let earliest = host.start(&line);
    server.await_file("tick.in");
    until("the job's end", || {
        !server
            .processes()
            .iter()
            .any(|it| it.starts_with("/bin/bash"))
    });
    for _late in 0..4 {
        host.run(&line).exits(0).is_silent();
    }
    earliest.signal(SIGTERM);
    earliest.finish().exits(0).is_silent();
    assert_eq!(server.read("log"), "tick\n");
}

#[test]
fn pipelines_take_turns_and_cancelling_one_stops_its_whole_script() {
    let server = Server::start();
    let line = line_with(&server, "migrate -- ./migrate.sh");
    let url = format!("postgres://postgres@127.0.0.1:{}/postgres", server.port);
    let runner = server
        .without("PGHOST")
        .without("PGPORT")
        .with("DATABASE_URL", url);
    // A runner's shell has more to do after the step, and so would not exec it by itself.
    let step = format!("bash -c '{line}; :'");
    let first = runner.with("NAME", "cancelled").start(&step);
    let command = server.await_file("cancelled.in");
    let second = server.queue_from(&runner.with("NAME", "finished"), &step);
    first.signal(SIGTERM);
    server.await_file("finished.in");
    assert_eq!(process::state(&command), None);
    server.open("finished");
    second.finish().exits(0);
    assert_eq!(server.turns(), "cancelled finished");
}

#[test]
fn an_init_container_runs_each_time_and_has_the_migrations_status() {
    let server = Server::start();
    let list = line_with(&server, "command: [pglock, --signal")
        .split(['[', ']'])
        .nth(1)
        .unwrap();
    let line = list.replace(", ", " ");
    for (name, status) in [("fails", 3), ("succeeds", 0), ("again", 0)] {
        server.open(name);
        server
            .with("NAME", name)
            .with("STATUS", status)
            .run(&line)
            .exits(status);
    }
    assert_eq!(server.turns(), "fails succeeds again");
}

#[test]
fn dumps_run_together_with_migrations_out_and_repack_runs_alone() {
    let server = Server::start();
    let [dump, repack] = ["./dump.sh", "./repack.sh"].map(|job| recipe(&server, job));
    let _dumps = ["a", "b"].map(|name| {
        (
            server.with("NAME", name).start(&dump),
            server.await_file(&format!("{name}.in")),
        )
    });
    assert!(server.is_busy("@rails"));
    let _repack = server.queue_from(&server.with("NAME", "repack"), &repack);
    server.open("a");
    server.open("b");
    server.await_file("repack.in");
    assert!(server.is_busy("-s repack"));
}

#[test]
fn a_maintenance_window_drains_jobs_and_turns_new_ones_away() {
    let server = Server::with_record();
    let [job, window] = ["./import.sh", "./upgrade.sh"].map(|job| recipe(&server, job));
    let _running = server.with("NAME", "running").start(&job);
    server.await_file("running.in");
    let window = server.queue_from(&server.with("NAME", "window"), &window);
    server.with("NAME", "new").run(&job).exits(0).is_silent();
    server.open("running");
    server.await_file("window.in");
    server.with("NAME", "new").run(&job).exits(0).is_silent();
    server.control("restart");
    window.await_stderr("holding window in");
    server.with("NAME", "new").run(&job).exits(0).is_silent();
    server.open("window");
    window.finish().exits(0);
    assert_eq!(server.turns(), "running window");
}

#[test]
fn a_pair_serialises_each_user_with_the_application() {
    let server = Server::start();
    let line = recipe(&server, "./export.sh");
    let application = server.session("BEGIN; SELECT pg_advisory_xact_lock(100, 42)");
    let same_user = server.with("NAME", "same").with("user_id", 42).start(&line);
    server.open("other");
    server.with("NAME", "other").with("user_id", 43).ok(&line);
    same_user.await_stderr("100,42 in postgres@");
    drop(application);
    server.await_file("same.in");
}

#[test]
fn a_leader_runs_through_a_restart_and_hands_over_when_it_is_stopped() {
    let server = Server::with_record();
    let line = recipe(&server, "./scheduler");
    let leader = server.with("NAME", "old").start(&line);
    server.await_file("old.in");
    let _follower = server.queue_from(&server.with("NAME", "new"), &line);
    server.control("restart");
    leader.await_stderr(" again");
    leader.signal(SIGTERM);
    leader.finish().dies_of(SIGTERM);
    server.await_file("new.in");
    assert_eq!(server.read("log"), "old\nnew\n");
}

#[test]
fn a_flock_path_serves_as_a_key() {
    let server = Server::start();
    let line = recipe(&server, "./sync.sh");
    let _first = server.with("NAME", "first").start(&line);
    server.await_file("first.in");
    server
        .run(&line)
        .exits(1)
        .says("/var/lock/sync in postgres@");
}

#[test]
fn a_restore_may_drop_the_database_that_the_settings_name() {
    let server = Server::start();
    let line = recipe(&server, "./restore.sh");
    server.sql("CREATE DATABASE stage");
    let restore = server
        .with("NAME", "job")
        .with("PGDATABASE", "stage")
        .start(&line);
    server.await_file("job.in");
    server.ok("dropdb -f stage && createdb stage");
    server.open("job");
    restore.finish().exits(0);
}

#[test]
fn a_job_that_lists_every_member_runs_on_through_a_failover() {
    let primary = Server::with_record();
    let standby = primary.standby();
    let line = recipe(&primary, "./backup.sh");
    let ports = format!("{},{},{}", closed_port(), standby.port, primary.port);
    let cluster = primary
        .with("PGHOSTADDR", "127.0.0.1,127.0.0.1,127.0.0.1")
        .with("PGPORT", ports);
    let job = cluster.with("NAME", "job").start(&line);
    primary.await_file("job.in");
    standby.await_sql("SELECT count(*) FROM pglock.runs", 1);
    primary.control("stop -m immediate");
    standby.control("promote");
    job.await_stderr(" again");
    primary.open("job");
    job.finish().exits(0);
    assert_eq!(standby.sql("SELECT outcome FROM pglock.runs"), "ran");
}

#[test]
fn a_long_backup_runs_on_through_a_restart() {
    let server = Server::with_record();
    let backup = server
        .with("NAME", "job")
        .start(&recipe(&server, "./offsite.sh"));
    server.await_file("job.in");
    server.control("restart");
    backup.await_stderr(" again");
    server.open("job");
    backup.finish().exits(0);
    server.ok("pglock --status offsite");
}

#[test]
#[ignore = "needs curl and Python"]
fn only_the_host_whose_job_succeeded_pings() {
    let server = Server::with_record();
    let port = server.reserve_port();
    let monitor = server.start(&format!(
        "/usr/bin/python3 -m http.server -b 127.0.0.1 {port}"
    ));
    until("the monitor", || {
        std::net::TcpStream::connect(("127.0.0.1", port)).is_ok()
    });
    let line = recipe(&server, "./billing.sh");
    let host = server
        .with("NAME", "job")
        .with("PING_URL", format!("http://127.0.0.1:{port}/alive"));
    server.open("job");
    for status in [3, 0] {
        server.sql("TRUNCATE pglock.runs");
        for _ in 0..2 {
            host.with("STATUS", status)
                .run(&line)
                .exits(status)
                .is_silent();
        }
        assert_eq!(
            monitor.stderr().matches("GET /alive").count(),
            usize::from(status == 0)
        );
    }
}

#[test]
fn a_job_is_held_back_until_the_hold_is_evicted() {
    let server = Server::with_record();
    let [hold, job] = ["sleep 4h", "./report.sh"].map(|text| recipe(&server, text));
    let hold = server.start(&hold);
    until("the message", || {
        server.ok("pglock --list report").contains("held back")
    });
    server.open("job");
    server
        .with("NAME", "job")
        .run(&job)
        .exits(1)
        .says("held by pglock sleep@");
    server.ok("pglock --evict report");
    hold.finish().exits(75);
    server.with("NAME", "job").run(&job).exits(0);
    assert_eq!(server.sql("SELECT count(*) FROM pglock.runs"), "1");
}

#[test]
#[ignore = "needs jq"]
fn the_last_success_is_a_metric() {
    let server = Server::with_record();
    server.run("pglock report true; pglock report false; pglock never false");
    server.sql("UPDATE pglock.runs SET started = to_timestamp(1700000000) WHERE status = 0");
    let metrics = server
        .with("TZ", "Asia/Tokyo")
        .ok(&recipe(&server, "pglock_last_success"));
    assert_eq!(
        metrics,
        r#"pglock_last_success_seconds{key="report"} 1700000000"#
    );
}

#[test]
#[ignore = "needs faketime and tzdata"]
fn a_cron_jobs_second_pod_reruns_a_failure_and_its_third_does_nothing() {
    let server = Server::with_record();
    let list = line_with(&server, "./rollup.sh")
        .split(['[', ']'])
        .nth(1)
        .unwrap();
    let zone = line_with(&server, "timeZone:")
        .split(' ')
        .next_back()
        .unwrap();
    assert!(line_with(&server, "name: TZ").contains(zone));
    for (name, status) in [("fails", 3), ("succeeds", 0), ("skips", 0)] {
        server.open(name);
        let pod = server
            .with("NAME", name)
            .with("STATUS", status)
            .with("TZ", zone);
        pod.run(&format!(
            "DONT_FAKE_MONOTONIC=1 faketime '2027-06-01 02:00' {}",
            list.replace(", ", " ")
        ))
        .exits(status);
    }
    assert_eq!(server.turns(), "fails succeeds");
    assert_eq!(
        server.sql("SELECT DISTINCT once FROM pglock.runs"),
        "2027-06-01/P1D"
    );
}

#[test]
fn a_backup_runs_only_on_the_primary() {
    let primary = Server::with_record();
    let standby = primary.standby();
    for (member, turns) in [(&standby, ""), (&primary, "job")] {
        let line = line_with(member, "./basebackup.sh").trim_start_matches(['0', '1', '*', ' ']);
        member.open("job");
        member.with("NAME", "job").run(line).exits(0).is_silent();
        assert_eq!(member.turns(), turns);
    }
}

#[test]
fn two_jobs_with_a_key_each_both_run_and_take_turns() {
    let server = Server::with_record();
    let [dump, prune] = ["./nightly-dump.sh", "./prune.sh"]
        .map(|job| line_with(&server, job).trim_start_matches(['0', '1', '*', ' ']));
    let first = server.with("NAME", "dump").start(dump);
    server.await_file("dump.in");
    let second = server.queue_from(&server.with("NAME", "prune"), prune);
    for name in ["dump", "prune"] {
        server.open(name);
    }
    for each in [first, second] {
        each.finish().exits(0);
    }
    assert_eq!(server.turns(), "dump prune");
}
