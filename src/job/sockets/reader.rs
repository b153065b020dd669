//! One reading of the job's sockets, and the evidence that a socket leads to PostgreSQL.

use std::cell::LazyCell;
use std::collections::HashMap;
use std::net::{IpAddr, SocketAddr};

use nix::unistd::Pid;

use super::{Root, Seen, Sockets};
use crate::job::tree::Children;
use crate::model::session::{JobSocket, SocketAddress};
use crate::model::time::Moment;
use crate::sys::{self, Process};

/// The ports of PostgreSQL and PgBouncer, which count beside those in the connection settings.
const USUAL_PORTS: [u16; 2] = [5432, 6432];
/// How many closed sockets are remembered.
const MAX_CLOSED: usize = 1000;

pub struct Reader {
    root: Root,
    ports: Vec<u16>,
    server: Option<IpAddr>,
    /// The job's other open sockets, so that the kernel's tables are read only for new ones.
    others: HashMap<u64, Other>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Other {
    Irrelevant,
    /// It may be about to connect, and gets a second look.
    Unconnected,
    /// It is most likely of another kind, and is looked up again only before a signal.
    StillUnconnected,
    /// The table that would have it cannot be read.
    Unreadable,
}

/// What a process shows of being a client of PostgreSQL.
struct Client {
    name: String,
    /// The numbers in its variables and arguments that speak of PostgreSQL.
    ports: Vec<u16>,
    has_libpq: bool,
}

impl Reader {
    pub fn new(root: Root, mut ports: Vec<u16>, server: Option<IpAddr>) -> Self {
        ports.extend(USUAL_PORTS);
        Self { root, ports, server, others: HashMap::new() }
    }

    pub fn read(&mut self, sockets: &mut Sockets, before_signal: bool) {
        let now = Moment::now();
        let (open, is_complete) = self.open_sockets();
        self.others.retain(|inode, _| open.contains_key(inode));
        let is_new = |inode: &u64| match self.others.get(inode) {
            None => !sockets.by_inode.contains_key(inode),
            Some(Other::Irrelevant) => false,
            Some(Other::Unconnected) => true,
            Some(Other::StillUnconnected | Other::Unreadable) => before_signal,
        };
        let new: Vec<(u64, Pid)> = open
            .iter()
            .filter(|(inode, _)| is_new(inode))
            .map(|(inode, pid)| (*inode, *pid))
            .collect();
        if !new.is_empty() {
            self.look_up(&new, sockets, now);
        }
        if !is_complete || self.others.values().any(|&other| other == Other::Unreadable) {
            sockets.unread_at = Some(now);
        }

        let mut closed = Vec::new();
        for (inode, seen) in &mut sockets.by_inode {
            match open.contains_key(inode) {
                true => seen.last_at = now,
                false => closed.push(seen.last_at),
            }
        }
        closed.sort();
        if let Some(&oldest) = closed.iter().rev().nth(MAX_CLOSED) {
            sockets.by_inode.retain(|_, seen| seen.last_at >= oldest);
        }
    }

    /// Each socket with a process that has it, and whether every process could be read.
    fn open_sockets(&self) -> (HashMap<u64, Pid>, bool) {
        let children = Children::new();
        let mut pids = match &self.root {
            Root::Children { spared } => {
                children.of(Pid::this()).into_iter().filter(|pid| !spared.contains(pid)).collect()
            }
            Root::Script(pid) => vec![*pid],
        };
        children.walk(&pids.clone(), None, |pid| pids.push(pid));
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

    fn look_up(&mut self, new: &[(u64, Pid)], sockets: &mut Sockets, now: Moment) {
        let inherited = sys::process_sockets(Pid::this()).unwrap_or_default();
        let (unix, tcp) = (sys::unix_sockets(), LazyCell::new(sys::tcp_sockets));
        let by_ends = LazyCell::new(|| -> HashMap<(SocketAddr, SocketAddr), u64> {
            tcp.iter().flatten().map(|(&inode, it)| ((it.local, it.peer), inode)).collect()
        });
        let mut clients = HashMap::new();
        for &(inode, pid) in new {
            let client = clients.entry(pid).or_insert_with(|| Client::read(pid));
            // Neither a nested pglock's connection nor one that pglock's caller left open is the job's.
            let found = if client.name == "pglock" || inherited.contains(&inode) {
                Err(Other::Irrelevant)
            } else if let Some((unix, socket)) =
                unix.as_ref().and_then(|it| Some((it, it.get(&inode)?)))
            {
                let peer = unix.get(&socket.peer_inode).filter(|_| socket.name.is_empty());
                match peer.filter(|it| String::from_utf8_lossy(&it.name).contains(".s.PGSQL.")) {
                    Some(it) => {
                        Ok((SocketAddress::Unix(it.name.clone()), true, Some(socket.peer_inode)))
                    }
                    None if socket.peer_inode == 0 && socket.name.is_empty() => {
                        Err(Other::Unconnected)
                    }
                    None => Err(Other::Irrelevant),
                }
            } else if let Some(&sys::TcpSocket { local, peer }) =
                tcp.as_ref().and_then(|it| it.get(&inode))
            {
                let peer_inode = by_ends.get(&(peer, local)).copied();
                let address = SocketAddress::Tcp { local, peer };
                let is_likely = self.is_likely(client, peer);
                is_likely.map(|is_likely| (address, is_likely, peer_inode)).ok_or(Other::Irrelevant)
            } else if unix.is_none() || tcp.is_none() || !sys::shares_our_network(pid) {
                Err(Other::Unreadable)
            } else {
                Err(Other::Unconnected)
            };
            match found {
                Ok((address, is_likely, peer_inode)) => {
                    let socket = JobSocket::new(address, pid.as_raw(), is_likely);
                    sockets.by_inode.insert(inode, Seen { socket, peer_inode, last_at: now });
                    self.others.remove(&inode);
                }
                Err(Other::Unconnected) if self.others.contains_key(&inode) => {
                    self.others.insert(inode, Other::StillUnconnected);
                }
                Err(other) => _ = self.others.insert(inode, other),
            }
        }
    }

    /// Whether `peer` is likely or only possible as a server, or `None` if nothing suggests it.
    fn is_likely(&self, client: &Client, peer: SocketAddr) -> Option<bool> {
        let is_tool = client.name == "psql" || client.name.starts_with("pg_");
        let is_known = self.ports.contains(&peer.port()) || client.ports.contains(&peer.port());
        let is_beside_server = self.server == Some(peer.ip());
        let is_possible = peer.port() != 0 && (client.has_libpq || is_beside_server);
        (is_tool || is_known || is_possible).then_some(is_tool || is_known)
    }
}

impl Client {
    fn read(pid: Pid) -> Self {
        let text = |name| sys::process_text(pid, name).unwrap_or_default();
        let words = text("environ") + &text("cmdline");
        let about_postgres = |word: &&str| {
            (word.starts_with("PG") && !word.starts_with("PGLOCK_"))
                || word.to_ascii_lowercase().contains("postgres")
        };
        let numbers = words
            .split('\0')
            .filter(about_postgres)
            .flat_map(|word| word.split(|c: char| !c.is_ascii_digit()));
        Self {
            name: sys::process_name(pid).unwrap_or_default(),
            ports: numbers.filter_map(|number| number.parse().ok()).collect(),
            has_libpq: text("maps").contains("/libpq"),
        }
    }
}
