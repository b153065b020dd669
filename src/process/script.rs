//! The process that `--hold` follows. It is not our child, so its tree has to be tracked by sight.

use std::fs::File;
use std::io::{self, IsTerminal, stderr};
use std::os::fd::OwnedFd;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use nix::sys::signal::{Signal, kill};
use nix::sys::stat::{SFlag, fstat};
use nix::unistd::{Pid, dup2_stderr, dup2_stdin, dup2_stdout, getsid, setsid};

use super::tree::{self, Tree};
use crate::sys::{self, Process};

const SHELLS: [&str; 15] = [
    "ash", "bash", "csh", "dash", "elvish", "fish", "ksh", "ksh93", "mksh", "nu", "pwsh", "sh",
    "tcsh", "xonsh", "zsh",
];

pub struct Script {
    pub process: Process,
    /// pglock's parent, when `--pid` names another process.
    pub caller: Option<Process>,
    pub name: String,
    pub interactive: bool,
    /// Readable once the process has ended, where the system has such a thing.
    pub end: Option<OwnedFd>,
}

impl Script {
    pub fn follow(named: Option<Pid>) -> Result<Self> {
        let pid = named.unwrap_or_else(Pid::parent);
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
            caller: sys::process(Pid::parent()).filter(|parent| parent.pid != pid),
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

    /// What a lost lock must stop: the `guests`, and the script unless somebody is typing at it.
    pub fn tree(&self, guests: impl Iterator<Item = Pid>) -> ScriptTree {
        let script = (!self.interactive).then_some(self.process);
        ScriptTree {
            script,
            members: script.into_iter().chain(guests.filter_map(sys::process)).collect(),
        }
    }
}

fn open_standard(pid: Pid, descriptor: u8) -> io::Result<File> {
    let path: PathBuf = sys::process_file(pid, &format!("fd/{descriptor}")).unwrap_or_default();
    let mut options = File::options();
    options.read(descriptor == 0).append(descriptor != 0);
    options.custom_flags(libc::O_NOCTTY | libc::O_NONBLOCK).open(path)
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Stderr {
    Kept,
    Dropped,
}

/// Leaves the script's session, and lets go of every pipe whose reader would wait for us.
pub fn detach() -> io::Result<Stderr> {
    setsid()?;
    sys::close_inherited_descriptors();
    let null = File::options().read(true).write(true).open("/dev/null")?;
    dup2_stdin(&null)?;
    dup2_stdout(&null)?;
    let kind = SFlag::from_bits_truncate(fstat(stderr())?.st_mode) & SFlag::S_IFMT;
    let is_journal = std::env::var_os("JOURNAL_STREAM").is_some();
    if kind == SFlag::S_IFIFO || (kind == SFlag::S_IFSOCK && !is_journal) {
        dup2_stderr(&null)?;
        return Ok(Stderr::Dropped);
    }
    Ok(Stderr::Kept)
}

#[derive(Debug, PartialEq, Eq)]
enum Input<'a> {
    /// `-i` and nothing to run.
    Prompt,
    Stdin,
    Argument,
    File(&'a str),
}

/// Where a shell with this command line gets its commands, or `None` for other programs.
fn shell_input(arguments: &[String]) -> Option<Input<'_>> {
    let (program, options) = arguments.split_first()?;
    SHELLS.contains(&base_name(program).trim_start_matches('-')).then_some(())?;
    let mut input = Input::Stdin;
    let mut options = options.iter();
    while let Some(option) = options.next() {
        let letters = option.strip_prefix(['-', '+']).filter(|letters| !letters.starts_with('-'));
        let takes_value = matches!(option.as_str(), "--rcfile" | "--init-file")
            || letters.is_some_and(|letters| letters.ends_with(['o', 'O']));
        match letters {
            Some(letters) if letters.contains('c') => return Some(Input::Argument),
            Some(letters) if letters.contains('i') => input = Input::Prompt,
            None if !option.starts_with("--") => return Some(Input::File(option)),
            _ => {}
        }
        if takes_value {
            options.next();
        }
    }
    Some(input)
}

fn program_name(arguments: &[String]) -> String {
    match shell_input(arguments) {
        Some(Input::File(script)) => base_name(script).to_owned(),
        // A program that rewrites its title may have put its arguments in the first word.
        _ => base_name(arguments.first().and_then(|title| title.split(' ').next()).unwrap_or("?"))
            .to_owned(),
    }
}

fn base_name(path: &str) -> &str {
    Path::new(path).file_name().and_then(|name| name.to_str()).unwrap_or(path)
}

pub struct ScriptTree {
    script: Option<Process>,
    /// Everything seen under the script so far. Orphans leave its tree, but not this list.
    members: Vec<Process>,
}

impl ScriptTree {
    fn refresh(&mut self) {
        self.members.retain(|member| member.is_running());
        let mut all = sys::processes().unwrap_or_default();
        all.retain(|process| !process.ended && process.pid != Pid::this());
        self.members = tree::with_descendants(std::mem::take(&mut self.members), &all);
    }
}

impl Tree for ScriptTree {
    /// A child forked between our look and its parent's death would be lost from sight, so the
    /// tree is frozen first. A script that is waiting for a frozen child is left running, because
    /// its own parent, a shell or sudo, would take the stop for Ctrl-Z.
    fn signal(&mut self, signal: Signal) {
        let script = self.script.map(|script| script.pid);
        let mut frozen: Vec<Pid> = Vec::new();
        // A tree that we may not signal never stands still.
        for _ in 0..20 {
            self.refresh();
            let is_waiting = self.members.iter().any(|member| Some(member.parent) == script);
            let thawed = self.members.iter().map(|member| member.pid);
            let thawed: Vec<Pid> = thawed
                .filter(|pid| !(frozen.contains(pid) || is_waiting && Some(*pid) == script))
                .collect();
            if thawed.is_empty() {
                break;
            }
            thawed.iter().for_each(|&pid| tree::send(pid, Signal::SIGSTOP));
            frozen.extend(thawed);
        }
        self.members.iter().for_each(|member| tree::send(member.pid, signal));
    }

    fn is_empty(&mut self) -> bool {
        self.refresh();
        self.members.is_empty()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn tells_a_prompt_from_a_script() {
        for (line, expected) in [
            ("-bash", Some(Input::Stdin)),
            ("/bin/zsh --login", Some(Input::Stdin)),
            ("bash --init-file /etc/profile -i", Some(Input::Prompt)),
            ("bash -euo pipefail deploy.sh -i", Some(Input::File("deploy.sh"))),
            ("bash -lic true", Some(Input::Argument)),
            ("python3", None),
        ] {
            let arguments: Vec<String> = line.split(' ').map(str::to_owned).collect();
            assert_eq!(shell_input(&arguments), expected, "{line}");
        }
    }
}
