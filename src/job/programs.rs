//! Every program that pglock knows by name. A process's name is used, since its `exe` can be
//! unreadable or deleted.

use libc::{SIGINT, SIGTERM};
use nix::unistd::Pid;

use crate::sys;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Program {
    /// It gets no signal if it is the lock's server.
    Postgres,
    /// It is not paused if the lock's server is on this host, since it would leave that down.
    PgCtl,
    /// A job can stop the lock's server with it, as with `PgCtl`.
    Systemctl,
    /// A server's shutdown waits for it, so it can run on in a pause.
    ReplicationClient,
    /// It drops its trigger and its log table on INT, and on nothing else.
    PgRepack,
    /// Any connection of its own leads to PostgreSQL.
    OtherClient,
    /// It may be all that shows that a container runs.
    Docker,
    /// It runs one command as another user, passes signals on to it, and stops itself when that is stopped.
    SwitchesUser,
    /// script(1) also stops itself when its child is stopped.
    Script,
    /// It passes signals on to its command, and to its whole process group.
    Timeout,
    Shell,
    Other,
}

impl Program {
    pub fn named(name: &str) -> Self {
        match name {
            "postgres" | "postmaster" => Self::Postgres,
            "pg_ctl" | "pg_ctlcluster" => Self::PgCtl,
            "systemctl" => Self::Systemctl,
            "pg_basebackup" | "pg_receivewal" | "pg_recvlogical" => Self::ReplicationClient,
            "pg_repack" => Self::PgRepack,
            _ if name == "psql" || name.starts_with("pg_") => Self::OtherClient,
            "docker" | "docker-compose" => Self::Docker,
            "runuser" | "su" | "sudo" => Self::SwitchesUser,
            "script" => Self::Script,
            "timeout" => Self::Timeout,
            "ash" | "bash" | "csh" | "dash" | "elvish" | "fish" | "ksh" | "ksh93" | "mksh"
            | "nu" | "pwsh" | "sh" | "tcsh" | "xonsh" | "zsh" => Self::Shell,
            _ => Self::Other,
        }
    }

    pub fn of(pid: Pid) -> Self {
        match Self::named(&sys::process_name(pid).unwrap_or_default()) {
            // A script of that name would go on to its next step after an INT.
            Self::PgRepack if !was_run_as(pid, "pg_repack") => Self::OtherClient,
            program => program,
        }
    }

    pub fn is_postgres_client(self) -> bool {
        matches!(
            self,
            Self::ReplicationClient | Self::PgRepack | Self::OtherClient
        )
    }

    /// What it gets when its job is stopped with `signal`.
    pub fn stop_signal(self, signal: i32) -> i32 {
        match (self, signal) {
            (Self::PgRepack, SIGTERM) => SIGINT,
            // It passes INT on to the server that it is starting, which then shuts down.
            (Self::PgCtl, SIGINT) => SIGTERM,
            _ => signal,
        }
    }
}

/// A script has its own name, but its first argument is its interpreter.
fn was_run_as(pid: Pid, name: &str) -> bool {
    let arguments = sys::arguments(pid).unwrap_or_default();
    arguments.first().is_some_and(|it| it.ends_with(name))
}
