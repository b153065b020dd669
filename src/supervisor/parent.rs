//! The process that the caller sees. It relays signals, mirrors the status, and stops the job if
//! the monitor is killed, as the monitor does if the parent is.

use std::os::fd::{AsFd, AsRawFd};
use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;
use std::time::Duration;

use anyhow::{Context, Result};
use libc::{SIGCONT, SIGHUP};
use nix::sys::wait::waitpid;
use nix::unistd::{Pid, getsid};

use super::channel::{ParentsEnd, ToMonitor, ToParent};
use super::job_handle::JobHandle;
use super::machine::READ_BEFORE_SIGNAL;
use super::plan::{Plan, Work};
use crate::job::ancestors;
use crate::job::command::Command;
use crate::job::dead_man_switch::DeadManSwitch;
use crate::job::processes::Top;
use crate::job::signals::{Origin, Recipient, RequestsToEnd, Signals, TERMINATING};
use crate::job::spared::{OwnServer, Spared};
use crate::job::stopped::continue_if_stopped;
use crate::lock::postgres::orphaned;
use crate::notice::Notice;
use crate::outcome::{Failure, Outcome};
use crate::report::{self, messages};
use crate::script::follow::{self, Stderr};
use crate::sessions::evidence::JobSockets;
use crate::sessions::sockets::watch::SocketWatch;
use crate::sys::{self, Process, SingleThreaded};
use crate::time::Moment;

pub struct Parent<'a> {
    pub plan: &'a Plan,
    pub monitor: Pid,
    pub channel: ParentsEnd,
    pub switch: DeadManSwitch,
    pub spared: Spared,
}

impl Parent<'_> {
    pub fn run(mut self, single_threaded: SingleThreaded) -> Result<ExitStatus> {
        let mut signals = Signals::catch_all().context("cannot catch signals")?;

        let mut detached = None;
        let mut fork_failure = Ok(());
        loop {
            let ready = sys::wait_readable(
                &[signals.descriptors(), vec![self.channel.as_fd()]].concat(),
                None,
            );
            self.relay(&mut signals);
            if !ready.contains(&self.channel.as_fd().as_raw_fd()) {
                // As PID 1 we are sent the whole container's orphans.
                while matches!(sys::reap(), sys::Reaped::Child(..)) {}
                continue;
            }
            match self.channel.receive() {
                Some(ToParent::Done(status)) => {
                    let _ = waitpid(self.monitor, None);
                    return fork_failure
                        .map(|()| ExitStatus::from_raw(status))
                        .context("cannot start a process");
                }
                // The script has to go on, so a copy of us stays behind to watch the monitor.
                Some(ToParent::Holding) => match single_threaded.fork() {
                    Ok(Some(_)) => return Ok(ExitStatus::default()),
                    Ok(None) => {
                        detached = Some(follow::detach().unwrap_or(Stderr::Kept));
                        self.spared.inherited = None;
                    }
                    Err(error) => {
                        self.channel.send(ToMonitor::Abort);
                        fork_failure = Err(error);
                    }
                },
                Some(ToParent::Sync) => self.channel.send(ToMonitor::InSync),
                Some(ToParent::SpareServer(postmaster, directory)) => {
                    self.spared.server = Some(OwnServer {
                        postmaster: Pid::from_raw(postmaster),
                        data_directory: directory.into(),
                    });
                }
                Some(ToParent::SpareTunnel(pid)) => {
                    self.spared.tunnel = sys::process(Pid::from_raw(pid))
                }
                None => break,
            }
        }
        // The channel closes before the monitor's children become ours, and a walk of the tree in
        // between could miss them.
        let _ = waitpid(self.monitor, None);
        single_threaded.allow_threads();
        Ok(self.clean_up(detached, &mut signals))
    }

    fn relay(&self, signals: &mut Signals) {
        for mut signal in signals.take() {
            // A terminal sends its hang-up to the session's leader alone.
            if (signal.number, signal.origin) == (SIGHUP, Origin::Terminal)
                && getsid(None) == Ok(Pid::this())
            {
                signal.origin = Origin::HangUp;
            }
            self.channel.send(ToMonitor::Signal(signal));
            sys::kill(self.monitor, SIGCONT);
        }
    }

    /// The dead-man switch keeps the connection open, but nobody sends heartbeats, and the lease
    /// may have almost run out. So there is no time for TERM.
    fn clean_up(self, detached: Option<Stderr>, signals: &mut Signals) -> ExitStatus {
        let mut ancestors = Vec::new();
        let top = match (&self.plan.work, detached) {
            (Work::Script(script), Some(stderr)) => {
                ancestors = ancestors::that_act_on_a_stop(script.process.pid);
                script.borrow_stderr(stderr);
                script.top()
            }
            _ => Top::Command(Command::orphaned(self.switch.target())),
        };
        let began_at = Moment(Process::find(Pid::this()).started);
        let ports = self.plan.login.settings.ports();
        let mut job = JobHandle::new(self.plan, top, self.spared.clone(), ports, began_at);
        // A frozen job does no more than a dead one, and its sockets can still be read.
        job.freeze(READ_BEFORE_SIGNAL, None);
        let has_container = job.containers.exist();
        let mut pause = Duration::from_millis(1);
        while !job.processes.is_empty(None) {
            job.kill(false);
            std::thread::sleep(pause);
            pause = (pause * 2).min(Duration::from_secs(1));
        }
        let sockets = job
            .sockets
            .as_ref()
            .map_or_else(JobSockets::none, SocketWatch::so_far);
        drop(job);
        // A server that the job started may be in its group.
        self.switch.aim_at(None);
        // The monitor may have stopped them for a pause.
        for ancestor in ancestors.into_iter().rev() {
            continue_if_stopped(ancestor);
        }
        report::error(match detached {
            Some(_) => {
                "pglock's monitor process was killed, so the script has lost its lock; its job got KILL"
            }
            None => "pglock's monitor process was killed; any job that it ran got KILL",
        });

        let (outcome, subject) = (Outcome::Failed(Failure::Internal), self.plan.subject());
        if has_container {
            messages::show(&subject, &Notice::ContainerLeftRunning);
        }
        let ending = self.plan.ending(outcome, true, false);
        let mut requests = RequestsToEnd::default();
        let mut patience = |can_only_wait| {
            let asking = signals
                .take()
                .into_iter()
                .filter(|it| TERMINATING.contains(&it.number));
            asking
                .filter_map(|it| {
                    requests.add(it.number, Recipient::Parent, Moment::now(), can_only_wait)
                })
                .min()
        };
        orphaned::clean_up(
            &self.plan.invocation,
            &self.plan.login,
            sockets,
            ending,
            &mut patience,
            &|notice| messages::show(&subject, &notice),
        );
        self.switch.drop_connections();
        self.spared.end_tunnel();
        self.plan.log(None, outcome);
        self.plan.status_of(outcome)
    }
}
