//! This binary beside each earlier release, which scripts/test builds.

use crate::support::*;

const RELEASES: [&str; 2] = ["0.1", "0.2"];

fn path(release: &str) -> String {
    let directory = std::env::var("PGLOCK_RELEASES").expect("scripts/test sets PGLOCK_RELEASES");
    format!("{directory}/{release}/pglock")
}

/// Each release with this binary, in both orders.
fn pairs() -> impl Iterator<Item = (String, String)> {
    let both = |old: String| [(old.clone(), "pglock".into()), ("pglock".into(), old)];
    RELEASES.into_iter().map(path).flat_map(both)
}

#[test]
fn both_exclude_each_other_and_share_one_queue() {
    let cases = pairs().flat_map(|pair| [(pair.clone(), false), (pair, true)]);
    for ((first, second), has_record) in cases {
        let server = if has_record { Server::with_record() } else { Server::start() };
        let _holder = server.start(&format!("{first} name gate job"));
        server.await_file("job.in");
        server.run(&format!("{second} -n name true")).exits(1).says("held by pglock gate@");
        let waiters = [&second, &first, &second, &second, &first].into_iter().zip(1..);
        let waiters: Vec<_> = waiters
            .map(|(binary, n)| server.queue(&format!("{binary} -q name -c 'echo {n} >>log'")))
            .collect();
        assert_eq!(server.ok(&format!("{second} --list | grep -c '^name '")), "6");
        server.open("job");
        waiters.into_iter().for_each(|waiter| drop(waiter.finish().exits(0)));
        assert_eq!(server.turns(), "1 2 3 4 5");
    }
}

#[test]
fn nesting_slots_and_unlock_work_across_versions() {
    let server = Server::start();
    for (first, second) in pairs() {
        assert_eq!(
            server.ok(&format!("{first} --slots 1 1 {second} -n --slots 1 1 printenv PGLOCK_SLOT")),
            "1"
        );
        server.ok(&format!("{first} --hold 1 && {second} -n 1 true && {second} -u 1 && :"));
        assert_eq!(server.advisory_locks(), 0);
    }
    for release in RELEASES {
        server.ok(&format!("pglock --survive 1 1 {} -n 1 true", path(release)));
    }
}

#[test]
fn a_release_does_not_list_the_locks_that_were_added_since() {
    let server = Server::start();
    let pooler = Pooler::start(&server, "transaction", 3);
    let _holder = pooler.hold("1", "job");
    until("the timestamp", || server.advisory_locks() == 2);
    for release in RELEASES {
        assert_eq!(server.ok(&format!("{} --list", path(release))).lines().count(), 2);
    }
}

#[test]
fn a_release_that_is_evicted_is_named_and_runs_on() {
    let server = Server::start();
    for release in RELEASES {
        let holder = server.start(&format!("{} 1 gate {release}", path(release)));
        server.await_file(&format!("{release}.in"));
        server.run("pglock -w .5 --evict 1").exits(1).says("pglock gate@");
        server.open(release);
        holder.finish().exits(0);
    }
}

#[test]
fn a_waiter_gives_the_key_back_to_a_revoked_holder_across_versions() {
    for (first, second) in pairs().skip(2) {
        let server = Server::start();
        let holder = server.start(&format!("{first} --survive 2 1 stubborn A"));
        server.await_file("log");
        let waiter = server.queue(&format!("{second} --survive 2 1 -c 'echo B >>log'"));
        server.revoke(1);
        holder.await_stderr(" again");
        server.open("A");
        [holder, waiter].into_iter().for_each(|it| drop(it.finish().exits(0)));
        assert_eq!(server.turns(), "A B");
    }
}

#[test]
fn a_stopped_hold_of_a_release_hangs_nobody() {
    for release in RELEASES {
        let server = Server::start();
        let _holder = server.hold("31", "job");
        let script = "set -m; $OLD --hold 31 & gate script; kill -STOP -$!; pglock --hold 33; pglock -n 31 true; echo $?; pglock -u 33; echo $?; kill -9 -$!";
        let script = server.with("OLD", path(release)).start(script);
        until("the waiter", || server.ok("pglock --list 31").contains("waiting"));
        server.open("script");
        assert_eq!(script.finish().stdout, "1\n0\n");
    }
}
