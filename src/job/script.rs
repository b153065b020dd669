//! The process that `--hold` follows. It is not our child, so its tree is known only from /proc.

use std::fs::File;
use std::io::{self, IsTerminal, stderr};
use std::os::fd::OwnedFd;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use nix::sys::signal::kill;
use nix::sys::stat::{SFlag, fstat};
use nix::unistd::{Pid, dup2_stderr, dup2_stdin, dup2_stdout, getsid, setsid};

use super::sockets::Root;
use super::tree::{self, StopSignal, Tree};
use crate::model::time::Moment;
use crate::sys::{self, Process};

const SHELLS: [&str; 15] = [
    "ash", "bash", "csh", "dash", "elvish", "fish", "ksh", "ksh93", "mksh", "nu", "pwsh", "sh",
    "tcsh", "xonsh", "zsh",
];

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
            caller: named.and_then(|_| sys::process(calling_script())).filter(|it| it.pid != pid),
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
    pub fn tree(&self, nested: impl Iterator<Item = Pid>) -> ScriptTree {
        let script = (!self.interactive).then_some(self.process);
        let members = script.into_iter().chain(nested.map(Process::find)).collect();
        ScriptTree { script, members }
    }

    pub fn socket_root(&self) -> Option<Root> {
        let started_at = Moment(self.process.started);
        (!self.interactive).then_some(Root::Script { pid: self.process.pid, started_at })
    }
}

/// Our parent, or the first process above the wrappers that end with us, such as timeout(1).
fn calling_script() -> Pid {
    let own: Vec<String> = std::env::args_os().map(|word| word.to_string_lossy().into()).collect();
    let mut ancestors = tree::ancestry(Pid::parent());
    let mut script = Pid::parent();
    while let Some(wrapper) = ancestors.next()
        && sys::arguments(wrapper.pid).is_some_and(|theirs| wraps(&theirs, &own))
    {
        script = wrapper.parent;
    }
    script
}

fn wraps(theirs: &[String], own: &[String]) -> bool {
    let Some((program, arguments)) = own.split_first() else {
        return false;
    };
    matches!(theirs.strip_suffix(arguments), Some([_, .., last]) if base_name(last) == base_name(program))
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn tells_a_wrapper_from_a_script() {
        let words = |line: &str| line.split('|').map(str::to_owned).collect::<Vec<_>>();
        for (line, expected) in [
            ("timeout|10|pglock|--hold|K", true),
            ("sudo|/usr/bin/pglock|--hold|K", true),
            ("sh|-c|pglock --hold K", false),
            ("sh|deploy.sh|--hold|K", false),
            ("pglock|--hold|K", false),
        ] {
            assert_eq!(wraps(&words(line), &words("pglock|--hold|K")), expected, "{line}");
        }
    }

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
