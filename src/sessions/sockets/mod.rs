//! The job's connections, by which its sessions are found on the server after it has died.
//!
//! A socket says nothing once it is closed, and anybody can kill the job. So a thread reads them
//! now and then, and before each signal of ours. Reading can be slow, and never holds up a KILL.
//! Start at `watch`.

pub mod exchange;
pub mod reader;
mod trace;
pub mod watch;
