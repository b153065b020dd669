//! A job that works through Docker's client. scripts/test-containers runs the real one.

use crate::support::process::{Process, state};
use crate::support::*;

const WAITS: &str = "keeping 1 in";

/// Each has a client, and must never get as far as `next`.
const JOBS: [&str; 5] = [
    "docker run A",
    "docker exec A",
    "sh -c 'docker run A; echo >next'",
    "sh -c 'docker exec A; echo >next'",
    "timeout 100 docker exec A",
];

/// The client lives and the lock is held, until the container ends.
fn keeps_the_lock(shell: &Shell, holder: &Process, key: usize) {
    let client = shell.await_file("A.in");
    holder.await_stderr(&format!("keeping {key} in"));
    throughout(seconds(1), "the client lives", || state(&client).is_some());
    assert!(shell.is_busy(&key.to_string()));
    shell.open("A");
    until("the end of the job", || shell.processes().is_empty());
    assert!(!shell.is_busy(&key.to_string()) && !shell.has("next"));
}

#[test]
fn no_request_to_stop_frees_the_lock_under_a_container() {
    let server = Server::start();
    let requests = [
        ("", Some(SIGTERM)),
        ("--signal TERM", Some(SIGINT)),
        ("", Some(SIGKILL)),
        ("", None),
    ];
    for (options, signal) in requests {
        in_parallel(JOBS.into_iter().enumerate(), |(key, job)| {
            let shell = server.in_subdirectory();
            let holder = shell.start(&format!("pglock --kill-after .3 {options} {key} -- {job}"));
            shell.await_file("A.in");
            let mut _evictor = None;
            match signal {
                Some(signal) => holder.signal(signal),
                None => _evictor = Some(server.start(&format!("pglock --evict {key}"))),
            }
            keeps_the_lock(&shell, &holder, key);
            let passed_on = if job.contains("run") { "TERM\n" } else { "" };
            assert_eq!(shell.read("A.signals"), passed_on, "{job} {signal:?}");
        });
    }
}

#[test]
#[ignore = "needs make"]
fn make_neither_ends_the_client_nor_goes_on() {
    let server = Server::start();
    // Under `exec`, make gets its signal only after the client has gone.
    for recipe in ["docker run A", "docker exec A\n\tsleep 100"] {
        let shell = server.in_subdirectory();
        shell.write("Makefile", &format!("all:\n\t{recipe}\n\techo >next\n"));
        let holder = shell.start("pglock --kill-after .3 --signal TERM 1 make");
        shell.await_file("A.in");
        holder.signal(SIGTERM);
        keeps_the_lock(&shell, &holder, 1);
    }
}

#[test]
fn a_client_gets_each_signal_once() {
    let server = Server::start();
    let holder = server.start("pglock --kill-after .3 1 docker run A");
    server.await_file("A.in");
    for signal in [SIGINT, SIGTERM, SIGINT, SIGTERM] {
        holder.repeat_signal(signal);
    }
    keeps_the_lock(&server, &holder, 1);
    assert_eq!(server.read("A.signals"), "INT\nTERM\n");
}

#[test]
fn nor_does_a_stop_signal_that_cannot_be_passed_on() {
    let server = Server::start();
    let holder = server.start("pglock --kill-after .3 --signal KILL 1 docker run A");
    server.await_file("A.in");
    holder.signal(SIGTERM);
    keeps_the_lock(&server, &holder, 1);
}

#[test]
fn a_script_gets_its_grace_after_the_container() {
    let server = Server::start();
    server.write(
        "job",
        "trap 'sleep .5; echo >cleaned; exit' TERM; docker exec A",
    );
    let holder = server.start("pglock --kill-after 2 1 sh job");
    server.await_file("A.in");
    holder.signal(SIGKILL);
    holder.await_stderr(WAITS);
    server.open("A");
    server.await_file("cleaned");
}

#[test]
fn a_script_that_outlasts_a_signal_gets_all_of_the_output() {
    let server = Server::start();
    server.write(
        "job",
        "trap : TERM; output=$(docker exec A); echo \"$output\"",
    );
    let holder = server.start("pglock --kill-after .3 1 sh job");
    server.await_file("A.in");
    holder.signal(SIGTERM);
    holder.await_stderr(WAITS);
    server.open("A");
    let output = holder.finish().exits(0).stdout;
    let numbered: String = (1..output.lines().count())
        .map(|n| format!("{n}\n"))
        .collect();
    assert!(output.starts_with("1\n"));
    assert_eq!(output, numbered + "end\n");
}

#[test]
fn a_stop_leaves_no_hole_in_what_a_client_writes_to_a_pipe() {
    let server = Server::start();
    server.write("job", "trap '' TERM; docker exec A | cat >out");
    let holder = server.start("pglock --max-runtime .5 --kill-after 30 1 sh job");
    holder.await_stderr("--max-runtime");
    let count = server.read("out").lines().count();
    until("more output", || {
        server.read("out").lines().count() > count + 50
    });
    server.open("A");
    holder.finish().exits(124);
    let output = server.read("out");
    let numbered: String = (1..output.lines().count())
        .map(|n| format!("{n}\n"))
        .collect();
    assert_eq!(output, numbered + "end\n");
}

#[test]
fn a_script_can_stop_its_own_container() {
    let server = Server::start();
    let holder = server
        .start("pglock --max-runtime 1 1 -c 'trap \"echo >A.go\" TERM; docker exec A & wait'");
    holder.finish().exits(124).never_says(WAITS);
}

#[test]
fn a_client_that_only_watches_is_stopped_like_any_process() {
    let server = Server::start();
    server
        .run("pglock --max-runtime .5 1 -c 'docker logs A & wait'")
        .exits(124)
        .never_says("container");
}

#[test]
fn a_script_under_hold_keeps_the_lock_for_its_container() {
    let server = Server::start();
    let script = server.start("pglock --kill-after .3 --hold 1 && docker exec A; echo >next");
    server.await_file("A.in");
    let elsewhere = server.in_subdirectory();
    let evictor = elsewhere.start("pglock --evict 1");
    keeps_the_lock(&server, &script, 1);
    evictor.finish().exits(0);
}

#[test]
fn a_revoked_lock_is_taken_back_and_kept() {
    let server = Server::start();
    let holder = server.start("pglock --kill-after 0 1 docker run A");
    server.await_file("A.in");
    server.control("restart");
    keeps_the_lock(&server, &holder, 1);
    holder.finish().exits(75).says("is not paused");
}

#[test]
fn pglock_says_so_when_it_cannot_keep_the_lock() {
    let server = Server::start();
    let relay = Relay::to(server.port);
    let cut_off = server
        .over_tcp(relay.port)
        .start("pglock --ttl 3 1 docker run A");
    let killed = server.start("pglock 2 docker run B");
    server.await_file("A.in");
    server.await_file("B.in");
    relay.set_silent(true);
    killed.signal_monitor(SIGKILL);
    for (holder, status) in [(cut_off, 75), (killed, 70)] {
        let output = holder.finish().exits(status);
        output.says("may run on").never_says("keeping");
    }
}
