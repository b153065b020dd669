//! pglock lands where psql lands.

use std::net::TcpListener;

use crate::support::psql::compare_with_psql;
use crate::support::*;

fn server_with_logins() -> Server {
    let server = Server::unstarted("");
    server.configure(&format!(
        "unix_socket_directories = '{}, /tmp'",
        server.dir.display()
    ));
    let me = server.ok("id -un");
    server.write("data/pg_ident.conf", &format!("us {me} by_peer\n"));
    server.write(
        "data/pg_hba.conf",
        "local all by_peer peer map=us\nlocal all ann scram-sha-256\nlocal all all trust\n\
         host all by_md5 127.0.0.1/32 md5\nhost all by_text 127.0.0.1/32 password\n\
         host all postgres 127.0.0.1/32 trust\nhost all all 127.0.0.1/32 scram-sha-256\n",
    );
    server.control("start");
    server.sql(
        r"SET password_encryption = 'scram-sha-256';
          CREATE ROLE ann LOGIN PASSWORD 'sesame'; CREATE ROLE odd LOGIN PASSWORD 'sesame#?+$ :\@/';
          CREATE ROLE raw LOGIN PASSWORD 'sesame#?+$'; CREATE ROLE by_text LOGIN PASSWORD 'sesame';
          CREATE ROLE by_peer LOGIN; SET password_encryption = md5; CREATE ROLE by_md5 LOGIN PASSWORD 'sesame'",
    );
    for name in ["app", "ann", "\"a b\""] {
        server.sql(&format!("CREATE DATABASE {name}"));
    }
    server
}

#[test]
fn flags_uris_keywords_and_variables() {
    let server = server_with_logins();
    let closed = format!("-h 127.0.0.1,127.0.0.1 -p {},$PORT", closed_port());
    compare_with_psql(
        &server,
        &[
            ("", "", "postgres|postgres|t|f"),
            ("PGDATABASE=app PGHOST=localhost", "", "postgres|app|f|f"),
            ("PGDATABASE=ann", "-d app -h 127.0.0.1", "postgres|app|f|f"),
            ("PGPASSWORD=sesame", "-U ann", "ann|ann|t|f"),
            (
                "PGHOST=/nowhere PGHOSTADDR=127.0.0.1",
                "",
                "postgres|postgres|f|f",
            ),
            ("", "-d 'a b'", "postgres|a b|t|f"),
            ("", "-d missing", "-"),
            ("", "-d postgres://", "postgres|postgres|t|f"),
            ("", "-d postgresql:///a%20b", "postgres|a b|t|f"),
            (
                "",
                "-d postgres://ann:sesame@127.0.0.1:$PORT/app",
                "ann|app|f|f",
            ),
            (
                "",
                "-d 'postgres://raw:sesame#?+$@localhost/app'",
                "raw|app|f|f",
            ),
            (
                "",
                "-d 'postgres://odd:sesame%23%3F+$%20:%5C%40%2F@localhost/app'",
                "odd|app|f|f",
            ),
            ("", "-d postgres://ann:sesame-not@localhost/app", "-"),
            ("", "-d postgres://ann:x@sesame@localhost/app", "-"),
            ("", "-d postgres://ann:sesame%zz@localhost/app", "-"),
            ("", "-d postgres://${DIR//\\//%2F}/app", "postgres|app|t|f"),
            (
                "",
                "-d \"postgres://127.0.0.1/x?dbname=ann&dbname=app&host=$DIR\"",
                "postgres|app|t|f",
            ),
            (
                "",
                "-d 'postgres:///app?application_name=a@b'",
                "postgres|app|t|f",
            ),
            (
                "",
                "-d postgres://%2Fnowhere:1,127.0.0.1:$PORT/app",
                "postgres|app|f|f",
            ),
            ("", "-d 'postgres:///app?sslmod=require'", "-"),
            (
                "",
                "-h /nowhere -U ann -d postgres://postgres@localhost/app",
                "postgres|app|f|f",
            ),
            ("", "-h localhost -d postgres:///app", "postgres|app|f|f"),
            (
                "",
                "-d \"host = localhost dbname='a b'\"",
                "postgres|a b|f|f",
            ),
            ("", r"-d 'dbname=ann dbname=a\ b'", "postgres|a b|t|f"),
            ("", "-d 'dbname=\"app\"'", "-"),
            (
                "PGDATABASE=app",
                "-d \"dbname=''\"",
                "postgres|postgres|t|f",
            ),
            ("", "-d 'user=ann password=open sesame'", "-"),
            ("", &closed, "postgres|postgres|f|f"),
            ("", "-h $DIR,$DIR -p 1,2,3", "-"),
            (
                "PGPASSWORD=sesame",
                "-h localhost -U by_md5 -d app",
                "by_md5|app|f|f",
            ),
            (
                "PGPASSWORD=sesame",
                "-h localhost -U by_text -d app",
                "by_text|app|f|f",
            ),
            ("", "-U by_peer -d app", "by_peer|app|t|f"),
            ("", "-U ann", "-"),
            (
                "PGREQUIREPEER=$(stat -c %U data)",
                "",
                "postgres|postgres|t|f",
            ),
            ("PGREQUIREPEER=daemon", "", "-"),
            ("PGSSLMODE=require", "", "postgres|postgres|t|f"),
            ("PGSSLMODE=require", "-h localhost", "-"),
            ("PGGSSENCMODE=require", "-h localhost", "-"),
            (
                "PGOPTIONS='-c default_transaction_read_only=on'",
                "-d target_session_attrs=read-write",
                "-",
            ),
            (
                "PGTARGETSESSIONATTRS=read-write",
                "",
                "postgres|postgres|t|f",
            ),
        ],
    );
    server.control("stop");
}

#[test]
fn password_and_service_files() {
    let server = server_with_logins();
    let (dir, port) = (server.dir.display(), server.port);
    server.write(
        ".pgpass",
        &format!(
            "# note\r\n\r\n127.0.0.1:1:*:*:wrong\r\n127.*:*:*:*:wrong\r\n127.0.0.1:{port}:app:ann:sesame\r\n\
             {dir}:*:ann:ann:sesame\r\n*:*:*:odd:sesame#?+$ \\:\\\\@/\r\n*:*:*:*:wrong\r\n"
        ),
    );
    server.write("local", "localhost:*:*:ann:sesame");
    server.write("open", "*:*:*:*:sesame\n");
    server.ok("chmod 600 .pgpass local; chmod 644 open");
    server.write(
        ".pg_service.conf",
        "# note\r\n[broken]\r\nhost = x\r\n\r\n[app]\r\n  host=127.0.0.1\r\n\r\n# note\r\ndbname=app\r\n\
         dbname=ann\r\nuser=ann\r\n[both]\r\ndbname=app\r\n",
    );
    server.write(
        "pg_service.conf",
        "[both]\nhost=localhost\n[system]\ndbname=a b\n",
    );
    compare_with_psql(
        &server,
        &[
            ("", "-h 127.0.0.1 -U ann -d app", "ann|app|f|f"),
            ("", "-h 127.0.0.1 -U ann", "-"),
            ("", "-U ann", "ann|ann|t|f"),
            ("", "-h localhost -U odd -d app", "odd|app|f|f"),
            ("", "-h /nowhere,127.0.0.1 -U ann -d app", "ann|app|f|f"),
            ("PGPASSWORD=wrong", "-U ann", "-"),
            ("PGPASSFILE=open", "-U ann", "-"),
            ("PGSERVICE=app PGDATABASE=postgres", "", "ann|app|f|f"),
            ("PGSERVICE=app", "-U postgres -h $DIR", "postgres|app|t|f"),
            ("PGSERVICE=broken", "-d service=both", "postgres|app|t|f"),
            ("", "-d 'postgres://?service=system'", "postgres|a b|t|f"),
            (
                "PGSERVICEFILE=pg_service.conf",
                "-d service=both",
                "postgres|postgres|f|f",
            ),
            ("PGSERVICEFILE=missing", "-d service=system", "-"),
            ("PGSERVICE=broken", "", "-"),
            ("PGSERVICE=unknown", "", "-"),
        ],
    );
    server
        .run("PGPASSFILE=open pglock -U ann 1 true")
        .exits(69)
        .says("chmod 600")
        .says("never prompts");
    // Which default directory psql knows depends on who built it.
    server.ok("PGPASSFILE=local PGHOST= pglock -U ann 1 true");
    server
        .run("PGPASSWORD=$'sesame\\r' pglock -U ann 1 true")
        .exits(69)
        .says("white space");
    server.control("stop");
}

#[test]
fn database_url_stands_in_unless_contradicted() {
    let server = Server::start();
    server.sql("CREATE DATABASE app");
    server.write(".pg_service.conf", "[other]\ndbname=postgres\n");
    let url = format!(
        "postgresql+psycopg://127.0.0.1:{}/app?schema=public&pgbouncer=true\r\n",
        server.port
    );
    let shell = server.with("DATABASE_URL", url).without("PGHOST");
    shell
        .run("pglock -v 1 true")
        .exits(0)
        .says("locked 1 in app@127.0.0.1");
    shell
        .run("PGHOST=$PWD pglock -v -d postgres 1 true")
        .exits(0)
        .says("in postgres@/tmp");
    server
        .run("DATABASE_URL=mysql://x/app pglock -v 1 true")
        .exits(0)
        .says("in postgres@/tmp");
    for (variable, flag, rival) in [
        ("PGHOST=$PWD", "", "PGHOST"),
        ("PGPORT=1", "", "PGPORT"),
        ("PGDATABASE=postgres", "", "PGDATABASE"),
        ("PGSERVICE=other", "", "PGSERVICE"),
        ("", "-h $PWD", "-h"),
    ] {
        shell
            .run(&format!("{variable} pglock {flag} 1 true"))
            .exits(64)
            .says("DATABASE_URL names")
            .says(rival);
    }
    server
        .run("DATABASE_URL='\"postgres:///app\"' pglock 1 true")
        .exits(64)
        .says("quotes");
}

#[test]
fn the_schemes_of_frameworks_count_like_any_other() {
    let server = Server::start();
    server.sql("CREATE DATABASE shop");
    let url = |scheme| format!("{scheme}://127.0.0.1:{}/shop?user=postgres", server.port);
    for scheme in [
        "postgis",
        "jdbc:postgresql",
        "pgsql",
        "pdo-pgsql",
        "timescale",
        "ecto",
        "POSTGRES",
    ] {
        let shell = server.with("DATABASE_URL", url(scheme)).without("PGHOST");
        shell
            .run("pglock -v 1 true")
            .exits(0)
            .says("locked 1 in shop@");
        server
            .run(&format!("pglock -v -d '{}' 1 true", url(scheme)))
            .exits(0)
            .says("locked 1 in shop@");
    }
    let shell = server.with("DATABASE_URL", url("postgis"));
    shell
        .run("PGHOST= PGDATABASE=postgres pglock 1 true")
        .exits(64)
        .says("PGDATABASE names");
    shell.run("pglock 1 true").exits(64).says("PGHOST names");
    for (line, why) in [
        ("pglock -v -d postgres", "since -d names the database"),
        (
            "DATABASE_URL=mysql://u:sesame@h/d pglock -v",
            "not a PostgreSQL URL",
        ),
    ] {
        let said = shell
            .run(&format!("{line} 1 true"))
            .exits(0)
            .says(why)
            .says("locked 1 in postgres@")
            .stderr;
        assert_eq!(
            (
                said.matches("ignoring DATABASE_URL").count(),
                said.contains("sesame")
            ),
            (1, false)
        );
    }
}

#[test]
fn a_drivers_own_parameters_are_passed_over_unless_they_could_matter() {
    let server = Server::start();
    let run = |parameter: &str| {
        let url = format!("postgres:///postgres?{parameter}");
        server.with("DATABASE_URL", url).run("pglock 1 true")
    };
    for parameter in [
        "binary_parameters=yes",
        "schema=public&pool=5&serverVersion=15&socket_timeout=3",
        "default_query_exec_mode=exec&x-migrations-table=a=b",
    ] {
        run(parameter).exits(0).is_silent();
    }
    for name in [
        "sslmod",
        "ssl_mode",
        "sslMode",
        "slmode",
        "tls",
        "hots",
        "database",
        "chanel_binding",
    ] {
        run(&format!("{name}=x")).exits(64).says(name);
    }
    server
        .run("pglock -d binary_parameters=yes 1 true")
        .exits(64)
        .says("binary_parameters");
}

#[test]
fn no_misplaced_password_is_shown() {
    let server = Server::start();
    let _holder = server.hold("postgres://u:sesame@h/d", "job");
    for arguments in [
        format!("-d postgres://127.0.0.1:{}/sesame@h/d 1 true", server.port),
        "-d postgres://127.0.0.1:sesame/x@h/d 1 true".into(),
        "-d 'postgres://127.0.0.1:1/sesame?x=y@h/d' 1 true".into(),
        "-d jdbc:postgresql://u:sesame@h/d 1 true".into(),
        "-d postgres:/app:sesame@host/db 1 true".into(),
        "-d postgres//app:sesame@host/db 1 true".into(),
        "--lock-db postgres://app:sesame@host/db 1 true".into(),
        "-h /postgres://u:sesame@h/d 1 true".into(),
        "-w postgres://user:sesame-and-a-good-deal-more-than-fits@h/d 1 true".into(),
        "--dbnme=postgres://u:sesame@h/d 1 true".into(),
        "1 postgres://u:sesame@h/d".into(),
        "1 'PGPASSWORD=sesame psql'".into(),
        "-n postgres://u:sesame@h/d true".into(),
        "--list".into(),
    ] {
        let output = server.run(&format!("pglock {arguments} 2>&1"));
        assert!(
            !output.stdout.is_empty() && !output.stdout.contains("sesame"),
            "{output:?}"
        );
    }
}

#[test]
fn only_a_password_is_hidden() {
    let server = Server::start();
    let _holder = server.hold("s3://bucket/x", "job");
    let said = server
        .run("pglock -n s3://bucket/x true")
        .exits(1)
        .never_says("***");
    said.says("s3://bucket/x in postgres@")
        .says("is held by pglock gate@");
}

#[test]
fn settings_that_cannot_be_honoured_are_refused() {
    let server = Server::start();
    for setting in [
        "gssencmode=require",
        "require_auth=md5",
        "sslcertmode=require",
        "replication=database",
    ] {
        server
            .run(&format!("pglock -d {setting} 1 true"))
            .exits(64)
            .says("cannot honour");
    }
}

#[test]
fn the_connect_timeout_covers_the_handshake_and_the_first_query() {
    let server = Server::start();
    let mute = TcpListener::bind("127.0.0.1:0").unwrap();
    let mute = mute.local_addr().unwrap().port();
    let stalling = Relay::to(server.port);
    stalling.go_silent_after(0);
    let shell = server.tcp().with("PGCONNECT_TIMEOUT", 2);
    shell
        .run(&format!("pglock -p {mute} 1 true"))
        .exits(69)
        .says("timed out");
    shell.ok(&format!(
        "pglock -h 127.0.0.1,127.0.0.1,127.0.0.1 -p {mute},{},{} 1 true",
        stalling.port, server.port
    ));
}

#[test]
fn a_database_url_of_keywords_needs_another_setting_to_name_the_database() {
    let server = Server::start();
    for url in [
        "host=db1 dbname=app password=sesame",
        "Host=db1;Database=app",
        "User ID=app;Password=sesame\r",
        "'host=db1'",
    ] {
        let shell = server.with("DATABASE_URL", url);
        shell
            .run("pglock 1 touch ran")
            .exits(64)
            .says("PGDATABASE or -d")
            .never_says("sesame");
        for line in [
            "PGDATABASE=postgres pglock",
            "pglock -d postgres",
            "pglock --lock-db postgres",
        ] {
            shell.run(&format!("{line} 1 true")).exits(0).is_silent();
        }
    }
    server
        .with("DATABASE_URL", "Data Source=app.db")
        .run("pglock 1 true")
        .exits(0);
    server
        .with("DATABASE_URL", "app:x@tcp(db1)/app?tls=true")
        .ok("pglock 1 true");
    assert!(!server.has("ran"));
}

#[test]
fn pgsslmode_no_verify_requires_tls() {
    let server = Server::start();
    server
        .tcp()
        .run("PGSSLMODE=no-verify pglock 1 true")
        .exits(69)
        .says("TLS");
}
