//! Leader election, and the tokens that fence off a deposed leader.

use crate::support::*;

#[test]
fn a_follower_waits_from_before_the_server_is_up_and_ends_with_its_command() {
    let server = Server::unstarted("");
    let leader = server.start("pglock --leader 1 -c 'exit 3'");
    leader.await_stderr("trying again");
    server.control("start");
    leader.finish().exits(3);
}

#[test]
#[ignore = "needs PgBouncer"]
fn a_deposed_leader_queues_again_and_restarts_its_command() {
    for pooled in [false, true] {
        let server = Server::start();
        let pooler = Pooler::start(&server, "transaction", 3);
        let shell: &Shell = if pooled { &pooler } else { &server };
        let candidate = |name| {
            shell.start(&format!(
                "pglock --leader --kill-after 1 --lock-delay 2 1 stubborn {name}"
            ))
        };
        let first = candidate("A");
        server.await_file("log");
        let second = candidate("B");
        second.await_stderr("waiting");
        server.revoke(1);
        until("B's term", || server.turns() == "A B");
        second.signal(SIGKILL);
        until("A's second term", || server.turns() == "A B A");
        server.control("restart -m immediate");
        until("the second loss", || {
            first.stderr().matches("will stop it").count() == 2
        });
        until("the lock", || !server.holders(1).is_empty());
        server.write("log", "");
        server.await_file("log");
        server.open("A");
        first.finish().exits(0);
    }
}

#[test]
fn a_signal_ends_leader_and_follower_alike() {
    let server = Server::start();
    let leader = server.hold("--leader 1", "job");
    for process in [server.queue("pglock --leader 1 true"), leader] {
        process.signal(SIGTERM);
        process.finish().dies_of(SIGTERM);
    }
}

#[test]
fn a_follower_does_not_keep_trying_a_login_that_is_wrong() {
    Server::start()
        .run("pglock --leader -U nobody 1 true")
        .exits(69)
        .says("does not exist");
}

#[test]
#[ignore = "needs PgBouncer"]
fn tokens_grow_across_holders_and_crashes() {
    let server = Server::with_settings("synchronous_commit = off\nwal_writer_delay = 10s");
    server.sql("CREATE ROLE odd LOGIN");
    let pooler = Pooler::start(&server, "transaction", 3);
    let mut last = 0;
    for (shell, options) in [
        (&*server, ""),
        (&*server, "--xact"),
        (&*pooler, ""),
        (&*pooler, "--xact"),
        (&*server, ""),
    ] {
        until("the server", || {
            shell.run("pglock -U odd -d postgres 1 true").status == 0
        });
        let job = "-c 'echo $PGLOCK_TOKEN >token; exec gate job'";
        let holder = shell.start(&format!(
            "pglock -U odd -d postgres --fence {options} 1 {job}"
        ));
        let token: i64 = server.await_file("token").parse().unwrap();
        assert!(token > last && server.is_busy("1"), "{token} after {last}");
        last = token;
        server.control("restart -m immediate");
        holder.finish().exits(75);
        server.write("token", "");
    }
}
