//! The connection settings, for the modes that need a server.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, anyhow};

use super::status::Fatal;
use crate::cli::ConnectionOptions;
use crate::connecting::{IgnoredUrl, PasswordCommand, Settings};
use crate::report;
use crate::sys::SingleThreaded;

const PASSWORD_COMMAND_TIMEOUT: Duration = Duration::from_secs(10);

/// Reads the connection settings, and starts the helper for `--password-command`.
pub fn read(
    options: &ConnectionOptions,
    single_threaded: &SingleThreaded,
) -> Result<Settings, Fatal> {
    // The client library would panic in the middle of a login.
    random()?;
    let settings = Settings::resolve(&options.flags).map_err(|error| options.defaults.blame(error));
    let mut settings = settings.map_err(Fatal::usage)?;
    match settings.ignored_url {
        Some(IgnoredUrl::NotPostgres | IgnoredUrl::Keywords) => {
            report::step("ignoring DATABASE_URL, which is not a PostgreSQL URL")
        }
        Some(IgnoredUrl::Overridden) => {
            report::step("ignoring DATABASE_URL, since -d names the database")
        }
        None => {}
    }
    // Otherwise each fork would print its own copy.
    report::flush(Duration::MAX);
    if let Some(script) = &options.password_command {
        let timeout = settings.connect_timeout.unwrap_or(PASSWORD_COMMAND_TIMEOUT);
        let command = PasswordCommand::start(script, timeout, single_threaded);
        settings.password_command = Some(Arc::new(
            command.context("cannot start a process for --password-command")?,
        ));
    }
    Ok(settings)
}

pub fn random() -> anyhow::Result<u128> {
    let mut bytes = [0; 16];
    getrandom::fill(&mut bytes).map_err(|error| {
        anyhow!("cannot get random numbers: {error}; pglock needs the getrandom system call")
    })?;
    Ok(u128::from_ne_bytes(bytes))
}
