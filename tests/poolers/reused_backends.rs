//! Behind a pooler that rolls back and reuses a dead client's backend, nothing of pglock's stays there.

use crate::support::cancels::holder_keeps_its_lock;
use crate::support::process::Process;
use crate::support::*;

const OPTIONS: [&str; 8] = [
    "1",
    "-s 1",
    "--slots 2 1",
    "--also 2 1",
    "--fence 1",
    "--survive 2 1",
    "--xact 1",
    "--server-queue --once a 1",
];

fn kill_both(pglock: &Process) {
    pglock.signal(SIGSTOP);
    pglock.signal_monitor(SIGKILL);
    pglock.signal(SIGKILL);
}

/// Waits until the pool's backends have no lock, no transaction and no setting of pglock's.
#[track_caller]
fn await_clean_pool(server: &Server, pooler: &ReusingPooler) {
    let pooled = "SELECT count(*) > 0, bool_and(state = 'idle' AND application_name !~ 'pglock')
                  FROM pg_stat_activity WHERE client_port > 0";
    server.await_sql(pooled, "t|t");
    assert_eq!(server.advisory_locks(), 0);
    let settings =
        "SELECT name FROM pg_settings WHERE setting NOT IN ('', reset_val) AND source = 'session'";
    assert_eq!(
        server
            .over_tcp(pooler.port)
            .ok(&format!("psql -Atc \"{settings}\"")),
        ""
    );
}

#[test]
fn after_a_kill_of_everything() {
    in_parallel(OPTIONS, |options| {
        let server = Server::with_record();
        let pooler = ReusingPooler::to(server.port);
        let shell = server.over_tcp(pooler.port);
        let holder = shell.hold(options, "job");
        // It has renewed the transaction, and has its timestamps.
        server.await_sql(
            "SELECT count(*) FROM pg_stat_activity WHERE query LIKE 'SELECT ''pglock holds%'",
            1,
        );
        assert!(server.is_busy("1") && shell.is_busy("1"), "{options}");
        kill_both(&holder);
        await_clean_pool(&server, &pooler);
    });
}

#[test]
fn after_a_reset_that_follows_any_of_the_first_messages() {
    in_parallel(OPTIONS, |options| {
        let server = Server::with_record();
        let pooler = ReusingPooler::to(server.port);
        for messages in 1..10 {
            let relay = Relay::to(pooler.port);
            relay.go_silent_after(messages);
            let pglock = server
                .over_tcp(relay.port)
                .start(&format!("pglock {options} gate job"));
            until("the silence", || relay.queries() > messages as usize);
            kill_both(&pglock);
            relay.reset(true);
            await_clean_pool(&server, &pooler);
            server.sql("TRUNCATE pglock.runs");
        }
    });
}

#[test]
fn after_a_reset_and_after_a_reclaim() {
    in_parallel(OPTIONS, |options| {
        let server = Server::with_record();
        let pooler = ReusingPooler::to(server.port);
        let relay = Relay::to(pooler.port);
        let holder = server.over_tcp(relay.port).hold(options, "job");
        relay.reset(true);
        if options.contains("--survive") {
            holder.await_stderr(" again");
            throughout(seconds(2), "the lock", || !server.holders(1).is_empty());
            kill_both(&holder);
        } else {
            holder.finish().exits(75);
        }
        await_clean_pool(&server, &pooler);
    });
}

#[test]
fn a_reclaim_that_gets_one_key_of_two_keeps_neither() {
    let server = Server::with_record();
    let pooler = ReusingPooler::to(server.port);
    let relay = Relay::to(pooler.port);
    let holder = server
        .over_tcp(relay.port)
        .start("pglock --survive 1m --kill-after 20 --also 2 1 stubborn A");
    until("the job", || server.turns() == "A");
    let _blocked = server.start("psql -c 'SELECT pg_advisory_lock(2)' -c 'SELECT pg_sleep(600)'");
    server.await_sql("SELECT count(*) FROM pg_locks WHERE NOT granted", 1);
    relay.reset(true);
    holder.await_stderr("first");
    server.session("SET lock_timeout = '10s'; SELECT pg_advisory_lock(1)");
}

#[test]
fn after_a_kill_of_an_evictor() {
    let server = Server::start();
    let pooler = ReusingPooler::to(server.port);
    let holder = server.start("pglock --ttl 1h 1 stubborn A");
    until("the job", || server.turns() == "A");
    let evictor = server.over_tcp(pooler.port).start("pglock --evict 1");
    holder.await_stderr("evicted");
    evictor.signal(SIGKILL);
    server.open("A");
    holder.finish().exits(75);
    await_clean_pool(&server, &pooler);
}

#[test]
fn a_cancel_leaves_no_gap_and_no_lock() {
    in_parallel(["1", "-s 1", "--slots 2 --also 2 1"], |options| {
        let server = Server::with_record();
        let pooler = ReusingPooler::to(server.port);
        holder_keeps_its_lock(&server, pooler.port, options);
    });
}

#[test]
fn a_lock_that_an_older_pglock_left_is_not_taken_for_an_outer_pglocks() {
    let server = Server::start();
    let pooler = ReusingPooler::to(server.port);
    let shell = server.over_tcp(pooler.port);
    shell.ok("psql -c 'SELECT pg_advisory_lock(1)'");
    shell
        .run("pglock -w 3 1 true")
        .exits(1)
        .says("another client left it")
        .never_says("runs under");
}
