//! Between two of a pooled holder's transactions, its backend has the lock but not its name.

use postgres::Client;

use crate::support::process::{Output, Process};
use crate::support::*;

/// A heartbeat's statements up to its commit.
const UP_TO_COMMIT: usize = 4;
const CHAIN: &str = "COMMIT AND CHAIN";
/// After a cancel there, these two messages put things right.
const RECOVERY: [&str; 2] = ["ROLLBACK TO kept; SELECT", "ROLLBACK AND CHAIN"];
const BLOCK: &str = "SELECT pg_advisory_xact_lock(99)";
const POLL: &str = "AS shows_message";
const LOCKS: &str = "AS shared, granted";
const ACTIVITY: &str = "AS client";

fn await_backend(server: &Server, condition: &str) {
    server.await_sql(
        &format!("SELECT count(*) FROM pg_stat_activity WHERE {condition}"),
        1,
    );
}

/// Returns once the holder has taken its timestamps, and sends only heartbeats.
fn hold(server: &Server, relay: &Relay, options: &str) -> Process {
    let options = format!("--ttl 1h --keepalive 50ms {options}");
    let holder = server.over_tcp(relay.port).hold(&options, "job");
    await_backend(server, "query ~ '^SELECT .pglock holds'");
    holder
}

/// The link stalls before this message of the recovery.
fn hold_and_cancel(server: &Server, relay: &Relay, message: &'static str) -> Process {
    let holder = hold(server, relay, "1");
    relay.hold_back(message);
    relay.cancel_within(CHAIN, UP_TO_COMMIT);
    until("the recovery", || relay.is_holding_back(message));
    await_backend(server, "state ~ 'aborted' AND application_name = ''");
    holder
}

/// Waits until the holder has looked for its backend twice, on a new connection.
fn await_polls(relay: &Relay) {
    for _ in 0..3 {
        relay.hold_back(POLL);
        until("a poll", || relay.is_holding_back(POLL));
        relay.pass(POLL);
    }
}

fn job_outlasts_a_slow_renewal(server: &Server, port: u16, options: &str) {
    let relay = Relay::to(port);
    let holder = hold(server, &relay, options);
    let obstacle = server.session("SELECT pg_advisory_lock(99)");
    relay.insert_within(CHAIN, UP_TO_COMMIT, BLOCK);
    await_backend(server, "wait_event = 'advisory' AND application_name = ''");
    await_polls(&relay);
    drop(obstacle);
    server.open("job");
    holder.finish().exits(0).is_silent();
}

#[test]
fn a_slow_renewal_is_no_revocation() {
    in_parallel(["1", "-s 1", "--slots 2 --also 2 1"], |options| {
        let server = Server::with_record();
        let pooler = ReusingPooler::to(server.port);
        job_outlasts_a_slow_renewal(&server, pooler.port, options);
    });
}

#[test]
#[ignore = "needs PgBouncer"]
fn nor_is_it_behind_pgbouncer() {
    let server = Server::start();
    let pooler = Pooler::start(&server, "transaction", 5);
    job_outlasts_a_slow_renewal(&server, pooler.port, "1");
}

#[test]
fn nor_is_a_cancelled_one_on_a_link_that_stalls() {
    in_parallel(RECOVERY, |message| {
        let server = Server::with_record();
        let pooler = ReusingPooler::to(server.port);
        let relay = Relay::to(pooler.port);
        let holder = hold_and_cancel(&server, &relay, message);
        await_polls(&relay);
        relay.pass(message);
        server.open("job");
        holder.finish().exits(0).is_silent();
        server.await_sql("SELECT count(*) FROM pg_locks WHERE objid = 1", 0);
    });
}

#[test]
fn nor_is_a_slow_recovery_from_the_cancel() {
    let server = Server::start();
    let relay = Relay::to(ReusingPooler::to(server.port).port);
    let holder = hold_and_cancel(&server, &relay, RECOVERY[0]);
    let obstacle = server.session("SELECT pg_advisory_lock(99)");
    relay.insert_within(RECOVERY[1], 2, BLOCK);
    relay.pass(RECOVERY[0]);
    await_backend(&server, "wait_event = 'advisory' AND application_name = ''");
    await_polls(&relay);
    drop(obstacle);
    server.open("job");
    holder.finish().exits(0).is_silent();
}

#[test]
fn once_the_job_has_ended_a_stalled_renewal_is_not_waited_for() {
    let server = Server::start();
    let relay = Relay::to(ReusingPooler::to(server.port).port);
    let holder = hold_and_cancel(&server, &relay, RECOVERY[0]);
    await_polls(&relay);
    server.open("job");
    let backend = server.holders(1);
    holder.finish().says(&format!("backend {backend}"));
}

#[test]
fn a_lock_that_is_left_on_an_idle_backend_is_no_renewal() {
    let server = Server::with_settings("log_statement = all");
    let relay = Relay::to(ReusingPooler::to(server.port).port);
    let holder = hold_and_cancel(&server, &relay, RECOVERY[0]);
    let backend = server.holders(1);
    holder.signal(SIGKILL);
    drop(relay);
    server.open("job");
    await_backend(&server, &format!("pid = {backend} AND state = 'idle'"));
    assert_eq!(server.holders(1), backend);
    let reads = || server.log().matches(LOCKS).count();
    let before = reads();
    server.run("pglock --check 1").exits(1);
    assert_eq!(reads(), before + 1);
}

#[test]
fn another_program_that_gets_the_backend_and_the_key_is_noticed_at_once() {
    let server = Server::start();
    let pooler = ReusingPooler::to(server.port);
    let relay = Relay::to(pooler.port);
    let holder = hold(&server, &relay, "1");
    let backend = server.holders(1);
    // The holder's search must not get the backend first.
    relay.retarget(server.reserve_port());
    relay.reset_for_server();
    await_backend(&server, &format!("pid = {backend} AND state = 'idle'"));
    let sql = "ROLLBACK AND CHAIN; SELECT pg_advisory_xact_lock(1), pg_sleep(600)";
    let _other = server
        .over_tcp(pooler.port)
        .start(&format!("psql -c BEGIN -c '{sql}'"));
    until("the other program's lock", || server.holders(1) == backend);
    relay.retarget(pooler.port);
    holder.finish().exits(75);
    assert_eq!(server.holders(1), backend);
}

/// Has `line` look at the locks while the holder behind `link` is renewing, which that then finishes.
fn run_during_a_renewal(server: &Server, link: &Relay, line: &str, obstacle: Client) -> Output {
    await_backend(server, "wait_event = 'advisory' AND application_name = ''");
    link.set_silent(true);
    let relay = Relay::to(server.port);
    relay.hold_back(ACTIVITY);
    let observer = server.over_tcp(relay.port).start(line);
    until("the first look", || relay.is_holding_back(ACTIVITY));
    relay.hold_back(LOCKS);
    relay.pass(ACTIVITY);
    until("the second look", || relay.is_holding_back(LOCKS));
    drop(obstacle);
    await_backend(server, "application_name ~ '^pglock gate'");
    relay.pass(LOCKS);
    observer.finish()
}

#[test]
fn another_role_does_not_take_a_renewing_holder_for_gone() {
    let server = Server::with_record();
    server.sql(
        "CREATE ROLE watcher LOGIN; GRANT USAGE ON SCHEMA pglock TO watcher;
         GRANT SELECT ON ALL TABLES IN SCHEMA pglock TO watcher",
    );
    let link = Relay::to(ReusingPooler::to(server.port).port);
    let _holder = server.over_tcp(link.port).hold("--ttl 1h 1", "job");
    await_backend(&server, "query ~ '^SELECT .pglock holds'");
    let obstacle = server.session("SELECT pg_advisory_lock(99)");
    link.insert_within(CHAIN, UP_TO_COMMIT, BLOCK);
    let line = "env PGUSER=watcher pglock -d postgres --status";
    let status = run_during_a_renewal(&server, &link, line, obstacle).exits(0);
    assert!(status.stdout.contains("running"), "{}", status.stdout);
}

#[test]
fn a_holder_is_a_pglock_in_its_first_renewal_before_it_has_a_timestamp() {
    let server = Server::start();
    let link = Relay::to(ReusingPooler::to(server.port).port);
    let obstacle = server.session("SELECT pg_advisory_lock(99)");
    link.insert_within(CHAIN, UP_TO_COMMIT, BLOCK);
    let _holder = server.over_tcp(link.port).start("pglock 1 gate job");
    run_during_a_renewal(&server, &link, "pglock --check 1", obstacle).says("gate");
}

#[test]
fn a_renewal_that_never_ends_does_not_hold_up_a_listing() {
    let server = Server::start();
    let link = Relay::to(ReusingPooler::to(server.port).port);
    let _holder = hold(&server, &link, "1");
    let _obstacle = server.session("SELECT pg_advisory_lock(99)");
    link.insert_within(CHAIN, UP_TO_COMMIT, BLOCK);
    await_backend(&server, "wait_event = 'advisory' AND application_name = ''");
    assert!(server.ok("pglock --list 1").contains("held"));
}
