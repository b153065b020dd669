//! The migration recipe under the signals with which CI runners and container engines cancel a step.

use nix::sys::signal::kill;
use nix::unistd::Pid;

use crate::support::process::{Process, state};
use crate::support::statements::{WORK, WORKING};
use crate::support::*;

#[derive(Clone, Copy, Debug)]
enum Runner {
    /// INT to the step's process, then TERM, then KILL.
    GitHub,
    /// TERM to the step's process group, and later KILL.
    GitLabShell,
    /// TERM to each process, the highest pid first, and up to 6 s for each to end.
    GitLabContainer,
    /// TERM to each process that has the step's cookie in its environment. INT is ignored.
    Jenkins,
    /// TERM to the first process, and later KILL to all. Kubernetes does the same.
    Docker,
}

const RUNNERS: [Runner; 5] = [
    Runner::GitHub,
    Runner::GitLabShell,
    Runner::GitLabContainer,
    Runner::Jenkins,
    Runner::Docker,
];

/// A step that is in its first migration. Its directory has no other process.
fn start_step(server: &Server, shell: &Shell, runner: Runner) -> (Shell, Process) {
    let readme = include_str!("../../README.md");
    let line = readme
        .lines()
        .find(|it| it.ends_with("./migrate.sh"))
        .unwrap();
    let shell = shell.in_subdirectory();
    // Such a runner ends psql before pglock hears of anything.
    let is_strict = matches!(runner, Runner::GitLabContainer | Runner::Jenkins);
    let options = if is_strict { "-e" } else { "" };
    shell.write(
        "migrate.sh",
        &format!("#!/bin/bash {options}\npsql -c '{WORK}'\necho >second\n"),
    );
    shell.ok("chmod +x migrate.sh");
    let prefix = if matches!(runner, Runner::Jenkins) {
        "trap '' INT;"
    } else {
        ""
    };
    let step = shell.start(&format!("{prefix} {line}"));
    server.await_sql(&format!("{WORKING} AND now() > query_start + '1.2s'"), 1);
    (shell, step)
}

/// Sends everything but the last KILL.
fn cancel(runner: Runner, shell: &Shell, step: &mut Process) {
    let is_waiting = |step: &Process| step.stderr().contains("keeping the lock");
    let mut pids: Vec<Pid> = shell.pids();
    pids.sort_by_key(|pid| -pid.as_raw());
    match runner {
        Runner::GitHub => {
            step.signal(SIGINT);
            until("the step's answer", || {
                !step.is_running() || is_waiting(step)
            });
            if step.is_running() {
                step.repeat_signal(SIGTERM);
            }
        }
        Runner::GitLabShell => step.signal_group(SIGTERM),
        Runner::Docker => step.signal(SIGTERM),
        Runner::GitLabContainer | Runner::Jenkins => {
            for pid in pids {
                let is_alive = || state(&pid.to_string()).is_some();
                if is_alive() && kill(pid, SIGTERM).is_ok() {
                    until("its answer", || !is_alive() || is_waiting(step));
                    std::thread::sleep(seconds(1) / 2);
                }
            }
        }
    }
}

#[test]
fn the_migration_ends_and_no_other_begins() {
    in_parallel(RUNNERS, |runner| {
        let server = Server::start();
        let (shell, mut step) = start_step(&server, &server.tcp(), runner);
        cancel(runner, &shell, &mut step);
        assert_ne!(step.finish().status, 0, "{runner:?}");
        assert_eq!(server.sql(WORKING), "0", "{runner:?}");
        assert!(!shell.has("second"), "{runner:?}");
    });
}

#[test]
#[ignore = "needs PgBouncer"]
fn behind_a_pooler_the_lock_outlasts_the_statement() {
    in_parallel(RUNNERS, |runner| {
        let server = Server::start();
        let pooler = Pooler::start(&server, "transaction", 4);
        let (shell, mut step) = start_step(&server, &pooler, runner);
        cancel(runner, &shell, &mut step);
        step.await_stderr("comes twice");
        if matches!(runner, Runner::GitHub) {
            step.signal(SIGKILL);
        }
        throughout(seconds(6), &format!("{runner:?}"), || {
            server.is_busy("migrate")
        });
        assert_eq!(server.cancel(WORKING), "t");
        server.await_no_pglock();
        assert!(!shell.has("second"), "{runner:?}");
    });
}
