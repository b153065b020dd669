//! A link with a long round trip is no fault.

use std::time::Duration;

use crate::support::statements::{WORK, WORKING};
use crate::support::*;

fn distant(server: &Server, round_trip: u64) -> (Relay, Shell) {
    let relay = Relay::to(server.port);
    relay.set_latency(Duration::from_millis(round_trip));
    let shell = server.over_tcp(relay.port);
    (relay, shell)
}

#[test]
fn a_healthy_job_runs_on_and_shows_its_message() {
    let server = Server::start();
    let (_relay, shell) = distant(&server, 300);
    let holders = ["--ttl 2 1", "--ttl 2 --xact 2", "--survive 2 3"].map(|options| {
        let name = options.replace(' ', "");
        (
            shell.start(&format!("pglock -m hello {options} gate ./{name}")),
            name,
        )
    });
    // At a ttl of 2 s, two of these round trips and a brief stall are enough for a pause.
    let never_paused = shell.hold("--ttl 3 4", "never-paused");
    for (_, name) in &holders {
        server.await_file(&format!("{name}.in"));
    }
    until("the message", || {
        server.ok("pglock --list 1").contains("hello")
    });
    throughout(seconds(5), "no loss", || {
        holders
            .iter()
            .all(|(it, _)| !it.stderr().contains("pglock: lost"))
    });
    for (holder, name) in holders {
        server.open(&name);
        holder.finish().exits(0);
    }
    server.open("never-paused");
    never_paused.finish().exits(0).is_silent();
}

#[test]
fn a_server_that_is_answering_gets_to_finish_one_try() {
    let server = Server::start();
    let (_relay, shell) = distant(&server, 600);
    let _holder = server.hold("1", "job");
    let tries = ["-w 1 1", "-w .1 1", "-w .1 2", "-w .1 --fence --slots 2 3"]
        .map(|it| shell.start(&format!("pglock {it} true")));
    assert_eq!(tries.map(|it| it.finish().status), [1, 1, 0, 0]);
}

#[test]
fn ending_many_sessions_starves_no_heartbeat() {
    let server = Server::start();
    let (_relay, shell) = distant(&server, 300);
    for revokes in [false, true] {
        let job = format!(
            "for n in $(seq 50); do psql -p {} -c '{WORK}' & done; wait",
            server.port
        );
        let holder = shell
            .with("JOB", job)
            .start("pglock --ttl 4 --tag-sessions 1 -c \"$JOB\"");
        server.await_sql(WORKING, 50);
        if revokes {
            server.revoke(1)
        } else {
            holder.signal(SIGTERM)
        }
        holder
            .finish()
            .exits(if revokes { 75 } else { -15 })
            .never_says("may still run");
        assert_eq!(server.sql(WORKING), "0");
    }
}
