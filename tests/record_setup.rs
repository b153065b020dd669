//! Making the record, its format, and what roles can do to each other through it.

use crate::support::*;

fn as_role(server: &Server, role: &str) -> Shell {
    server.with("PGUSER", role).with("PGDATABASE", "app")
}

fn with_roles() -> Server {
    let server = Server::start();
    server.sql("CREATE ROLE owner LOGIN; CREATE ROLE odd LOGIN; CREATE ROLE other LOGIN");
    server.sql("CREATE DATABASE app OWNER owner");
    server
}

#[test]
fn nothing_is_made_but_by_init_which_can_be_raced_and_repeated() {
    let server = Server::start();
    server.ok("pglock --fence 1 true");
    assert_eq!(server.sql("SELECT to_regnamespace('pglock')"), "");
    [(); 6]
        .map(|()| server.start("pglock --init"))
        .into_iter()
        .for_each(|it| it.finish().exits(0).is_silent());
    server.ok("pglock 1 true && pglock --init");
    assert_eq!(server.sql("SELECT count(*) FROM pglock.runs"), "1");
    let dump = "pg_dump -s -n pglock | grep -v restrict";
    let made = server.ok(dump);
    server.sql("DROP SCHEMA pglock CASCADE");
    server.ok("pglock --print-schema | psql -q -v ON_ERROR_STOP=1");
    assert_eq!(server.ok(dump), made);
}

#[test]
fn a_dump_of_format_1_opens_and_a_later_format_is_refused() {
    let server = Server::start();
    server.write("dump.sql", include_str!("fixtures/record-format-1.sql"));
    server.ok("psql -q -v ON_ERROR_STOP=1 -f dump.sql");
    server.run("pglock --once v1 migrate false").exits(0).is_silent();
    server.run("pglock --once v2 migrate true").exits(3);
    server.run("pglock report true").exits(0).says("recorded no end");
    assert_eq!(server.ok("pglock --history report --json | jq -r '.[].outcome'"), "ran\nlost");
    server.ok("pglock --init");
    server.sql("ALTER TABLE pglock.format_1 RENAME TO format_2");
    for line in ["1 touch ran", "--init", "--history"] {
        server.run(&format!("pglock {line}")).exits(69).says("not in format 1");
    }
    assert!(!server.has("ran"));
}

#[test]
fn every_role_can_run_and_none_can_change_anothers_history() {
    let server = with_roles();
    server.sql("ALTER ROLE odd SET default_transaction_read_only = on; ALTER ROLE odd SET default_transaction_isolation = serializable");
    let (root, odd, other) =
        (as_role(&server, "postgres"), as_role(&server, "odd"), as_role(&server, "other"));
    root.ok("psql -c 'ALTER DEFAULT PRIVILEGES GRANT ALL ON TABLES TO other' && pglock --init");
    let pooler = Pooler::start(&server, "transaction", 3);
    for options in ["", "--xact", "--fence", &format!("-h 127.0.0.1 -p {}", pooler.port)] {
        odd.run(&format!("pglock {options} 1 true")).exits(0).is_silent();
    }
    let _holder = odd.hold("2", "job");
    let rows = "psql -Atc 'SELECT role, outcome, status, count(*) FROM pglock.runs GROUP BY 1, 2, 3 ORDER BY 2'";
    for sql in [
        "UPDATE pglock.runs SET status = 9",
        "DELETE FROM pglock.runs",
        "TRUNCATE pglock.runs",
        "DELETE FROM pglock.own_runs",
        "DELETE FROM pglock.unfinished_runs",
        "UPDATE pglock.unfinished_runs SET key = 9",
        "UPDATE pglock.format_1 SET created = 'epoch'",
        "INSERT INTO pglock.runs (run, key, mode, lease, role) VALUES (gen_random_uuid(), 1, '', '1 s', 'odd')",
        "CREATE TRIGGER t BEFORE UPDATE ON pglock.runs FOR EACH ROW EXECUTE FUNCTION suppress_redundant_updates_trigger()",
    ] {
        other.with("SQL", sql).run("psql -c \"$SQL\"").exits(1).says("permission denied");
    }
    other.ok("psql -c 'UPDATE pglock.own_runs SET ended = now(), status = 9' -c 'DELETE FROM pglock.expired_runs'");
    assert_eq!(other.ok(rows), "odd|ran|0|4\nodd|||1");
    as_role(&server, "owner").ok("pg_dump >/dev/null");

    root.ok("psql -c 'REVOKE INSERT ON pglock.runs FROM PUBLIC'");
    other.run("pglock 1 true").exits(69).says("permission denied");
    root.ok("pglock --init");
    other.ok("pglock 1 true");
}

#[test]
fn no_less_trusted_roles_trigger_is_run() {
    let server = with_roles();
    let [root, owner, odd, other] =
        ["postgres", "owner", "odd", "other"].map(|role| as_role(&server, role));
    odd.run("pglock --init").exits(69).says("run --init as a superuser");
    owner.run("pglock --init").exits(0).says("a pglock that logs in as a superuser will refuse it");
    odd.ok("pglock 1 true");
    for line in ["1 touch ran", "--history", "--init"] {
        root.run(&format!("pglock {line}"))
            .exits(69)
            .says("it belongs to owner")
            .says("DROP SCHEMA");
    }
    root.ok("pglock --no-record 1 true; psql -c 'DROP SCHEMA pglock CASCADE' -c 'GRANT CREATE ON DATABASE app TO odd'");
    odd.ok("pglock -q --init && pglock 1 true");
    other.run("pglock 1 touch ran").exits(69).says("it belongs to odd");

    root.ok("psql -c 'DROP SCHEMA pglock CASCADE' && pglock --init && psql -c 'GRANT TRIGGER ON pglock.runs TO odd'");
    root.run("pglock 1 touch ran").exits(69).says("odd may put triggers on it");
    let plant = "CREATE SCHEMA odd; CREATE FUNCTION odd.f() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN RAISE ''sprung''; END'; \
        CREATE TRIGGER t BEFORE INSERT ON pglock.runs EXECUTE FUNCTION odd.f()";
    odd.with("SQL", plant).ok("psql -c \"$SQL\"");
    root.run("pglock --init").exits(69).says("a trigger of odd's");
    root.run("pglock 1 touch ran").exits(69).says("a trigger of odd's");
    assert!(!server.has("ran") && !server.log().contains("ERROR:  sprung"));
}

#[test]
fn init_refuses_to_stop_the_subscribers_of_a_publication() {
    let server = Server::start();
    server.sql("CREATE PUBLICATION everything FOR ALL TABLES");
    server.run("pglock --init").exits(69).says("publication \"everything\"").says("--lock-db");
    assert_eq!(server.sql("SELECT to_regnamespace('pglock')"), "");
    server.sql("CREATE SCHEMA pglock");
    server.run("pglock 1 true").exits(0).is_silent();
}
