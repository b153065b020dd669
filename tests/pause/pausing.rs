//! With no record and no option, a job is paused while its lock is in doubt.

use crate::support::pause::{GOES_ON, PAUSED, Scene};
use crate::support::process::state;
use crate::support::statements::{WORK, WORKING};
use crate::support::*;

/// It runs long enough for any other job to write in between.
const NEWCOMER: &str = "-n 1 -c 'echo B >>log; sleep .3; echo B >>log'";
#[test]
fn a_newcomer_runs_alone_and_the_job_cleans_up_once_the_key_is_back() {
    let job = "setsid sh work 2>/dev/null & wait";
    in_parallel(
        [
            "1",
            "--xact 1",
            "-s 1",
            "--slots 2 1",
            "2 --also 1",
            "--hold 1;",
        ],
        |options| {
            let scene = Scene::new(&format!("pglock {options} sh -c '{job}'; exit"));
            scene.relay.retarget(closed_port());
            scene.server.control("restart");
            scene.holder.await_stderr(PAUSED);
            scene.server.ok(&format!("pglock {NEWCOMER}"));
            assert_eq!(scene.server.turns(), "A B", "{options}");
            scene.reconnect();
            until("the clean-up", || scene.server.turns() == "A B clean-up");
            assert_eq!(
                scene.holder.finish().status,
                if options.contains("hold") { -15 } else { 75 }
            );
        },
    );
}

#[test]
fn the_clean_up_runs_under_the_lock_and_is_paused_in_turn() {
    let job = "trap 'exec stubborn C' TERM; while :; do echo A >>log; sleep .01; done";
    let scene = Scene::new(&format!("pglock --kill-after 20 1 -c \"{job}\""));
    scene.server.revoke(1);
    until("the clean-up", || scene.server.turns() == "A C");
    assert!(scene.server.is_busy("1"));
    scene.revoke();
    until("a second pause", || {
        scene.holder.stderr().matches(PAUSED).count() == 2
    });
    scene.assert_stands_still();
    scene.reconnect();
    scene.server.open("C");
    scene.holder.finish().exits(75);
}

#[test]
fn a_job_whose_key_another_client_keeps_never_runs_again_and_its_sql_is_ended() {
    in_parallel([false, true], |is_pglock| {
        let server = Server::start();
        let job = format!(
            "psql -h {} -p {} -c '{WORK}' & sh work",
            server.dir.display(),
            server.port
        );
        let scene = Scene::on(server, &format!("pglock --tag-sessions 1 -c \"{job}\""));
        scene.server.await_sql(WORKING, 1);
        scene.revoke();
        let _taker = if is_pglock {
            (Some(scene.server.hold("1", "taker")), None)
        } else {
            (
                None,
                Some(scene.server.session("SELECT pg_advisory_lock(1)")),
            )
        };
        let log = scene.server.read("log");
        scene.reconnect();
        scene
            .holder
            .finish()
            .exits(75)
            .says("will not run again")
            .says("sent KILL to the job, because another client has 1")
            .never_says(GOES_ON);
        assert_eq!(
            (scene.server.read("log"), scene.server.sql(WORKING)),
            (log, "0".into())
        );
    });
}

#[test]
fn a_waiter_far_away_that_only_gives_the_key_back_costs_no_clean_up() {
    let scene = Scene::new("pglock 1 sh work");
    let far = Relay::to(scene.server.port);
    let waiter = scene.server.queue_from(
        &scene.server.over_tcp(far.port),
        "pglock -v --lock-delay 3 1 true",
    );
    far.set_latency(seconds(1) / 2);
    scene.revoke();
    waiter.await_stderr("starting in");
    scene.reconnect();
    scene.holder.finish().exits(75).never_says("first");
    assert_eq!(scene.server.turns(), "A clean-up");
}

#[test]
fn at_the_defaults_a_stall_of_nine_seconds_pauses_nothing_and_a_hung_primary_overlaps_nothing() {
    let primary = Server::start();
    let standby = primary.standby();
    let scene = Scene::on(primary, "pglock 1 sh work");
    // The worst moment for a stall is just as a heartbeat is sent.
    scene.server.await_sql(
        "SELECT count(*) FROM pg_stat_activity WHERE query LIKE 'SELECT ''pglock%'",
        1,
    );
    scene.relay.hold_back("AS standby");
    until("a heartbeat", || scene.relay.is_holding_back("AS standby"));
    scene.relay.set_silent(true);
    throughout(seconds(9), "no pause", || scene.holder.stderr().is_empty());
    scene.relay.pass("AS standby");
    scene.relay.set_silent(false);
    throughout(seconds(2), "no pause", || scene.holder.stderr().is_empty());

    scene.relay.set_silent(true);
    throughout(seconds(17), "the hang", || {
        !scene.holder.stderr().contains("lost")
    });
    standby.control("promote");
    scene
        .server
        .over_tcp(standby.port)
        .ok(&format!("pglock {NEWCOMER}"));
    assert_eq!(scene.server.turns(), "A B");
    scene
        .holder
        .await_stderr("nothing has confirmed 1 in postgres@127.0.0.1");
}

#[test]
#[ignore = "needs PgBouncer"]
fn a_connection_that_a_nat_has_forgotten_pauses_nothing() {
    in_parallel([false, true], |is_pooled| {
        let server = Server::start();
        let pooler = Pooler::start(&server, "transaction", 4);
        let relay = Relay::to(if is_pooled { pooler.port } else { server.port });
        let holder = server.over_tcp(relay.port).hold("--ttl 12 1", "job");
        relay.forget();
        holder
            .finish()
            .exits(75)
            .says("no answer")
            .never_says(PAUSED);
    });
}

#[test]
fn a_job_that_is_cut_off_for_good_gets_term_before_kill() {
    let scene = Scene::new("pglock --ttl 6 1 sh work");
    scene.relay.set_silent(true);
    scene.holder.await_stderr(PAUSED);
    scene.assert_stands_still();
    scene.holder.finish().exits(75).says("still not confirmed");
    assert_eq!(scene.server.turns(), "A clean-up");
}

#[test]
fn signals_wait_until_the_job_goes_on() {
    let scene = Scene::new("pglock --ttl 24 1 sh work");
    scene.relay.set_silent(true);
    scene.holder.await_stderr(PAUSED);
    scene.holder.signal(SIGTERM);
    scene.holder.signal(SIGCONT);
    scene.holder.await_stderr("send it again to kill the job");
    scene.assert_stands_still();
    scene.relay.set_silent(false);
    scene.holder.finish().says("was never lost");
    assert_eq!(scene.server.turns(), "A clean-up");
}

#[test]
fn a_second_signal_kills_a_paused_job() {
    in_parallel([false, true], |is_lost| {
        // Its lease outlasts the test.
        let scene = Scene::on(Server::with_record(), "pglock --ttl 2m 1 sh work");
        if is_lost {
            scene.revoke();
        } else {
            scene.relay.set_silent(true);
            scene.holder.await_stderr(PAUSED);
        }
        scene.holder.signal(SIGINT);
        scene.holder.await_stderr("got SIGINT");
        scene.assert_stands_still();
        scene.holder.signal(SIGTERM);
        let status = if is_lost { 75 } else { -9 };
        scene
            .holder
            .finish()
            .exits(status)
            .says("sent KILL to the job, because pglock got a second signal");
        assert_eq!(scene.server.turns(), "A");
    });
}

#[test]
fn a_command_that_is_called_pglock_is_paused() {
    let server = Server::start();
    server.ok("mkdir bin; cp /bin/sh bin/pglock");
    let scene = Scene::on(server, "pglock 1 bin/pglock work");
    scene.revoke();
    scene.assert_stands_still();
}

#[test]
#[ignore = "needs Python"]
fn every_thread_of_a_script_is_paused() {
    let server = Server::start();
    let script = "import os, subprocess, threading, time
def work():
    while os.path.exists('alive'):
        print('A', file=open('log', 'a'))
        time.sleep(.01)
subprocess.run(['pglock', '--hold', '1'])
threading.Thread(target=work).start()
subprocess.run(['gate', 'job'])";
    server.write("script.py", script);
    let scene = Scene::on(
        server,
        "set -m; /usr/bin/python3 script.py; echo next >>log",
    );
    scene.server.await_file("job.in");
    scene.revoke();
    scene.assert_stands_still();
    assert_eq!(scene.server.turns(), "A");
}

#[test]
fn a_job_that_somebody_continues_is_stopped_again() {
    let scene = Scene::new("pglock 1 -c 'setsid sh work & wait'");
    let worker = scene.server.await_file("worker");
    scene.revoke();
    scene.server.ok(&format!("kill -CONT {worker}"));
    until("another STOP", || state(&worker) == Some('T'));
}

#[test]
fn nested_pglocks_wake_nothing_that_the_other_has_paused() {
    in_parallel(
        [
            "pglock 1 pglock -p $DIRECT 2",
            "pglock -p $DIRECT 2 pglock 1",
            "pglock --hold 1; pglock -p $DIRECT --hold 2;",
        ],
        |line| {
            let server = Server::start();
            let line = format!(
                "DIRECT={}; PGLOCK_OPTIONS=-v; export PGLOCK_OPTIONS; {line} sh work; exit",
                server.port
            );
            let scene = Scene::on(server, &line);
            scene.revoke();
            let log = scene.server.read("log");
            // The other pglock gets its key back at once, and wants the job to clean up.
            scene.server.revoke(2);
            scene.holder.await_stderr("took 2 in");
            scene.assert_stands_still();
            assert_eq!(scene.server.read("log"), log, "{line}");
            scene.reconnect();
            until("the clean-up", || scene.server.turns() == "A clean-up");
        },
    );
}

#[test]
fn a_nested_waiter_starts_nothing_during_the_pause() {
    let server = Server::start();
    let other = server.hold("2", "other");
    let line = format!(
        "pglock 1 -c 'echo >log; pglock -p {} 2 touch ran'",
        server.port
    );
    let scene = Scene::on(server, &line);
    scene.holder.await_stderr("waiting");
    scene.revoke();
    scene.server.open("other");
    other.finish().exits(0);
    throughout(seconds(1), "no start", || !scene.server.has("ran"));
}

#[test]
#[ignore = "needs namespaces"]
fn with_no_proc_the_commands_group_is_paused() {
    let server = Server::start();
    server.write("hide", "mount -t tmpfs none /proc && exec \"$@\"");
    let scene = Scene::on(
        server,
        "unshare --user --map-root-user --mount sh hide pglock 1 -c 'sh work & wait'",
    );
    scene.relay.retarget(closed_port());
    scene.server.revoke(1);
    scene
        .holder
        .await_stderr("without /proc (others may run on)");
    scene.assert_stands_still();
    scene.reconnect();
    scene.holder.finish().exits(75).never_says(PAUSED);
    assert_eq!(scene.server.turns(), "A clean-up");
}

#[test]
fn survive_pauses_nothing() {
    let scene = Scene::on(Server::with_record(), "pglock --survive 1m 1 sh work");
    scene.server.control("stop");
    scene.holder.await_stderr("the job runs on");
    let log = scene.server.read("log");
    until("more work", || {
        scene.server.read("log").len() > log.len() + 20
    });
    assert!(!scene.holder.stderr().contains(PAUSED));
}
