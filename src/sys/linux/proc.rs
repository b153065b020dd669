//! What /proc says about processes. Any of it can be missing: /proc may be absent or another pid
//! namespace's, it may hide a process, and we may be out of descriptors.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;
use std::sync::LazyLock;
use std::time::Duration;

use nix::unistd::Pid;

use crate::sys::Process;

/// /proc counts time in hundredths of a second on every architecture that Rust supports.
const TICK_MILLISECONDS: u64 = 10;

/// A file under /proc/PID. The /proc of another pid namespace describes other processes.
pub fn process_file(pid: Pid, name: &str) -> Option<PathBuf> {
    static IS_OURS: LazyLock<bool> = LazyLock::new(|| {
        fs::read_link("/proc/self").is_ok_and(|own| own.as_os_str() == &*Pid::this().to_string())
    });
    IS_OURS.then(|| format!("/proc/{pid}/{name}").into())
}

pub fn process(pid: Pid) -> Option<Process> {
    let stat = fs::read(process_file(pid, "stat")?).ok()?;
    let stat = String::from_utf8_lossy(&stat);
    let fields: Vec<&str> = stat.rsplit_once(") ")?.1.split(' ').collect();
    let pid_at = |index: usize| fields.get(index)?.parse().ok().map(Pid::from_raw);
    Some(Process {
        pid,
        parent: pid_at(1)?,
        started: Duration::from_millis(fields.get(19)?.parse::<u64>().ok()? * TICK_MILLISECONDS),
        // A main thread that has exited looks like a zombie while the others run.
        ended: matches!(fields[0], "Z" | "X") && matches!(fields[17], "0" | "1"),
    })
}

/// Every process, or `None` where they cannot be listed.
pub fn processes() -> Option<Vec<Process>> {
    process(Pid::this())?;
    Some(numbers_in("/proc".into())?.into_iter().map(Pid::from_raw).filter_map(process).collect())
}

/// The entries of a directory that are numbers. It is closed again before any of them is read.
fn numbers_in(directory: PathBuf) -> Option<Vec<i32>> {
    let entries = fs::read_dir(directory).ok()?.flatten();
    Some(entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok()).collect())
}

/// The process's children, even those that /proc hides. Not every kernel has this list.
pub fn children(pid: Pid) -> Option<Vec<Pid>> {
    let read =
        |thread| fs::read_to_string(process_file(pid, &format!("task/{thread}/children"))?).ok();
    let lists: Vec<String> =
        numbers_in(process_file(pid, "task")?)?.into_iter().filter_map(read).collect();
    let pids = lists.iter().flat_map(|list| list.split(' ')).filter_map(|pid| pid.parse().ok());
    (!lists.is_empty()).then(|| pids.map(Pid::from_raw).collect())
}

pub fn process_name(pid: Pid) -> Option<String> {
    Some(fs::read_to_string(process_file(pid, "comm")?).ok()?.trim_end().to_owned())
}

/// The inodes of the sockets that the process has open.
pub fn process_sockets(pid: Pid) -> Vec<u64> {
    let inode = |fd| {
        let target = fs::read_link(process_file(pid, &format!("fd/{fd}"))?).ok()?;
        target.to_str()?.strip_prefix("socket:[")?.strip_suffix(']')?.parse().ok()
    };
    let descriptors = process_file(pid, "fd").and_then(numbers_in).unwrap_or_default();
    descriptors.into_iter().filter_map(inode).collect()
}

pub fn arguments(pid: Pid) -> Option<Vec<String>> {
    let line = fs::read(process_file(pid, "cmdline")?).ok()?;
    Some(String::from_utf8_lossy(&line).split_terminator('\0').map(str::to_owned).collect())
}

pub fn process_owner(pid: Pid) -> Option<u32> {
    Some(fs::metadata(process_file(pid, "")?).ok()?.uid())
}
