//! The command and its descendants, all of which stay under the subreaper.

use std::ffi::OsString;
use std::io;
use std::os::fd::OwnedFd;
use std::process::ExitStatus;

use libc::{SIGKILL, SIGSTOP, SIGTERM};
use nix::sys::signal::killpg;
use nix::unistd::{Pid, getpgid, getpgrp};

use super::dead_man_switch::DeadManSwitch;
use super::signals::{Inherited, has_terminal};
use super::tree::{self, StopSignal, Tree};
use crate::sys::{self, Launch, Process, Reaped};

/// The highest pid that Linux can give out.
const MAX_PID: i32 = 1 << 22;
/// How many pids to test at a time, which takes some milliseconds.
const PIDS_AT_A_TIME: i32 = 1 << 16;

#[derive(Clone, Copy)]
pub enum ProcessGroupPolicy {
    /// At a terminal the command stays in the caller's group, so that Ctrl-C, Ctrl-Z and `| less` work.
    Share(Pid),
    /// Elsewhere it gets a group of its own, which can be killed in one call.
    Own,
}

impl ProcessGroupPolicy {
    pub fn choose() -> Self {
        if has_terminal() { Self::Share(getpgrp()) } else { Self::Own }
    }
}

/// The children that pglock had before the job, such as the logger in `pglock … 2> >(logger)`.
#[derive(Default)]
pub struct Unrelated {
    exist: bool,
    visible: Vec<Process>,
}

impl Unrelated {
    pub fn pids(&self) -> Vec<Pid> {
        self.visible.iter().map(|process| process.pid).collect()
    }
}

pub fn inherited_children() -> Unrelated {
    match sys::reap() {
        Reaped::NoChildren => Unrelated::default(),
        _ => {
            Unrelated { exist: true, visible: own_children(&sys::processes().unwrap_or_default()) }
        }
    }
}

fn own_children(all: &[Process]) -> Vec<Process> {
    let us = Pid::this();
    let mut children: Vec<Process> = all.iter().filter(|it| it.parent == us).copied().collect();
    let mut hidden = sys::children(us).unwrap_or_default();
    hidden.retain(|&pid| children.iter().all(|child| child.pid != pid));
    children.extend(hidden.into_iter().map(Process::find));
    children
}

pub struct Job {
    /// Until it is reaped, its pid can go to nobody else.
    command: Option<Pid>,
    group: Option<Pid>,
    unrelated: Unrelated,
    status: Option<ExitStatus>,
    /// Given up whenever /proc has to be read, so that it always can be.
    spare_descriptor: Vec<OwnedFd>,
    /// Where the search for children that /proc does not show goes on.
    next_pid: i32,
}

impl Job {
    pub fn spawn(
        argv: &[OsString],
        variables: &[(&str, Option<String>)],
        policy: ProcessGroupPolicy,
        inherited: &Inherited,
        switch: &DeadManSwitch,
    ) -> io::Result<Self> {
        let launch = Launch {
            group: match policy {
                ProcessGroupPolicy::Share(group) => (group != getpgrp()).then_some(group),
                ProcessGroupPolicy::Own => Some(Pid::from_raw(0)),
            },
            dead_man_switch: switch.ends(),
            dispositions: inherited.dispositions.clone(),
            mask: inherited.mask,
        };
        let pid = sys::spawn(argv, variables, launch)?;
        let group = matches!(policy, ProcessGroupPolicy::Own).then_some(pid);
        Ok(Self::new(Some(pid), group, Unrelated::default()))
    }

    /// The job as the parent inherits it from a monitor that died. `target` is the dead-man switch's.
    pub fn orphaned(target: i32, unrelated: Unrelated) -> Self {
        let leader = Some(Pid::from_raw(target.abs())).filter(|_| target.abs() > 1);
        Self::new(
            leader.filter(|&pid| sys::is_child(pid)),
            leader.filter(|_| target < 0),
            unrelated,
        )
    }

    fn new(command: Option<Pid>, group: Option<Pid>, unrelated: Unrelated) -> Self {
        let spare_descriptor = sys::reserve_descriptors(1).unwrap_or_default();
        let next_pid = command.unwrap_or_else(Pid::this).as_raw();
        Self { command, group, unrelated, status: None, spare_descriptor, next_pid }
    }

    /// How the command ended, once, after [`Tree::is_empty`] has reaped it.
    pub fn take_status(&mut self) -> Option<ExitStatus> {
        self.status.take()
    }

    /// Passes a signal to the command alone.
    pub fn forward(&self, signal: i32, stop_signal: StopSignal) {
        if let Some(command) = self.command {
            sys::kill(
                command,
                if signal == SIGTERM { stop_signal.for_process(command) } else { signal },
            );
        }
    }

    fn members(&mut self) -> Vec<Process> {
        self.spare_descriptor.clear();
        let all = sys::processes().unwrap_or_default();
        let mut children = own_children(&all);
        children.retain(|child| !self.unrelated.visible.iter().any(|other| other.is(*child)));
        if let Some(command) = self.command.filter(|&pid| children.iter().all(|it| it.pid != pid)) {
            children.insert(0, Process::find(command));
        }
        if sys::HAS_SUBREAPER && !self.unrelated.exist && sys::children(Pid::this()).is_none() {
            let unlisted = self.search_for_children();
            let is_new = |pid: &Pid| children.iter().all(|child| child.pid != *pid);
            let unlisted: Vec<_> = unlisted.into_iter().filter(is_new).map(Process::find).collect();
            children.extend(unlisted);
        }
        let members = tree::with_descendants(children, &all);
        self.spare_descriptor = sys::reserve_descriptors(1).unwrap_or_default();
        members
    }

    /// With no /proc, the kernel still says whether a pid is our child. The search starts where the
    /// job's pids do, and moves on whenever it finds nothing.
    fn search_for_children(&mut self) -> Vec<Pid> {
        let pids =
            (self.next_pid..self.next_pid + PIDS_AT_A_TIME).map(|pid| Pid::from_raw(pid % MAX_PID));
        let found: Vec<Pid> = pids.filter(|&pid| sys::is_child(pid)).collect();
        if found.is_empty() {
            self.next_pid = (self.next_pid + PIDS_AT_A_TIME) % MAX_PID;
        }
        found
    }

    fn signal(&mut self, signal: StopSignal) {
        let members = self.members();
        let signals: Vec<i32> =
            members.iter().map(|member| signal.for_process(member.pid)).collect();
        let group_of = |member: &Process| getpgid(Some(member.pid)).ok();
        // The kernel signals a group with no race against fork. But the number of a group that has
        // emptied can go to somebody else, and not every member may want the same signal.
        let group = self.group.filter(|&group| {
            let is_in_use = !sys::HAS_SUBREAPER
                || sys::has_child_in_group(group)
                || members.iter().any(|member| group_of(member) == Some(group));
            is_in_use && signals.iter().all(|&each| each == signal.usual())
        });
        let outside = members
            .iter()
            .zip(signals)
            .filter(|(member, _)| group.is_none() || group_of(member) != group);
        let outside: Vec<(Pid, i32)> =
            outside.map(|(member, signal)| (member.pid, signal)).collect();
        if let Some(group) = group {
            tree::send(Pid::from_raw(-group.as_raw()), signal.usual());
        }
        outside.into_iter().for_each(|(pid, signal)| tree::send(pid, signal));
    }
}

impl Tree for Job {
    fn freeze(&mut self) {
        self.signal(StopSignal(Some(SIGSTOP)));
    }

    fn stop(&mut self, signal: StopSignal) {
        self.signal(signal);
    }

    fn kill(&mut self) {
        self.signal(StopSignal(Some(SIGKILL)));
    }

    /// Every live descendant hangs from one of our children, so having none is the proof.
    fn is_empty(&mut self) -> bool {
        loop {
            match sys::reap() {
                Reaped::Child(pid, status) if Some(pid) == self.command => {
                    (self.command, self.status) = (None, Some(status));
                }
                Reaped::Child(..) => {}
                Reaped::AllRunning if !self.unrelated.exist => return false,
                Reaped::AllRunning => {
                    return self.members().is_empty()
                        && !self.group.is_some_and(sys::has_child_in_group);
                }
                Reaped::NoChildren => {
                    return sys::HAS_SUBREAPER
                        || self.group.is_none_or(|group| killpg(group, None).is_err());
                }
            }
        }
    }
}
