//! Somebody's `pg_cancel_backend` hits a statement of the holder's, at every point of its message.

use crate::support::cancels::{CANCELLED, await_cancel, holder_keeps_its_lock};
use crate::support::*;

#[test]
fn a_direct_holder_keeps_its_lock() {
    in_parallel(["1", "--xact 1"], |options| {
        let server = Server::with_record();
        holder_keeps_its_lock(&server, server.port, options);
    });
}

#[test]
#[ignore = "needs PgBouncer"]
fn a_pooled_holder_keeps_its_lock() {
    in_parallel(["1", "--xact -s 1"], |options| {
        let server = Server::with_record();
        let pooler = Pooler::start(&server, "transaction", 4);
        holder_keeps_its_lock(&server, pooler.port, options);
    });
}

#[test]
fn the_first_heartbeat_and_the_release_are_tried_again() {
    let server = Server::start();
    let relay = Relay::to(server.port);
    relay.cancel_within("SET default_transaction_isolation", 4);
    let holder = server.over_tcp(relay.port).hold("1", "job");
    await_cancel(&relay);
    relay.cancel_within("pg_notify", 4);
    server.open("job");
    holder.finish().exits(0).is_silent();
    assert_eq!(server.log().matches(CANCELLED).count(), 2);
}
