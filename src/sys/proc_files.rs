//! The plain files of /proc. On macOS they are missing, as they can be on Linux.

use std::collections::HashSet;
use std::fs;
use std::path::PathBuf;
use std::sync::LazyLock;
use std::time::Duration;

use nix::unistd::Pid;

/// A file under /proc/PID. The /proc of another pid namespace describes other processes.
pub fn process_file(pid: Pid, name: &str) -> Option<PathBuf> {
    static IS_OURS: LazyLock<bool> = LazyLock::new(|| {
        fs::read_link("/proc/self").is_ok_and(|own| own.as_os_str() == &*Pid::this().to_string())
    });
    IS_OURS.then(|| format!("/proc/{pid}/{name}").into())
}

/// The text of one of the process's files, such as `environ` or `maps`.
pub fn process_text(pid: Pid, name: &str) -> Option<String> {
    Some(String::from_utf8_lossy(&fs::read(process_file(pid, name)?).ok()?).into_owned())
}

/// The entries of a directory that are numbers. It is closed again before any of them is read.
pub(super) fn numbers_in(directory: PathBuf) -> Option<Vec<i32>> {
    let entries = fs::read_dir(directory).ok()?.flatten();
    Some(
        entries
            .filter_map(|entry| entry.file_name().to_str()?.parse().ok())
            .collect(),
    )
}

/// The process's children, even those that /proc hides. Not every kernel has this list.
pub fn children(pid: Pid) -> Option<Vec<Pid>> {
    let read = |thread| process_text(pid, &format!("task/{thread}/children"));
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

/// The name of each of the process's threads. There are none if they cannot be read.
pub fn thread_names(pid: Pid) -> Vec<String> {
    let threads = process_file(pid, "task").and_then(numbers_in);
    let name = |thread| process_text(pid, &format!("task/{thread}/comm"));
    let names = threads.into_iter().flatten().filter_map(name);
    names.map(|name| name.trim_end().to_owned()).collect()
}

pub fn shares_our_network(pid: Pid) -> bool {
    let namespace = |pid| fs::read_link(process_file(pid, "ns/net")?).ok();
    namespace(pid) == namespace(Pid::this())
}

/// How long the kernel remembers a connection that only this end has closed.
pub fn tcp_fin_timeout() -> Duration {
    let setting = fs::read_to_string("/proc/sys/net/ipv4/tcp_fin_timeout").unwrap_or_default();
    Duration::from_secs(setting.trim().parse().unwrap_or(60))
}

/// The inodes of the TCP sockets that are known not to be in interactive mode, which the kernel's
/// proc_net_tcp document calls pingpong. A socket enters it by sending right after it has received,
/// and leaves it by receiving and then sending nothing for some 40 ms.
pub fn tcp_sockets_not_interactive() -> HashSet<u64> {
    // `procfs` does not parse this far.
    let inode_unless_interactive = |line: &str| {
        let columns: Vec<&str> = line.split_whitespace().collect();
        let ack_flags: u32 = columns.get(14)?.parse().ok()?;
        let inode: u64 = columns[9].parse().ok()?;
        (ack_flags & 1 == 0).then_some(inode)
    };
    let mut inodes = HashSet::new();
    for table in ["/proc/net/tcp", "/proc/net/tcp6"] {
        let text = fs::read_to_string(table).unwrap_or_default();
        inodes.extend(text.lines().filter_map(inode_unless_interactive));
    }
    inodes
}
