//! How a pglock tells the others around the same processes what it has done to them.
//!
//! It listens on a socket that is named after a process. Others only connect to that, so they need
//! no answer from a pglock that is busy or stopped.

use std::time::Duration;

use nix::sys::socket::{Backlog, UnixAddr, listen};
use nix::unistd::Pid;

use super::local_socket::{self, Listener};

/// A script can have several holds. Any beyond these wait for a name to become free.
const NAMES: usize = 4;
/// Any local user can connect in a loop, and must not keep the monitor from its deadlines.
const ACCEPTS_AT_A_TIME: usize = 256;

/// The descendants of this process are paused.
pub const PAUSED: &str = "paused";
/// This Docker client has had its stop signal.
pub const SIGNALLED: &str = "signalled";
/// This process had a Docker client under it, whose container may still run.
pub const ATTACHED: &str = "attached";

pub struct Flag(Listener);

fn addresses(pid: Pid, meaning: &str) -> Vec<UnixAddr> {
    local_socket::addresses(&format!("{pid}.{meaning}"), NAMES)
}

impl Flag {
    pub fn raise(pid: Pid, meaning: &str) -> Option<Self> {
        let listener = Listener::bind(&addresses(pid, meaning)).ok()??;
        listen(&listener.0, Backlog::MAXCONN).ok()?;
        Some(Self(listener))
    }
}

/// Raises it if no name was free before, and otherwise makes room for further connections.
pub fn keep_raised(flag: &mut Option<Flag>, pid: Pid, meaning: &str) {
    match flag {
        Some(Flag(Listener(listener))) => {
            listener
                .incoming()
                .take(ACCEPTS_AT_A_TIME)
                .find(Result::is_err);
        }
        None => *flag = Flag::raise(pid, meaning),
    }
}

pub fn is_raised(pid: Pid, meaning: &str) -> bool {
    !local_socket::connect_all(addresses(pid, meaning), pid, Duration::ZERO).is_empty()
}
