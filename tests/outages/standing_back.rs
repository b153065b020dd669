//! Who stands back for a holder that has lost its lock, and what a holder under `--survive`
//! outlasts.

use std::time::Duration;

use crate::support::process::Process;
use crate::support::statements::{WORK, WORKING};
use crate::support::*;

const BLOCKED: &str = "SELECT count(*) FROM pg_locks WHERE NOT granted";

/// A link on which a login and the first try take about half a second.
fn slow_to_return(server: &Server) -> (Relay, Shell) {
    let relay = Relay::to(server.port);
    relay.set_latency(Duration::from_millis(250));
    let shell = server.over_tcp(relay.port).with("PGSSLMODE", "disable");
    (relay, shell)
}

fn blocked_psql(server: &Server) -> Process {
    let blocked = server.start("psql -c 'SELECT pg_advisory_lock(1)' -c '\\! touch ran'");
    server.await_sql(BLOCKED, 1);
    blocked
}

#[test]
fn every_slot_waiter_stands_back_for_revoked_holders() {
    let server = Server::start();
    let (_relay, shell) = slow_to_return(&server);
    let log = "echo $0 >>log$PGLOCK_SLOT";
    let holders = ["A", "B"].map(|name| {
        let job =
            format!("trap '' TERM; echo >$0.in; while [ -e alive ]; do {log}; sleep .01; done");
        let holder = shell.with("JOB", job).start(&format!(
            "pglock --kill-after 2.5 --slots 2 1 sh -c \"$JOB\" {name}"
        ));
        server.await_file(&format!("{name}.in"));
        holder
    });
    let waiters =
        [(); 2].map(|()| server.queue(&format!("pglock --slots 2 1 sh -c '{log}; sleep .1' next")));
    for waiter in &waiters {
        waiter.await_stderr("waiting");
    }
    server.sql(&format!(
        "SELECT pg_terminate_backend(pid) FROM unnest('{{{}}}'::int[]) pid",
        server.holders(1).replace('\n', ",")
    ));
    for waiter in waiters {
        waiter.finish().exits(0);
    }
    for holder in holders {
        holder.finish().exits(75);
    }
    for log in ["log1", "log2"].map(|name| server.read(name)) {
        assert!(
            log.lines()
                .skip_while(|line| *line != "next")
                .all(|line| line == "next"),
            "{log}"
        );
    }
}

#[test]
fn the_second_in_line_stands_back_when_the_first_leaves_and_so_does_one_behind_shared_holders() {
    for is_shared in [false, true] {
        let server = Server::start();
        let (_relay, shell) = slow_to_return(&server);
        let holder = shell.start(&format!(
            "pglock --kill-after 2.5 {} 1 stubborn A",
            if is_shared { "-s" } else { "" }
        ));
        server.await_file("log");
        let revoked = server.holders(1);
        let other = if is_shared {
            server.hold("-s 1", "other")
        } else {
            server.queue("pglock -v 1 true")
        };
        let next = server.queue("pglock 1 -c 'echo B >>log; sleep .1'");
        next.await_stderr("waiting");
        server.sql(&format!("SELECT pg_terminate_backend({revoked})"));
        if !is_shared {
            other.await_stderr("starting in");
        }
        other.signal(SIGTERM);
        next.finish().exits(0);
        holder.finish().exits(75);
        assert_eq!(server.turns(), "A B", "shared: {is_shared}");
    }
}

#[test]
#[ignore = "needs faketime"]
fn a_hand_over_that_arrives_late_is_not_accepted_whatever_the_servers_clock_says() {
    let server = Server::with_false_clock();
    let relay = Relay::to(server.port);
    let first = server.hold("--survive 1 1", "first");
    let late = server.queue_from(
        &server.over_tcp(relay.port),
        "pglock -v --survive 1 --ttl 1m 1 true",
    );
    late.await_stderr("waiting");
    relay.set_silent(true);
    let released_at = std::time::Instant::now();
    server.open("first");
    first.finish().exits(0);
    server.ok("pglock --survive 1 1 true");
    server.set_clock(0.3 - released_at.elapsed().as_secs_f64());
    let heard_at = std::time::Instant::now();
    relay.set_silent(false);
    late.finish().exits(0).says("starting in");
    assert!(heard_at.elapsed() >= seconds(2), "no start delay");
}

#[test]
fn every_clean_end_is_handed_over_also_to_the_servers_queue() {
    std::thread::scope(|threads| {
        for options in ["", "--server-queue", "--xact"] {
            threads.spawn(move || {
                let server = Server::start();
                // With no hand-over, each would take four seconds. The first has to.
                let line = |name: u32| format!("pglock --survive 2 {options} 1 gate {name}");
                let mut holder = server.start(&line(0));
                for round in 0..12 {
                    server.await_file(&format!("{round}.in"));
                    let next = server.queue(&line(round + 1));
                    // It listens only after it has drawn its ticket.
                    let has_gone_on = format!(
                        "SELECT query !~ 'AS line' FROM pg_stat_activity WHERE application_name ~ ':{}( |$)'",
                        next.pid()
                    );
                    server.await_sql(&has_gone_on, "t");
                    server.open(&round.to_string());
                    let output = std::mem::replace(&mut holder, next).finish().exits(0);
                    assert_eq!(
                        output.stderr.contains("start delay"),
                        round == 0,
                        "{output:?}"
                    );
                }
            });
        }
    });
}

#[test]
fn sessions_that_appear_during_the_delay_are_ended_too() {
    let server = Server::start();
    let tag = server.ok("pglock --tag-sessions 1 printenv PGAPPNAME");
    let next = server
        .with("SQL", WORKING)
        .start("pglock -v --tag-sessions --lock-delay 3 1 psql -Atc \"$SQL\"");
    next.await_stderr("starting in");
    let _late = server
        .with("PGAPPNAME", tag)
        .start(&format!("psql -c '{WORK}'"));
    assert_eq!(next.finish().exits(0).says("ended 1 session").stdout, "0\n");
}

#[test]
fn a_third_level_of_nesting_runs_after_the_outermost_has_reconnected() {
    let server = Server::start();
    let shell = server.with("PGLOCK_OPTIONS", "--survive 2");
    let holder = shell.start("pglock 1 pglock 1 -c 'gate job; pglock -n 1 touch ran'");
    server.await_file("job.in");
    server.revoke(1);
    holder.await_stderr(" again");
    server.open("job");
    holder.finish().exits(0);
    assert!(server.has("ran"));
}

#[test]
fn a_stall_within_the_time_hands_the_key_to_no_blocked_client() {
    let server = Server::start();
    let relay = Relay::to(server.port);
    let holder = server.over_tcp(relay.port).hold("--survive 4 1", "job");
    let (backend, blocked) = (server.holders(1), blocked_psql(&server));
    relay.stall_open_connections(true);
    until("a second connection", || {
        server.advisory_locks() > 2 && holder.stderr().contains("reconnect")
    });
    throughout(seconds(1), "the old backend", || {
        server.holders(1) == backend
    });
    relay.stall_open_connections(false);
    holder.await_stderr(" again");
    assert!(!server.has("ran"));
    server.open("job");
    holder.finish().exits(0);
    blocked.finish().exits(0);
}

#[test]
#[ignore = "needs faketime"]
fn the_old_backend_is_recognised_after_a_step_of_the_servers_clock() {
    let server = Server::with_false_clock();
    let relay = Relay::to(server.port);
    let holder = server
        .over_tcp(relay.port)
        .hold("--survive 2 --ttl 1h 1", "job");
    for (offset, count) in [(-100.0, 1), (100.0, 2)] {
        server.await_sql(
            "SELECT count(*) FROM pg_stat_activity WHERE query = 'SELECT ''pglock holds 1'''",
            1,
        );
        server.set_clock(offset);
        relay.reset(false);
        until("the return", || {
            holder.stderr().matches(" again").count() == count
        });
    }
    server.open("job");
    holder.finish().exits(0);
}

#[test]
fn a_contender_that_is_slow_to_give_the_key_back_stops_no_job() {
    let server = Server::with_settings("synchronous_standby_names = 'absent'");
    let [near, far] = [(); 2].map(|()| Relay::to(server.port));
    let holder = server.over_tcp(near.port).hold("--survive 5 1", "job");
    let follower = server.queue_from(
        &server.over_tcp(far.port),
        "pglock -v --leader --fence --survive 5 1 touch ran",
    );
    near.set_silent(true);
    server.revoke(1);
    follower.await_stderr("starting in");
    far.set_silent(true);
    near.set_silent(false);
    throughout(seconds(3), "the job", || {
        !holder.stderr().contains("stopping")
    });
    far.set_silent(false);
    holder.await_stderr(" again");
    server.open("job");
    holder.finish().exits(0);
}

#[test]
fn a_shared_holder_gets_past_a_pglock_in_the_servers_queue() {
    let server = Server::start();
    let holder = server.hold("--survive 2 -s 1", "job");
    let backend = server.holders(1);
    let _other = server.hold("-s 1", "other");
    let waiter = server.queue("pglock --survive 2 --server-queue 1 touch ran");
    server.sql(&format!("SELECT pg_terminate_backend({backend})"));
    holder.await_stderr(" again");
    server.await_sql(BLOCKED, 1);
    server.open("job");
    server.open("other");
    holder.finish().exits(0);
    waiter.finish().exits(0);
}

#[test]
fn a_restart_during_the_delay_skips_no_tick() {
    let server = Server::start();
    let run = server.start("pglock -v -n --survive 1.5 1 touch ran");
    run.await_stderr("starting in");
    server.control("restart");
    run.finish().exits(0).says("trying again");
    assert!(server.has("ran"));
}

#[test]
fn holder_and_waiter_leave_a_primary_that_hangs_for_the_promoted_standby() {
    let primary = Server::start();
    let (standby, relay) = (primary.standby(), Relay::to(primary.port));
    let list = primary
        .host_list(&standby)
        .with("PGPORT", format!("{},{}", relay.port, standby.port));
    let list = list
        .with("PGLOCK_OPTIONS", "--ttl 1h --keepalive 1 --kill-after .1")
        .with("PGCONNECT_TIMEOUT", 2);
    let holder = list.start("pglock 1 stubborn A");
    primary.await_file("log");
    let waiter = primary.queue_from(&list, "pglock 1 -c 'echo B >>log; sleep .1'");
    relay.set_silent(true);
    standby.control("promote");
    holder
        .finish()
        .exits(75)
        .says("another server is the primary now");
    waiter.finish().exits(0);
    assert_eq!(primary.turns(), "A B");
}
