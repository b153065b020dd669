//! Finding where the options end and the command begins, which clap's grammar cannot express:
//! `-5,3` is a key, and `100 42` is one only right before `--`.

use std::ffi::{OsStr, OsString};

use crate::key::integer;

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
        } else if argument == "-h"
            && options.len() == 1
            && words.is_empty()
            && rest.peek().is_none()
        {
            options.push("--help".into());
        } else if is_option(&argument) {
            let mut option = argument;
            if let Some(value) = rest.next_if(|_| lacks_value(definition, &option)) {
                option.push("=");
                option.push(value);
            }
            options.push(option);
        } else if let [key] = &mut words[..] {
            let takes_no_command = || options.iter().any(|option| is_commandless(option));
            let ends_the_key = rest.peek().map_or_else(takes_no_command, |next| next == "--");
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
    options.into_iter().chain(["--".into()]).chain(words).chain(rest).collect()
}

fn is_option(argument: &OsStr) -> bool {
    matches!(argument.as_encoded_bytes(), [b'-', second, ..] if !second.is_ascii_digit())
}

fn is_integer(argument: &OsStr) -> bool {
    argument.to_str().and_then(|text| integer(text.trim())).is_some()
}

fn is_commandless(option: &OsStr) -> bool {
    ["--hold", "-u", "--unlock", "--list", "--print-key"].iter().any(|mode| option == *mode)
}

/// Whether the next argument is this option's value.
fn lacks_value(definition: &clap::Command, option: &OsStr) -> bool {
    let option = option.to_string_lossy();
    let valued = || definition.get_arguments().filter(|arg| arg.get_action().takes_values());
    match option.strip_prefix("--") {
        Some(long) => valued().any(|arg| {
            arg.get_long() == Some(long)
                || arg.get_all_aliases().is_some_and(|aliases| aliases.contains(&long))
        }),
        // In a cluster such as -nE0, the first letter that takes a value takes all that follows.
        None => {
            let first_valued =
                option.find(|letter| valued().any(|arg| arg.get_short() == Some(letter)));
            first_valued == Some(option.len() - 1)
        }
    }
}
