//! The containers that a job is attached to. They descend from Docker's daemon, so only a client and
//! its connection show that one still runs.
//!
//! A wrapper or a broken pipe can end the client. So its connections are copied before each signal,
//! and shut down for writing once it no longer has them. The daemon then closes an idle one at once,
//! and an attached one when the container's process ends, unless a terminal is attached to its input.

use std::collections::{HashMap, HashSet};
use std::io::{self, IsTerminal};
use std::net::Shutdown;
use std::os::unix::net::UnixStream;
use std::sync::{Arc, Weak};
use std::time::Duration;

use nix::sys::signal::kill;
use nix::unistd::Pid;

use super::command_line::{DockerCommand, client_command, may_attach_input};
use super::flag::{self, ATTACHED, Flag, SIGNALLED};
use super::tree;
use super::wrappers::Wrappers;
use crate::sys::{self, Process};
use crate::time::Moment;

/// The time between looks grows from the first of these to the second. A client that was only just
/// starting makes its connection soon after the signal.
const PERIODS: [Duration; 2] = [Duration::from_millis(5), Duration::from_millis(100)];
/// How long a nested pglock gets to record its end and let go, once the container has ended.
const RELEASE_TIME: Duration = Duration::from_secs(3);
const DAEMON_SOCKETS: [&str; 2] = ["docker.sock", "podman.sock"];

#[derive(Default)]
pub struct Containers {
    clients: Vec<DockerClient>,
    /// Each lasts until its thread has read to the end, and has the ancestors of its client.
    streams: Vec<(Weak<UnixStream>, Vec<Pid>)>,
    searched_at: Option<Moment>,
    /// They are raised for each process above a client, to tell the other pglocks around it.
    flags: HashMap<Pid, Option<Flag>>,
    /// Whether one of those waits for a container of our job's. Its client may be gone by now.
    is_awaited_by_another: bool,
    existed_at: Option<Moment>,
}

struct DockerClient {
    process: Process,
    command: DockerCommand,
    ancestors: Vec<Pid>,
    /// Our copies of its connections, by inode.
    copies: HashMap<u64, UnixStream>,
    /// Whether a copy will tell when the container ends.
    is_followed: bool,
    /// Whether another process has had a signal, and so could end it.
    is_exposed: bool,
    has_had_signal: bool,
    /// It is raised if that came from us, so that a nested or an outer pglock sends no second.
    flag: Option<Flag>,
    wrappers: Wrappers,
}

impl Containers {
    /// Call it before a signal, with all of the job's processes.
    pub fn search(&mut self, job: &[Process]) {
        for &process in job {
            if self.command_of(process.pid).is_none()
                && let Some(command) = client_command(process.pid)
            {
                let ancestry = tree::ancestry(process.pid).skip(1);
                self.clients.push(DockerClient {
                    process,
                    command,
                    copies: HashMap::new(),
                    is_followed: false,
                    is_exposed: false,
                    has_had_signal: false,
                    flag: None,
                    wrappers: Wrappers::of(process, job),
                    ancestors: ancestry.map(|it| it.pid).collect(),
                });
            }
        }
        for client in &mut self.clients {
            client.copy_connections();
        }
        self.keep_flags();
        self.searched_at = Some(Moment::now());
    }

    pub fn command_of(&self, pid: Pid) -> Option<DockerCommand> {
        let client = self.clients.iter().find(|it| it.process.pid == pid);
        client.map(|it| it.command)
    }

    /// The client that should get `signal` in place of `command`, if the job is only it and its
    /// wrappers. They would pass the signal on twice, or end the client too soon.
    pub fn in_place_of(&self, command: Pid, job: &[Process], signal: i32) -> Option<Pid> {
        let is_all = |it: &&DockerClient| it.wrappers.are_rest_of(job);
        let client = self.clients.iter().find(is_all)?;
        let is_better = match client.command {
            DockerCommand::ProxiesSignals => true,
            DockerCommand::StopsContainers => [libc::SIGINT, libc::SIGTERM].contains(&signal),
            // `docker compose exec` fares as `docker exec` does.
            DockerCommand::OnlyAttaches => self.command_of(command).is_some(),
            DockerCommand::RunsPlugin => false,
        };
        (is_better && kill(client.process.pid, None).is_ok()).then_some(client.process.pid)
    }

    /// Whether it would repeat a signal that a client has had, and cut its container's clean-up short.
    pub fn would_repeat_signal(&self, pid: Pid) -> bool {
        let mut signalled = self.clients.iter().filter(|it| it.has_had_signal);
        signalled.any(|it| it.wrappers.include(pid))
    }

    /// Call it when any other process of the job gets a signal.
    pub fn expose(&mut self) {
        for client in &mut self.clients {
            client.is_exposed = true;
        }
    }

    /// The clients that would pass a signal of ours on.
    pub fn proxies(&self) -> impl Iterator<Item = (Pid, DockerCommand)> {
        use DockerCommand::{ProxiesSignals, StopsContainers};
        let clients = self.clients.iter().map(|it| (it.process.pid, it.command));
        clients.filter(|&(pid, command)| {
            [ProxiesSignals, StopsContainers].contains(&command) && kill(pid, None).is_ok()
        })
    }

    /// Sends it to those that have not had it, and returns them all. The rest of the job has to be frozen.
    pub fn signal_proxies(&mut self, signal: i32) -> Vec<Pid> {
        let proxies: Vec<Pid> = self.proxies().map(|(pid, _)| pid).collect();
        for client in &mut self.clients {
            if proxies.contains(&client.process.pid) && !client.has_had_signal {
                client.signal(signal, true);
                client.is_exposed = false;
            }
        }
        proxies
    }

    pub fn signal(&mut self, pid: Pid, signal: i32, stop_signal: i32) {
        if let Some(client) = self.clients.iter_mut().find(|it| it.process.pid == pid) {
            client.signal(signal, signal == stop_signal);
        }
    }

    pub fn exist(&self) -> bool {
        !self.clients.is_empty() || !self.streams.is_empty() || self.is_awaited_by_another
    }

    /// Whether a nested pglock may be waiting for a container, or letting go of its key after one.
    pub fn concern_nested_pglocks(&self) -> bool {
        self.exist()
            || self
                .existed_at
                .is_some_and(|at| at.elapsed() < RELEASE_TIME)
    }

    /// `covered` is the process whose descendants are the job.
    pub fn ask_others_about(&mut self, covered: Pid) {
        self.is_awaited_by_another = flag::is_raised(covered, ATTACHED);
    }

    fn keep_flags(&mut self) {
        let mut wanted = HashSet::<Pid>::new();
        wanted.extend(self.clients.iter().flat_map(|it| &it.ancestors));
        wanted.extend(self.streams.iter().flat_map(|(_, ancestors)| ancestors));
        self.flags.retain(|pid, _| wanted.contains(pid));
        for pid in wanted {
            flag::keep_raised(self.flags.entry(pid).or_default(), pid, ATTACHED);
        }
    }

    /// When to call [`Self::poll`].
    pub fn due(&self) -> Option<Moment> {
        let period = self.searched_at.map_or(PERIODS[1], |at| at.elapsed() / 20);
        self.exist()
            .then(|| Moment::after(period.clamp(PERIODS[0], PERIODS[1])))
    }

    /// Returns whether a client has ended whose container we cannot follow.
    pub fn poll(&mut self) -> bool {
        if self.exist() {
            self.existed_at = Some(Moment::now());
        }
        self.streams.retain(|(stream, _)| stream.strong_count() > 0);
        let mut has_lost_track = false;
        for mut client in std::mem::take(&mut self.clients) {
            let is_running = client.process.is_running();
            let open = if is_running {
                client.copy_connections();
                sys::process_sockets(client.process.pid)
            } else {
                Some(Vec::new())
            };
            let is_closed = |inode: &u64| open.as_ref().is_some_and(|it| !it.contains(inode));
            for (_, copy) in client.copies.extract_if(|inode, _| is_closed(inode)) {
                match read_to_end(copy) {
                    Ok(stream) => self.streams.push((stream, client.ancestors.clone())),
                    Err(_) => has_lost_track = true,
                }
            }
            if is_running {
                self.clients.push(client);
            } else if client.command != DockerCommand::RunsPlugin {
                has_lost_track |= client.is_exposed && !client.is_followed;
            }
        }
        self.keep_flags();
        has_lost_track
    }
}

impl Drop for Containers {
    /// A leader's process goes on, and its threads must not.
    fn drop(&mut self) {
        for stream in self.streams.iter().filter_map(|(it, _)| it.upgrade()) {
            let _ = stream.shutdown(Shutdown::Both);
        }
    }
}

impl DockerClient {
    fn signal(&mut self, signal: i32, is_stop_signal: bool) {
        let pid = self.process.pid;
        self.has_had_signal |= is_stop_signal;
        if self.flag.is_none() && flag::is_raised(pid, SIGNALLED) {
            return;
        }
        if is_stop_signal && self.flag.is_none() {
            self.flag = Flag::raise(pid, SIGNALLED);
        }
        sys::kill(pid, signal);
    }

    fn copy_connections(&mut self) {
        let pid = self.process.pid;
        for (descriptor, inode) in sys::socket_descriptors(pid).unwrap_or_default() {
            if !self.copies.contains_key(&inode)
                && let Some(copy) = sys::copy_descriptor(pid, descriptor).map(UnixStream::from)
                && leads_to_daemon(&copy)
            {
                self.copies.insert(inode, copy);
                let is_at_terminal =
                    sys::copy_descriptor(pid, 0).is_some_and(|it| it.is_terminal());
                self.is_followed =
                    !is_at_terminal || !may_attach_input(&sys::arguments(pid).unwrap_or_default());
            }
        }
    }
}

fn leads_to_daemon(socket: &UnixStream) -> bool {
    let Ok(peer) = socket.peer_addr() else {
        return false;
    };
    peer.as_pathname()
        .is_some_and(|path| DAEMON_SOCKETS.iter().any(|name| path.ends_with(name)))
}

/// What arrives is discarded, so that the container does not block on its output.
fn read_to_end(copy: UnixStream) -> io::Result<Weak<UnixStream>> {
    copy.set_nonblocking(false)?;
    copy.shutdown(Shutdown::Write)?;
    let stream = Arc::new(copy);
    let weak = Arc::downgrade(&stream);
    sys::spawn_thread("container", move || {
        let _ = io::copy(&mut &*stream, &mut io::sink());
    })?;
    Ok(weak)
}
