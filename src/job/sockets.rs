//! The job's connections, by which its sessions are found on the server after it has died.
//!
//! A socket says nothing once it is closed, and anybody can kill the job. So a thread reads them now
//! and then, and before each signal of ours. Reading can be slow, and never holds up a KILL.

use std::collections::{HashMap, HashSet};
use std::os::fd::BorrowedFd;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use nix::unistd::Pid;

use super::local_server::{LocalServer, tcp_peer, with_owner};
use super::tree;
use crate::model::session::{JobSocket, SocketAddress};
use crate::model::time::Moment;
use crate::sys::{self, Process, TcpSocket};

/// The time between readings grows with the job's age, from the first of these to the second.
const PERIODS: [Duration; 2] = [Duration::from_millis(20), Duration::from_secs(1)];
/// The ports of PostgreSQL and PgBouncer, which count beside those in the connection settings.
const USUAL_PORTS: [u16; 2] = [5432, 6432];
/// How many closed sockets are remembered.
const MAX_CLOSED: usize = 1000;

/// Whose sockets to read.
pub enum Root {
    /// Everything under this process, apart from these children.
    Children {
        spared: Vec<Pid>,
        started_at: Moment,
    },
    Script {
        pid: Pid,
        started_at: Moment,
    },
}

pub struct SocketWatch {
    state: State,
    seen: Arc<Mutex<Sockets>>,
}

enum State {
    /// Most short jobs are over before a thread is worth starting.
    Due(Moment, Reader),
    /// Each request carries the channel that is dropped once it has been served.
    Running(mpsc::Sender<mpsc::Sender<()>>),
    Finished,
}

/// The sockets that may lead to a PostgreSQL server, by inode.
#[derive(Clone, Default)]
pub struct Sockets(HashMap<u64, Seen>);

#[derive(Clone)]
struct Seen {
    socket: JobSocket,
    /// The other end, if that is on this host.
    peer_inode: Option<u64>,
}

struct Reader {
    root: Root,
    ports: Vec<u16>,
    /// Open sockets that lead elsewhere, so that they are looked up only once.
    irrelevant: HashSet<u64>,
    /// Open sockets that one look-up did not find.
    suspected: HashSet<u64>,
    seen: Arc<Mutex<Sockets>>,
}

impl SocketWatch {
    pub fn new(root: Root, mut ports: Vec<u16>) -> Self {
        ports.extend(USUAL_PORTS);
        let seen = Arc::default();
        let (irrelevant, suspected) = Default::default();
        let reader = Reader { root, ports, irrelevant, suspected, seen: Arc::clone(&seen) };
        Self { state: State::Due(Moment::after(PERIODS[0]), reader), seen }
    }

    pub fn starts_at(&self) -> Option<Moment> {
        match self.state {
            State::Due(moment, _) => Some(moment),
            _ => None,
        }
    }

    pub fn start_if_due(&mut self) {
        if self.starts_at().is_some_and(Moment::has_passed) {
            self.start();
        }
    }

    fn start(&mut self) {
        if self.starts_at().is_some()
            && let State::Due(_, reader) = std::mem::replace(&mut self.state, State::Finished)
        {
            let (requests, received) = mpsc::channel();
            if sys::spawn_thread("sockets", move || reader.run(&received)).is_ok() {
                self.state = State::Running(requests);
            }
        }
    }

    /// Has the sockets read now, and often from now on. Waits for at most `timeout`.
    pub fn read_now(&mut self, timeout: Duration) {
        self.start();
        let (done, is_done) = mpsc::channel();
        if let State::Running(requests) = &self.state
            && requests.send(done).is_ok()
        {
            let _ = is_done.recv_timeout(timeout);
        }
    }

    /// Stops reading, and returns all that was seen.
    pub fn finish(&mut self) -> Sockets {
        self.state = State::Finished;
        let mut sockets = self.seen.lock().map(|seen| seen.clone()).unwrap_or_default();
        for Seen { socket, .. } in sockets.0.values_mut() {
            socket.recent |= socket.last_seen_at.elapsed() < 2 * PERIODS[1];
        }
        sockets
    }
}

impl Reader {
    fn run(mut self, requests: &mpsc::Receiver<mpsc::Sender<()>>) {
        let mut since = Moment::now();
        let mut request = None;
        loop {
            self.read(request.is_some());
            drop(request);
            request =
                match requests.recv_timeout((since.elapsed() / 4).clamp(PERIODS[0], PERIODS[1])) {
                    Ok(done) => {
                        since = Moment::now();
                        Some(done)
                    }
                    Err(RecvTimeoutError::Timeout) => None,
                    Err(RecvTimeoutError::Disconnected) => return,
                };
        }
    }

    fn read(&mut self, before_signal: bool) {
        // The sockets were open no earlier than this.
        let now = Moment::now();
        let (pids, job_started_at) = self.processes();
        let open: HashMap<u64, Pid> = pids.into_iter().flat_map(with_owner).collect();
        self.irrelevant.retain(|inode| open.contains_key(inode));
        self.suspected.retain(|inode| open.contains_key(inode));

        let mut sockets = self.seen.lock().map(|seen| seen.0.clone()).unwrap_or_default();
        let mut tcp = None;
        for (&inode, &pid) in &open {
            if !sockets.contains_key(&inode) && !self.irrelevant.contains(&inode) {
                let Some((address, peer_inode)) = self.look_up(inode, &mut tcp) else {
                    continue;
                };
                if !self.may_carry_sql(pid, inode, &address) {
                    self.irrelevant.insert(inode);
                    continue;
                }
                let socket = JobSocket {
                    address,
                    job_started_at,
                    last_seen_at: now,
                    recent: false,
                    is_traceable: false,
                    backend: None,
                };
                sockets.insert(inode, Seen { socket, peer_inode });
            }
            if let Some(Seen { socket, .. }) = sockets.get_mut(&inode) {
                socket.last_seen_at = now;
                socket.recent |= before_signal;
            }
        }
        let mut closed: Vec<Moment> =
            sockets.values().map(|it| it.socket.last_seen_at).filter(|&at| at < now).collect();
        closed.sort();
        if let Some(&oldest) = closed.iter().rev().nth(MAX_CLOSED) {
            sockets.retain(|_, seen| seen.socket.last_seen_at > oldest);
        }
        if let Ok(mut seen) = self.seen.lock() {
            seen.0 = sockets;
        }
    }

    /// Neither a nested pglock's connection nor one that pglock's caller left open is the job's.
    fn may_carry_sql(&self, owner: Pid, inode: u64, address: &SocketAddress) -> bool {
        let program = sys::process_name(owner).unwrap_or_default();
        let is_client = program == "psql" || program.starts_with("pg_");
        let may_lead_to_server = match address {
            SocketAddress::Tcp { peer, .. } => is_client || self.ports.contains(&peer.port()),
            SocketAddress::Unix(_) => true,
        };
        may_lead_to_server
            && program != "pglock"
            && !sys::process_sockets(Pid::this()).contains(&inode)
    }

    fn processes(&self) -> (Vec<Pid>, Moment) {
        let us = Pid::this();
        // The kernel's lists of children are far cheaper than reading all of /proc.
        let (children, all) = match sys::children(us) {
            Some(children) => (children, Vec::new()),
            None => {
                let all = sys::processes().unwrap_or_default();
                (all.iter().filter(|it| it.parent == us).map(|it| it.pid).collect(), all)
            }
        };
        let (roots, started_at) = match &self.root {
            Root::Children { spared, started_at } => {
                (children.into_iter().filter(|pid| !spared.contains(pid)).collect(), started_at)
            }
            Root::Script { pid, started_at } => (vec![*pid], started_at),
        };
        let members = tree::with_descendants(roots.into_iter().map(Process::find).collect(), &all);
        (members.iter().map(|member| member.pid).collect(), *started_at)
    }

    /// Where a socket leads, and the inode of its other end. `None` if it is not connected yet, or is
    /// noted as irrelevant. `tcp` caches the kernel's table.
    fn look_up(
        &mut self,
        inode: u64,
        tcp: &mut Option<Vec<TcpSocket>>,
    ) -> Option<(SocketAddress, Option<u64>)> {
        if let Some(socket) = sys::unix_socket(inode) {
            let peer = sys::unix_socket(socket.peer_inode).filter(|_| socket.name.is_empty());
            if let Some(peer) =
                peer.filter(|peer| String::from_utf8_lossy(&peer.name).contains(".s.PGSQL."))
            {
                return Some((SocketAddress::Unix(peer.name), Some(socket.peer_inode)));
            }
            if socket.peer_inode != 0 || !socket.name.is_empty() {
                self.irrelevant.insert(inode);
            }
            return None;
        }
        let table = tcp.get_or_insert_with(sys::tcp_sockets);
        let Some(socket) = table.iter().find(|socket| socket.inode == inode) else {
            // It may be a TCP socket that is about to connect, but is more likely of another kind.
            if !self.suspected.insert(inode) {
                self.irrelevant.insert(inode);
            }
            return None;
        };
        let address = SocketAddress::Tcp { local: socket.local, peer: socket.peer };
        match tcp_peer(table, socket) {
            Some(0) => None,
            peer_inode => Some((address, peer_inode)),
        }
    }
}

impl Sockets {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// The sockets, each with its backend if the server's processes are visible.
    pub fn resolve(&self, own_socket: BorrowedFd<'_>, own_backend: i32) -> Vec<JobSocket> {
        let has_local_peers = self.0.values().any(|seen| seen.peer_inode.is_some());
        let server = has_local_peers
            .then(|| LocalServer::find(own_socket, Pid::from_raw(own_backend)))
            .flatten();
        let resolve = |seen: &Seen| match (&server, seen.peer_inode) {
            (Some(server), Some(inode)) => {
                let backend = server.backends.get(&inode).map(|pid| pid.as_raw());
                let is_traceable = backend.is_some() || server.listens_at(&seen.socket.address);
                JobSocket { backend, is_traceable, ..seen.socket.clone() }
            }
            _ => seen.socket.clone(),
        };
        self.0.values().map(resolve).collect()
    }
}

#[cfg(all(test, target_os = "linux"))]
mod tests {
    use std::net::{TcpListener, TcpStream};
    use std::os::fd::OwnedFd;
    use std::process::Command;

    use super::*;

    #[test]
    fn a_socket_that_pglock_has_open_too_is_not_the_jobs() {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let address = listener.local_addr().unwrap();
        let inherited = OwnedFd::from(TcpStream::connect(address).unwrap());
        let _accepted = listener.accept().unwrap();
        let mut job = Command::new("cat").stdin(inherited.try_clone().unwrap()).spawn().unwrap();
        let finds_it = || {
            let root = Root::Children { spared: Vec::new(), started_at: Moment::now() };
            let watch = SocketWatch::new(root, vec![address.port()]);
            let State::Due(_, mut reader) = watch.state else { unreachable!() };
            reader.read(false);
            !watch.seen.lock().unwrap().is_empty()
        };
        let while_shared = finds_it();
        drop(inherited);
        assert_eq!((while_shared, finds_it()), (false, true));
        job.kill().and_then(|()| job.wait()).unwrap();
    }
}
