//! With `--survive`, the job runs on through an outage, and nothing overlaps.

use std::time::Instant;

use crate::support::process::Process;
use crate::support::*;

const SURVIVE: &str = "pglock --survive 3";

/// A holder whose job, once let through the gate, shows what a nested pglock gets.
fn start_holder(server: &Server, shell: &Shell, options: &str) -> Process {
    let show = "printenv PGLOCK_SLOT PGLOCK_TOKEN";
    let holder = shell.start(&format!(
        "{SURVIVE} --fence {options} 1 -c '{show}; gate job; pglock -n {options} 1 {show}; :'"
    ));
    server.await_file("job.in");
    holder
}

/// Each outage costs two lines, and the waiter does not start.
#[track_caller]
fn survives(server: &Server, shell: &Shell, options: &str, outages: &mut [&mut dyn FnMut()]) {
    let holder = start_holder(server, shell, options);
    let waiter = shell.start(&format!("{SURVIVE} 1 touch ran"));
    waiter.await_stderr("waiting");
    for (outage, count) in outages.iter_mut().zip(1..) {
        outage();
        until(&format!("return {count}"), || {
            holder.stderr().matches(" again").count() == count
        });
    }
    assert!(!server.has("ran"));
    server.open("job");
    let output = holder.finish().exits(0);
    let lines: Vec<&str> = output
        .stderr
        .lines()
        .filter(|line| !line.contains("starting in"))
        .collect();
    assert_eq!(lines.len(), 2 * outages.len(), "{output:?}");
    let (outer, nested) = output.stdout.split_at(output.stdout.len() / 2);
    assert!(outer == nested && !outer.is_empty(), "{output:?}");
    waiter.finish().exits(0);
}

#[test]
fn restarts_crashes_terminations_and_cuts() {
    std::thread::scope(|threads| {
        for options in ["", "--xact", "--slots 2"] {
            threads.spawn(move || {
                let server = Server::start();
                let relay = Relay::to(server.port);
                let outages: &mut [&mut dyn FnMut()] = &mut [
                    &mut || server.control("restart"),
                    &mut || server.control("restart -m immediate"),
                    &mut || drop(server.sql("SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE application_name ~ '^pglock (ba)?sh@'")),
                    &mut || relay.reset(true),
                    &mut || relay.reset(false),
                    &mut || relay.forget(),
                ];
                survives(&server, &server.over_tcp(relay.port), options, outages);
            });
        }
    });
}

#[test]
#[ignore = "needs PgBouncer"]
fn a_poolers_restart_and_a_forgetful_nat_before_it() {
    for options in ["", "--xact"] {
        let server = Server::start();
        let mut pooler = Pooler::start(&server, "transaction", 6);
        let relay = Relay::to(pooler.port);
        let shell = server.over_tcp(relay.port);
        survives(
            &server,
            &shell,
            options,
            &mut [&mut || pooler.restart(), &mut || relay.forget()],
        );
        until("no lock", || server.advisory_locks() == 0);
    }
}

#[test]
fn a_failover_by_host_list_or_by_address() {
    for by_list in [true, false] {
        let primary = Server::start();
        let standby = primary.standby();
        let relay = Relay::to(primary.port);
        let shell = if by_list {
            primary.host_list(&standby)
        } else {
            primary.over_tcp(relay.port)
        };
        let mut fail_over = || {
            relay.forget();
            primary.control("stop -m immediate");
            standby.control("promote");
            relay.retarget(standby.port);
        };
        survives(&primary, &shell, "", &mut [&mut fail_over]);
    }
}

#[test]
fn a_first_host_that_has_gone_silent_does_not_use_up_the_time() {
    let primary = Server::start();
    let relay = Relay::to(primary.port);
    let shell = primary
        .with("PGHOST", "127.0.0.1,127.0.0.1")
        .with("PGPORT", format!("{},{}", relay.port, primary.port));
    let mut holder = shell.hold("--survive 3 1", "job");
    relay.set_silent(true);
    holder.await_stderr(" again");
    assert!(holder.is_running());
}

#[test]
fn a_hold_and_its_nested_pglocks_even_in_the_middle_of_an_outage() {
    let server = Server::start();
    let script = server.start(&format!("set -e; {SURVIVE} --hold 1; gate one; pglock -n 1 touch nested; gate two; pglock -u 1; exit"));
    server.await_file("one.in");
    server.control("stop");
    server.open("one");
    script.await_stderr("trying again");
    server.control("start");
    server.await_file("two.in");
    assert!(server.has("nested") && server.is_busy("1"));
    server.open("two");
    script.finish().exits(0);
    assert_eq!(server.advisory_locks(), 0);
}

#[test]
fn the_start_waits_twice_as_long_and_says_why_but_a_clean_end_hands_over_at_once() {
    let server = Server::start();
    let began = Instant::now();
    let leader = server.hold("--leader --survive 1.5 1", "first");
    assert!(began.elapsed() >= seconds(3));
    let followers = ["second", "third"]
        .map(|name| server.queue(&format!("pglock -v --leader --survive 1.5 1 gate {name}")));
    leader.signal(SIGTERM);
    leader
        .finish()
        .dies_of(SIGTERM)
        .says("every contender needs --survive 1.5s");
    server.await_file("second.in");
    server.open("second");
    server.open("third");
    for follower in followers {
        follower.finish().exits(0).never_says("start delay");
    }
    assert_eq!(server.read("first.in").lines().count(), 1);
}

#[test]
fn a_holder_that_is_revoked_and_cut_off_is_dead_before_the_next_starts() {
    let server = Server::start();
    let relay = Relay::to(server.port);
    let holder = server
        .over_tcp(relay.port)
        .start("pglock --survive 2 1 stubborn A");
    server.await_file("log");
    relay.set_silent(true);
    server.revoke(1);
    server.ok("pglock -n --survive 2 1 -c 'echo B >>log; sleep .1'");
    holder
        .finish()
        .exits(75)
        .says("the outage has outlasted --survive 2s");
    assert_eq!(server.turns(), "A B");
}

#[test]
#[ignore = "needs PgBouncer"]
fn a_waiter_that_was_handed_nothing_waits_until_a_cut_off_holder_is_dead() {
    for pooled in [false, true] {
        let server = Server::start();
        let pooler = Pooler::start(&server, "transaction", 3);
        let shell: &Shell = if pooled { &pooler } else { &server };
        let relay = Relay::to(server.port);
        let holder = server
            .over_tcp(relay.port)
            .start("pglock --survive 2 1 stubborn A");
        server.await_file("log");
        let waiter = shell.start("pglock --survive 2 1 -c 'echo B >>log; sleep .1'");
        waiter.await_stderr("waiting");
        relay.set_silent(true);
        server.revoke(1);
        waiter.finish().exits(0);
        holder
            .finish()
            .exits(75)
            .says("the outage has outlasted --survive 2s");
        assert_eq!(server.turns(), "A B", "pooled: {pooled}");
    }
}

#[test]
fn a_key_that_is_not_given_back_stops_the_job() {
    let server = Server::start();
    let holder = server.hold("--survive 3 1", "job");
    let _blocked = server.start("(echo 'SELECT pg_advisory_lock(1);'; gate psql) | psql");
    server.await_sql("SELECT count(*) FROM pg_locks WHERE NOT granted", 1);
    server.revoke(1);
    holder
        .finish()
        .exits(75)
        .says("psql (backend")
        .says("does not give it back");
}

#[test]
fn what_cannot_be_made_sound_is_refused() {
    let shell = Shell::new();
    for (options, cause) in [
        ("--survive .5", "between 1s and 12 days"),
        ("--survive 1m --ttl 1m", "between 2m and 24 days"),
        ("--survive 3 --kill-after 2", "two thirds"),
        (
            "--survive 3 --server-queue --also 2",
            "cannot give another back",
        ),
    ] {
        shell
            .run(&format!("pglock {options} 1 true"))
            .exits(64)
            .says(cause);
    }
}
