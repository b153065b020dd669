//! Starting, signalling and stopping processes. Nothing here talks to PostgreSQL.
//!
//! Start at `command`, which has the command and its descendants.

pub mod command;
pub mod command_line;
pub mod dead_man_switch;
pub mod missing;
pub mod monitor_name;
mod pause_flag;
pub mod signals;
pub mod spared;
pub mod stopped;
pub mod tree;

pub const NO_UNIX_SOCKET: &str = "cannot make a Unix socket; in a sandbox, as with RestrictAddressFamilies, pglock needs AF_UNIX";
pub const NO_SUBREAPER: &str = "cannot become a subreaper, without which part of a job could \
    escape; a sandbox or an emulator may forbid prctl(PR_SET_CHILD_SUBREAPER)";
