//! The processes that pglock needs in order to reach its server. A job may have started them, and
//! yet they get none of its signals.

use std::path::Path;

use nix::unistd::{Pid, getpgid};

use crate::sys::{self, Process};

/// Each is spared together with its descendants.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub struct Spared {
    pub server: Option<OwnServer>,
    /// What a script under `--hold` has started for the lock's connection to go through.
    pub tunnel: Option<Process>,
    /// Paused between its stop and its start, pg_ctl would leave the server down.
    includes_pg_ctl: bool,
}

/// The lock's server, where that runs on this host.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct OwnServer {
    /// It is known by this after a restart too.
    pub port: u16,
    /// As of the lock's latest connection.
    pub postmaster: Pid,
}

impl OwnServer {
    pub fn find(backend: i32, port: u16) -> Option<Self> {
        let backend = Pid::from_raw(backend);
        if !is_postgres(&sys::process_name(backend)?) {
            return None;
        }
        let postmaster = sys::process(backend)?.parent;
        Some(Self { port, postmaster })
    }

    /// For a process that has the server's name, which any script can have.
    fn includes(self, pid: Pid) -> bool {
        // A server works in its data directory. The first line is negative in single-user mode.
        let file = sys::process_text(pid, "cwd/postmaster.pid").unwrap_or_default();
        if let Some(port) = file.lines().nth(3) {
            return !file.starts_with('-') && port == self.port.to_string();
        }
        // It has only just started, or we may not look. A server's program lies beside pg_ctl.
        let arguments = sys::arguments(pid).unwrap_or_default();
        arguments.first().map(Path::new).is_some_and(|program| {
            program.ends_with("postgres") && program.with_file_name("pg_ctl").exists()
        })
    }
}

impl Spared {
    pub fn new(server: Option<OwnServer>, tunnel: Option<Process>) -> Self {
        Self {
            server,
            tunnel,
            includes_pg_ctl: false,
        }
    }

    pub fn in_a_pause(self) -> Self {
        Self {
            includes_pg_ctl: true,
            ..self
        }
    }

    pub fn includes(self, pid: Pid) -> bool {
        if let Some(tunnel) = self.tunnel
            && tunnel.pid == pid
        {
            return tunnel.is(Process::find(pid));
        }
        let Some(server) = self.server else {
            return false;
        };
        match sys::process_name(pid).unwrap_or_default().as_str() {
            "pg_ctl" | "pg_ctlcluster" => self.includes_pg_ctl,
            name => is_postgres(name) && server.includes(pid),
        }
    }

    /// For when the script has been stopped, and the lock is free.
    pub fn end_tunnel(self) {
        if let Some(tunnel) = self.tunnel
            && tunnel.is_running()
        {
            sys::kill(tunnel.pid, libc::SIGTERM);
        }
    }

    /// pg_ctl gives a server a session of its own, but `postgres &` leaves it in the job's group.
    pub fn has_member_in(self, group: Pid) -> bool {
        self.server
            .is_some_and(|server| getpgid(Some(server.postmaster)) == Ok(group))
    }
}

fn is_postgres(name: &str) -> bool {
    ["postgres", "postmaster"].contains(&name)
}
