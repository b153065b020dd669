//! Locking part of a script with `--hold` and `-u`.

use nix::sys::signal::kill;
use nix::unistd::Pid;

use crate::support::process::state;
use crate::support::*;

/// The monitor and its guard, which run as `pglock --hold` in this directory.
fn left_behind(server: &Server) -> Vec<Pid> {
    let find = "for p in /proc/[0-9]*; do [ $p/cwd -ef . ] && [ \"$(<$p/comm)\" = pglock ] && echo ${p#/proc/}; done; :";
    let mut pids: Vec<Pid> = server
        .ok(find)
        .lines()
        .map(|pid| Pid::from_raw(pid.parse().unwrap()))
        .collect();
    pids.sort_by_key(|pid| {
        std::fs::read_dir(format!("/proc/{pid}/task"))
            .unwrap()
            .count()
    });
    pids
}

#[test]
#[ignore = "needs PgBouncer"]
fn the_lock_lasts_from_hold_to_unlock() {
    let server = Server::start();
    let pooler = Pooler::start(&server, "transaction", 3);
    for (shell, name) in [(&*server, "direct"), (&*pooler, "pooled")] {
        let is_free = "psql -Atc 'SELECT pg_try_advisory_xact_lock(42)'";
        let script = shell.start(&format!(
            "set -e; pglock --hold 42; gate {name}; (pglock -u 0x2a); {is_free}"
        ));
        server.await_file(&format!("{name}.in"));
        assert!(server.is_busy("42"));
        server
            .run("pglock -u 42")
            .exits(64)
            .says("does not hold 42");
        server.run("pglock --hold -n -E 9 42; exit").exits(9);
        server.run("pglock --hold -w .1 -s 42; exit").exits(1);
        server.open(name);
        let output = script.finish().exits(0);
        assert_eq!(
            (output.stdout.as_str(), output.stderr.as_str()),
            ("t\n", "")
        );
    }
}

#[test]
fn the_lock_goes_when_the_script_ends_however_it_ends() {
    let server = Server::start();
    for ending in ["exit 3", "kill -9 $$", "kill -9 0", "exec true"] {
        server.run(&format!("pglock --hold 1 && touch held; {ending}"));
        server.ok("rm held");
        server.await_no_pglock();
        until("no monitor", || server.processes().is_empty());
    }
}

#[test]
fn the_monitor_holds_no_pipe_of_the_script() {
    let server = Server::start();
    let script =
        "said=$(pglock --hold --pid $$ 1 2>&1 3>&1); pglock --list 1 | grep -c held; pglock -u 1";
    assert_eq!(server.ok(script), "1");
}

#[test]
fn pid_names_another_process_to_follow() {
    let server = Server::start();
    let followed = server.start("gate followed");
    let pid = followed.pid();
    server.ok(&format!("pglock --hold --pid {pid} 1; pglock --hold --pid {pid} 2; pglock --hold --pid {pid} 3; pglock -u 3; exit"));
    server.run("pglock -u 2").exits(64);
    assert!(server.is_busy("1") && server.is_busy("2") && !server.is_busy("3"));
    server.ok(&format!("pglock -u --pid {pid} 2"));
    assert!(server.is_busy("1") && !server.is_busy("2"));
    server.open("followed");
    followed.finish();
    server.await_no_pglock();
    server
        .run(&format!("pglock --hold --pid {pid} 1"))
        .exits(64)
        .says("not running");
}

#[test]
fn unlock_tells_databases_apart() {
    let server = Server::start();
    server.sql("CREATE DATABASE app");
    let held = "psql -Atc \"SELECT datname FROM pg_locks JOIN pg_database d ON d.oid = database WHERE locktype = 'advisory'\"";
    let script = format!(
        "pglock --hold 1; pglock --hold -d app 1; pglock -u 1; {held}; pglock -u -d other 1 || pglock -u 1; {held}"
    );
    assert_eq!(
        server.run(&script).exits(0).says("holds 1 in app@").stdout,
        "app\n"
    );
}

#[test]
fn losing_the_lock_stops_the_script_and_its_commands_first() {
    let server = Server::start();
    let relay = Relay::to(server.port);
    let script = "pglock --hold --ttl 3 1; sh -c 'setsid stubborn A & wait'; touch went-on";
    let script = server.over_tcp(relay.port).start(script);
    server.await_file("log");
    let next = server.queue("pglock 1 -c 'echo B >>log; sleep .1'");
    relay.set_silent(true);
    next.finish().exits(0);
    script.finish().dies_of(SIGTERM).says("lost 1 in postgres@");
    assert_eq!(
        (server.turns().as_str(), server.has("went-on")),
        ("A B", false)
    );
}

#[test]
fn a_loss_is_told_even_when_stderr_is_a_pipe() {
    let server = Server::start();
    let pipeline = server.start("sh -c 'pglock --hold 1; gate job' 2>&1 | cat");
    server.await_file("job.in");
    server.revoke(1);
    assert!(pipeline.finish().stdout.contains("lost 1 in postgres@"));
}

#[test]
fn killing_the_monitor_stops_the_script_first() {
    for (signal, with_guard) in [(SIGKILL, false), (SIGTERM, false), (SIGKILL, true)] {
        let server = Server::start();
        let script = server.start("pglock --hold --kill-after .2 1; echo >held; while :; do echo A >>log; sleep .01; done");
        server.await_file("held");
        let [guard, monitor] = left_behind(&server)[..] else {
            panic!("{:?}", server.processes())
        };
        if with_guard {
            kill(guard, SIGKILL).unwrap();
            until("the guard's end", || state(&guard.to_string()).is_none());
            assert!(server.is_busy("1"));
        }
        kill(monitor, signal).unwrap();
        server.ok("pglock 1 -c 'echo B >>log; sleep .1'");
        script.finish().dies_of(signal);
        assert_eq!(server.turns(), "A B");
    }
}

#[test]
fn killing_the_monitor_stops_the_commands_of_the_script_too() {
    let server = Server::start();
    let script = server.start("pglock --hold 1; setsid stubborn A & wait");
    server.await_file("log");
    let [_, monitor] = left_behind(&server)[..] else {
        panic!("{:?}", server.processes())
    };
    kill(monitor, SIGKILL).unwrap();
    server.ok("pglock 1 -c 'echo B >>log; sleep .1'");
    script.finish().dies_of(SIGKILL);
    assert_eq!(server.turns(), "A B");
}

#[test]
fn a_hold_looks_past_wrappers_to_the_script() {
    let server = Server::start();
    for wrapper in [
        "timeout 10",
        "timeout 10 env A=1 timeout --foreground 9",
        "flock file",
    ] {
        let held = "pglock --list 1 | grep -c 'held.*bash'";
        assert_eq!(
            server.ok(&format!(
                "{wrapper} pglock --hold 1 && sleep .3 && {held} && pglock -u 1; exit"
            )),
            "1"
        );
    }
}

#[test]
#[ignore = "needs PgBouncer"]
fn two_holds_side_by_side_both_return_when_the_key_was_busy() {
    let server = Server::start();
    let pooler = Pooler::start(&server, "transaction", 4);
    for (shell, name) in [(&*server, "direct"), (&*pooler, "pooled")] {
        let _holder = server.hold("1", name);
        let script = shell.start(
            "pglock --hold 1 & a=$!; pglock --hold 1 & wait $a && wait $! && pglock -u 1; exit",
        );
        until("both to wait", || {
            script.stderr().matches("waiting").count() == 2
        });
        server.open(name);
        script.finish().exits(0);
        assert_eq!(server.advisory_locks(), 0);
    }
}
