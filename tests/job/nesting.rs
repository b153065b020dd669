//! A pglock inside a pglock.

use crate::support::*;

#[test]
#[ignore = "needs PgBouncer"]
fn the_same_key_runs_at_once_past_any_waiter() {
    let server = Server::start();
    let pooler = Pooler::start(&server, "transaction", 4);
    for (shell, name) in [(&*server, "direct"), (&*pooler, "pooled")] {
        let inner = "pglock 2 env -u PGLOCK_KEY -u PGLOCK_BACKEND_PID pglock 1 pglock -s 1 printenv PGLOCK_BACKEND_PID";
        let outer = shell.start(&format!("pglock 1 -c 'gate {name}; {inner}'"));
        server.await_file(&format!("{name}.in"));
        let (backend, waiter) = (server.holders(1), server.queue("pglock 1 true"));
        server.open(name);
        assert_eq!(outer.finish().exits(0).stdout.trim_end(), backend);
        waiter.finish().exits(0);
    }
}

#[test]
fn exclusive_inside_shared_is_refused() {
    let server = Server::start();
    for outer in [
        "pglock -s 1",
        "pglock --slots 2 1",
        "pglock --hold -s 1;",
        "pglock 1 pglock -s 1",
    ] {
        server
            .run(&format!("{outer} pglock 1 touch ran; exit"))
            .exits(64)
            .says("holds it shared");
        server.await_no_pglock();
    }
    assert!(!server.has("ran"));
}

#[test]
fn only_descendants_in_the_same_database_are_let_in() {
    let server = Server::start();
    server.sql("CREATE DATABASE app");
    let _elsewhere = server.hold("-d app 1", "elsewhere");
    server.run("pglock 1 pglock -n -d app 1 true").exits(1);
    let _holder = server.hold("2", "job");
    assert!(
        server
            .with("PGLOCK_KEY", 2)
            .with("PGLOCK_BACKEND_PID", server.holders(2))
            .is_busy("2")
    );
}

#[test]
fn the_server_is_asked_whether_the_outer_one_still_holds_it() {
    let server = Server::start();
    let relay = Relay::to(server.port);
    let inner = format!("pglock -n -p {} 1 true; echo $? >status", server.port);
    let _outer = server
        .over_tcp(relay.port)
        .start(&format!("pglock 1 -c 'gate outer; {inner}'"));
    server.await_file("outer.in");
    relay.set_silent(true);
    server.revoke(1);
    let _other = server.session("SELECT pg_advisory_lock(1)");
    server.open("outer");
    assert_eq!(server.await_file("status"), "1");
}

#[test]
fn the_outer_lock_outlasts_a_nested_job_left_in_the_background() {
    let server = Server::start();
    for (outer, name) in [("pglock 1 sh job", "a"), ("pglock --hold 1; sh job", "b")] {
        server.write(
            "job",
            &format!("pglock 1 gate {name} & until [ -e {name}.in ]; do sleep .02; done"),
        );
        let _outer = server.start(&format!("{outer}; :"));
        server.await_file(&format!("{name}.in"));
        throughout(seconds(1), "the lock", || !server.holders(1).is_empty());
        server.open(name);
        server.await_no_pglock();
    }
}

#[test]
fn only_the_missing_keys_are_taken_and_slot_and_token_are_passed_on() {
    let server = Server::start();
    let count = "psql -Atc \"SELECT count(DISTINCT pid) FROM pg_locks WHERE objid IN (1, 2) AND classid = 0\"";
    assert_eq!(
        server.ok(&format!("pglock 1 pglock 2 --also 1 {count}")),
        "2"
    );
    let show = "printenv PGLOCK_SLOT PGLOCK_TOKEN";
    let both = server.ok(&format!(
        "pglock --slots 2 --fence 1 -c '{show}; pglock --slots 2 --fence 1 {show}'"
    ));
    assert!(
        matches!(both.lines().collect::<Vec<_>>()[..], ["1", outer, "1", inner] if outer == inner),
        "{both}"
    );
    assert_eq!(
        server.ok("pglock 1 pglock --slots 2 1 printenv PGLOCK_SLOT"),
        "1"
    );
}

#[test]
fn a_child_script_undoes_only_its_own_hold() {
    let server = Server::start();
    let held = "pglock --list 1 | grep -c held";
    let script = format!(
        "pglock --hold 1; pglock --hold 1; sh -c 'pglock --hold 1; pglock -u 1; :'; {held}; pglock -u 1; {held}; :"
    );
    assert_eq!(server.ok(&script), "1\n0");
    server.run("pglock 1 pglock -u 1").exits(64);
}

#[test]
fn the_slot_and_token_of_another_key_are_not_passed_on() {
    let server = Server::start();
    let variables =
        server.ok("pglock --fence --slots 2 1 pglock 2 env | grep ^PGLOCK_ | cut -d= -f1 | sort");
    assert_eq!(variables, "PGLOCK_BACKEND_PID\nPGLOCK_KEY");
}

#[test]
#[ignore = "needs PgBouncer"]
fn crossed_shared_nesting_passes_exclusive_waiters() {
    for pooled in [false, true] {
        let server = Server::start();
        let pooler = Pooler::start(&server, "transaction", 6);
        let shell: &Shell = if pooled { &pooler } else { &server };
        let readers = [("1", "2"), ("2", "1")].map(|(outer, inner)| {
            let reader = shell.start(&format!(
                "pglock -s {outer} -c 'gate {outer}; pglock -s {inner} true'"
            ));
            server.await_file(&format!("{outer}.in"));
            reader
        });
        let writers = ["1", "2"].map(|key| server.queue(&format!("pglock {key} true")));
        server.open("1");
        server.open("2");
        for process in readers.into_iter().chain(writers) {
            process.finish().exits(0);
        }
    }
}

#[test]
#[ignore = "needs namespaces"]
fn from_another_namespace_it_says_why_it_waits() {
    let server = Server::start();
    for flags in ["--pid --fork --mount-proc", "--net"] {
        let inner = format!("unshare --user --map-current-user {flags} pglock -q -w 1.5 1 true");
        server
            .run(&format!("pglock 1 {inner}"))
            .exits(1)
            .says("runs under that pglock but cannot reach it");
    }
    let script =
        "pglock --hold 1; unshare --user --map-current-user --net pglock -w 3 1 true; exit";
    server.run(script).exits(1).says("cannot reach it");
}

#[test]
fn it_works_behind_a_pooler_that_keeps_its_own_application_name() {
    let server = Server::start();
    // In the startup packet alone, and in whatever pglock sets later too.
    for packets in [1, usize::MAX] {
        let relay = Relay::to(server.port);
        relay.rename(packets);
        let shell = server.over_tcp(relay.port).with("PGSSLMODE", "disable");
        shell.ok("pglock --keepalive .05 1 -c 'sleep .2; pglock -n 1 true'");
    }
}

#[test]
fn a_nested_waiter_for_a_slot_sends_no_bad_statement_to_the_record() {
    let server = Server::with_record();
    let holder = server.hold("--slots 1 1", "job");
    let waiter = server.start("pglock -s 1 pglock --slots 1 1 true");
    waiter.await_stderr("waiting");
    server.open("job");
    holder.finish().exits(0);
    waiter.finish().exits(0);
    assert!(!server.log().contains("ERROR"), "{}", server.log());
}
