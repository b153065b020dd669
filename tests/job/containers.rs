//! A job that works through Docker's client. scripts/test-containers runs the real one.

use crate::support::process::{Process, state};
use crate::support::*;

const WAITS: &str = "container still runs; keeping";
const MAY_RUN_ON: &str = "may run on beside the next job";

/// Each has a client, and must never get as far as `next`.
const JOBS: [&str; 12] = [
    "docker run A",
    "docker exec A",
    "sh -c 'docker run A; echo >next'",
    "sh -c 'docker exec A; echo >next'",
    "sh -c 'docker \"$@\"; echo >next' wrapper exec A",
    "sh -c 'until docker \"$@\"; do echo >next; done' retry run A",
    "bash -c 'docker run A | cat; echo >next'",
    "bash -c 'output=$(docker run A | cat); echo >next'",
    "bash -c 'output=$(docker exec A); echo >next'",
    "sh -c 'docker run A | sleep 100'",
    "timeout 100 docker exec A",
    "perl -e 'open $f, q(docker run A |); 1 while <$f>; open $f, q(>next)'",
];

fn with_daemon() -> Server {
    let server = Server::start();
    daemon::start(&server, "docker.sock");
    server
}

/// The lock is held until the container ends.
fn keeps_the_lock(shell: &Shell, holder: &Process, key: usize) {
    holder.await_stderr(&format!("{WAITS} {key} in"));
    throughout(seconds(1), "the lock", || shell.is_busy(&key.to_string()));
    shell.open("A");
    until("the end of the job", || shell.processes().is_empty());
    assert!(!shell.is_busy(&key.to_string()) && !shell.has("next"));
    assert!(!holder.stderr().contains(MAY_RUN_ON));
}

#[track_caller]
fn assert_is_whole(output: &str) {
    let count = output.lines().count();
    let numbered: String = (1..count).map(|n| format!("{n}\n")).collect();
    assert!(count > 1);
    assert_eq!(output, numbered + "end\n");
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
            daemon::start(&shell, "docker.sock");
            let holder = shell.start(&format!("pglock --kill-after .3 {options} {key} -- {job}"));
            shell.await_file("A.in");
            let mut _evictor = None;
            match signal {
                Some(signal) => holder.signal(signal),
                None => _evictor = Some(server.start(&format!("pglock --evict {key}"))),
            }
            keeps_the_lock(&shell, &holder, key);
            if job == "docker run A" {
                assert_eq!(shell.read("A.signals"), "TERM\n", "{signal:?}");
            }
        });
    }
}

#[test]
#[ignore = "needs make"]
fn make_runs_no_further_line() {
    let server = Server::start();
    for command in ["run", "exec"] {
        let shell = server.in_subdirectory();
        daemon::start(&shell, "docker.sock");
        shell.write(
            "Makefile",
            &format!("all:\n\tdocker {command} A\n\techo >next\n"),
        );
        let holder = shell.start("pglock --kill-after .3 --signal TERM 1 make");
        shell.await_file("A.in");
        holder.signal(SIGTERM);
        keeps_the_lock(&shell, &holder, 1);
    }
}

#[test]
fn the_same_signal_twice_ends_the_wait_and_two_different_ones_do_not() {
    let jobs = [
        "docker run A",
        "docker exec A",
        "timeout 100 docker exec A",
        "sh -c 'docker exec A; echo >next'",
        "sh -c 'trap : INT TERM; docker exec A; echo >next'",
    ];
    in_parallel(jobs, |job| {
        let server = with_daemon();
        let mut holder = server.start(&format!("pglock --kill-after .3 1 {job}"));
        server.await_file("A.in");
        holder.signal(SIGTERM);
        holder.await_stderr(WAITS);
        holder.repeat_signal(SIGINT);
        throughout(seconds(1), job, || holder.is_running());
        holder.signal(SIGTERM);
        assert_ne!(holder.finish().says(MAY_RUN_ON).status, 0);
        until("the client's end", || server.processes().is_empty());
        assert!(!server.is_busy("1") && !server.has("next"));
    });
}

#[test]
fn compose_gets_the_signal_once_before_its_reader_and_its_wrapper_get_theirs() {
    let server = with_daemon();
    let job =
        "sh -c 'timeout 100 docker up A | sh -c \"echo \\$\\$ >reader; exec cat\"; echo >next'";
    let holder = server.start(&format!("pglock --ttl 10m --signal TERM 1 {job}"));
    let reader = server.await_file("reader");
    server.await_file("A.in");
    holder.signal(SIGTERM);
    server.await_file("A.signals");
    throughout(seconds(1), "the frozen reader", || {
        state(&reader) == Some('T')
    });
    server.open("A");
    holder.finish().dies_of(SIGTERM).never_says("pglock:");
    assert!(server.read("A.signals") == "TERM\n" && !server.has("next"));
}

#[test]
fn a_wrapper_adds_no_second_signal() {
    let lines = [
        "1 timeout 100 docker run A",
        "1 -c 'timeout 100 docker run A; echo >next'",
        "--signal TERM 1 timeout 100 docker run A",
        "--signal TERM 1 pglock 2 timeout 100 docker run A",
        "--signal TERM 1 pglock --signal TERM 2 -c 'timeout 100 docker run A; echo >next'",
        "--signal TERM 1 timeout 100 sh -c 'docker run A; echo >next'",
    ];
    in_parallel(lines, |line| {
        let server = with_daemon();
        let holder = server.start(&format!("pglock --kill-after 1 {line}"));
        server.await_file("A.in");
        holder.signal(SIGTERM);
        keeps_the_lock(&server, &holder, 1);
        assert_eq!(server.read("A.signals"), "TERM\n", "{line}");
    });
}

#[test]
fn a_client_takes_no_signal_from_other_work_under_its_wrapper() {
    let jobs = [
        "-c 'docker run A & exec timeout 100 sh work'",
        "timeout 100 sh -c 'sh work & exec docker run A'",
    ];
    in_parallel(jobs, |job| {
        let server = with_daemon();
        server.write("work", "trap 'echo >got; exit' TERM; gate job & wait");
        let holder = server.start(&format!("pglock 1 {job}"));
        server.await_file("A.in");
        server.await_file("job.in");
        holder.signal(SIGTERM);
        server.await_file("got");
    });
}

#[test]
fn a_script_that_is_called_script_is_no_wrapper() {
    let server = with_daemon();
    server.write("script", "#!/bin/sh\ndocker run A; echo >next\n");
    server.ok("chmod +x script");
    let holder = server.start("pglock --kill-after .3 1 ./script");
    server.await_file("A.in");
    holder.signal(SIGTERM);
    keeps_the_lock(&server, &holder, 1);
}

#[test]
fn the_plugin_of_docker_compose_gets_the_signal_in_place_of_its_outer_process() {
    let jobs = [
        ("docker compose run", "TERM\n"),
        ("timeout 100 docker compose run", "TERM\n"),
        ("docker compose exec", ""),
    ];
    in_parallel(jobs, |(job, signals)| {
        let server = with_daemon();
        let holder = server.start(&format!("pglock --kill-after .3 1 {job} A"));
        server.await_file("A.in");
        holder.signal(SIGTERM);
        keeps_the_lock(&server, &holder, 1);
        assert_is_whole(&holder.finish().exits(0).stdout);
        assert_eq!(server.read("A.signals"), signals, "{job}");
    });
}

#[test]
fn a_client_gets_no_kill_as_its_stop_signal() {
    let server = with_daemon();
    let holder = server.start("pglock --kill-after .3 --signal KILL 1 docker run A");
    let client = server.await_file("A.in");
    holder.signal(SIGTERM);
    holder.await_stderr(WAITS);
    assert!(state(&client).is_some() && !holder.stderr().contains("KILL"));
    keeps_the_lock(&server, &holder, 1);
}

#[test]
fn a_script_that_outlasts_a_signal_gets_all_of_the_output() {
    let server = with_daemon();
    server.write(
        "job",
        "trap : TERM; output=$(docker exec A); echo \"$output\"",
    );
    let holder = server.start("pglock --kill-after .3 1 sh job");
    server.await_file("A.in");
    holder.signal(SIGTERM);
    holder.await_stderr(WAITS);
    server.open("A");
    assert_is_whole(&holder.finish().exits(0).stdout);
}

#[test]
fn a_stop_leaves_no_hole_in_what_a_client_writes_to_a_pipe() {
    let server = with_daemon();
    server.write("job", "trap '' TERM; docker exec A | cat >out");
    let holder = server.start("pglock --kill-after 30 --signal TERM 1 sh job");
    let lines = || server.read("out").lines().count();
    until("some output", || lines() > 0);
    holder.signal(SIGTERM);
    let count = lines();
    until("more output", || lines() > count + 50);
    server.open("A");
    holder.finish();
    assert_is_whole(&server.read("out"));
}

#[test]
fn a_reader_that_ends_after_a_trapped_signal_hangs_no_script() {
    let server = with_daemon();
    server.write(
        "job",
        "trap : TERM; docker exec A | gate reader; echo >after",
    );
    let holder = server.start("pglock --kill-after .3 1 sh job");
    server.await_file("A.in");
    holder.signal(SIGTERM);
    holder.await_stderr(WAITS);
    server.open("reader");
    server.await_file("after");
    keeps_the_lock(&server, &holder, 1);
}

#[test]
fn a_script_can_stop_its_own_container() {
    let server = with_daemon();
    let holder = server
        .start("pglock --max-runtime 1 1 -c 'trap \"echo >A.go\" TERM; docker exec A & wait'");
    holder.finish().exits(124).never_says("container");
}

#[test]
fn a_client_that_only_watches_is_stopped_like_any_process() {
    with_daemon()
        .run("pglock --max-runtime .5 1 -c 'docker logs start & wait'")
        .exits(124)
        .never_says("container");
}

#[test]
fn a_script_under_hold_keeps_the_lock_for_its_container() {
    let server = with_daemon();
    let script = server.start("pglock --kill-after .3 --hold 1 && docker exec A; echo >next");
    server.await_file("A.in");
    let elsewhere = server.in_subdirectory();
    let evictor = elsewhere.start("pglock --evict 1");
    keeps_the_lock(&server, &script, 1);
    evictor.finish().exits(0);
}

#[test]
fn so_it_does_when_another_pglock_ends_the_script() {
    let cases = [
        ("pglock --kill-after .3 1", "run", Some(SIGTERM)),
        ("pglock --kill-after .3 1", "exec", Some(SIGTERM)),
        ("pglock --kill-after .3 1", "run", None),
        ("pglock --kill-after .3 1", "exec", None),
        ("pglock --kill-after .3 --hold 1 && .", "exec", None),
    ];
    in_parallel(cases, |(outer, command, signal)| {
        let server = with_daemon();
        let script = format!("#!/bin/sh\npglock --hold 2 && docker {command} A; echo >next\n");
        server.write("job", &script);
        server.ok("chmod +x job");
        let holder = server.start(&format!("{outer} ./job"));
        server.await_file("A.in");
        let mut _evictor = None;
        match signal {
            Some(signal) => holder.signal(signal),
            None => _evictor = Some(server.in_subdirectory().start("pglock --evict 1")),
        }
        holder.await_stderr(&format!("{WAITS} 1 in"));
        throughout(seconds(1), "the inner lock", || server.is_busy("2"));
        keeps_the_lock(&server, &holder, 1);
        until("the inner lock's end", || !server.is_busy("2"));
    });
}

#[test]
fn an_outer_pglock_keeps_its_key_when_an_inner_one_has_lost_the_client() {
    let jobs = [
        "pglock --hold 2; trap 'exit 1' TERM; docker run A | cat",
        "pglock --hold 2; trap 'sleep .5' EXIT; docker exec A | cat",
        "pglock --hold 2; docker exec A | cat",
        "pglock 2 -c 'docker exec A | cat' & wait",
    ];
    in_parallel(jobs, |job| {
        let server = Server::with_record();
        daemon::start(&server, "docker.sock");
        server.write("job", job);
        let holder = server.start("PGLOCK_OPTIONS=--kill-after=1 pglock 1 bash job");
        let client = server.await_file("A.in");
        let _evictor = server.in_subdirectory().start("pglock --evict 2");
        until("the client's end", || state(&client).is_none());
        let are_held = || server.is_busy("1") && server.is_busy("2");
        throughout(seconds(1), job, are_held);
        holder.signal(SIGTERM);
        holder.await_stderr(&format!("{WAITS} 1 in"));
        throughout(seconds(1), job, are_held);
        server.open("A");
        holder.finish().never_says(MAY_RUN_ON);
        let ends = server.sql("SELECT outcome FROM pglock.runs WHERE key = '2'");
        assert_eq!(ends, "evicted", "{job}");
    });
}

#[test]
fn an_inner_pglock_keeps_its_key_for_no_other_container_of_the_outer_job() {
    let server = with_daemon();
    let job = "docker exec A & pglock 2 docker run B; wait";
    let holder = server.start(&format!("pglock --kill-after .3 1 -c '{job}'"));
    server.await_file("A.in");
    server.await_file("B.in");
    holder.signal(SIGTERM);
    holder.await_stderr(&format!("{WAITS} 1 in"));
    server.open("B");
    until("the inner lock's end", || !server.is_busy("2"));
    keeps_the_lock(&server, &holder, 1);
}

#[test]
fn a_nested_pglock_keeps_its_own_key_too() {
    let server = with_daemon();
    let holder = server.start("pglock --kill-after .3 1 pglock --kill-after .3 2 docker exec A");
    server.await_file("A.in");
    holder.signal(SIGKILL);
    holder.await_stderr(&format!("{WAITS} 1 in"));
    keeps_the_lock(&server, &holder, 2);
}

#[test]
fn a_nested_pglock_gets_time_to_record_its_end_after_the_container() {
    const END: &str = "SET ended";
    let server = Server::with_record();
    daemon::start(&server, "docker.sock");
    let relay = Relay::to(server.port);
    let inner = format!("pglock -h 127.0.0.1 -p {} --kill-after .3 2", relay.port);
    let holder = server.start(&format!("pglock --kill-after .3 1 {inner} docker exec A"));
    server.await_file("A.in");
    relay.hold_back(END);
    holder.signal(SIGKILL);
    holder.await_stderr(&format!("{WAITS} 1 in"));
    throughout(seconds(1), "the lock", || server.is_busy("2"));
    server.open("A");
    until("the write", || relay.is_holding_back(END));
    throughout(seconds(1) / 2, "the outer lock", || {
        !server.holders(1).is_empty()
    });
    relay.pass(END);
    server.await_sql("SELECT count(ended) FROM pglock.runs", 2);
}

#[test]
fn a_nested_pglock_adds_no_second_signal() {
    let jobs = [
        "1 docker run A",
        "2 docker run A",
        "2 -c \"docker up A; :\"",
        "2 -c \"docker run A | cat\"",
        "2 -c \"trap : TERM; timeout 100 docker run A\"",
    ];
    in_parallel(jobs, |job| {
        let server = with_daemon();
        let holder = server.start(&format!(
            "pglock --signal TERM --kill-after 2 1 -c 'pglock {job}; :'"
        ));
        server.await_file("A.in");
        holder.signal(SIGTERM);
        holder.await_stderr(WAITS);
        assert_eq!(server.read("A.signals"), "TERM\n", "{job}");
    });
}

#[test]
fn a_revoked_lock_is_taken_back_and_kept() {
    let server = with_daemon();
    let holder = server.start("pglock --kill-after 0 1 docker run A");
    server.await_file("A.in");
    server.control("restart");
    keeps_the_lock(&server, &holder, 1);
    holder.finish().exits(75).says("is not paused");
}

#[test]
fn pglock_says_so_when_it_cannot_keep_the_lock() {
    let server = with_daemon();
    let relay = Relay::to(server.port);
    let cut_off = server
        .over_tcp(relay.port)
        .start("pglock --ttl 3 --kill-after 1 1 docker run A");
    let killed = server.start("pglock 2 docker run B");
    server.await_file("A.in");
    server.await_file("B.in");
    relay.set_silent(true);
    killed.signal_monitor(SIGKILL);
    for (holder, status) in [(cut_off, 75), (killed, 70)] {
        let output = holder.finish().exits(status);
        output.says(MAY_RUN_ON).says("KILL").never_says(WAITS);
    }
}

#[test]
#[ignore = "needs Python and script"]
fn it_says_so_when_it_cannot_follow_a_container() {
    let job = "pglock --signal TERM 1 timeout 100 docker exec A";
    let lines = [
        format!("DOCKER_SOCKET=tunnel.sock {job}"),
        format!("refuse.py AF_NETLINK {job}"),
        format!("script -qec 'sh -c \"{job} -it 2>said\"' /dev/null; cat said >&2"),
    ];
    in_parallel(lines, |line| {
        let server = with_daemon();
        daemon::start(&server, "tunnel.sock");
        let holder = server.start(&line);
        let client = server.await_file("A.in");
        let _evictor = server.start("pglock --evict 1");
        until("the client's end", || state(&client).is_none());
        server.open("A");
        holder.finish().says("cannot see whether its container has");
    });
}
