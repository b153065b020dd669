//! The command line as clap knows it. The help and the completions come from here.

use std::ffi::OsString;
use std::path::PathBuf;
use std::time::Duration;

use clap::{Arg, ArgAction, Parser, ValueHint, value_parser};
use clap_complete::Shell;
use nix::sys::signal::Signal;

use crate::connecting::Flags;
use crate::key::derived::MAX_SLOTS;
use crate::record::period::{self, Period};
use crate::text::trim;
use crate::{duration, sys};

const MAX_ID: usize = 256;

const USAGE: &str = "\
pglock [OPTIONS] KEY [--] COMMAND [ARG]...
       pglock [OPTIONS] KEY -c 'SHELL COMMAND'
       pglock [OPTIONS] --hold KEY;  pglock -u KEY
       pglock --list [KEY] [--all] [--json]
       pglock [OPTIONS] --check KEY;  pglock [-w DUR] --evict KEY
       pglock --status|--history [KEY] [--json]
       pglock --init;  pglock --forget KEY";

const EXAMPLES: &str = "\
Examples:
  pglock 12345 -- ./repack.sh                wait for the lock, then run
  pglock -w 5m migrate -- ./migrate.sh       give up after five minutes
  pglock --once-per 1d report -- ./report    once a day, after --init
  pglock --list                              who holds what";

const ENDING: &str = "\
DUR is a number of seconds (5, .5) or has units (500ms, 2h 30m).
PGLOCK_OPTIONS holds default options.
The command gets PGLOCK_KEY and PGLOCK_BACKEND_PID.
Without the record, --survive delays each start by twice DUR, and every pglock
that uses the key must be given the same DUR.
A period of --once-per is a span of the clock, such as the calendar day for 1d.
In --status, a key is overdue if a period has passed with no new run. A run is
unconfirmed if it has no end and no lock: its host has died or is reconnecting.

Exit status:
  the command's, if it ran under the lock; otherwise
  1    busy or timed out (see -E)    75   the lock was lost, the job stopped
  64   bad arguments or settings     124  --max-runtime ran out
  69   no usable server              126  the command cannot be run
  70   pglock itself failed          127  the command was not found";

const COMMON: &str = "Common options";
const LOCKING: &str = "Locking";
const RECORD: &str = "The record (the optional table that --init creates)";
const LEASE: &str = "Keeping the lock";
const JOB: &str = "Running the job";
const MODES: &str = "Instead of a command";
const CONNECTION: &str = "Connection (also PG* variables, DATABASE_URL, .pgpass)";
const OUTPUT: &str = "Output";

/// flock(1) for PostgreSQL: run a command under an advisory lock
#[derive(Parser)]
#[command(
    name = "pglock",
    version,
    override_usage = USAGE,
    before_help = EXAMPLES,
    after_help = ENDING,
    help_template = "{about}\n\n{before-help}{usage-heading} {usage}\n\n{all-args}{after-help}",
    max_term_width = 100,
    args_override_self = true,
    disable_help_flag = true,
    disable_version_flag = true
)]
pub struct Args {
    /// A number, a pair (100,42), a name, or a tool's key (@rails)
    pub key: Option<String>,
    /// The command and its arguments
    #[arg(trailing_var_arg = true, value_hint = ValueHint::CommandWithArguments, value_name = "COMMAND")]
    pub argv: Vec<OsString>,

    /// Exit if the key is busy (also --nb, --try)
    #[arg(short, long, aliases = ["nb", "nonblocking", "try"], help_heading = COMMON)]
    pub nonblock: bool,
    /// Stop waiting after DUR (also --timeout)
    #[arg(short, long, alias = "timeout", value_name = "DUR", value_parser = duration::parse, help_heading = COMMON)]
    pub wait: Option<Duration>,
    /// Exit status when the key is busy [default: 1]
    #[arg(short = 'E', long, value_name = "N", value_parser = number::<0, 255>, help_heading = COMMON)]
    pub conflict_exit_code: Option<u32>,
    /// Share the key with other -s holders
    #[arg(short, long, overrides_with = "exclusive", help_heading = COMMON)]
    pub shared: bool,
    /// Run TEXT with $SHELL -c
    #[arg(short, long, value_name = "TEXT", value_hint = ValueHint::CommandString, help_heading = COMMON)]
    pub command: Option<OsString>,
    /// Stop the job after DUR and exit 124
    #[arg(long, value_name = "DUR", value_parser = duration::parse, help_heading = COMMON)]
    pub max_runtime: Option<Duration>,
    /// Stop the whole job with SIG, also on TERM or INT
    #[arg(long, value_name = "SIG", value_parser = signal, help_heading = COMMON)]
    pub signal: Option<i32>,
    /// Run once in each DUR for this KEY (needs --init)
    #[arg(long, value_name = "DUR", value_parser = Period::parse, help_heading = COMMON)]
    pub once_per: Option<Period>,
    /// Keep one copy running; rerun after a lost lock
    #[arg(long, help_heading = COMMON)]
    pub leader: bool,
    /// Let the job run on through outages of up to DUR
    #[arg(long, value_name = "DUR", value_parser = duration::parse, help_heading = COMMON)]
    pub survive: Option<Duration>,
    /// Show who holds and who waits in this database
    #[arg(long, help_heading = COMMON)]
    pub list: bool,
    /// Show failed and overdue jobs (needs --init)
    #[arg(long, help_heading = COMMON)]
    pub status: bool,
    /// Show past runs (needs --init)
    #[arg(long, help_heading = COMMON)]
    pub history: bool,
    /// Have the pglocks that hold KEY stop and let go
    #[arg(long, help_heading = COMMON)]
    pub evict: bool,
    /// Create the record, a table of runs, or repair it
    #[arg(long, help_heading = COMMON)]
    pub init: bool,
    /// Tell each step and how long it took
    #[arg(short, long, overrides_with = "quiet", help_heading = COMMON)]
    pub verbose: bool,
    /// Print only errors
    #[arg(short, long, overrides_with = "verbose", help_heading = COMMON)]
    pub quiet: bool,

    /// Exclude all other holders (the default)
    #[arg(short = 'x', short_alias = 'e', long, overrides_with = "shared", help_heading = LOCKING)]
    pub exclusive: bool,
    /// Take this key too, all or none; repeatable
    #[arg(long, value_name = "KEY", help_heading = LOCKING)]
    pub also: Vec<String>,
    /// Let N run at once, each with a PGLOCK_SLOT
    #[arg(long, value_name = "N", value_parser = number::<1, MAX_SLOTS>, help_heading = LOCKING)]
    pub slots: Option<u32>,
    /// Block in PostgreSQL's queue (stalls pg_repack)
    #[arg(long, help_heading = LOCKING)]
    pub server_queue: bool,
    /// Lock in a transaction, renewed every second
    #[arg(long, help_heading = LOCKING)]
    pub xact: bool,

    /// Run a task only once ever for this ID and KEY
    #[arg(long, value_name = "ID", value_parser = id, help_heading = RECORD)]
    pub once: Option<String>,
    /// Rerun a failure of --once or --once-per
    #[arg(long, help_heading = RECORD)]
    pub retry: bool,
    /// With --status: overdue if no run started in DUR
    #[arg(long, value_name = "DUR", value_parser = duration::parse, help_heading = RECORD)]
    pub max_age: Option<Duration>,
    /// Delete the runs of KEY, whose job is retired
    #[arg(long, help_heading = RECORD)]
    pub forget: bool,
    /// Run as if there were no record
    #[arg(long, help_heading = RECORD)]
    pub no_record: bool,
    /// Print the SQL that --init runs
    #[arg(long, help_heading = RECORD)]
    pub print_schema: bool,

    /// Make the keepalive SELECT 'TEXT'
    #[arg(short, long, value_name = "TEXT", help_heading = LEASE)]
    pub message: Option<String>,
    /// When the server drops a silent holder [default: 60s]
    #[arg(long, value_name = "DUR", value_parser = duration::parse, help_heading = LEASE)]
    pub ttl: Option<Duration>,
    /// Time between heartbeats [default: 5s]
    #[arg(long, value_name = "DUR", value_parser = duration::parse, help_heading = LEASE)]
    pub keepalive: Option<Duration>,
    /// Time from TERM to KILL [default: 10s]
    #[arg(long, value_name = "DUR", value_parser = duration::parse, help_heading = LEASE)]
    pub kill_after: Option<Duration>,
    /// Wait DUR between getting the lock and starting
    #[arg(long, value_name = "DUR", value_parser = duration::parse, help_heading = LEASE)]
    pub lock_delay: Option<Duration>,
    /// Keep the lock until DUR after it was taken
    #[arg(long, value_name = "DUR", value_parser = duration::parse, help_heading = LEASE)]
    pub min_hold: Option<Duration>,

    /// Keep the lock until every descendant has ended
    #[arg(long, help_heading = JOB)]
    pub wait_all: bool,
    /// Name the job's sessions, to cancel their SQL
    #[arg(long, help_heading = JOB)]
    pub tag_sessions: bool,
    /// Set PGLOCK_TOKEN, above every earlier holder's
    #[arg(long, help_heading = JOB)]
    pub fence: bool,
    /// As flock; always in effect
    #[arg(short = 'o', long, help_heading = JOB)]
    pub close: bool,
    #[arg(short = 'F', long, hide = true)]
    pub no_fork: bool,

    /// Hold KEY until -u, or until the script ends
    #[arg(long, help_heading = MODES)]
    pub hold: bool,
    /// Release what this script's --hold took
    #[arg(short, long, help_heading = MODES)]
    pub unlock: bool,
    /// Hold for this process instead of the caller
    #[arg(long, value_parser = number::<1, { i32::MAX as u32 }>, help_heading = MODES)]
    pub pid: Option<u32>,
    /// Make --list cover every database
    #[arg(long, help_heading = MODES)]
    pub all: bool,
    /// Make --list, --status or --history print JSON
    #[arg(long, help_heading = MODES)]
    pub json: bool,
    /// Exit 0 if -n would get KEY, without taking it
    #[arg(long, help_heading = MODES)]
    pub check: bool,
    /// Print KEY as SQL takes it
    #[arg(long, help_heading = MODES)]
    pub print_key: bool,
    /// Print completions for bash, zsh, fish and others
    #[arg(long, value_name = "SHELL", hide_possible_values = true, value_parser = value_parser!(Shell), help_heading = MODES)]
    pub completions: Option<Shell>,
    /// Print the manual page
    #[arg(long, help_heading = MODES)]
    pub man: bool,

    #[command(flatten, next_help_heading = CONNECTION)]
    pub connection: Flags,
    /// Keep trying a first connection for DUR
    #[arg(long, value_name = "DUR", value_parser = duration::parse, help_heading = CONNECTION)]
    pub connect_wait: Option<Duration>,
    /// Run CMD for each login; it prints the password
    #[arg(long, value_name = "CMD", value_hint = ValueHint::CommandString, help_heading = CONNECTION)]
    pub password_command: Option<OsString>,

    /// Append a line of JSON for each run; - is stderr
    #[arg(long, value_name = "FILE", value_hint = ValueHint::FilePath, help_heading = OUTPUT)]
    pub log: Option<PathBuf>,
    /// Print this help; a lone -h prints a short one
    #[arg(long, action = ArgAction::Help, help_heading = OUTPUT)]
    help: Option<bool>,
    /// Print the version
    #[arg(short = 'V', long, action = ArgAction::Version, help_heading = OUTPUT)]
    version: Option<bool>,
}

/// The options that the help shows.
pub fn options(definition: &clap::Command) -> impl Iterator<Item = &Arg> {
    definition
        .get_arguments()
        .filter(|arg| !arg.is_positional() && !arg.is_hide_set())
}

pub fn option_names(arg: &Arg) -> Vec<String> {
    let short = arg.get_short().map(|short| format!("-{short}"));
    short
        .into_iter()
        .chain(arg.get_long().map(|long| format!("--{long}")))
        .collect()
}

fn number<const LEAST: u32, const MOST: u32>(text: &str) -> Result<u32, String> {
    let number = text
        .trim()
        .parse()
        .ok()
        .filter(|number| (LEAST..=MOST).contains(number));
    number.ok_or_else(|| format!("expected a whole number from {LEAST} to {MOST}"))
}

fn id(text: &str) -> Result<String, String> {
    match trim(text) {
        "" => Err("the ID is empty; is a variable unset?".into()),
        id if id.len() > MAX_ID => Err(format!("an ID can be at most {MAX_ID} bytes long")),
        id if is_unexpanded(id) => {
            Err("it looks like a variable or a template that was not expanded".into())
        }
        id if period::may_be_id(id) => match period::check_named(id) {
            Ok(()) => Ok(id.to_owned()),
            Err(error) => Err(error.to_string()),
        },
        id => Ok(id.to_owned()),
    }
}

/// Such an ID would be the same for every release, and all but the first would be skipped.
fn is_unexpanded(id: &str) -> bool {
    let is_name = |text: &str| {
        text.len() > 2
            && text.starts_with(|c: char| c.is_ascii_uppercase())
            && text
                .chars()
                .all(|c| c.is_ascii_uppercase() || c.is_ascii_digit() || c == '_')
    };
    let is_variable = |after_dollar: &str| {
        let mut words = after_dollar.split(|c: char| !c.is_ascii_alphanumeric() && c != '_');
        words.next().is_some_and(is_name)
    };
    let brackets = [
        ("$(", ")"),
        ("${", "}"),
        ("{{", "}}"),
        ("<<", ">>"),
        ("<no ", "value>"),
    ];
    let has_brackets = |(open, close): (&str, &str)| {
        id.split_once(open)
            .is_some_and(|(_, rest)| rest.contains(close))
    };
    let between_percents = id
        .rsplit_once('%')
        .map_or("", |(start, _)| start)
        .split('%')
        .skip(1);
    id.starts_with('$')
        || brackets.into_iter().any(has_brackets)
        || id.split('$').skip(1).any(is_variable)
        || between_percents.into_iter().any(is_name)
}

/// A name or a number, as timeout(1) takes it.
fn signal(text: &str) -> Result<i32, String> {
    let name = text.trim().to_ascii_uppercase();
    let name = name.strip_prefix("SIG").unwrap_or(&name);
    let real_time = sys::real_time_signals();
    let offset = |rest: &str| {
        if rest.is_empty() {
            Some(0)
        } else {
            rest.parse::<i8>().ok()
        }
    };
    let number = match name.split_at_checked(5) {
        Some(("RTMIN", rest)) => offset(rest)
            .map(|it| real_time.start + i32::from(it))
            .filter(|it| real_time.contains(it)),
        Some(("RTMAX", rest)) => offset(rest)
            .map(|it| real_time.end - 1 + i32::from(it))
            .filter(|it| real_time.contains(it)),
        _ => name.parse().ok().or(format!("SIG{name}")
            .parse::<Signal>()
            .ok()
            .map(|it| it as i32)),
    };
    let exists = |number: &i32| real_time.contains(number) || Signal::try_from(*number).is_ok();
    number
        .filter(exists)
        .ok_or_else(|| "expected a signal's name or number, such as INT or 2".into())
}
