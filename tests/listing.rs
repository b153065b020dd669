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
        until(expected, || listed(shell, "", "key mode state position slot program") == expected);
    }
    assert_eq!(listed(&server, "100,-42", "key pglock user"), "100,-42 false postgres");

    let table = server.ok("pglock --list");
    let state_column = table.find("STATE").unwrap();
    assert!(
        table.lines().skip(1).all(|line| ["held", "wait"].contains(&&line[state_column..][..4])),
        "{table}"
    );
    assert!(table.contains("slot 1") && table.lines().count() == 8);
}

#[test]
fn an_ordinary_role_sees_what_the_server_allows() {
    let server = Server::start();
    server.sql("CREATE ROLE ann LOGIN");
    let holder = server.hold("nightly -m \"it's on\"", "job");
    until("the message", || listed(&server, "", "name message") == "nightly it's on");
    let ann = server.with("PGUSER", "ann").with("PGDATABASE", "postgres");
    let expected = format!("gate {} postgres null null null", holder.pid());
    assert_eq!(listed(&ann, "", "program pid user age_seconds message query"), expected);
    ann.run("pglock -n nightly true").exits(1).says("pglock gate@");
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
    assert_eq!(listed(&server, "nightly-report", "key name"), "7440995589958059143 nightly-report");
}

#[test]
fn other_clients_text_stays_text() {
    let server = Server::start();
    let nasty = "\x1b[2J\u{9b}\x7f\u{202e}\x07";
    server.sql(&format!("CREATE ROLE \"{nasty}\" LOGIN"));
    let _holder =
        server.with("TEXT", nasty).hold("-d postgres -U \"$TEXT\" -m \"$TEXT\" \"k$TEXT\"", "job");
    let _other = server.session(&format!("SELECT pg_advisory_lock(1) -- {nasty}"));
    until("the message", || listed(&server, "", "message").contains(nasty));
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
    until("the lock", || listed(&raw, "", "query") == "SELECT pg_advisory_lock(1) /* ? */;");
}
