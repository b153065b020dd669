//! Standbys, restarts and promotions.

use std::io::{Read, Write};
use std::net::TcpListener;

use crate::support::*;

fn both(first: &Server, second: &Server) -> Shell {
    first
        .with("PGHOST", "127.0.0.1,127.0.0.1")
        .with("PGPORT", format!("{},{}", first.port, second.port))
}

#[test]
fn a_standby_is_skipped_in_a_list_and_refused_alone() {
    let primary = Server::start();
    let standby = primary.standby();
    standby.run("pglock 1 touch ran").exits(69).says("is a standby");
    standby.run("pglock --list").exits(69).says("is a standby");
    let list = both(&standby, &primary);
    list.run("PGTARGETSESSIONATTRS=standby pglock 1 touch ran").exits(69);
    assert!(!standby.has("ran"));
    let _holder = list.with("PGTARGETSESSIONATTRS", "prefer-standby").hold("1", "job");
    assert!(primary.is_busy("1"));
    until("no lock on the standby", || standby.advisory_locks() == 0);
}

#[test]
fn a_restart_stops_the_holder_and_the_waiter_reconnects() {
    let server = Server::start();
    let holder = server.hold("1", "job");
    let waiter = server.queue("pglock -w 1m --lock-delay .5 1 true");
    server.control("restart");
    holder.finish().exits(75).says("lost 1 in postgres@");
    waiter.finish().exits(0).says("trying again");
}

#[test]
fn a_waiter_finds_the_promoted_server() {
    let primary = Server::start();
    let standby = primary.standby();
    let list = both(&primary, &standby);
    let holder = list.hold("1", "old");
    let waiter = primary.queue_from(&list, "pglock 1 gate new");
    primary.control("stop -m immediate");
    holder.finish().exits(75);
    waiter.await_stderr("is a standby");
    standby.control("promote");
    primary.await_file("new.in");
    assert!(standby.is_busy("1"));
}

#[test]
fn an_outage_is_never_reported_as_busy() {
    let server = Server::start();
    let _holder = server.hold("1", "job");
    let waiter = server.queue("pglock -w 3 -E0 1 true");
    server.control("stop -m immediate");
    waiter.finish().exits(69).says("cannot use database postgres");
    let first_connection =
        server.run("pglock -q -w 1h 1 true").exits(69).says(&server.port.to_string());
    assert_eq!(first_connection.stderr.lines().count(), 1);
}

/// Speaks just enough of the protocol to log a client in and answer each query with the next row.
fn impostor(rows: Vec<Vec<&'static str>>) -> u16 {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let port = listener.local_addr().unwrap().port();
    let message = |kind: u8, body: &[u8]| {
        [&[kind], &(body.len() as u32 + 4).to_be_bytes()[..], body].concat()
    };
    std::thread::spawn(move || {
        let (mut client, _) = listener.accept().unwrap();
        let answers = rows.iter().map(|row| {
            let count = (row.len() as u16).to_be_bytes();
            let values = row
                .iter()
                .flat_map(|value| [&(value.len() as u32).to_be_bytes(), value.as_bytes()].concat());
            let description = [&count[..], &vec![0; 19 * row.len()]].concat();
            [
                message(b'T', &description),
                message(b'D', &count.into_iter().chain(values).collect::<Vec<_>>()),
            ]
            .concat()
        });
        for answer in [message(b'R', &[0; 4])].into_iter().chain(answers) {
            assert!(client.read(&mut [0; 65536]).unwrap() > 0);
            client.write_all(&[answer, message(b'Z', b"I")].concat()).unwrap();
        }
        let _ = client.read_to_end(&mut Vec::new());
    });
    port
}

#[test]
fn a_server_before_13_is_refused() {
    let port = impostor(vec![vec!["0", "7", "120022", "f", "off", "UTF8", "t", "0"]]);
    let shell = Shell::new().over_tcp(port).with("PGSSLMODE", "disable");
    shell.run("pglock 1 touch ran").exits(69).says("it is PostgreSQL 12, and pglock needs 13");
    assert!(!shell.has("ran"));
}

#[test]
fn a_proxy_that_swaps_the_backend_costs_the_lock() {
    let port = impostor(vec![vec!["0", "7", "150000", "f", "off", "UTF8", "t", "0"], vec!["8"]]);
    let shell = Shell::new().over_tcp(port).with("PGSSLMODE", "disable");
    shell.run("pglock -n 1 gate job").exits(75).says("from backend 7 to backend 8");
}
