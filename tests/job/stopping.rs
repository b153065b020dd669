//! Stopping a job depends on nothing that can be missing.

use std::io::Read;
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::net::UnixListener;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use nix::sys::signal::{Signal, killpg};
use nix::sys::socket::sockopt::PeerCredentials;
use nix::sys::socket::{
    AddressFamily, Backlog, SockFlag, SockType, UnixAddr, bind, connect, getsockopt, listen, socket,
};
use nix::unistd::Pid;

use crate::support::*;

const NEXT: &str = "pglock -q 1 -c 'echo B >>log; sleep .1'";
const JOB: &str = "--kill-after .2 -c 'stubborn A & setsid stubborn A & wait'";

fn control_address(pid: Pid) -> UnixAddr {
    let namespace = std::fs::read_link("/proc/self/ns/pid").unwrap();
    UnixAddr::new_abstract(format!("pglock {} {pid}.0", namespace.display()).as_bytes()).unwrap()
}

fn unix_socket() -> OwnedFd {
    socket(
        AddressFamily::Unix,
        SockType::Stream,
        SockFlag::SOCK_NONBLOCK | SockFlag::SOCK_CLOEXEC,
        None,
    )
    .unwrap()
}

#[test]
#[ignore = "needs namespaces"]
fn with_no_proc_the_whole_tree_is_still_stopped() {
    for strike_monitor in [false, true] {
        let server = Server::start();
        server.write("hide", "mount -t tmpfs none /proc && exec \"$@\"");
        let holder = server.start(&format!(
            "unshare --user --map-root-user --mount sh hide pglock 1 {JOB}"
        ));
        server.await_file("log");
        let next = server.queue(NEXT);
        if strike_monitor {
            holder.signal_monitor(SIGKILL)
        } else {
            holder.signal(SIGKILL)
        }
        next.finish().exits(0);
        until("no process left", || server.processes().is_empty());
        assert_eq!(server.turns(), "A B");
    }
}

#[test]
fn with_no_descriptor_to_spare_the_whole_tree_is_still_stopped() {
    let server = Server::start();
    let relay = Relay::to(server.port);
    let holder = server
        .over_tcp(relay.port)
        .start(&format!("pglock --ttl 3 1 {JOB}"));
    server.await_file("log");
    let next = server.queue(NEXT);
    server.ok(&format!(
        "prlimit --nofile=8 --pid {}",
        holder.monitor().unwrap()
    ));
    relay.set_silent(true);
    next.finish().exits(0);
    holder.finish().exits(75);
    assert_eq!(server.turns(), "A B");
}

#[test]
fn a_flood_of_connections_to_the_control_socket_delays_no_deadline() {
    let server = Server::start();
    let relay = Relay::to(server.port);
    let holder = server
        .over_tcp(relay.port)
        .start(&format!("pglock --ttl 4 1 {JOB}"));
    server.await_file("log");
    let next = server.queue(NEXT);
    let (address, is_over) = (
        control_address(holder.monitor().unwrap()),
        AtomicBool::new(false),
    );
    let began = std::time::Instant::now();
    std::thread::scope(|threads| {
        threads.spawn(|| {
            while !is_over.load(Relaxed) && began.elapsed() < seconds(20) {
                if connect(unix_socket().as_raw_fd(), &address).is_err() {
                    std::thread::sleep(seconds(1) / 1000);
                }
            }
        });
        relay.set_silent(true);
        next.finish().exits(0);
        is_over.store(true, Relaxed);
    });
    holder.finish().exits(75);
    assert_eq!(server.turns(), "A B");
}

#[test]
fn a_listener_on_the_scripts_name_hangs_neither_nesting_nor_unlock() {
    let server = Server::start();
    for (fills_backlog, name) in [(true, "full"), (false, "mute")] {
        let script = server.start(&format!(
            "gate {name}; pglock --hold 1 && pglock -n 1 true && pglock -u 1; exit"
        ));
        let (address, listener, client) =
            (control_address(script.pid()), unix_socket(), unix_socket());
        bind(listener.as_raw_fd(), &address).unwrap();
        listen(
            &listener,
            Backlog::new(if fills_backlog { 0 } else { 100 }).unwrap(),
        )
        .unwrap();
        connect(client.as_raw_fd(), &address).unwrap();
        server.open(name);
        script.finish().exits(0);
    }
}

#[test]
fn ctrl_z_stops_a_waiter_only_once_it_has_left_an_outer_holders_socket() {
    let server = Server::start();
    let _holder = server.hold("1", "job");
    let script = server.start("set -m; gate script; pglock --hold 1 & echo $! >waiter; gate end");
    let listener = unix_socket();
    bind(listener.as_raw_fd(), &control_address(script.pid())).unwrap();
    listen(&listener, Backlog::MAXCONN).unwrap();
    server.open("script");
    let waiter = server.await_file("waiter");
    // We send no greeting, so the waiter stays connected for a second.
    let (listener, mut accepted) = (UnixListener::from(listener), None);
    until("the waiter", || {
        accepted = listener.accept().ok();
        accepted.is_some()
    });
    let (mut stream, _) = accepted.unwrap();
    let monitor = getsockopt(&stream, PeerCredentials)
        .unwrap()
        .pid()
        .to_string();
    let group = Pid::from_raw(waiter.parse().unwrap());
    killpg(group, Signal::SIGTSTP).unwrap();
    until("the stop", || process::state(&monitor) == Some('T'));
    stream.set_nonblocking(true).unwrap();
    let read = stream.read(&mut [0]);
    killpg(group, SIGKILL).unwrap();
    assert_eq!(read.ok(), Some(0));
}
