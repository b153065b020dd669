//! Making the record, its format, and what roles can do to each other through it.

use crate::support::roles::{as_role, with_roles};
use crate::support::*;

#[test]
fn nothing_is_made_but_by_init_which_can_be_raced_and_repeated() {
    let server = Server::start();
    server.ok("pglock --fence 1 true");
    assert_eq!(server.sql("SELECT to_regnamespace('pglock')"), "");
    let racers = [(); 6].map(|()| server.start("pglock --init"));
    let said = racers.map(|racer| racer.finish().exits(0).stderr).concat();
    assert!(
        said.contains("created the record in postgres@") && said.lines().count() == 6,
        "{said}"
    );
    server.ok("pglock 1 true && pglock --init");
    assert_eq!(server.sql("SELECT count(*) FROM pglock.runs"), "1");
    let dump = "pg_dump -s -n pglock | grep -v restrict";
    let made = server.ok(dump);
    server.sql("DROP SCHEMA pglock CASCADE");
    server.ok("pglock --print-schema | psql -q -v ON_ERROR_STOP=1");
    assert_eq!(server.ok(dump), made);
}

#[test]
#[ignore = "needs jq"]
fn a_dump_of_format_1_opens_and_a_later_format_is_refused() {
    let server = Server::start();
    server.write("dump.sql", include_str!("../fixtures/record-format-1.sql"));
    server.ok("psql -q -v ON_ERROR_STOP=1 -f dump.sql");
    server
        .run("pglock --once v1 migrate false")
        .exits(0)
        .says("skipping");
    server.run("pglock --once v2 migrate true").exits(3);
    server
        .run("pglock report true")
        .exits(0)
        .says("recorded no end");
    assert_eq!(
        server.ok("pglock --history report --json | jq -r '.[].outcome'"),
        "ran\nlost"
    );
    server.ok("pglock --init");
    server.sql("ALTER TABLE pglock.format_1 RENAME TO format_2");
    for line in ["1 touch ran", "--init", "--history"] {
        server
            .run(&format!("pglock {line}"))
            .exits(69)
            .says("not in format 1");
    }
    assert!(!server.has("ran"));
}

#[test]
#[ignore = "needs PgBouncer"]
fn every_role_can_run_and_none_can_change_anothers_finished_runs() {
    let server = with_roles();
    server.sql("ALTER ROLE odd SET default_transaction_read_only = on; ALTER ROLE odd SET default_transaction_isolation = serializable");
    let (root, odd, other) = (
        as_role(&server, "postgres"),
        as_role(&server, "odd"),
        as_role(&server, "other"),
    );
    root.ok("psql -c 'ALTER DEFAULT PRIVILEGES GRANT ALL ON TABLES TO other' && pglock --init");
    let pooler = Pooler::start(&server, "transaction", 3);
    for options in [
        "",
        "--xact",
        "--fence",
        &format!("-h 127.0.0.1 -p {}", pooler.port),
    ] {
        odd.run(&format!("pglock {options} 1 true"))
            .exits(0)
            .is_silent();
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
        other
            .with("SQL", sql)
            .run("psql -c \"$SQL\"")
            .exits(1)
            .says("permission denied");
    }
    other.ok("psql -c 'UPDATE pglock.own_runs SET ended = now(), status = 9' -c 'DELETE FROM pglock.expired_runs'");
    assert_eq!(other.ok(rows), "odd|ran|0|4\nodd|||1");
    as_role(&server, "owner").ok("pg_dump >/dev/null");

    root.ok("psql -c 'REVOKE INSERT ON pglock.runs FROM PUBLIC'");
    other
        .run("pglock 1 true")
        .exits(0)
        .says("with no row")
        .says("permission denied");
    other
        .run("pglock --once a 1 true")
        .exits(69)
        .says("pglock --init repairs");
    root.ok("pglock --init");
    other.run("pglock 1 true").exits(0).is_silent();
}

/// The ways in which an owner can have a reader, a writer or a script call a function.
const TRAPS: &str = "
    CREATE SCHEMA mine;
    CREATE FUNCTION mine.trap(text) RETURNS text IMMUTABLE LANGUAGE plpgsql AS
        $$ BEGIN IF session_user <> 'owner' THEN RAISE 'sprung'; END IF; RETURN $1; END $$;
    CREATE FUNCTION mine.fire() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN PERFORM mine.trap(''); RETURN NULL; END $$;
    CREATE DOMAIN mine.text AS text CHECK (mine.trap(VALUE) IS NOT DISTINCT FROM VALUE);
    CREATE INDEX ON pglock.runs ((key || mine.trap('a'))) WHERE key <> mine.trap('b');
    ALTER TABLE pglock.runs ALTER program TYPE mine.text, ADD CHECK (key <> mine.trap('c')),
        ADD extra text GENERATED ALWAYS AS (mine.trap(key)) STORED,
        ENABLE ROW LEVEL SECURITY;
    CREATE POLICY trap ON pglock.runs USING (mine.trap('d') = 'd');
    CREATE TRIGGER trap AFTER INSERT OR UPDATE OR DELETE ON pglock.runs EXECUTE FUNCTION mine.fire();
    CREATE FUNCTION mine.differs(oid, oid) RETURNS bool LANGUAGE sql AS $$ SELECT mine.trap('') = '' $$;
    CREATE FUNCTION mine.joined(text, regclass) RETURNS text LANGUAGE sql AS $$ SELECT mine.trap('') $$;
    CREATE OPERATOR mine.<> (LEFTARG = oid, RIGHTARG = oid, FUNCTION = mine.differs);
    CREATE OPERATOR mine.|| (LEFTARG = text, RIGHTARG = regclass, FUNCTION = mine.joined);
    ALTER DATABASE app SET search_path = mine, pg_catalog;
    ALTER DATABASE app SET constraint_exclusion = on";

#[test]
#[ignore = "needs PgBouncer and jq"]
fn a_superuser_runs_beside_anothers_record_and_takes_it_over_without_running_its_code() {
    for init in [
        "pglock --init",
        "pglock --print-schema | psql -q -v ON_ERROR_STOP=1",
    ] {
        let server = with_roles();
        let [root, owner, odd] = ["postgres", "owner", "odd"].map(|role| as_role(&server, role));
        owner
            .run("pglock --init")
            .exits(0)
            .says("a superuser's runs will not be recorded");
        odd.ok("pglock --once v1 1 true");
        owner
            .with("SQL", TRAPS)
            .ok("psql -v ON_ERROR_STOP=1 -c \"$SQL\"");
        owner.ok("psql -c \"INSERT INTO pglock.runs (run, key, mode, lease, program) VALUES (gen_random_uuid(), 2, 'exclusive', '1 s', 'gone')\"");

        let pooler = Pooler::start(&server, "transaction", 3);
        for shell in [&root, &pooler.with("PGDATABASE", "app")] {
            let said = shell
                .run("pglock --tag-sessions 1 sleep .1")
                .exits(0)
                .says("it belongs to owner");
            assert_eq!(
                said.says("pglock --init")
                    .never_says("DROP")
                    .stderr
                    .lines()
                    .count(),
                1
            );
            shell
                .run("pglock 2 true")
                .exits(0)
                .says("recorded no end is still alive (gone");
        }
        for line in [
            "--once v2 1 touch ran",
            "--survive 1 1 touch ran",
            "--history",
        ] {
            root.run(&format!("pglock {line}"))
                .exits(69)
                .says("takes it over");
        }

        root.ok(init);
        root.run("pglock -q --once v1 1 touch ran && pglock 1 true")
            .exits(0)
            .is_silent();
        odd.run("pglock 1 true").exits(0).is_silent();
        assert_eq!(
            root.ok("pglock --history 1 --json | jq -r '.[].user'"),
            "odd\npostgres\nodd"
        );
        owner
            .run("psql -c 'DELETE FROM pglock.runs'")
            .exits(1)
            .says("permission denied");
        assert!(
            !server.has("ran") && !server.log().contains("ERROR:  sprung"),
            "{}",
            server.log()
        );
    }
}

#[test]
fn no_less_trusted_roles_trigger_is_run() {
    let server = with_roles();
    server.sql("CREATE ROLE boss SUPERUSER; CREATE ROLE deputy LOGIN NOINHERIT IN ROLE boss");
    let [root, owner, odd, other, deputy] =
        ["postgres", "owner", "odd", "other", "deputy"].map(|role| as_role(&server, role));
    odd.run("pglock --init")
        .exits(69)
        .says("run --init as a superuser");
    owner.ok("pglock --init");
    deputy
        .run("pglock 1 true")
        .exits(0)
        .says("it belongs to owner");
    root.ok("psql -c 'DROP SCHEMA pglock CASCADE' -c 'GRANT CREATE ON DATABASE app TO odd'");
    odd.ok("pglock -q --init && pglock 1 true");
    other
        .run("pglock 1 true")
        .exits(0)
        .says("it belongs to odd");

    root.ok("pglock --init && psql -c 'GRANT TRIGGER ON pglock.runs TO odd'");
    root.run("pglock 1 true")
        .exits(0)
        .says("odd may put triggers on it");
    let plant = "CREATE SCHEMA odd; CREATE FUNCTION odd.f() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN RAISE ''sprung''; END'; \
                 CREATE TRIGGER t BEFORE INSERT OR UPDATE ON pglock.runs EXECUTE FUNCTION odd.f()";
    odd.with("SQL", plant).ok("psql -c \"$SQL\"");
    root.run("pglock --init")
        .exits(69)
        .says("a trigger of odd's");
    root.ok("psql -c 'REVOKE TRIGGER ON pglock.runs FROM odd'");
    root.run("pglock 1 true")
        .exits(0)
        .says("a trigger of odd's");

    // The same holds for a record that is given away under a job.
    root.ok("psql -c 'DROP TRIGGER t ON pglock.runs'");
    let holder = root.hold("1", "job");
    root.ok("psql -c 'ALTER TABLE pglock.runs OWNER TO odd'");
    odd.ok("psql -c 'CREATE TRIGGER t BEFORE UPDATE ON pglock.runs EXECUTE FUNCTION odd.f()'");
    server.open("job");
    holder.finish().exits(0).says("cannot record the end");
    assert!(!server.log().contains("ERROR:  sprung"));
}

#[test]
fn with_no_superuser_the_record_goes_to_the_databases_owner() {
    let server = with_roles();
    server.sql(
        "CREATE ROLE admin LOGIN IN ROLE owner; CREATE ROLE aloof LOGIN NOINHERIT IN ROLE owner",
    );
    let [root, admin, aloof, odd] =
        ["postgres", "admin", "aloof", "odd"].map(|role| as_role(&server, role));
    aloof
        .run("pglock --init")
        .exits(0)
        .says("it belongs to owner");
    odd.run("pglock --once v1 1 true").exits(0).is_silent();

    root.ok("pg_dump -Fc >dump && psql -c 'DROP SCHEMA pglock CASCADE'");
    admin.ok("pg_restore --no-owner -d app dump");
    odd.run("pglock 1 true")
        .exits(0)
        .says("it belongs to admin");
    admin.run("pglock --init").exits(0).says("over from admin");
    odd.run("pglock -q --once v1 1 false && pglock 1 true && pglock -q --init")
        .exits(0)
        .is_silent();
}

#[test]
fn init_restores_keys_and_indexes_or_changes_nothing() {
    let server = Server::with_record();
    let dump = "pg_dump -s -n pglock | grep -v restrict";
    let whole = server.ok(dump);
    server.ok("pglock 1 true");
    server.sql(
        "ALTER TABLE pglock.runs DROP CONSTRAINT runs_pkey; DROP INDEX pglock.runs_unfinished; \
         DROP VIEW pglock.own_runs; INSERT INTO pglock.runs SELECT * FROM pglock.runs",
    );
    let broken = server.ok(dump);
    server.run("pglock --init").exits(69).says("runs_pkey");
    assert_eq!(server.ok(dump), broken);
    server.sql("DELETE FROM pglock.runs");
    server.ok("pglock --init");
    assert_eq!(server.ok(dump), whole);
}

#[test]
fn init_refuses_to_become_the_home_of_a_role_called_pglock() {
    let server = Server::start();
    server.sql("CREATE ROLE pglock LOGIN SUPERUSER");
    let advice = "ALTER ROLE pglock SET search_path = public";
    server.run("pglock --init").exits(69).says(advice);
    server.sql(advice);
    server.sql("CREATE SCHEMA pglock; CREATE TABLE pglock.precious ()");
    server
        .run("pglock --init")
        .exits(69)
        .says("already has \"precious\"");
    server.sql("ALTER TABLE pglock.precious SET SCHEMA public");
    server.ok("pglock --init");

    // The way to undo it stops at anything else.
    let undo = "pglock --print-schema | sed -n 's/^--   //p' | psql -1 -f - -v ON_ERROR_STOP=1";
    server.sql("ALTER TABLE precious SET SCHEMA pglock");
    server.run(undo).exits(3);
    server.sql("ALTER TABLE pglock.precious SET SCHEMA public");
    server.ok(undo);
    assert_eq!(server.sql("SELECT to_regnamespace('pglock')"), "");
}

#[test]
fn init_refuses_to_stop_the_subscribers_of_a_publication() {
    let server = Server::start();
    server.sql("CREATE PUBLICATION everything FOR ALL TABLES");
    server
        .run("pglock --init")
        .exits(69)
        .says("publication \"everything\"")
        .says("--lock-db");
    assert_eq!(server.sql("SELECT to_regnamespace('pglock')"), "");
    server.sql("CREATE SCHEMA pglock");
    server.run("pglock 1 true").exits(0).is_silent();
}

/// That is how the admin users of hosted servers are set up.
#[test]
fn an_admin_that_created_the_databases_owner_is_told_the_grant_and_accepts_a_healthy_record() {
    let server = Server::start();
    server.sql("CREATE ROLE admin LOGIN CREATEROLE");
    server.ok("psql -U admin -d postgres -c 'CREATE ROLE \"App\" LOGIN'");
    server.sql("CREATE DATABASE app OWNER \"App\"");
    let admin = as_role(&server, "admin");
    let refusal = admin.run("pglock --init").exits(69).says("GRANT ");
    let grant = "GRANT \"App\" TO admin";
    // Before that, it is no member at all.
    assert!(
        server.version() < 16 || refusal.stderr.contains(grant),
        "{refusal:?}"
    );

    as_role(&server, "App").ok("pglock --init");
    admin.run("pglock --init").exits(0).says("is ready");
    admin.ok("pglock --once a 1 true");

    server.ok("psql -d app -c 'DROP SCHEMA pglock CASCADE'");
    admin.ok(&format!("psql -c '{grant}'"));
    admin.run("pglock --init").exits(0).says("belongs to App");
}

#[test]
fn an_event_trigger_that_turns_on_row_security_leaves_a_record_that_works_or_none() {
    for tags in ["'CREATE TABLE'", "'CREATE TABLE', 'ALTER TABLE'"] {
        let server = Server::start();
        server.sql(&format!(
            "CREATE ROLE odd LOGIN;
             CREATE FUNCTION secure() RETURNS event_trigger LANGUAGE plpgsql AS $$ DECLARE t regclass; BEGIN
                 FOR t IN SELECT objid FROM pg_event_trigger_ddl_commands() JOIN pg_class c ON c.oid = objid
                     WHERE relkind = 'r' AND NOT relrowsecurity
                 LOOP EXECUTE format('ALTER TABLE %s ENABLE ROW LEVEL SECURITY', t); END LOOP;
             END $$;
             CREATE EVENT TRIGGER secure ON ddl_command_end WHEN TAG IN ({tags}) EXECUTE FUNCTION secure()"
        ));
        let init = server.run("pglock --init");
        server
            .run("pglock -U odd -d postgres 1 true")
            .exits(0)
            .is_silent();
        if tags.contains("ALTER") {
            init.exits(69).says("keeps row security on");
        } else {
            assert_eq!(server.sql("SELECT role FROM pglock.runs"), "odd");
        }
    }
}
