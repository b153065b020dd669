//! The short help and the manual page. The long help comes from the options' definitions.

use std::io::{self, Write};

use super::args::{option_names, options};

pub const SHORT: &str = "\
flock(1) for PostgreSQL: run a command under an advisory lock

Usage: pglock [OPTIONS] KEY [--] COMMAND [ARG]...
       pglock [OPTIONS] --hold KEY;  pglock -u KEY
       pglock --list [KEY];  pglock --history [KEY];  pglock --evict KEY

  pglock 12345 -- ./repack.sh                wait for the lock, then run
  pglock -w 5m deploy -- ./migrate.sh        give up after five minutes
  pglock --once \"$GIT_SHA\" db -- ./migrate   run once for each ID, after --init

KEY is a number, a pair (100,42), a name, or a tool's key (@rails).

  -n, --nonblock         Do not wait
  -w, --wait DUR         Give up after DUR (5, 500ms, 2h)
  -E N                   Status when busy or timed out [default: 1]
  -s, --shared           Exclude only exclusive holders
  -c TEXT                Run TEXT with $SHELL -c
      --max-runtime DUR  Stop the job after DUR and exit 124
      --init             Create the record, a table that remembers each run
      --once ID          Run unless this ID is recorded for KEY
      --leader           Wait out outages; rerun after a lost lock
      --survive DUR      Run on through outages; without --init, see --help
  -d, --dbname DB        Name, URI or keywords, as for psql; -h, -p and -U,
                         PG* variables and DATABASE_URL work too
  -v, -q                 Tell each step; print only errors
      --help             Show every option

The status is the command's, or else: 1 busy, 64 bad arguments,
69 no usable server, 75 the lock was lost and the job stopped.
";

/// The page is this text, with the options where it says so.
const MANUAL: &str = include_str!("manual.roff");

pub fn manual(definition: clap::Command) -> io::Result<Vec<u8>> {
    let text = MANUAL.replace("@VERSION@", env!("CARGO_PKG_VERSION"));
    let (before, after) = text.split_once("@OPTIONS@\n").unwrap_or_default();
    let mut page = before.as_bytes().to_vec();
    let mut heading = None;
    for arg in options(&definition) {
        if std::mem::replace(&mut heading, arg.get_help_heading()) != heading {
            writeln!(page, ".SS {}", heading.unwrap_or_default())?;
        }
        let names: Vec<String> =
            option_names(arg).iter().map(|name| format!("\\fB{}\\fR", escape(name))).collect();
        let value = arg.get_value_names().filter(|_| arg.get_action().takes_values());
        let value = value.map(|names| format!(" \\fI{}\\fR", names[0])).unwrap_or_default();
        let help = arg.get_help().map(ToString::to_string).unwrap_or_default();
        writeln!(page, ".TP\n{}{value}\n\\&{}.", names.join(", "), escape(&help))?;
    }
    page.extend(after.as_bytes());
    Ok(page)
}

fn escape(text: &str) -> String {
    text.replace('\\', "\\e").replace('-', "\\-").replace('\'', "\\(aq")
}
