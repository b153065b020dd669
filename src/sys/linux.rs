//! The calls that only Linux has. `macos.rs` has the same names with weaker meanings.

use std::ffi::{CString, OsString};
use std::os::fd::{AsRawFd, BorrowedFd, FromRawFd, OwnedFd};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::os::unix::net::{SocketAddr, UnixListener, UnixStream};
use std::path::PathBuf;
use std::sync::LazyLock;
use std::sync::atomic::{AtomicI32, Ordering};
use std::time::Duration;
use std::{env, fs, io, ptr};

use nix::errno::Errno;
use nix::fcntl::{FcntlArg, OFlag, fcntl};
use nix::sched::{CloneFlags, clone};
use nix::sys::signal::{SigEvent, SigSet, SigevNotify, SigmaskHow, Signal};
use nix::sys::socket::{getsockopt, setsockopt, sockopt};
use nix::sys::timer::{Expiration, Timer, TimerSetTimeFlags};
use nix::sys::wait::waitpid;
use nix::time::ClockId;
use nix::unistd::Pid;

use super::{Launch, Peer, Process};

pub const CLOCK: ClockId = ClockId::CLOCK_BOOTTIME;
pub const ADOPTS_ORPHANS: bool = true;

/// Makes orphaned descendants our children, so that none can slip out of the tree.
pub fn adopt_orphans() -> nix::Result<()> {
    nix::sys::prctl::set_child_subreaper(true)
}

/// Starts a command as `posix_spawn` does, sharing our memory until exec. Copying it, as fork
/// would, takes longer than the rest of a hand-off.
pub fn spawn(argv: &[OsString], variables: &[(&str, String)], launch: Launch) -> io::Result<Pid> {
    let inherited =
        env::vars_os().filter(|(name, _)| variables.iter().all(|(ours, _)| name != ours));
    let environment = inherited
        .chain(variables.iter().map(|(name, value)| (name.into(), value.into())))
        .map(|(name, value)| CString::new([name.as_bytes(), b"=", value.as_bytes()].concat()));
    let environment: Vec<CString> = environment.collect::<Result<_, _>>()?;
    let argv: Vec<CString> =
        argv.iter().map(|word| CString::new(word.as_bytes())).collect::<Result<_, _>>()?;
    let [argv_pointers, environment_pointers]: [Vec<_>; 2] = [&argv, &environment]
        .map(|strings| strings.iter().map(|string| string.as_ptr()).chain([ptr::null()]).collect());

    let failure = AtomicI32::new(0);
    let child = Box::new(|| {
        if launch.apply().is_ok() {
            // SAFETY: both arrays end in null, and their strings outlive the call.
            unsafe {
                libc::execvpe(
                    argv_pointers[0],
                    argv_pointers.as_ptr(),
                    environment_pointers.as_ptr(),
                )
            };
        }
        failure.store(Errno::last_raw(), Ordering::Relaxed);
        127
    });
    // For a script with no #! line, execvpe copies the argument pointers to the stack.
    let mut stack = vec![0; 256 * 1024 + size_of_val(&argv_pointers[..])];
    let mask = SigSet::all().thread_swap_mask(SigmaskHow::SIG_SETMASK)?;
    // SAFETY: this thread is suspended until the child execs or exits. The child takes no lock,
    // allocates nothing, and removes our signal handlers before it unblocks any signal.
    let pid = unsafe {
        clone(
            child,
            &mut stack,
            CloneFlags::CLONE_VM | CloneFlags::CLONE_VFORK,
            Some(libc::SIGCHLD),
        )
    };
    let _ = mask.thread_set_mask();
    match failure.load(Ordering::Relaxed) {
        0 => Ok(pid?),
        errno => {
            let _ = waitpid(pid?, None);
            Err(io::Error::from_raw_os_error(errno))
        }
    }
}

pub fn sent_by_terminal(signal: &libc::siginfo_t) -> bool {
    signal.si_code == libc::SI_KERNEL
}

/// Has the kernel KILL the socket's owner when its peer closes.
pub fn kill_owner_on_hangup(socket: BorrowedFd<'_>) -> nix::Result<()> {
    const F_SETSIG: i32 = 10;
    // SAFETY: F_SETSIG takes an int and touches no memory.
    Errno::result(unsafe { libc::fcntl(socket.as_raw_fd(), F_SETSIG, libc::SIGKILL) })?;
    fcntl(socket, FcntlArg::F_SETFL(OFlag::O_ASYNC | OFlag::O_NONBLOCK)).map(drop)
}

/// A timer that counts suspend and rings with SIGCONT, so it also wakes a process that was stopped.
pub struct Alarm(Timer);

impl Alarm {
    pub fn new() -> nix::Result<Self> {
        let ring = SigevNotify::SigevSignal { signal: Signal::SIGCONT, si_value: 0 };
        Timer::new(CLOCK, SigEvent::new(ring)).map(Self)
    }

    /// Rings after `delay`, and then again and again in case of another stop.
    pub fn set(&mut self, delay: Duration) {
        let first = delay.max(Duration::from_micros(1));
        let rings = Expiration::IntervalDelayed(first.into(), Duration::from_millis(10).into());
        let _ = self.0.set(rings, TimerSetTimeFlags::empty());
    }
}

/// Keeps TCP's retransmission backoff from outlasting an outage. It needs Linux 6.15.
pub fn retransmit_briskly(socket: BorrowedFd<'_>, give_up_after: Duration) {
    const TCP_RTO_MAX_MS: i32 = 44;
    let longest_pause_ms: i32 = 1000;
    // Shorter pauses use up the kernel's retries sooner, unless it is given a time instead.
    if setsockopt(&socket, sockopt::TcpUserTimeout, &(give_up_after.as_millis() as u32)).is_ok() {
        let value = (&raw const longest_pause_ms).cast();
        // SAFETY: `value` points to an int, whose size is 4.
        unsafe {
            libc::setsockopt(socket.as_raw_fd(), libc::IPPROTO_TCP, TCP_RTO_MAX_MS, value, 4)
        };
    }
}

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
        group: pid_at(2)?,
        started: fields.get(19)?.parse().ok()?,
        // A main thread that has exited looks like a zombie while the others run.
        ended: matches!(fields[0], "Z" | "X") && matches!(fields[17], "0" | "1"),
    })
}

/// Every process, or `None` where they cannot be listed.
pub fn processes() -> Option<Vec<Process>> {
    process(Pid::this())?;
    let entries = fs::read_dir("/proc").ok()?.flatten();
    let pids = entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok());
    Some(pids.map(Pid::from_raw).filter_map(process).collect())
}

pub fn arguments(pid: Pid) -> Option<Vec<String>> {
    let line = fs::read(process_file(pid, "cmdline")?).ok()?;
    Some(String::from_utf8_lossy(&line).split_terminator('\0').map(str::to_owned).collect())
}

pub fn process_owner(pid: Pid) -> Option<u32> {
    Some(fs::metadata(process_file(pid, "")?).ok()?.uid())
}

/// A descriptor that becomes readable when the process ends. It needs Linux 5.3.
pub fn watch_process(pid: Pid) -> Option<OwnedFd> {
    // SAFETY: pidfd_open touches no memory.
    let fd = Errno::result(unsafe { libc::syscall(libc::SYS_pidfd_open, pid.as_raw(), 0) }).ok()?;
    // SAFETY: the descriptor is new, and nothing else owns it.
    Some(unsafe { OwnedFd::from_raw_fd(fd as i32) })
}

pub fn peer(socket: BorrowedFd<'_>) -> nix::Result<Peer> {
    let peer = getsockopt(&socket, sockopt::PeerCredentials)?;
    Ok(Peer { pid: Pid::from_raw(peer.pid()), uid: peer.uid() })
}

/// Listens under a name that needs no file and vanishes with the process.
pub fn listen_locally(name: &str) -> io::Result<UnixListener> {
    UnixListener::bind_addr(&local_address(name)?)
}

pub fn connect_locally(name: &str) -> io::Result<UnixStream> {
    UnixStream::connect_addr(&local_address(name)?)
}

pub fn stop_listening(_name: &str) {}

/// The names hold pids, and containers that share a network share the names but not the pids.
fn local_address(name: &str) -> io::Result<SocketAddr> {
    static PID_NAMESPACE: LazyLock<PathBuf> =
        LazyLock::new(|| fs::read_link("/proc/self/ns/pid").unwrap_or_default());
    SocketAddr::from_abstract_name(format!("pglock {} {name}", PID_NAMESPACE.display()))
}
