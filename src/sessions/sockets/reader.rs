//! One reading of the job's sockets: which are open, and when each last sent and received.

use std::cell::LazyCell;
use std::collections::HashMap;
use std::net::SocketAddr;
use std::time::Duration;

use nix::unistd::Pid;

use crate::job::monitor_name::is_monitor;
use crate::job::programs::Program;
use crate::job::spared::Spared;
use crate::job::tree::Children;
use crate::sessions::evidence::{JobSocket, SocketAddress, Traffic};
use crate::sys::{self, Process, SocketDiagnostics, TcpInfo, TcpLookup, TcpSocket, UnixSocket};
use crate::time::Moment;

/// The ports of PostgreSQL and PgBouncer, which count beside those in the connection settings.
const USUAL_PORTS: [u16; 2] = [5432, 6432];
/// How long a process on a busy host may take to act on a signal.
const DYING_TIME: Duration = Duration::from_millis(250);
/// How many closed sockets are remembered.
const MAX_CLOSED: usize = 1000;
/// A server or a pooler sends more than this for a login.
const LOGIN_BYTES: u64 = 200;
/// A port below this belongs to another service.
const FIRST_FREE_PORT: u16 = 1024;

/// What the readings have found.
#[derive(Clone, Default)]
pub struct Sockets {
    /// Those that may lead to a PostgreSQL server.
    pub by_inode: HashMap<u64, JobSocket>,
    /// When a socket or a process of the job last could not be read.
    pub unread_at: Option<Moment>,
    /// When the job was first about to get a signal.
    pub ending_since: Option<Moment>,
    pub period: Duration,
}

pub struct Reader {
    /// The process whose descendants are the job.
    covered: Pid,
    spared: Spared,
    ports: Vec<u16>,
    last_read_at: Option<Moment>,
    signalled_at: Moment,
    /// The job's other open sockets, so that the kernel's tables are read only for new ones.
    others: HashMap<u64, OtherSocket>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum OtherSocket {
    Irrelevant,
    /// A busy server may take long to accept it, and until then its peer is unknown.
    Unaccepted,
    /// It may be about to connect, and is looked up a second time.
    Unconnected,
    /// It is most likely of another kind, and is looked up again only before a signal.
    StillUnconnected,
    /// The table that would have it cannot be read.
    Unreadable,
}

/// What a process shows of being a client of PostgreSQL.
struct Client {
    program: Program,
    is_pglock: bool,
    /// The numbers in `PGPORT` and in PostgreSQL's URLs.
    ports: Vec<u16>,
}

impl Reader {
    /// `ports` are where pglock itself finds PostgreSQL.
    pub fn new(covered: Pid, spared: Spared, mut ports: Vec<u16>) -> Self {
        ports.extend(USUAL_PORTS);
        Self {
            covered,
            spared,
            ports,
            last_read_at: None,
            signalled_at: Moment::default(),
            others: HashMap::new(),
        }
    }

    pub fn read(&mut self, sockets: &mut Sockets, before_signal: bool) {
        let now = Moment::now();
        let (open, is_complete) = self.open_sockets();
        self.others.retain(|inode, _| open.contains_key(inode));
        let is_new = |inode: &u64| match self.others.get(inode) {
            None => !sockets.by_inode.contains_key(inode),
            Some(OtherSocket::Irrelevant) => false,
            Some(OtherSocket::Unaccepted | OtherSocket::Unconnected) => true,
            Some(OtherSocket::StillUnconnected | OtherSocket::Unreadable) => before_signal,
        };
        let new: Vec<(u64, Pid)> = open
            .iter()
            .filter(|(inode, _)| is_new(inode))
            .map(|(inode, pid)| (*inode, *pid))
            .collect();
        if !new.is_empty() {
            self.look_up(&new, sockets);
        }
        if !is_complete
            || self
                .others
                .values()
                .any(|&other| other == OtherSocket::Unreadable)
        {
            sockets.unread_at = Some(now);
        }

        self.last_read_at = Some(now);
        if before_signal {
            self.signalled_at = now;
        }
        let is_just_signalled = now < self.signalled_at + DYING_TIME;

        let mut diagnostics = SocketDiagnostics::open();
        let (mut closed, mut infos) = (Vec::new(), Vec::new());
        for (&inode, seen) in &mut sockets.by_inode {
            if !open.contains_key(&inode) {
                seen.closed_by.get_or_insert_with(Moment::now);
                closed.push(seen.last_open_at);
                continue;
            }
            seen.last_open_at = now;
            seen.closed_by = None;
            if let SocketAddress::Tcp { local, peer } = seen.address
                && let Some(diagnostics) = &mut diagnostics
                && let Some(info) = diagnostics.tcp_info(inode, local, peer)
            {
                infos.push((inode, seen, info, Moment::now()));
            }
        }
        // It must be no older than any of those.
        let not_interactive = LazyCell::new(sys::tcp_sockets_not_interactive);
        for (inode, seen, info, read_at) in infos {
            seen.note_traffic(&info, read_at, || !not_interactive.contains(&inode));
            // A process can take a while to be continued, and to die of its signal.
            let is_still_frozen = || is_just_signalled || Process::find(open[&inode]).stopped;
            seen.was_read_frozen = before_signal || (seen.was_read_frozen && is_still_frozen());
        }
        closed.sort();
        if let Some(&oldest) = closed.iter().rev().nth(MAX_CLOSED) {
            sockets
                .by_inode
                .retain(|_, seen| seen.last_open_at >= oldest);
        }
    }

    /// Each socket with a process that has it, and whether every process could be read.
    fn open_sockets(&self) -> (HashMap<u64, Pid>, bool) {
        let children = Children::without(&self.spared);
        let roots = if self.covered == Pid::this() {
            children.of(self.covered)
        } else {
            vec![self.covered]
        };
        let mut pids = Vec::new();
        children.walk(&roots, None, |pid| pids.push(pid));
        let (mut open, mut is_complete) =
            (HashMap::new(), sys::process_sockets(Pid::this()).is_some());
        for pid in pids {
            match sys::process_sockets(pid) {
                Some(inodes) => open.extend(inodes.into_iter().map(|inode| (inode, pid))),
                None => is_complete &= !Process::find(pid).is_running(),
            }
        }
        (open, is_complete)
    }

    fn look_up(&mut self, new: &[(u64, Pid)], sockets: &mut Sockets) {
        let inherited = sys::process_sockets(Pid::this()).unwrap_or_default();
        let (unix, tcp) = (sys::unix_sockets(), LazyCell::new(open_tcp_sockets));
        let (mut clients, mut lookup) = (HashMap::new(), TcpLookup::open());
        for &(inode, pid) in new {
            let client = clients.entry(pid).or_insert_with(|| Client::read(pid));
            // Neither a nested pglock's connection nor one that pglock's caller left open is the
            // job's.
            let found = if client.is_pglock || inherited.contains(&inode) {
                Err(OtherSocket::Irrelevant)
            } else if let Some(unix) = &unix
                && let Some(socket) = unix.get(&inode)
            {
                unix_connection(socket, unix)
            } else if let Some(&TcpSocket { local, peer, .. }) =
                tcp.as_ref().and_then(|it| it.get(&inode))
            {
                let is_database = self.is_database(client, peer);
                let other_end = lookup.as_mut().and_then(|it| it.find(peer, local));
                if is_database || peer.port() >= FIRST_FREE_PORT {
                    Ok(JobSocket {
                        address: SocketAddress::Tcp { local, peer },
                        peer_inode: other_end.map(|it| it.inode).filter(|&it| it != 0),
                        is_database,
                        ..JobSocket::default()
                    })
                } else {
                    Err(OtherSocket::Irrelevant)
                }
            } else if unix.is_none() || tcp.is_none() || !sys::shares_our_network(pid) {
                Err(OtherSocket::Unreadable)
            } else {
                Err(OtherSocket::Unconnected)
            };
            match (found, self.others.remove(&inode)) {
                (Ok(socket), earlier) => {
                    // One that was still unconnected at an earlier reading can be of any age.
                    let opened_after = match (self.last_read_at, earlier) {
                        (Some(last_read_at), None | Some(OtherSocket::Unconnected)) => last_read_at,
                        _ => Moment(Process::find(pid).started),
                    };
                    sockets.by_inode.insert(
                        inode,
                        JobSocket {
                            inode,
                            opened_after,
                            ..socket
                        },
                    );
                }
                (Err(OtherSocket::Unconnected), Some(_)) => {
                    self.others.insert(inode, OtherSocket::StillUnconnected);
                }
                (Err(other), _) => _ = self.others.insert(inode, other),
            }
        }
    }

    /// Any socket counts if a statement began as it sent. This one counts for later statements too.
    fn is_database(&self, client: &Client, peer: SocketAddr) -> bool {
        let is_tool = client.program.is_postgres_client();
        is_tool || self.ports.contains(&peer.port()) || client.ports.contains(&peer.port())
    }
}

fn unix_connection(
    socket: &UnixSocket,
    all: &HashMap<u64, UnixSocket>,
) -> Result<JobSocket, OtherSocket> {
    match all.get(&socket.peer_inode) {
        _ if !socket.name.is_empty() => Err(OtherSocket::Irrelevant),
        Some(peer) if sys::postgres_port(&peer.name).is_some() => Ok(JobSocket {
            address: SocketAddress::Unix {
                name: peer.name.clone(),
            },
            peer_inode: Some(socket.peer_inode),
            is_database: true,
            ..JobSocket::default()
        }),
        _ if socket.is_unaccepted => Err(OtherSocket::Unaccepted),
        _ if socket.peer_inode == 0 => Err(OtherSocket::Unconnected),
        _ => Err(OtherSocket::Irrelevant),
    }
}

/// The TCP sockets that a process has open, by inode. The kernel lists the others with inode 0: those
/// that have been closed, and those that a server has not yet accepted.
fn open_tcp_sockets() -> Option<HashMap<u64, TcpSocket>> {
    let open = sys::tcp_sockets()?.into_iter().filter(|it| it.inode != 0);
    Some(open.map(|socket| (socket.inode, socket)).collect())
}

impl JobSocket {
    fn note_traffic(
        &mut self,
        info: &TcpInfo,
        read_at: Moment,
        is_interactive: impl FnOnce() -> bool,
    ) {
        if info.bytes_received >= LOGIN_BYTES {
            self.logged_in_by.get_or_insert(read_at);
        }
        self.traffic = Some(Traffic {
            sent_at: read_at - info.since_sent,
            received_at: read_at - info.since_received,
            read_at,
            exchange: self.history.add(info, is_interactive),
            has_logged_in: info.bytes_received >= LOGIN_BYTES && info.segments_sent >= 2,
        });
    }
}

impl Client {
    fn read(pid: Pid) -> Self {
        let text = |name| sys::process_text(pid, name).unwrap_or_default();
        let words = text("environ") + &text("cmdline");
        let about_postgres = |word: &&str| {
            word.starts_with("PGPORT=") || (word.contains("postgres") && word.contains("://"))
        };
        let numbers = words
            .split('\0')
            .filter(about_postgres)
            .flat_map(|word| word.split(|c: char| !c.is_ascii_digit()));
        Self {
            program: Program::of(pid),
            is_pglock: is_monitor(pid),
            ports: numbers.filter_map(|number| number.parse().ok()).collect(),
        }
    }
}
