//! The command and its descendants, all of which stay under the subreaper.

use std::collections::HashSet;
use std::ffi::OsString;
use std::io;
use std::os::fd::OwnedFd;
use std::process::ExitStatus;

use libc::{SIGKILL, SIGSTOP};
use nix::sys::signal::killpg;
use nix::unistd::{Pid, getpgid, getpgrp};

use super::dead_man_switch::DeadManSwitch;
use super::signals::{Inherited, has_terminal};
use super::spared::Spared;
use super::stopped::Stopped;
use super::tree::{self, Children, StopSignal, Tree};
use crate::sys::{self, Launch, Process, Reaped, Variable};
use crate::time::Moment;

/// The highest pid that Linux can give out.
const MAX_PID: i32 = 1 << 22;
/// How many pids to test at a time, which takes some milliseconds.
const PIDS_AT_A_TIME: i32 = 1 << 16;
/// How many children are reaped in one go even when a signal is overdue.
const REAPED_AT_LEAST: usize = 32;

#[derive(Clone, Copy)]
pub enum ProcessGroupPolicy {
    /// At a terminal the command stays in the caller's group, so that Ctrl-C, Ctrl-Z and `| less`
    /// work.
    Share(Pid),
    /// Elsewhere it gets a group of its own, which can be killed in one call.
    Own,
}

impl ProcessGroupPolicy {
    pub fn choose() -> Self {
        if has_terminal() {
            Self::Share(getpgrp())
        } else {
            Self::Own
        }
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
            let children = Children::new().of(Pid::this());
            Unrelated {
                exist: true,
                visible: children.into_iter().map(Process::find).collect(),
            }
        }
    }
}

pub struct CommandTree {
    /// Until it is reaped, its pid can go to nobody else.
    command: Option<Pid>,
    group: Option<Pid>,
    unrelated: Unrelated,
    pub spared: Spared,
    status: Option<ExitStatus>,
    /// Every process, as of the last freeze.
    frozen: Vec<Pid>,
    /// The processes that were last seen outside the group.
    outsiders: Vec<Process>,
    /// Given up whenever /proc has to be read, so that it always can be.
    spare_descriptor: Vec<OwnedFd>,
    /// Where the search for children that /proc does not show goes on.
    next_pid: i32,
}

impl CommandTree {
    pub fn spawn(
        argv: &[OsString],
        variables: Vec<(&'static str, Variable)>,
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

    /// The job as the parent inherits it from a monitor that died. `target` is the dead-man
    /// switch's.
    pub fn orphaned(target: i32, unrelated: Unrelated) -> Self {
        let leader = Pid::from_raw(target.abs());
        let command = (target.abs() > 1 && sys::is_child(leader)).then_some(leader);
        let group = (target < -1).then_some(leader);
        Self::new(command, group, unrelated)
    }

    fn new(command: Option<Pid>, group: Option<Pid>, unrelated: Unrelated) -> Self {
        let spare_descriptor = sys::reserve_descriptors(1).unwrap_or_default();
        let next_pid = command.unwrap_or_else(Pid::this).as_raw();
        let (frozen, outsiders) = Default::default();
        Self {
            command,
            group,
            unrelated,
            spared: Spared::default(),
            status: None,
            frozen,
            outsiders,
            spare_descriptor,
            next_pid,
        }
    }

    /// How the command ended, once, after [`Tree::is_empty`] has reaped it.
    pub fn take_status(&mut self) -> Option<ExitStatus> {
        self.status.take()
    }

    /// Passes a signal to the command alone.
    pub fn forward(&self, signal: i32, stop_signal: StopSignal) {
        if let Some(command) = self.command {
            sys::kill(command, stop_signal.in_place_of(signal, command));
        }
    }

    pub fn command(&self) -> Option<Pid> {
        self.command
    }

    pub fn pause(&mut self, stopped: &mut Stopped, until: Option<Moment>) {
        self.spare_descriptor.clear();
        let children = Children::without(self.spared);
        let roots = self.roots(&children);
        stopped.stop_tree(&roots, self.spared, None, until);
        if !children.can_be_listed()
            && let Some(group) = self.live_group()
        {
            stopped.stop_group(group);
        }
        self.spare_descriptor = sys::reserve_descriptors(1).unwrap_or_default();
    }

    /// Our children that are part of the job.
    fn roots(&mut self, children: &Children) -> Vec<Pid> {
        let mut roots = children.of(Pid::this());
        if sys::HAS_SUBREAPER && !self.unrelated.exist && sys::children(Pid::this()).is_none() {
            roots.extend(self.search_for_children());
        }
        let unrelated = &self.unrelated.visible;
        roots.retain(|&pid| {
            !unrelated
                .iter()
                .any(|it| it.pid == pid && it.is(Process::find(pid)))
        });
        let mut seen = HashSet::new();
        self.command
            .into_iter()
            .chain(roots)
            .filter(|&pid| seen.insert(pid))
            .collect()
    }

    /// Whether none of the children that we have is part of the job.
    fn has_only_other_children(&mut self) -> bool {
        if self.command.is_some() || !(self.unrelated.exist || self.spared.server.is_some()) {
            return false;
        }
        if self.unrelated.exist {
            let roots = self.roots(&Children::without(self.spared));
            return roots.is_empty() && self.live_group().is_none();
        }
        // A list that could not be read is empty.
        let children = Children::new().of(Pid::this());
        !children.is_empty() && children.iter().all(|&child| self.spared.includes(child))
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

    /// The group, if it may be signalled as a whole. The number of one that has emptied can go to
    /// somebody else.
    fn live_group(&self) -> Option<Pid> {
        let group = self.group?;
        let is_live = !sys::HAS_SUBREAPER || sys::has_child_in_group(group);
        (is_live && !self.spared.has_member_in(group)).then_some(group)
    }

    /// Sends STOP or KILL, and returns the processes that it found. The group comes first: the
    /// kernel signals it in one call, and with no race against fork.
    fn signal(&mut self, signal: i32, until: Option<Moment>) -> Vec<Pid> {
        let group = self.live_group();
        if let Some(group) = &group {
            sys::kill(Pid::from_raw(-group.as_raw()), signal);
        }
        self.spare_descriptor.clear();
        for outsider in std::mem::take(&mut self.outsiders) {
            if !tree::is_late(until) && sys::process(outsider.pid).is_some_and(|it| it.is(outsider))
            {
                sys::kill(outsider.pid, signal);
            }
        }

        let children = Children::without(self.spared);
        let (roots, mut found) = (self.roots(&children), Vec::new());
        let mut visit = |pid| {
            found.push(pid);
            if !is_in(pid, group) {
                sys::kill(pid, signal);
                self.outsiders.extend(sys::process(pid));
            }
        };
        for root in roots.iter().copied() {
            visit(root);
        }
        children.walk(&roots, until, visit);
        self.spare_descriptor = sys::reserve_descriptors(1).unwrap_or_default();
        found
    }
}

fn is_in(pid: Pid, group: Option<Pid>) -> bool {
    group.is_some_and(|group| getpgid(Some(pid)) == Ok(group))
}

impl Tree for CommandTree {
    fn freeze(&mut self, until: Option<Moment>) {
        self.frozen = self.signal(SIGSTOP, until);
    }

    fn frozen(&self) -> Vec<Pid> {
        self.frozen.clone()
    }

    fn stop(&mut self, signal: StopSignal) {
        let signals: Vec<(Pid, i32)> = self
            .frozen
            .iter()
            .map(|&pid| (pid, signal.for_process(pid)))
            .collect();
        let group = self.live_group();
        let is_uniform = signals.iter().all(|&(_, each)| each == signal.usual());
        if is_uniform && let Some(group) = group {
            sys::kill(Pid::from_raw(-group.as_raw()), signal.usual());
        }
        for (pid, signal) in signals {
            if !(is_uniform && is_in(pid, group)) {
                sys::kill(pid, signal);
            }
        }
    }

    fn take_frozen(&mut self) -> (Vec<Pid>, Option<Pid>) {
        (std::mem::take(&mut self.frozen), self.live_group())
    }

    fn kill(&mut self) {
        self.signal(SIGKILL, None);
    }

    /// Every live descendant hangs from one of our children, so having none is the proof.
    fn is_empty(&mut self, until: Option<Moment>) -> bool {
        for reaped in 0.. {
            match sys::reap() {
                Reaped::Child(pid, status) if Some(pid) == self.command => {
                    (self.command, self.status) = (None, Some(status));
                }
                Reaped::Child(..) if reaped >= REAPED_AT_LEAST && tree::is_late(until) => break,
                Reaped::Child(..) => {}
                Reaped::AllRunning => return self.has_only_other_children(),
                Reaped::NoChildren => {
                    return sys::HAS_SUBREAPER
                        || self.group.is_none_or(|group| killpg(group, None).is_err());
                }
            }
        }
        false
    }
}
