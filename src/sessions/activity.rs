//! Reading the server's other sessions, with their times put on our own clock.

use std::collections::{HashMap, HashSet};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::time::Duration;

use super::evidence::{JobSocket, JobSockets, ServerClock, SocketAddress, TICK};
use crate::backend::signal::{BackendId, STATEMENT_TIMEOUT};
use crate::backend::sql::{BACKEND_START, LOCKS, NOW, join};
use crate::backend::transaction::{Backend, Then};
use crate::connecting::{DbError, Row};
use crate::list::identity::Identity;
use crate::sys::{self, TcpState};
use crate::time::Moment;

/// A standby that `pg_basebackup -R` made carries the job's tag, and is no part of the job. The
/// server hides the type of another role's backend, but shows that a standby's has no database.
pub const IS_CLIENT: &str = "COALESCE(backend_type = 'client backend', datid IS NOT NULL)";

/// The server's other sessions, as far as our role may see them.
pub struct Sessions {
    pub all: Vec<Session>,
    /// Our own connection: whether it is pooled, where it leads, and where the server sees it come
    /// from.
    pub is_pooled: bool,
    pub own_peer: Option<SocketAddr>,
    pub own_client: Option<SocketAddr>,
    /// Whether that is where it does come from.
    pub is_untranslated: bool,
    /// The port that the server listens on.
    pub port: u16,
    pub read_at: Moment,
    pub round_trip: Duration,
    /// How far the server's clock has moved against ours since the job started.
    pub drift: Duration,
}

#[derive(Clone, Default)]
pub struct Session {
    pub id: BackendId,
    pub role: u32,
    pub database: Option<u32>,
    pub name: String,
    pub is_pglock: bool,
    pub client: Option<SocketAddr>,
    pub link: Link,
    /// In a statement or a transaction. A session that is only connected does nothing.
    pub is_busy: bool,
    /// In a statement, for all that we can see.
    pub is_active: bool,
    pub is_copy: bool,
    pub is_repack_index: bool,
    pub waits_for_advisory_lock: bool,
    /// When its backend, its transaction and its statement began, unless the server hides that.
    pub connected: Option<Span>,
    pub transaction_began: Option<Span>,
    pub began: Option<Span>,
    /// The last two as the server printed them. They are only ever compared for equality.
    pub work: [Option<String>; 2],
    pub state_changed: Option<Span>,
}

/// The connection between a backend and its client, which may be a pooler or a proxy. It can be
/// seen only if one of its ends is on this host.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Link {
    Open,
    Closed,
    #[default]
    Unknown,
}

/// A moment that is known only to lie between these.
#[derive(Clone, Copy, Debug)]
pub struct Span {
    pub earliest: Moment,
    pub latest: Moment,
}

impl Span {
    pub fn overlaps(self, from: Moment, to: Moment) -> bool {
        self.latest >= from && self.earliest <= to
    }
}

impl Sessions {
    /// `clock` is an earlier reading of the server's clock. Unless it `is_thorough`, this takes one
    /// round trip, knows no link, and counts every session that the server hides as busy.
    pub fn read(
        backend: &mut Backend,
        clock: Option<ServerClock>,
        is_thorough: bool,
    ) -> Result<Self, DbError> {
        // A role's own `SET role` would hide its sessions from it.
        let sql = format!(
            "SET LOCAL role = none; SELECT {NOW} AS now;
             SELECT pid, usesysid, datid, application_name, host(client_addr) AS address, client_port,
                 NULLIF(state, 'disabled') AS state, wait_event = 'advisory' AS waits_for_advisory_lock,
                 query ILIKE 'copy%' AS is_copy,
                 query LIKE 'CREATE %INDEX index%ON repack.table%' AS is_repack_index,
                 {BACKEND_START} AS started,
                 date_part('epoch', xact_start) AS transaction_began,
                 date_part('epoch', query_start) AS began,
                 date_part('epoch', state_change) AS changed
             FROM pg_stat_get_activity(NULL)
             WHERE usesysid IS NOT NULL AND {IS_CLIENT}"
        );
        let answer = backend.guarded(&sql, STATEMENT_TIMEOUT)?;
        let mut server_now: f64 = answer.get("now")?;
        // A statement of its own is quick, and so tells more exactly when the clock was read.
        if is_thorough {
            server_now = backend
                .query(&format!("SELECT {NOW} AS now"), Then::Unchanged)?
                .get("now")?;
        }
        let port = backend.server.port;
        let (read_at, round_trip) = (backend.last_ack_sent_at, backend.round_trip);

        // If the clock has stepped, it may have done so before or after any of these times.
        let step = clock.map_or(0.0, |clock| clock.step(server_now, read_at, round_trip));
        let seconds = |count: f64| Duration::try_from_secs_f64(count).unwrap_or_default();
        let span = |row: &Row, column: &str| {
            let age = server_now - row.optional::<f64>(column)?;
            Some(Span {
                earliest: read_at - seconds(age - step.min(0.0)),
                latest: read_at + round_trip - seconds(age - step.max(0.0)),
            })
        };

        let is_hidden = answer
            .rows_with("usesysid")
            .any(|row| row.text("state").is_none());
        let in_transaction = if is_hidden && is_thorough {
            in_transaction(backend)?
        } else {
            None
        };
        let mut all = Vec::new();
        for row in answer.rows_with("usesysid") {
            let pid = row.get("pid")?;
            let address = row
                .optional::<IpAddr>("address")
                .map(|it| it.to_canonical());
            let (is_busy, is_active) = match row.text("state") {
                Some(state) => (
                    state != "idle" && !state.ends_with("(aborted)"),
                    !state.starts_with("idle"),
                ),
                None => {
                    let is_busy = in_transaction
                        .as_ref()
                        .is_none_or(|pids| pids.contains(&pid));
                    (is_busy, is_busy)
                }
            };
            let name: String = row.optional("application_name").unwrap_or_default();
            all.push(Session {
                id: BackendId {
                    pid,
                    started: row.optional("started"),
                },
                role: row.get("usesysid")?,
                database: row.optional("datid"),
                is_pglock: Identity::parse(&name).is_some(),
                name,
                client: address
                    .zip(row.optional("client_port"))
                    .map(SocketAddr::from),
                link: Link::Unknown,
                is_busy,
                is_active,
                is_repack_index: row.is_true("is_repack_index"),
                is_copy: row.is_true("is_copy"),
                waits_for_advisory_lock: row.is_true("waits_for_advisory_lock"),
                connected: span(row, "started"),
                transaction_began: span(row, "transaction_began"),
                began: span(row, "began"),
                state_changed: span(row, "changed"),
                work: [row.optional("transaction_began"), row.optional("began")],
            });
        }
        let own_client = all
            .iter()
            .find(|it| it.id.pid == backend.pid)
            .and_then(|own| own.client);
        all.retain(|session| session.id.pid != backend.pid);
        if is_thorough {
            note_links(&mut all, port);
        }

        let addresses = backend.connection.tcp_addresses();
        Ok(Self {
            all,
            is_pooled: backend.server.pooled,
            own_peer: addresses.map(|(_, peer)| peer),
            own_client,
            is_untranslated: addresses.is_some_and(|(local, _)| Some(local) == own_client),
            port,
            read_at,
            round_trip,
            drift: seconds(step.abs()),
        })
    }

    /// Whether it leads where our own connection does, or to the server's Unix socket.
    pub fn is_locks_address(&self, address: &SocketAddress) -> bool {
        let is_localhost =
            |it: SocketAddr| it.ip() == Ipv4Addr::LOCALHOST || it.ip() == Ipv6Addr::LOCALHOST;
        match *address {
            SocketAddress::Unix { ref name } => sys::postgres_port(name) == Some(self.port),
            SocketAddress::Tcp { peer, .. } => self.own_peer.is_some_and(|ours| {
                peer == ours
                    || (peer.port() == ours.port() && is_localhost(peer) && is_localhost(ours))
            }),
        }
    }

    /// Whether the server would show the socket's session under the socket's own address.
    pub fn shows_port_of(&self, socket: &JobSocket) -> bool {
        let is_tcp = matches!(socket.address, SocketAddress::Tcp { .. });
        is_tcp && self.is_untranslated && socket.has_locks_address && !socket.is_ambiguous
    }

    /// The sessions that come from the socket's own address and port, if it can lead to the server.
    pub fn with_port_of(&self, socket: &JobSocket) -> impl Iterator<Item = &Session> {
        let address = match socket.address {
            SocketAddress::Tcp { local, peer }
                if !socket.is_ambiguous
                    && (self.shows_port_of(socket) || peer.port() == self.port) =>
            {
                Some(local)
            }
            _ => None,
        };
        self.all
            .iter()
            .filter(move |it| it.client.is_some() && it.client == address)
    }

    /// The other sessions that a pooler would keep in one pool with this one.
    pub fn beside(&self, session: &Session) -> impl Iterator<Item = &Session> {
        let pool = |it: &Session| (it.client.map(|client| client.ip()), it.role, it.database);
        let (pid, own_pool) = (session.id.pid, pool(session));
        self.all
            .iter()
            .filter(move |other| other.id.pid != pid && pool(other) == own_pool)
    }

    /// Whether anything suggests that this session's client is a pooler.
    pub fn may_be_pooled(&self, session: &Session) -> bool {
        let comes_as_we_do = session.client.map(|it| it.ip()) == self.own_client.map(|it| it.ip());
        let is_anothers = |other: &Session| !other.name.contains("pgl.") && !other.is_pglock;
        (self.is_pooled && comes_as_we_do) || self.beside(session).any(is_anothers)
    }
}

/// The backends that are in a transaction. Even one that waits with no snapshot, as a concurrent
/// index build does, holds a lock on its own virtual id, and every role can see that.
fn in_transaction(backend: &mut Backend) -> Result<Option<HashSet<i32>>, DbError> {
    let sql = format!("SELECT pid FROM {LOCKS} WHERE locktype = 'virtualxid' AND granted");
    let answer = backend.optional(&sql, STATEMENT_TIMEOUT)?;
    Ok(answer.map(|it| {
        it.rows_with("pid")
            .filter_map(|row| row.optional("pid"))
            .collect()
    }))
}

/// Those of these backends that wait for a lock of a pglock on this host, and so could wait for ever.
pub fn blocked_by_us(backend: &mut Backend, waiting: &[i32]) -> Result<Vec<i32>, DbError> {
    let sql = format!(
        "SELECT waiter, (pg_stat_get_activity(blocker)).application_name
         FROM unnest('{{{}}}'::int4[]) waiter, unnest(pg_blocking_pids(waiter)) blocker",
        join(waiting.iter().map(i32::to_string), ",")
    );
    let Some(answer) = backend.optional(&sql, STATEMENT_TIMEOUT)? else {
        return Ok(waiting.to_vec());
    };
    let is_ours = |row: &&Row| {
        let identity = row.text("application_name").and_then(Identity::parse);
        identity.is_some_and(|it| it.is_on(&sys::host_name()))
    };
    let rows = answer.rows_with("waiter");
    Ok(rows
        .filter(is_ours)
        .filter_map(|row| row.optional("waiter"))
        .collect())
}

/// `port` is the one that the server listens on.
fn note_links(sessions: &mut [Session], port: u16) {
    let mut links = HashMap::new();
    for socket in sys::tcp_sockets().unwrap_or_default() {
        let client = if socket.peer.port() == port {
            socket.local
        } else if socket.local.port() == port {
            socket.peer
        } else {
            continue;
        };
        // Two connections can come from one address and port, and the closed one may be an old one.
        let link = links.entry(client).or_insert(Link::Closed);
        if socket.state == TcpState::Established {
            *link = Link::Open;
        }
    }
    for session in sessions {
        session.link = session
            .client
            .and_then(|it| links.get(&it).copied())
            .unwrap_or_default();
    }
}

impl Session {
    pub fn has_tag(&self, tags: &[String]) -> bool {
        tags.iter().any(|tag| self.name.contains(tag))
    }

    /// Whether the backend started while the job had the socket, and before that had logged in.
    pub fn started_during(&self, socket: &JobSocket, job: &JobSockets) -> bool {
        let latest = socket
            .logged_in_by
            .or(socket.closed_by)
            .unwrap_or(job.ended_at);
        self.connected
            .is_some_and(|it| it.overlaps(socket.opened_after - TICK, latest))
    }

    /// Whether its statement began between these, for all that we can see.
    pub fn may_have_begun(&self, from: Moment, to: Moment) -> bool {
        self.began.is_none_or(|began| began.overlaps(from, to))
    }

    /// Whether it runs a statement that could be a job's.
    pub fn is_running(&self) -> bool {
        self.is_active && !self.is_pglock
    }

    /// Whether it is still in the transaction or the statement of `earlier`, for all that we can
    /// see.
    pub fn continues(&self, earlier: &Self) -> bool {
        let is_same =
            |(now, then): (&Option<String>, &Option<String>)| now.is_some() && now == then;
        self.work == earlier.work || self.work.iter().zip(&earlier.work).any(is_same)
    }
}
