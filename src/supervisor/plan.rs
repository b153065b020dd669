//! What the options say about a run.

use std::ffi::OsString;
use std::process::ExitStatus;
use std::sync::Arc;
use std::time::Duration;

use super::machine::{self, Policy};
use crate::job::script::Script;
use crate::job::tree::StopSignal;
use crate::lock;
use crate::model::event::Outcome;
use crate::model::key::Key;
use crate::model::session::run_tag;
use crate::report::log::{Record, RunLog};
use crate::report::messages::{JobKind, Subject};

pub struct Plan {
    pub request: Arc<lock::Request>,
    pub work: Work,
    pub lock_delay: Duration,
    pub min_hold: Duration,
    pub stop_signal: StopSignal,
    /// What no other pglock has, for the tag of `--tag-sessions`.
    pub run_id: String,
    pub log: Option<RunLog>,
    /// `-E 0` says that a busy lock is no news, and cron mails any output.
    pub busy_is_news: bool,
    pub status_of: Box<dyn Fn(Outcome) -> ExitStatus>,
}

pub enum Work {
    Command(Command),
    Script(Script),
}

pub struct Command {
    pub argv: Vec<OsString>,
    /// Whether `argv` is the shell for `-c`.
    pub in_shell: bool,
    pub wait_all: bool,
    pub max_runtime: Option<Duration>,
}

impl Plan {
    pub(super) fn policy(&self, at_terminal: bool, ignored: Vec<i32>) -> Policy {
        Policy {
            lease: self.request.lease,
            wait: self.request.wait,
            connect_until: self.request.connect_until,
            lock_delay: self.lock_delay,
            min_hold: self.min_hold,
            stop_signal: self.stop_signal.0,
            ignored,
            work: match self.work {
                Work::Command(Command { wait_all, max_runtime, .. }) => {
                    machine::Work::Command { wait_all, max_runtime, at_terminal }
                }
                Work::Script(_) => machine::Work::Script,
            },
        }
    }

    /// Under `--tag-sessions`, makes the run's tag from KEY and the database.
    pub(super) fn tag(&self) -> Option<impl Fn(Key, &str) -> String + Send + 'static> {
        let run_id = self.run_id.clone();
        self.request
            .tag_sessions
            .then_some(move |key, database: &str| run_tag(key, database, &run_id))
    }

    pub(super) fn log(&self, record: Option<Record>, outcome: Outcome) {
        if let Some(log) = &self.log {
            log.append(record.unwrap_or_else(|| log.record()), outcome, (self.status_of)(outcome));
        }
    }

    pub(super) fn subject(&self) -> Subject {
        let (program, job) = match &self.work {
            Work::Command(command) => (command.argv[0].display().to_string(), JobKind::Command),
            Work::Script(script) if script.interactive => {
                (script.name.clone(), JobKind::InteractiveShell)
            }
            Work::Script(script) => (script.name.clone(), JobKind::Script),
        };
        Subject {
            program,
            job,
            ..Subject::new(&self.request.keys, self.request.lease, self.busy_is_news)
        }
    }
}
