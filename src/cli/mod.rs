//! From arguments to a typed configuration. Everything that makes no sense is refused here.
//!
//! Start at [`parse`]. `args` defines the options, and `rules` says which go together.

mod args;
mod completions;
mod defaults;
mod errors;
mod help;
mod reorder;
mod rules;

use std::ffi::OsString;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use clap::{CommandFactory, FromArgMatches};
use nix::unistd::Pid;

use crate::connecting::Flags;
use crate::key::set::Sharing;
use crate::key::spec::KeySpec;
use crate::lease::Lease;
use crate::options::{CommandLine, JobOptions, LockOptions, Once, Scheduled};
use crate::record::init::SCHEMA;
use crate::record::period::Period;
use crate::report::Verbosity;
use crate::time::{Moment, WaitPolicy};
use args::Args;
use defaults::Defaults;
use errors::one_line;

/// What a word processor or a web page makes of the `-` of an option.
const TYPOGRAPHIC_DASHES: [char; 9] = [
    '\u{2010}', '\u{2011}', '\u{2012}', '\u{2013}', '\u{2014}', '\u{2015}', '\u{2212}', '\u{fe63}',
    '\u{ff0d}',
];
const MAX_KEYS: usize = 64;
const SHORTEST_KEEPALIVE: Duration = Duration::from_millis(10);
/// Under `--once-per` all hosts call in the same second, and one switchover would fail them all.
const PERIODIC_CONNECT_WAIT: Duration = Duration::from_secs(120);
const MAX_MESSAGE: usize = 16 * 1024;

pub struct Config {
    pub mode: Mode,
    pub connection: ConnectionOptions,
    pub verbosity: Verbosity,
}

pub enum Mode {
    Run(Box<RunOptions>),
    Check(Box<LockOptions>),
    Unlock {
        key: KeySpec,
        pid: Option<Pid>,
    },
    List {
        key: Option<KeySpec>,
        json: bool,
        all: bool,
    },
    History {
        key: Option<KeySpec>,
        json: bool,
    },
    Status {
        key: Option<KeySpec>,
        max_age: Option<Duration>,
        json: bool,
    },
    Evict {
        key: KeySpec,
        wait: Option<Duration>,
    },
    Forget(KeySpec),
    Init,
    PrintKey(KeySpec),
    Print(Vec<u8>),
    /// The long help, or the version.
    Help(clap::Error),
}

#[derive(Default)]
pub struct ConnectionOptions {
    pub flags: Flags,
    /// Whether any of the flags was typed, as opposed to coming from `PGLOCK_OPTIONS`.
    pub is_on_command_line: bool,
    pub password_command: Option<OsString>,
    pub connect_wait: Option<Duration>,
    pub defaults: Defaults,
}

pub struct RunOptions {
    pub lock: LockOptions,
    pub job: JobOptions,
    pub work: WorkOptions,
    pub log: Option<PathBuf>,
}

pub enum WorkOptions {
    Command(CommandLine),
    Hold { pid: Option<Pid> },
}

/// `defaults` is the value of `PGLOCK_OPTIONS`.
pub fn parse(arguments: Vec<OsString>, defaults: Option<OsString>) -> Result<Config> {
    let only_printing = |mode| Config {
        mode,
        connection: ConnectionOptions::default(),
        verbosity: Verbosity::Normal,
    };
    if arguments.get(1..).is_some_and(|rest| rest == ["-h"]) {
        return Ok(only_printing(Mode::Print(help::SHORT.into())));
    }
    let mut definition = Args::command();
    let after_dashes = arguments
        .iter()
        .skip_while(|it| *it != "--")
        .nth(1)
        .cloned();
    let mut arguments = reorder::reorder(&definition, arguments);
    let mut matches = match definition.try_get_matches_from_mut(&arguments) {
        Ok(matches) => matches,
        Err(error) if error.use_stderr() => return Err(one_line(&error)),
        Err(help) => return Ok(only_printing(Mode::Help(help))),
    };
    let typed = rules::given(&definition, &matches);
    rules::refuse_nonsense(&typed)?;
    let defaults = Defaults::read(&mut definition, defaults, &typed).context("PGLOCK_OPTIONS")?;
    if !defaults.is_empty() {
        arguments.splice(1..1, defaults.arguments());
        matches = definition
            .try_get_matches_from_mut(&arguments)
            .map_err(|error| one_line(&error))?;
        rules::refuse_nonsense(&rules::given(&definition, &matches))
            .map_err(|error| defaults.blame(error))?;
    }
    let mut args = Args::from_arg_matches(&matches)?;

    if let Some(key) = &args.key
        && after_dashes.is_none_or(|word| word != **key)
    {
        ensure!(
            !key.trim_start().starts_with(TYPOGRAPHIC_DASHES),
            "{key} begins with a typographic dash; retype it with - if it is an option, or put -- before it if it is a key"
        );
    }

    let verbosity = match (args.quiet, args.verbose) {
        (true, _) => Verbosity::Quiet,
        (_, true) => Verbosity::Verbose,
        _ => Verbosity::Normal,
    };
    let is_typed = |id: &str| typed.iter().any(|given| given == id);
    let mut flags = std::mem::take(&mut args.connection);
    flags.overriding = ["host", "port", "username"].map(|id| is_typed(id) && !is_typed("dbname"));
    let (password_command, connect_wait) = (args.password_command.take(), args.connect_wait);
    let mode = mode(args, definition).map_err(|error| defaults.blame(error))?;
    let is_on_command_line = ["dbname", "host", "port", "username", "lock_db"]
        .into_iter()
        .any(is_typed);
    let connection = ConnectionOptions {
        flags,
        is_on_command_line,
        password_command,
        connect_wait,
        defaults,
    };
    Ok(Config {
        mode,
        connection,
        verbosity,
    })
}

fn mode(args: Args, definition: clap::Command) -> Result<Mode> {
    if let Some(shell) = args.completions {
        return Ok(Mode::Print(completions::generate(shell, definition)));
    }
    if args.man {
        return Ok(Mode::Print(help::manual().into()));
    }
    let key = args.key.as_deref().map(KeySpec::parse).transpose()?;
    if args.list {
        return Ok(Mode::List {
            key,
            json: args.json,
            all: args.all,
        });
    } else if args.history {
        return Ok(Mode::History {
            key,
            json: args.json,
        });
    } else if args.status {
        return Ok(Mode::Status {
            key,
            max_age: args.max_age,
            json: args.json,
        });
    } else if args.init {
        return Ok(Mode::Init);
    } else if args.print_schema {
        return Ok(Mode::Print(SCHEMA.into()));
    }
    let key = key.context("no key was given; try pglock --help")?;
    let pid = args.pid.map(|pid| Pid::from_raw(pid as i32));
    if args.print_key {
        return Ok(Mode::PrintKey(key));
    } else if args.forget {
        return Ok(Mode::Forget(key));
    } else if args.evict {
        return Ok(Mode::Evict {
            key,
            wait: args.wait,
        });
    } else if args.unlock {
        return Ok(Mode::Unlock { key, pid });
    }
    let lock = lock_options(&args, key)?;
    if args.check {
        return Ok(Mode::Check(Box::new(lock)));
    }
    let work = if args.hold {
        WorkOptions::Hold { pid }
    } else {
        let in_shell = args.command.is_some();
        let shell = std::env::var_os("SHELL").filter(|shell| !shell.is_empty());
        let argv = match args.command {
            Some(text) => vec![shell.unwrap_or("/bin/sh".into()), "-c".into(), text],
            None => args.argv,
        };
        let word = args.key.unwrap_or_default();
        let is_option =
            rules::is_mode(&word.replace('-', "_")) || ["help", "version"].contains(&&*word);
        let hint = if is_option {
            format!("; did you mean --{word}?")
        } else {
            String::new()
        };
        ensure!(!argv.is_empty() || !is_option, "no command was given{hint}");
        ensure!(
            !argv.is_empty(),
            "no command was given; to lock part of a script, use --hold"
        );
        WorkOptions::Command(CommandLine {
            argv,
            in_shell,
            hint,
        })
    };
    let job = JobOptions {
        min_hold: args.min_hold.unwrap_or_default(),
        wait_all: args.wait_all,
        // As for timeout(1), zero is no limit.
        max_runtime: args.max_runtime.filter(|limit| !limit.is_zero()),
        stop_signal: args.signal,
    };
    Ok(Mode::Run(Box::new(RunOptions {
        lock,
        job,
        work,
        log: args.log,
    })))
}

fn lock_options(args: &Args, key: KeySpec) -> Result<LockOptions> {
    ensure!(
        args.also.len() < MAX_KEYS,
        "one pglock can take at most {MAX_KEYS} keys; nest a second pglock for the rest"
    );
    let also = args
        .also
        .iter()
        .map(|text| KeySpec::parse(text).context("--also"));
    let keys = [Ok(key)].into_iter().chain(also).collect::<Result<_>>()?;
    ensure!(
        args.message
            .as_ref()
            .is_none_or(|message| message.len() <= MAX_MESSAGE),
        "a message can be at most {MAX_MESSAGE} bytes long"
    );
    ensure!(
        args.keepalive.is_none_or(|it| it >= SHORTEST_KEEPALIVE),
        "--keepalive must be at least 10ms"
    );
    let period = args.once_per.map(Period::current).transpose()?;
    let begins_in = period.as_ref().map_or(Duration::ZERO, |it| it.begins_in);
    let is_nonblocking = args.nonblock || args.wait == Some(Duration::ZERO);
    let wait_until = args.wait.map(|wait| Moment::after(begins_in + wait));
    let mut connect_wait = args.connect_wait;
    if let Some(period) = args.once_per
        && !is_nonblocking
    {
        connect_wait.get_or_insert(PERIODIC_CONNECT_WAIT.min(period.length() / 2));
    }
    let once = match (period, &args.once) {
        (Some(period), _) => Some(Once {
            id: period.id,
            schedule: Some(Scheduled {
                begins_at: Moment::after(begins_in),
                previous_id: period.previous_id,
                takes_over_until: (args.retry && !is_nonblocking)
                    .then(|| Moment::after(period.ends_in).capped(wait_until)),
            }),
            retry: args.retry,
        }),
        (None, Some(id)) => Some(Once {
            id: id.clone(),
            schedule: None,
            retry: args.retry,
        }),
        (None, None) => None,
    };
    Ok(LockOptions {
        keys,
        sharing: match args.slots {
            Some(count) => Sharing::Slots(count),
            None if args.shared => Sharing::Shared,
            None => Sharing::Exclusive,
        },
        wait: match wait_until {
            _ if args.leader => WaitPolicy::Leader,
            _ if is_nonblocking => WaitPolicy::NoWait,
            Some(deadline) => WaitPolicy::Until(deadline),
            None if args.once_per.is_some() => WaitPolicy::NoWait,
            None => WaitPolicy::Forever,
        },
        connect_until: connect_wait.map(|wait| Moment::after(begins_in + wait)),
        busy_status: args.conflict_exit_code.map(|status| status as u8),
        lock_delay: args.lock_delay.unwrap_or_default(),
        no_record: args.no_record,
        once,
        lease: match args.survive {
            Some(outage) => Lease::surviving(outage, args.ttl, args.keepalive, args.kill_after)?,
            None => Lease::new(args.ttl, args.keepalive, args.kill_after)?,
        },
        message: args.message.clone(),
        xact: args.xact,
        server_queue: args.server_queue,
        fence: args.fence,
        tag_sessions: args.tag_sessions,
    })
}
