//! A pg_repack that is stopped drops its trigger, and another is left alone.

use std::net::TcpListener;

use nix::unistd::Uid;

use crate::support::*;

const LEFT: &str =
    "SELECT count(*) FROM pg_trigger WHERE tgname = 'repack_trigger' AND tgrelid = 'big'::regclass";
const BUILDING: &str = "SELECT count(*) FROM pg_stat_activity WHERE wait_event = 'PgSleep'";

/// Each table has two indexes that pg_repack takes ten minutes to build.
fn with_slow_indexes() -> Server {
    let server = Server::with_repack();
    server.sql(
        "CREATE EXTENSION pg_repack;
         CREATE FUNCTION slow(int) RETURNS int IMMUTABLE LANGUAGE plpgsql AS $$ BEGIN
           IF current_setting('application_name') = 'pg_repack' THEN PERFORM pg_sleep(600); END IF; RETURN $1; END $$",
    );
    for table in ["big", "other"] {
        server.sql(&format!(
            "CREATE TABLE {table} (id int PRIMARY KEY); INSERT INTO {table} VALUES (1);
             CREATE INDEX ON {table} (slow(id)); CREATE INDEX ON {table} (slow(-id))"
        ));
    }
    server
}

/// Stops `job` once it builds so many indexes.
fn cleans_up(server: &Server, job: &str, builds: u32, stop: &str) {
    let options = if stop.starts_with('-') { stop } else { "" };
    let holder = server.start(&format!("pglock {options} 12345 -- {job}"));
    server.await_sql(BUILDING, builds);
    assert_eq!(server.sql(LEFT), "1");
    match stop {
        "term" | "--signal TERM" | "--signal INT" => holder.signal(SIGTERM),
        "revoke" => server.revoke(12345),
        _ => {}
    }
    let output = holder.finish().never_says("KILL");
    let tables = "SELECT count(*) FROM pg_tables WHERE schemaname = 'repack'";
    assert_eq!(
        [server.sql(LEFT), server.sql(tables)],
        ["0", "0"],
        "{output:?}"
    );
    assert!(output.status != 0 && !server.has("next"), "{output:?}");
}

/// `term` is how a TERM to pglock comes to stop the whole of this job.
fn cleans_up_within(job: &str, term: &str) {
    let server = with_slow_indexes();
    for (jobs, stop) in [(1, term), (2, term), (1, "revoke"), (2, "revoke")] {
        let repack = format!("pg_repack -d postgres -t big -j {jobs}");
        cleans_up(&server, &job.replace("REPACK", &repack), jobs, stop);
    }
}

#[test]
#[ignore = "needs pg_repack"]
fn a_stopped_pg_repack_leaves_no_trigger() {
    in_parallel([1, 2], |jobs| {
        let server = with_slow_indexes();
        let repack = format!("pg_repack -d postgres -t big -j {jobs}");
        for job in [format!("sh -c '{repack}; echo done'"), repack] {
            for stop in ["term", "--signal TERM", "--max-runtime 3", "revoke"] {
                cleans_up(&server, &job, jobs, stop);
            }
        }
    });
}

#[test]
#[ignore = "needs pg_repack"]
fn nor_does_one_under_a_wrapper_that_passes_term_on() {
    let mut wrapped = vec![
        "timeout 1h REPACK",
        "sh -c 'timeout 1h sh -c \"REPACK; touch next\"; touch next'",
    ];
    if Uid::effective().is_root() {
        wrapped.extend([
            "su -m root -c 'exec REPACK'",
            "runuser -m -u root -- REPACK",
        ]);
    }
    in_parallel(wrapped, |job| cleans_up_within(job, "--signal TERM"));
}

/// bash goes on after an INT, unless its command has died of it.
#[test]
#[ignore = "needs pg_repack"]
fn a_script_that_is_called_pg_repack_gets_term() {
    let server = with_slow_indexes();
    server.write("pg_repack", "#!/bin/bash\npg_repack \"$@\"; touch next\n");
    server.ok("chmod +x pg_repack");
    let job = "./pg_repack -d postgres -t big";
    cleans_up(&server, job, 1, "term");
    cleans_up(&server, &format!("timeout 1h {job}"), 1, "--signal TERM");
}

/// Only root may use su, which dies of INT as this script does.
#[test]
#[ignore = "needs pg_repack"]
fn a_stop_by_int_still_ends_the_wrapper_and_so_the_bash_above_it() {
    let server = with_slow_indexes();
    server.write(
        "su",
        "#!/bin/sh\ntrap 'trap - INT; kill -INT $$' INT; \"$@\"; exit\n",
    );
    server.ok("chmod +x su");
    let job = "bash -c './su pg_repack -d postgres -t big; touch next'";
    cleans_up(&server, job, 1, "--signal INT");
}

/// pg_repack acts on no INT while it connects, and no KILL follows a signal that is only passed on.
#[test]
#[ignore = "needs pg_repack"]
fn a_signal_that_is_only_passed_on_goes_to_the_wrapper() {
    let server = Server::with_repack();
    let silent = TcpListener::bind("127.0.0.1:0").unwrap();
    let port = silent.local_addr().unwrap().port();
    let job = format!("timeout 1h pg_repack -h 127.0.0.1 -p {port} -d postgres");
    let holder = server.start(&format!("pglock 1 {job}"));
    silent.set_nonblocking(true).unwrap();
    let mut connection = None;
    until("pg_repack's connection", || {
        connection = silent.accept().ok();
        connection.is_some()
    });
    holder.signal(SIGTERM);
    holder.finish().dies_of(SIGTERM);
}

#[test]
#[ignore = "needs pg_repack"]
fn one_whose_output_goes_to_a_pipe_leaves_no_trigger() {
    let piped = [
        "sh -c 'REPACK 2>&1 | tee log; touch next'",
        "bash -c 'exec > >(cat) 2>&1; REPACK; touch next'",
    ];
    in_parallel(piped, |job| cleans_up_within(job, "term"));
}

#[test]
#[ignore = "needs pg_repack and namespaces"]
fn on_every_route_and_beside_another_pg_repack() {
    in_parallel(["socket", "tcp", "proxy", "hidden", "nested"], |route| {
        let server = with_slow_indexes();
        let relay = Relay::to(server.port);
        let (shell, before) = match route {
            "tcp" => (server.tcp(), ""),
            "proxy" => (server.over_tcp(relay.port), ""),
            "hidden" => (server.clone(), HIDDEN),
            "nested" => (server.clone(), "pglock 1"),
            _ => (server.clone(), ""),
        };
        let _other = shell.start("pg_repack -d postgres -t other -j2");
        server.await_sql(BUILDING, 2);
        let job = "pg_repack -d postgres -t big -j2";
        let holder = shell.start(&format!("{before} pglock --max-runtime 5 1 {job}"));
        server.await_sql(BUILDING, 4);
        let output = holder.finish().exits(124).never_says("KILL");
        assert_eq!(
            [server.sql(LEFT), server.sql(BUILDING)],
            ["0", "2"],
            "{output:?}"
        );
    });
}
