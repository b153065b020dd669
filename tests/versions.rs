//! This binary beside the first release, which scripts/test builds.

use crate::support::*;

fn with_release(server: &Server) -> Shell {
    let release = std::env::var("PGLOCK_RELEASED").expect("scripts/test sets PGLOCK_RELEASED");
    server.with("OLD", release).with("NEW", "pglock")
}

const PAIRS: [(&str, &str); 2] = [("$OLD", "$NEW"), ("$NEW", "$OLD")];

#[test]
fn both_exclude_each_other_and_share_one_queue() {
    for (first, second) in PAIRS {
        let server = Server::start();
        let shell = with_release(&server);
        let _holder = shell.start(&format!("{first} name gate job"));
        server.await_file("job.in");
        shell.run(&format!("{second} -n name true")).exits(1).says("held by pglock gate@");
        let waiters = [second, first, second, second, first].into_iter().zip(1..);
        let waiters: Vec<_> = waiters
            .map(|(binary, n)| {
                server.queue_from(&shell, &format!("{binary} -q name -c 'echo {n} >>log'"))
            })
            .collect();
        assert_eq!(shell.ok(&format!("{second} --list | grep -c '^name '")), "6");
        server.open("job");
        waiters.into_iter().for_each(|waiter| drop(waiter.finish().exits(0)));
        assert_eq!(server.turns(), "1 2 3 4 5");
    }
}

#[test]
fn nesting_slots_and_unlock_work_across_versions() {
    let server = Server::start();
    let shell = with_release(&server);
    for (first, second) in PAIRS {
        assert_eq!(
            shell.ok(&format!("{first} --slots 1 1 {second} -n --slots 1 1 printenv PGLOCK_SLOT")),
            "1"
        );
        shell.ok(&format!("{first} --hold 1 && {second} -n 1 true && {second} -u 1 && :"));
        assert_eq!(server.advisory_locks(), 0);
    }
    shell.ok("$NEW --survive 1 1 $OLD -n 1 true");
}

#[test]
fn the_release_does_not_list_the_locks_that_were_added_since() {
    let server = Server::start();
    let pooler = Pooler::start(&server, "transaction", 3);
    let _holder = pooler.hold("1", "job");
    until("the timestamp", || server.advisory_locks() == 2);
    assert_eq!(with_release(&server).ok("$OLD --list").lines().count(), 2);
}

#[test]
fn a_stopped_hold_of_the_release_hangs_nobody() {
    let server = Server::start();
    let _holder = server.hold("31", "job");
    let script = "pglock --hold 33; set -m; $OLD --hold 31 & gate script; kill -STOP -$!; pglock -n 31 true; echo $?; pglock -u 33; echo $?; kill -9 -$!";
    let script = with_release(&server).start(script);
    until("the waiter", || server.ok("pglock --list 31").contains("waiting"));
    server.open("script");
    assert_eq!(script.finish().stdout, "1\n0\n");
}
