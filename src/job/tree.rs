//! Who descends from whom.

use std::collections::{HashMap, HashSet, VecDeque};
use std::iter;
use std::time::Duration;

use nix::errno::Errno;
use nix::sys::signal::kill;
use nix::unistd::Pid;

use super::spared::Spared;
use crate::sys::{self, Process};
use crate::time::Moment;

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
    pub spared: Spared,
}

impl Children {
    pub fn new() -> Self {
        Self::without(&Spared::default())
    }

    pub fn without(spared: &Spared) -> Self {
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
        let spared = spared.clone();
        Self { by_parent, spared }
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

    /// Visits `roots` and everything under them but us, each as soon as it is found. Parents come
    /// first, so that a shell is signalled before it sees its child die and moves on.
    pub fn walk(&self, roots: &[Pid], until: Option<Moment>, mut visit: impl FnMut(Pid)) {
        let mut seen = HashSet::from([Pid::this()]);
        let mut parents = VecDeque::new();
        let mut next = roots.to_vec();
        next.retain(|&root| !self.spared.includes(root));
        loop {
            for pid in next {
                if seen.insert(pid) {
                    visit(pid);
                    parents.push_back(pid);
                }
                if is_late(until) {
                    return;
                }
            }
            match parents.pop_front() {
                Some(parent) if !is_late(until) => next = self.of(parent),
                _ => return,
            }
        }
    }
}

pub fn is_late(until: Option<Moment>) -> bool {
    until.is_some_and(Moment::has_passed)
}
