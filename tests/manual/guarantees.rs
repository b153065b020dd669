//! The table that opens docs/guarantees.md, row by row, without the record and with it.

use nix::sys::signal::Signal;

use crate::support::process::{Output, Process};
use crate::support::*;

const NEXT: &str = "-c 'echo B >>log; sleep .2'";

/// A holder whose job only KILL stops, behind a link that can fail.
struct Scene {
    holder: Process,
    relay: Relay,
    server: Server,
}

impl Scene {
    fn new(has_record: bool, options: &str) -> Self {
        Self::on(
            if has_record {
                Server::with_record()
            } else {
                Server::start()
            },
            options,
        )
    }

    fn on(server: Server, options: &str) -> Self {
        let relay = Relay::to(server.port);
        let line = format!("pglock {options} 1 -c 'stubborn A & wait'");
        let holder = server.over_tcp(relay.port).start(&line);
        server.await_file("log");
        Self {
            holder,
            relay,
            server,
        }
    }

    fn waiter(&self) -> Process {
        self.server.queue(&format!("pglock 1 {NEXT}"))
    }

    /// Runs a newcomer on the server at `port`, and returns whether it ran beside the holder's job.
    fn overlaps_at(&self, port: u16) -> bool {
        let beside = "-c 'echo B >>log; n=$(wc -l <log); sleep .5; test $(wc -l <log) -gt $n'";
        let output = self
            .server
            .over_tcp(port)
            .run(&format!("pglock 1 {beside}"));
        assert!([0, 1].contains(&output.status), "{output:?}");
        output.status == 0
    }

    /// A newcomer wins on the server at `port`, and only then can the holder reach that.
    fn let_a_newcomer_in_first(self, port: u16, has_record: bool) {
        if !has_record {
            self.holder.await_stderr("paused the job");
        }
        let next = self
            .server
            .over_tcp(port)
            .start(&format!("pglock 1 {NEXT}"));
        if has_record {
            next.await_stderr("recorded no end");
        } else {
            until("the newcomer", || self.server.turns() == "A B");
            until("its end", || {
                self.server
                    .processes()
                    .iter()
                    .all(|it| !it.contains("echo B"))
            });
        }
        self.relay.retarget(port);
        self.holder.finish().exits(75);
        next.finish().exits(0);
        // Without the record, the old job cleans up after the new one, under the lock.
        assert_eq!(
            self.server.turns(),
            if has_record { "A B" } else { "A B A" }
        );
    }

    /// Returns how the holder and the waiter ended, once their jobs have taken turns.
    fn take_turns(self, waiter: Process) -> [Output; 2] {
        let outputs = [self.holder.finish(), waiter.finish().exits(0)];
        assert_eq!(self.server.turns(), "A B");
        outputs
    }
}

fn in_both_columns(test: impl Fn(bool) + Sync) {
    in_parallel([false, true], test);
}

#[test]
fn a_signal_a_time_limit_or_a_kill_stops_the_job_before_the_lock_is_freed() {
    type Strike = fn(&Process);
    let faults: [(&str, Strike, i32); 4] = [
        ("", |holder| holder.signal(SIGTERM), -15),
        ("--max-runtime 3", |_| (), 124),
        ("", |holder| holder.signal(SIGKILL), -9),
        ("", |holder| holder.signal_monitor(SIGKILL), 70),
    ];
    in_both_columns(|has_record| {
        for (options, strike, status) in faults {
            let scene = Scene::new(has_record, &format!("--kill-after .3 {options}"));
            let waiter = scene.waiter();
            strike(&scene.holder);
            let [holder, waiter] = scene.take_turns(waiter);
            holder.exits(status);
            waiter.never_says("recorded no end");
        }
    });
}

#[test]
fn killing_both_processes_kills_the_group_and_with_the_record_costs_the_lease() {
    in_both_columns(|has_record| {
        let scene = Scene::new(has_record, "--ttl 4");
        let waiter = scene.waiter();
        // Stopped, the parent cannot clean up after the monitor.
        scene.holder.signal(SIGSTOP);
        scene.holder.signal_monitor(SIGKILL);
        scene.holder.signal(SIGKILL);
        let [_, waiter] = scene.take_turns(waiter);
        assert_eq!(waiter.stderr.contains("recorded no end"), has_record);
    });
}

#[test]
fn stop_leaves_the_lock_held() {
    in_both_columns(|has_record| {
        let scene = Scene::new(has_record, "--ttl 3");
        let waiter = scene.waiter();
        scene.holder.signal_group(SIGSTOP);
        scene.holder.signal_monitor(SIGSTOP);
        throughout(seconds(4), "A has the lock", || scene.server.turns() == "A");
        scene.holder.signal_group(Signal::SIGCONT);
        scene.server.open("A");
        let [holder, _] = scene.take_turns(waiter);
        holder.exits(0);
    });
}

#[test]
fn a_short_silence_is_ridden_out_and_a_long_one_kills_the_job_first() {
    in_both_columns(|has_record| {
        let scene = Scene::new(has_record, "--ttl 6");
        let waiter = scene.waiter();
        for (is_silent, span) in [(true, 2), (false, 5)] {
            scene.relay.set_silent(is_silent);
            throughout(seconds(span), "no loss", || {
                !scene.holder.stderr().contains("stopping")
            });
        }
        scene.relay.set_silent(true);
        let [holder, _] = scene.take_turns(waiter);
        holder.exits(75);
    });
}

#[test]
fn a_revoked_holder_pauses_its_job_and_takes_the_lock_back() {
    in_both_columns(|has_record| {
        let scene = Scene::new(has_record, "--kill-after 1");
        let waiter = scene.waiter();
        scene.server.revoke(1);
        let [holder, _] = scene.take_turns(waiter);
        holder.exits(75);

        // The holder hears of the restart at once, and is slow to find the server again.
        let scene = Scene::new(has_record, "--kill-after 5");
        scene.relay.retarget(closed_port());
        scene.server.control("restart");
        let port = scene.server.port;
        scene.let_a_newcomer_in_first(port, has_record);
    });
}

#[test]
fn a_revocation_during_a_short_silence_overlaps_only_without_the_record() {
    in_both_columns(|has_record| {
        let scene = Scene::new(has_record, "--ttl 12");
        scene.relay.set_silent(true);
        scene.server.revoke(1);
        assert_eq!(scene.overlaps_at(scene.server.port), !has_record);
        scene.holder.finish().exits(75);
    });
}

#[test]
fn a_primary_that_hangs_for_longer_than_the_pauses_delay_overlaps_nothing() {
    in_both_columns(|has_record| {
        let primary = Server::with_settings("synchronous_standby_names = '*'");
        let standby = primary.standby();
        if has_record {
            primary.ok("pglock --init");
        }
        let scene = Scene::on(primary, "--ttl 1h --keepalive 1 --kill-after .3");
        standby.sql("ALTER SYSTEM SET synchronous_standby_names = ''");
        standby.control("reload");
        scene.relay.retarget(closed_port());
        scene.relay.forget();
        standby.control("promote");
        scene.let_a_newcomer_in_first(standby.port, has_record);
    });
}

#[test]
fn survive_runs_on_and_delays_the_start_only_without_the_record() {
    in_both_columns(|has_record| {
        let scene = Scene::new(has_record, "-v --survive 4");
        let is_delayed = scene.holder.stderr().contains("starting in");
        assert_eq!(is_delayed, !has_record);
        scene.server.control("restart");
        scene.holder.await_stderr(" again");
        scene.server.open("A");
        scene.holder.finish().exits(0);
    });
}

#[test]
fn a_split_brain_overlaps_even_with_the_record() {
    in_both_columns(|has_record| {
        let primary = if has_record {
            Server::with_record()
        } else {
            Server::start()
        };
        let standby = primary.standby();
        standby.control("promote");
        assert!(Scene::on(primary, "").overlaps_at(standby.port));
    });
}
