//! How the modes that need a server get to it.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, anyhow};
use nix::unistd::Pid;

use super::status::Fatal;
use crate::backend::startup;
use crate::backend::transaction::Backend;
use crate::cli::ConnectionOptions;
use crate::connecting::{DbError, DbErrorKind, Dial, PasswordCommand, Settings};
use crate::invocation::RunId;
use crate::key::Key;
use crate::key::spec::KeySpec;
use crate::list::identity;
use crate::list::inspect::LISTING_TTL;
use crate::report::{self, messages};
use crate::sys::{self, SingleThreaded};
use crate::time::Moment;

const PASSWORD_COMMAND_TIMEOUT: Duration = Duration::from_secs(10);

pub struct Dialer {
    pub connection: ConnectionOptions,
    pub single_threaded: SingleThreaded,
    /// Whether a standby will do, once the time to wait for a primary is over.
    pub accepts_standby: bool,
}

impl Dialer {
    /// Reads the connection settings, and starts the helper for `--password-command`.
    pub fn settings(&self) -> Result<Settings, Fatal> {
        let options = &self.connection;
        // The client library would panic in the middle of a login.
        random()?;
        let settings =
            Settings::resolve(&options.flags).map_err(|error| options.defaults.blame(error));
        let mut settings = settings.map_err(Fatal::usage)?;
        if let Some(why) = settings.ignored_url {
            report::step(format_args!("ignoring DATABASE_URL, {why}"));
        }
        // Otherwise each fork would print its own copy.
        report::flush(Duration::MAX);
        if let Some(script) = &options.password_command {
            let timeout = settings.connect_timeout.unwrap_or(PASSWORD_COMMAND_TIMEOUT);
            let command = PasswordCommand::start(script, timeout, &self.single_threaded);
            settings.password_command = Some(Arc::new(
                command.context("cannot start a process for --password-command")?,
            ));
        }
        Ok(settings)
    }

    /// For the modes that take no lock.
    pub fn ask<T>(self, question: impl Fn(Dial<'_>) -> Result<T, DbError>) -> Result<T, Fatal> {
        let settings = self.settings()?;
        let application = application("pglock", Pid::this(), None, RunId(random()?));
        self.ask_as(&settings, &application, question)
    }

    /// The same on the primary. `question` also gets the key, if there is one.
    pub fn ask_primary<T>(
        self,
        key: Option<&KeySpec>,
        question: impl Fn(&mut Backend, &[Key]) -> Result<T, DbError>,
    ) -> Result<T, Fatal> {
        let specs = Vec::from_iter(key.cloned());
        self.ask(|dial| {
            let (mut backend, keys) = startup::connect_resolving(dial, LISTING_TTL, &specs)?;
            question(&mut backend, &keys)
        })
    }

    /// Tries for as long as `--connect-wait` says.
    pub fn ask_as<T>(
        self,
        settings: &Settings,
        application: &str,
        question: impl Fn(Dial<'_>) -> Result<T, DbError>,
    ) -> Result<T, Fatal> {
        self.single_threaded.allow_threads();
        let until = Moment::after(self.connection.connect_wait.unwrap_or_default());
        let mut dial = Dial::new(settings, application, &messages::show_connecting);
        loop {
            match question(dial) {
                Err(error) if error.kind.is_transient() && !until.has_passed() => {
                    std::thread::sleep(until.remaining().min(Duration::from_millis(250)));
                }
                Err(DbError {
                    kind: DbErrorKind::Unreachable,
                    standby: Some(host),
                    ..
                }) if self.accepts_standby && !dial.accepts_standby => {
                    (dial.only_host, dial.accepts_standby) = (Some(host), true);
                }
                result => return Ok(result?),
            }
        }
    }
}

pub fn application(program: &str, pid: Pid, key: Option<&KeySpec>, run: RunId) -> String {
    identity::application(
        program,
        &sys::host_name(),
        pid.as_raw() as u32,
        key,
        &run.mark(),
    )
}

pub fn random() -> anyhow::Result<u128> {
    let mut bytes = [0; 16];
    getrandom::fill(&mut bytes).map_err(|error| {
        anyhow!("cannot get random numbers: {error}; pglock needs the getrandom system call")
    })?;
    Ok(u128::from_ne_bytes(bytes))
}
