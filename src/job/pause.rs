//! Keeping a job paused.

use std::time::Duration;

use nix::unistd::Pid;

use super::command_line::client_command;
use super::flag::{self, Flag, PAUSED};
use super::processes::{Processes, Purpose};
use super::programs::Program;
use super::stopped::REPEAT_PERIOD;
use crate::sys::{self, Process};
use crate::time::Moment;

pub struct Pause {
    flag: Option<Flag>,
    repeated_at: Moment,
    /// How long the last round of STOP took. A big job gets them less often.
    cost: Duration,
    /// The replication clients, each with the connections to the server that it had at the start.
    replication: Vec<(Process, Vec<u64>)>,
}

impl Pause {
    /// Returns it with the programs that the job runs. `ports` are where the lock's server is found.
    pub fn begin(
        job: &mut Processes,
        ports: &[u16],
        until: Option<Moment>,
    ) -> (Self, Vec<Program>) {
        let began = Moment::now();
        let flag = Flag::raise(job.covered(), PAUSED);
        job.freeze(Purpose::Pause, until);
        let cost = began.elapsed();
        let (mut programs, mut replication) = (Vec::new(), Vec::new());
        for process in job.list(until) {
            let program = Program::of(process.pid);
            if program == Program::ReplicationClient {
                replication.push((process, connections(process.pid, ports)));
            }
            if program != Program::Docker || client_command(process.pid).is_some() {
                programs.push(program);
            }
        }
        let pause = Self {
            flag,
            repeated_at: Moment::now(),
            cost,
            replication,
        };
        (pause, programs)
    }

    pub fn due(&self) -> Moment {
        self.repeated_at + REPEAT_PERIOD.max(10 * self.cost)
    }

    /// `fg` continues a job, and no process can prevent that. So STOP is repeated, early if the
    /// monitor has been woken.
    ///
    /// A fast shutdown waits until each replication client has confirmed the last of the WAL. With
    /// `spares_replication`, such a client runs for as long as it keeps a connection that it had.
    pub fn repeat(&mut self, job: &mut Processes, spares_replication: bool, until: Option<Moment>) {
        if self.repeated_at.elapsed() < 2 * self.cost {
            return;
        }
        let began = Moment::now();
        flag::keep_raised(&mut self.flag, job.covered(), PAUSED);
        self.replication.retain(|(process, had)| {
            let open = sys::process_sockets(process.pid).unwrap_or_default();
            had.iter().any(|inode| open.contains(inode))
        });
        let mut running = Vec::new();
        if spares_replication {
            running.extend(self.replication.iter().map(|(process, _)| process.pid));
        }
        job.stopped.let_run(running);
        job.freeze(Purpose::Pause, until);
        self.repeated_at = Moment::now();
        self.cost = self.repeated_at.since(began);
    }
}

/// The inodes of the process's connections to any of these ports.
fn connections(pid: Pid, ports: &[u16]) -> Vec<u64> {
    let tcp = sys::tcp_sockets().unwrap_or_default();
    let unix = sys::unix_sockets().unwrap_or_default();
    let port_of = |inode: u64| match unix.get(&inode) {
        Some(socket) => sys::postgres_port(&unix.get(&socket.peer_inode)?.name),
        None => Some(tcp.iter().find(|it| it.inode == inode)?.peer.port()),
    };
    let mut inodes = sys::process_sockets(pid).unwrap_or_default();
    inodes.retain(|&inode| port_of(inode).is_some_and(|port| ports.contains(&port)));
    inodes
}
