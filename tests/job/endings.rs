//! Each row of the promise: job A's grandchild and job B append to one file, and never interleave.

use nix::sys::signal::{Signal, kill};

use crate::support::process::{Process, state};
use crate::support::*;

const NEXT: &str = "pglock -q 1 -c 'for i in 1 2 3 4 5; do echo B >>log; sleep .02; done'";
/// The grandchild leaves the command's process group and session, and ignores TERM.
const ESCAPING: &str = "-c 'setsid stubborn A & wait'";

struct Contest<'a> {
    server: &'a Server,
    holder: Process,
    next: Process,
}

impl<'a> Contest<'a> {
    /// `options` includes job A. `shell` may reach the server by a detour.
    fn new(server: &'a Server, shell: &Shell, options: &str) -> Self {
        let holder = shell.start(&format!("pglock 1 {options}"));
        server.await_file("log");
        Self {
            server,
            holder,
            next: server.queue(NEXT),
        }
    }

    /// Returns job A's status.
    #[track_caller]
    fn finish(self) -> process::Output {
        self.next.finish().exits(0);
        assert_eq!(self.server.turns(), "A B");
        let output = self.holder.finish();
        until("no process left", || self.server.processes().is_empty());
        output
    }
}

#[test]
fn the_lock_is_free_before_pglock_returns() {
    let server = Server::start();
    let mut other = server.client();
    for _ in 0..20 {
        assert!(
            server
                .command("pglock")
                .args(["1", "true"])
                .status()
                .unwrap()
                .success()
        );
        assert!(
            other
                .query_one("SELECT pg_try_advisory_xact_lock(1)", &[])
                .unwrap()
                .get::<_, bool>(0)
        );
    }
}

#[test]
fn pglock_waits_for_the_server_to_confirm_the_release() {
    let server = Server::start();
    let relay = Relay::to(server.port);
    let mut holder = server.over_tcp(relay.port).hold("1", "job");
    relay.set_silent(true);
    server.open("job");
    throughout(seconds(1), "pglock waiting", || holder.is_running());
    relay.set_silent(false);
    holder.finish().exits(0).is_silent();
    assert_eq!(server.advisory_locks(), 0);
}

#[test]
fn a_daemon_is_left_alone_and_holds_nothing() {
    let server = Server::start();
    server
        .run("pglock 1 -c 'gate daemon &'")
        .exits(0)
        .is_silent();
    let daemon = server.await_file("daemon.in");
    assert!(!server.is_busy("1"));
    server.await_no_pglock();
    assert!(state(&daemon).is_some());
}

#[test]
fn wait_all_keeps_the_lock_for_a_daemon() {
    let server = Server::start();
    let mut contest = Contest::new(
        &server,
        &server,
        "--wait-all -c 'setsid stubborn A & exit 3'",
    );
    assert!(contest.holder.is_running());
    server.open("A");
    contest.finish().exits(3);
}

#[test]
fn term_ends_a_wait_for_daemons() {
    let server = Server::start();
    let contest = Contest::new(
        &server,
        &server,
        "--wait-all --kill-after .2 -c 'stubborn A & echo $$ >pid'",
    );
    let command = server.await_file("pid");
    until("the command's end", || state(&command).is_none());
    contest.holder.signal(SIGTERM);
    contest.finish();
}

#[test]
fn signals_are_forwarded_once_and_the_command_takes_its_time() {
    let server = Server::start();
    let signals = [SIGTERM, SIGINT, SIGHUP, SIGQUIT, SIGUSR1, SIGUSR2];
    let traps: String = signals
        .iter()
        .map(|signal| format!("trap 'echo {signal} >>got' {signal}; "))
        .collect();
    server.write(
        "job",
        &format!("{traps} stubborn A & until wait; do :; done"),
    );
    let contest = Contest::new(&server, &server, "--kill-after 0 bash job");
    let mut expected = String::new();
    for signal in signals {
        contest.holder.signal(signal);
        expected += &format!("{signal}\n");
        until("the trap", || server.read("got") == expected);
    }
    throughout(seconds(1), "A has the lock", || server.turns() == "A");
    server.open("A");
    contest.finish().exits(0);
    assert_eq!(server.read("got"), expected);
}

#[test]
fn a_signal_to_both_processes_is_forwarded_once() {
    let server = Server::start();
    server.write(
        "job",
        "trap 'echo >>got' USR1; stubborn A & until wait; do :; done",
    );
    let contest = Contest::new(&server, &server, "bash job");
    let monitor = contest.holder.monitor().unwrap();
    kill(monitor, SIGUSR1).unwrap();
    contest.holder.signal(SIGUSR1);
    server.await_file("got");
    throughout(seconds(1), "one signal", || server.read("got") == "\n");
    server.open("A");
    contest.finish().exits(0);
}

#[test]
fn descendants_are_stopped_when_a_signal_ends_the_command() {
    for signal in [SIGTERM, SIGINT, SIGHUP, SIGQUIT] {
        let server = Server::start();
        let job =
            "--kill-after .2 -c 'trap \"exit 0\" TERM INT HUP QUIT; setsid stubborn A & wait'";
        let contest = Contest::new(&server, &server, job);
        contest.holder.signal(signal);
        contest.finish().exits(0);
    }
}

#[test]
fn descendants_get_term_before_kill_when_the_command_crashes() {
    let server = Server::start();
    server.write(
        "polite",
        "trap 'echo >termed; exit' TERM; echo >ready; while [ -e alive ]; do sleep .02; done",
    );
    let job = "--kill-after 2 -c 'sh polite & stubborn A & gate crash; kill -9 $$'";
    let contest = Contest::new(&server, &server, job);
    server.await_file("ready");
    server.open("crash");
    contest.finish().dies_of(SIGKILL);
    assert!(server.has("termed"));
}

#[test]
fn killing_pglock_or_its_group_stops_the_tree_first() {
    for strike in [Process::signal, Process::signal_group] {
        let server = Server::start();
        let contest = Contest::new(&server, &server, &format!("--kill-after .3 {ESCAPING}"));
        strike(&contest.holder, SIGKILL);
        contest.finish().dies_of(SIGKILL);
    }
}

#[test]
fn the_parent_keeps_the_lock_while_it_cleans_up_after_the_monitor() {
    let server = Server::start();
    let contest = Contest::new(&server, &server, ESCAPING);
    contest.holder.signal(SIGSTOP);
    contest.holder.signal_monitor(SIGKILL);
    throughout(seconds(1), "A has the lock", || server.turns() == "A");
    contest.holder.signal(SIGCONT);
    contest
        .finish()
        .exits(70)
        .says("monitor process was killed");
}

#[test]
fn cleaning_up_spares_children_that_pglock_was_born_with() {
    let server = Server::start();
    let holder = server.start("gate logger & exec pglock 1 gate job");
    let (logger, job) = (server.await_file("logger.in"), server.await_file("job.in"));
    holder.signal_monitor(SIGKILL);
    holder.finish().exits(70);
    assert!(state(&logger).is_some() && state(&job).is_none());
}

#[test]
fn the_kernel_kills_the_group_when_both_processes_die() {
    let server = Server::start();
    let contest = Contest::new(&server, &server, "-c 'stubborn A & wait'");
    // Stopped, the parent cannot clean up after the monitor.
    contest.holder.signal(SIGSTOP);
    contest.holder.signal_monitor(SIGKILL);
    contest.holder.signal(SIGKILL);
    contest.finish().dies_of(SIGKILL);
}

#[test]
fn stopping_any_part_of_pglock_leaves_the_lock_held() {
    let server = Server::start();
    let contest = Contest::new(&server, &server, &format!("--ttl 3 {ESCAPING}"));
    let holder = server.holders(1);
    contest.holder.signal_group(SIGSTOP);
    contest.holder.signal_monitor(SIGSTOP);
    throughout(seconds(4), "the same holder", || {
        server.holders(1) == holder
    });
    contest.holder.signal_group(Signal::SIGCONT);
    server.open("A");
    contest.finish().exits(0);
}

#[test]
fn a_monitor_that_is_stopped_while_it_lets_go_still_ends() {
    let server = Server::start();
    let relay = Relay::to(server.port);
    let holder = server.over_tcp(relay.port).hold("-v --ttl 6 1", "job");
    relay.set_silent(true);
    server.open("job");
    holder.await_stderr("ended with status 0");
    holder.signal_monitor(SIGSTOP);
    relay.set_silent(false);
    holder.finish().exits(0);
}

#[test]
#[ignore = "needs PgBouncer"]
fn on_a_silent_network_the_tree_is_dead_before_the_server_frees_the_lock() {
    for (pooled, options) in [(false, ""), (false, "--xact"), (true, "")] {
        let server = Server::start();
        let pooler = Pooler::start(&server, "transaction", 3);
        let relay = Relay::to(if pooled { pooler.port } else { server.port });
        let options = format!("--ttl 3 {options} {ESCAPING}");
        let contest = Contest::new(&server, &server.over_tcp(relay.port), &options);
        relay.set_silent(true);
        contest.finish().exits(75).says("no answer from the server");
    }
}

#[test]
#[ignore = "needs PgBouncer"]
fn one_round_trip_starts_the_command_and_already_sets_the_lease() {
    let server = Server::start();
    let pooler = Pooler::start(&server, "transaction", 3);
    for port in [server.port, pooler.port] {
        server.write("log", "");
        let relay = Relay::to(port);
        relay.go_silent_after(1);
        let holder = server
            .over_tcp(relay.port)
            .start(&format!("pglock 1 --ttl 3 {ESCAPING}"));
        server.await_file("log");
        server.ok(NEXT);
        assert_eq!(server.turns(), "A B");
        holder.finish().exits(75);
    }
}

#[test]
fn a_blocked_stderr_does_not_delay_stopping() {
    let server = Server::start();
    let relay = Relay::to(server.port);
    server.ok("mkfifo full");
    let _reader = server.start("gate reader <>full");
    let job = "--ttl 3 -c 'cat /dev/zero >&2 & stubborn A & wait' 2>full";
    let contest = Contest::new(&server, &server.over_tcp(relay.port), job);
    relay.set_silent(true);
    until("B's turn", || server.turns().contains('B'));
    server.open("reader");
    contest.finish().exits(75);
}

#[test]
fn revocation_is_noticed_at_once_and_lock_delay_outlasts_the_old_job() {
    let server = Server::start();
    let holder = server.start(&format!(
        "pglock 1 --keepalive 1h --kill-after .2 {ESCAPING}"
    ));
    server.await_file("log");
    let next = server.queue(&format!("{NEXT} --lock-delay 2"));
    server.revoke(1);
    Contest {
        server: &server,
        holder,
        next,
    }
    .finish()
    .exits(75)
    .says("administrator command");
}

#[test]
fn a_lock_lost_during_the_delay_starts_nothing() {
    let server = Server::start();
    let run = server.start("pglock -n --lock-delay 1h 1 touch ran");
    until("the lock", || !server.holders(1).is_empty());
    let _other = server.start("(echo 'SELECT pg_advisory_lock(1);'; gate psql) | psql");
    server.await_sql("SELECT count(*) FROM pg_locks WHERE NOT granted", 1);
    server.revoke(1);
    run.finish().exits(1).says("trying again");
    assert!(!server.has("ran"));
}

#[test]
#[ignore = "needs namespaces"]
fn as_pid_1_it_forwards_signals_and_stops_the_tree() {
    let server = Server::start();
    let unshare = "unshare --user --map-current-user --pid --fork --mount-proc";
    let holder = server.start(&format!("{unshare} pglock 1 --kill-after .2 {ESCAPING}"));
    server.await_file("log");
    let next = server.queue(NEXT);
    // The child of unshare is pglock's parent.
    holder.signal_monitor(SIGTERM);
    Contest {
        server: &server,
        holder,
        next,
    }
    .finish()
    .exits(143);
}

#[test]
fn under_nohup_a_hangup_changes_nothing() {
    let server = Server::start();
    let holder = server.start(&format!("nohup pglock 1 {ESCAPING}"));
    server.await_file("log");
    let next = server.queue(&format!("nohup {NEXT}"));
    holder.signal_group(SIGHUP);
    next.signal_group(SIGHUP);
    throughout(seconds(1), "A has the lock", || server.turns() == "A");
    server.open("A");
    Contest {
        server: &server,
        holder,
        next,
    }
    .finish()
    .exits(0);
}
