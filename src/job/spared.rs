//! The processes that get none of a job's signals: those that pglock needs in order to reach its
//! server, though the job may have started them, and those that it had before the job.

use std::fs;
use std::path::{Path, PathBuf};

use nix::unistd::{Pid, getpgid, getsid};

use super::programs::Program;
use crate::sys::{self, Process};

/// Each is spared together with its descendants.
#[derive(Clone, Default, PartialEq, Eq)]
pub struct Spared {
    pub server: Option<OwnServer>,
    /// What a script under `--hold` has started for the lock's connection to go through.
    pub tunnel: Option<Process>,
    /// Paused between its stop and its start, pg_ctl would leave the server down.
    pub includes_pg_ctl: bool,
    /// If pglock had children before the job, such as the logger in `pglock … 2> >(logger)`, those
    /// that /proc shows.
    pub inherited: Option<Vec<Process>>,
}

/// The lock's server, where that runs on this host.
#[derive(Clone, PartialEq, Eq)]
pub struct OwnServer {
    /// It is known by this after a restart too. It is empty if we may not look.
    pub data_directory: PathBuf,
    /// As of the lock's latest connection.
    pub postmaster: Pid,
}

impl OwnServer {
    pub fn find(backend: i32) -> Option<Self> {
        let backend = Pid::from_raw(backend);
        if Program::of(backend) != Program::Postgres {
            return None;
        }
        Some(Self {
            data_directory: working_directory(backend).unwrap_or_default(),
            postmaster: sys::process(backend)?.parent,
        })
    }

    /// For a process that has the server's name, which any script can have.
    fn includes(&self, pid: Pid) -> bool {
        if let Some(postmaster) = postmaster_in(&self.data_directory) {
            return postmaster == pid;
        }
        // Another server works in its own data directory.
        if working_directory(pid).and_then(|it| postmaster_in(&it)) == Some(pid) {
            return false;
        }
        // It has only just started, or we may not look. A server's program lies beside pg_ctl.
        let arguments = sys::arguments(pid).unwrap_or_default();
        arguments.first().map(Path::new).is_some_and(|program| {
            program.ends_with("postgres") && program.with_file_name("pg_ctl").exists()
        })
    }
}

impl Spared {
    pub fn includes(&self, pid: Pid) -> bool {
        let mut known = self.tunnel.iter().chain(self.inherited.iter().flatten());
        if known.any(|it| it.pid == pid && it.is(Process::find(pid))) {
            return true;
        }
        let Some(server) = &self.server else {
            return false;
        };
        match Program::of(pid) {
            Program::PgCtl => self.includes_pg_ctl,
            Program::Shell | Program::Postgres
                if self.includes_pg_ctl && is_starting_server(pid) =>
            {
                true
            }
            Program::Postgres => server.includes(pid),
            _ => false,
        }
    }

    /// For when the script has been stopped, and the lock is free.
    pub fn end_tunnel(&self) {
        if let Some(tunnel) = self.tunnel
            && tunnel.is_running()
        {
            sys::kill(tunnel.pid, libc::SIGTERM);
        }
    }

    /// pg_ctl gives a server a session of its own, but `postgres &` leaves it in the job's group.
    pub fn has_member_in(&self, group: Pid) -> bool {
        self.server
            .as_ref()
            .is_some_and(|server| getpgid(Some(server.postmaster)) == Ok(group))
    }
}

/// pg_ctl starts a server by `sh -c 'exec "…/postgres" …'` in a new session, and with `-W` exits at
/// once. A process shows no arguments in the middle of an exec.
fn is_starting_server(pid: Pid) -> bool {
    getsid(Some(pid)) == Ok(pid)
        && match sys::arguments(pid).as_deref() {
            Some([]) => true,
            Some([_, _, line]) => line.starts_with("exec \"") && line.contains("/postgres\" "),
            _ => false,
        }
}

fn working_directory(pid: Pid) -> Option<PathBuf> {
    fs::read_link(sys::process_file(pid, "cwd")?).ok()
}

/// The running process that heads `postmaster.pid`. A crash leaves that file behind.
fn postmaster_in(data_directory: &Path) -> Option<Pid> {
    if !data_directory.is_absolute() {
        return None;
    }
    let file = fs::read_to_string(data_directory.join("postmaster.pid")).ok()?;
    let pid = Pid::from_raw(file.lines().next()?.parse().ok()?);
    sys::process(pid).is_some_and(|it| !it.ended).then_some(pid)
}
