//! `--password-command`.
//!
//! Every descendant of the monitor counts as the job, so the command is run by a helper process
//! that is forked before the monitor is. The helper ends when the last pglock process has.

use std::ffi::OsStr;
use std::io::{self, BufRead, BufReader, Read, Write};
use std::os::fd::{AsFd, AsRawFd};
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, ExitStatus, Stdio};
use std::sync::Mutex;
use std::time::Duration;

use nix::unistd::{Pid, dup2_stderr};

use super::error::{DbError, DbErrorKind};
use crate::duration::brief;
use crate::sys::{self, SingleThreaded};
use crate::time::Moment;

const MAX_OUTPUT: usize = 64 * 1024;
/// How long a password that never reached a server is used for further attempts.
const UNUSED_LIFETIME: Duration = Duration::from_secs(10);

pub struct PasswordCommand {
    helper: Mutex<BufReader<UnixStream>>,
    unused: Mutex<Option<Password>>,
}

pub struct Password {
    pub bytes: Vec<u8>,
    made_at: Moment,
}

impl PasswordCommand {
    pub fn start(
        script: &OsStr,
        timeout: Duration,
        single_threaded: &SingleThreaded,
    ) -> io::Result<Self> {
        let (ours, theirs) = UnixStream::pair()?;
        if single_threaded.fork()?.is_none() {
            drop(ours);
            let _ = serve(&theirs, script, timeout);
            sys::exit(ExitStatus::default());
        }
        Ok(Self {
            helper: Mutex::new(BufReader::new(ours)),
            unused: Mutex::default(),
        })
    }

    pub(super) fn password(&self) -> Result<Password, DbError> {
        let mut helper = self.helper.lock().unwrap();
        let unused = self.unused.lock().unwrap().take();
        if let Some(password) = unused.filter(|it| it.made_at.elapsed() < UNUSED_LIFETIME) {
            return Ok(password);
        }
        // The answer is one line: + and the password, or - and the reason.
        let mut line = Vec::new();
        let _ = helper
            .get_mut()
            .write_all(b"?")
            .and_then(|()| helper.read_until(b'\n', &mut line));
        let why = match &line[..] {
            [b'+', password @ .., b'\n'] => {
                return Ok(Password {
                    bytes: password.to_vec(),
                    made_at: Moment::now(),
                });
            }
            [b'-', why @ .., b'\n'] => String::from_utf8_lossy(why),
            _ => "could not be run: its helper process has been killed".into(),
        };
        Err(DbErrorKind::Refused.because(format_args!("the --password-command {why}")))
    }

    /// While a server is down, each attempt to reach it need not cost a new token.
    pub(super) fn keep_unused(&self, password: Password) {
        *self.unused.lock().unwrap() = Some(password);
    }
}

fn serve(mut pglock: &UnixStream, script: &OsStr, timeout: Duration) -> io::Result<()> {
    dup2_stderr(sys::detach()?)?;
    sys::restore_child_signal();
    while pglock.read(&mut [0])? > 0 {
        let answer = match run(pglock, script, timeout) {
            Ok(password) => [b"+", &password[..], b"\n"].concat(),
            Err(why) => format!("-{why}\n").into_bytes(),
        };
        pglock.write_all(&answer)?;
    }
    Ok(())
}

/// The first line of the command's output, or why there is none.
fn run(pglock: &UnixStream, script: &OsStr, timeout: Duration) -> Result<Vec<u8>, String> {
    let mut command = Command::new("/bin/sh");
    command
        .arg("-c")
        .arg(script)
        .stdout(Stdio::piped())
        .process_group(0);
    let mut child = command
        .spawn()
        .map_err(|error| format!("could not be run: {error}"))?;
    let collected = collect(&mut child, pglock, timeout);
    if collected.is_err() {
        sys::kill(Pid::from_raw(-(child.id() as i32)), libc::SIGKILL);
    }
    let (status, output) = (child.wait().map_err(|error| error.to_string())?, collected?);
    let line = output
        .split(|&byte| byte == b'\n')
        .next()
        .unwrap_or_default();
    match line.strip_suffix(b"\r").unwrap_or(line) {
        _ if status.code() == Some(127) => Err(format!(
            "was not found ({status}); give its full path, since cron and systemd have a short PATH"
        )),
        _ if !status.success() => Err(format!(
            "failed ({status}); run it by hand to see its output"
        )),
        [] => Err("printed no password on its first line".into()),
        password => Ok(password.to_vec()),
    }
}

/// Reads until the command ends. An agent that it started may keep the pipe open for longer.
fn collect(child: &mut Child, pglock: &UnixStream, timeout: Duration) -> Result<Vec<u8>, String> {
    let (deadline, mut pipe, mut output) =
        (Moment::after(timeout), child.stdout.take(), Vec::new());
    loop {
        let has_ended = !matches!(child.try_wait(), Ok(None));
        let pause = Duration::from_millis(if has_ended { 0 } else { 2 });
        let watched: Vec<_> = pipe
            .iter()
            .map(AsFd::as_fd)
            .chain([pglock.as_fd()])
            .collect();
        let ready = sys::wait_readable(&watched, Some(pause));
        if let Some(open) = pipe
            .as_mut()
            .filter(|pipe| ready.contains(&pipe.as_raw_fd()))
        {
            let mut buffer = [0; 4096];
            match open.read(&mut buffer) {
                Ok(length @ 1..) => output.extend(&buffer[..length]),
                _ => pipe = None,
            }
        } else if has_ended {
            return Ok(output);
        }
        if output.len() > MAX_OUTPUT {
            return Err(format!("printed more than {MAX_OUTPUT} bytes"));
        } else if deadline.has_passed() || ready.contains(&pglock.as_raw_fd()) {
            return Err(format!("did not finish within {}", brief(timeout)));
        }
    }
}
