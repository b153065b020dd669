//! How a pglock tells the others around the same processes that it has paused them.
//!
//! While its lock is in doubt, it listens on a socket that is named after the process whose
//! descendants the lock covers. Others only connect to that, so they need no answer from a pglock
//! that is busy or stopped.

use std::time::Duration;

use nix::sys::socket::{Backlog, UnixAddr, listen};
use nix::unistd::Pid;

use super::local_socket::{self, Listener};

/// A script can have several holds. Any beyond these wait for a name to become free.
const NAMES: usize = 4;
/// Any local user can connect in a loop, and must not keep the monitor from its deadlines.
const ACCEPTS_AT_A_TIME: usize = 256;

pub struct Flag(Listener);

fn addresses(covered: Pid) -> Vec<UnixAddr> {
    local_socket::addresses(&format!("{covered}.paused"), NAMES)
}

impl Flag {
    pub fn raise(covered: Pid) -> Option<Self> {
        let listener = Listener::bind(&addresses(covered)).ok()??;
        listen(&listener.0, Backlog::MAXCONN).ok()?;
        Some(Self(listener))
    }

    /// Makes room for further connections.
    pub fn drain(&self) {
        let Self(Listener(listener)) = self;
        listener
            .incoming()
            .take(ACCEPTS_AT_A_TIME)
            .find(Result::is_err);
    }
}

/// Whether some pglock has paused the descendants of this process.
pub fn is_raised(covered: Pid) -> bool {
    !local_socket::connect_all(addresses(covered), covered, Duration::ZERO).is_empty()
}
