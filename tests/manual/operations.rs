//! The commands in docs/operations.md, taken from the page itself, do what it says.

use crate::support::*;

const PAGE: &str = include_str!("../../docs/operations.md");
/// A piece of each command, by which a test below asks for it.
const COMMANDS: [&str; 7] = [
    "--list deploy\n",
    "--list --all\n",
    "--evict",
    "running",
    "--status",
    "pglock_held",
    "DIRECT_URL",
];

fn commands() -> impl Iterator<Item = &'static str> {
    PAGE.split("```sh\n")
        .skip(1)
        .flat_map(|block| block.split("```").next().unwrap().split_inclusive('\n'))
}

fn command(number: usize) -> &'static str {
    commands().nth(number).unwrap()
}

#[test]
fn no_command_is_left_untested() {
    assert_eq!(commands().count(), COMMANDS.len());
    assert!(
        commands()
            .zip(COMMANDS)
            .all(|(command, piece)| command.contains(piece))
    );
}

#[test]
fn finding_the_holder() {
    let server = Server::start();
    server.sql("CREATE DATABASE other");
    let (holder, _elsewhere) = (
        server.hold("deploy", "job"),
        server.hold("-d other deploy", "other"),
    );
    assert!(
        server
            .ok(command(0))
            .contains(&format!(" {} ", holder.pid()))
    );
    assert!(
        server
            .ok(command(1))
            .lines()
            .any(|line| line.starts_with("other ") && line.contains("deploy"))
    );
}

#[test]
fn ending_a_holder() {
    let server = Server::start();
    let holder = server.hold("--survive 1 deploy", "job");
    server.ok(command(2));
    holder.finish().exits(75);
}

#[test]
#[ignore = "needs jq"]
fn alerts_and_graphs() {
    let server = Server::with_record();
    server.run(command(3)).exits(1);
    let holder = server.hold("deploy", "job");
    server.run(command(3)).exits(0).is_silent();
    assert!(
        server
            .ok(command(5))
            .starts_with(r#"pglock_held_seconds{database="postgres",key="deploy",backend=""#)
    );
    server.open("job");
    holder.finish().exits(0);
    server.ok(command(4));
    server.run("pglock deploy false").exits(1);
    server.run(command(4)).exits(1);
    server.ok("pglock deploy true");
    server.run(command(3)).exits(1);
    server.sql("UPDATE pglock.runs SET ended = NULL, lease = '1 h'");
    let follower = server.start("pglock deploy true");
    follower.await_stderr("recorded no end");
    server.run(command(3)).exits(1);
    server.control("stop");
    assert_ne!(server.run(command(3)).status, 0);
    assert_ne!(server.run(command(4)).status, 0);
}

#[test]
fn clearing_the_row_of_a_dead_host() {
    let server = Server::with_record();
    server.sql(&format!(
        "INSERT INTO pglock.runs (run, key, mode, lease) VALUES (gen_random_uuid(), {}, 'exclusive', '1 day')",
        server.ok("pglock --print-key deploy")
    ));
    let next = server.start("pglock deploy true");
    next.await_stderr("recorded no end");
    server.ok(include_str!("../../docs/record.md")
        .lines()
        .find(|it| it.starts_with("psql "))
        .unwrap());
    next.finish().exits(0);
}

#[test]
#[ignore = "needs PgBouncer"]
fn a_direct_connection_for_the_lock_lets_pause_return() {
    let server = Server::start();
    let pooler = Pooler::start(&server, "transaction", 3);
    let shell = pooler.with(
        "DIRECT_URL",
        format!("postgres://127.0.0.1:{}/postgres", server.port),
    );
    shell.ok(command(6));
    shell.ok(&command(6).replace("-c 'SELECT 1'", "-d pgbouncer -c PAUSE -c RESUME"));
    let leader = pooler.hold("--leader 1", "job");
    let first_job = server.await_file("job.in");
    server.revoke(1);
    // The lock is also held for a moment while the first job is being stopped.
    until("the second job", || {
        server.await_file("job.in") != first_job
    });
    let mut pause = pooler.start("psql -d pgbouncer -c PAUSE");
    throughout(seconds(2), "PAUSE waiting", || pause.is_running());
    assert_eq!(leader.stderr().matches("PAUSE").count(), 1);
}

#[test]
fn a_holder_keeps_a_smart_shutdown_waiting_until_it_gets_a_signal() {
    let server = Server::start();
    let holder = server.hold("1", "job");
    let waiter = server.queue("pglock 1 psql -c ''");
    server.as_owner("pg_ctl stop -m smart -W -D data");
    until("the shutdown", || server.log().contains("smart shutdown"));
    server
        .run("pglock --evict 1")
        .exits(69)
        .says("shutting down");
    holder.signal(SIGTERM);
    waiter.finish().exits(2).says("shutting down");
    until("its end", || !server.has("data/postmaster.pid"));
}
