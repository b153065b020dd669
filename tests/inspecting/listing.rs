//! `--list`, as a table and as JSON.

use serde_json::Value;

use crate::support::*;

/// These fields of each record, one record to a line.
fn listed(shell: &Shell, key: &str, fields: &str) -> String {
    let records: Vec<Value> =
        serde_json::from_str(&shell.ok(&format!("pglock --list --json {key}"))).unwrap();
    let show = |value: &Value| value.as_str().map_or(value.to_string(), str::to_owned);
    let line = |record: &Value| {
        fields
            .split(' ')
            .map(|field| show(record.get(field).unwrap()))
            .collect::<Vec<_>>()
            .join(" ")
    };
    records.iter().map(line).collect::<Vec<_>>().join("\n")
}

#[test]
#[ignore = "needs PgBouncer"]
fn shows_everybodys_locks_as_typed_and_waiters_in_order() {
    let server = Server::start();
    let pooler = Pooler::start(&server, "transaction", 3);
    assert_eq!(server.ok("pglock --list --json"), "[]");
    server.sql("CREATE DATABASE app");
    let _elsewhere = server.hold("-d app 9", "elsewhere");
    let _other = server.session("SELECT pg_advisory_lock(-5), pg_advisory_lock_shared(100, -42)");
    let _slot = server.hold("--slots 4 7", "slot");
    let _waiters = ["-5 cat", "-s -5 --also 8,9 sort", "--server-queue -5 env"]
        .map(|line| server.queue(&format!("pglock {line}")));
    let expected = "\
        -5 exclusive held null null bystander\n\
        -5 exclusive waiting 1 null env\n\
        -5 exclusive waiting 2 null cat\n\
        -5 shared waiting 3 null sort\n\
        7 shared held null 1 gate\n\
        8,9 shared waiting 1 null sort\n\
        100,-42 shared held null null bystander";
    for shell in [&*server, &*pooler] {
        until(expected, || {
            listed(shell, "", "key mode state position slot program") == expected
        });
    }
    assert_eq!(
        listed(&server, "100,-42", "key pglock user"),
        "100,-42 false postgres"
    );

    let table = server.ok("pglock --list");
    let state_column = table.find("STATE").unwrap();
    assert!(
        table
            .lines()
            .skip(1)
            .all(|line| ["held", "wait"].contains(&&line[state_column..][..4])),
        "{table}"
    );
    assert!(table.contains("slot 1") && table.lines().count() == 8);
}

#[test]
fn an_ordinary_role_sees_what_the_server_allows() {
    let server = Server::start();
    server.sql("CREATE ROLE ann LOGIN");
    let holder = server.hold("nightly -m \"it's on\"", "job");
    until("the message", || {
        listed(&server, "", "name message") == "nightly it's on"
    });
    let ann = server.with("PGUSER", "ann").with("PGDATABASE", "postgres");
    let expected = format!("gate {} postgres null null null", holder.pid());
    assert_eq!(
        listed(&ann, "", "program pid user age_seconds message query"),
        expected
    );
    ann.run("pglock -n nightly true")
        .exits(1)
        .says("pglock gate@");
}

#[test]
fn names_are_shown_where_they_can_be_known() {
    let server = Server::start();
    let long = "a name that is a good deal too long to fit in any application name";
    let _holder = server.hold(&format!("'{long}' --also second"), "job");
    let _tool =
        server.session("SELECT pg_advisory_lock(72707369), pg_advisory_lock(7440995589958059143)");
    until("the names", || {
        let names = listed(&server, "", "name");
        [long, "second", "@prisma", "null"]
            .iter()
            .all(|name| names.lines().any(|line| line == *name))
    });
    assert_eq!(
        listed(&server, "nightly-report", "key name"),
        "7440995589958059143 nightly-report"
    );
}

#[test]
fn other_clients_text_stays_text() {
    let server = Server::start();
    let nasty = "\x1b[2J\u{9b}\x7f\u{202e}\x07";
    server.sql(&format!("CREATE ROLE \"{nasty}\" LOGIN"));
    let _holder = server
        .with("TEXT", nasty)
        .hold("-d postgres -U \"$TEXT\" -m \"$TEXT\" \"k$TEXT\"", "job");
    let _other = server.session(&format!("SELECT pg_advisory_lock(1) -- {nasty}"));
    until("the message", || {
        listed(&server, "", "message").contains(nasty)
    });
    for flags in ["", "--json"] {
        let shown = server.ok(&format!("pglock --list {flags}"));
        assert!(
            shown.contains("[2J") && !shown.contains(|c| nasty.contains(c) && !"[2J".contains(c)),
            "{shown:?}"
        );
    }
}

#[test]
fn bytes_that_are_no_text_do_not_break_the_list() {
    let server = Server::start();
    server.sql("CREATE DATABASE raw ENCODING SQL_ASCII TEMPLATE template0");
    let raw = server.with("PGDATABASE", "raw");
    let _other = raw.start(r"(echo $'SELECT pg_advisory_lock(1) /* \xe9 */;'; gate job) | psql");
    until("the lock", || {
        listed(&raw, "", "query") == "SELECT pg_advisory_lock(1) /* ? */;"
    });
}

#[test]
#[ignore = "needs PgBouncer"]
fn the_time_is_how_long_the_lock_has_been_held() {
    let server = Server::start();
    server.sql("CREATE ROLE ann LOGIN");
    let pooler = Pooler::start(&server, "transaction", 6);
    let first = server.hold("1 --also 2 --also 3 --also 4", "first");
    let lines = [
        (&*server, "1"),
        (&*server, "--xact 2"),
        (&*pooler, "3"),
        (&*pooler, "--xact 4"),
    ];
    let _next = lines.map(|(shell, lock)| shell.start(&format!("pglock {lock} gate next")));
    let seconds = |shell: &Shell, field| -> Vec<u64> {
        listed(shell, "", field)
            .lines()
            .filter_map(|value| value.parse().ok())
            .collect()
    };
    until("a long wait", || {
        seconds(&server, "held_seconds")
            .iter()
            .any(|&held| held >= 8)
    });
    server.open("first");
    first.finish().exits(0);
    until("all four", || seconds(&server, "held_seconds").len() == 4);
    until("their timestamps", || {
        seconds(
            &server.with("PGUSER", "ann").with("PGDATABASE", "postgres"),
            "held_seconds",
        )
        .len()
            == 4
    });
    let (held, age) = (
        seconds(&server, "held_seconds"),
        seconds(&server, "age_seconds"),
    );
    assert!(
        held.iter().all(|held| held + 5 < age[0]),
        "{held:?} {age:?}"
    );
    let busy = server.run("pglock -n 1 true").stderr;
    assert!(
        busy.rsplit("age ")
            .next()
            .unwrap()
            .trim_end_matches("s)\n")
            .parse::<u64>()
            .unwrap()
            + 4
            < age[0],
        "{busy}"
    );
    let _other = server.session("SELECT pg_advisory_lock(5)");
    assert_eq!(
        listed(&server, "5", "held_seconds database"),
        "null postgres"
    );
}

#[test]
#[ignore = "needs namespaces"]
fn a_long_host_name_or_a_message_does_not_cost_the_key_its_name() {
    let server = Server::start();
    let host = "ip-10-120-33-207.eu-central-1.compute.internal.example.org";
    let long = "a name that is a good deal too long to fit in any application name";
    for (key, message) in [
        ("nightly-report", "hello"),
        (long, "hello"),
        (long, &"x".repeat(2000)),
    ] {
        let inside = format!("hostname {host}; exec pglock \"$KEY\" -m {message} gate job");
        let holder = server.with("KEY", key).start(&format!(
            "unshare --user --map-root-user --uts sh -c '{inside}'"
        ));
        until("the name", || {
            listed(&server, "", "name message").starts_with(&format!("{key} {}", &message[..5]))
        });
        holder.signal(SIGTERM);
        holder.finish();
    }
}

#[test]
fn other_databases_are_listed_with_all_and_pointed_out_for_a_key() {
    let server = Server::start();
    server.sql("CREATE DATABASE app");
    server
        .run("pglock --list")
        .exits(0)
        .says("no advisory locks in postgres@");
    let _holders = [
        server.hold("-d app 1", "a"),
        server.hold("-d app @rails", "b"),
        server.hold("2", "c"),
    ];
    assert_eq!(
        listed(&server, "--all", "database name"),
        "app null\napp @rails\npostgres null"
    );
    for key in ["1", "@rails"] {
        server
            .run(&format!("pglock --list {key}"))
            .exits(0)
            .says(&format!("{key} is held in database app"));
    }
    assert!(server.run("pglock --list 2").exits(0).stderr.is_empty());
}
