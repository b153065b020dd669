//! What a service gets and what systemd hears. scripts/test-package runs the units under a real
//! one.

use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixDatagram};

use crate::support::*;

/// The other end of `NOTIFY_SOCKET`.
struct Manager(UnixDatagram);

impl Manager {
    /// Returns the shell of a service with a watchdog, whose socket is a file.
    fn start(server: &Server) -> (Self, Shell) {
        let path = server.dir.join("notify");
        let shell = server
            .with("NOTIFY_SOCKET", path.display())
            .with("WATCHDOG_USEC", 300_000);
        (Self::at(&SocketAddr::from_pathname(path).unwrap()), shell)
    }

    fn at(address: &SocketAddr) -> Self {
        let socket = UnixDatagram::bind_addr(address).unwrap();
        socket.set_nonblocking(true).unwrap();
        Self(socket)
    }

    fn next(&self) -> Option<String> {
        let mut buffer = [0; 4096];
        let length = self.0.recv(&mut buffer).ok()?;
        Some(String::from_utf8(buffer[..length].into()).unwrap())
    }

    /// Everything up to and with the first message that has `text`.
    fn hear(&self, text: &str) -> String {
        let mut heard = String::new();
        until(text, || {
            heard.extend(self.next());
            heard.contains(text)
        });
        heard
    }
}

#[test]
fn the_command_gets_its_own_pid_where_systemd_named_pglock_at_each_start() {
    let server = Server::start();
    server.write(
        "daemon",
        "echo $$ $LISTEN_PID $WATCHDOG_PID $(cat /dev/fd/3) $LISTEN_PIDFDID >>log; exec gate job",
    );
    server.write("passed", "open");
    let variables = "LISTEN_PID=$$ LISTEN_FDS=1 LISTEN_PIDFDID=7 WATCHDOG_PID=$$";
    let _leader = server.start(&format!(
        "{variables} exec pglock --leader 1 sh daemon 3<passed"
    ));
    let first = server.await_file("job.in");
    server.revoke(1);
    until("the second start", || server.await_file("job.in") != first);
    let expected =
        [first, server.await_file("job.in")].map(|pid| format!("{pid} {pid} {pid} open\n"));
    assert_eq!(server.read("log"), expected.concat());

    let others = "LISTEN_PID=1 WATCHDOG_PID=1 pglock 2 printenv LISTEN_PID WATCHDOG_PID";
    assert_eq!(server.ok(others), "1\n1");
    server
        .run("pglock 2 printenv LISTEN_PID WATCHDOG_PID")
        .exits(1)
        .is_silent();
}

#[test]
#[ignore = "needs Python"]
fn a_follower_is_ready_and_feeds_the_watchdog_only_while_no_command_runs() {
    let server = Server::start();
    let (manager, service) = Manager::start(&server);
    let _holder = server.hold("sched", "first");
    let daemon = "import os, socket; socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)\
                  .sendto(b'STATUS=mine', os.environ['NOTIFY_SOCKET'].replace('@', chr(0))); os.execlp('gate', 'gate', 'job')";
    let follower = service.with("DAEMON", daemon).start(
        "WATCHDOG_PID=$$ exec pglock -q --ttl 12 --leader sched -- /usr/bin/python3 -c \"$DAEMON\"",
    );
    let heard = manager.hear("READY=1");
    assert!(
        heard.contains("STATUS=waiting: sched in postgres@"),
        "{heard}"
    );
    assert!(
        heard.contains("held by pglock gate@") && !heard.contains("EXTEND"),
        "{heard}"
    );
    for _ in 0..3 {
        manager.hear("WATCHDOG=1");
    }

    server.open("first");
    assert!(
        manager
            .hear("STATUS=mine")
            .contains("STATUS=locked sched\n")
    );
    throughout(seconds(1), "silence", || manager.next().is_none());
    assert_eq!(follower.stderr(), "");

    server.control("stop");
    assert!(
        manager
            .hear("STATUS=waiting for sched: ")
            .contains("WATCHDOG=1")
    );
}

#[test]
fn a_wait_for_the_periods_run_extends_the_start() {
    let server = Server::with_record();
    let (manager, service) = Manager::start(&server);
    let _running = server.hold("--once-per 1month 1", "job");
    let waiter = service.start("pglock --once-per 1month --retry 1 false");
    let heard = manager.hear("STATUS=waiting for this period's run of 1\n");
    assert!(heard.contains("EXTEND_TIMEOUT_USEC"), "{heard}");
    server.open("job");
    waiter.finish().exits(0).is_silent();
}

#[test]
fn a_plain_waiter_extends_its_start_and_is_never_ready() {
    let server = Server::start();
    let name = server.dir.display().to_string();
    let manager = Manager::at(&SocketAddr::from_abstract_name(&name).unwrap());
    // This watchdog is another process's.
    let service = server
        .with("NOTIFY_SOCKET", format!("@{name}"))
        .with("WATCHDOG_USEC", 300_000);
    let service = service.with("WATCHDOG_PID", 1).with("KEY", "a\nREADY=1");
    service.ok("pglock 1 true");
    assert_eq!(manager.next(), None);

    let _holder = service.without("NOTIFY_SOCKET").hold("\"$KEY\"", "first");
    let waiter = service.start("pglock -E0 \"$KEY\" true");
    let mut heard = manager.hear("EXTEND_TIMEOUT_USEC=90000000\n");
    heard += &manager.hear("EXTEND_TIMEOUT_USEC=90000000\n");
    server.open("first");
    heard += &manager.hear("STATUS=locked");
    waiter.finish().exits(0).is_silent();
    assert!(
        heard
            .lines()
            .all(|line| line.starts_with("STATUS=") || line.starts_with("EXTEND")),
        "{heard}"
    );
}

#[test]
fn a_manager_that_does_not_read_holds_nothing_up() {
    let server = Server::start();
    let (manager, service) = Manager::start(&server);
    let sender = || {
        let socket = UnixDatagram::unbound().unwrap();
        socket.set_nonblocking(true).unwrap();
        socket.send_to_addr(b"X=1", &manager.0.local_addr().unwrap())
    };
    while sender().is_ok() {}
    assert_eq!(service.ok("pglock 1 echo ran"), "ran");
}

#[test]
#[ignore = "needs Python"]
fn the_command_cannot_become_the_main_process_and_its_other_lines_arrive() {
    let server = Server::start();
    let (manager, service) = Manager::start(&server);
    let daemon = "import os, socket; s = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM); \
        s.connect(os.environ['NOTIFY_SOCKET'].replace('@', chr(0))); s.send(b'MAINPID=1'); \
        s.send(b'READY=1\\nMAINPID=%d\\nSTATUS=mine' % os.getpid())";
    service
        .with("DAEMON", daemon)
        .ok("pglock 1 /usr/bin/python3 -c \"$DAEMON\"");
    let heard = manager.hear("STATUS=mine");
    assert!(
        heard.ends_with("READY=1\nSTATUS=mine") && !heard.contains("MAINPID"),
        "{heard}"
    );
}

#[test]
fn the_watchdog_is_fed_while_the_command_is_paused() {
    let server = Server::start();
    let (manager, service) = Manager::start(&server);
    let relay = Relay::to(server.port);
    let holder = service.over_tcp(relay.port).hold("--ttl 12 1", "job");
    while manager.next().is_some() {}
    relay.set_silent(true);
    for _ in 0..5 {
        manager.hear("WATCHDOG=1");
    }
    relay.set_silent(false);
    holder.await_stderr("the job goes on");
    while manager.next().is_some() {}
    throughout(seconds(1), "silence", || manager.next().is_none());
}
