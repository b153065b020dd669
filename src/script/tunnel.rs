//! The tunnel that a script has started, such as `ssh -L`, if the lock's connection goes through
//! one.

use std::os::fd::{AsRawFd, BorrowedFd};

use nix::unistd::Pid;

use crate::connecting::tcp_ends;
use crate::job::spared::Spared;
use crate::job::tree::Children;
use crate::sys::{self, Process};
use crate::time::Moment;

/// The descendant of `script` that listens where `connection` leads.
pub fn find(
    script: Pid,
    connection: BorrowedFd<'_>,
    spared: &Spared,
    until: Option<Moment>,
) -> Option<Process> {
    // The script comes first, so that no child counts for having inherited the script's socket.
    let mut processes = Vec::new();
    Children::without(spared).walk(&[script], until, |pid| processes.push(pid));
    let listener = match tcp_ends(connection.as_raw_fd()) {
        None => sys::peer(connection).ok()?.pid,
        Some((ours, theirs)) if ours.ip() == theirs.ip() || theirs.ip().is_loopback() => {
            let mut sockets = sys::tcp_sockets()?;
            sockets.retain(|socket| socket.listens_at(theirs));
            let has_one = |pid: &Pid| {
                let open = sys::process_sockets(*pid).unwrap_or_default();
                sockets.iter().any(|socket| open.contains(&socket.inode))
            };
            processes.iter().copied().find(has_one)?
        }
        Some(_) => return None,
    };
    if listener == script || !processes.contains(&listener) {
        return None;
    }
    sys::process(listener)
}
