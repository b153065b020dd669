//! The processes under a script that `--hold` follows. They are not our children, so they are known
//! only from /proc.

use nix::unistd::Pid;

use super::tree::{self, StopSignal, Tree};
use crate::sys::{self, Process};

pub struct ScriptTree {
    script: Option<Process>,
    /// Everything seen under the script so far. Orphans leave its tree, but not this list.
    members: Vec<Process>,
}

impl ScriptTree {
    pub fn new(script: Option<Process>, nested: impl Iterator<Item = Pid>) -> Self {
        Self { script, members: script.into_iter().chain(nested.map(Process::find)).collect() }
    }

    fn refresh(&mut self) {
        self.members.retain(|member| member.is_running());
        let mut all = sys::processes().unwrap_or_default();
        all.retain(|process| !process.ended);
        self.members = tree::with_descendants(std::mem::take(&mut self.members), &all);
    }
}

impl Tree for ScriptTree {
    /// A script that is waiting for a frozen child is left running, because its own parent, a shell
    /// or sudo, would take the stop for Ctrl-Z.
    fn freeze(&mut self) {
        let script = self.script.map(|script| script.pid);
        let mut frozen: Vec<Pid> = Vec::new();
        // A tree that we may not signal never stands still.
        for _ in 0..20 {
            self.refresh();
            let is_waiting = self.members.iter().any(|member| Some(member.parent) == script);
            let running = self.members.iter().map(|member| member.pid);
            let running: Vec<Pid> = running
                .filter(|pid| !(frozen.contains(pid) || is_waiting && Some(*pid) == script))
                .collect();
            if running.is_empty() {
                break;
            }
            running.iter().for_each(|&pid| sys::kill(pid, libc::SIGSTOP));
            frozen.extend(running);
        }
    }

    /// A child forked between our look and its parent's death would never be found, so the tree is
    /// frozen first.
    fn stop(&mut self, signal: StopSignal) {
        self.freeze();
        self.members
            .iter()
            .for_each(|member| tree::send(member.pid, signal.for_process(member.pid)));
    }

    fn kill(&mut self) {
        self.stop(StopSignal(Some(libc::SIGKILL)));
    }

    fn is_empty(&mut self) -> bool {
        self.refresh();
        self.members.is_empty()
    }
}
