//! What the options say about a run.

use std::process::ExitStatus;
use std::sync::Arc;

use super::machine::Policy;
use crate::backend::redial::Login;
use crate::invocation::Invocation;
use crate::options::{CommandLine, JobKind, JobOptions};
use crate::outcome::{Outcome, shell_status};
use crate::record::row::Ending;
use crate::report::log::{LogEntry, RunLog};
use crate::report::subject::Subject;
use crate::script::follow::Script;

pub struct Plan {
    pub invocation: Arc<Invocation>,
    pub login: Arc<Login>,
    pub work: Work,
    pub job: JobOptions,
    pub log: Option<RunLog>,
}

pub enum Work {
    Command(CommandLine),
    Script(Script),
}

impl Plan {
    pub(super) fn status_of(&self, outcome: Outcome) -> ExitStatus {
        outcome.status(self.invocation.options.busy_status)
    }

    pub(super) fn policy(&self, has_terminal: bool, ignored: Vec<i32>) -> Policy {
        let kind = self.subject().job;
        Policy {
            lock: self.invocation.options.clone(),
            job: self.job,
            ignored,
            kind,
            is_at_terminal: has_terminal && kind == JobKind::Command,
        }
    }

    pub(super) fn log(&self, entry: Option<LogEntry>, outcome: Outcome) {
        if let Some(log) = &self.log {
            log.append(
                entry.unwrap_or_else(|| log.entry()),
                outcome,
                self.status_of(outcome),
            );
        }
    }

    /// In the record, `error` means that no job started, and nothing else does.
    pub(super) fn ending(&self, outcome: Outcome, started: bool, was_evicted: bool) -> Ending {
        let name = match outcome {
            _ if !started => "error",
            Outcome::Lost if was_evicted => "evicted",
            Outcome::Failed(_) => "stopped",
            _ => outcome.name(),
        };
        let status = match (&self.work, outcome) {
            (Work::Script(_), Outcome::Ran(_)) => None,
            _ => Some(shell_status(self.status_of(outcome))),
        };
        Ending {
            outcome: name,
            status,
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
            ..Subject::new(&self.invocation.options)
        }
    }
}
