//! The commands in docs/recipes.md, taken from the page itself, do what it says.

use crate::support::*;

/// The page's one line that has `pglock` and ends with `job`, from `pglock` on. The job is made a
/// gate named after `$NAME`.
fn recipe(server: &Server, job: &str) -> String {
    let mut lines = include_str!("../docs/recipes.md")
        .lines()
        .filter(|line| line.ends_with(job) && line.contains("pglock "));
    let (Some(line), None) = (lines.next(), lines.next()) else {
        panic!("not one recipe for {job}")
    };
    server.write(
        job,
        "echo \"$NAME\" >>log; echo $PGLOCK_TOKEN >\"$NAME.token\"; exec gate \"$NAME\"",
    );
    server.ok(&format!("chmod +x {job}"));
    line[line.find("pglock ").unwrap()..].to_owned()
}

#[test]
fn cron_on_many_hosts_runs_once_and_silently() {
    let server = Server::start();
    let line = recipe(&server, "./report.sh");
    server.open("tick");
    let host = server.with("NAME", "tick");
    let earliest = host.start(&line);
    let job = server.await_file("tick.in");
    until("the job's end", || process::state(&job).is_none());
    for _late in 0..4 {
        host.run(&line).exits(0).is_silent();
    }
    earliest.signal(SIGTERM);
    earliest.finish().exits(0).is_silent();
    assert_eq!(server.read("log"), "tick\n");
}

#[test]
fn ci_migrations_take_turns_by_database_url() {
    let server = Server::start();
    let line = recipe(&server, "./migrate.sh");
    let url = format!("postgres://postgres@127.0.0.1:{}/postgres", server.port);
    let runner = server.without("PGHOST").without("PGPORT").with("DATABASE_URL", url);
    let first = runner.with("NAME", "first").start(&line);
    server.await_file("first.in");
    let second = server.queue_from(&runner.with("NAME", "second"), &line);
    first.signal(SIGTERM);
    server.open("second");
    second.finish().exits(0);
    assert_eq!(server.turns(), "first second");
}

#[test]
fn dumps_run_together_and_repack_runs_alone_with_migrations_out() {
    let server = Server::start();
    let [dump, repack] = ["./dump.sh", "./repack.sh"].map(|job| recipe(&server, job));
    let _dumps = ["a", "b"].map(|name| {
        (server.with("NAME", name).start(&dump), server.await_file(&format!("{name}.in")))
    });
    assert!(server.is_busy("@rails"));
    let _repack = server.queue_from(&server.with("NAME", "repack"), &repack);
    server.open("a");
    server.open("b");
    server.await_file("repack.in");
    assert!(server.is_busy("@rails") && server.is_busy("-s maintenance"));
}

#[test]
fn a_maintenance_window_drains_jobs_and_turns_new_ones_away() {
    let server = Server::start();
    let [job, window] = ["./import.sh", "./upgrade.sh"].map(|job| recipe(&server, job));
    let _running = server.with("NAME", "running").start(&job);
    server.await_file("running.in");
    let _window = server.queue_from(&server.with("NAME", "window"), &window);
    server.with("NAME", "new").run(&job).exits(0).is_silent();
    server.open("running");
    server.await_file("window.in");
    server.with("NAME", "new").run(&job).exits(0).is_silent();
    assert_eq!(server.turns(), "running window");
}

#[test]
fn a_pair_serialises_each_user_with_the_application() {
    let server = Server::start();
    let line = recipe(&server, "./export.sh");
    let application = server.session("BEGIN; SELECT pg_advisory_xact_lock(100, 42)");
    let same_user = server.with("NAME", "same").with("user_id", 42).start(&line);
    server.open("other");
    server.with("NAME", "other").with("user_id", 43).ok(&line);
    same_user.await_stderr("100,42 in postgres@");
    drop(application);
    server.await_file("same.in");
}

#[test]
fn a_follower_takes_over_with_a_higher_token_when_the_leader_is_told_to_stop() {
    let server = Server::start();
    let line = recipe(&server, "./scheduler");
    let leader = server.with("NAME", "old").start(&line);
    server.await_file("old.in");
    let _follower = server.queue_from(&server.with("NAME", "new"), &line);
    leader.signal(SIGTERM);
    leader.finish().dies_of(SIGTERM);
    let [old, new] =
        ["old.token", "new.token"].map(|file| server.await_file(file).parse::<i64>().unwrap());
    assert!(old < new);
}

#[test]
fn a_flock_path_serves_as_a_key() {
    let server = Server::start();
    let line = recipe(&server, "./sync.sh");
    let _first = server.with("NAME", "first").start(&line);
    server.await_file("first.in");
    server.run(&line).exits(1).says("/var/lock/sync in postgres@");
}

#[test]
fn a_restore_may_drop_the_database_that_the_settings_name() {
    let server = Server::start();
    let line = recipe(&server, "./restore.sh");
    server.sql("CREATE DATABASE stage");
    let restore = server.with("NAME", "job").with("PGDATABASE", "stage").start(&line);
    server.await_file("job.in");
    server.ok("dropdb -f stage && createdb stage");
    server.open("job");
    restore.finish().exits(0);
}

#[test]
fn the_other_recipes_are_accepted_and_take_their_lock() {
    let server = Server::start();
    for (job, key) in [("./vacuum.sh", "vacuum"), ("./backup.sh", "backup")] {
        let _holder = server.with("NAME", key).start(&recipe(&server, job));
        until("the lock", || server.run(&format!("pglock --check {key}")).status == 1);
    }
}
