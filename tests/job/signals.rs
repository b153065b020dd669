//! Which signal reaches whom, and when.

use crate::support::process::state;
use crate::support::*;

#[test]
fn term_between_two_terms_of_a_leader_ends_it() {
    let server = Server::start();
    let relay = Relay::to(server.port);
    let leader = server
        .over_tcp(relay.port)
        .start("pglock -v --leader --ttl 2 1 -c 'echo A >>log; gate job'");
    server.await_file("job.in");
    relay.set_silent(true);
    leader.await_stderr("stopped the job");
    leader.signal(SIGTERM);
    relay.set_silent(false);
    assert!([75, -15].contains(&leader.finish().status));
    assert_eq!(server.read("log"), "A\n");
}

#[test]
fn a_stopped_command_is_woken_for_a_signal_that_asks_it_to_end() {
    let server = Server::start();
    for tool in ["flock", "pglock"] {
        server
            .run(&format!("timeout 1 {tool} key -c 'kill -STOP $$'"))
            .exits(124);
    }
    for signal in [SIGTERM, SIGINT, SIGHUP] {
        let holder = server.start(&format!("pglock 1 -c 'echo $$ >{signal}; kill -STOP $$'"));
        let command = server.await_file(signal.as_str());
        until("the stop", || state(&command) == Some('T'));
        holder.signal(signal);
        holder.finish().dies_of(signal);
    }
}

/// With the parent stopped and the monitor in a group of its own, Ctrl-C stays pending until after
/// the command has started.
#[test]
#[ignore = "needs tmux"]
fn a_ctrl_c_from_just_before_the_start_reaches_the_command() {
    let server = Server::start();
    let terminal = Terminal::open(&server);
    let job = "echo $PPID >monitor; [ -e first.in ] || exec gate first; exec gate second";
    // The outer sh keeps bash from taking the stopped pglock's terminal away.
    terminal.enter(&format!(
        "sh -c 'trap : INT; pglock --leader --ttl 6 1 -c \"$0\"; echo status $?' '{job}'"
    ));
    server.await_file("first.in");
    let parent = server.ok(&format!(
        "cut -d' ' -f4 /proc/{}/stat",
        server.await_file("monitor")
    ));
    server.ok(&format!("kill -STOP {parent}"));
    server.control("stop");
    terminal.await_text("trying again");
    terminal.press("C-c");
    terminal.await_text("^C");
    server.control("start");
    server.await_file("second.in");
    server.ok(&format!("kill -CONT {parent}"));
    terminal.await_text("status 130");
}

#[test]
fn the_signals_that_daemons_use_are_forwarded() {
    let server = Server::start();
    let names = [
        "WINCH", "ALRM", "VTALRM", "PROF", "URG", "IO", "PWR", "RTMIN", "RTMIN+3", "RTMAX",
    ];
    let traps: String = names
        .iter()
        .map(|name| format!("trap 'echo {name} >>got' {name}; "))
        .collect();
    server.write("job", &format!("{traps} gate job & until wait; do :; done"));
    let holder = server.start("pglock 1 bash job");
    server.await_file("job.in");
    let mut expected = String::new();
    for name in names {
        server.ok(&format!(
            "kill -s {name} {} {}",
            holder.pid(),
            holder.monitor().unwrap()
        ));
        expected += &format!("{name}\n");
        until(name, || server.read("got") == expected);
    }
    let waiter = server.queue("pglock 1 true");
    waiter.signal(SIGWINCH);
    waiter.await_stderr("waiting");
    waiter.signal(SIGALRM);
    waiter.finish().dies_of(SIGALRM);
    server.open("job");
    holder.finish().exits(0);
}

#[test]
fn signal_chooses_what_the_whole_tree_gets() {
    let server = Server::start();
    server.write("member", "trap 'echo $1 >>got; exit 7' USR2; trap 'echo TERM >>got' TERM; echo >$1; while [ -e alive ]; do sleep .02; done");
    let job = "1 -c 'setsid sh member child & exec sh member command'";
    for (options, status) in [
        ("--signal usr2", 7),
        ("--signal SIGUSR2 --max-runtime 2", 124),
        ("--signal 12", 75),
    ] {
        server.ok("rm -f got child command");
        let holder = server.start(&format!("pglock {options} {job}"));
        server.await_file("child");
        server.await_file("command");
        match status {
            7 => holder.signal(SIGTERM),
            75 => server.revoke(1),
            _ => {}
        }
        holder.finish().exits(status);
        assert_eq!(server.ok("sort got"), "child\ncommand");
    }
    let deaf = server.start("pglock --signal WINCH --kill-after .2 1 stubborn A");
    server.await_file("log");
    deaf.signal(SIGTERM);
    deaf.finish().dies_of(SIGKILL);
    for name in ["0", "NOPE", "RTMIN+99", "65"] {
        server
            .run(&format!("pglock --signal {name} 1 true"))
            .exits(64)
            .says("a signal's name or number");
    }
}

#[test]
fn under_leader_a_reload_is_no_request_to_end() {
    let server = Server::start();
    server.write(
        "daemon",
        "trap 'echo >>reloads' HUP; echo >>starts; while [ -e alive ]; do sleep .02; done",
    );
    let leader = server.start("pglock --leader 1 sh daemon");
    server.await_file("starts");
    let mut follower = server.queue("pglock --leader 1 true");
    for signal in [SIGHUP, SIGUSR1, SIGUSR2] {
        follower.signal(signal);
    }
    leader.signal(SIGHUP);
    server.await_file("reloads");
    follower.await_stderr("waiting");
    assert!(follower.is_running());
    server.revoke(1);
    follower.finish().exits(0);
    until("the second start", || server.read("starts") == "\n\n");
}

#[test]
#[ignore = "needs tmux"]
fn a_terminals_hang_up_ends_leader_and_follower() {
    for through_shell in [false, true] {
        let server = Server::start();
        let _holder = server.hold("2", "other");
        let terminals = ["pglock --leader 1 gate job", "pglock --leader 2 true"].map(|line| {
            if !through_shell {
                return Terminal::running(&server.in_subdirectory(), line);
            }
            let terminal = Terminal::open(&server.in_subdirectory());
            terminal.enter(line);
            terminal
        });
        terminals[1].await_text("waiting");
        until("the leader", || !server.holders(1).is_empty());
        drop(terminals);
        server.await_sql(
            "SELECT count(*) FROM pg_stat_activity WHERE application_name LIKE 'pglock%'",
            1,
        );
    }
}

#[test]
fn cont_is_passed_on_and_ends_no_waiter() {
    let server = Server::start();
    let job = "trap 'echo idle >>log' USR2; trap 'echo busy >>log' CONT; gate job & while ! wait; do :; done";
    let holder = server.start(&format!("pglock --keepalive 20ms 1 bash -c \"{job}\""));
    server.await_file("job.in");
    let waiter = server.queue("pglock 1 true");
    waiter.signal(SIGCONT);
    holder.signal(SIGUSR2);
    until("USR2", || server.read("log") == "idle\n");
    holder.signal(SIGCONT);
    until("CONT", || server.read("log") == "idle\nbusy\n");
    server.open("job");
    holder.finish().exits(0);
    waiter.finish().exits(0);
    assert_eq!(server.read("log"), "idle\nbusy\n");
}

/// timeout(1) signals its child, and then its own process group.
#[test]
fn a_request_to_end_that_comes_twice_at_once_is_passed_on_once() {
    let server = Server::start();
    server.write(
        "job",
        "trap 'echo >>got' TERM; gate job & until wait; do :; done",
    );
    let holder = server.start("pglock 1 bash job");
    server.await_file("job.in");
    holder.signal(SIGTERM);
    std::thread::sleep(seconds(1) / 50);
    holder.signal_group(SIGTERM);
    server.await_file("got");
    throughout(seconds(1), "one TERM", || server.read("got") == "\n");
    holder.signal(SIGTERM);
    until("a later TERM", || server.read("got") == "\n\n");
}

#[test]
fn kill_is_always_told_of() {
    let server = Server::start();
    for (options, why) in [
        (
            "--kill-after .1",
            "it still ran 100ms after its stop signal",
        ),
        ("--signal KILL", "that is its --signal"),
    ] {
        let output = server.run(&format!(
            "pglock -q --max-runtime .5 {options} 1 stubborn A"
        ));
        let output = output
            .exits(124)
            .says(&format!("sent KILL to the job, because {why}"));
        assert_eq!(output.stderr.matches("KILL").count(), 1);
    }
    server
        .run("pglock --max-runtime .1 1 sleep 100")
        .exits(124)
        .never_says("KILL");
}
