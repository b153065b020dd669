//! Jobs that are cancelled at random moments, beside unnamed clients whose pool is sometimes full.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use super::driver::setting;
use crate::support::*;

/// The next job fails if a statement of the last is still running.
const CHECK: &str = "SELECT 1 / (count(*) = 0)::int FROM pg_stat_activity \
                     WHERE state = 'active' AND query LIKE '% AS job' AND pid <> pg_backend_pid()";

/// The job logs in as `postgres`. The other clients have the lock's role, so pglock could cancel
/// their statements. Beside one that it cannot see, it would rightly warn of a job that was idle.
fn cancel_jobs(
    server: &Server,
    shell: &Shell,
    lock_role: &str,
    lock_options: &(dyn Fn(u64) -> String + Sync),
) {
    server.sql("CREATE ROLE odd LOGIN");
    let shell = &shell.with("PGDATABASE", "postgres");
    let (count, mut random) = (
        setting("SOAK_CANCELLATIONS", 12),
        fastrand::Rng::with_seed(27),
    );
    let is_over = AtomicBool::new(false);
    let bystander = |seed| {
        let (mut random, mut statements) = (fastrand::Rng::with_seed(seed), 0);
        while !is_over.load(Relaxed) {
            let sql = format!("SELECT pg_sleep({}) AS bystander", random.f64() * 1.5);
            shell.ok(&format!(
                "psql -U {lock_role} -d application_name= -c '{sql}'"
            ));
            statements += 1;
            std::thread::sleep(Duration::from_millis(random.u64(..800)));
        }
        statements
    };
    std::thread::scope(|threads| {
        let bystanders = [1, 2, 3, 4].map(|seed| threads.spawn(move || bystander(seed)));
        let jobs = threads.spawn(|| {
            let mut running = 0;
            for number in 0..count {
                // With short statements, the job often loses its backend to a client in the queue.
                let longest = if number % 4 == 0 { 0.3 } else { 1.0 };
                let statements: String = (0..30)
                    .map(|_| format!(" -c 'SELECT pg_sleep({}) AS job'", random.f64() * longest))
                    .collect();
                // It logs in and sends its statement when the job does, as under cron.
                let twin = shell.with("PGUSER", lock_role).start(&format!(
                    "until [ -e {number}.in ]; do sleep .002; done; psql -c 'SELECT pg_sleep(1.5) AS bystander'"
                ));
                let job = format!("sh -c 'echo >{number}.in; exec \"$@\"' - psql{statements}");
                let holder =
                    shell.start(&format!("{HIDDEN} pglock -U {lock_role} {} 1 {job}", lock_options(number)));
                server.await_file(&format!("{number}.in"));
                let next = server
                    .with("SQL", CHECK)
                    .start("pglock -q 1 psql -c \"$SQL\"");
                std::thread::sleep(Duration::from_millis(random.u64(..1000)));
                running += u32::from(server.sql(crate::support::statements::WORKING) != "0");
                holder.signal_monitor(SIGTERM);
                let said = holder.finish().never_says("may still run").stderr;
                assert_eq!(next.finish().status, 0, "cancellation {number}: {said}");
                twin.finish().exits(0);
            }
            running
        });
        let running = jobs.join();
        is_over.store(true, Relaxed);
        let statements: u32 = bystanders.into_iter().map(|it| it.join().unwrap()).sum();
        let running = running.unwrap();
        println!(
            "{count} cancellations, {running} of a running statement, beside {} others",
            statements + count as u32
        );
        assert!(running > 0);
    });
}

#[test]
#[ignore = "needs PgBouncer and namespaces"]
fn through_pgbouncer() {
    let server = Server::start();
    let pooler = Pooler::start(&server, "transaction", 3);
    let options = |number| {
        format!(
            "-p {} {}",
            server.port,
            if number % 2 == 0 {
                "--tag-sessions"
            } else {
                ""
            }
        )
    };
    cancel_jobs(&server, &pooler, "postgres", &options);
}

#[test]
#[ignore = "needs PgBouncer and namespaces"]
fn through_a_pgbouncer_whose_connections_cannot_be_seen() {
    let server = Server::start();
    let pooler = Pooler::over_socket(&server, 4);
    cancel_jobs(&server, &pooler, "postgres", &|number| {
        if number % 2 == 0 {
            "--tag-sessions"
        } else {
            ""
        }
        .into()
    });
}

#[test]
#[ignore = "needs namespaces"]
fn through_a_proxy() {
    let server = Server::start();
    let relay = Relay::to(server.port);
    cancel_jobs(&server, &server.over_tcp(relay.port), "postgres", &|_| {
        String::new()
    });
}

#[test]
#[ignore = "needs HAProxy and namespaces"]
fn through_haproxy_with_two_roles() {
    let server = Server::start();
    let proxy = Pooler::haproxy(&server);
    cancel_jobs(&server, &proxy, "odd", &|_| String::new());
}
