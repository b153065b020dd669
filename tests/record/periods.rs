//! `--once-per` runs a command once in each period, however many hosts call it.

use crate::support::process::Process;
use crate::support::*;

/// Runs `line` with the host's clock set to this time in Helsinki.
fn at(time: &str, line: &str) -> String {
    format!("TZ=EET-2EEST,M3.5.0/3,M10.5.0/4 DONT_FAKE_MONOTONIC=1 faketime '{time}' {line}")
}

#[test]
fn a_period_that_has_a_run_is_skipped_in_silence_and_with_its_status() {
    let server = Server::with_record();
    let holder = server.hold("--once-per 1month 1", "job");
    for options in ["", "-w 1h", "--retry -n", "--retry -w .5", "-E 9"] {
        server
            .run(&format!("pglock {options} --once-per 1month 1 touch ran"))
            .exits(0)
            .is_silent();
    }
    server.open("job");
    holder.finish().exits(0).is_silent();
    server
        .run("pglock --retry --once-per 1month 1 touch ran")
        .exits(0)
        .is_silent();

    server
        .run("pglock --once-per 1month 2 -c 'exit 3'")
        .exits(3);
    for (options, status) in [("", 3), ("-E 9", 9), ("-E 0", 0)] {
        server
            .run(&format!("pglock {options} --once-per 1month 2 touch ran"))
            .exits(status)
            .is_silent();
    }
    server
        .run("pglock -v --once-per 1month 2 touch ran")
        .exits(3)
        .says("/P1M");
    assert!(!server.has("ran"));
    server
        .run("pglock --retry --once-per 1month 2 -c 'exit 4'")
        .exits(4);
}

#[test]
fn hosts_that_start_together_run_it_once_and_none_complains() {
    let server = Server::with_record();
    for (key, options) in [(1, ""), (2, "--lock-delay 1"), (3, "-w 1h --lock-delay .5")] {
        let line =
            format!("pglock {options} --once-per 1month {key} -c 'echo {key} >>log; gate {key}'");
        let mut hosts: Vec<_> = (0..8).map(|_| server.start(&line)).collect();
        until("seven to skip it", || {
            hosts
                .iter_mut()
                .map(|host| host.is_running())
                .filter(|&is| is)
                .count()
                == 1
        });
        server.open(&key.to_string());
        for host in hosts {
            host.finish().exits(0).never_says("is held");
        }
    }
    assert_eq!(server.turns(), "1 2 3");
}

#[test]
#[ignore = "needs faketime"]
fn any_other_holder_is_busy_and_is_waited_for_only_with_a_time() {
    let server = Server::with_record();
    let yesterday = server.start(&at("2026-03-27 02:00", "pglock --once-per 1d 1 gate job"));
    server.await_file("job.in");
    server
        .run("pglock --once-per 1d 1 touch ran")
        .exits(1)
        .says("held by pglock gate@");
    server.run("pglock -E 9 --once-per 1d 1 touch ran").exits(9);
    let _other = server.session("SELECT pg_advisory_lock(2)");
    server
        .run("pglock --once-per 1d 2 touch ran")
        .exits(1)
        .says("held by bystander");
    assert!(!server.has("ran"));

    let waiter = server.queue("pglock -w 1h --once-per 1d 1 touch ran");
    server.open("job");
    yesterday.finish().exits(0);
    waiter.finish().exits(0);
    assert!(server.has("ran"));
}

#[test]
#[ignore = "needs faketime"]
fn the_nights_around_a_change_of_the_clocks_each_run_once() {
    let server = Server::with_record();
    for time in [
        "03-28 02:00",
        "03-29 02:00",
        "03-30 02:00",
        "10-25 02:00",
        "10-25 23:59",
    ] {
        let line = format!("pglock --once-per 1d 1 -c 'echo {} >>log'", &time[..5]);
        server.ok(&at(&format!("2026-{time}"), &line));
    }
    assert_eq!(server.turns(), "03-28 03-29 03-30 10-25");
}

#[test]
#[ignore = "needs faketime"]
fn calling_it_hourly_catches_up_a_missed_day() {
    let server = Server::with_record();
    // The host is down from the evening of the 1st to the afternoon of the 2nd.
    for time in [
        "01 00", "01 01", "01 18", "02 15", "02 16", "02 23", "03 00", "03 01",
    ] {
        let line = format!(
            "pglock --once-per 1d 1 -c 'echo {} >>log'",
            time.replace(' ', "@")
        );
        server
            .run(&at(&format!("2026-06-{time}:00"), &line))
            .exits(0)
            .is_silent();
    }
    assert_eq!(server.turns(), "01@00 02@15 03@00");
}

#[test]
fn its_rows_are_trimmed_once_their_period_is_long_over() {
    let server = Server::with_record();
    server.sql(
        "INSERT INTO pglock.runs (run, key, mode, lease, once, started, ended, outcome, status)
         SELECT gen_random_uuid(), key, 'exclusive', '1 min', once, now() - age, now() - age, 'ran', 0
         FROM (SELECT '1', '2020-01-01/P1D', interval '100 days'
               UNION ALL SELECT '7', '2020-01-01T00:05:00Z/PT5M', interval '100 days'
               UNION ALL SELECT '1', 'v1', interval '100 days'
               UNION ALL SELECT '1', '2020-02-01/P1M', interval '20 days'
               UNION ALL SELECT '1', '2020-02-01T06:00/PT6H', interval '20 days'
               UNION ALL SELECT '1', NULL, interval '1 hour' FROM generate_series(1, 1000)
         ) old (key, once, age)",
    );
    until("a run to trim the record", || {
        server.ok("pglock 1 true");
        let ids = "SELECT string_agg(once, ' ' ORDER BY once) FROM pglock.runs";
        server.sql(ids) == "2020-02-01/P1M v1"
    });
}

#[test]
fn what_makes_no_sense_is_refused() {
    let server = Server::start();
    server
        .run("pglock --once-per 1d 1 touch ran")
        .exits(69)
        .says("--once-per needs the record");
    server.ok("pglock --init");
    for (line, cause) in [
        ("pglock --once-per 7m", "must divide a day"),
        ("pglock --once-per 2d", "must divide a day"),
        (
            "pglock --once-per 1d --once v1",
            "--once-per cannot be used with --once",
        ),
        ("pglock --once-per 1d --leader", "--leader"),
        ("pglock --once-per 1d -s", "--shared"),
        ("pglock --once-per 1d --no-record", "--no-record"),
        ("pglock --once-per 6h@01:00", "only a day"),
        ("pglock --once-per 1d@25:00", "00:00 to 23:59"),
        ("pglock --once 2026-12-29/PT24H", "2026-12-29/P1D"),
        ("pglock --once 2999-01-01/P1D", "in the future"),
        ("TZ=Europe/Atlantis pglock --once-per 1d", "tzdata"),
        ("PGLOCK_OPTIONS='--once-per 1d' pglock", "PGLOCK_OPTIONS"),
        (
            "pglock 1 pglock --once-per 1d",
            "inside a pglock that holds 1",
        ),
    ] {
        server
            .run(&format!("{line} 1 touch ran"))
            .exits(64)
            .says(cause);
    }
    assert!(!server.has("ran"));
}

#[test]
#[ignore = "needs faketime"]
fn a_timer_that_fires_a_little_early_is_taken_for_the_next_day() {
    let server = Server::with_record();
    let line = "pglock -w .5 --once-per 1d 1 -c 'echo $PGLOCK_ONCE $(date +%F) >>log'";
    for time in [
        "2026-06-01 00:00:00",
        "2026-06-01 23:59:58",
        "2026-06-02 00:00:01",
    ] {
        server.run(&at(time, line)).exits(0).is_silent();
    }
    assert_eq!(
        server.read("log"),
        "2026-06-01/P1D 2026-06-01\n2026-06-02/P1D 2026-06-02\n"
    );
}

#[test]
#[ignore = "needs faketime"]
fn a_day_may_begin_in_the_evening() {
    let server = Server::with_record();
    for (time, period) in [
        ("01 23:42", "1d"),
        ("02 00:02", "1d@22:00"),
        ("02 23:42", "' 1d @ 22:00 '"),
    ] {
        let line = format!("pglock --once-per {period} 1 -c 'echo $PGLOCK_ONCE >>log'");
        server
            .run(&at(&format!("2026-06-{time}"), &line))
            .exits(0)
            .is_silent();
    }
    assert_eq!(server.read("log"), "2026-06-01/P1D\n2026-06-02/P1D\n");
}

#[test]
fn a_host_that_cannot_start_the_command_writes_no_row() {
    let server = Server::with_record();
    server.write("plain", "true");
    server.write("crlf", "#!/bin/sh\r\ntrue\r\n");
    server.write("foreign", "#!/no/such/python\n");
    server.ok("chmod +x crlf foreign");
    for (command, status, cause) in [
        ("absent", 127, "No such file"),
        ("./absent", 127, "No such file"),
        ("./plain", 126, "Permission denied"),
        ("./data", 126, "Permission denied"),
        ("./crlf", 127, "carriage return"),
        ("./foreign", 127, "/no/such/python"),
    ] {
        server
            .run(&format!("pglock --once-per 1month 1 {command}"))
            .exits(status)
            .says(cause);
    }
    assert_eq!(server.sql("SELECT count(*) FROM pglock.runs"), "0");
}

#[test]
#[ignore = "needs faketime and tmux"]
fn last_nights_failure_is_rerun_by_its_name() {
    let server = Server::with_record();
    server
        .run(&at("2026-06-01 23:00", "pglock --once-per 1d 1 false"))
        .exits(1);
    let terminal = Terminal::open(&server);
    terminal.enter(&at("2026-06-01 23:30", "pglock --once-per 1d 1 true"));
    terminal.await_text("with ID 2026-06-01/P1D failed");
    terminal.enter(&at(
        "2026-06-02 09:00",
        "pglock --retry --once-per 1d 2 true",
    ));
    terminal.await_text("running the period 2026-06-02/P1D");
    terminal.await_text("--retry --once 2026-06-01/P1D");
    terminal.enter(&at("2026-06-02 09:00", "pglock --once-per 1d 2 true"));
    terminal.await_text("which succeeded");

    for options in ["--retry --once 2026-06-01/P1D", "--once-per 1d"] {
        server.ok(&at(
            "2026-06-02 09:00",
            &format!("pglock {options} 1 -c 'echo $PGLOCK_ONCE >>log'"),
        ));
    }
    assert_eq!(server.turns(), "2026-06-01/P1D 2026-06-02/P1D");
}

#[test]
fn a_run_whose_host_died_is_reported_once_and_is_75_for_everybody() {
    let server = Server::with_record();
    let dead = server.hold("--ttl 4 --once-per 1month 1", "job");
    dead.signal(SIGSTOP);
    dead.signal_monitor(SIGKILL);
    dead.signal(SIGKILL);
    server.await_no_pglock();
    assert!(server.ok("pglock --history 1").contains(" unconfirmed "));

    let line = "pglock --once-per 1month 1 touch ran";
    let hosts = [(); 4].map(|()| server.start(line));
    let said = hosts.map(|host| host.finish().exits(75).stderr).concat();
    assert!(
        said.contains("is lost: gate on") && said.lines().count() == 1,
        "{said}"
    );
    server.run(line).exits(75).is_silent();
    assert!(server.ok("pglock --history 1").contains(" lost ") && !server.has("ran"));
}

#[test]
fn a_job_that_rides_out_an_outage_is_not_lost() {
    let server = Server::with_record();
    let relay = Relay::to(server.port);
    let holder = server
        .over_tcp(relay.port)
        .hold("--survive 1m --once-per 1month 1", "job");
    relay.retarget(closed_port());
    relay.reset(true);
    server.await_no_pglock();
    assert!(server.ok("pglock --history 1").contains(" unconfirmed "));

    let other = server.start("pglock --once-per 1month 1 touch ran");
    until("its win", || !server.holders(1).is_empty());
    relay.retarget(server.port);
    other.finish().exits(0).is_silent();
    server.open("job");
    holder.finish().exits(0);
    assert!(!server.has("ran"));
}

#[test]
fn hosts_that_do_not_wait_for_another_ones_retry_are_silent() {
    let server = Server::with_record();
    for (key, options) in [(1, ""), (2, "--lock-delay 2.5")] {
        server
            .run(&format!("pglock --once-per 1month {key} false"))
            .exits(1);
        let line = format!("pglock -n --retry {options} --once-per 1month {key} gate {key}");
        let mut hosts: Vec<_> = (0..6).map(|_| server.start(&line)).collect();
        until("five to skip it", || {
            hosts
                .iter_mut()
                .map(Process::is_running)
                .filter(|&is| is)
                .count()
                == 1
        });
        for options in ["--retry -n", "-w 1h", ""] {
            server
                .run(&format!("pglock {options} --once-per 1month {key} false"))
                .exits(0)
                .is_silent();
        }
        server.open(&key.to_string());
        for host in hosts {
            host.finish().exits(0).is_silent();
        }
    }
}

#[test]
#[ignore = "needs namespaces"]
fn utc_needs_no_zone_files() {
    let server = Server::with_record();
    let run = |zone| {
        let hide = "for d in /usr/share/zoneinfo /usr/share/lib/zoneinfo /etc/zoneinfo; do [ ! -d $d ] || mount -t tmpfs none $d; done";
        server.run(&format!(
            "unshare --map-root-user --mount sh -c '{hide}; TZ={zone} pglock --once-per 1d 1 true'"
        ))
    };
    run("UTC").exits(0);
    run("Etc/UTC").exits(0);
    run("Europe/Helsinki").exits(64).says("tzdata");
}

#[test]
fn it_keeps_trying_a_server_that_is_out_of_reach_unless_told_otherwise() {
    let server = Server::with_record();
    server.control("stop");
    for options in [
        "-n --once-per 1month",
        "--connect-wait .2 --once-per 1month",
        "--once-per 2",
    ] {
        let output = server
            .run(&format!("pglock {options} 1 touch ran"))
            .exits(69);
        assert_eq!(output.stderr.lines().count(), 1, "{output:?}");
    }
    let mut call = server.start("pglock --once-per 1month 1 touch ran");
    throughout(seconds(2), "its tries", || call.is_running());
    server.control("start");
    call.finish().exits(0).is_silent();
    assert!(server.has("ran"));
}

#[test]
fn a_script_whose_interpreter_has_a_name_that_is_not_utf_8_runs() {
    let server = Server::with_record();
    server.ok(r"ln -s /bin/sh $'sh\xe9'; printf '#!%s/sh\xe9\nexit 3\n' $PWD >job; chmod +x job");
    server.run("pglock --once-per 1month 1 ./job").exits(3);
}
