//! From arguments to a typed action. Everything that makes no sense is refused here.

mod args;
mod reorder;

use std::env;
use std::ffi::OsString;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use clap::error::{ContextKind, ErrorKind};
use clap::parser::ValueSource;
use clap::{ArgMatches, CommandFactory, FromArgMatches};
use nix::unistd::Pid;

use crate::clock::Moment;
use crate::connect::{Flags, Settings};
use crate::keeper::{Command, Plan, Work};
use crate::key::Spec;
use crate::lease::Lease;
use crate::lock::{Mode, Patience, Request, identity};
use crate::process::script::Script;
use crate::say::{self, Volume};
use crate::text::{fit, without_password};
use args::Args;

const MOST_KEYS: usize = 64;
const LONGEST_MESSAGE: usize = 16 * 1024;

pub enum Action {
    Lock(Plan),
    Unlock(Spec, Option<Pid>, Flags),
    List {
        key: Option<Spec>,
        json: bool,
        flags: Flags,
    },
    PrintKey(Spec, Flags),
    Print(Vec<u8>),
    /// Help or the version, which clap colours to suit the terminal.
    Show(clap::Error),
}

/// Each mode, with the options that mean something beside it.
const MODES: [(&str, &[&str]); 5] = [
    ("unlock", &["key", "pid"]),
    ("list", &["key", "json"]),
    ("print_key", &["key"]),
    ("completions", &[]),
    ("man", &[]),
];
const FOR_ANY_MODE: [&str; 6] = ["dbname", "host", "port", "username", "verbose", "quiet"];

const CONFLICTS: [(&str, &[&str], &str); 6] = [
    (
        "hold",
        &["argv", "command", "leader", "wait_all", "max_runtime", "fence"],
        "--hold runs no command",
    ),
    (
        "leader",
        &["nonblock", "wait", "conflict_exit_code"],
        "a follower waits for as long as it takes",
    ),
    ("leader", &["shared", "min_hold"], "a leader holds the lock alone, for as long as it runs"),
    ("slots", &["shared", "exclusive"], "slots are a mode of their own"),
    ("slots", &["server_queue"], "the server cannot queue for whichever slot is free"),
    ("command", &["argv"], "-c takes the whole command as one argument"),
];

pub fn parse() -> Result<Action> {
    let mut definition = Args::command();
    let arguments = reorder::reorder(&definition, env::args_os().collect());
    let matches = match definition.try_get_matches_from_mut(arguments) {
        Ok(matches) => matches,
        Err(error) if error.use_stderr() => bail!(one_line(&error)),
        Err(help) => return Ok(Action::Show(help)),
    };
    refuse_nonsense(&definition, &matches)?;
    let args = Args::from_arg_matches(&matches)?;
    say::set_volume(match (args.quiet, args.verbose) {
        (true, _) => Volume::Quiet,
        (_, true) => Volume::Verbose,
        _ => Volume::Normal,
    });

    let mut text = Vec::new();
    if let Some(shell) = args.completions {
        clap_complete::generate(shell, &mut definition, "pglock", &mut text);
        return Ok(Action::Print(text));
    }
    if args.man {
        let extra = [definition.get_before_help(), definition.get_after_help()]
            .map(|help| help.cloned().unwrap_or_default());
        clap_mangen::Man::new(definition.after_help(format!("{}\n\n{}", extra[0], extra[1])))
            .render(&mut text)?;
        return Ok(Action::Print(text));
    }
    let key = args.key.as_deref().map(Spec::parse).transpose()?;
    if args.list {
        return Ok(Action::List { key, json: args.json, flags: args.connection });
    }
    let key = key.context("no key was given; try pglock --help")?;
    let pid = args.pid.map(|pid| Pid::from_raw(pid as i32));
    Ok(if args.print_key {
        Action::PrintKey(key, args.connection)
    } else if args.unlock {
        Action::Unlock(key, pid, args.connection)
    } else {
        Action::Lock(plan(args, key, pid)?)
    })
}

/// clap's own layout quotes arguments unescaped, over several lines.
fn one_line(error: &clap::Error) -> String {
    let part = |kind| error.get(kind).map(ToString::to_string).unwrap_or_default();
    let option = part(ContextKind::InvalidArg);
    let hint = match (
        std::error::Error::source(error),
        error.get(ContextKind::ValidValue),
        error.get(ContextKind::SuggestedArg),
    ) {
        (Some(cause), ..) => cause.to_string(),
        (_, Some(values), _) if !values.to_string().is_empty() => format!("choose from {values}"),
        (.., Some(similar)) => format!("did you mean {similar}?"),
        _ => "try pglock --help".into(),
    };
    match (error.kind(), part(ContextKind::InvalidValue)) {
        (ErrorKind::UnknownArgument, _) => format!("unknown option {option}; {hint}"),
        (ErrorKind::InvalidValue, value) if value.is_empty() => {
            format!("{option} needs a value; {hint}")
        }
        (ErrorKind::InvalidValue | ErrorKind::ValueValidation, value) => {
            format!("bad value '{}' for {option}: {hint}", fit(&without_password(&value), 40))
        }
        (kind, _) => format!("{kind} {option}; {hint}").replace(" ;", ";"),
    }
}

fn refuse_nonsense(definition: &clap::Command, matches: &ArgMatches) -> Result<()> {
    let is_given = |id: &str| matches.value_source(id) == Some(ValueSource::CommandLine);
    let given =
        || definition.get_arguments().map(|arg| arg.get_id().as_str()).filter(|id| is_given(id));
    let name = |id: &str| match id {
        "key" => "a key".to_owned(),
        "argv" => "a command".to_owned(),
        _ => format!("--{}", id.replace('_', "-")),
    };
    ensure!(
        !is_given("no_fork"),
        "-F (--no-fork) cannot work: a process has to stay behind to keep the lock alive"
    );
    for (mode, allowed) in MODES.into_iter().filter(|(mode, _)| is_given(mode)) {
        if let Some(other) =
            given().find(|id| *id != mode && !allowed.contains(id) && !FOR_ANY_MODE.contains(id))
        {
            bail!("{} cannot be used with {}", name(mode), name(other));
        }
    }
    for (option, others, reason) in CONFLICTS.into_iter().filter(|(option, ..)| is_given(option)) {
        if let Some(other) = others.iter().find(|other| is_given(other)) {
            bail!("{} cannot be used with {}: {reason}", name(option), name(other));
        }
    }
    ensure!(!is_given("json") || is_given("list"), "--json needs --list");
    ensure!(!is_given("pid") || is_given("hold") || is_given("unlock"), "--pid needs --hold or -u");
    Ok(())
}

fn plan(args: Args, key: Spec, pid: Option<Pid>) -> Result<Plan> {
    ensure!(args.also.len() < MOST_KEYS, "one pglock can take at most {MOST_KEYS} keys");
    let also = args.also.iter().map(|text| Spec::parse(text).context("--also"));
    let keys: Vec<Spec> = [Ok(key)].into_iter().chain(also).collect::<Result<_>>()?;
    ensure!(
        args.message.as_ref().is_none_or(|message| message.len() <= LONGEST_MESSAGE),
        "a message can be at most {LONGEST_MESSAGE} bytes long"
    );
    let lease = Lease::new(args.ttl, args.keepalive, args.kill_after)?;
    let work = if args.hold {
        Work::Script(Script::follow(pid)?)
    } else {
        Work::Command(Command {
            argv: argv(args.command, args.argv)?,
            wait_all: args.wait_all,
            // As for timeout(1), zero is no limit.
            max_runtime: args.max_runtime.filter(|limit| !limit.is_zero()),
        })
    };
    let settings = Settings::resolve(&args.connection)?;
    let (program, pid) = match &work {
        Work::Script(script) => (script.name.clone(), script.process.pid.as_raw() as u32),
        Work::Command(command) => (program_name(&command.argv[0]), std::process::id()),
    };
    let program = settings.application_name.as_deref().unwrap_or(&program);
    let request = Request {
        application: identity::application(program, pid, keys.first()),
        message: args.message.unwrap_or_else(|| identity::default_message(&keys)),
        mode: match args.slots {
            Some(count) => Mode::Slots(count),
            None if args.shared => Mode::Shared,
            None => Mode::Exclusive,
        },
        patience: match args.wait {
            _ if args.leader => Patience::Follower,
            _ if args.nonblock => Patience::None,
            Some(Duration::ZERO) => Patience::None,
            Some(wait) => Patience::Until(Moment::after(wait)),
            None => Patience::Forever,
        },
        conflict_status: args.conflict_exit_code.unwrap_or(1) as u8,
        xact: args.xact,
        server_queue: args.server_queue,
        fence: args.fence,
        settings,
        keys,
        lease,
    };
    Ok(Plan {
        request: Arc::new(request),
        work,
        lock_delay: args.lock_delay.unwrap_or_default(),
        min_hold: args.min_hold.unwrap_or_default(),
    })
}

fn argv(shell_command: Option<OsString>, words: Vec<OsString>) -> Result<Vec<OsString>> {
    let Some(text) = shell_command else {
        ensure!(!words.is_empty(), "no command was given; to lock part of a script, use --hold");
        return Ok(words);
    };
    let shell = env::var_os("SHELL").filter(|shell| !shell.is_empty());
    Ok(vec![shell.unwrap_or_else(|| "/bin/sh".into()), "-c".into(), text])
}

/// Every role can read this, and a mistyped command may be `PGPASSWORD=… psql` in one word.
fn program_name(program: &OsString) -> String {
    let program = program.to_string_lossy();
    let first_word = program.split('=').next().unwrap_or_default();
    let name = Path::new(first_word).file_name().unwrap_or_default();
    name.to_string_lossy().split(' ').next().unwrap_or_default().to_owned()
}
