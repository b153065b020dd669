//! Messages name the cause, and suggest nothing that would do harm.

use crate::support::*;

#[test]
fn no_suggestion_reverses_what_was_typed() {
    let shell = Shell::new();
    for typed in [
        "--nowait",
        "--no-wait",
        "--noblock",
        "--non-block",
        "--dont-wait",
    ] {
        shell
            .run(&format!("pglock {typed} 1 true"))
            .exits(64)
            .never_says("did you mean");
    }
    for typed in [
        "--noshared",
        "--no-shared",
        "--unshared",
        "--no-fence",
        "--nonexclusive",
    ] {
        shell
            .run(&format!("pglock {typed} 1 true"))
            .exits(64)
            .never_says("did you mean");
    }
    shell
        .run("pglock --block 1 true")
        .exits(64)
        .never_says("--nonblock");
    shell
        .run("pglock --lock 1 true")
        .exits(64)
        .never_says("--unlock");
    shell
        .run("pglock \"$UNSET\" true")
        .exits(64)
        .says("is a variable unset?");
}

#[test]
fn a_capital_m_is_refused_as_ambiguous() {
    let server = Server::start();
    for option in ["--max-runtime", "-w", "--ttl", "--min-hold", "--once-per"] {
        server
            .run(&format!("pglock {option} 30M 1 true"))
            .exits(64)
            .says("30m or 30months");
    }
    server
        .run("pglock --max-runtime 30m -w 1month -m 30M 1 true")
        .exits(0)
        .is_silent();
}

#[test]
fn a_script_that_exists_is_not_called_missing() {
    let server = Server::start();
    server.write("crlf", "#!/bin/sh\r\ntrue\r\n");
    server.write("orphan", "#! /no/such/python -u\n");
    server.ok("chmod +x crlf orphan");
    server.run("pglock 1 ./crlf").exits(127).says("CRLF");
    server
        .run("PATH=$PWD:$PATH pglock 1 orphan")
        .exits(127)
        .says("interpreter /no/such/python,");
    server
        .run("SHELL=/no/sh pglock 1 -c true")
        .exits(127)
        .says("/no/sh: -c needs this shell");
    server
        .run("pglock 1 ./absent")
        .exits(127)
        .says("No such file");
}

#[test]
fn a_command_that_outlasts_a_request_to_end_is_told_of_once() {
    let server = Server::start();
    let holder = server.start("pglock --kill-after .2 1 stubborn A");
    server.await_file("log");
    holder.signal(SIGTERM);
    holder.await_stderr("stubborn still runs 200ms after SIGTERM");
    holder.signal(SIGINT);
    throughout(seconds(1), "one line", || {
        holder.stderr().lines().count() == 1
    });
    server.open("A");
    holder.finish().exits(0).says("--signal TERM");
}

#[test]
fn a_file_size_limit_costs_a_warning_and_still_binds_the_job() {
    let server = Server::start();
    server.write("full", &"x".repeat(4096));
    server
        .run("ulimit -f 1; pglock --log full 1 -c 'exit 3'")
        .exits(3)
        .says("cannot write to the log");
    server
        .run("ulimit -f 1; pglock -v 1 -c 'exit 3' 2>>full")
        .exits(3);
    server
        .run("ulimit -f 1; pglock 1 -c 'echo >>full'")
        .dies_of(SIGXFSZ);
    server
        .run("ulimit -f 1; trap '' XFSZ; pglock 1 -c 'echo >>full; exit 4'")
        .exits(4);
}

#[test]
#[ignore = "needs Python"]
fn a_refused_system_call_is_named() {
    let server = Server::start();
    server
        .run("refuse.py getrandom pglock 1 touch ran")
        .exits(70)
        .says("getrandom");
    server
        .run("refuse.py AF_UNIX pglock 1 touch ran")
        .exits(69)
        .says("RestrictAddressFamilies");
    for mode in ["--hold", "-u"] {
        server
            .tcp()
            .run(&format!("refuse.py AF_UNIX pglock {mode} 1"))
            .exits(70)
            .says("AF_UNIX");
    }
    assert!(!server.has("ran"));
    server
        .tcp()
        .run("refuse.py AF_UNIX pglock 1 true")
        .exits(0)
        .is_silent();
}

#[test]
#[ignore = "needs jq, namespaces and tmux"]
fn a_long_host_name_keeps_its_end() {
    let server = Server::start();
    let inside = "hostname billing-reports-nightly-worker-7f9c6d5b84-x2k9p; exec pglock nightly-report gate job";
    let _holder = server.start(&format!(
        "unshare --user --map-root-user --uts sh -c '{inside}'"
    ));
    server.await_file("job.in");
    let host = server.ok("pglock --list --json | jq -r .[0].host");
    assert!(
        host.starts_with("billing-") && host.ends_with("-x2k9p"),
        "{host}"
    );
    let terminal = Terminal::open(&server);
    terminal.enter("pglock --list");
    terminal.await_text("k9p ");
}

#[test]
fn a_waiter_is_not_told_to_check_a_host_that_it_was_connected_to() {
    let server = Server::start();
    let _holder = server.session("SELECT pg_advisory_lock(1)");
    let waiter = server.queue("pglock 1 true");
    let impatient = server.queue("pglock -w 5 1 true");
    server.control("stop");
    // An outage is told once, as it begins. Only a waiter that gives up tells its last error.
    waiter.await_stderr("trying again");
    impatient
        .finish()
        .exits(69)
        .says("os error")
        .never_says("check the host");
    server.control("start");
    waiter.finish().exits(0).never_says("check the host");
}

#[test]
fn a_key_that_begins_with_a_typographic_dash_needs_two_hyphens_before_it() {
    let server = Server::start();
    for words in [
        "\u{2013}n touch ran",
        "-q \u{2014}nonblock -- touch ran",
        "\u{2212}s touch ran",
    ] {
        server
            .run(&format!("pglock {words}"))
            .exits(64)
            .says("typographic dash");
    }
    assert!(!server.has("ran"));
    server.ok("pglock -- \u{2013}n true");
    server.ok("pglock a\u{2013}b true");
}

#[test]
fn common_mistakes_are_told_with_their_remedy() {
    let server = Server::start();
    let mute = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let asleep = format!(
        "PGCONNECT_TIMEOUT=2 pglock -h 127.0.0.1 -p {} 1 true",
        mute.local_addr().unwrap().port()
    );
    for (line, status, remedy) in [
        ("pglock 1 'echo hello'", 127, "put -c before it"),
        ("pglock status", 64, "did you mean --status?"),
        ("pglock history report", 127, "did you mean --history?"),
        (
            "pglock --password-command 'vault read x' 1 true",
            69,
            "give its full path",
        ),
        (
            "pglock -d 'postgres://db1/app?sslaccept=strict' 1 true",
            64,
            "sslmode=verify-full for strict",
        ),
        (&asleep, 69, "--connect-wait"),
    ] {
        server.run(line).exits(status).says(remedy);
    }
    server.ok("pglock status true");
}

#[test]
fn a_primary_that_has_answered_is_not_called_missing() {
    let primary = Server::start();
    let standby = primary.standby();
    let shell = standby.host_list(&primary);
    for (setting, cause) in [
        ("dbname=nowhere", "does not exist"),
        ("target_session_attrs=standby", "asks for a standby"),
    ] {
        shell
            .run(&format!("pglock -d {setting} 1 true"))
            .exits(69)
            .says(cause)
            .never_says("none is the primary");
    }
}

#[test]
fn a_failover_among_listed_hosts_takes_one_line_and_no_advice() {
    let primary = Server::start();
    let standby = primary.standby();
    let shell = primary.host_list(&standby);
    let holder = primary.session("SELECT pg_advisory_lock(1)");
    let waiter = primary.queue_from(&shell, "pglock 1 true");
    primary.control("stop");
    drop(holder);
    shell
        .run("pglock 1 true")
        .exits(69)
        .says("none is the primary")
        .never_says("list both");
    standby.control("restart");
    standby.control("promote");
    let output = waiter.finish().exits(0).never_says("list both");
    assert_eq!(
        output.stderr.matches("trying again").count(),
        1,
        "{output:?}"
    );
}
