//! Bad input is refused by name, and the help is fit to read.

use crate::support::*;

#[test]
fn bad_input_exits_64_and_runs_nothing() {
    let server = Server::start();
    for (arguments, cause) in [
        ("''", "key is empty"),
        ("1.5", "not a whole number"),
        ("1,2,3", "not a whole number"),
        ("9223372036854775808", "out of range"),
        ("1 2147483648", "32-bit"),
        ("$(printf %05000d 0)x", "at most 4096 bytes"),
        ("$'\\xff'", "UTF-8"),
        ("1 --also 1.5", "--also"),
        ("1 $(printf -- '--also %d ' {1..64})", "at most 64 keys"),
        ("1 -m $(printf %020000d 0)", "at most 16384 bytes"),
        ("1 -w soon", "not a duration"),
        ("1 -w -1", "negative"),
        ("1 -w 100years", "at most 3650 days"),
        (
            "1 -w '18446744073709551615s 1000000000ns'",
            "at most 3650 days",
        ),
        ("1 -E 256", "0 to 255"),
        ("1 --ttl 0", "between 100ms and 24 days"),
        ("1 --ttl 25d", "between 100ms and 24 days"),
        ("1 --keepalive 0", "at least 10ms"),
        ("1 --survive 5 --keepalive 9ms", "at least 10ms"),
        ("1 --ttl 10 --keepalive 8", "do not fit"),
        ("1 --ttl 10 --kill-after 20", "do not fit"),
        ("1 --slots 0", "1 to 10000"),
        ("1 --ttll 5", "did you mean --ttl"),
        ("1 -F", "has to stay behind"),
        ("1 -c true", "-c takes the whole command"),
        ("1 --hold", "--hold runs no command"),
        ("1 -u", "--unlock cannot be used with a command"),
        ("1 --list", "--list cannot be used with a command"),
        ("1 --json", "--json needs --list"),
        ("1 --pid 5", "--pid needs --hold"),
        ("1 --leader -n", "as long as it takes"),
        ("1 --leader -w 5", "as long as it takes"),
        ("1 --leader -s", "alone"),
        ("1 --slots 2 -s", "mode of their own"),
        ("1 --slots 2 --server-queue", "cannot queue"),
        ("1 -p 0", "port must be"),
        ("1 -d sslmode=maybe", "sslmode must be one of"),
    ] {
        let output = server
            .run(&format!("pglock {arguments} -- touch ran"))
            .exits(64)
            .says(cause);
        assert!(
            output.stdout.is_empty() && output.stderr.lines().count() == 1,
            "{output:?}"
        );
    }
    for (arguments, cause) in [
        ("", "no key"),
        ("9", "use --hold"),
        ("1 -w", "needs a value"),
        ("--hold --fence 1", "runs no command"),
        ("--print-key -n 1", "cannot be used with --nonblock"),
        ("--completions tcl", "choose from bash"),
    ] {
        server
            .run(&format!("pglock {arguments}"))
            .exits(64)
            .says(cause);
    }
    assert!(!server.has("ran"));
}

#[test]
fn options_stand_on_either_side_of_the_key() {
    let server = Server::start();
    for arguments in [
        "-n -5 --",
        "-5 -n",
        "-w1 -5",
        "-nE 3 -5",
        "--wait=1 -5 -m -x",
        "-m '' -m =a -5",
        "-- -5",
        "-- -5 --",
        "-E ' 3' --also -7,-8 -5",
    ] {
        assert_eq!(
            server.ok(&format!("pglock {arguments} printenv PGLOCK_KEY")),
            "-5",
            "{arguments}"
        );
    }
    server
        .run("pglock 100 42 true")
        .exits(127)
        .says("cannot run 42");
}

#[test]
fn quoted_input_cannot_steer_the_terminal() {
    let shell = Shell::new();
    for arguments in [
        r"$'\e[2\e' true",
        r"1 $'--\e[2J' true",
        r"1 -w $'\e[2J' true",
        r"-d $'\e[2J' 1 true",
    ] {
        let output = shell.run(&format!("pglock {arguments}"));
        assert!(
            output.stderr.contains(r"\u{1b}") && !output.stderr.contains('\x1b'),
            "{output:?}"
        );
    }
}

#[test]
fn help_leads_with_examples_and_fits_80_columns() {
    let shell = Shell::new();
    let help = shell.ok("pglock --help");
    let short = shell.ok("pglock -h");
    assert!(short.lines().count() <= 32 && short.lines().all(|line| line.len() <= 80));
    let options = short
        .split([' ', ',', ';', '\n'])
        .filter(|word| word.starts_with("--"));
    assert_eq!(options.filter(|option| !help.contains(option)).count(), 0);
    let at = |text| help.find(text).unwrap();
    assert!(at("Examples:") < at("Usage:") && at("Locking:") < at("Exit status:"));
    assert!(help.lines().all(|line| line.len() <= 80));
    assert!(shell.ok("CLICOLOR_FORCE=1 pglock --help").contains('\x1b'));
    assert!(
        !shell
            .ok("CLICOLOR_FORCE=1 NO_COLOR=1 pglock --help")
            .contains('\x1b')
    );
}

#[test]
fn completions_manual_page_and_reference_know_every_option() {
    let shell = Shell::new();
    let help = shell.ok("pglock --help");
    let options: Vec<&str> = help
        .lines()
        .filter_map(|line| line.get(6..)?.strip_prefix("--")?.split(' ').next())
        .collect();
    assert!(options.len() > 30);
    // The line after each .TP has the names, from the reference's first column.
    let mut texts = vec![
        shell
            .ok("pglock --man | sed -n '/^.TP/{n;p}'")
            .replace(r"\-", "-"),
    ];
    texts.extend(
        ["bash", "zsh", "fish"].map(|name| shell.ok(&format!("pglock --completions {name}"))),
    );
    for text in texts {
        assert_eq!(options.iter().find(|option| !text.contains(*option)), None);
    }
    assert!(
        shell
            .ok("source <(pglock --completions bash); complete -p pglock")
            .contains("_pglock")
    );
}

#[test]
#[ignore = "needs groff"]
fn the_manual_page_renders_with_its_sections_and_examples() {
    let output = Shell::new()
        .run("pglock --man | groff -man -Tascii -ww -P-cbou")
        .exits(0);
    let headings: Vec<&str> = output
        .stdout
        .lines()
        .filter(|line| line.starts_with(char::is_uppercase))
        .collect();
    let expected = [
        "NAME",
        "SYNOPSIS",
        "DESCRIPTION",
        "OPTIONS",
        "EXIT STATUS",
        "ENVIRONMENT",
        "EXAMPLES",
        "CAVEATS",
        "SEE ALSO",
    ];
    assert_eq!(
        (&headings[1..], output.stderr.as_str()),
        (&expected[..], "")
    );
    assert!(
        output
            .stdout
            .lines()
            .any(|line| line.trim() == "pglock -w 5m deploy -- ./migrate.sh")
    );
    let words = output
        .stdout
        .split_whitespace()
        .collect::<Vec<_>>()
        .join(" ");
    assert!(words.contains("--no-record Run as if there were no record, for the job that"));
    assert!(!words.contains('`') && !words.contains(".md"), "{words}");
}
