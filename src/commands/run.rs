//! Running a command under the lock, or holding it for a script.

use std::env;
use std::ffi::OsString;
use std::path::Path;
use std::process::ExitStatus;
use std::sync::Arc;

use anyhow::Context;
use nix::unistd::Pid;

use super::dialer::{Dialer, application, random};
use super::status::Fatal;
use crate::backend::redial::Login;
use crate::cli::{RunOptions, WorkOptions};
use crate::connecting::Settings;
use crate::invocation::{Invocation, Nesting, RunId};
use crate::job::{NO_UNIX_SOCKET, missing};
use crate::options::LockOptions;
use crate::outcome::Outcome;
use crate::report::log::RunLog;
use crate::report::{self, Verbosity};
use crate::script::follow::Script;
use crate::supervisor::{self, Plan, Work};
use crate::sys;

/// Enough for both processes, a second connection, and reading /proc.
const DESCRIPTORS_NEEDED: usize = 40;

pub fn run(options: RunOptions, dialer: Dialer) -> Result<ExitStatus, Fatal> {
    let busy = options.lock.busy_status;
    let mut log = options.log.clone().map(|file| RunLog {
        file,
        key: options.lock.keys[0].clone(),
        database: None,
    });
    let result = plan(options, &dialer, &mut log).and_then(|plan| {
        prepare_for_period(&plan)?;
        Ok(supervisor::run(&plan, dialer.single_threaded)?)
    });
    if let (Err(fatal), Some(log)) = (&result, log) {
        log.append(log.entry(), fatal.outcome, fatal.outcome.status(busy));
    }
    result
}

/// Under `--once-per`, other hosts skip the period as soon as our row is written. So a host that
/// cannot start the command must find that out first.
fn prepare_for_period(plan: &Plan) -> Result<(), Fatal> {
    let once = plan.invocation.options.once.as_ref();
    if let Some(schedule) = once.and_then(|once| once.schedule.as_ref())
        && let Work::Command(command) = &plan.work
    {
        std::thread::sleep(schedule.begins_at.remaining());
        if let Err(error) = missing::foresee(&command.argv[0]) {
            let (failure, message) = missing::explain(command, &error);
            return Err(Fatal::new(Outcome::Failed(failure), message));
        }
    }
    Ok(())
}

fn plan(options: RunOptions, dialer: &Dialer, log: &mut Option<RunLog>) -> Result<Plan, Fatal> {
    sys::reserve_descriptors(DESCRIPTORS_NEEDED).with_context(|| {
        format!("pglock needs {DESCRIPTORS_NEEDED} free file descriptors; raise ulimit -n")
    })?;
    let (work, program, pid) = match options.work {
        WorkOptions::Hold { pid } => {
            sys::nonblocking_unix_socket().context(NO_UNIX_SOCKET)?;
            let script = Script::follow(pid).map_err(Fatal::usage)?;
            let (name, pid) = (script.name.clone(), script.process.pid);
            (Work::Script(script), name, pid)
        }
        WorkOptions::Command(command) => {
            let name = program_name(&command.argv[0]);
            (Work::Command(command), name, Pid::this())
        }
    };
    let settings = dialer.settings()?;
    if let Some(log) = log {
        log.database = Some(settings.dbname.clone());
    }
    let mut invocation = invocation(options.lock, &settings, &program, pid)?;
    invocation.nesting.may_appear = matches!(work, Work::Script(_));
    Ok(Plan {
        login: Arc::new(Login {
            settings,
            application: invocation.application.clone(),
            lease: invocation.options.lease,
        }),
        invocation: Arc::new(invocation),
        work,
        job: options.job,
        log: log.clone(),
    })
}

pub fn invocation(
    options: LockOptions,
    settings: &Settings,
    program: &str,
    pid: Pid,
) -> Result<Invocation, Fatal> {
    // A name that an outer pglock gave its job is no name for our own connection.
    let tag = env::var("PGLOCK_TAG").ok();
    let name = settings
        .application_name
        .as_deref()
        .filter(|&name| Some(name) != tag.as_deref());
    let run = RunId(random()?);
    let application = application(name.unwrap_or(program), pid, options.keys.first(), run);
    Ok(Invocation {
        application,
        location: settings.location(),
        options,
        program: program.to_owned(),
        pid: pid.as_raw() as u32,
        run,
        warns: report::verbosity() != Verbosity::Quiet,
        nesting: Nesting {
            is_likely: env::var_os("PGLOCK_KEY").is_some(),
            may_appear: false,
        },
    })
}

/// Every role can read this, and a mistyped command may be `PGPASSWORD=… psql` in one word.
fn program_name(program: &OsString) -> String {
    let program = program.to_string_lossy();
    let first_word = program.split('=').next().unwrap_or_default();
    let name = Path::new(first_word).file_name().unwrap_or_default();
    name.to_string_lossy()
        .split(' ')
        .next()
        .unwrap_or_default()
        .to_owned()
}
