//! All unsafe code, and everything that differs between operating systems.
//!
//! `linux` and `macos` have the same names. The other files serve both.
#![allow(unsafe_code)]

mod descriptors;
#[cfg_attr(target_os = "linux", path = "linux/mod.rs")]
#[cfg_attr(not(target_os = "linux"), path = "macos.rs")]
mod os;
mod process;
mod signals;
mod threads;
mod tls;
mod types;

pub use descriptors::*;
use nix::unistd::{Pid, gethostname};
pub use os::*;
pub use process::*;
pub use signals::*;
pub use threads::*;
pub use tls::*;
pub use types::*;

pub fn host_name() -> String {
    gethostname()
        .unwrap_or_default()
        .to_string_lossy()
        .into_owned()
}

/// The inodes of the sockets that the process has open, unless we may not see them.
pub fn process_sockets(pid: Pid) -> Option<Vec<u64>> {
    let sockets = socket_descriptors(pid)?;
    Some(sockets.into_iter().map(|(_, inode)| inode).collect())
}

pub fn kill_group(group: Pid, signal: i32) {
    kill(Pid::from_raw(-group.as_raw()), signal);
}
