//! Who descends from whom, and how to ask them to stop.

use std::collections::{HashMap, HashSet, VecDeque};
use std::iter;
use std::time::Duration;

use libc::{SIGINT, SIGTERM};
use nix::errno::Errno;
use nix::sys::signal::kill;
use nix::unistd::Pid;

use super::spared::Spared;
use crate::sys::{self, Process};
use crate::time::Moment;

/// Processes that have to be gone before a lock is let go. Looking through them takes as long as
/// the job is big, so it ends at `until`, when there is a signal to send.
pub trait Tree {
    /// Sends STOP to each of them.
    fn freeze(&mut self, until: Option<Moment>);
    /// Those that it reached, parents first.
    fn frozen(&self) -> Vec<Pid>;
    /// Sends the stop signal to each of them, once. They act on it when they are continued.
    fn stop(&mut self, signal: StopSignal);
    /// Returns them with their process group, for the caller to continue.
    fn take_frozen(&mut self) -> (Vec<Pid>, Option<Pid>);
    fn kill(&mut self);
    fn is_empty(&mut self, until: Option<Moment>) -> bool;
}

/// What a job gets when pglock stops it: the signal of `--signal`, or else TERM.
#[derive(Clone, Copy)]
pub struct StopSignal(pub Option<i32>);

impl StopSignal {
    pub fn usual(self) -> i32 {
        self.0.unwrap_or(SIGTERM)
    }

    /// What a process gets of a signal that pglock passes on.
    pub fn in_place_of(self, signal: i32, pid: Pid) -> i32 {
        if signal == SIGTERM {
            self.for_process(pid)
        } else {
            signal
        }
    }

    pub fn for_process(self, pid: Pid) -> i32 {
        let is_called = |wanted| sys::process_name(pid).is_some_and(|name| name == wanted);
        match self.usual() {
            // It drops its trigger and its log table on INT, and on nothing else.
            SIGTERM if is_called("pg_repack") => SIGINT,
            // It passes INT on to the server that it is starting, which then shuts down.
            SIGINT if is_called("pg_ctl") => SIGTERM,
            usual => usual,
        }
    }
}

impl Process {
    /// The process as /proc shows it, or else with nothing known but its pid.
    pub fn find(pid: Pid) -> Self {
        sys::process(pid).unwrap_or(Self::unread(pid))
    }

    pub fn unread(pid: Pid) -> Self {
        Self {
            pid,
            parent: Pid::from_raw(0),
            started: Duration::ZERO,
            ended: false,
            stopped: false,
        }
    }

    pub fn is(self, other: Self) -> bool {
        (self.pid, self.started) == (other.pid, other.started)
    }

    /// Whether it is stopped now.
    pub fn is_stopped(self) -> bool {
        sys::process(self.pid).is_some_and(|now| now.is(self) && now.stopped)
    }

    /// A process that /proc does not show counts as running for as long as its pid is in use.
    pub fn is_running(self) -> bool {
        match sys::process(self.pid) {
            Some(now) => !now.ended && (now.is(self) || self.started.is_zero()),
            None => kill(self.pid, None) != Err(Errno::ESRCH),
        }
    }
}

/// The process, its parent, and so on up.
pub fn ancestry(pid: Pid) -> impl Iterator<Item = Process> {
    iter::successors(sys::process(pid), |child| sys::process(child.parent))
}

/// Finds a process's children, at a cost that does not grow with the host.
pub struct Children {
    /// All of /proc, on a kernel that keeps no lists of children.
    by_parent: Option<HashMap<Pid, Vec<Pid>>>,
    spared: Spared,
}

impl Children {
    pub fn new() -> Self {
        Self::without(Spared::default())
    }

    pub fn without(spared: Spared) -> Self {
        let by_parent = sys::children(Pid::this()).is_none().then(|| {
            let mut by_parent = HashMap::<Pid, Vec<Pid>>::new();
            for process in sys::processes().unwrap_or_default() {
                by_parent
                    .entry(process.parent)
                    .or_default()
                    .push(process.pid);
            }
            by_parent
        });
        Self { by_parent, spared }
    }

    pub fn can_be_listed(&self) -> bool {
        self.by_parent
            .as_ref()
            .is_none_or(|by_parent| !by_parent.is_empty())
    }

    pub fn of(&self, parent: Pid) -> Vec<Pid> {
        let all = match &self.by_parent {
            Some(by_parent) => by_parent.get(&parent).cloned(),
            None => sys::children(parent),
        };
        let mut children = all.unwrap_or_default();
        children.retain(|&child| !self.spared.includes(child));
        children
    }

    pub fn descendants(&self, root: Pid, until: Option<Moment>) -> Vec<Pid> {
        let mut found = Vec::new();
        self.walk(&[root], until, |pid| found.push(pid));
        found
    }

    /// Visits everything under `roots` but us, each as soon as it is found. Parents come first, so
    /// that a shell is signalled before it sees its child die and moves on to its next command.
    pub fn walk(&self, roots: &[Pid], until: Option<Moment>, mut visit: impl FnMut(Pid)) {
        let mut seen: HashSet<Pid> = roots.iter().copied().chain([Pid::this()]).collect();
        let mut parents: VecDeque<Pid> = roots.iter().copied().collect();
        while let Some(parent) = parents.pop_front() {
            for child in self
                .of(parent)
                .into_iter()
                .filter(|&child| seen.insert(child))
            {
                if is_late(until) {
                    return;
                }
                visit(child);
                parents.push_back(child);
            }
            if is_late(until) {
                return;
            }
        }
    }
}

pub fn is_late(until: Option<Moment>) -> bool {
    until.is_some_and(Moment::has_passed)
}
