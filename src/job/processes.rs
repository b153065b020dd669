//! The set of a job's processes. Only here are they found, frozen and signalled.
//!
//! Every signal to the whole job comes after a freeze, or a child that was forked just then would
//! miss it. Going through the processes takes as long as the job is big, so it ends at `until`, when
//! there is another signal to send.

use std::collections::HashSet;
use std::os::fd::OwnedFd;
use std::time::Duration;

use libc::SIGSTOP;
use nix::unistd::{Pid, getpgid, getsid};

use super::ancestors;
use super::command::Command;
use super::monitor_name::is_holding_monitor;
use super::spared::Spared;
use super::stopped::{Stopped, await_stop};
use super::tree::{self, Children};
use crate::sys::{self, Process};
use crate::time::Moment;

/// A tree that we may not signal never stands still.
const MAX_ROUNDS: usize = 20;
/// How long KILL may wait for a script and its ancestors to come to rest.
const WAIT_BEFORE_KILL: Duration = Duration::from_millis(20);

pub enum Top {
    /// Its descendants all stay under us.
    Command(Command),
    /// What `--hold` follows. A shell that somebody types at is no part of the job, and only its
    /// nested pglocks are.
    Script {
        process: Process,
        is_interactive: bool,
    },
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Purpose {
    /// It leaves out pg_ctl and nested pglocks.
    Pause,
    Stop,
    Kill,
}

pub struct Processes {
    pub top: Top,
    pub spared: Spared,
    /// The nested pglocks that are connected. Under `--hold` they need not descend from the script.
    pub nested: Vec<Pid>,
    /// Every CONT goes through this, since another pglock may have paused the same processes.
    pub stopped: Stopped,
    /// All that has been seen since the stop began. A script's orphans leave its tree, but not this.
    known: Option<Vec<Process>>,
    /// Given up whenever /proc has to be read, so that it always can be.
    spare_descriptor: Vec<OwnedFd>,
}

impl Processes {
    pub fn new(top: Top, spared: Spared) -> Self {
        Self {
            top,
            spared,
            nested: Vec::new(),
            stopped: Stopped::default(),
            known: None,
            spare_descriptor: sys::reserve_descriptors(1).unwrap_or_default(),
        }
    }

    /// The process whose descendants are the job.
    pub fn covered(&self) -> Pid {
        match &self.top {
            Top::Command(_) => Pid::this(),
            Top::Script { process, .. } => process.pid,
        }
    }

    /// Until it is reaped.
    pub fn command(&self) -> Option<Pid> {
        match &self.top {
            Top::Command(command) => command.pid,
            Top::Script { .. } => None,
        }
    }

    /// The script, while it runs and is part of the job.
    fn script(&self) -> Option<Process> {
        match self.top {
            Top::Script {
                process,
                is_interactive: false,
            } if process.is_running() => Some(process),
            _ => None,
        }
    }

    /// What a stop has found so far, parents first.
    pub fn known(&self) -> Option<&[Process]> {
        self.known.as_deref()
    }

    /// The process group, if the job has one that may be signalled as a whole.
    fn group(&self) -> Option<Pid> {
        match &self.top {
            Top::Command(command) => command.live_group(&self.spared),
            Top::Script { .. } => None,
        }
    }

    fn roots(&mut self, children: &Children, until: Option<Moment>) -> Vec<Pid> {
        if let Top::Command(command) = &mut self.top {
            return command.roots(children);
        }
        let mut roots = Vec::from_iter(self.script().map(|script| script.pid));
        roots.extend(&self.nested);
        if let Some(known) = &mut self.known {
            // One may have become the lock's server since it was seen.
            let is_member = |it: &Process| it.is_running() && !self.spared.includes(it.pid);
            known.retain(|process| tree::is_late(until) || is_member(process));
            roots.extend(known.iter().map(|process| process.pid));
        }
        roots
    }

    /// The processes that are alive, parents first.
    pub fn list(&mut self, until: Option<Moment>) -> Vec<Process> {
        let children = Children::without(&self.spared);
        let mut found = Vec::new();
        children.walk(&self.roots(&children, until), until, |pid| {
            found.extend(Some(Process::find(pid)).filter(|it| !it.ended));
        });
        found
    }

    /// Those that are still in the command's session. A daemon mostly leaves it.
    pub fn steps(&mut self, until: Option<Moment>) -> Vec<Process> {
        let mut found = self.list(until);
        if let Top::Command(command) = &self.top {
            found.retain(|process| getsid(Some(process.pid)).ok() == command.session);
        }
        found
    }

    /// Sends STOP to every process, and returns those that it reached.
    pub fn freeze(&mut self, purpose: Purpose, until: Option<Moment>) -> Vec<Process> {
        self.spare_descriptor.clear();
        self.stopped.cancel_resume();
        if purpose != Purpose::Pause {
            self.stopped.let_run(Vec::new());
            let paused = self.stopped.processes();
            self.known.get_or_insert_with(|| paused.to_vec());
        }
        // The kernel stops a group in one call, but its parents and children in no order.
        let group = self.group();
        if let Some(group) = group
            && (purpose != Purpose::Pause || !sys::can_list_processes())
        {
            self.stopped.stop_group(group);
        }
        let mut wait_until = until;
        if purpose == Purpose::Kill {
            // These need no search, and the lease may be running out.
            for &process in self.known.iter().flatten() {
                let pid = process.pid;
                if pid != self.covered()
                    && !is_in(pid, group)
                    && process.is_running()
                    && !self.spared.includes(pid)
                {
                    sys::kill(pid, SIGSTOP);
                }
            }
            wait_until = Some(Moment::after(WAIT_BEFORE_KILL));
        }
        let found = self.stop_unnoticed(purpose, wait_until, until);
        if purpose != Purpose::Pause {
            self.remember(&found);
            // They have to act on their signal, whoever stopped them.
            self.stopped.adopt(&found);
        }
        self.spare_descriptor = sys::reserve_descriptors(1).unwrap_or_default();
        found
    }

    /// A script's parent, such as a shell or sudo, must not take the stop for Ctrl-Z.
    fn stop_unnoticed(
        &mut self,
        purpose: Purpose,
        wait_until: Option<Moment>,
        until: Option<Moment>,
    ) -> Vec<Process> {
        let Some(Process { pid: script, .. }) = self.script() else {
            return self.stop_all(purpose, None, until);
        };
        let ancestors = ancestors::that_act_on_a_stop(script);
        // A script that is waiting for a stopped command does nothing either, and then nobody
        // above it need be stopped.
        if !ancestors.is_empty() && ancestors::is_waiting_for_a_command(script, wait_until) {
            let found = self.stop_all(purpose, Some(script), until);
            let commands = Children::without(&self.spared).of(script);
            let is_stuck =
                !commands.is_empty() && commands.iter().all(|&it| self.stopped.keeps_stopped(it));
            if is_stuck && ancestors::is_waiting_for_a_command(script, wait_until) {
                return found;
            }
        }
        if !Process::find(script).stopped {
            self.stopped.stop_ancestors(&ancestors, wait_until);
        }
        self.stop_all(purpose, None, until)
    }

    /// A parent has stopped before its children get STOP. `waiting` is one that need not get it.
    fn stop_all(
        &mut self,
        purpose: Purpose,
        waiting: Option<Pid>,
        until: Option<Moment>,
    ) -> Vec<Process> {
        let spared = Spared {
            includes_pg_ctl: purpose == Purpose::Pause,
            ..self.spared.clone()
        };
        let mut found = Vec::new();
        // A process can fork just as it gets STOP.
        for _ in 0..MAX_ROUNDS {
            let before = self.stopped.processes().len();
            let children = Children::without(&spared);
            let mut stopping = HashSet::new();
            found.clear();
            children.walk(&self.roots(&children, until), until, |pid| {
                let process = Process::find(pid);
                if process.ended {
                    return;
                }
                found.push(process);
                if stopping.remove(&process.parent) && purpose != Purpose::Kill {
                    await_stop(process.parent, until);
                }
                // One that is stopped already is left to whoever stopped it.
                if process.stopped || Some(pid) == waiting {
                    return;
                }
                let has_heartbeats = purpose == Purpose::Pause && is_holding_monitor(pid);
                if !has_heartbeats && self.stopped.stop(process) {
                    stopping.insert(pid);
                }
            });
            if self.stopped.processes().len() == before || tree::is_late(until) {
                break;
            }
        }
        found
    }

    fn remember(&mut self, found: &[Process]) {
        let pids: HashSet<Pid> = found.iter().map(|process| process.pid).collect();
        let mut earlier = self.known.take().unwrap_or_default();
        earlier.retain(|process| !pids.contains(&process.pid));
        self.known = Some([found, &earlier].concat());
    }

    /// Sends each of `frozen` the signal that `signal_for` gives it, if any. Most get `usual`.
    pub fn signal(&self, frozen: &[Process], usual: i32, signal_for: impl Fn(Pid) -> Option<i32>) {
        let signals: Vec<_> = frozen
            .iter()
            .map(|it| (it.pid, signal_for(it.pid)))
            .collect();
        // The group may have processes that /proc does not show.
        let mut group = None;
        if signals.iter().all(|&(_, signal)| signal == Some(usual)) {
            group = self.group();
        }
        if let Some(group) = group {
            sys::kill_group(group, usual);
        }
        for (pid, signal) in signals {
            if let Some(signal) = signal
                && !is_in(pid, group)
            {
                sys::kill(pid, signal);
            }
        }
    }

    /// Whether no process is left. A script's are looked for only once it is being stopped.
    pub fn is_empty(&mut self, until: Option<Moment>) -> bool {
        if let Top::Command(command) = &mut self.top {
            return command.reap(&self.spared, until);
        }
        if self.known.is_none() {
            return false;
        }
        let found = self.list(until);
        self.remember(&found);
        self.known.as_ref().is_some_and(Vec::is_empty)
    }
}

fn is_in(pid: Pid, group: Option<Pid>) -> bool {
    group.is_some_and(|group| getpgid(Some(pid)) == Ok(group))
}
