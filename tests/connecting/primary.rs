//! A lock counts only on a PostgreSQL primary, whatever stands in between.

use crate::support::*;

#[test]
#[ignore = "needs PgBouncer"]
fn a_pooled_waiter_that_lands_on_a_standby_does_not_start() {
    let primary = Server::start();
    let standby = primary.standby();
    let pooler = Pooler::start(&primary, "transaction", 3);
    let _holder = primary.hold("1", "job");
    let waiter = pooler.start("pglock 1 touch ran");
    waiter.await_stderr("waiting");
    let point_at = |from: &Server, to: &Server| {
        let file = format!("{}.ini", pooler.port);
        primary.write(
            &file,
            &primary
                .read(&file)
                .replace(&format!("={}", from.port), &format!("={}", to.port)),
        );
        pooler.ok("psql -d pgbouncer -c RELOAD");
    };
    point_at(&primary, &standby);
    waiter.await_stderr("is a standby");
    throughout(seconds(1), "no start", || !primary.has("ran"));
    assert_eq!(standby.advisory_locks(), 0);
    point_at(&standby, &primary);
    primary.open("job");
    waiter.finish().exits(0);
}

#[test]
#[ignore = "needs Pgpool-II"]
fn through_pgpool_the_lock_is_on_the_primary_and_excludes() {
    let primary = Server::start();
    let standby = primary.standby();
    for settings in ["", "write_function_list = 'nextval,setval'"] {
        let pgpool = Pooler::pgpool(&primary, &standby, settings);
        for options in [
            "",
            "--xact",
            "--fence",
            "--slots 1",
            "--server-queue",
            "--tag-sessions",
        ] {
            primary.ok("rm -f job.in job.go");
            let holder = pgpool.hold(&format!("--keepalive .05 {options} 1"), "job");
            assert!(primary.is_busy("1") && pgpool.is_busy("1"), "{options}");
            let waiter = primary.queue_from(&pgpool, &format!("pglock -q {options} 1 touch ran"));
            throughout(seconds(1) / 2, "no start", || {
                !primary.has("ran") && standby.advisory_locks() == 0
            });
            assert!(pgpool.ok("pglock --list 1").contains("waiting"));
            primary.open("job");
            assert!(!holder.finish().exits(0).stderr.contains("lost"));
            waiter.finish().exits(0).is_silent();
            primary.ok("rm ran");
            assert_eq!(primary.advisory_locks(), 0);
        }
    }
}

#[test]
fn servers_whose_advisory_locks_may_do_nothing_are_refused() {
    for (product, name) in [
        (
            "CockroachDB CCL v25.2.0 (x86_64-pc-linux-gnu)",
            "CockroachDB",
        ),
        (
            "PostgreSQL 8.0.2 on i686-pc-linux-gnu, Redshift 1.0.77467",
            "Redshift",
        ),
        (
            "PostgreSQL 15.12-YB-2025.1.0.0-b0 on x86_64-pc-linux-gnu",
            "YugabyteDB",
        ),
        ("SomeDB 1.0", "not PostgreSQL"),
    ] {
        for rejects_our_settings in [false, true] {
            let impostor = Impostor::start(move |query| {
                (!rejects_our_settings || !query.contains("SET"))
                    .then(|| Impostor::startup(product, "150000"))
            });
            let shell = impostor.shell();
            shell
                .run("pglock --leader 1 touch ran")
                .exits(69)
                .says(&format!("it is {name}, whose advisory locks"));
            assert!(!shell.has("ran"));
        }
    }
}
