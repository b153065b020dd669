//! `PGLOCK_OPTIONS`.

use crate::support::*;

#[test]
fn defaults_apply_and_the_command_line_wins() {
    let server = Server::start();
    let _holders = [server.hold("-s 1", "shared"), server.hold("2", "exclusive")];
    for (defaults, typed, status) in [
        ("-n -E 9", "2", 9),
        (" -n\t-E '9'\r\n", "-E 8 2", 8),
        ("-n \\\r\n -E 9 # why\r\n\r\n", "2", 9),
        ("-w 1h", "-n 2", 1),
        ("-ns", "1", 0),
        ("-ns", "-x 1", 1),
        ("-n --slots 2", "-x 1", 1),
        ("-ns", "--slots 2 1", 0),
        ("-n --also 2", "--also 3 4", 1),
        ("--leader", "-n 2", 1),
        ("-n -E 9 --min-hold 1h", "--leader 3", 0),
        ("", "3", 0),
    ] {
        server
            .with("PGLOCK_OPTIONS", defaults)
            .run(&format!("pglock {typed} true"))
            .exits(status);
    }
    server
        .with("PGLOCK_OPTIONS", "-nq")
        .run("pglock -v -w .1 2 true")
        .exits(1)
        .says("timed out");
}

#[test]
fn defaults_that_do_not_fit_the_mode_are_passed_over() {
    let server = Server::start();
    let shell = server.with(
        "PGLOCK_OPTIONS",
        "-w 5 --fence --max-runtime 1h --tag-sessions --json --log log -U postgres",
    );
    assert!(
        shell
            .ok("pglock --hold 1 && pglock --list && pglock -u 1 && pglock --check 1")
            .starts_with("[\n")
    );
    assert_eq!(shell.ok("pglock --print-key 0x2a"), "42");
    assert!(!shell.ok("pglock 1 printenv PGLOCK_TOKEN").is_empty());
    assert_eq!(server.read("log").lines().count(), 2);
}

#[test]
fn errors_name_the_variable_and_no_secret() {
    let shell = Shell::new();
    for (defaults, cause) in [
        ("--nonsense", "unknown option"),
        ("-w soon", "not a duration"),
        ("-m 'open", "quote is not closed"),
        ("5", "not a key"),
        ("--list", "not --list"),
        ("--help", "not --help"),
        ("--leader -n", "cannot be used with"),
        ("--ttl 1 --kill-after 5", "do not fit"),
        ("-d 'password=sesame sslmode=maybe'", "sslmode must be"),
        ("postgres://u:sesame@h/d", "not a key"),
    ] {
        let output = shell
            .with("PGLOCK_OPTIONS", defaults)
            .run("pglock 1 touch ran");
        assert!(
            !output
                .exits(64)
                .says("PGLOCK_OPTIONS")
                .says(cause)
                .stderr
                .contains("sesame")
        );
    }
    assert!(!shell.has("ran"));
}

#[test]
fn a_default_database_is_the_locks_alone_and_gives_way_to_typed_flags() {
    let server = Server::start();
    server.sql("CREATE DATABASE locks");
    let url = "postgres://127.0.0.1:1/app";
    let shell = server
        .with("DATABASE_URL", url)
        .with("PGLOCK_OPTIONS", "-d 'dbname=locks port=1'");
    let output = shell.run(&format!(
        "pglock -v -p {} 1 printenv DATABASE_URL",
        server.port
    ));
    assert_eq!(
        output.exits(0).says("locked 1 in locks@").stdout.trim(),
        url
    );
    shell.ok("pglock -d postgres --hold 1 && pglock -u 1");
}
