//! What each mode does. Only here are exit statuses picked.

mod inspect;
mod run;
mod status;
mod unlock;

use std::io::{self, ErrorKind};
use std::process::ExitStatus;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Context;

use crate::cli::{self, Config, ConnectionOptions, Mode};
use crate::pg::{IgnoredUrl, PasswordCommand, Settings};
use crate::report;
use crate::sys::SingleThreaded;
use status::Fatal;

const PASSWORD_COMMAND_TIMEOUT: Duration = Duration::from_secs(10);

pub fn main(single_threaded: SingleThreaded) -> ExitStatus {
    let config = cli::parse(std::env::args_os().collect(), std::env::var_os("PGLOCK_OPTIONS"));
    let status = config.map_err(Fatal::usage).and_then(|config| dispatch(config, single_threaded));
    let status = status.unwrap_or_else(Fatal::report);
    report::flush(Duration::MAX);
    status
}

fn dispatch(config: Config, single_threaded: SingleThreaded) -> Result<ExitStatus, Fatal> {
    let Config { mode, connection, verbosity } = config;
    report::set_verbosity(verbosity);
    match mode {
        Mode::Run(options) => run::run(*options, &connection, single_threaded),
        Mode::Check(options) => inspect::check(&options, &connection, single_threaded),
        Mode::Unlock { key, pid } => unlock::run(&key, pid, &connection),
        Mode::List { key, json, all } => {
            inspect::list(key, json, all, &connection, single_threaded)
        }
        Mode::PrintKey(key) => inspect::print_key(key, &connection, single_threaded),
        Mode::Print(text) => print(text),
        Mode::Help(help) => finish_printing(report::help(&help)),
    }
}

/// Reads the connection settings, and starts the helper for `--password-command`.
fn settings(
    options: &ConnectionOptions,
    single_threaded: &SingleThreaded,
) -> Result<Settings, Fatal> {
    let settings = Settings::resolve(&options.flags).map_err(|error| options.defaults.blame(error));
    let mut settings = settings.map_err(Fatal::usage)?;
    match settings.ignored_url {
        Some(IgnoredUrl::NotPostgres) => {
            report::step("ignoring DATABASE_URL, which is not a PostgreSQL URL")
        }
        Some(IgnoredUrl::Overridden(by)) => {
            report::step(format_args!("ignoring DATABASE_URL, since {by} names the database"))
        }
        Some(IgnoredUrl::Contradicted(by)) => report::warn(format_args!(
            "ignoring DATABASE_URL, since {by} names another server; locking in {}",
            settings.location()
        )),
        None => {}
    }
    // Otherwise each fork would print its own copy.
    report::flush(Duration::MAX);
    if let Some(script) = &options.password_command {
        let timeout = settings.connect_timeout.unwrap_or(PASSWORD_COMMAND_TIMEOUT);
        let command = PasswordCommand::start(script, timeout, single_threaded);
        settings.password_command =
            Some(Arc::new(command.context("cannot start a process for --password-command")?));
    }
    Ok(settings)
}

fn print(text: impl AsRef<[u8]>) -> Result<ExitStatus, Fatal> {
    finish_printing(report::to_stdout(text.as_ref()))
}

fn finish_printing(written: io::Result<()>) -> Result<ExitStatus, Fatal> {
    match written {
        Ok(()) => Ok(status::code(0)),
        Err(error) if error.kind() == ErrorKind::BrokenPipe => Ok(status::signal(libc::SIGPIPE)),
        Err(error) => Err(anyhow::Error::new(error).context("cannot write to stdout").into()),
    }
}
