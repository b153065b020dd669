//! What the command line of another process tells: whether it is a shell, a script, a wrapper or a
//! Docker client.

use std::path::Path;

use nix::unistd::Pid;

use super::programs::Program;
use crate::sys;

/// The options before the command of Docker or Compose that take no value.
const DOCKER_FLAGS: [&str; 10] = [
    "-D",
    "--all-resources",
    "--compatibility",
    "--debug",
    "--dry-run",
    "--no-ansi",
    "--skip-hostname-check",
    "--tls",
    "--tlsverify",
    "--verbose",
];

/// What a Docker client does with a signal.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum DockerCommand {
    /// It passes it on to the container.
    ProxiesSignals,
    /// It is `compose up`, which stops its containers, and kills them at a second signal.
    StopsContainers,
    /// It ends, and the container does not.
    OnlyAttaches,
    /// It is `docker compose`, whose child is a client of its own.
    RunsPlugin,
}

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
    if Program::named(base_name(program).trim_start_matches('-')) != Program::Shell {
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

pub fn client_command(pid: Pid) -> Option<DockerCommand> {
    if Program::of(pid) != Program::Docker {
        return None;
    }
    docker_command(&sys::arguments(pid)?)
}

/// `None` for a command such as `docker logs`, which no work depends on.
fn docker_command(arguments: &[String]) -> Option<DockerCommand> {
    // Compose 1 is a script, so its interpreter comes first.
    let is_program = |word: &String| Program::named(base_name(word)) == Program::Docker;
    let start = arguments.iter().position(is_program)?;
    let mut words = arguments[start + 1..].iter().map(String::as_str);
    let mut runs_plugin = false;
    loop {
        match words.next()? {
            "container" => {}
            "compose" => runs_plugin = !arguments[start].ends_with("compose"),
            "run" | "up" | "exec" | "start" if runs_plugin => {
                return Some(DockerCommand::RunsPlugin);
            }
            "up" => return Some(DockerCommand::StopsContainers),
            "run" if !words.any(|word| word == "--sig-proxy=false") => {
                return Some(DockerCommand::ProxiesSignals);
            }
            "run" | "exec" | "start" => return Some(DockerCommand::OnlyAttaches),
            option if option.starts_with('-') => {
                let has_value =
                    option.contains('=') || (!option.starts_with("--") && option.len() > 2);
                if !has_value && !DOCKER_FLAGS.contains(&option) {
                    words.next();
                }
            }
            _ => return None,
        }
    }
}

/// For a Docker client. An argument of the container's can make this true too.
pub fn may_attach_input(arguments: &[String]) -> bool {
    let has = |is_it: fn(&str) -> bool| arguments.iter().any(|word| is_it(word));
    if has(|word| word.ends_with("compose")) {
        return has(|word| ["run", "exec"].contains(&word));
    }
    has(|word| match word.strip_prefix("--") {
        Some(long) => long.starts_with("interactive"),
        None => word.starts_with('-') && word.contains('i'),
    })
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
    fn knows_a_docker_client_by_its_command() {
        use DockerCommand::{OnlyAttaches, ProxiesSignals, RunsPlugin, StopsContainers};
        for (line, expected) in [
            ("docker run --rm image exec", Some(ProxiesSignals)),
            (
                "docker --context exec -D container run image",
                Some(ProxiesSignals),
            ),
            (
                "docker-compose compose -fjobs.yml run job",
                Some(ProxiesSignals),
            ),
            (
                "python3 -s /bin/docker-compose -p logs up",
                Some(StopsContainers),
            ),
            ("docker compose --file=jobs.yml run job", Some(RunsPlugin)),
            ("docker start -a job", Some(OnlyAttaches)),
            ("docker run --sig-proxy=false image", Some(OnlyAttaches)),
            ("docker exec app npm run report", Some(OnlyAttaches)),
            ("docker-compose exec -T app ./report.sh", Some(OnlyAttaches)),
            ("docker logs -f start", None),
            ("docker build --target start .", None),
            ("docker compose -p run logs up", None),
        ] {
            let arguments: Vec<String> = line.split(' ').map(str::to_owned).collect();
            assert_eq!(docker_command(&arguments), expected, "{line}");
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
