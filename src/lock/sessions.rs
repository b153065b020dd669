//! Ending the sessions that a stopped job left on the server, and waiting until they are gone.
//!
//! A session is ended only on proof that it is the job's: a socket that the job had open, or its tag.

use std::cell::Cell;
use std::collections::HashSet;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::os::fd::{AsFd, BorrowedFd};
use std::time::Duration;

use postgres::error::SqlState;

use super::attempt::Attempt;
use super::backend::Backend;
use super::sql::{NOW, join};
use super::worker::{Message, Port};
use super::{Request, startup};
use crate::model::event::LockEvent;
use crate::model::key::Key;
use crate::model::notice::Notice;
use crate::model::session::{self, JobSessions, JobSocket, SocketAddress};
use crate::model::text::sql_literal;
use crate::model::time::Moment;
use crate::pg::{DbError, Notify, Row};

const STATEMENT_TIMEOUT: Duration = Duration::from_secs(2);
/// The pause between rounds grows from the first of these to the second.
const PAUSES: [Duration; 2] = [Duration::from_millis(2), Duration::from_millis(500)];
/// A backend starts a little after its client has connected, and clocks are read a little apart.
const SLACK: Duration = Duration::from_millis(250);
/// PgBouncer leaves a backend's name as it is for a client that gives none, so a tag can be stale.
/// A tagged statement therefore counts only if it began before we did, and is ended only if it is
/// still running after this long. That spares everything but such a client's long statements.
const TAG_GRACE: Duration = Duration::from_millis(500);
/// How long the parent waits, when nobody renews the lease.
const PARENT_LIMIT: Duration = Duration::from_secs(5);
/// A session that is only connected does nothing, and behind a pooler is no longer the job's.
/// The server hides another role's state, but not its transaction.
const IS_BUSY: &str =
    "COALESCE(state <> 'idle', backend_xid IS NOT NULL OR backend_xmin IS NOT NULL)";

/// Given our own socket and backend, KEY and the database, returns the evidence.
pub type FindSessions = Box<dyn Fn(BorrowedFd<'_>, i32, Key, &str) -> JobSessions + Send>;

pub struct Cleanup {
    target: Target,
    /// Backends that have been told to end, and those that we may not tell.
    signalled: HashSet<i32>,
    denied: HashSet<i32>,
    began: Moment,
    next_round: Moment,
}

enum Target {
    Job {
        find: FindSessions,
        key: Key,
        found: Option<JobSessions>,
    },
    /// The start of their tags.
    EarlierRuns(Vec<String>),
}

/// An expression for whether no session has a tag of these keys, in any database.
pub fn none_tagged(keys: &[Key]) -> String {
    let tags: Vec<String> = keys.iter().map(|&key| session::key_tag(key)).collect();
    format!("NOT EXISTS (SELECT FROM pg_stat_get_activity(NULL) WHERE {})", has_tag(&tags))
}

fn has_tag(tags: &[String]) -> String {
    let each = tags.iter().map(|tag| format!("strpos(application_name, {}) > 0", sql_literal(tag)));
    format!("({})", join(each.chain(["false".into()]), " OR "))
}

/// Does the next round of `cleanup` if it is due, and takes it away once it is done.
pub fn advance(
    cleanup: &mut Option<Cleanup>,
    backend: &mut Backend,
    port: &Port,
) -> Result<(), DbError> {
    if let Some(current) = cleanup.as_mut().filter(|it| it.next_round.has_passed())
        && current.round(backend, &|message| port.send(message))?
    {
        *cleanup = None;
    }
    Ok(())
}

/// For the parent, after the monitor was killed.
pub fn end_sessions_now(request: &Request, find: FindSessions, notify: Notify<'_>) {
    let has_ended = Cell::new(false);
    end_on_new_connection(
        request,
        find,
        Some(Moment::after(PARENT_LIMIT)),
        &|message| match message {
            Message::Notice(notice) => notify(notice),
            Message::Event(event) => has_ended.set(event == LockEvent::SessionsEnded),
            _ => {}
        },
    );
    if !has_ended.get() {
        notify(Notice::SessionsAbandoned);
    }
}

/// Any failure shows as the lack of [`LockEvent::SessionsEnded`].
pub fn end_on_new_connection(
    request: &Request,
    find: FindSessions,
    until: Option<Moment>,
    send: &dyn Fn(Message),
) {
    let connected =
        startup::connect_resolving(request.dial(&drop), request.lease.ttl, &request.keys[..1]);
    let Ok((mut backend, keys)) = connected else {
        return;
    };
    let mut cleanup = Cleanup::of_job(find, keys[0]);
    while matches!(cleanup.round(&mut backend, send), Ok(false))
        && !until.is_some_and(Moment::has_passed)
    {
        std::thread::sleep(cleanup.next_round.remaining().min(request.lease.keepalive));
    }
}

impl Cleanup {
    pub fn of_job(find: FindSessions, key: Key) -> Self {
        Self::new(Target::Job { find, key, found: None })
    }

    /// Only for keys that we took ourselves: under a borrowed one, the outer job is still running.
    pub fn of_earlier_runs(attempt: &Attempt<'_>) -> Self {
        let tag = |&key: &Key| session::lock_tag(key, &attempt.backend.server.database);
        Self::new(Target::EarlierRuns(attempt.set.keys.iter().map(tag).collect()))
    }

    fn new(target: Target) -> Self {
        let began = Moment::now();
        Self { target, signalled: HashSet::new(), denied: HashSet::new(), began, next_round: began }
    }

    pub fn next_round(&self) -> Moment {
        self.next_round
    }

    /// What was found out on another connection may be of another server.
    pub fn restart(&mut self) {
        if let Target::Job { found, .. } = &mut self.target {
            *found = None;
        }
        self.signalled.clear();
    }

    /// Ends whatever is there, and returns whether nothing was.
    fn round(&mut self, backend: &mut Backend, send: &dyn Fn(Message)) -> Result<bool, DbError> {
        let (sockets, tags, earlier) = match &mut self.target {
            Target::EarlierRuns(tags) => (&[][..], tags.clone(), true),
            Target::Job { find, key, found } => {
                let socket = backend.connection.socket();
                let found = found.get_or_insert_with(|| {
                    find(socket.as_fd(), backend.pid, *key, &backend.server.database)
                });
                (&found.sockets[..], found.tag.iter().cloned().collect(), false)
            }
        };
        let is_tagged = format!(
            "{} AND {IS_BUSY} AND COALESCE({NOW} - date_part('epoch', least(xact_start, query_start)) >= {}, true)",
            has_tag(&tags),
            self.began.elapsed().saturating_sub(SLACK).as_secs_f64()
        );
        let Some(sessions) = Sessions::read(backend, &is_tagged)? else {
            send(Message::Notice(Notice::SessionsAbandoned));
            send(Message::Event(LockEvent::SessionsEnded));
            return Ok(true);
        };

        let mut remaining = Vec::new();
        let denied_before = self.denied.len();
        for session in &sessions.all {
            let by_socket = sockets.iter().any(|socket| sessions.belongs(session, socket));
            if !(by_socket || session.is_tagged) {
                continue;
            }
            remaining.push(session.pid);
            let is_due = by_socket || self.began.elapsed() >= TAG_GRACE;
            if is_due
                && !self.signalled.contains(&session.pid)
                && !self.denied.contains(&session.pid)
            {
                match session.terminate(backend, if by_socket { "true" } else { &is_tagged }) {
                    Ok(true) => _ = self.signalled.insert(session.pid),
                    Err(error) if error.is(&SqlState::INSUFFICIENT_PRIVILEGE) => {
                        self.denied.insert(session.pid);
                    }
                    Err(error) if !error.is_rejection => return Err(error),
                    Ok(false) | Err(_) => {}
                }
            }
        }
        let denied: Vec<i32> =
            remaining.iter().copied().filter(|pid| self.denied.contains(pid)).collect();
        if self.denied.len() > denied_before {
            send(Message::Notice(Notice::SessionsDenied { backends: denied.clone(), earlier }));
        }
        if !remaining.is_empty() {
            send(Message::Event(LockEvent::SessionsRemain { denied: !denied.is_empty() }));
            self.next_round = Moment::after((self.began.elapsed() / 4).clamp(PAUSES[0], PAUSES[1]));
            return Ok(false);
        }
        if !self.signalled.is_empty() {
            send(Message::Notice(Notice::SessionsEnded { count: self.signalled.len(), earlier }));
        }
        if tags.is_empty()
            && sockets.iter().any(|socket| socket.recent && !sessions.can_identify(socket))
        {
            send(Message::Notice(Notice::SessionsUnidentified));
        }
        send(Message::Event(LockEvent::SessionsEnded));
        Ok(true)
    }
}

/// The server's other sessions, as far as our role may see them.
struct Sessions {
    all: Vec<Session>,
    /// The server's address, if it sees our connection come from where we do.
    untranslated: Option<SocketAddr>,
    /// How long the answer took.
    uncertainty: Duration,
}

struct Session {
    pid: i32,
    client: Option<SocketAddr>,
    /// On the server's clock, and on ours. The server hides both for another role.
    started: Option<(String, Moment)>,
    is_tagged: bool,
    is_busy: bool,
}

impl Sessions {
    fn read(backend: &mut Backend, is_tagged: &str) -> Result<Option<Self>, DbError> {
        // A role's own `SET role` would hide its sessions from it.
        let sql = format!(
            "SET LOCAL role = none; \
             SELECT pid, host(client_addr) AS address, client_port, {is_tagged} AS tagged, {IS_BUSY} AS busy, \
               date_part('epoch', backend_start)::numeric AS started, {NOW} - date_part('epoch', backend_start) AS age \
             FROM pg_stat_get_activity(NULL) WHERE usesysid IS NOT NULL"
        );
        let sent_at = Moment::now();
        let Some(answer) = backend.optional(&sql, STATEMENT_TIMEOUT)? else {
            return Ok(None);
        };
        let read_at = Moment::now();
        let session = |row: &Row| {
            let age = row.optional("age").and_then(|age| Duration::try_from_secs_f64(age).ok());
            let address = row.optional::<IpAddr>("address").map(|address| address.to_canonical());
            Ok(Session {
                pid: row.get("pid")?,
                client: address.zip(row.optional("client_port")).map(SocketAddr::from),
                started: row
                    .optional("started")
                    .zip(age.map(|age| Moment(read_at.0.saturating_sub(age)))),
                is_tagged: row.is_true("tagged"),
                is_busy: row.is_true("busy"),
            })
        };
        let mut all: Vec<Session> =
            answer.rows_with("tagged").map(session).collect::<Result<_, DbError>>()?;
        let seen_as =
            all.iter().find(|session| session.pid == backend.pid).and_then(|own| own.client);
        all.retain(|session| session.pid != backend.pid);
        let untranslated =
            backend.connection.tcp_addresses().filter(|(local, _)| Some(*local) == seen_as);
        Ok(Some(Self {
            all,
            untranslated: untranslated.map(|(_, server)| server),
            uncertainty: read_at.since(sent_at),
        }))
    }

    /// Whether the server would show this socket's session under the socket's own address.
    fn leads_here(&self, socket: &JobSocket) -> Option<SocketAddr> {
        let (&SocketAddress::Tcp { local, peer }, Some(server)) =
            (&socket.address, self.untranslated)
        else {
            return None;
        };
        let is_localhost = |address: SocketAddr| {
            address.ip() == Ipv4Addr::LOCALHOST || address.ip() == Ipv6Addr::LOCALHOST
        };
        let is_same = peer == server
            || (peer.port() == server.port() && is_localhost(peer) && is_localhost(server));
        is_same.then_some(local)
    }

    /// Ports and pids are reused, so the session must also have started while the job had the socket.
    fn belongs(&self, session: &Session, socket: &JobSocket) -> bool {
        // Our reckoning of the start can only be late, by the time that the answer took.
        let in_time = |(_, started): &(String, Moment)| {
            socket.job_started_at <= *started
                && *started <= socket.last_seen_at + SLACK + self.uncertainty
        };
        match (socket.backend, self.leads_here(socket)) {
            (Some(pid), _) => pid == session.pid && session.started.as_ref().is_none_or(in_time),
            (None, Some(local)) => {
                session.client == Some(local) && session.started.as_ref().is_some_and(in_time)
            }
            (None, None) => false,
        }
    }

    /// Whether finding no session for this socket means that there is none.
    fn can_identify(&self, socket: &JobSocket) -> bool {
        socket.is_traceable
            || (self.leads_here(socket).is_some()
                && self.all.iter().all(|it| it.started.is_some() || !it.is_busy))
    }
}

impl Session {
    /// Returns whether it was still the same session, and still met `condition`.
    fn terminate(&self, backend: &mut Backend, condition: &str) -> Result<bool, DbError> {
        let started =
            self.started.as_ref().map_or("NULL".into(), |(started, _)| sql_literal(started));
        let sql = format!(
            "SET LOCAL role = none; \
             SELECT pg_terminate_backend(pid) AS signalled FROM pg_stat_get_activity({}) \
             WHERE date_part('epoch', backend_start)::numeric IS NOT DISTINCT FROM {started} AND {condition}",
            self.pid
        );
        Ok(backend.guarded(&sql, STATEMENT_TIMEOUT)?.is_true("signalled"))
    }
}
