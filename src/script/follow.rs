//! The process that `--hold` follows.

use std::fs::File;
use std::io::{self, IsTerminal, stderr};
use std::os::fd::OwnedFd;
use std::os::unix::fs::OpenOptionsExt;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use nix::sys::signal::kill;
use nix::sys::stat::{SFlag, fstat};
use nix::unistd::{Pid, dup2_stderr, getpgid, getsid};

use super::tree::ScriptTree;
use crate::job::command_line::{Input, program_name, shell_input, wraps};
use crate::job::spared::Spared;
use crate::job::stopped::Stopped;
use crate::job::tree::{self, Children};
use crate::sessions::sockets::reader::Root;
use crate::sys::{self, Process};
use crate::time::Moment;

/// How long a script on a busy host may take to handle a SIGCHLD.
const SIGCHLD_TIME: Duration = Duration::from_millis(200);

pub struct Script {
    pub process: Process,
    /// The script that ran pglock, when `--pid` names another process.
    pub caller: Option<Process>,
    pub name: String,
    pub interactive: bool,
    /// Readable once the process has ended, where the system has such a thing.
    pub end: Option<OwnedFd>,
}

impl Script {
    pub fn follow(named: Option<Pid>) -> Result<Self> {
        let pid = named.unwrap_or_else(calling_script);
        let end = sys::watch_process(pid);
        let process = sys::process(pid).filter(|process| !process.ended);
        let process =
            process.with_context(|| format!("cannot follow process {pid}: it is not running"))?;
        ensure!(
            kill(pid, None).is_ok(),
            "cannot follow process {pid}: it is another user's, and could not be stopped"
        );
        // An orphan's parent is init, whose descendants are no job to stop.
        let leads_session = getsid(None) == Ok(Pid::this());
        ensure!(
            getsid(Some(pid)) == getsid(None)
                || (pid.as_raw() != 1 && (named.is_some() || leads_session)),
            "process {pid} is not the script that called --hold; name the script with --pid"
        );
        let arguments = sys::arguments(pid).unwrap_or_default();
        // Where its input cannot be examined, ours was most likely inherited from it.
        let reads_terminal =
            || open_standard(pid, 0).map_or(io::stdin().is_terminal(), |input| input.is_terminal());
        Ok(Self {
            process,
            caller: named
                .and_then(|_| sys::process(calling_script()))
                .filter(|it| it.pid != pid),
            name: program_name(&arguments),
            interactive: match shell_input(&arguments) {
                Some(Input::Prompt) => true,
                Some(Input::Stdin) => reads_terminal(),
                Some(Input::File(_) | Input::Argument) | None => false,
            },
            end,
        })
    }

    /// Makes our messages go where the script's do, if [`detach`] left them nowhere to go.
    pub fn borrow_stderr(&self, detached: Stderr) {
        if (self.interactive || detached == Stderr::Dropped)
            && let Ok(theirs) = open_standard(self.process.pid, 2)
        {
            let _ = dup2_stderr(theirs);
        }
    }

    /// What a lost lock must stop: the nested pglocks, and the script unless somebody types at it.
    pub fn tree(&self, spared: Spared, nested: impl Iterator<Item = Pid>) -> ScriptTree {
        ScriptTree::new((!self.interactive).then_some(self.process), spared, nested)
    }

    /// Stops the same processes as a lost lock would.
    pub fn pause(
        &self,
        nested: &[Pid],
        spared: Spared,
        stopped: &mut Stopped,
        until: Option<Moment>,
    ) {
        if self.interactive || !self.process.is_running() {
            return stopped.stop_tree(nested, spared, None, until);
        }
        let script = self.process.pid;
        let roots = [&[script], nested].concat();
        let ancestors = self.ancestors_that_act_on_a_stop();
        // A script that is waiting for a stopped command does nothing either, and then nobody
        // above it need be stopped.
        if !ancestors.is_empty() && self.is_waiting_for_a_command(until) {
            stopped.stop_tree(&roots, spared, Some(script), until);
            let commands = Children::without(spared).of(script);
            let is_stuck =
                !commands.is_empty() && commands.iter().all(|&it| stopped.keeps_stopped(it));
            if is_stuck && self.is_waiting_for_a_command(until) {
                return;
            }
        }
        if !Process::find(script).stopped {
            stopped.stop_ancestors(&ancestors, until);
        }
        stopped.stop_tree(&roots, spared, None, until);
    }

    /// Its parent if that would take its stop for Ctrl-Z, and so on up. The topmost comes first.
    pub fn ancestors_that_act_on_a_stop(&self) -> Vec<Process> {
        let mut ancestors = Vec::new();
        let mut child = self.process.pid;
        for parent in tree::ancestry(child).skip(1) {
            if !acts_on_a_stop(parent.pid, child) {
                break;
            }
            ancestors.insert(0, parent);
            child = parent.pid;
        }
        ancestors
    }

    /// Whether that is all that it does. With job control of its own, the script would go on to its
    /// next command when this one stops.
    fn is_waiting_for_a_command(&self, until: Option<Moment>) -> bool {
        let script = self.process.pid;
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

    pub fn socket_root(&self) -> Option<Root> {
        (!self.interactive).then_some(Root::Script(self.process.pid))
    }
}

fn acts_on_a_stop(parent: Pid, child: Pid) -> bool {
    let name = sys::process_name(parent).unwrap_or_default();
    if ["runuser", "script", "su", "sudo"].contains(&name.as_str()) {
        return true;
    }
    let has_job_control = getsid(Some(child)) == getsid(Some(parent))
        && getpgid(Some(child)) != getpgid(Some(parent));
    let is_shell = || sys::arguments(parent).is_some_and(|it| shell_input(&it).is_some());
    // A shell at its prompt only reports the stop of a background job.
    has_job_control && is_shell() && !sys::is_in_foreground(parent)
}

/// Our parent, or the first process above the wrappers that end with us, such as timeout(1).
fn calling_script() -> Pid {
    let own: Vec<String> = std::env::args_os()
        .map(|word| word.to_string_lossy().into())
        .collect();
    let mut ancestors = tree::ancestry(Pid::parent());
    let mut script = Pid::parent();
    while let Some(wrapper) = ancestors.next()
        && sys::arguments(wrapper.pid).is_some_and(|theirs| wraps(&theirs, &own))
    {
        script = wrapper.parent;
    }
    script
}

fn open_standard(pid: Pid, descriptor: u8) -> io::Result<File> {
    let path: PathBuf = sys::process_file(pid, &format!("fd/{descriptor}")).unwrap_or_default();
    let mut options = File::options();
    options.read(descriptor == 0).append(descriptor != 0);
    options
        .custom_flags(libc::O_NOCTTY | libc::O_NONBLOCK)
        .open(path)
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Stderr {
    Kept,
    Dropped,
}

/// Leaves the script's session, and lets go of every pipe whose reader would wait for us.
pub fn detach() -> io::Result<Stderr> {
    let null = sys::detach()?;
    let kind = SFlag::from_bits_truncate(fstat(stderr())?.st_mode) & SFlag::S_IFMT;
    let is_journal = std::env::var_os("JOURNAL_STREAM").is_some();
    if kind == SFlag::S_IFIFO || (kind == SFlag::S_IFSOCK && !is_journal) {
        dup2_stderr(&null)?;
        return Ok(Stderr::Dropped);
    }
    Ok(Stderr::Kept)
}
