//! A job that was paused and goes on cannot tell.

use nix::unistd::Uid;

use crate::support::pause::{GOES_ON, PAUSED, Scene};
use crate::support::process::state;
use crate::support::*;

/// It pauses after 1.5 s, and leaves over 3 s before the lease's TERM.
const PGLOCK: &str = "pglock --ttl 6 --kill-after .3";

/// `stderr` reads what pglock has said.
fn pause_and_resume(relay: &Relay, stderr: impl Fn() -> String, during: impl FnOnce()) {
    let count = stderr().matches(PAUSED).count() + 1;
    relay.set_silent(true);
    until("the pause", || stderr().matches(PAUSED).count() == count);
    during();
    relay.set_silent(false);
    until("the end of the pause", || {
        stderr().matches(GOES_ON).count() == count
    });
}

#[test]
#[ignore = "needs namespaces"]
fn parents_that_watch_for_a_stopped_child_see_none() {
    let mut wrappers = vec!["bash -mc", "unshare --user --map-root-user --fork sh -c"];
    if Uid::effective().is_root() {
        wrappers.extend(["runuser -u nobody -- sh -c", "su -s /bin/sh nobody -c"]);
    }
    in_parallel(wrappers, |wrapper| {
        let job = format!("{wrapper} 'sh work; echo next >>log'");
        for line in [
            format!("{PGLOCK} 1 {job}"),
            format!("{PGLOCK} --hold 1; {job}; exit"),
        ] {
            let scene = Scene::new(&line);
            for _ in 0..2 {
                pause_and_resume(
                    &scene.relay,
                    || scene.holder.stderr(),
                    || scene.assert_stands_still(),
                );
            }
            assert_eq!(scene.server.turns(), "A", "{line}");
            scene.server.open("A");
            let said = scene.holder.finish().exits(0).stderr;
            assert_eq!(
                said.lines().filter(|it| it.starts_with("pglock")).count(),
                4,
                "{said}"
            );
            assert_eq!(scene.server.turns(), "A next", "{line}");
        }
    });
}

#[test]
#[ignore = "needs script"]
fn a_parent_that_stops_itself_again_goes_on() {
    let job = "echo $PPID >parent; exec sh work";
    let scene = Scene::new(&format!("{PGLOCK} 1 script -qec '{job}' /dev/null"));
    pause_and_resume(
        &scene.relay,
        || scene.holder.stderr(),
        || scene.assert_stands_still(),
    );
    // script(1) misses the end of a child while an earlier SIGCHLD is pending. The child sends the
    // last of those when it runs again.
    let log = scene.server.read("log");
    until("more work", || scene.server.read("log") != log);
    let status = format!("/proc/{}/status", scene.server.await_file("parent"));
    until("no pending SIGCHLD", || {
        let status = std::fs::read_to_string(&status).unwrap();
        let pending = status.lines().find_map(|it| it.strip_prefix("ShdPnd:\t"));
        let pending = u64::from_str_radix(pending.unwrap(), 16).unwrap();
        status.contains("State:\tS") && pending & 1 << (libc::SIGCHLD - 1) == 0
    });
    scene.server.open("A");
    scene.holder.finish().exits(0);
}

#[test]
fn a_nested_pglock_of_another_name_goes_on() {
    let server = Server::start();
    server.ok("ln -s $(command -v pglock) other");
    let inner = format!("./other -q -p {} --ttl 2 2", server.port);
    let scene = Scene::on(server, &format!("{PGLOCK} 1 {inner} sh work"));
    let backend = scene.server.holders(2);
    pause_and_resume(
        &scene.relay,
        || scene.holder.stderr(),
        || {
            let parent = scene.server.await_file("worker");
            let monitor = scene
                .server
                .ok(&format!("cut -d' ' -f4 /proc/{parent}/stat"));
            throughout(seconds(1) / 2, "its heartbeats", || {
                state(&monitor) != Some('T')
            });
        },
    );
    assert_eq!(scene.server.holders(2), backend);
    scene.server.open("A");
    scene.holder.finish().exits(0);
}

#[test]
fn a_shell_with_job_control_takes_neither_a_pause_nor_a_stop_for_ctrl_z() {
    let server = Server::start();
    // It waits for no command, so it has to be stopped itself.
    let script =
        "trap 'sleep .3; echo clean-up >>log; exit 1' TERM; mkfifo never; pglock --ttl 8 --hold 1
         while [ -e alive ]; do echo A >>log; read -t .01 <>never; done";
    server.write("deploy", script);
    let scene = Scene::on(server, "set -m; bash deploy || echo rollback >>log");
    pause_and_resume(
        &scene.relay,
        || scene.holder.stderr(),
        || scene.assert_stands_still(),
    );
    scene.server.ok("pglock --evict 1");
    scene.holder.finish().exits(0);
    assert_eq!(scene.server.turns(), "A clean-up rollback");
}

#[test]
fn nor_does_any_parent_take_the_kill_of_a_script_for_it() {
    let mut parents = vec!["set -m;"];
    if Uid::effective().is_root() {
        parents.push("runuser -u root --");
    }
    in_parallel(parents, |parent| {
        let server = Server::start();
        server.write(
            "deploy",
            "pglock --kill-after .3 --hold 1; trap : TERM; stubborn A; exit",
        );
        let caller = server.start(&format!("{parent} bash deploy; exit"));
        server.await_file("log");
        server.ok("pglock --evict 1");
        caller.finish().exits(137);
    });
}

#[test]
fn that_shell_goes_on_if_the_monitor_is_killed_in_the_pause() {
    let server = Server::start();
    let script = "mkfifo never; pglock --hold 1; echo A >log; read -t 60 <>never";
    server.write("deploy", script);
    let scene = Scene::on(server, "set -m; bash deploy || echo rollback >>log");
    scene.revoke();
    let is_monitor = |pid: &String| {
        let threads = scene.server.run(&format!("cat /proc/{pid}/task/*/comm"));
        threads.stdout.lines().any(|name| name == "lock")
    };
    let pids = scene
        .server
        .run("for p in /proc/[0-9]*; do [ $p/cwd -ef . ] && echo ${p##*/}; done");
    let monitor = pids.stdout.lines().map(String::from).find(is_monitor);
    scene.server.ok(&format!("kill -9 {}", monitor.unwrap()));
    scene.holder.finish().exits(0);
    assert_eq!(scene.server.turns(), "A rollback");
}

#[test]
fn a_process_that_the_user_had_stopped_stays_stopped() {
    let scene = Scene::new(&format!("{PGLOCK} 1 -c 'gate idle & sh work'"));
    let (idle, worker) = (
        scene.server.await_file("idle.in"),
        scene.server.await_file("worker"),
    );
    scene.server.ok(&format!("kill -STOP {idle}"));
    until("the stop", || state(&idle) == Some('T'));
    pause_and_resume(
        &scene.relay,
        || scene.holder.stderr(),
        || assert_eq!(state(&worker), Some('T')),
    );
    assert!(state(&idle) == Some('T') && state(&worker) != Some('T'));
}

#[test]
#[ignore = "needs tmux"]
fn at_a_terminal_fg_ends_no_pause_and_the_job_keeps_the_keyboard() {
    let server = Server::start();
    let relay = Relay::to(server.port);
    server.write("job", "echo $$ >pid; read -r line; echo \"got $line\"");
    let terminal = Terminal::open(&server.over_tcp(relay.port));
    terminal.enter("pglock --ttl 12 1 sh job 2>said; echo status $?");
    let job = server.await_file("pid");
    pause_and_resume(
        &relay,
        || server.read("said"),
        || {
            terminal.press("C-z");
            terminal.await_text("Stopped");
            terminal.enter("fg; echo finally $?");
            until("fg", || {
                terminal.screen().matches("pglock --ttl").count() == 3
            });
            until("another STOP", || state(&job) == Some('T'));
        },
    );
    terminal.enter("it");
    terminal.await_text("got it");
    terminal.await_text("finally 0");
}

#[test]
#[ignore = "needs tmux"]
fn a_script_at_a_terminal_stays_in_the_foreground_and_a_prompt_is_only_told() {
    let server = Server::start();
    let relay = Relay::to(server.port);
    server.write(
        "script",
        &format!("{PGLOCK} --hold 1 2>said; gate job; read -r line; echo \"got $line\""),
    );
    let terminal = Terminal::open(&server.over_tcp(relay.port));
    terminal.enter("bash script");
    let job = server.await_file("job.in");
    pause_and_resume(
        &relay,
        || server.read("said"),
        || assert_eq!(state(&job), Some('T')),
    );
    server.open("job");
    terminal.enter("it");
    terminal.await_text("got it");
    assert!(!terminal.screen().contains("Stopped"));

    terminal.enter("pglock --hold --ttl 12 2 && echo status $?");
    terminal.await_text("status 0");
    relay.set_silent(true);
    terminal.await_text("this shell may not hold it");
    terminal.enter("expr 6 \\* 7000");
    terminal.await_text("42000");
}

#[test]
#[ignore = "needs pg_repack"]
fn pg_dump_and_pg_repack_finish() {
    let server = Server::with_repack();
    server.sql("CREATE EXTENSION pg_repack; CREATE TABLE t (id int PRIMARY KEY); INSERT INTO t SELECT generate_series(1, 1000)");
    let relay = Relay::to(server.port);
    for job in ["pg_dump -Fd -j2 -f dump", "pg_repack -d postgres -t t"] {
        let blocker = server.session("BEGIN; LOCK t");
        let holder = server.start(&format!("{PGLOCK} -h 127.0.0.1 -p {} 1 {job}", relay.port));
        server.await_sql("SELECT count(*) > 0 FROM pg_locks WHERE NOT granted", "t");
        pause_and_resume(&relay, || holder.stderr(), || drop(blocker));
        holder.finish().exits(0);
    }
    assert!(server.ok("pg_restore -f - dump").contains("\n1000\n"));
    assert_eq!(
        server.sql("SELECT count(*) FROM t UNION ALL SELECT count(*) FROM pg_trigger"),
        "1000\n0"
    );
}
