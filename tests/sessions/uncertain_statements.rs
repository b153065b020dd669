//! A stopped job's SQL is ended, or one line says that it may still run.

use crate::support::statements::{STANDING_BY, WORK, WORKING};
use crate::support::*;

const LINE: &str = "SQL may still run";

/// Stops `line` once its statement runs, and returns whether the statement was ended. Otherwise it
/// has to be told of.
#[track_caller]
fn is_ended(server: &Server, shell: &Shell, line: &str) -> bool {
    let holder = shell
        .with("SQL", WORK)
        .with("PGLOCK_OPTIONS", "--ttl 2")
        .start(line);
    server.await_sql(WORKING, 1);
    holder.signal_monitor(SIGTERM);
    let (said, is_ended) = (holder.finish().stderr, server.sql(WORKING) == "0");
    assert_eq!(
        said.matches(LINE).count(),
        usize::from(!is_ended),
        "{line}: {said}"
    );
    server.sql(&WORKING.replace("count(*)", "pg_terminate_backend(pid)"));
    server.await_sql(WORKING, 0);
    is_ended
}

/// Stops `line` once its statement runs. That has to be named, and waited for.
#[track_caller]
fn assert_is_awaited(server: &Server, shell: &Shell, line: &str) {
    let holder = shell.with("SQL", WORK).start(line);
    server.await_sql(WORKING, 1);
    let backend = server.sql(&WORKING.replace("count(*)", "pid"));
    holder.signal(SIGTERM);
    holder.await_stderr(&format!(
        "(backend {backend}); keeping the lock until it ends, or"
    ));
    server.sql(&format!("SELECT pg_cancel_backend({backend})"));
    holder.finish().dies_of(SIGTERM).never_says(LINE);
}

#[test]
#[ignore = "needs PgBouncer and faketime"]
fn a_step_of_the_servers_clock_hides_no_session() {
    let server = Server::with_false_clock();
    let pooler = Pooler::start(&server, "transaction", 4);
    let mut offset = 0.0;
    for (shell, options) in [
        (&*server, ""),
        (&server.tcp(), ""),
        (&*pooler, "--tag-sessions"),
    ] {
        for step in [20.0, -10.0] {
            let holder = shell.start(&format!("pglock {options} 1 psql -c '{WORK}'"));
            server.await_sql(WORKING, 1);
            offset += step;
            server.set_clock(offset);
            holder.signal(SIGTERM);
            holder.finish().dies_of(SIGTERM).is_silent();
            assert_eq!(server.sql(WORKING), "0");
        }
    }

    // With no tag there are only times to go by.
    for step in [20.0, -10.0] {
        let holder = pooler.start(&format!("pglock 1 psql -c '{WORK}'"));
        server.await_sql(&format!("{WORKING} AND now() > query_start + '0.5 s'"), 1);
        offset += step;
        server.set_clock(offset);
        holder.signal(SIGTERM);
        holder.await_stderr("keeping the lock until it ends, or");
        server.cancel(WORKING);
        holder.finish();
    }
}

#[test]
#[ignore = "needs PgBouncer"]
fn any_client_of_a_pooler_on_an_unknown_port_is_waited_for() {
    let server = Server::start();
    let port = Pooler::start(&server, "transaction", 4);
    server.ok("ln -s \"$(pg_config --bindir)/psql\" report");
    for job in [
        format!(
            "env PGHOST=127.0.0.1 PGPORT={} query.py \"$SQL\"",
            port.port
        ),
        format!("./report -h 127.0.0.1 -p {} -c \"$SQL\"", port.port),
        format!("client.py 127.0.0.1 {} \"$SQL\"", port.port),
    ] {
        assert_is_awaited(&server, &server, &format!("pglock 1 {job}"));
    }
}

#[test]
#[ignore = "needs Python"]
fn a_job_that_talks_only_to_other_services_stops_in_silence() {
    let server = Server::start();
    let talk = |address: &str| {
        let service = std::net::TcpListener::bind((address, 0)).unwrap();
        let port = service.local_addr().unwrap().port();
        let holder = server.start(&format!("pglock 1 client.py {address} {port} ''"));
        let _accepted = service.accept().unwrap();
        holder.signal(SIGTERM);
        holder.finish().dies_of(SIGTERM).is_silent();
    };
    talk("127.0.0.1");
    let _bystander = server.start("psql -c 'SELECT pg_sleep(600) AS bystander'");
    server.await_sql(STANDING_BY, 1);
    talk("127.0.0.2");
}

#[test]
#[ignore = "needs PgBouncer"]
fn a_job_that_loses_its_tag_is_waited_for() {
    let server = Server::start();
    let pooler = Pooler::start(&server, "transaction", 4);
    for job in ["psql -d application_name=mine", "env -u PGAPPNAME psql"] {
        assert_is_awaited(
            &server,
            &pooler,
            &format!("pglock --tag-sessions 1 {job} -c \"$SQL\""),
        );
    }
}

#[test]
#[ignore = "needs Python and namespaces"]
fn sockets_that_cannot_be_read_are_told_of() {
    let server = Server::start();
    // A process that is not dumpable is as closed to a pglock with no capabilities as another
    // user's.
    server.write(
        "closed.py",
        "import ctypes, runpy, shutil\nctypes.CDLL(None).prctl(4, 0, 0, 0, 0)\n\
         runpy.run_path(shutil.which('client.py'))\n",
    );
    let closed = "/usr/bin/python3 closed.py 127.0.0.1 $PGPORT \"$SQL\"";
    let (psql, root) = ("psql -c \"$SQL\"", "exec unshare --user --map-root-user");
    // Without /proc, a psql that looks for its libraries beside itself cannot find them.
    server.write(
        "hide",
        "export LD_LIBRARY_PATH=$(pg_config --libdir); mount -t tmpfs none /proc && exec \"$@\"",
    );
    for line in [
        format!("{root} setpriv --bounding-set -all pglock 1 {closed}"),
        format!("{root} --mount sh hide pglock 1 {psql}"),
        format!("refuse.py AF_NETLINK pglock 1 {psql}"),
        format!("{root} pglock 1 unshare --net {psql}"),
    ] {
        assert!(!is_ended(&server, &server, &line), "{line}");
    }
    server.write(
        "subset",
        "mount -t proc -o subset=pid proc /proc && exec \"$@\"",
    );
    let line = format!("{root} --pid --fork --mount sh subset pglock 1 {psql}");
    assert!(!is_ended(&server, &server.tcp(), &line));
}

#[test]
#[ignore = "needs namespaces"]
fn another_roles_index_build_that_shows_no_transaction_is_told_of() {
    let server = Server::start();
    server.sql("CREATE ROLE odd LOGIN; CREATE TABLE t (n int)");
    let _writer = server.session("BEGIN; LOCK t IN ROW EXCLUSIVE MODE");
    let hidden = "exec unshare --user --map-current-user --pid --fork --mount-proc";
    let job = "psql -c 'CREATE INDEX CONCURRENTLY ON t (n)'";
    let holder = server.tcp().start(&format!(
        "{hidden} pglock --ttl 2 -U odd -d postgres 1 {job}"
    ));
    server.await_sql("SELECT count(*) FROM pg_locks WHERE NOT granted", 1);
    holder.signal_monitor(SIGTERM);
    holder.finish().says("for at most 2s").says(LINE);
}

#[test]
#[ignore = "needs HAProxy and namespaces"]
fn an_idle_job_beside_a_statement_that_cannot_be_seen_is_told_of_at_once() {
    let server = Server::start();
    server.sql("CREATE ROLE odd LOGIN");
    let proxy = Pooler::haproxy(&server);
    let _hidden = proxy.start("psql -c 'SELECT pg_sleep(600) AS bystander'");
    server.await_sql(STANDING_BY, 1);
    let job = "psql -c 'SELECT pg_sleep(.1)' -c '\\! gate job'";
    let holder = proxy.start(&format!(
        "{HIDDEN} pglock --ttl 1h -U odd -d postgres 1 {job}"
    ));
    server.await_file("job.in");
    holder.signal_monitor(SIGTERM);
    holder.finish().says(LINE);
    assert_eq!(server.sql(STANDING_BY), "1");
}

#[test]
fn a_backend_that_ignores_its_termination_is_told_of_and_waited_for() {
    let server = Server::start();
    let mut holder = server.start(&format!("pglock 1 psql -c '{WORK}'"));
    server.await_sql(WORKING, 1);
    let backend = server.sql(&WORKING.replace("count(*)", "pid"));
    server.ok(&format!("kill -STOP {backend}"));
    holder.signal(SIGTERM);
    holder.await_stderr(&format!(
        "(backend {backend}) were terminated and are still there"
    ));
    assert!(holder.is_running() && server.is_busy("1"));
    server.ok(&format!("kill -CONT {backend}"));
    assert_eq!(holder.finish().dies_of(SIGTERM).stderr.lines().count(), 1);
}
