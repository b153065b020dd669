//! Starting, signalling and stopping processes. Nothing here talks to PostgreSQL.
//!
//! Start at `processes`, which finds and signals them, and `programs`, which has the exceptions.

pub mod ancestors;
pub mod command;
pub mod command_line;
pub mod containers;
pub mod dead_man_switch;
mod flag;
pub mod local_socket;
pub mod missing;
pub mod monitor_name;
pub mod pause;
pub mod processes;
pub mod programs;
pub mod repack;
pub mod signals;
pub mod spared;
pub mod stopped;
pub mod tree;
mod wrappers;

pub const NO_UNIX_SOCKET: &str = "cannot make a Unix socket; in a sandbox, as with RestrictAddressFamilies, pglock needs AF_UNIX";
pub const NO_SUBREAPER: &str = "cannot become a subreaper, without which part of a job could \
    escape; a sandbox or an emulator may forbid prctl(PR_SET_CHILD_SUBREAPER)";
