//! `--log`: one line of JSON for each run.

use std::fs::File;
use std::io::{self, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::process::ExitStatus;
use std::sync::mpsc;
use std::time::{Duration, SystemTime};

use serde::Serialize;

use crate::key::Key;
use crate::key::spec::KeySpec;
use crate::outcome::{Outcome, shell_status};
use crate::sys;
use crate::text::{escape_controls, without_password};
use crate::time::Moment;

/// A file system that hangs must not keep pglock from ending.
const WRITE_TIMEOUT: Duration = Duration::from_secs(2);

#[derive(Clone)]
pub struct RunLog {
    pub file: PathBuf,
    pub key: KeySpec,
    pub database: Option<String>,
}

/// What is known of one run so far.
pub struct LogEntry {
    pub key: Option<Key>,
    pub database: Option<String>,
    began: Moment,
    pub job_started: Option<Moment>,
    pub job_ended: Option<Moment>,
}

/// The fields are documented, and scripts rely on them.
#[derive(Serialize)]
struct LogLine {
    time: String,
    host: String,
    key: Option<String>,
    name: Option<String>,
    database: Option<String>,
    outcome: &'static str,
    status: i32,
    waited_seconds: f64,
    ran_seconds: Option<f64>,
}

impl RunLog {
    pub fn entry(&self) -> LogEntry {
        let (key, database) = (self.key.known(), self.database.clone());
        LogEntry {
            key,
            database,
            began: Moment::now(),
            job_started: None,
            job_ended: None,
        }
    }

    pub fn append(&self, entry: LogEntry, outcome: Outcome, status: ExitStatus) {
        let (now, seconds) = (Moment::now(), |span: Duration| {
            span.as_millis() as f64 / 1000.0
        });
        let line = LogLine {
            time: humantime::format_rfc3339_millis(SystemTime::now()).to_string(),
            host: sys::host_name(),
            key: entry.key.map(|key| key.to_string()),
            name: self.key.name.as_deref().map(without_password),
            database: entry.database,
            outcome: outcome.name(),
            status: shell_status(status),
            waited_seconds: seconds(entry.job_started.unwrap_or(now).since(entry.began)),
            ran_seconds: entry
                .job_started
                .map(|started| seconds(entry.job_ended.unwrap_or(now).since(started))),
        };
        let line = escape_controls(&serde_json::to_string(&line).unwrap_or_default());
        if self.file == Path::new("-") {
            super::write_line(&line);
        } else if let Err(error) = append_in_time(&self.file, line + "\n") {
            super::warn(format_args!(
                "cannot write to the log {}: {error}",
                self.file.display()
            ));
        }
    }
}

fn append_in_time(file: &Path, line: String) -> io::Result<()> {
    let file = file.to_owned();
    // One write to a file that is open for appending is never mixed with another writer's.
    let append = move || {
        let mut options = File::options();
        options
            .append(true)
            .create(true)
            .custom_flags(libc::O_NONBLOCK | libc::O_NOCTTY);
        options.open(&file)?.write_all(line.as_bytes())
    };
    let ((result, written), in_thread) = (mpsc::channel(), append.clone());
    match sys::spawn_thread("log", move || drop(result.send(in_thread()))) {
        Ok(()) => written
            .recv_timeout(WRITE_TIMEOUT)
            .unwrap_or(Err(io::ErrorKind::TimedOut.into())),
        Err(_) => append(),
    }
}
