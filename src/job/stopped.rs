//! Stopping a job's processes and continuing them, so that they cannot tell.
//!
//! A parent such as `runuser` or `bash -m` acts on it when it sees its child stop. So a parent has
//! stopped before its children get STOP, and they get CONT before it does.

use std::collections::{HashMap, HashSet, VecDeque};
use std::time::Duration;

use libc::{SIGCONT, SIGSTOP};
use nix::sys::signal::{Signal, kill};
use nix::unistd::{Pid, getpgid};

use super::monitor_name::is_monitor;
use super::pause_flag::{self, PauseFlag};
use super::spared::Spared;
use super::tree::{self, Children};
use crate::sys::{self, Process};
use crate::time::Moment;

/// How long a parent gets to stop. One that is waiting for a disk may take longer.
const STOP_TIMEOUT: Duration = Duration::from_millis(50);
/// A tree that we may not signal never stands still.
const MAX_ROUNDS: usize = 20;
/// `fg` continues a job, and no process can prevent that. So STOP is repeated this often.
const REPEAT_PERIOD: Duration = Duration::from_millis(20);

/// How long a process that has been continued is watched for stopping itself again.
const SETTLING_TIME: Duration = Duration::from_secs(1);

/// A pause that is in force.
pub struct Pause {
    covered: Pid,
    flag: Option<PauseFlag>,
    repeated_at: Moment,
    /// How long the last round of STOP took. A big job gets them less often.
    cost: Duration,
}

impl Pause {
    /// `covered` is the process whose descendants are the job.
    pub fn new(covered: Pid) -> Self {
        Self {
            covered,
            flag: None,
            repeated_at: Moment::now(),
            cost: Duration::ZERO,
        }
    }

    pub fn due(&self) -> Moment {
        self.repeated_at + REPEAT_PERIOD.max(10 * self.cost)
    }

    /// The monitor wakes up when its command is continued, and should then not wait until it is
    /// due.
    pub fn may_repeat(&self) -> bool {
        self.repeated_at.elapsed() >= 2 * self.cost
    }

    /// Has `stop` send STOP to whatever runs.
    pub fn enforce(&mut self, stop: impl FnOnce()) {
        let began = Moment::now();
        match &self.flag {
            Some(flag) => flag.drain(),
            None => self.flag = PauseFlag::raise(self.covered),
        }
        stop();
        self.repeated_at = Moment::now();
        self.cost = self.repeated_at.since(began);
    }
}

/// The processes that this pglock has stopped, and has yet to continue.
#[derive(Default)]
pub struct Stopped {
    /// Parents come first.
    processes: Vec<Process>,
    pids: HashSet<Pid>,
    /// A process group that has had STOP as a whole.
    group: Option<Pid>,
    /// The ancestors of a script that had to be stopped before it. Parents come first.
    ancestors: Vec<Process>,
    /// The parents among those that have been continued, and when each was. script(1) still finds
    /// the SIGCHLD of its child's stop, and then stops itself.
    continued: Vec<(Process, Moment)>,
    /// The ancestors that have been continued. They are no part of the job.
    outsiders: HashSet<Pid>,
    /// Those that have to run in spite of the pause, for now.
    awaited: HashSet<Pid>,
}

impl Stopped {
    /// Stops everything that runs under `roots`, and them too. `waiting` is one that need not be.
    pub fn stop_tree(
        &mut self,
        roots: &[Pid],
        spared: Spared,
        waiting: Option<Pid>,
        until: Option<Moment>,
    ) {
        for (process, _) in std::mem::take(&mut self.continued) {
            if !process.is_stopped() || self.ancestors.iter().any(|it| it.is(process)) {
                continue;
            }
            if self.outsiders.contains(&process.pid) {
                self.ancestors.push(process);
            } else {
                self.add(process);
            }
        }
        // A process can fork just as it gets STOP.
        for _ in 0..MAX_ROUNDS {
            let before = self.processes.len();
            self.stop_once(roots, spared.in_a_pause(), waiting, until);
            if self.processes.len() == before {
                break;
            }
        }
    }

    fn stop_once(
        &mut self,
        roots: &[Pid],
        spared: Spared,
        waiting: Option<Pid>,
        until: Option<Moment>,
    ) {
        let mut seen = HashSet::from([Pid::this()]);
        // Each with whether it has just had STOP.
        let mut parents = VecDeque::new();
        for &root in roots {
            if seen.insert(root) && !spared.includes(root) {
                parents.push_back((root, Some(root) != waiting && self.stop_if_running(root)));
            }
        }
        let children = Children::without(spared);
        while let Some((parent, is_stopping)) = parents.pop_front() {
            let below = children.of(parent);
            if is_stopping && !below.is_empty() {
                await_stop(parent, Moment::after(STOP_TIMEOUT).capped(until));
            }
            for child in below {
                if tree::is_late(until) {
                    return;
                }
                if seen.insert(child) {
                    parents.push_back((child, self.stop_if_running(child)));
                }
            }
        }
    }

    /// One that is stopped already is left to whoever stopped it.
    fn stop_if_running(&mut self, pid: Pid) -> bool {
        let process = Process::find(pid);
        if process.stopped || process.ended || self.awaited.contains(&pid) || is_holding_pglock(pid)
        {
            return false;
        }
        let is_sent = kill(pid, Signal::SIGSTOP).is_ok();
        if is_sent {
            self.add(process);
        }
        is_sent
    }

    /// Lets these run, in place of those that were let run before.
    pub fn let_run(&mut self, awaited: HashSet<Pid>) {
        for process in &self.processes {
            if awaited.contains(&process.pid) && process.is_stopped() {
                sys::kill(process.pid, SIGCONT);
            }
        }
        self.awaited = awaited;
    }

    /// For a job whose processes cannot be read.
    pub fn stop_group(&mut self, group: Pid) {
        sys::kill(Pid::from_raw(-group.as_raw()), SIGSTOP);
        self.group = Some(group);
    }

    /// Has these continued, whoever stopped them. They replace the order of those that are here
    /// already.
    pub fn adopt(&mut self, pids: Vec<Pid>, group: Option<Pid>) {
        let earlier = std::mem::take(&mut self.processes);
        self.pids.clear();
        for process in pids.into_iter().map(Process::find).chain(earlier) {
            self.add(process);
        }
        self.group = group.or(self.group);
    }

    /// Stops each in turn, once. tmux continues a shell that stops, and would do so every time.
    pub fn stop_ancestors(&mut self, ancestors: &[Process], until: Option<Moment>) {
        for &ancestor in ancestors {
            let is_new = !self.ancestors.iter().any(|it| it.is(ancestor));
            if is_new && !ancestor.stopped && kill(ancestor.pid, Signal::SIGSTOP).is_ok() {
                self.ancestors.push(ancestor);
                await_stop(ancestor.pid, Moment::after(STOP_TIMEOUT).capped(until));
            }
        }
    }

    /// Whether this process is stopped, or has had STOP and stays so.
    pub fn keeps_stopped(&self, pid: Pid) -> bool {
        !self.awaited.contains(&pid) && (self.pids.contains(&pid) || Process::find(pid).stopped)
    }

    fn add(&mut self, process: Process) {
        if self.pids.insert(process.pid) {
            self.processes.push(process);
        }
    }

    pub fn running_pids(&self) -> impl Iterator<Item = Pid> {
        self.processes
            .iter()
            .filter(|process| process.is_running())
            .map(|process| process.pid)
    }

    /// When to call [`Self::resume`] again.
    pub fn due(&self) -> Option<Moment> {
        let is_done =
            self.processes.is_empty() && self.ancestors.is_empty() && self.continued.is_empty();
        (!is_done).then(|| Moment::after(REPEAT_PERIOD))
    }

    /// Continues the processes, apart from those that another pglock keeps paused.
    pub fn resume(&mut self) {
        let mut known = HashMap::new();
        let mut must_wait = |process: Process| {
            is_paused_by_another(process, &mut known) && !is_holding_pglock(process.pid)
        };
        self.continued
            .retain(|(_, since)| since.elapsed() < SETTLING_TIME);
        let mut is_settled = self.processes.is_empty();
        for &(process, since) in &self.continued {
            is_settled &= since.elapsed() >= REPEAT_PERIOD;
            if process.is_stopped() && !must_wait(process) {
                sys::kill(process.pid, SIGCONT);
                is_settled = false;
            }
        }
        self.resume_unless(must_wait);
        // An ancestor must find its child running.
        if is_settled && let Some(ancestor) = self.ancestors.pop() {
            continue_if_stopped(ancestor);
            self.continued.push((ancestor, Moment::now()));
            self.outsiders.insert(ancestor.pid);
        }
    }

    fn resume_unless(&mut self, mut must_wait: impl FnMut(Process) -> bool) {
        let parents: HashSet<Pid> = self.processes.iter().map(|it| it.parent).collect();
        let mut waiting = Vec::new();
        for process in std::mem::take(&mut self.processes).into_iter().rev() {
            if !process.is_running() {
                continue;
            }
            if must_wait(process) {
                waiting.push(process);
                continue;
            }
            sys::kill(process.pid, SIGCONT);
            if parents.contains(&process.pid) {
                self.continued.push((process, Moment::now()));
            }
        }
        waiting.reverse();
        self.pids = waiting.iter().map(|process| process.pid).collect();
        self.processes = waiting;
        if self.processes.is_empty()
            && let Some(group) = self.group.take()
        {
            sys::kill(Pid::from_raw(-group.as_raw()), SIGCONT);
        }
    }
}

impl Drop for Stopped {
    /// Nobody else would continue them. A pglock that keeps them paused stops them again.
    fn drop(&mut self) {
        self.resume_unless(|_| false);
        while let Some(ancestor) = self.ancestors.pop() {
            continue_if_stopped(ancestor);
        }
    }
}

pub fn continue_if_stopped(process: Process) {
    if process.is_stopped() {
        sys::kill(process.pid, SIGCONT);
    }
}

fn await_stop(pid: Pid, deadline: Moment) {
    while sys::process(pid).is_some_and(|it| !it.stopped && !it.ended) && !deadline.has_passed() {
        std::thread::sleep(Duration::from_micros(50));
    }
}

/// A nested pglock has heartbeats to send. It leads a process group from the start of its job, and
/// one that is still waiting is stopped like any other process.
fn is_holding_pglock(pid: Pid) -> bool {
    getpgid(Some(pid)) == Ok(pid) && is_monitor(pid)
}

/// `known` has the answers for the ancestors that have been asked about.
fn is_paused_by_another(process: Process, known: &mut HashMap<Pid, bool>) -> bool {
    let mut asked = Vec::new();
    let mut next = Some(process);
    let mut is_paused = false;
    while let Some(current) = next {
        if let Some(&answer) = known.get(&current.pid) {
            is_paused = answer;
            break;
        }
        asked.push(current.pid);
        is_paused = pause_flag::is_raised(current.pid);
        if is_paused {
            break;
        }
        next = if known.contains_key(&current.parent) {
            Some(Process::unread(current.parent))
        } else {
            sys::process(current.parent)
        };
    }
    known.extend(asked.into_iter().map(|pid| (pid, is_paused)));
    is_paused
}
