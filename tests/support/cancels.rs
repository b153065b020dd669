//! Cancelling a holder's statements, one after another.

use super::{Relay, Server, until};

pub const CANCELLED: &str = "canceling statement due to user request";

/// Returns how many statements the cancelled query had.
pub fn await_cancel(relay: &Relay) -> usize {
    until("the query to cancel", || {
        relay.cancelled_statements().is_some()
    });
    relay.cancelled_statements().unwrap()
}

/// `port` leads to the server. Another client is blocked on the key all the while.
pub fn holder_keeps_its_lock(server: &Server, port: u16, options: &str) {
    let relay = Relay::to(port);
    let options = format!("-q --ttl 8 --keepalive 20ms {options}");
    let holder = server.over_tcp(relay.port).hold(&options, "job");
    let blocked = server.start("psql -c 'SELECT pg_advisory_lock(1)'");
    server.await_sql("SELECT count(*) FROM pg_locks WHERE NOT granted", 1);
    let backend = server.holders(1);

    for text in ["AS standby", "AS evicted", "pglock holds", "INSERT INTO"] {
        let (mut position, mut statements) = (0, 1);
        while position < statements {
            let cancels = server.log().matches(CANCELLED).count();
            relay.cancel_within(text, position);
            if text == "INSERT INTO" {
                until("the row", || {
                    !server.sql("DELETE FROM pglock.runs RETURNING 1").is_empty()
                });
            }
            statements = await_cancel(&relay);
            until("the cancel", || {
                server.log().matches(CANCELLED).count() > cancels
            });
            let queries = relay.queries();
            until("more heartbeats", || relay.queries() > queries + 4);
            assert_eq!(
                server.holders(1),
                backend,
                "{options}: {text} at {position}"
            );
            position += 1;
        }
    }
    assert_eq!(holder.stderr(), "", "{options}");

    // Nor does an error in a write free it.
    server.sql("ALTER TABLE pglock.runs ADD CHECK (false) NOT VALID; DELETE FROM pglock.runs");
    until("two failed writes", || {
        server.log().matches("violates check").count() > 1
    });
    assert_eq!(server.holders(1), backend, "{options}");

    // The server still frees the lock of a holder that goes silent.
    relay.set_silent(true);
    blocked.finish().exits(0);
    server.await_sql(
        "SELECT count(*) FROM pg_locks WHERE locktype = 'advisory'",
        0,
    );
}
