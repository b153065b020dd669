//! Who descends from whom.

use std::collections::HashMap;
use std::iter;

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;

use crate::sys::{self, Process};

/// Processes that have to be gone before a lock is let go.
pub trait Tree {
    /// Sends TERM or KILL to each of them, once.
    fn signal(&mut self, signal: Signal);
    fn is_empty(&mut self) -> bool;
}

impl Process {
    pub fn is(self, other: Self) -> bool {
        (self.pid, self.started) == (other.pid, other.started)
    }

    pub fn is_running(self) -> bool {
        sys::process(self.pid).is_some_and(|now| now.is(self) && !now.ended)
    }
}

/// The process, its parent, and so on up.
pub fn ancestry(pid: Pid) -> impl Iterator<Item = Process> {
    iter::successors(sys::process(pid), |child| sys::process(child.parent))
}

/// `roots` and everything under them, parents first, so that a shell is signalled before it sees
/// its child die and moves on to its next command.
pub fn with_descendants(mut roots: Vec<Process>, all: &[Process]) -> Vec<Process> {
    let mut children = HashMap::<Pid, Vec<Process>>::new();
    for process in all.iter().filter(|process| !roots.iter().any(|root| root.pid == process.pid)) {
        children.entry(process.parent).or_default().push(*process);
    }
    let mut next = 0;
    while let Some(parent) = roots.get(next) {
        roots.extend(children.remove(&parent.pid).unwrap_or_default());
        next += 1;
    }
    roots
}

/// A stopped process acts on TERM only once it runs again. A negative pid is a process group.
pub fn send(target: Pid, signal: Signal) {
    let _ = kill(target, signal);
    if signal == Signal::SIGTERM {
        let _ = kill(target, Signal::SIGCONT);
    }
}
