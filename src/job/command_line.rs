//! What the command line of another process tells: whether it is a shell, a script or a wrapper.

use std::path::Path;

const SHELLS: [&str; 15] = [
    "ash", "bash", "csh", "dash", "elvish", "fish", "ksh", "ksh93", "mksh", "nu", "pwsh", "sh",
    "tcsh", "xonsh", "zsh",
];

#[derive(Debug, PartialEq, Eq)]
pub enum Input<'a> {
    /// `-i` and nothing to run.
    Prompt,
    Stdin,
    Argument,
    File(&'a str),
}

/// Where a shell with this command line gets its commands, or `None` for other programs.
pub fn shell_input(arguments: &[String]) -> Option<Input<'_>> {
    let (program, options) = arguments.split_first()?;
    if !SHELLS.contains(&base_name(program).trim_start_matches('-')) {
        return None;
    }
    let mut input = Input::Stdin;
    let mut options = options.iter();
    while let Some(option) = options.next() {
        let letters = option
            .strip_prefix(['-', '+'])
            .filter(|letters| !letters.starts_with('-'));
        let takes_value = matches!(option.as_str(), "--rcfile" | "--init-file")
            || letters.is_some_and(|letters| letters.ends_with(['o', 'O']));
        match letters {
            Some(letters) if letters.contains('c') => return Some(Input::Argument),
            Some(letters) if letters.contains('i') => input = Input::Prompt,
            None if !option.starts_with("--") => return Some(Input::File(option)),
            _ => {}
        }
        if takes_value {
            options.next();
        }
    }
    Some(input)
}

pub fn program_name(arguments: &[String]) -> String {
    match shell_input(arguments) {
        Some(Input::File(script)) => base_name(script).to_owned(),
        // A program that rewrites its title may have put its arguments in the first word.
        _ => base_name(
            arguments
                .first()
                .and_then(|title| title.split(' ').next())
                .unwrap_or("?"),
        )
        .to_owned(),
    }
}

/// Whether `theirs` is a program such as timeout(1) that was given `own` to run.
pub fn wraps(theirs: &[String], own: &[String]) -> bool {
    let Some((program, arguments)) = own.split_first() else {
        return false;
    };
    matches!(theirs.strip_suffix(arguments), Some([_, .., last]) if base_name(last) == base_name(program))
}

fn base_name(path: &str) -> &str {
    Path::new(path)
        .file_name()
        .and_then(|name| name.to_str())
        .unwrap_or(path)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn tells_a_wrapper_from_a_script() {
        let words = |line: &str| line.split('|').map(str::to_owned).collect::<Vec<_>>();
        for (line, expected) in [
            ("timeout|10|pglock|--hold|K", true),
            ("sudo|/usr/bin/pglock|--hold|K", true),
            ("sh|-c|pglock --hold K", false),
            ("sh|deploy.sh|--hold|K", false),
            ("pglock|--hold|K", false),
        ] {
            assert_eq!(
                wraps(&words(line), &words("pglock|--hold|K")),
                expected,
                "{line}"
            );
        }
    }

    #[test]
    fn tells_a_prompt_from_a_script() {
        for (line, expected) in [
            ("-bash", Some(Input::Stdin)),
            ("/bin/zsh --login", Some(Input::Stdin)),
            ("bash --init-file /etc/profile -i", Some(Input::Prompt)),
            (
                "bash -euo pipefail deploy.sh -i",
                Some(Input::File("deploy.sh")),
            ),
            ("bash -lic true", Some(Input::Argument)),
            ("python3", None),
        ] {
            let arguments: Vec<String> = line.split(' ').map(str::to_owned).collect();
            assert_eq!(shell_input(&arguments), expected, "{line}");
        }
    }
}
