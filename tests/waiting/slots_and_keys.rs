//! Several holders of one key with `--slots`, and several keys for one holder with `--also`.

use crate::support::*;

#[test]
#[ignore = "needs PgBouncer"]
fn slots_admit_n_and_exclude_a_plain_holder() {
    for pooled in [false, true] {
        let server = Server::start();
        let pooler = Pooler::start(&server, "transaction", 6);
        let shell: &Shell = if pooled { &pooler } else { &server };
        let worker = |name| {
            shell.start(&format!(
                "pglock --slots 2 1 -c 'echo $PGLOCK_SLOT >{name}.slot; gate {name}'"
            ))
        };
        let exclusive = shell.hold("1", "exclusive");
        assert!(shell.is_busy("--slots 2 1"));
        let _first = worker("a");
        server.open("exclusive");
        exclusive.finish().exits(0);
        assert_eq!(server.await_file("a.slot"), "1");
        let _second = worker("b");
        assert_eq!(server.await_file("b.slot"), "2");
        shell
            .run("pglock -n --slots 2 1 true")
            .exits(1)
            .says("every slot is held");
        assert!(shell.is_busy("1") && !shell.is_busy("-s 1") && !shell.is_busy("--slots 3 1"));
        let third = worker("c");
        third.await_stderr("waiting");
        server.open("b");
        assert_eq!(server.await_file("c.slot"), "2");
    }
}

#[test]
fn a_crowd_never_shares_a_slot() {
    let server = Server::start();
    let job = "pglock -q --slots 3 1 -c 'mkdir slot$PGLOCK_SLOT && sleep .05 && rmdir slot$PGLOCK_SLOT && echo $PGLOCK_SLOT >>log'";
    let crowd: Vec<_> = (0..15).map(|_| server.start(job)).collect();
    for worker in crowd {
        worker.finish().exits(0);
    }
    assert!(
        server
            .read("log")
            .lines()
            .all(|slot| ["1", "2", "3"].contains(&slot))
    );
}

#[test]
fn also_takes_every_key_on_one_connection() {
    let server = Server::start();
    let _holder = server.hold("1 --also 2 --also 0x1 --also 3,4 --also name", "job");
    assert!(
        ["1", "2", "3,4", "name"]
            .iter()
            .all(|key| server.is_busy(key))
    );
    assert_eq!(
        server.sql("SELECT count(DISTINCT pid) FROM pg_locks WHERE locktype = 'advisory'"),
        "1"
    );
}

#[test]
#[ignore = "needs PgBouncer"]
fn no_key_is_kept_while_another_is_busy() {
    let server = Server::start();
    let pooler = Pooler::start(&server, "transaction", 3);
    let _holder = server.hold("2", "job");
    for shell in [&*server, &*pooler] {
        for options in ["-n", "-w .3", "-n --xact"] {
            shell
                .run(&format!("pglock {options} 1 --also 2 --also 3 true"))
                .exits(1)
                .says("2 in postgres@");
            assert_eq!(server.advisory_locks(), 1);
        }
    }
    let waiter = server.queue("pglock 1 --also 2 true");
    assert!(!server.is_busy("1"));
    server.ok("pglock -q 1 true");
    server.open("job");
    waiter.finish().exits(0);
}

#[test]
#[ignore = "needs PgBouncer"]
fn opposite_orders_never_deadlock() {
    let server = Server::start();
    let pooler = Pooler::start(&server, "transaction", 4);
    let job = "-c 'mkdir inside && sleep .01 && rmdir inside'";
    let contenders: Vec<_> = [(&*server, ""), (&*server, "--server-queue"), (&*pooler, "")]
        .into_iter()
        .flat_map(|(shell, options)| {
            let repeat = |keys| {
                shell.start(&format!(
                    "for i in 1 2 3 4 5; do pglock -q {options} {keys} {job} || exit; done"
                ))
            };
            ["1 --also 2", "2 --also 1"].map(repeat)
        })
        .collect();
    for contender in contenders {
        contender.finish().exits(0);
    }
    assert!(!server.log().contains("deadlock"));
}

#[test]
#[ignore = "needs PgBouncer"]
fn a_waiter_that_needs_a_busy_key_does_not_keep_others_from_free_slots() {
    let server = Server::start();
    let pooler = Pooler::start(&server, "transaction", 3);
    let _holders = [
        server.hold("--slots 3 1", "slot"),
        server.hold("2", "other"),
    ];
    let _first = server.queue("pglock --slots 3 1 --also 2 true");
    for shell in [&*server, &*pooler] {
        shell.ok("pglock -q -w 20 --slots 3 1 true && pglock -n --slots 3 1 true");
    }
}
