//! Who descends from whom, and how to ask them to stop.

use std::collections::{HashMap, HashSet};
use std::iter;
use std::time::Duration;

use libc::{SIGCONT, SIGINT, SIGKILL, SIGTERM};
use nix::errno::Errno;
use nix::sys::signal::kill;
use nix::unistd::Pid;

use crate::model::listing::Entry;
use crate::sys::{self, Process};

/// Processes that have to be gone before a lock is let go.
pub trait Tree {
    /// Sends STOP to each of them.
    fn freeze(&mut self);
    /// Sends the stop signal to each of them, once.
    fn stop(&mut self, signal: StopSignal);
    fn kill(&mut self);
    fn is_empty(&mut self) -> bool;
}

/// What a job gets when pglock stops it: the signal of `--signal`, or else TERM.
#[derive(Clone, Copy)]
pub struct StopSignal(pub Option<i32>);

impl StopSignal {
    pub fn usual(self) -> i32 {
        self.0.unwrap_or(SIGTERM)
    }

    /// pg_repack drops its trigger and its log table on INT, and on nothing else.
    pub fn for_process(self, pid: Pid) -> i32 {
        let is_repack = || sys::process_name(pid).is_some_and(|name| name == "pg_repack");
        if self.0.is_none() && is_repack() { SIGINT } else { self.usual() }
    }
}

impl Process {
    /// The process as /proc shows it, or else with nothing known but its pid.
    pub fn find(pid: Pid) -> Self {
        let nobody = Pid::from_raw(0);
        let hidden = Self { pid, parent: nobody, started: Duration::ZERO, ended: false };
        sys::process(pid).unwrap_or(hidden)
    }

    pub fn is(self, other: Self) -> bool {
        (self.pid, self.started) == (other.pid, other.started)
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

/// Whether this holder is a pglock that we run under, as far as that can be told without it.
pub fn is_ancestor(holder: &Entry) -> bool {
    let inherited = std::env::var("PGLOCK_BACKEND_PID").ok().and_then(|pid| pid.parse().ok());
    holder.identity().is_some_and(|who| {
        (inherited.is_some() && inherited == holder.backend)
            || (who.pid > 1
                && sys::host_name().starts_with(who.host)
                && ancestry(Pid::parent()).any(|it| it.pid.as_raw() as u32 == who.pid))
    })
}

/// `roots` and everything under them but us, parents first, so that a shell is signalled before it
/// sees its child die and moves on to its next command.
pub fn with_descendants(mut roots: Vec<Process>, all: &[Process]) -> Vec<Process> {
    let mut visible = HashMap::<Pid, Vec<Process>>::new();
    for process in all {
        visible.entry(process.parent).or_default().push(*process);
    }
    let mut seen: HashSet<Pid> = roots.iter().map(|root| root.pid).chain([Pid::this()]).collect();
    let mut next = 0;
    while let Some(parent) = roots.get(next).map(|parent| parent.pid) {
        roots
            .extend(visible.remove(&parent).into_iter().flatten().filter(|it| seen.insert(it.pid)));
        let others = sys::children(parent).into_iter().flatten().filter(|&pid| seen.insert(pid));
        roots.extend(
            others.map(|pid| Process { parent, ..Process::find(pid) }).filter(|it| !it.ended),
        );
        next += 1;
    }
    roots
}

/// A stopped process acts on a signal only once it runs again. A negative pid is a process group.
pub fn send(target: Pid, signal: i32) {
    sys::kill(target, signal);
    if ![SIGKILL, libc::SIGSTOP].contains(&signal) {
        sys::kill(target, SIGCONT);
    }
}
