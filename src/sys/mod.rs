//! All unsafe code, and everything that differs between operating systems.
//!
//! `linux` and `macos` have the same names. The other files serve both.
#![allow(unsafe_code)]

mod descriptors;
#[cfg_attr(target_os = "linux", path = "linux/mod.rs")]
#[cfg_attr(not(target_os = "linux"), path = "macos.rs")]
mod os;
mod proc_files;
mod process;
mod signals;
mod threads;
mod tls;
mod types;

use std::net::SocketAddr;

pub use descriptors::*;
use nix::unistd::{Pid, gethostname};
pub use os::*;
pub use proc_files::*;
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

/// Finds TCP sockets by their two ends.
pub enum TcpLookup {
    OneByOne(SocketDiagnostics),
    /// Where there is no sock_diag, as on gVisor.
    Table(Vec<TcpSocket>),
}

impl TcpLookup {
    pub fn open() -> Option<Self> {
        let diagnostics = SocketDiagnostics::open().map(Self::OneByOne);
        diagnostics.or_else(|| tcp_sockets().map(Self::Table))
    }

    pub fn find(&mut self, local: SocketAddr, peer: SocketAddr) -> Option<TcpSocket> {
        match self {
            Self::OneByOne(diagnostics) => diagnostics.tcp_socket(local, peer),
            Self::Table(all) => all
                .iter()
                .copied()
                .find(|it| (it.local, it.peer) == (local, peer)),
        }
    }
}
