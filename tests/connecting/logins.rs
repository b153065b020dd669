//! First connections, passwords that expire, and refusals that last.

use crate::support::*;

fn server_with_password() -> (Server, Shell) {
    let server = Server::unstarted("");
    server.write("data/pg_hba.conf", "local all all trust\nhost all postgres 127.0.0.1/32 trust\nhost all ann 127.0.0.1/32 md5\n");
    server.control("start");
    server.sql("CREATE ROLE ann LOGIN PASSWORD 'sesame'");
    let ann = server
        .tcp()
        .with("PGUSER", "ann")
        .with("PGDATABASE", "postgres");
    (server, ann)
}

#[test]
fn lock_db_guards_a_database_that_is_dropped_or_does_not_exist_yet() {
    let (server, ann) = server_with_password();
    let url = format!("postgres://postgres@127.0.0.1:{}/stage", server.port);
    let shell = server.without("PGHOST").with("DATABASE_URL", url);
    shell.run("pglock 1 true").exits(69).says("--lock-db");
    let restore = "-c 'dropdb -h 127.0.0.1 -f --if-exists stage && createdb -h 127.0.0.1 stage'";
    for _ in 0..2 {
        shell
            .run(&format!("pglock -v --lock-db postgres 1 {restore}"))
            .exits(0)
            .says("in postgres@127.0.0.1");
    }
    server.write(".pgpass", "*:*:stage:ann:sesame\n");
    ann.ok("chmod 600 .pgpass; pglock -d stage --lock-db postgres 1 true");
    shell
        .run("pglock --ttl 6 1 -c 'dropdb -h 127.0.0.1 -f stage; gate job'")
        .exits(75)
        .says("--lock-db");
}

#[test]
fn connect_wait_outlasts_a_server_that_is_starting_but_no_lasting_refusal() {
    let server = Server::unstarted("");
    server
        .run("pglock --connect-wait .3 1 true")
        .exits(69)
        .says("cannot use database");
    let mut others = ["--list", "--check 2"]
        .map(|mode| server.start(&format!("pglock --connect-wait 1m {mode}")));
    let runs = ["-n 3", "-w .1 4", "5"]
        .map(|lock| server.start(&format!("pglock --connect-wait 1m {lock} true")));
    for run in &runs {
        run.await_stderr("trying again");
    }
    throughout(seconds(3), "waiting", || {
        others.iter_mut().all(|it| it.is_running())
    });
    server.control("start");
    for process in runs.into_iter().chain(others) {
        process.finish().exits(0);
    }
    server
        .run("pglock --connect-wait 1h -d missing 1 true")
        .exits(69)
        .says("does not exist");
}

#[test]
fn the_password_command_runs_for_each_login_and_is_no_part_of_the_job() {
    let (server, ann) = server_with_password();
    server.write("token", "sesame\r\nmore\r\n");
    server.write(
        "fetch",
        "echo >>logins; cat token; cat token >&2; [ -e agent.in ] || gate agent &",
    );
    let pglock = "PGPASSWORD=wrong pglock --password-command 'sh fetch'";
    let holder = ann.start(&format!("{pglock} -v --wait-all --survive 3 1 gate job"));
    server.await_file("job.in");
    server.sql("ALTER ROLE ann PASSWORD 'sesame 2'");
    server.write("token", "sesame 2");
    server.revoke(1);
    holder.await_stderr(" again");
    server.open("job");
    let output = holder.finish().exits(0);
    assert!(!format!("{}{}", output.stdout, output.stderr).contains("sesame"));
    // A login that stalls is joined by another.
    assert!(server.read("logins").lines().count() >= 2);
    ann.run(&format!("{pglock} --max-runtime .1 1 gate other"))
        .exits(124);
    assert!(process::state(&server.await_file("agent.in")).is_some());
    ann.ok(&format!(
        "said=$({pglock} --hold --pid $$ 1 2>&1) && {pglock} --list 1 | grep held && pglock -u 1"
    ));
    server.open("agent");
    until("no helper left", || server.processes().is_empty());
}

#[test]
fn a_password_command_that_fails_is_a_clear_69() {
    let (server, ann) = server_with_password();
    for (command, cause) in [
        (
            "cat token; cat token >&2; exit 3",
            "failed (exit status: 3)",
        ),
        ("no-such-program", "was not found (exit status: 127)"),
        ("true", "printed no password"),
        ("yes", "more than 65536 bytes"),
        ("gate slow", "did not finish within 1s"),
    ] {
        server.write("token", "sesame");
        let output = ann.run(&format!(
            "PGCONNECT_TIMEOUT=1 pglock --leader --password-command '{command}' 1 touch ran"
        ));
        assert!(
            !output
                .exits(69)
                .says("--password-command")
                .says(cause)
                .stderr
                .contains("sesame")
        );
    }
    assert!(!server.has("ran"));
    until("no process left", || server.processes().is_empty());
}

#[test]
fn logins_that_are_refused_for_30_seconds_end_a_waiter_and_a_leader() {
    let (server, ann) = server_with_password();
    let ann = ann.with("PGPASSWORD", "sesame");
    let leader = ann.hold("--leader --ttl 6 2", "leader");
    let _holder = server.hold("1", "job");
    let mut waiter = server.queue_from(&ann, "pglock 1 true");
    server.sql("ALTER ROLE ann PASSWORD 'other'");
    server.sql("SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE usename = 'ann'");
    throughout(seconds(25), "the waiter", || waiter.is_running());
    for process in [waiter, leader] {
        process
            .finish()
            .exits(69)
            .says("password authentication failed");
    }
}

#[test]
#[ignore = "needs PgBouncer"]
fn a_poolers_lasting_refusals_end_a_follower_at_once() {
    let server = Server::start();
    for method in ["md5", "scram-sha-256", "plain"] {
        let pooler = Pooler::with_settings(&server, &format!("auth_type = {method}"));
        pooler.ok("PGPASSWORD=sesame pglock 1 true");
        for wrong in [
            "PGPASSWORD=wrong pglock",
            "PGPASSWORD=x pglock -U unknown",
            "PGPASSWORD=sesame pglock -d missing",
        ] {
            let output = pooler.run(&format!("{wrong} --leader 1 true")).exits(69);
            assert!(!output.stderr.contains("trying again"), "{output:?}");
        }
    }
}

#[test]
#[ignore = "needs openssl"]
fn stock_urls_work_and_never_weaken_tls() {
    let server = Server::start();
    let run = |query| {
        server.run(&format!(
            "pglock -d 'postgres://127.0.0.1/postgres?{query}' 1 true"
        ))
    };
    for query in [
        "serverVersion=16&charset=utf8",
        "supa=base-pooler.x",
        "uselibpqcompat=true",
        "ssl=false",
        "ssl=prefer",
    ] {
        run(query).exits(0);
    }
    for query in [
        "sslmode=no-verify",
        "ssl=require",
        "ssl=true",
        "ssl=require&sslmode=disable",
        "sslmode=require&ssl=false",
    ] {
        run(query).exits(69).says("TLS");
    }
    run("ssl=maybe").exits(64).says("sslmode must be");
    certificates::issue(&server, "server");
    server.control("restart");
    for query in ["sslmode=no-verify", "ssl=require"] {
        run(query).exits(0);
    }
    run("sslmode=verify-full&ssl=true")
        .exits(64)
        .says("no root certificate");
}
