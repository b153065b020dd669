//! The job's SQL: finding the sessions that a job left on the server, and ending them.
//!
//! `sockets` watches the job's connections while it runs. After that, start at `cleanup`.

pub mod activity;
pub mod cleanup;
pub mod evidence;
pub mod matching;
pub mod sockets;
pub mod tag;
mod targets;
