//! Standbys, restarts and promotions.

use crate::support::*;

#[test]
fn a_standby_is_skipped_in_a_list_and_refused_alone() {
    let primary = Server::start();
    let standby = primary.standby();
    standby
        .run("pglock 1 touch ran")
        .exits(69)
        .says("is a standby");
    standby.run("pglock --list").exits(69).says("is a standby");
    let list = standby.host_list(&primary);
    list.run("PGTARGETSESSIONATTRS=standby pglock 1 touch ran")
        .exits(69);
    assert!(!standby.has("ran"));
    let _holder = list
        .with("PGTARGETSESSIONATTRS", "prefer-standby")
        .hold("1", "job");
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
    let primary = Server::with_settings("log_connections = on");
    let standby = primary.standby();
    let list = primary.host_list(&standby);
    let holder = list.hold("--ttl 6 1", "old");
    let waiter = primary.queue_from(&list, "pglock 1 gate new");
    primary.control("stop -m immediate");
    holder.finish().exits(75);
    waiter.await_stderr("trying again");
    let logins = || standby.log().matches("connection authorized").count();
    let before = logins();
    until("the waiter tries the standby", || logins() > before);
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
    waiter
        .finish()
        .exits(69)
        .says("cannot use database postgres");
    let first_connection = server
        .run("pglock -q -w 1h 1 true")
        .exits(69)
        .says(&server.port.to_string());
    assert_eq!(first_connection.stderr.lines().count(), 1);
}

#[test]
fn a_server_before_13_is_refused() {
    let shell = Impostor::start(|_| Some(Impostor::startup("PostgreSQL 12.22", "120022"))).shell();
    shell
        .run("pglock 1 touch ran")
        .exits(69)
        .says("it is PostgreSQL 12.22, and pglock needs 13.3");
    assert!(!shell.has("ran"));
}

#[test]
fn a_proxy_that_swaps_the_backend_costs_the_lock() {
    let impostor = Impostor::start(|query| {
        if query.starts_with("BEGIN") {
            Some(Impostor::startup("PostgreSQL 15.0", "150000"))
        } else {
            Some(vec![("backend", "8")])
        }
    });
    impostor
        .shell()
        .run("pglock -n --ttl 4 1 gate job")
        .exits(75)
        .says("from backend 7 to backend 8");
}
