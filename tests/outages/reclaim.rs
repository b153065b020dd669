//! A holder's second connection, which looks for the lock while the first is silent or broken.

use crate::support::*;

const PGLOCKS: &str = "SELECT count(*) FROM pg_stat_activity WHERE application_name LIKE 'pglock%'";

#[test]
fn an_order_that_a_dropped_connection_carried_out_is_not_lost() {
    const HEARTBEAT: &str = "AS standby";
    const MESSAGE: &str = "pglock holds";
    const SESSIONS: &str = "client_port";
    let server = Server::start();
    let relay = Relay::to(server.port);
    let holder = server
        .over_tcp(relay.port)
        .hold("-q --keepalive 1 --tag-sessions 1", "job");
    server.await_sql(&format!("{PGLOCKS} AND query LIKE '%{MESSAGE}%'"), 1);
    relay.hold_back(HEARTBEAT);
    server.await_sql(PGLOCKS, 2);

    // The second connection takes the order to end the job's sessions.
    relay.hold_back(SESSIONS);
    holder.signal(SIGTERM);
    until("the order", || relay.is_holding_back(SESSIONS));
    // The first answers again, so the second is dropped, and only then finishes.
    relay.hold_back(MESSAGE);
    relay.pass(HEARTBEAT);
    until("the first connection", || relay.is_holding_back(MESSAGE));
    relay.pass(SESSIONS);
    server.await_sql(PGLOCKS, 1);
    relay.pass(MESSAGE);
    holder.finish().dies_of(SIGTERM);
    assert_eq!(server.advisory_locks(), 0);
}

#[test]
fn a_refused_login_is_tried_again_less_and_less_often() {
    let server = Server::start();
    server.sql("CREATE ROLE odd LOGIN");
    let options = "-U odd -d postgres --password-command 'echo >>tokens; echo token' 1";
    let holder = server.hold(options, "job");
    server.sql("ALTER ROLE odd NOLOGIN");
    server.revoke(1);
    let tokens = || server.read("tokens").lines().count();
    until("a refusal", || tokens() > 2);
    throughout(seconds(3), "few tokens", || tokens() < 15);
    server.sql("ALTER ROLE odd LOGIN");
    holder.finish().exits(75);
}

#[test]
fn a_shared_holder_that_cannot_read_the_locks_takes_that_for_no_revocation() {
    let server = Server::start();
    server.sql("CREATE ROLE odd LOGIN; REVOKE EXECUTE ON FUNCTION pg_lock_status FROM PUBLIC");
    let relay = Relay::to(server.port);
    let holder = server
        .over_tcp(relay.port)
        .hold("-U odd -d postgres --keepalive 1 -s 1", "job");
    relay.stall_open_connections(true);
    until("the second lock", || server.holders(1).lines().count() == 2);
    throughout(seconds(1), "the job", || holder.stderr().is_empty());
    relay.stall_open_connections(false);
    server.await_sql(PGLOCKS, 1);
    server.open("job");
    holder.finish().exits(0).is_silent();
}

#[test]
fn a_release_that_ends_the_old_backend_gives_no_warning() {
    let server = Server::start();
    let relay = Relay::to(server.port);
    let holder = server.over_tcp(relay.port).hold("--keepalive .2 1", "job");
    // The old connection gets no answer, but still hears of its backend's end.
    relay.hold_back("pglock holds");
    server.await_sql(PGLOCKS, 2);
    server.open("job");
    holder.finish().exits(0).is_silent();
    assert_eq!(server.advisory_locks(), 0);
}
