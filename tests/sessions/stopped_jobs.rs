//! A stopped job is stopped on the server too, and nobody else is.

use crate::support::process::Process;
use crate::support::statements::{STANDING_BY, WORK, WORKING};
use crate::support::*;

const PSQL: &str = "psql -d other -c";
const ASYNCPG: &str = "query.py";

#[derive(Clone, Copy, Debug)]
enum Stop {
    Term,
    KillParent,
    KillMonitor,
    Revoke,
    KillCommand,
}

/// The same role, program and way in as the job's.
fn bystander(server: &Server, shell: &Shell) -> Process {
    let bystander = shell.start("psql -c 'SELECT pg_sleep(600) AS bystander'");
    server.await_sql(STANDING_BY, 1);
    bystander
}

/// A waiter whose command prints how many of the job's statements are still running.
fn next_job(server: &Server, options: &str) -> Process {
    server.queue_from(
        &server.with("SQL", WORKING),
        &format!("pglock -q {options} 1 psql -Atc \"$SQL\""),
    )
}

fn stop_in_every_way(server: &Server, shell: &Shell, options: &str, clients: &[&str]) {
    server.sql("CREATE DATABASE other");
    let _bystander = bystander(server, shell);
    for client in clients {
        for stop in [
            Stop::Term,
            Stop::KillParent,
            Stop::KillMonitor,
            Stop::Revoke,
            Stop::KillCommand,
        ] {
            let job = format!("echo \\$\\$ >pid; exec {client} '{WORK}'");
            let holder = shell.start(&format!("pglock {options} 1 -c \"{job}\""));
            server.await_sql(WORKING, 1);
            let next = next_job(server, "");
            match stop {
                Stop::Term => holder.signal(SIGTERM),
                Stop::KillParent => holder.signal(SIGKILL),
                Stop::KillMonitor => holder.signal_monitor(SIGKILL),
                Stop::Revoke => server.revoke(1),
                Stop::KillCommand => {
                    // By then pglock has long looked at the job's sockets.
                    server.await_sql(&format!("{WORKING} AND now() > backend_start + '1.5s'"), 1);
                    server.ok("kill -9 $(cat pid)");
                }
            }
            assert_eq!(
                next.finish().exits(0).stdout,
                "0\n",
                "{client} {stop:?}: {}",
                holder.stderr()
            );
            assert!(!holder.finish().stderr.contains("may still run"));
        }
        let limited = format!("pglock --max-runtime 2 {options} 1 {client} '{WORK}'");
        shell.run(&limited).exits(124);
        assert_eq!([server.sql(WORKING), server.sql(STANDING_BY)], ["0", "1"]);
    }
}

#[test]
fn over_tcp_with_no_option() {
    let server = Server::start();
    stop_in_every_way(&server, &server.tcp(), "", &[PSQL]);
}

#[test]
fn over_the_socket_with_no_option() {
    let server = Server::start();
    stop_in_every_way(&server, &server, "", &[PSQL]);
}

#[test]
#[ignore = "needs PgBouncer and Python's asyncpg"]
fn through_pgbouncer_with_tags() {
    let server = Server::start();
    stop_in_every_way(
        &server,
        &Pooler::start(&server, "transaction", 6),
        "--tag-sessions",
        &[PSQL, ASYNCPG],
    );
}

#[test]
fn a_job_may_use_tcp_while_the_lock_uses_the_socket_and_a_script_counts_too() {
    let server = Server::start();
    let _bystander = bystander(&server, &server.tcp());
    for line in ["pglock 1", "pglock --hold 1;"] {
        let holder = server.start(&format!("{line} psql -h 127.0.0.1 -c '{WORK}'; exit"));
        server.await_sql(WORKING, 1);
        let next = next_job(&server, "");
        server.revoke(1);
        assert_eq!(next.finish().exits(0).stdout, "0\n", "{}", holder.stderr());
    }
    assert_eq!(server.sql(STANDING_BY), "1");
}

#[test]
fn through_a_proxy_with_no_option() {
    let server = Server::start();
    let relay = Relay::to(server.port);
    stop_in_every_way(&server, &server.over_tcp(relay.port), "", &[PSQL]);
}

#[test]
#[ignore = "needs Python's asyncpg"]
fn without_libpq_over_tcp() {
    let server = Server::start();
    stop_in_every_way(&server, &server.tcp(), "", &[ASYNCPG]);
}

#[test]
#[ignore = "needs Python's asyncpg"]
fn without_libpq_over_the_socket() {
    let server = Server::start();
    stop_in_every_way(&server, &server, "", &[ASYNCPG]);
}

#[test]
#[ignore = "needs Python's asyncpg"]
fn without_libpq_through_a_proxy() {
    let server = Server::start();
    let relay = Relay::to(server.port);
    stop_in_every_way(&server, &server.over_tcp(relay.port), "", &[ASYNCPG]);
}

#[test]
#[ignore = "needs PgBouncer"]
fn a_job_with_no_sql_stops_in_silence() {
    let server = Server::start();
    let pooler = Pooler::start(&server, "transaction", 6);
    let holder = pooler.hold("1 pglock 2", "no-sql");
    holder.signal(SIGTERM);
    holder.finish().dies_of(SIGTERM).is_silent();
}

#[test]
#[ignore = "needs Python"]
fn a_connection_that_the_job_only_inherited_is_not_the_jobs() {
    let server = Server::start();
    server.write(
        "caller.py",
        "import socket, struct, subprocess, sys, time\n\
         s = socket.create_connection(('127.0.0.1', int(sys.argv[1])))\n\
         start = struct.pack('!I', 196608) + b'user\\0postgres\\0application_name\\0caller\\0\\0'\n\
         s.sendall(struct.pack('!I', len(start) + 4) + start)\n\
         s.recv(4096)\n\
         subprocess.run('pglock --max-runtime .3 1 gate job'.split(), pass_fds=[s.fileno()])\n\
         subprocess.run(['psql', '-Atc', \"SELECT count(*) FROM pg_stat_activity WHERE application_name = 'caller'\"])\n",
    );
    assert_eq!(server.tcp().ok("/usr/bin/python3 caller.py $PGPORT"), "1");
}

#[test]
fn a_role_that_may_not_end_them_keeps_the_lock_until_they_end_or_a_signal() {
    let server = Server::start();
    server.sql("CREATE ROLE odd LOGIN IN ROLE pg_read_all_stats");
    for by_signal in [false, true] {
        let holder = server.tcp().start(&format!(
            "pglock -U odd -d postgres --ttl 3 1 psql -c '{WORK}'"
        ));
        server.await_sql(WORKING, 1);
        let backend = server.holders(1);
        holder.signal(SIGTERM);
        holder.await_stderr("may not end the sessions");
        if by_signal {
            holder.repeat_signal(SIGTERM);
            holder.finish().dies_of(SIGTERM).says("SQL may still run");
        } else {
            throughout(seconds(4), "the lock", || server.holders(1) == backend);
            server.cancel(WORKING);
            assert_eq!(holder.finish().dies_of(SIGTERM).stderr.lines().count(), 1);
        }
    }
}

#[test]
#[ignore = "needs PgBouncer"]
fn what_a_job_left_is_ended_only_by_an_exclusive_holder_that_asks_for_it() {
    let server = Server::start();
    server.sql("CREATE DATABASE other");
    let pooler = Pooler::start(&server, "transaction", 6);
    let _bystander = bystander(&server, &pooler);
    let daemon = pooler.start(&format!(
        "pglock --tag-sessions 1 -c \"psql -c '{WORK}' & echo \\$! >pid; gate job\""
    ));
    server.await_sql(WORKING, 1);
    server.open("job");
    daemon.finish().exits(0).is_silent();
    // While its client lives, it could be anybody's that inherited the tag.
    server
        .run("pglock --tag-sessions 1 true")
        .exits(0)
        .is_silent();
    server.ok("kill -9 $(cat pid)");
    for options in [
        "1",
        "--tag-sessions 2",
        "--tag-sessions -d other 1",
        "--tag-sessions -s 1",
        "--tag-sessions --slots 2 1",
        "1 pglock --tag-sessions 1",
    ] {
        server
            .run(&format!("pglock {options} true"))
            .exits(0)
            .is_silent();
        assert_eq!(server.sql(WORKING), "1", "{options}");
    }
    let ender = server
        .with("SQL", WORKING)
        .run("pglock --tag-sessions 1 psql -Atc \"$SQL\"");
    assert_eq!(
        ender
            .exits(0)
            .says("ended 1 session that an earlier run left")
            .stdout,
        "0\n"
    );
    assert_eq!(server.sql(STANDING_BY), "1");
}

#[test]
#[ignore = "needs PgBouncer"]
fn the_next_holder_ends_the_statements_of_a_host_that_died_even_nested_ones() {
    let server = Server::start();
    let pooler = Pooler::start(&server, "transaction", 6);
    let holder = pooler.start(&format!(
        "pglock --tag-sessions 1 pglock --tag-sessions 2 psql -c '{WORK}'"
    ));
    server.await_sql(WORKING, 1);
    let next = next_job(&server, "--tag-sessions");
    let pglocks = server.ok("for p in /proc/[0-9]*; do [ $p/cwd -ef . ] && grep -qa 'pg_sleep' $p/cmdline && [ ${p#/proc/} != $$ ] && echo ${p#/proc/}; done; :");
    let pglocks = pglocks.replace('\n', " ");
    server.run(&format!("kill -STOP {pglocks}; kill -9 {pglocks}"));
    holder.finish().dies_of(SIGKILL);
    assert_eq!(next.finish().exits(0).stdout, "0\n");
}

#[test]
#[ignore = "needs PgBouncer"]
fn stopping_a_nested_or_shared_job_spares_the_sessions_of_the_others() {
    let server = Server::start();
    let pooler = Pooler::start(&server, "transaction", 8);
    let stopped = format!("pglock --tag-sessions -s --max-runtime 1 1 psql -c '{WORK}'");
    server.write(
        "job",
        &format!(
            "psql -c 'SELECT pg_sleep(600) AS bystander' & {stopped}; echo $? >status; gate job"
        ),
    );
    let _outer = pooler.start("pglock --tag-sessions -s 1 sh job");
    assert_eq!(server.await_file("status"), "124");
    pooler.run(&stopped).exits(124);
    assert_eq!([server.sql(WORKING), server.sql(STANDING_BY)], ["0", "1"]);
}

/// PgBouncer leaves the tag on a backend for a client that has no name, unless it adds one.
#[test]
#[ignore = "needs PgBouncer"]
fn a_pooled_backend_that_has_gone_on_to_another_client_is_left_alone() {
    for (settings, name, script) in [
        ("", "named", "SELECT pg_sleep(600) AS bystander"),
        (
            "application_name_add_host = 1",
            "",
            "SELECT pg_sleep(600) AS bystander",
        ),
        ("", "", "SELECT pg_sleep(.1) AS bystander\\watch 0.001"),
    ] {
        let server = Server::start();
        let pooler = Pooler::with_settings(&server, &format!("default_pool_size = 1\n{settings}"));
        let job = format!(
            "pglock --tag-sessions 1 psql -h 127.0.0.1 -p {} -Atc 'SELECT pg_backend_pid()'",
            pooler.port
        );
        let backend = server.ok(&job);
        assert_eq!(server.ok(&job), backend);
        let mut bystander = pooler.start(&format!("psql -d application_name={name} <<<'{script}'"));
        server.await_sql(STANDING_BY, 1);
        for _ in 0..3 {
            server
                .run("pglock --tag-sessions 1 true")
                .exits(0)
                .is_silent();
        }
        assert!(bystander.is_running());
    }
}

#[test]
fn a_run_with_no_sql_sends_nothing_more() {
    let server = Server::with_settings("log_statement = all\nlog_line_prefix = '%a '");
    for options in ["", "--tag-sessions"] {
        let log = server.log().len();
        server.tcp().ok(&format!("pglock -q {options} 1 sleep .3"));
        let log = &server.log()[log..];
        let round_trips: Vec<&str> = log.lines().filter(|it| it.starts_with("pglock ")).collect();
        let [_first, between @ .., release] = &round_trips[..] else {
            panic!("{log}")
        };
        assert!(release.contains("pg_advisory_unlock('1'::int8)"), "{log}");
        // How many heartbeats there are depends on the machine.
        assert!(
            between
                .iter()
                .all(|it| !it.contains("pg_stat_get_activity(NULL)")),
            "{log}"
        );
    }
}

#[test]
#[ignore = "needs Python"]
fn a_connection_that_the_server_was_slow_to_accept_is_ended() {
    let server = Server::start();
    // The server's end has inode 0 until it is accepted. So have the host's closed connections, and
    // it takes many to be sure of a mix-up among them.
    let client = format!("client.py 127.0.0.1 {} \"$SQL\"", server.port);
    let job = format!("gate go; for i in $(seq 40); do {client} & done; wait");
    let shell = server.tcp().with("SQL", WORK);
    let mut holder = shell.start(&format!("pglock 1 -c '{job}'"));
    until("the lock", || !server.holders(1).is_empty());

    let postmaster = server.ok("head -n 1 data/postmaster.pid");
    server.ok(&format!("kill -STOP {postmaster}"));
    server.open("go");
    throughout(seconds(3), "the job", || holder.is_running());
    server.ok(&format!("kill -CONT {postmaster}"));

    server.await_sql(WORKING, 40);
    holder.signal(SIGTERM);
    holder.finish().dies_of(SIGTERM);
    assert_eq!(server.sql(WORKING), "0");
}
