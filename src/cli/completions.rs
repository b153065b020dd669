//! Shell completions. clap's own cannot tell the key from the command, so the three usual shells
//! have scripts of ours, into which the options and the tools' keys are filled.

use clap::{Arg, ValueHint};
use clap_complete::Shell;

use super::args::{option_names, options};
use crate::key::tools;

pub fn generate(shell: Shell, mut definition: clap::Command) -> Vec<u8> {
    definition.build();
    let (template, describe): (&str, fn(&Arg) -> String) = match shell {
        Shell::Bash => (include_str!("completions/pglock.bash"), |arg| {
            option_names(arg).join(" ")
        }),
        Shell::Zsh => (include_str!("completions/pglock.zsh"), for_zsh),
        Shell::Fish => (include_str!("completions/pglock.fish"), for_fish),
        _ => {
            let mut text = Vec::new();
            clap_complete::generate(shell, &mut definition, "pglock", &mut text);
            return text;
        }
    };
    let valued: Vec<String> = options(&definition)
        .filter(|arg| takes_value(arg))
        .flat_map(option_names)
        .collect();
    let described: Vec<String> = options(&definition).map(describe).collect();
    let script = template
        .replace("%OPTIONS%", &described.join("\n"))
        .replace("%VALUED%", &valued.join(" "))
        .replace(
            "%KEYS%",
            &tools::completions().collect::<Vec<_>>().join(" "),
        );
    script.into_bytes()
}

fn takes_value(arg: &Arg) -> bool {
    arg.get_action().takes_values()
}

fn help(arg: &Arg) -> String {
    arg.get_help().map(ToString::to_string).unwrap_or_default()
}

fn for_zsh(arg: &Arg) -> String {
    let help = help(arg).replace('\'', r"'\''");
    option_names(arg)
        .iter()
        .map(|name| format!("    '{name}:{help}'"))
        .collect::<Vec<_>>()
        .join("\n")
}

fn for_fish(arg: &Arg) -> String {
    let short = arg
        .get_short()
        .map(|short| format!(" -s {short}"))
        .unwrap_or_default();
    let value = match (arg.get_id().as_str(), arg.get_value_hint()) {
        ("also", _) => " -x -a '%KEYS%'",
        (_, ValueHint::FilePath) => " -r -F",
        _ if takes_value(arg) => " -x",
        _ => "",
    };
    let long = arg.get_long().unwrap_or_default();
    let help = help(arg).replace('\'', r"\'");
    format!(
        "complete -c pglock -n 'not __pglock_command >/dev/null'{short} -l {long}{value} -d '{help}'"
    )
}
