//! Which options go together. Options are named by clap's ids.

use anyhow::{Result, bail};
use clap::ArgMatches;
use clap::parser::ValueSource;

/// Each mode, with the options that mean something beside it.
const MODES: [(&str, &[&str]); 12] = [
    ("forget", &["key"]),
    ("init", &[]),
    ("print_schema", &[]),
    ("history", &["key", "json"]),
    ("status", &["key", "json", "max_age"]),
    ("evict", &["key", "wait"]),
    ("unlock", &["key", "pid"]),
    ("list", &["key", "json", "all"]),
    (
        "check",
        &[
            "key",
            "exclusive",
            "shared",
            "slots",
            "also",
            "nonblock",
            "conflict_exit_code",
        ],
    ),
    ("print_key", &["key"]),
    ("completions", &[]),
    ("man", &[]),
];
const FOR_ANY_MODE: [&str; 9] = [
    "dbname",
    "host",
    "port",
    "username",
    "lock_db",
    "password_command",
    "connect_wait",
    "verbose",
    "quiet",
];
/// Each option, with those of which it needs one.
const NEEDS: [(&str, &[&str], &str); 5] = [
    ("max_age", &["status"], "--status"),
    ("retry", &["once", "once_per"], "--once or --once-per"),
    (
        "json",
        &["list", "status", "history"],
        "--list, --status or --history",
    ),
    ("all", &["list"], "--list"),
    ("pid", &["hold", "unlock"], "--hold or -u"),
];

const CONFLICTS: [(&[&str], &[&str], &str); 11] = [
    (&["once_per"], &["once"], "a run has only one ID"),
    (
        &["once_per", "once"],
        &["leader", "hold"],
        "it is for a command that runs to its end",
    ),
    (
        &["once_per", "once"],
        &["shared", "slots"],
        "two runs with one ID or period could start side by side",
    ),
    (
        &["once_per", "once"],
        &["no_record"],
        "only the record knows what has run",
    ),
    (
        &["no_record"],
        &["survive"],
        "the other contenders would not wait for this job in an outage",
    ),
    (
        &["hold"],
        &[
            "argv",
            "command",
            "leader",
            "wait_all",
            "max_runtime",
            "fence",
            "tag_sessions",
        ],
        "--hold runs no command",
    ),
    (
        &["leader"],
        &["nonblock", "wait", "conflict_exit_code"],
        "a follower waits for as long as it takes",
    ),
    (
        &["leader"],
        &["shared", "min_hold"],
        "a leader holds the lock alone, for as long as it runs",
    ),
    (
        &["slots"],
        &["shared", "exclusive"],
        "slots are a mode of their own",
    ),
    (
        &["slots"],
        &["server_queue"],
        "the server cannot queue for whichever slot is free",
    ),
    (
        &["command"],
        &["argv"],
        "-c takes the whole command as one argument",
    ),
];

pub fn given(definition: &clap::Command, matches: &ArgMatches) -> Vec<String> {
    let ids = definition
        .get_arguments()
        .map(|arg| arg.get_id().to_string());
    ids.filter(|id| matches.value_source(id) == Some(ValueSource::CommandLine))
        .collect()
}

pub fn is_mode(id: &str) -> bool {
    MODES.iter().any(|(mode, _)| *mode == id) || id == "hold"
}

pub fn name(id: &str) -> String {
    match id {
        "key" => "a key".to_owned(),
        "argv" => "a command".to_owned(),
        _ => format!("--{}", id.replace('_', "-")),
    }
}

pub fn refuse_nonsense(given: &[String]) -> Result<()> {
    refuse_conflicts(given)?;
    let is_given = |id: &&str| given.iter().any(|given| given == id);
    for (option, needed, words) in NEEDS {
        if is_given(&option) && !needed.iter().any(is_given) {
            bail!("{} needs {words}", name(option));
        }
    }
    Ok(())
}

pub fn refuse_conflicts(given: &[String]) -> Result<()> {
    let is_given = |id: &str| given.iter().any(|given| given == id);
    if is_given("no_fork") {
        bail!("-F (--no-fork) cannot work: a process has to stay behind to keep the lock alive");
    }
    for (mode, allowed) in MODES.into_iter().filter(|(mode, _)| is_given(mode)) {
        let mut ids = given.iter().map(String::as_str);
        if let Some(other) =
            ids.find(|id| *id != mode && !allowed.contains(id) && !FOR_ANY_MODE.contains(id))
        {
            bail!("{} cannot be used with {}", name(mode), name(other));
        }
    }
    for (options, others, reason) in CONFLICTS {
        if let Some(option) = options.iter().find(|option| is_given(option))
            && let Some(other) = others.iter().find(|other| is_given(other))
        {
            bail!(
                "{} cannot be used with {}: {reason}",
                name(option),
                name(other)
            );
        }
    }
    if ["survive", "server_queue", "also"]
        .into_iter()
        .all(is_given)
    {
        bail!(
            "--survive cannot be used with both --server-queue and --also: a waiter that is blocked \
             on one key cannot give another back"
        );
    }
    Ok(())
}
