//! The processes that we have stopped, and continuing them so that they cannot tell.
//!
//! A parent such as `runuser` or `bash -m` acts on it when it sees its child stop. So a parent has
//! stopped before its children get STOP, and they get CONT before it does.

use std::collections::{HashMap, HashSet};
use std::time::Duration;

use libc::{SIGCONT, SIGSTOP};
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;

use super::flag;
use super::monitor_name::is_holding_monitor;
use crate::sys::{self, Process};
use crate::time::Moment;

/// How long a parent gets to stop. One that is waiting for a disk may take longer.
const STOP_TIMEOUT: Duration = Duration::from_millis(50);
/// How often STOP or CONT is repeated.
pub const REPEAT_PERIOD: Duration = Duration::from_millis(20);
/// How long a process that has been continued is watched for stopping itself again.
const SETTLING_TIME: Duration = Duration::from_secs(1);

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
    running: Vec<Pid>,
}

impl Stopped {
    /// Call it before stopping anything.
    pub fn cancel_resume(&mut self) {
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
    }

    /// Returns whether it got STOP.
    pub fn stop(&mut self, process: Process) -> bool {
        let is_sent =
            !self.running.contains(&process.pid) && kill(process.pid, Signal::SIGSTOP).is_ok();
        if is_sent {
            self.add(process);
        }
        is_sent
    }

    /// Lets these run, in place of those that were let run before.
    pub fn let_run(&mut self, running: Vec<Pid>) {
        for &process in &self.processes {
            if running.contains(&process.pid) {
                continue_if_stopped(process);
            }
        }
        self.running = running;
    }

    pub fn stop_group(&mut self, group: Pid) {
        sys::kill_group(group, SIGSTOP);
        self.group = Some(group);
    }

    /// Has these continued, whoever stopped them. They replace the order of those that are here
    /// already.
    pub fn adopt(&mut self, processes: &[Process]) {
        let earlier = std::mem::take(&mut self.processes);
        self.pids.clear();
        for &process in processes.iter().chain(&earlier) {
            self.add(process);
        }
    }

    /// Stops each in turn, once. tmux continues a shell that stops, and would do so every time.
    pub fn stop_ancestors(&mut self, ancestors: &[Process], until: Option<Moment>) {
        for &ancestor in ancestors {
            let is_new = !self.ancestors.iter().any(|it| it.is(ancestor));
            if is_new && !ancestor.stopped && kill(ancestor.pid, Signal::SIGSTOP).is_ok() {
                self.ancestors.push(ancestor);
                await_stop(ancestor.pid, until);
            }
        }
    }

    /// Whether this process is stopped, or has had STOP and stays so.
    pub fn keeps_stopped(&self, pid: Pid) -> bool {
        !self.running.contains(&pid) && (self.pids.contains(&pid) || Process::find(pid).stopped)
    }

    fn add(&mut self, process: Process) {
        if self.pids.insert(process.pid) {
            self.processes.push(process);
        }
    }

    pub fn processes(&self) -> &[Process] {
        &self.processes
    }

    /// When to call [`Self::resume`] again.
    pub fn due(&self) -> Option<Moment> {
        let is_done =
            self.processes.is_empty() && self.ancestors.is_empty() && self.continued.is_empty();
        (!is_done).then(|| Moment::after(REPEAT_PERIOD))
    }

    /// Continues the processes, apart from those that another pglock keeps paused.
    pub fn resume(&mut self) {
        self.running.clear();
        let mut known = HashMap::new();
        let mut must_wait = |process: Process| {
            is_paused_by_another(process, &mut known) && !is_holding_monitor(process.pid)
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
            sys::kill_group(group, SIGCONT);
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

pub fn await_stop(pid: Pid, until: Option<Moment>) {
    let deadline = Moment::after(STOP_TIMEOUT).capped(until);
    while sys::process(pid).is_some_and(|it| !it.stopped && !it.ended) && !deadline.has_passed() {
        std::thread::sleep(Duration::from_micros(50));
    }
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
        is_paused = flag::is_raised(current.pid, flag::PAUSED);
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
