//! The processes above a `--hold` script that would take its stop for Ctrl-Z.

use std::time::Duration;

use nix::unistd::{Pid, getpgid, getsid};

use super::command_line::shell_input;
use super::programs::Program;
use super::tree::{self, Children};
use crate::sys::{self, Process};
use crate::time::Moment;

/// How long a script on a busy host may take to handle a SIGCHLD.
const SIGCHLD_TIME: Duration = Duration::from_millis(200);

/// The script's parent if that acts on its stop, and so on up. The topmost comes first.
pub fn that_act_on_a_stop(script: Pid) -> Vec<Process> {
    let mut ancestors = Vec::new();
    let mut child = script;
    for parent in tree::ancestry(script).skip(1) {
        if !acts_on_a_stop(parent.pid, child) {
            break;
        }
        ancestors.insert(0, parent);
        child = parent.pid;
    }
    ancestors
}

fn acts_on_a_stop(parent: Pid, child: Pid) -> bool {
    if matches!(Program::of(parent), Program::SwitchesUser | Program::Script) {
        return true;
    }
    let has_job_control = getsid(Some(child)) == getsid(Some(parent))
        && getpgid(Some(child)) != getpgid(Some(parent));
    let is_shell = || sys::arguments(parent).is_some_and(|it| shell_input(&it).is_some());
    // A shell at its prompt only reports the stop of a background job.
    has_job_control && is_shell() && !sys::is_in_foreground(parent)
}

/// Whether it does nothing but wait for a child. With job control of its own, the script would go on to its
/// next command when this one stops.
pub fn is_waiting_for_a_command(script: Pid, until: Option<Moment>) -> bool {
    if sys::thread_names(script).len() != 1 {
        return false;
    }
    let commands = Children::new().of(script);
    if commands
        .iter()
        .any(|&pid| getpgid(Some(pid)) != getpgid(Some(script)))
    {
        return false;
    }
    let deadline = Moment::after(SIGCHLD_TIME).capped(until);
    loop {
        let call = sys::process_text(script, "wchan").unwrap_or_default();
        if call.contains("do_wait") {
            return true;
        }
        // The stop of its command wakes the script with SIGCHLD, and it then waits again.
        let is_awake = call.trim() == "0" && !Process::find(script).stopped;
        let has_stopped_command = commands.iter().any(|&pid| Process::find(pid).stopped);
        if !is_awake || !has_stopped_command || deadline.has_passed() {
            return false;
        }
        std::thread::sleep(Duration::from_micros(100));
    }
}
