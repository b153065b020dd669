//! What /proc says about processes. Any of it can be missing: /proc may be absent or another pid
//! namespace's, it may hide a process, and we may be out of descriptors.
//!
//! procfs parses the files. We open them ourselves, since its handle for a process takes a second
//! descriptor, and its list of descriptors makes four calls for each and hides those that fail.

use std::fs;
use std::io::ErrorKind;
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;
use std::sync::LazyLock;
use std::time::Duration;

use nix::unistd::Pid;
use procfs::FromRead;
use procfs::process::{FDTarget, Stat};

use crate::sys::types::Process;

/// A file under /proc/PID. The /proc of another pid namespace describes other processes.
pub fn process_file(pid: Pid, name: &str) -> Option<PathBuf> {
    static IS_OURS: LazyLock<bool> = LazyLock::new(|| {
        fs::read_link("/proc/self").is_ok_and(|own| own.as_os_str() == &*Pid::this().to_string())
    });
    IS_OURS.then(|| format!("/proc/{pid}/{name}").into())
}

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

/// Every process, or `None` where they cannot be listed.
pub fn processes() -> Option<Vec<Process>> {
    if !can_list_processes() {
        return None;
    }
    Some(
        numbers_in("/proc".into())?
            .into_iter()
            .map(Pid::from_raw)
            .filter_map(process)
            .collect(),
    )
}

/// The entries of a directory that are numbers. It is closed again before any of them is read.
fn numbers_in(directory: PathBuf) -> Option<Vec<i32>> {
    let entries = fs::read_dir(directory).ok()?.flatten();
    Some(
        entries
            .filter_map(|entry| entry.file_name().to_str()?.parse().ok())
            .collect(),
    )
}

/// The process's children, even those that /proc hides. Not every kernel has this list.
pub fn children(pid: Pid) -> Option<Vec<Pid>> {
    let read =
        |thread| fs::read_to_string(process_file(pid, &format!("task/{thread}/children"))?).ok();
    let lists: Vec<String> = numbers_in(process_file(pid, "task")?)?
        .into_iter()
        .filter_map(read)
        .collect();
    let pids = lists
        .iter()
        .flat_map(|list| list.split(' '))
        .filter_map(|pid| pid.parse().ok());
    (!lists.is_empty()).then(|| pids.map(Pid::from_raw).collect())
}

pub fn process_name(pid: Pid) -> Option<String> {
    Some(
        fs::read_to_string(process_file(pid, "comm")?)
            .ok()?
            .trim_end()
            .to_owned(),
    )
}

/// The name of each of the process's threads. There are none if they cannot be read.
pub fn thread_names(pid: Pid) -> Vec<String> {
    let threads = process_file(pid, "task").and_then(numbers_in);
    let name = |thread| process_text(pid, &format!("task/{thread}/comm"));
    let names = threads.into_iter().flatten().filter_map(name);
    names.map(|name| name.trim_end().to_owned()).collect()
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

pub fn shares_our_network(pid: Pid) -> bool {
    let namespace = |pid| fs::read_link(process_file(pid, "ns/net")?).ok();
    namespace(pid) == namespace(Pid::this())
}

/// The text of one of the process's files, such as `environ` or `maps`.
pub fn process_text(pid: Pid, name: &str) -> Option<String> {
    Some(String::from_utf8_lossy(&fs::read(process_file(pid, name)?).ok()?).into_owned())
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
