//! How a pglock knows another's monitor among the processes of its job.
//!
//! The name of a program's file proves nothing. So a monitor gives itself a name, whatever its file
//! is called, and is told from a command of that name by its lock worker.

use std::ffi::CStr;

use nix::unistd::{Pid, getpgid};

use crate::sys;

const PROCESS: &CStr = c"pglock";
pub const WORKER_THREAD: &str = "lock";

pub fn take() {
    sys::set_process_name(PROCESS);
}

pub fn is_monitor(pid: Pid) -> bool {
    sys::process_name(pid).is_some_and(|name| name.as_bytes() == PROCESS.to_bytes())
        && sys::thread_names(pid).iter().any(|it| it == WORKER_THREAD)
}

/// One that has heartbeats to send. It leads a process group from the start of its job.
pub fn is_holding_monitor(pid: Pid) -> bool {
    getpgid(Some(pid)) == Ok(pid) && is_monitor(pid)
}
