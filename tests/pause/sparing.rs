//! The pause and the stop spare what pglock needs in order to reach its server.

use crate::support::pause::{GOES_ON, PAUSED, Scene};
use crate::support::process::state;
use crate::support::statements::{WORK, WORKING};
use crate::support::*;

/// Runs the rest of a line as the server's owner.
fn as_owner() -> &'static str {
    if nix::unistd::Uid::effective().is_root() {
        "chroot --skip-chdir --userspec=nobody:$(id -g nobody) /"
    } else {
        ""
    }
}

fn postmaster(server: &Server) -> String {
    let file = server.read("data/postmaster.pid");
    file.lines().next().unwrap_or_default().to_owned()
}

/// The lock cannot come back, so the job is paused for as long as the restart takes.
fn restart_beside_a_replication_client(server: Server, lock_port: u16, host: &str) {
    let relay = Relay::to(lock_port);
    let job = format!(
        "mkdir wal; pg_receivewal -h {host} -p {} -D wal & echo $! >client; stubborn A",
        server.port
    );
    let holder = server
        .over_tcp(relay.port)
        .start(&format!("pglock --ttl 10m 1 -c '{job}'"));
    server.await_sql("SELECT state FROM pg_stat_replication", "streaming");
    server.sql("CREATE TABLE t AS SELECT 1");
    relay.retarget(closed_port());
    server.control("restart -t 30");
    holder.await_stderr(PAUSED);
    let (client, log) = (server.await_file("client"), server.read("log"));
    until("the client's pause", || state(&client) == Some('T'));
    assert_eq!(server.read("log"), log);
}

#[test]
fn a_restart_does_not_wait_for_a_paused_replication_client() {
    in_parallel(["127.0.0.1", "$PWD"], |host| {
        let server = Server::start();
        let port = server.port;
        restart_beside_a_replication_client(server, port, host);
    });
}

#[test]
#[ignore = "needs PgBouncer"]
fn nor_if_the_lock_goes_through_a_pooler() {
    let server = Server::start();
    let pooler = Pooler::start(&server, "transaction", 2);
    restart_beside_a_replication_client(server, pooler.port, "127.0.0.1");
}

/// Returns the client's pid once it is streaming from `source`.
fn beside_a_replication_client(server: Server, source: Option<&Server>) -> (Scene, String) {
    let port = source.unwrap_or(&server).port;
    let job = format!(
        "mkdir wal; pg_receivewal -h 127.0.0.1 -p {port} -D wal & echo $! >client; sh work"
    );
    let scene = Scene::on(server, &format!("pglock --ttl 20 1 -c '{job}'"));
    let source = source.unwrap_or(&scene.server);
    source.await_sql("SELECT state FROM pg_stat_replication", "streaming");
    let client = scene.server.await_file("client");
    (scene, client)
}

fn stays_paused(pid: &str) {
    until("its pause", || state(pid) == Some('T'));
    throughout(seconds(1), "its pause", || state(pid) == Some('T'));
}

#[test]
fn a_replication_client_is_paused_in_a_silence() {
    let (scene, client) = beside_a_replication_client(Server::start(), None);
    scene.relay.set_silent(true);
    scene.holder.await_stderr(PAUSED);
    stays_paused(&client);
}

#[test]
fn so_is_another_servers_when_the_locks_connection_ends() {
    let other = Server::start();
    let (scene, client) = beside_a_replication_client(Server::start(), Some(&other));
    scene.revoke();
    stays_paused(&client);
}

#[test]
fn a_smart_shutdown_lets_no_other_client_run_and_the_pause_asks_the_server_nothing() {
    let server = Server::with_settings("log_connections = on");
    let job = format!(
        "psql -h 127.0.0.1 -p {} -c \"{WORK}\" & echo $! >client; sh work",
        server.port
    );
    let scene = Scene::on(server, &format!("pglock 1 -c '{job}'"));
    scene.server.await_sql(WORKING, 1);
    let (mut admin, backend) = (scene.server.client(), scene.server.holders(1));
    scene.relay.retarget(closed_port());
    scene.server.as_owner("pg_ctl stop -m smart -W -D data");
    until("the shutdown", || {
        scene.server.log().contains("smart shutdown request")
    });
    let logins = || scene.server.log().matches("connection received").count();
    let before = logins();
    admin
        .batch_execute(&format!("SELECT pg_terminate_backend({backend})"))
        .unwrap();
    scene.holder.await_stderr(PAUSED);
    stays_paused(&scene.server.await_file("client"));
    assert_eq!(logins(), before);
}

#[test]
fn a_script_that_is_called_postgres_is_paused_in_the_data_directory_too() {
    let server = Server::start();
    server.write(
        "postgres",
        "#!/bin/sh\necho $$ >namesake; cd data; while :; do sleep .1; done",
    );
    let scene = Scene::on(
        server,
        "chmod +x postgres; exec pglock 1 -c './postgres & sh work'",
    );
    let namesake = scene.server.await_file("namesake");
    scene.revoke();
    stays_paused(&namesake);
}

#[test]
fn a_job_that_restarts_the_locks_server_leaves_it_up() {
    let restart = format!("{} pg_ctl restart -D data -l server.log", as_owner());
    let lines = [
        format!("pglock 1 -c \"{restart} | tee said; gate job\""),
        format!("pglock --signal INT 1 -c \"{restart}; gate job\""),
        format!("pglock 1 -c \"{restart} -W; gate job\""),
        // The shell that starts the server outlives pg_ctl.
        format!("pglock 1 -c \"{restart} -W -o '\\$(sleep 1)'; gate job\""),
        format!("pglock --hold 1; {restart}; gate job; exit"),
    ];
    in_parallel(lines, |line| {
        let server = Server::start();
        let before = postmaster(&server);
        let output = server.run(&line).says("--survive would have let it run on");
        assert_eq!(output.stderr.matches("pglock: ").count(), 1, "{output:?}");
        assert_ne!(postmaster(&server), before);
        server.ok("pglock -n 1 true");
    });
}

#[test]
fn stopping_a_job_spares_the_locks_server_and_no_other() {
    let starts = [
        "pg_ctl start -D data -l server.log",
        "postgres -D data >>server.log 2>&1 &",
    ];
    let cases = starts
        .into_iter()
        .flat_map(|it| [(it, SIGTERM), (it, SIGKILL)]);
    in_parallel(cases, |(start, signal)| {
        let (server, other) = (Server::with_record(), Server::unstarted(""));
        // It has the same port, on a socket of its own.
        other.configure(&format!("port = {}\nlisten_addresses = ''", server.port));
        let (owner, dir) = (as_owner(), other.dir.display());
        server.write(
            "postgres",
            "#!/bin/sh\necho $$ >namesake; while :; do sleep .1; done",
        );
        server.write(
            "job",
            &format!(
                "{owner} pg_ctl stop -D data\n{owner} {start}\n\
                 {owner} pg_ctl start -D {dir}/data -l {dir}/server.log\n\
                 chmod +x postgres; ./postgres & gate job"
            ),
        );
        let holder = server.start("pglock --survive 1m 1 sh job");
        server.await_file("job.in");
        holder.await_stderr(" again");
        let ours = postmaster(&server);
        let others = [postmaster(&other), server.await_file("namesake")];
        holder.signal_monitor(signal);
        holder.finish();
        assert_eq!(others.map(|pid| state(&pid)), [None, None], "{start}");
        server.ok("pglock -n 1 true");
        assert_eq!(postmaster(&server), ours, "{start}");
    });
}

#[test]
fn a_server_that_a_scripts_trap_starts_is_spared() {
    let (server, owner) = (Server::start(), as_owner());
    // It is seen as part of the job before it becomes the server.
    let start = format!("(sleep .3; exec {owner} postgres -D data >>server.log 2>&1) &");
    let script = server.start(&format!(
        "trap '{start} echo >trapped; exit 1' TERM; pglock --ttl 12 --kill-after 4 --hold 1; {owner} pg_ctl stop -D data; gate job"
    ));
    until("the script's end", || server.has("trapped"));
    server.ok("pglock --connect-wait 30 1 true");
    let pid = postmaster(&server);
    throughout(seconds(5), "the server", || {
        state(&pid).is_some_and(|it| it != 'T')
    });
    assert!(!script.stderr().contains("KILL"));
}

#[test]
fn a_job_that_has_left_the_server_down_is_told_to_start_it() {
    let server = Server::start();
    // It keeps the shutdown, and so pg_ctl, waiting until the job has been paused.
    let mut session = server.client();
    let backend: i32 = session
        .query_one("SELECT pg_backend_pid()", &[])
        .unwrap()
        .get(0);
    server.ok(&format!("kill -STOP {backend}"));
    let stop = format!("{} pg_ctl stop -D data", as_owner());
    let holder = server.start(&format!("pglock --ttl 3 1 -c \"{stop}; gate job\""));
    let output = holder.finish();
    server.ok(&format!("kill -CONT {backend}"));
    output
        .exits(75)
        .says("is still down")
        .says("start it by hand");
}

#[test]
fn no_other_job_is() {
    let server = Server::start();
    let holder = server.hold("--ttl 3 1", "job");
    server.control("stop");
    holder
        .finish()
        .exits(75)
        .says("is still down")
        .never_says("by hand");
}

#[test]
fn a_job_that_closes_or_drops_the_locks_database_is_told_of_lock_db() {
    let kick = "SELECT pg_terminate_backend($PGLOCK_BACKEND_PID)";
    let changes = [
        "ALTER DATABASE app ALLOW_CONNECTIONS false",
        "ALTER DATABASE app CONNECTION LIMIT 0",
        "REVOKE CONNECT ON DATABASE app FROM PUBLIC",
        "DROP DATABASE app WITH (FORCE)",
    ];
    in_parallel(changes, |change| {
        let server = Server::start();
        server.sql("CREATE DATABASE app");
        server.sql("CREATE ROLE locker LOGIN");
        let job = format!("psql -d postgres -c \"{change}\" -c \"{kick}\"; gate job");
        server
            .run(&format!("pglock -U locker -d app --ttl 3 1 -c '{job}'"))
            .exits(75)
            .says("--lock-db")
            .never_says("is still down");
    });
}

#[test]
#[ignore = "needs socat"]
fn a_scripts_tunnel_runs_through_a_pause_and_ends_after_a_stop() {
    let reserved = port::Port::reserve();
    let port = reserved.number;
    let listeners = [
        (
            format!("TCP-LISTEN:{port},bind=127.0.0.1,reuseaddr"),
            "127.0.0.1",
        ),
        (format!("UNIX-LISTEN:.s.PGSQL.{port}"), "$PWD"),
    ];
    in_parallel(listeners, |(listener, host)| {
        let scene = Scene::new(&format!(
            "socat {listener},fork TCP:127.0.0.1:$PGPORT & echo $! >tunnel
             pglock -h {host} -p {port} --connect-wait 30 --ttl 12 --hold 1; sh work; exit"
        ));
        let tunnel = scene.server.await_file("tunnel");
        scene.relay.set_silent(true);
        scene.holder.await_stderr(PAUSED);
        scene.assert_stands_still();
        scene.relay.set_silent(false);
        scene.holder.await_stderr(GOES_ON);
        scene.server.ok("pglock --evict 1");
        assert_eq!(scene.server.turns(), "A clean-up");
        scene.holder.finish().never_says("did not confirm");
        until("the tunnel's end", || state(&tunnel).is_none());
    });
}
