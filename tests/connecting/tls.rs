//! TLS settings mean what they mean to psql.

use crate::support::psql::compare_with_psql;
use crate::support::*;

const WITH_TLS: &str = "postgres|postgres|f|t";
const WITHOUT: &str = "postgres|postgres|f|f";

fn server(certificate: &str) -> Server {
    let server = Server::unstarted("");
    certificates::issue(&server, certificate);
    server.write(
        "data/pg_hba.conf",
        "local all all trust\nhost all postgres 127.0.0.1/32 trust\nhostssl all only_tls 127.0.0.1/32 trust\n\
         hostnossl all never_tls 127.0.0.1/32 trust\nhostssl all by_cert 127.0.0.1/32 cert\n\
         host all ann 127.0.0.1/32 scram-sha-256\n",
    );
    server.control("start");
    server.sql(
        "SET password_encryption = 'scram-sha-256'; CREATE ROLE ann LOGIN PASSWORD 'sesame';
         CREATE ROLE only_tls LOGIN; CREATE ROLE never_tls LOGIN; CREATE ROLE by_cert LOGIN",
    );
    server.ok(
        "install -D -m 600 client.key own/.postgresql/postgresql.key; cp client.crt own/.postgresql/postgresql.crt
         cp root.crt own/.postgresql; install -D other.crt wrong/.postgresql/root.crt
         install -D root.crt revoked/.postgresql/root.crt; cp revoked.crl revoked/.postgresql/root.crl
         install -m 600 client.key my.key; install -m 644 client.key open.key
         for kind in locked old aria; do install -m 600 $kind.key my-$kind.key; done",
    );
    server
}

fn compare(server: &Server, cases: &[(&str, &str, &str)]) {
    let flags: Vec<String> = cases
        .iter()
        .map(|case| format!("-d 'host=localhost dbname=postgres {}'", case.1))
        .collect();
    let cases: Vec<_> = cases
        .iter()
        .zip(&flags)
        .map(|(case, flags)| (case.0, flags.as_str(), case.2))
        .collect();
    compare_with_psql(server, &cases);
}

#[test]
#[ignore = "needs openssl"]
fn modes_roots_and_revocation() {
    compare(
        &server("server"),
        &[
            ("", "", WITH_TLS),
            ("", "sslmode=disable", WITHOUT),
            ("", "sslmode=allow", WITHOUT),
            ("", "sslmode=allow user=only_tls", "only_tls|postgres|f|t"),
            ("", "sslmode=disable user=only_tls", "-"),
            (
                "",
                "sslmode=prefer user=never_tls",
                "never_tls|postgres|f|f",
            ),
            ("", "sslmode=require user=never_tls", "-"),
            ("PGSSLMODE=require", "", WITH_TLS),
            ("", "sslmode=require sslrootcert=other.crt", "-"),
            ("", "sslmode=prefer sslrootcert=other.crt", WITHOUT),
            ("", "sslmode=verify-ca", "-"),
            (
                "",
                "sslmode=verify-ca sslrootcert=root.crt host=127.0.0.1",
                WITH_TLS,
            ),
            (
                "",
                "sslmode=verify-full sslrootcert=root.crt host=127.0.0.1",
                "-",
            ),
            ("", "sslmode=verify-full sslrootcert=root.crt", WITH_TLS),
            (
                "SSL_CERT_FILE=root.crt",
                "sslmode=verify-full sslrootcert=other.crt",
                "-",
            ),
            (
                "",
                "sslmode=verify-full sslrootcert=root.crt sslcrl=empty.crl",
                WITH_TLS,
            ),
            (
                "",
                "sslmode=verify-full sslrootcert=root.crt sslcrl=revoked.crl",
                "-",
            ),
            (
                "",
                "sslmode=verify-full sslrootcert=root.crt sslcrldir=crls",
                "-",
            ),
            (
                "",
                "sslmode=require ssl_max_protocol_version=TLSv1.2",
                WITH_TLS,
            ),
            (
                "",
                "sslmode=require ssl_min_protocol_version=TLSv1.3 ssl_max_protocol_version=TLSv1.2",
                "-",
            ),
        ],
    );
}

#[test]
#[ignore = "needs openssl"]
fn alternative_names_override_the_common_name() {
    let verified = "PGSSLMODE=verify-full PGSSLROOTCERT=root.crt PGHOSTADDR=127.0.0.1";
    let server = server("named");
    compare(
        &server,
        &[
            (verified, "host=one.db.test", WITH_TLS),
            (verified, "host=a.one.db.test", "-"),
            (verified, "", "-"),
        ],
    );
    server.tcp().ok(&format!("{verified} pglock 1 true"));
}

#[test]
#[ignore = "needs openssl"]
fn client_certificates_and_channel_binding() {
    let (by_cert, ann) = (
        "PGUSER=by_cert PGSSLCERT=client.crt",
        "PGUSER=ann PGPASSWORD=sesame",
    );
    compare(
        &server("server"),
        &[
            (by_cert, "sslkey=my.key", "by_cert|postgres|f|t"),
            (
                by_cert,
                "sslkey=my-locked.key sslpassword=phrase",
                "by_cert|postgres|f|t",
            ),
            (by_cert, "sslkey=my-locked.key sslpassword=sesame", "-"),
            (
                by_cert,
                "sslkey=my-old.key sslpassword=phrase",
                "by_cert|postgres|f|t",
            ),
            (
                by_cert,
                "sslkey=my-aria.key sslpassword=phrase",
                "by_cert|postgres|f|t",
            ),
            (by_cert, "sslkey=open.key", "-"),
            ("", "user=by_cert", "-"),
            (ann, "channel_binding=require", "ann|postgres|f|t"),
            (ann, "channel_binding=disable", "ann|postgres|f|t"),
            (ann, "channel_binding=require sslmode=disable", "-"),
            ("", "channel_binding=require", "-"),
        ],
    );
}

/// Not every psql has these, or looks for its files by HOME.
#[test]
#[ignore = "needs openssl"]
fn default_locations_system_roots_and_settings_that_libpq_would_ignore() {
    let server = server("server");
    let shell = server
        .tcp()
        .with("PGHOST", "localhost")
        .with("PGDATABASE", "postgres");
    let run = |variables: &str, settings: &str| {
        shell.run(&format!("{variables} pglock -d '{settings}' 1 true"))
    };
    run("HOME=$PWD/own", "sslmode=verify-full user=by_cert").exits(0);
    run("HOME=$PWD/own", "sslcertmode=disable user=by_cert").exits(69);
    run("HOME=$PWD/wrong", "sslmode=require")
        .exits(69)
        .says("not trusted");
    run("HOME=$PWD/revoked", "sslmode=require")
        .exits(69)
        .says("revoked");
    run("SSL_CERT_FILE=root.crt", "sslrootcert=system").exits(0);
    run(
        "SSL_CERT_FILE=root.crt",
        "sslrootcert=system host=127.0.0.1",
    )
    .exits(69)
    .says("not for 127.0.0.1");
    run("SSL_CERT_DIR=missing:roots:crls", "sslrootcert=system").exits(0);
    run("", "sslrootcert=system").exits(69).says("not trusted");
    run("", "sslrootcert=system sslmode=require")
        .exits(64)
        .says("verify-full");
    run("", "sslmode=require sslrootcert=missing")
        .exits(64)
        .says("sslrootcert missing")
        .never_says("check the host");
    run("", "sslmode=verify-ca sslrootcert=root.crt sslcrl=missing")
        .exits(64)
        .says("sslcrl missing");
    run("", "sslmode=require sslcrl=revoked.crl")
        .exits(64)
        .says("set sslrootcert");
    run(
        "PGHOST=",
        "hostaddr=127.0.0.1 sslmode=verify-ca sslrootcert=root.crt",
    )
    .exits(0);
    run(
        "PGHOST=",
        "hostaddr=127.0.0.1 sslmode=verify-full sslrootcert=root.crt",
    )
    .exits(64)
    .says("host name");
    run("", "sslmode=require sslnegotiation=direct").exits(if server.version() >= 17 {
        0
    } else {
        69
    });
}

#[test]
#[ignore = "needs openssl"]
fn verification_and_channel_binding_work_with_unusual_signatures() {
    let (ann, settings) = (
        "PGUSER=ann PGPASSWORD=sesame",
        "channel_binding=require sslmode=verify-full sslrootcert=root.crt",
    );
    for certificate in ["pss", "sha3"] {
        compare(&server(certificate), &[(ann, settings, "ann|postgres|f|t")]);
    }
}

#[test]
#[ignore = "needs openssl"]
fn openssls_reasons_are_told_in_words() {
    let server = server("server");
    let run = |settings| {
        server
            .tcp()
            .run(&format!("pglock -d 'sslmode=require {settings}' 1 true"))
    };
    run("sslrootcert=alive")
        .exits(64)
        .says("no certificate or crl found");
    run("sslcert=alive sslkey=my.key")
        .exits(64)
        .says("no start line");
    run("ssl_min_protocol_version=TLSv1.3 ssl_max_protocol_version=TLSv1.2")
        .exits(69)
        .says("no protocols available");
}

#[test]
#[ignore = "needs openssl"]
fn prismas_sslcert_is_told_to_become_sslrootcert() {
    let server = server("server");
    let run = |name| {
        server.tcp().run(&format!(
            "pglock -d 'postgresql:///postgres?sslmode=require&{name}=root.crt' 1 true"
        ))
    };
    run("sslcert")
        .exits(64)
        .says("Prisma")
        .says("call it sslrootcert");
    run("sslrootcert").exits(0);
}

#[test]
#[ignore = "needs openssl"]
fn a_cut_connection_is_told_in_plain_words() {
    let server = server("server");
    let relay = Relay::to(server.port);
    let holder = server
        .over_tcp(relay.port)
        .with("PGSSLMODE", "require")
        .hold("1", "job");
    relay.reset(true);
    let said = holder.finish().exits(75).says("connection closed").stderr;
    assert!(!said.contains(".c:") && !said.contains("error:"), "{said}");
}

#[cfg(feature = "vendored-openssl")]
#[test]
#[ignore = "needs openssl and strace"]
fn the_built_in_openssl_reads_no_configuration_file() {
    let server = server("server");
    for setting in ["", "sslpassword=phrase"] {
        server.tcp().ok(&format!(
            "strace -f -o trace -e trace=%file pglock -d 'sslmode=require {setting}' 1 true"
        ));
        let trace = server.read("trace");
        assert!(
            trace.contains("execve") && !trace.contains("openssl.cnf"),
            "{trace}"
        );
    }
}
