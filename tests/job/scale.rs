//! A big job or a crowded host delays no signal, and hides no session.

use crate::support::statements::{STANDING_BY, WORK, WORKING};
use crate::support::*;

/// Only KILL ends any of it. The writers come last, and one is outside the process group.
const BIG_JOB: &str =
    "trap '' TERM; for n in $(seq 2000); do sleep 100 & done; setsid stubborn A & stubborn A";

#[test]
#[ignore = "it takes the whole machine, so scripts/test --all runs it alone"]
fn a_job_of_2000_processes_is_dead_before_the_next_starts() {
    for line in [
        "exec pglock --ttl 2 1 sh big",
        "pglock --ttl 2 --hold 1 && . ./big",
    ] {
        let server = Server::start();
        let relay = Relay::to(server.port);
        server.write("big", BIG_JOB);
        let holder = server.over_tcp(relay.port).start(line);
        server.await_file("log");
        // It is granted the key at once, and leaves the old holder no time.
        let next =
            server.start("psql -c 'SELECT pg_advisory_lock(1)' -c '\\! echo B >>log; sleep .2'");
        server.await_sql("SELECT count(*) FROM pg_locks WHERE NOT granted", 1);
        relay.set_silent(true);
        next.finish().exits(0);
        holder.finish();
        assert_eq!(server.turns(), "A B", "{line}");
    }
}

#[test]
#[ignore = "needs strace"]
fn stopping_a_job_reads_nothing_of_the_hosts_other_processes() {
    let server = Server::start();
    let job = "-c 'setsid stubborn A & stubborn A'";
    for line in [
        format!("pglock --kill-after .1 1 {job}"),
        format!("pglock --kill-after .1 --hold 1; sh {job}; exit"),
    ] {
        server.write("script", &line);
        server.write("log", "");
        let traced = server.start("strace -f -o calls -e trace=openat sh script");
        server.await_file("log");
        server.revoke(1);
        traced.finish();
        let calls = server.read("calls");
        assert!(
            calls.contains("/children") && !calls.contains("\"/proc\""),
            "{line}"
        );
    }
}

#[test]
#[ignore = "needs Python"]
fn a_job_with_15000_sockets_has_its_statement_ended() {
    let server = Server::start();
    server.write(
        "many.py",
        "import os, socket, sys, time\n\
         for _ in range(16):\n    ready, done = os.pipe()\n    if os.fork() == 0:\n        \
         kept = [socket.socketpair() for _ in range(470)]\n        os.write(done, b'.')\n        time.sleep(100)\n    \
         os.read(ready, 1)\n\
         os.execvp('psql', ['psql', '-c', sys.argv[1]])\n",
    );
    let holder = server
        .tcp()
        .start(&format!("pglock 1 /usr/bin/python3 many.py '{WORK}'"));
    server.await_sql(WORKING, 1);
    holder.signal(SIGTERM);
    holder.finish().dies_of(SIGTERM);
    assert_eq!(server.sql(WORKING), "0");
}

/// Each socket fits each statement, since they all began together.
#[test]
#[ignore = "needs Python"]
fn a_job_with_1000_sockets_beside_100_statements_keeps_its_lock() {
    let server = Server::with_settings("max_connections = 120");
    let _others = server.start("crowd.py others");
    server.await_file("service");
    let mut holder = server.start("pglock --ttl 6 1 crowd.py job");
    server.await_sql(STANDING_BY, 100);
    server.await_file("sent");
    let backend = server.holders(1);
    holder.signal(SIGTERM);
    holder.await_stderr("keeping the lock until it ends");
    throughout(seconds(7), "the lock", || {
        holder.is_running() && server.holders(1) == backend
    });
    server.cancel(STANDING_BY);
    holder.finish().dies_of(SIGTERM).never_says("lost");
}
