//! A process that a test started, and what it left.

use std::fs;
use std::os::unix::process::ExitStatusExt;
use std::path::PathBuf;
use std::process::Child;

use nix::sys::signal::{Signal, kill, killpg};
use nix::unistd::Pid;

use super::until;

pub struct Process {
    line: String,
    child: Child,
    stdout: PathBuf,
    stderr: PathBuf,
}

#[derive(Debug)]
pub struct Output {
    pub line: String,
    /// The exit code, or minus the signal that killed it.
    pub status: i32,
    pub stdout: String,
    pub stderr: String,
}

impl Process {
    pub fn new(line: &str, child: Child, stdout: PathBuf, stderr: PathBuf) -> Self {
        Self {
            line: line.into(),
            child,
            stdout,
            stderr,
        }
    }

    pub fn pid(&self) -> Pid {
        Pid::from_raw(self.child.id() as i32)
    }

    /// A pglock's monitor, once it has forked it.
    pub fn monitor(&self) -> Option<Pid> {
        let children =
            fs::read_to_string(format!("/proc/{0}/task/{0}/children", self.pid())).ok()?;
        children
            .split_whitespace()
            .last()?
            .parse()
            .ok()
            .map(Pid::from_raw)
    }

    pub fn signal(&self, signal: Signal) {
        kill(self.pid(), signal).unwrap();
    }

    /// For a pglock that waits for its job's SQL. It takes a quicker repeat for a copy.
    pub fn repeat_signal(&self, signal: Signal) {
        std::thread::sleep(std::time::Duration::from_millis(400));
        self.signal(signal);
    }

    pub fn signal_group(&self, signal: Signal) {
        killpg(self.pid(), signal).unwrap();
    }

    pub fn signal_monitor(&self, signal: Signal) {
        kill(self.monitor().unwrap(), signal).unwrap();
    }

    pub fn is_running(&mut self) -> bool {
        self.child.try_wait().unwrap().is_none()
    }

    pub fn stderr(&self) -> String {
        String::from_utf8_lossy(&fs::read(&self.stderr).unwrap()).into()
    }

    #[track_caller]
    pub fn await_stderr(&self, text: &str) {
        until(&format!("'{text}' from {}", self.line), || {
            self.stderr().contains(text)
        });
    }

    #[track_caller]
    pub fn finish(mut self) -> Output {
        until(&format!("the end of {}", self.line), || !self.is_running());
        let status = self.child.wait().unwrap();
        Output {
            line: self.line.clone(),
            status: status.code().unwrap_or_else(|| -status.signal().unwrap()),
            stdout: String::from_utf8_lossy(&fs::read(&self.stdout).unwrap()).into(),
            stderr: self.stderr(),
        }
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        if std::thread::panicking() {
            eprintln!(
                "stderr of {}: {}",
                self.line,
                fs::read_to_string(&self.stderr).unwrap_or_default()
            );
        }
        // Until it is reaped, the number of its group can belong to nobody else.
        if self.is_running() {
            let _ = killpg(self.pid(), Signal::SIGKILL);
            let _ = self.child.kill();
            let _ = self.child.wait();
        }
    }
}

impl Output {
    #[track_caller]
    pub fn exits(self, status: i32) -> Self {
        assert_eq!(self.status, status, "{}: {self:?}", self.line);
        self
    }

    #[track_caller]
    pub fn dies_of(self, signal: Signal) -> Self {
        self.exits(-(signal as i32))
    }

    #[track_caller]
    pub fn says(self, text: &str) -> Self {
        assert!(self.stderr.contains(text), "no '{text}' in {self:?}");
        self
    }

    #[track_caller]
    pub fn never_says(self, text: &str) -> Self {
        assert!(!self.stderr.contains(text), "'{text}' in {self:?}");
        self
    }

    #[track_caller]
    pub fn is_silent(&self) {
        assert!(self.stdout.is_empty() && self.stderr.is_empty(), "{self:?}");
    }
}

/// The state letter of the process whose pid is in `pid`, or `None` if it is dead.
pub fn state(pid: &str) -> Option<char> {
    let stat = fs::read_to_string(format!("/proc/{pid}/stat")).ok()?;
    stat.rsplit_once(") ")?
        .1
        .chars()
        .next()
        .filter(|&state| state != 'Z')
}
