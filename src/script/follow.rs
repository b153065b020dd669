//! The process that `--hold` follows.

use std::fs::File;
use std::io::{self, IsTerminal, stderr};
use std::os::fd::OwnedFd;
use std::os::unix::fs::OpenOptionsExt;
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use nix::sys::signal::kill;
use nix::sys::stat::{SFlag, fstat};
use nix::unistd::{Pid, dup2_stderr, getsid};

use crate::job::command_line::{Input, program_name, shell_input, wraps};
use crate::job::processes::Top;
use crate::job::tree;
use crate::sys::{self, Process};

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

    pub fn top(&self) -> Top {
        Top::Script {
            process: self.process,
            is_interactive: self.interactive,
        }
    }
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
