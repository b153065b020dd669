//! Only the lease frees a silent holder's lock, and it always does.

use crate::support::*;

const NO_STANDBY: &str = "synchronous_standby_names = 'absent'";

/// The seconds until the server's next keepalive probe of the holder of key 1.
fn until_probe(server: &Server) -> Option<u64> {
    let client = format!(
        "SELECT client_port FROM pg_stat_activity WHERE pid = {}",
        server.holders(1)
    );
    let ports = format!(
        ":{:04X} 0100007F:{:04X}",
        server.port,
        server.sql(&client).parse::<u16>().unwrap()
    );
    let table = std::fs::read_to_string("/proc/net/tcp").unwrap();
    let timer = table
        .lines()
        .find(|line| line.contains(&ports))?
        .split_whitespace()
        .nth(5)?;
    Some(u64::from_str_radix(timer.strip_prefix("02:")?, 16).unwrap() / 100)
}

#[test]
fn the_roles_tcp_keepalives_do_not_start_before_the_lease_ends() {
    let server = Server::start();
    server.sql("ALTER ROLE postgres SET tcp_keepalives_idle = 10; ALTER ROLE postgres SET tcp_user_timeout = 5000");
    for (options, name) in [("", "session"), ("--xact", "xact")] {
        let holder = server.tcp().hold(&format!("--ttl 10m {options} 1"), name);
        until("a late probe", || {
            until_probe(&server).is_some_and(|seconds| seconds > 500)
        });
        server.open(name);
        holder.finish().exits(0);
    }
}

#[test]
#[ignore = "needs PgBouncer"]
fn a_token_that_no_standby_confirms_leaves_no_lock_and_no_backend() {
    let server = Server::with_settings(NO_STANDBY);
    let pooler = Pooler::start(&server, "transaction", 3);
    for (shell, options) in [(&*server, ""), (&*server, "--xact"), (&*pooler, "")] {
        shell
            .run(&format!("pglock --fence --ttl 2s {options} 1 touch ran"))
            .exits(69)
            .says("synchronous standby");
        until("no lock", || server.advisory_locks() == 0);
        server.await_sql(
            "SELECT count(*) FROM pg_stat_activity WHERE wait_event = 'SyncRep'",
            0,
        );
    }
    assert!(!server.has("ran"));
    // A host that dies meanwhile keeps the key only until the commit is through.
    let relay = Relay::to(server.port);
    let _cut_off = server
        .over_tcp(relay.port)
        .start("pglock --fence --ttl 4s 1 true");
    server.await_sql(
        "SELECT count(*) FROM pg_stat_activity WHERE wait_event = 'SyncRep'",
        1,
    );
    relay.set_silent(true);
    server.sql("ALTER SYSTEM SET synchronous_standby_names = ''");
    server.control("reload");
    server.ok("pglock -q 1 true");
}

#[test]
fn a_synchronous_standby_has_the_token_before_the_job_starts() {
    let primary = Server::with_settings("synchronous_standby_names = '*'");
    let standby = primary.standby();
    let token = primary.ok("pglock --fence 1 printenv PGLOCK_TOKEN");
    primary.control("stop -m immediate");
    standby.control("promote");
    assert!(
        standby
            .sql("SET synchronous_commit = local; SELECT txid_current()")
            .parse::<u64>()
            .unwrap()
            > token.parse().unwrap()
    );
}

#[test]
fn another_clients_stuck_notification_stops_no_job_and_keeps_no_lock() {
    let server = Server::with_settings(NO_STANDBY);
    let holder = server.hold("--ttl 3 1", "first");
    let waiters =
        ["second", "third"].map(|name| server.queue(&format!("pglock -q --ttl 3 1 gate {name}")));
    let _stuck = server.start("psql -c 'CREATE TABLE t (); NOTIFY other'");
    server.await_sql(
        "SELECT count(*) FROM pg_stat_activity WHERE wait_event = 'SyncRep'",
        1,
    );
    server.open("first");
    holder.finish().exits(0).is_silent();
    server.await_file("second.in");
    let backend = server.holders(1);
    throughout(seconds(4), "the same holder", || {
        server.holders(1) == backend
    });
    server.open("second");
    server.open("third");
    for waiter in waiters {
        waiter.finish().exits(0).is_silent();
    }
    assert_eq!(server.advisory_locks(), 0);
}

#[test]
fn a_waiter_that_is_cut_off_as_it_wins_loses_the_lock_again() {
    for options in ["", "--xact", "--server-queue"] {
        let server = Server::start();
        let relay = Relay::to(server.port);
        let holder = server.hold("1", "job");
        let waiter = server
            .over_tcp(relay.port)
            .start(&format!("pglock --ttl 2 {options} 1 gate next"));
        waiter.await_stderr("waiting");
        relay.go_silent_at(match options {
            "" => ") taken",
            "--xact" => "UNLISTEN",
            _ => "set_config('statement_timeout', '0'",
        });
        let old = server.holders(1);
        server.open("job");
        holder.finish().exits(0);
        until("the win", || {
            ![&old, ""].contains(&server.holders(1).as_str())
        });
        until("the end of its lease", || server.holders(1).is_empty());
    }
}

#[test]
#[ignore = "needs PgBouncer"]
fn a_poolers_short_idle_timeout_stops_no_healthy_job() {
    let server = Server::start();
    let pooler = Pooler::with_settings(&server, "idle_transaction_timeout = 3");
    let mut holders = [pooler.hold("1", "plain"), pooler.hold("--xact 2", "xact")];
    throughout(seconds(5), "both jobs", || {
        holders.iter_mut().all(|holder| holder.is_running())
    });
}
