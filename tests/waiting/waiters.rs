//! Waiting harms nobody, and says what it is waiting for.

use crate::support::*;

const TEN_TABLES: &str = "CREATE EXTENSION pg_repack; DO $$ BEGIN FOR i IN 1..10 LOOP EXECUTE
    format('CREATE TABLE t%s (id int PRIMARY KEY); INSERT INTO t%1$s SELECT generate_series(1, 100)', i);
    END LOOP; END $$";

#[test]
fn waiters_hold_no_snapshot_and_no_transaction() {
    let server = Server::start();
    server.sql("CREATE TABLE t AS SELECT generate_series(1, 1000) AS id");
    let holder =
        server.start("pglock 1 -c 'gate job; psql -c \"CREATE INDEX CONCURRENTLY ON t (id)\"'");
    server.await_file("job.in");
    let waiters = ["", "-s", "--xact"].map(|mode| server.queue(&format!("pglock {mode} 1 true")));
    server.await_sql(
        "SELECT count(*) FROM pg_stat_activity WHERE application_name LIKE 'pglock true@%'
         AND state = 'idle' AND backend_xmin IS NULL",
        3,
    );
    server.open("job");
    assert_eq!(holder.finish().exits(0).stdout, "CREATE INDEX\n");
    for waiter in waiters {
        waiter.finish().exits(0);
    }
}

/// pg_repack sleeps for a second whenever an older transaction is open, and says so.
#[test]
#[ignore = "needs pg_repack"]
fn pg_repack_does_not_wait_for_the_holder_or_its_waiters() {
    let server = Server::with_repack();
    server.sql(TEN_TABLES);
    let repack = |options: &str, name: &str| {
        let holder = server.start(&format!(
            "pglock {options} 1 -c 'gate {name}; exec pg_repack -d postgres'"
        ));
        server.await_file(&format!("{name}.in"));
        let waiters = [(); 3].map(|()| server.queue("pglock -q 1 true"));
        server.open(name);
        (holder, waiters)
    };
    let (holder, waiters) = repack("", "plain");
    let progress = holder.finish().exits(0).stderr;
    assert_eq!(progress.matches("repacking").count(), 10);
    // A waiter's poll is a transaction for a few microseconds, which one table in ten may meet.
    assert!(progress.matches("Waiting for").count() <= 1, "{progress}");
    drop(waiters);
    server.await_no_pglock();
    assert_eq!(server.sql("SELECT count(*) FROM t10"), "100");
    let (holder, _waiters) = repack("--xact", "xact");
    holder.finish().exits(0);
}

#[test]
#[ignore = "needs openssl"]
fn ended_waiters_leave_no_backend_and_no_log_line() {
    let server = Server::unstarted("");
    certificates::issue(&server, "server");
    server.control("start");
    let shell = server.tcp().with("PGSSLMODE", "require");
    let log = server.log();
    let holder = shell.hold("1", "job");
    for signal in [SIGTERM, SIGINT, SIGHUP, SIGUSR1, SIGKILL] {
        let waiter = server.queue_from(&shell, "pglock 1 touch ran");
        waiter.signal(signal);
        waiter.finish().dies_of(signal);
    }
    shell
        .run("pglock -w .3 1 touch ran")
        .exits(1)
        .says("timed out");
    shell.run("pglock -n 1 touch ran").exits(1);
    server.await_sql(
        "SELECT count(*) FROM pg_stat_activity WHERE application_name LIKE 'pglock%'",
        1,
    );
    let next = server.queue_from(&shell, "pglock 1 true");
    server.open("job");
    holder.finish().exits(0);
    next.finish().exits(0);
    server.await_no_pglock();
    assert!(!server.has("ran"));
    assert_eq!(server.log(), log);
}

#[test]
fn an_uncontended_run_uses_no_transaction_id() {
    let server = Server::start();
    let next_id = || server.sql("SELECT txid_snapshot_xmax(txid_current_snapshot())");
    let before = next_id();
    server.ok("pglock 1 true");
    assert_eq!(next_id(), before);
}

#[test]
fn a_waiter_on_a_silent_link_still_obeys_signals_and_its_limit() {
    let server = Server::start();
    let _holder = server.hold("1", "job");
    let relay = Relay::to(server.port);
    let shell = server.over_tcp(relay.port);
    let [patient, limited] = ["", "-w 3"]
        .map(|limit| server.queue_from(&shell, &format!("pglock --ttl 1h {limit} 1 true")));
    relay.set_silent(true);
    limited.finish().exits(69).says("did not answer");
    patient.signal(SIGTERM);
    patient.finish().dies_of(SIGTERM);
}

#[test]
fn polling_covers_other_programs() {
    let server = Server::start();
    let mut other = server.session("SELECT pg_advisory_lock(1)");
    let waiter = server.queue("pglock -v 1 true");
    waiter.await_stderr("waiting");
    // It stays connected. A backend that is gone before its name is read may have been a pglock's.
    other.batch_execute("SELECT pg_advisory_unlock(1)").unwrap();
    assert!(!waiter.finish().exits(0).stderr.contains("starting in"));
}

/// A waiter that only polled would start no statement sooner than 200 ms after its last.
#[test]
fn a_release_wakes_the_next_waiter() {
    let server = Server::with_settings("log_statement = all\nlog_line_prefix = '%n %a '");
    let woken = (0..10).any(|round| {
        let (name, log) = (format!("job{round}"), server.log().len());
        let holder = server.hold("1", &name);
        let link = Relay::to(server.port);
        let waiter = server.queue_from(&server.over_tcp(link.port), "pglock -v 1 true");
        let tries = || -> Vec<f64> {
            let is_try = |line: &&str| line.contains("pglock true@") && line.contains("AS slot");
            let time = |line: &str| line.split(' ').next().unwrap().parse().unwrap();
            // The server indents the further lines of a statement.
            server.log()[log..]
                .replace("\n\t", " ")
                .lines()
                .filter(is_try)
                .map(time)
                .collect()
        };
        until("two polls", || tries().len() >= 3);
        // A try between the release and its NOTIFY would rightly begin to wait, until that came.
        link.set_silent(true);
        server.open(&name);
        holder.finish().exits(0);
        link.set_silent(false);
        waiter.finish().exits(0).never_says("starting in");
        matches!(tries()[..], [.., poll, win] if win - poll < 0.1)
    });
    assert!(woken);
}

#[test]
fn busy_is_one_line_that_names_the_holder() {
    let server = Server::start();
    let holder = server.hold("nightly", "job");
    let _other = server.session("SELECT pg_advisory_lock(2)");
    let ours = server
        .run("pglock -n nightly true")
        .exits(1)
        .says("nightly in postgres@")
        .says("held by pglock gate@");
    assert_eq!(
        ours.says(&format!(":{} (backend ", holder.pid()))
            .says(", age ")
            .stderr
            .lines()
            .count(),
        1
    );
    let theirs = format!("is held by bystander (backend {}, age ", server.holders(2));
    server
        .run("pglock -w .1 2 true")
        .exits(1)
        .says("timed out: 2 in postgres@")
        .says(&theirs);
    server.run("pglock -nq 2 true").exits(1).is_silent();
    server.run("pglock -w 2.5 -E0 2 true").exits(0).is_silent();
}

#[test]
fn a_long_wait_is_told_once() {
    let server = Server::start();
    let _holder = server.hold("1", "job");
    let [loud, quiet] = ["", "-q"].map(|flag| server.queue(&format!("pglock {flag} 1 true")));
    loud.await_stderr("waiting, #1 in line: 1 in postgres@");
    throughout(seconds(2), "one line", || {
        loud.stderr().lines().count() == 1
    });
    server.open("job");
    quiet.finish().exits(0).is_silent();
}

#[test]
fn verbose_tells_each_step_with_its_time() {
    let server = Server::start();
    let output = server.run("pglock -v 1 true").exits(0);
    let steps: Vec<&str> = output
        .stderr
        .lines()
        .filter(|line| line.ends_with("s)"))
        .filter_map(|line| line.split(' ').nth(1))
        .collect();
    assert_eq!(
        (steps, output.stdout.as_str()),
        (
            vec!["connected", "locked", "started", "true", "released"],
            ""
        )
    );
}

#[test]
fn the_holder_warns_once_of_a_blocked_program_and_seldom_looks() {
    let server = Server::with_settings("log_statement = all");
    let holder = server.hold("--keepalive .02 1", "job");
    until("many heartbeats", || {
        server.log().matches("pglock holds 1").count() > 100
    });
    assert!((1..20).contains(&server.log().matches("FROM pg_stat_activity").count()));
    let _blocked = server.start("psql -c 'SELECT pg_advisory_lock(1)'");
    holder.await_stderr("psql (backend");
    throughout(seconds(2), "one warning", || {
        holder.stderr().matches("is blocked on key 1").count() == 1
    });
}
