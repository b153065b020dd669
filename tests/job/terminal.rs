//! Commands behave at a terminal as they do without pglock.

use crate::support::process::state;
use crate::support::*;

#[test]
#[ignore = "needs tmux"]
fn psql_survives_ctrl_c_and_ctrl_z_with_the_lock_held() {
    let server = Server::start();
    let terminal = Terminal::open(&server);
    terminal.enter("pglock --ttl 3 1 psql");
    terminal.await_text("postgres=#");
    let holder = server.holders(1);
    terminal.enter("SELECT pg_sleep(100) \\g");
    server.await_sql(
        "SELECT count(*) FROM pg_stat_activity WHERE wait_event = 'PgSleep'",
        1,
    );
    terminal.press("C-c");
    terminal.await_text("canceling statement");
    terminal.press("C-z");
    terminal.await_text("Stopped");
    throughout(seconds(4), "the same holder", || {
        server.holders(1) == holder
    });
    terminal.enter("fg; echo status $?");
    until("fg", || {
        terminal.screen().matches("pglock --ttl 3 1 psql").count() == 3
    });
    terminal.enter("SELECT 6 * 7 * 1000 \\g");
    terminal.await_text("42000");
    terminal.enter("\\q");
    terminal.await_text("status 0");
    assert_eq!(server.advisory_locks(), 0);
}

#[test]
#[ignore = "needs tmux"]
fn ctrl_c_arrives_once_and_then_descendants_are_stopped() {
    let server = Server::start();
    server.write(
        "job",
        "trap 'echo >>got' INT; setsid stubborn A & until [ -e job.go ]; do sleep .02; done",
    );
    let terminal = Terminal::open(&server);
    terminal.enter("pglock --kill-after .2 1 bash job; echo status $?");
    server.await_file("log");
    terminal.press("C-c");
    server.await_file("got");
    throughout(seconds(1), "one INT", || server.read("got") == "\n");
    server.open("job");
    terminal.await_text("status 0");
    until("no descendant", || {
        !server
            .processes()
            .iter()
            .any(|process| process.contains("stubborn"))
    });
}

#[test]
#[ignore = "needs tmux"]
fn a_pager_in_the_same_pipeline_keeps_the_keyboard() {
    let server = Server::start();
    let terminal = Terminal::open(&server);
    terminal.enter("pglock 1 gate job | { read -r key </dev/tty; echo \"pressed $key\"; }");
    server.await_file("job.in");
    terminal.enter("q");
    terminal.await_text("pressed q");
}

#[test]
#[ignore = "needs tmux"]
fn closing_the_terminal_stops_the_job() {
    let server = Server::start();
    let terminal = Terminal::running(
        &server,
        "pglock --kill-after .2 1 -c 'stubborn A & gate job'",
    );
    let job = server.await_file("job.in");
    server.await_file("log");
    drop(terminal);
    server.ok("pglock -q 1 -c 'echo B >>log; sleep .1'");
    assert_eq!((server.turns().as_str(), state(&job)), ("A B", None));
}

#[test]
#[ignore = "needs tmux"]
fn the_live_line_shows_the_wait_and_clears_itself() {
    let server = Server::start();
    let _holder = server.hold("1", "job");
    let _first = server.queue("pglock 1 true");
    let terminal = Terminal::open(&server);
    terminal.enter("pglock 1 expr 6 \\* 7000");
    terminal.await_text(", #2 in line: held by pglock gate@");
    let first_seen = terminal.screen();
    until("the clock to move", || terminal.screen() != first_seen);
    assert_eq!(terminal.screen().matches("waiting").count(), 1);
    server.open("job");
    terminal.await_text("\n42000");
    assert!(!terminal.screen().contains("waiting"));
}

#[test]
#[ignore = "needs tmux"]
fn an_interactive_shell_is_told_of_a_lost_hold_and_lives() {
    let server = Server::start();
    let terminal = Terminal::open(&server);
    terminal.enter("pglock --hold --kill-after 0 1 && echo status $?");
    terminal.await_text("status 0");
    server.revoke(1);
    terminal.await_text("this shell no longer holds it");
    terminal.enter("expr 6 \\* 7000");
    terminal.await_text("42000");
}

#[test]
#[ignore = "needs tmux"]
fn the_list_fits_the_terminal() {
    let server = Server::start();
    let _holder = server.hold("nightly-report -m \"$(printf 'word %.0s' {1..50})\"", "job");
    let terminal = Terminal::open(&server);
    terminal.enter("pglock --list");
    terminal.await_text("nightly-report exclusive held");
    assert!(
        terminal
            .screen()
            .lines()
            .all(|line| line.trim_end().chars().count() <= 80)
    );
}

#[test]
#[ignore = "needs tmux"]
fn a_suspended_hold_hangs_no_other_pglock_in_the_shell() {
    let server = Server::start();
    let _holder = server.hold("31", "job");
    let terminal = Terminal::open(&server);
    terminal.enter("pglock --hold 33; pglock --hold 31");
    terminal.await_text("waiting");
    terminal.press("C-z");
    terminal.await_text("Stopped");
    terminal.enter("pglock -nq 31 true; echo -n status $?; pglock -u 33; echo ' and' $?");
    terminal.await_text("status 1 and 0");
}
