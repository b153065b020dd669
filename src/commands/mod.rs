//! What each mode does.
//!
//! Start at `dispatch` below, and go on to `run`.

mod dialer;
mod evict;
mod inspect;
mod record;
mod run;
mod status;
mod unlock;

use std::process::ExitStatus;
use std::time::Duration;

use crate::cli::{self, Config, Mode};
use crate::report;
use crate::sys::SingleThreaded;
use dialer::Dialer;
use status::{Fatal, finish_printing, print};

pub fn main(single_threaded: SingleThreaded) -> ExitStatus {
    report::hide_passwords_in(given_values());
    let config = cli::parse(
        std::env::args_os().collect(),
        std::env::var_os("PGLOCK_OPTIONS"),
    );
    let status = config
        .map_err(Fatal::usage)
        .and_then(|config| dispatch(config, single_threaded));
    let status = status.unwrap_or_else(Fatal::report);
    report::flush(Duration::MAX);
    status
}

/// Whatever the user gave that a message could quote.
fn given_values() -> impl Iterator<Item = String> {
    let mut values: Vec<String> = std::env::args_os()
        .map(|argument| argument.to_string_lossy().into_owned())
        .collect();
    for (name, value) in std::env::vars_os() {
        let (name, value) = (name.to_string_lossy(), value.to_string_lossy().into_owned());
        if name == "PGLOCK_OPTIONS" {
            values.extend(shell_words::split(&value).unwrap_or_default());
        } else if name.starts_with("PG") || name == "DATABASE_URL" {
            values.push(value);
        }
    }
    values.into_iter()
}

fn dispatch(config: Config, single_threaded: SingleThreaded) -> Result<ExitStatus, Fatal> {
    let Config {
        mode,
        connection,
        verbosity,
    } = config;
    report::set_verbosity(verbosity);
    let dialer = Dialer {
        connection,
        single_threaded,
        accepts_standby: matches!(mode, Mode::History { .. } | Mode::Status { .. }),
    };

    match mode {
        Mode::Run(options) => run::run(*options, dialer),
        Mode::Check(options) => inspect::check(*options, dialer),
        Mode::Unlock { key, pid } => unlock::run(&key, pid, &dialer.connection),
        Mode::List { key, json, all } => inspect::list(key, json, all, dialer),
        Mode::History { key, json } => record::history(key, json, dialer),
        Mode::Status { key, max_age, json } => record::health(key, max_age, json, dialer),
        Mode::Evict { key, wait } => evict::run(&key, wait, dialer),
        Mode::Forget(key) => record::forget(&key, dialer),
        Mode::Init => record::init(dialer),
        Mode::PrintKey(key) => inspect::print_key(key, dialer),
        Mode::Print(text) => print(text),
        Mode::Help(help) => finish_printing(help.print()),
    }
}
