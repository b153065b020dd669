//! Finding where the options end and the command begins, which clap's grammar cannot express:
//! `-5,3` is a key, and `100 42` is one only right before `--`.

use std::ffi::{OsStr, OsString};

use super::rules;
use crate::key::spec::integer;

/// flock takes any start of one of these that no other has.
const FLOCK_OPTIONS: [&str; 13] = [
    "close",
    "conflict-exit-code",
    "exclusive",
    "help",
    "nb",
    "no-fork",
    "nonblocking",
    "shared",
    "timeout",
    "unlock",
    "verbose",
    "version",
    "wait",
];

/// Rewrites the arguments as `OPTIONS -- KEY COMMAND`, with each option joined to its value.
pub fn reorder(definition: &clap::Command, arguments: Vec<OsString>) -> Vec<OsString> {
    let mut rest = arguments.into_iter().peekable();
    let mut options: Vec<OsString> = rest.next().into_iter().collect();
    let mut words: Vec<OsString> = Vec::new();
    while let Some(argument) = rest.next() {
        if argument == "--" {
            // `-- KEY -- COMMAND` is how a script passes a key that may start with a dash.
            if words.is_empty() {
                words.extend(rest.next());
                rest.next_if(|next| next == "--");
            }
            break;
        } else if is_option(&argument) {
            let mut option = unabbreviated(definition, argument);
            if lacks_value(definition, &option)
                && let Some(value) = rest.next()
            {
                option.push("=");
                option.push(value);
            }
            options.push(option);
        } else if let [key] = &mut words[..] {
            let takes_no_command = || options.iter().any(|option| is_commandless(option));
            let ends_the_key = rest
                .peek()
                .map_or_else(takes_no_command, |next| next == "--");
            if !(ends_the_key && is_integer(key) && is_integer(&argument)) {
                words.push(argument);
                break;
            }
            key.push(",");
            key.push(argument);
        } else {
            words.push(argument);
        }
    }
    options
        .into_iter()
        .chain(["--".into()])
        .chain(words)
        .chain(rest)
        .collect()
}

/// Only flock's options can be abbreviated, so that a new option of ours breaks no script.
fn unabbreviated(definition: &clap::Command, option: OsString) -> OsString {
    let Some(long) = option.to_str().and_then(|option| option.strip_prefix("--")) else {
        return option;
    };
    let (name, value) = long.split_at(long.find('=').unwrap_or(long.len()));
    let meant: Vec<_> = FLOCK_OPTIONS
        .iter()
        .filter(|flock| flock.starts_with(name))
        .collect();
    match meant[..] {
        [full]
            if definition
                .get_arguments()
                .all(|arg| arg.get_long() != Some(name)) =>
        {
            format!("--{full}{value}").into()
        }
        _ => option,
    }
}

fn is_option(argument: &OsStr) -> bool {
    matches!(argument.as_encoded_bytes(), [b'-', second, ..] if !second.is_ascii_digit())
}

fn is_integer(argument: &OsStr) -> bool {
    argument
        .to_str()
        .and_then(|text| integer(text.trim()))
        .is_some()
}

fn is_commandless(option: &OsStr) -> bool {
    let long = option.to_str().and_then(|option| option.strip_prefix("--"));
    option == "-u" || long.is_some_and(|long| rules::is_mode(&long.replace('-', "_")))
}

/// Whether the next argument is this option's value.
fn lacks_value(definition: &clap::Command, option: &OsStr) -> bool {
    let option = option.to_string_lossy();
    let valued = || {
        definition
            .get_arguments()
            .filter(|arg| arg.get_action().takes_values())
    };
    match option.strip_prefix("--") {
        Some(long) => valued().any(|arg| {
            arg.get_long() == Some(long)
                || arg
                    .get_all_aliases()
                    .is_some_and(|aliases| aliases.contains(&long))
        }),
        // In a cluster such as -nE0, the first letter that takes a value takes all that follows.
        None => {
            let first_valued =
                option.find(|letter| valued().any(|arg| arg.get_short() == Some(letter)));
            first_valued == Some(option.len() - 1)
        }
    }
}

#[cfg(test)]
mod tests {
    use clap::CommandFactory;

    use super::*;
    use crate::cli::args::Args;

    #[test]
    fn options_go_first_and_the_command_stays_as_it_is() {
        for (typed, expected) in [
            ("1 -n cmd -w 5", "-n -- 1 cmd -w 5"),
            ("-w 5 -5,3 -E 9 -- cmd --", "-w=5 -E=9 -- -5,3 cmd --"),
            ("-nE 0 1 -nE0 cmd", "-nE=0 -nE0 -- 1 cmd"),
            ("-m -- 1 cmd", "-m=-- -- 1 cmd"),
            ("-- -name -- -cmd", "-- -name -cmd"),
            ("100 42 -- cmd", "-- 100,42 cmd"),
            ("100 42 cmd", "-- 100 42 cmd"),
            ("100 -n -42 -- cmd", "-n -- 100,-42 cmd"),
            ("--check 100 42", "--check -- 100,42"),
            ("--timeout 5 1 -c cmd", "--timeout=5 -c=cmd -- 1"),
            (
                "--sh --t 5 --conf=3 1 cmd --sh",
                "--shared --timeout=5 --conflict-exit-code=3 -- 1 cmd --sh",
            ),
            ("--ver --no 1", "--ver --no -- 1"),
            ("1 -w", "-w -- 1"),
        ] {
            let arguments = format!("pglock {typed}")
                .split(' ')
                .map(OsString::from)
                .collect();
            let reordered = reorder(&Args::command(), arguments)[1..].join(OsStr::new(" "));
            assert_eq!(reordered, expected, "{typed}");
        }
    }
}
