//! The commands in docs/operations.md, taken from the page itself, do what it says.

use crate::support::*;

const PAGE: &str = include_str!("../docs/operations.md");
/// A piece of each command, by which a test below asks for it.
const COMMANDS: [&str; 8] = [
    "--list deploy\n",
    "--list --all\n",
    "kill \"",
    "pg_terminate",
    "--check",
    "pglock_held",
    "pglock.jsonl",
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
    assert!(commands().zip(COMMANDS).all(|(command, piece)| command.contains(piece)));
}

#[test]
fn finding_the_holder() {
    let server = Server::start();
    server.sql("CREATE DATABASE other");
    let (holder, _elsewhere) =
        (server.hold("deploy", "job"), server.hold("-d other deploy", "other"));
    assert!(server.ok(command(0)).contains(&format!(" {} ", holder.pid())));
    assert!(
        server
            .ok(command(1))
            .lines()
            .any(|line| line.starts_with("other ") && line.contains("deploy"))
    );
}

#[test]
fn ending_a_holder_by_signal() {
    let server = Server::start();
    for (options, name) in [("", "plain"), ("--leader", "leader"), ("--survive 1", "survivor")] {
        let holder = server.hold(&format!("{options} deploy"), name);
        server.ok(command(2));
        holder.finish().dies_of(SIGTERM);
        assert_eq!(server.advisory_locks(), 0);
    }
    let script = server.start("pglock --hold deploy; gate script & wait");
    server.await_file("script.in");
    server.ok(command(2));
    script.finish().dies_of(SIGTERM);
    server.await_no_pglock();
}

#[test]
fn ending_a_holders_backend() {
    let server = Server::start();
    let holder = server.hold("deploy", "plain");
    server.ok(command(3));
    holder.finish().exits(75);
    let survivor = server.hold("--survive 3 deploy", "survivor");
    server.ok(command(3));
    survivor.await_stderr(" again");
}

#[test]
fn alerts_and_graphs() {
    let server = Server::start();
    server.run(command(4)).exits(1);
    let holder = server.hold("--log pglock.jsonl deploy", "job");
    server.run(command(4)).exits(0).is_silent();
    assert!(
        server
            .ok(command(5))
            .starts_with(r#"pglock_held_seconds{database="postgres",key="deploy",backend=""#)
    );
    server.open("job");
    holder.finish().exits(0);
    let time = server.ok(command(6));
    server.run("pglock --log pglock.jsonl deploy false").exits(1);
    assert!(time.ends_with('Z') && server.ok(command(6)) == time);
    server.control("stop");
    server.run(command(4)).exits(1);
}

#[test]
fn a_direct_connection_for_the_lock_lets_pause_return() {
    let server = Server::start();
    let pooler = Pooler::start(&server, "transaction", 3);
    let shell = pooler.with("DIRECT_URL", format!("postgres://127.0.0.1:{}/postgres", server.port));
    shell.ok(command(7));
    shell.ok(&command(7).replace("-c 'SELECT 1'", "-d pgbouncer -c PAUSE -c RESUME"));
    let leader = pooler.hold("--leader 1", "job");
    let first_job = server.await_file("job.in");
    server.revoke(1);
    // The lock is also held for a moment while the first job is being stopped.
    until("the second job", || server.await_file("job.in") != first_job);
    let mut pause = pooler.start("psql -d pgbouncer -c PAUSE");
    throughout(seconds(2), "PAUSE waiting", || pause.is_running());
    assert_eq!(leader.stderr().matches("PAUSE").count(), 1);
}
