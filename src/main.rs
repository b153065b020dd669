//! flock(1) for PostgreSQL. docs/architecture.md is the map of this source.

mod channel;
mod cli;
mod clock;
mod connect;
mod door;
mod duration;
mod exit;
mod front;
mod keeper;
mod key;
mod lease;
mod listing;
mod lock;
mod process;
mod say;
mod sys;
mod text;
mod unlock;

use std::io::{self, ErrorKind, Write};
use std::time::Duration;

use anyhow::Context;

use cli::Action;
use connect::{Flags, Settings};
use exit::{Exit, Failure};

fn main() {
    let exit = run().unwrap_or_else(Failure::report);
    say::flush(Duration::MAX);
    sys::exit(exit);
}

fn run() -> Result<Exit, Failure> {
    match cli::parse().map_err(|error| Exit::USAGE.because(error))? {
        Action::Lock(plan) => Ok(front::run(plan)?),
        Action::Unlock(key, pid, flags) => unlock::run(&key, pid, &flags),
        Action::List { key, json, flags } => {
            let entries = lock::list::everything(&settings(&flags)?, key)?;
            let width =
                terminal_size::terminal_size_of(io::stdout()).map(|(width, _)| width.0.into());
            match json {
                true => print(listing::json(&entries).context("cannot write JSON")?),
                false => print(listing::table(&entries, width)),
            }
        }
        Action::PrintKey(spec, flags) => match spec.known() {
            Some(key) => print(format!("{key}\n")),
            None => print(format!("{}\n", lock::resolve(&settings(&flags)?, spec)?)),
        },
        Action::Print(text) => print(text),
        Action::Show(help) => finish_printing(help.print()),
    }
}

fn settings(flags: &Flags) -> Result<Settings, Failure> {
    Settings::resolve(flags).map_err(|error| Exit::USAGE.because(error))
}

fn print(text: impl AsRef<[u8]>) -> Result<Exit, Failure> {
    finish_printing(io::stdout().write_all(text.as_ref()))
}

fn finish_printing(written: io::Result<()>) -> Result<Exit, Failure> {
    match written.and_then(|()| io::stdout().flush()) {
        Ok(()) => Ok(Exit::SUCCESS),
        Err(error) if error.kind() == ErrorKind::BrokenPipe => Ok(Exit::Signal(libc::SIGPIPE)),
        Err(error) => Err(Exit::INTERNAL.because(format_args!("cannot write to stdout: {error}"))),
    }
}
