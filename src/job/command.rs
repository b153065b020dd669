//! The command and its descendants, all of which stay under the subreaper.

use std::ffi::OsString;
use std::io;
use std::process::ExitStatus;

use nix::sys::signal::killpg;
use nix::unistd::{Pid, getpgrp, getsid};

use super::dead_man_switch::DeadManSwitch;
use super::signals::{Inherited, has_terminal};
use super::spared::Spared;
use super::tree::{self, Children};
use crate::sys::{self, Launch, Process, Reaped, Variable};
use crate::time::Moment;

/// The highest pid that Linux can give out.
const MAX_PID: i32 = 1 << 22;
/// How many pids to test at a time, which takes some milliseconds.
const PIDS_AT_A_TIME: i32 = 1 << 16;
/// How many children are reaped in one go even when a signal is overdue.
const REAPED_AT_LEAST: usize = 32;

/// At a terminal the command stays in the caller's group, so that Ctrl-C, Ctrl-Z and `| less` work.
/// Elsewhere it gets a group of its own, which can be killed in one call.
pub fn group_to_share() -> Option<Pid> {
    has_terminal().then(getpgrp)
}

/// For [`Spared::inherited`].
pub fn inherited_children() -> Option<Vec<Process>> {
    if let Reaped::NoChildren = sys::reap() {
        return None;
    }
    let children = Children::new().of(Pid::this());
    Some(children.into_iter().map(Process::find).collect())
}

pub struct Command {
    /// Until it is reaped, its pid can go to nobody else.
    pub pid: Option<Pid>,
    /// How it ended, once [`Self::reap`] has seen that.
    pub status: Option<ExitStatus>,
    group: Option<Pid>,
    /// The one that it was started in.
    pub session: Option<Pid>,
    /// Where the search for children that /proc does not show goes on.
    next_pid: i32,
}

impl Command {
    pub fn spawn(
        argv: &[OsString],
        variables: Vec<(&'static str, Variable)>,
        shared_group: Option<Pid>,
        inherited: &Inherited,
        switch: &DeadManSwitch,
    ) -> io::Result<Self> {
        let launch = Launch {
            group: match shared_group {
                Some(group) => (group != getpgrp()).then_some(group),
                None => Some(Pid::from_raw(0)),
            },
            dead_man_switch: switch.ends(),
            dispositions: inherited.dispositions.clone(),
            mask: inherited.mask,
        };
        let pid = sys::spawn(argv, variables, launch)?;
        Ok(Self::new(Some(pid), shared_group.is_none().then_some(pid)))
    }

    /// The job as the parent inherits it from a monitor that died. `target` is the dead-man
    /// switch's.
    pub fn orphaned(target: i32) -> Self {
        let leader = Pid::from_raw(target.abs());
        let command = (target.abs() > 1 && sys::is_child(leader)).then_some(leader);
        let group = (target < -1).then_some(leader);
        Self::new(command, group)
    }

    fn new(pid: Option<Pid>, group: Option<Pid>) -> Self {
        Self {
            pid,
            status: None,
            session: getsid(None).ok(),
            group,
            next_pid: pid.unwrap_or_else(Pid::this).as_raw(),
        }
    }

    /// Our children that are part of the job.
    pub fn roots(&mut self, children: &Children) -> Vec<Pid> {
        let mut roots = children.of(Pid::this());
        let has_only_job = children.spared.inherited.is_none();
        if sys::HAS_SUBREAPER && has_only_job && sys::children(Pid::this()).is_none() {
            roots.extend(self.search_for_children());
        }
        self.pid.into_iter().chain(roots).collect()
    }

    /// Whether none of the children that we have is part of the job.
    fn has_only_other_children(&mut self, spared: &Spared) -> bool {
        if self.pid.is_some() || (spared.inherited.is_none() && spared.server.is_none()) {
            return false;
        }
        if spared.inherited.is_some() {
            let roots = self.roots(&Children::without(spared));
            return roots.is_empty() && self.live_group(spared).is_none();
        }
        // A list that could not be read is empty.
        let children = Children::new().of(Pid::this());
        !children.is_empty() && children.iter().all(|&child| spared.includes(child))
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
    pub fn live_group(&self, spared: &Spared) -> Option<Pid> {
        let group = self.group?;
        let is_live = !sys::HAS_SUBREAPER || sys::has_child_in_group(group);
        (is_live && !spared.has_member_in(group)).then_some(group)
    }

    /// Returns whether the job has no process left. Every live descendant hangs from one of our
    /// children, so having none is the proof.
    pub fn reap(&mut self, spared: &Spared, until: Option<Moment>) -> bool {
        for reaped in 0.. {
            match sys::reap() {
                Reaped::Child(pid, status) if Some(pid) == self.pid => {
                    (self.pid, self.status) = (None, Some(status));
                }
                Reaped::Child(..) if reaped >= REAPED_AT_LEAST && tree::is_late(until) => break,
                Reaped::Child(..) => {}
                Reaped::AllRunning => return self.has_only_other_children(spared),
                Reaped::NoChildren => {
                    return sys::HAS_SUBREAPER
                        || self.group.is_none_or(|group| killpg(group, None).is_err());
                }
            }
        }
        false
    }
}
