//! Commits that wait for a synchronous standby.

use crate::support::*;

const WAITING: &str = "SELECT count(*) FROM pg_stat_activity WHERE wait_event = 'SyncRep'";

fn with_standby() -> (Server, Server) {
    let primary = Server::with_settings("synchronous_standby_names = '*'");
    let standby = primary.standby();
    primary.ok("pglock --init");
    (primary, standby)
}

#[test]
#[ignore = "needs PgBouncer"]
fn twelve_once_jobs_get_through_a_pool_of_five() {
    let (primary, _standby) = with_standby();
    let pooler = Pooler::start(&primary, "transaction", 5);
    let start = |key| pooler.start(&format!("pglock --fence --once a {key} sleep 1"));
    for job in (0..12).map(start).collect::<Vec<_>>() {
        job.finish().exits(0).never_says("cannot");
    }
    assert_eq!(
        primary.sql("SELECT count(*) FROM pglock.runs WHERE status = 0"),
        "12"
    );
}

#[test]
fn an_end_is_recorded_during_a_smart_shutdown() {
    let (primary, _standby) = with_standby();
    let holder = primary.hold("--once a 1", "job");
    primary.as_owner("pg_ctl stop -m smart -W -D data");
    until("the shutdown", || primary.log().contains("smart shutdown"));
    primary.open("job");
    holder.finish().exits(0).is_silent();
    until("the end of the server", || {
        !primary.has("data/postmaster.pid")
    });
    primary.control("start");
    primary.ok("pglock --once a 1 false");
}

#[test]
fn a_cancelled_wait_is_no_confirmation() {
    let (primary, standby) = with_standby();
    primary.sql("ALTER ROLE postgres SET client_min_messages = error");
    let holder = primary.hold("--once a 2", "job");
    standby.control("stop");
    let cancel = || {
        primary.await_sql(WAITING, 1);
        primary.cancel(WAITING);
    };
    for options in ["--once a", "--fence"] {
        let run = primary.start(&format!("pglock {options} 1 touch ran"));
        cancel();
        run.finish()
            .exits(69)
            .says("no synchronous standby confirmed it");
    }
    assert!(!primary.has("ran"));
    primary.open("job");
    cancel();
    holder
        .finish()
        .exits(0)
        .says("no synchronous standby confirmed it");

    standby.control("start");
    primary.ok("pglock --once a 2 false && pglock --once a 1 touch ran");
    assert!(primary.has("ran"));
}

#[test]
#[ignore = "needs PgBouncer"]
fn a_wait_is_cancelled_even_if_it_fills_the_pool() {
    let (primary, standby) = with_standby();
    let pooler = Pooler::start(&primary, "transaction", 1);
    standby.control("stop");
    let run = pooler.start("pglock --ttl 2 --once a 1 touch ran");
    primary.await_sql(WAITING, 1);
    let first = primary.holders(1);
    until("the key to be freed", || primary.holders(1) != first);
    standby.control("start");
    run.finish().exits(0);
    assert!(primary.has("ran"));
}
