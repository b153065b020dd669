//! What /proc says about processes. Any of it can be missing: /proc may be absent or another pid
//! namespace's, it may hide a process, and we may be out of descriptors.
//!
//! procfs parses the files. We open them ourselves, since its handle for a process takes a second
//! descriptor, and its list of descriptors makes four calls for each and hides those that fail.

use std::fs;
use std::io::ErrorKind;
use std::os::unix::fs::MetadataExt;
use std::time::Duration;

use nix::unistd::Pid;
use procfs::FromRead;
use procfs::process::{FDTarget, Stat};

use crate::sys::proc_files::{numbers_in, process_file, process_text};
use crate::sys::types::Process;

pub fn process(pid: Pid) -> Option<Process> {
    let stat = Stat::from_file(process_file(pid, "stat")?).ok()?;
    Some(Process {
        pid,
        parent: Pid::from_raw(stat.ppid),
        started: Duration::from_millis(stat.starttime * 1000 / procfs::ticks_per_second()),
        // A main thread that has exited looks like a zombie while the others run.
        ended: matches!(stat.state, 'Z' | 'X') && stat.num_threads <= 1,
        stopped: stat.state == 'T',
    })
}

/// Whether the process is in its terminal's foreground group.
pub fn is_in_foreground(pid: Pid) -> bool {
    let stat = process_file(pid, "stat").and_then(|file| Stat::from_file(file).ok());
    stat.is_some_and(|stat| stat.tpgid == stat.pgrp)
}

pub fn can_list_processes() -> bool {
    process(Pid::this()).is_some()
}

/// Every process that can be read.
pub fn processes() -> Option<Vec<Process>> {
    let pids = numbers_in("/proc".into())?.into_iter().map(Pid::from_raw);
    Some(pids.filter_map(process).collect())
}

pub fn process_name(pid: Pid) -> Option<String> {
    Some(process_text(pid, "comm")?.trim_end().to_owned())
}

/// The descriptor and the inode of each socket that the process has open, unless we may not see them.
pub fn socket_descriptors(pid: Pid) -> Option<Vec<(i32, u64)>> {
    let (directory, mut sockets) = (process_file(pid, "fd")?, Vec::new());
    for fd in numbers_in(directory.clone())? {
        match fs::read_link(directory.join(fd.to_string())) {
            Ok(target) => {
                if let Ok(FDTarget::Socket(inode)) = target.to_string_lossy().parse() {
                    sockets.push((fd, inode));
                }
            }
            Err(error) if error.kind() == ErrorKind::NotFound => {}
            Err(_) => return None,
        }
    }
    Some(sockets)
}

pub fn arguments(pid: Pid) -> Option<Vec<String>> {
    Some(
        process_text(pid, "cmdline")?
            .split_terminator('\0')
            .map(str::to_owned)
            .collect(),
    )
}

pub fn process_owner(pid: Pid) -> Option<u32> {
    Some(fs::metadata(process_file(pid, "")?).ok()?.uid())
}
