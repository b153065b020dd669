//! The two processes that stand between the caller and the job. Only here do locks and jobs meet.
//!
//! `machine` decides, `monitor` feeds it and carries out its actions, and `parent` is the process
//! that the caller sees.

mod channel;
mod job_handle;
mod lock_handle;
mod machine;
mod monitor;
mod parent;
#[cfg(test)]
mod simulation;

use std::ffi::OsString;
use std::process::ExitStatus;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};

use crate::job::dead_man_switch::DeadManSwitch;
use crate::job::script::Script;
use crate::job::signals::Inherited;
use crate::job::tree::StopSignal;
use crate::model::event::Outcome;
use crate::report::log::RunLog;
use crate::report::messages::{JobKind, Subject};
use crate::sys::{self, SingleThreaded};
use crate::{job, lock, report};
use channel::{Channel, Message};

/// Everything that the options say about a run.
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
    pub wait_all: bool,
    pub max_runtime: Option<Duration>,
}

impl Plan {
    fn subject(&self) -> Subject {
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

/// Forks the monitor, and returns in the parent with the status to end with.
pub fn run(plan: &Plan, single_threaded: SingleThreaded) -> Result<ExitStatus> {
    let inherited = Inherited::block().context("cannot block signals")?;
    let unrelated = job::process::inherited_children();
    let switch = DeadManSwitch::new().context("cannot make a socket pair")?;
    let (to_monitor, to_parent) = Channel::pair().context("cannot make a socket pair")?;
    sys::become_subreaper().context(job::NO_SUBREAPER)?;
    if let Some(monitor) = single_threaded.fork().context("cannot start the monitor process")? {
        drop(to_parent);
        let parent = parent::Parent { plan, monitor, channel: to_monitor, switch, unrelated };
        return parent.run(single_threaded);
    }
    drop(to_monitor);
    single_threaded.allow_threads();
    let outcome = monitor::run(plan, &to_parent, &switch, inherited);
    report::flush(Duration::from_secs(2));
    to_parent.send(Message::Done((plan.status_of)(outcome)));
    sys::exit(ExitStatus::default())
}
