//! The processes under a script that `--hold` follows. They are not our children, so they are known
//! only from /proc.

use std::collections::HashSet;

use nix::unistd::Pid;

use crate::job::spared::Spared;
use crate::job::tree::{self, Children, StopSignal, Tree};
use crate::sys::{self, Process};
use crate::time::Moment;

pub struct ScriptTree {
    script: Option<Process>,
    pub spared: Spared,
    /// Everything seen under the script so far. Orphans leave its tree, but not this list.
    members: Vec<Process>,
    /// The members that have had STOP, and so keep their pids.
    frozen: HashSet<Pid>,
}

impl ScriptTree {
    pub fn new(script: Option<Process>, spared: Spared, nested: impl Iterator<Item = Pid>) -> Self {
        let mut members: Vec<Process> = script
            .into_iter()
            .chain(nested.map(Process::find))
            .collect();
        let mut seen = HashSet::new();
        members.retain(|member| seen.insert(member.pid));
        Self {
            script,
            spared,
            members,
            frozen: HashSet::new(),
        }
    }

    pub fn running_pids(&self) -> impl Iterator<Item = Pid> {
        self.members
            .iter()
            .filter(|member| member.is_running())
            .map(|member| member.pid)
    }

    /// Drops the members that have ended, and adds new ones.
    fn refresh(&mut self, until: Option<Moment>) {
        self.members.retain_mut(|member| {
            if !tree::is_late(until) && member.started.is_zero() {
                *member = Process::find(member.pid);
            }
            tree::is_late(until) || member.is_running()
        });
        let known: Vec<Pid> = self.members.iter().map(|member| member.pid).collect();
        Children::without(self.spared).walk(&known, until, |pid| {
            self.members
                .extend(Some(Process::find(pid)).filter(|it| !it.ended))
        });
    }

    /// A child forked between our reading and its parent's death would never be found, so every
    /// signal comes after this. It reads no more of /proc than it must.
    fn stand_still(&mut self, until: Option<Moment>, waiting: Option<Pid>) {
        let frozen = &mut self.frozen;
        self.members.retain(|member| {
            let is_settled = frozen.contains(&member.pid) || Some(member.pid) == waiting;
            if is_settled || tree::is_late(until) {
                return true;
            }
            let is_running = member.is_running();
            if is_running && frozen.insert(member.pid) {
                sys::kill(member.pid, libc::SIGSTOP);
            }
            is_running
        });
        // A tree that we may not signal never stands still.
        for _ in 0..20 {
            let known: Vec<Pid> = self.members.iter().map(|member| member.pid).collect();
            Children::without(self.spared).walk(&known, until, |pid| {
                sys::kill(pid, libc::SIGSTOP);
                frozen.insert(pid);
                self.members.push(Process::unread(pid));
            });
            if self.members.len() == known.len() {
                break;
            }
        }
    }
}

impl Tree for ScriptTree {
    /// A script that has a frozen child to wait for is left running, because its own parent, a
    /// shell or sudo, would take the stop for Ctrl-Z.
    fn freeze(&mut self, until: Option<Moment>) {
        let script = self
            .script
            .filter(|script| script.is_running())
            .map(|script| script.pid);
        let children = Children::without(self.spared);
        let is_waiting = |script: &Pid| {
            children
                .of(*script)
                .into_iter()
                .any(|child| Process::find(child).is_running())
        };
        self.members
            .retain(|member| Some(*member) != self.script || script.is_some());
        self.stand_still(until, script.filter(is_waiting));
    }

    fn frozen(&self) -> Vec<Pid> {
        self.members.iter().map(|member| member.pid).collect()
    }

    fn stop(&mut self, signal: StopSignal) {
        self.refresh(None);
        for member in &self.members {
            sys::kill(member.pid, signal.for_process(member.pid));
        }
    }

    fn take_frozen(&mut self) -> (Vec<Pid>, Option<Pid>) {
        self.frozen.clear();
        (self.frozen(), None)
    }

    fn kill(&mut self) {
        self.stand_still(None, None);
        for member in &self.members {
            sys::kill(member.pid, libc::SIGKILL);
        }
        self.frozen.clear();
    }

    fn is_empty(&mut self, until: Option<Moment>) -> bool {
        self.refresh(until);
        self.members.is_empty()
    }
}
