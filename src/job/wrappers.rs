//! The programs above a process that would pass a signal on to it.

use nix::unistd::Pid;

use super::command_line::{DockerCommand, client_command};
use super::programs::Program;
use super::tree;
use crate::sys::Process;

pub struct Wrappers {
    /// Those right above it that run nothing else.
    direct: Vec<Pid>,
    /// Every timeout(1) above it. Such a one reaches no process that we cannot.
    timeouts: Vec<Pid>,
}

impl Wrappers {
    pub fn of(process: Process, job: &[Process]) -> Self {
        let ancestors = tree::ancestry(process.pid).skip(1).map(|it| it.pid);
        let is_in_job = |&pid: &Pid| job.iter().any(|it| it.pid == pid);
        let in_job: Vec<Pid> = ancestors.take_while(is_in_job).collect();
        let above = || in_job.iter().copied();
        let is_timeout = |&pid: &Pid| Program::of(pid) == Program::Timeout;
        Self {
            direct: above().take_while(|&it| is_wrapper(it, job)).collect(),
            timeouts: above().filter(is_timeout).collect(),
        }
    }

    pub fn include(&self, pid: Pid) -> bool {
        self.direct.contains(&pid) || self.timeouts.contains(&pid)
    }

    /// Whether the job is only the process and its wrappers.
    pub fn are_rest_of(&self, job: &[Process]) -> bool {
        self.direct.len() + 1 == job.len()
    }
}

/// Whether it runs one command, and ends with it. A child that it had before an exec is a second.
fn is_wrapper(pid: Pid, job: &[Process]) -> bool {
    let has_name = matches!(Program::of(pid), Program::SwitchesUser | Program::Timeout)
        || client_command(pid) == Some(DockerCommand::RunsPlugin);
    has_name && job.iter().filter(|it| it.parent == pid).count() == 1
}
