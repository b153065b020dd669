//! Finds the processes of a paused job for which a server's shutdown is waiting.
//!
//! A fast shutdown closes the connections of ordinary clients, and then waits until each
//! replication client has confirmed the last of the WAL. So a process has to run for as long as
//! it is still connected to a server that says that it is shutting down.
//!
//! The server is asked at the job's own address for it, since the lock may go through a pooler.

use std::collections::{HashMap, HashSet};
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::sync::{Arc, Mutex, Weak};
use std::time::Duration;

use nix::unistd::Pid;

use crate::backend::redial::Login;
use crate::connecting::{self, Address};
use crate::sys::{self, TcpState};
use crate::time::Moment;

/// The time between looks grows from the first of these to the second. It is the first while any
/// process is let run.
const PERIODS: [Duration; 2] = [Duration::from_millis(10), Duration::from_millis(500)];

/// A thread does the looking, until this is dropped.
pub struct ShutdownWatch(Arc<Mutex<HashSet<Pid>>>);

impl ShutdownWatch {
    /// `server_port` differs from the ports in the settings behind a pooler or a proxy.
    pub fn start(paused: Vec<Pid>, login: &Arc<Login>, server_port: u16) -> Self {
        let awaited = Arc::default();
        let (shared, login) = (Arc::downgrade(&awaited), Arc::clone(login));
        let ports = [login.settings.ports(), vec![server_port]].concat();
        let _ = sys::spawn_thread("shutdown", move || watch(&paused, &login, &ports, &shared));
        Self(awaited)
    }

    pub fn awaited(&self) -> HashSet<Pid> {
        self.0.lock().map(|pids| pids.clone()).unwrap_or_default()
    }
}

fn watch(paused: &[Pid], login: &Login, ports: &[u16], shared: &Weak<Mutex<HashSet<Pid>>>) {
    let began = Moment::now();
    // A paused process opens no more.
    let mut sockets = Vec::new();
    for &pid in paused {
        let inodes = sys::process_sockets(pid).unwrap_or_default();
        sockets.extend(inodes.into_iter().map(|inode| (pid, inode)));
    }
    let (user, database) = (&login.settings.user, &login.settings.dbname);
    let mut shutting_down = HashSet::new();
    while !sockets.is_empty() {
        let servers = connections(ports);
        sockets.retain(|(_, inode)| servers.contains_key(inode));
        let addresses: HashSet<&Address> = sockets.iter().map(|it| &servers[&it.1]).collect();
        for address in addresses {
            // A shutdown cannot be called off.
            if !shutting_down.contains(address)
                && connecting::is_shutting_down(address, user, database)
            {
                shutting_down.insert(address.clone());
            }
        }
        // By now the server has closed the connections that it does not wait for.
        std::thread::sleep(PERIODS[0]);
        let servers = connections(ports);
        let mut awaited = HashSet::new();
        for (pid, inode) in &sockets {
            if servers
                .get(inode)
                .is_some_and(|it| shutting_down.contains(it))
            {
                awaited.insert(*pid);
            }
        }
        let is_calm = awaited.is_empty();
        let Some(shared) = shared.upgrade() else {
            return;
        };
        if let Ok(mut pids) = shared.lock() {
            *pids = awaited;
        }
        if is_calm {
            std::thread::sleep((began.elapsed() / 4).min(PERIODS[1]));
        }
    }
}

/// The established connections from this host to any of these ports, by inode.
fn connections(ports: &[u16]) -> HashMap<u64, Address> {
    let mut found = HashMap::new();
    for socket in sys::tcp_sockets().unwrap_or_default() {
        if socket.state == TcpState::Established && ports.contains(&socket.peer.port()) {
            found.insert(socket.inode, Address::Tcp(socket.peer));
        }
    }
    let files: Vec<String> = ports.iter().map(|it| format!("/.s.PGSQL.{it}")).collect();
    let unix = sys::unix_sockets().unwrap_or_default();
    for (&inode, socket) in &unix {
        let Some(peer) = unix.get(&socket.peer_inode) else {
            continue;
        };
        let name = peer.name.strip_suffix(b"\0").unwrap_or(&peer.name);
        if files.iter().any(|file| name.ends_with(file.as_bytes())) {
            found.insert(inode, Address::Unix(OsStr::from_bytes(name).into()));
        }
    }
    found
}
