//! The keys of other tools. These numbers must never change.

use crate::support::*;

#[test]
fn every_tool_has_its_vector_and_is_kept_out() {
    let server = Server::start();
    server.sql("CREATE DATABASE app");
    let app = server.with("PGDATABASE", "app");
    let hashes = server.sql(r"SELECT hashtext('it''s \'), hashtextextended('nightly-report', 0)");
    let (hashtext, extended) = hashes.split_once('|').unwrap();
    for (tool, key) in [
        ("@rails", "6939591962871035475"),
        ("@prisma", "72707369"),
        ("@flyway", "77433833903597"),
        ("@flyway:public", "77433833903597"),
        ("@golang-migrate", "1726534663"),
        ("@sqlx", "3469795979745788610"),
        ("@node-pg-migrate", "7241865325823964"),
        ("@kysely", "3853314791062309107"),
        ("@graphile-migrate", "4727445306447283"),
        ("@sqitch", "75474063"),
        ("@atlas", "2686470616"),
        ("@tern", "9628173550095224"),
        (r#""@hashtext:it's \\""#, hashtext),
        ("@hashtextextended:nightly-report", extended),
        ("@django-pglock:nightly-report", "-8663603374018903193"),
        ("@with-advisory-lock:nightly-report", "69980848,0"),
        ("@withlock:nightly-report", "280642407,-2017152350"),
    ] {
        assert_eq!(app.ok(&format!("pglock --print-key {tool}")), key, "{tool}");
        assert_eq!(
            app.ok(&format!(
                "pglock 1 --also {tool} psql -Atc 'SELECT pg_try_advisory_lock({key})'"
            )),
            "f"
        );
    }
}

#[test]
fn a_mistyped_tool_lists_the_known_ones() {
    let shell = Shell::new();
    shell
        .run("pglock @rials true")
        .exits(64)
        .says("@rails")
        .says("@hashtext:NAME");
    shell
        .run("pglock @hashtext true")
        .exits(64)
        .says("a name must follow");
    shell
        .run("pglock @rails:app true")
        .exits(64)
        .says("takes nothing");
    assert_eq!(shell.ok("pglock --print-key @prisma"), "72707369");
}
