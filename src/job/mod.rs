//! Starting, signalling and stopping processes. Nothing here talks to PostgreSQL.

pub mod dead_man_switch;
pub mod process;
pub mod script;
pub mod signals;
pub mod sockets;
pub mod tree;

pub const NO_SUBREAPER: &str = "cannot become a subreaper, without which part of a job could \
    escape; a sandbox or an emulator may forbid prctl(PR_SET_CHILD_SUBREAPER)";
