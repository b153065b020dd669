//! The server's other sessions, and which of them belongs to a socket of the job.

use std::collections::HashSet;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};

use super::STATEMENT_TIMEOUT;
use crate::lock::server::backend::Backend;
use crate::lock::sql::{BACKEND_START, LOCKS};
use crate::model::session::{BackendId, JobSessions, JobSocket, SocketAddress};
use crate::pg::{DbError, Row};

/// A standby that `pg_basebackup -R` made carries the job's tag, and is no part of the job. The server
/// hides the type of another role's backend, but shows that a standby's has no database.
pub const IS_CLIENT: &str = "COALESCE(backend_type = 'client backend', datid IS NOT NULL)";

/// The server's other sessions, as far as our role may see them.
pub struct Sessions {
    pub all: Vec<Session>,
    /// The server's address, if it sees our connection come from where we do.
    untranslated: Option<SocketAddr>,
}

#[derive(Clone)]
pub struct Session {
    pub id: BackendId,
    pub role: u32,
    pub name: String,
    client: Option<SocketAddr>,
    /// A session that is only connected does nothing, and behind a pooler is no longer the job's.
    pub is_busy: bool,
    /// When its transaction and its statement began, in the server's words.
    work: [Option<String>; 2],
}

impl Sessions {
    pub fn read(backend: &mut Backend) -> Result<Option<Self>, DbError> {
        // A role's own `SET role` would hide its sessions from it.
        let sql = format!(
            "SET LOCAL role = none; \
             SELECT pid, {BACKEND_START} AS started, usesysid, application_name, host(client_addr) AS address, \
               client_port, NULLIF(state, 'disabled') AS state, xact_start, query_start \
             FROM pg_stat_get_activity(NULL) WHERE usesysid IS NOT NULL AND {IS_CLIENT}"
        );
        let Some(answer) = backend.optional(&sql, STATEMENT_TIMEOUT)? else {
            return Ok(None);
        };
        let is_hidden = answer.rows_with("usesysid").any(|row| row.text("state").is_none());
        let in_transaction = if is_hidden { in_transaction(backend)? } else { None };
        let session = |row: &Row| {
            let (pid, address) = (row.get("pid")?, row.optional::<IpAddr>("address"));
            Ok(Session {
                id: BackendId { pid, started: row.optional("started") },
                role: row.get("usesysid")?,
                name: row.optional("application_name").unwrap_or_default(),
                client: address
                    .map(|it| it.to_canonical())
                    .zip(row.optional("client_port"))
                    .map(SocketAddr::from),
                is_busy: match row.text("state") {
                    Some(state) => state != "idle" && !state.ends_with("(aborted)"),
                    None => in_transaction.as_ref().is_none_or(|pids| pids.contains(&pid)),
                },
                work: [row.optional("xact_start"), row.optional("query_start")],
            })
        };
        let mut all: Vec<Session> =
            answer.rows_with("usesysid").map(session).collect::<Result<_, DbError>>()?;
        let seen_as = all.iter().find(|it| it.id.pid == backend.pid).and_then(|own| own.client);
        all.retain(|session| session.id.pid != backend.pid);
        let untranslated =
            backend.connection.tcp_addresses().filter(|(local, _)| Some(*local) == seen_as);
        Ok(Some(Self { all, untranslated: untranslated.map(|(_, server)| server) }))
    }

    /// The address under which the server would show this socket's session, if that is its own.
    fn client_address(&self, socket: &JobSocket) -> Option<SocketAddr> {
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
        (is_same && !socket.is_traceable && !socket.is_ambiguous).then_some(local)
    }

    /// The sessions at the other end of these sockets.
    pub fn behind(&self, sockets: &[JobSocket]) -> impl Iterator<Item = &Session> {
        let pids: HashSet<i32> = sockets.iter().filter_map(|socket| socket.backend).collect();
        let clients: HashSet<SocketAddr> =
            sockets.iter().filter_map(|socket| self.client_address(socket)).collect();
        self.all.iter().filter(move |session| {
            pids.contains(&session.id.pid) || session.client.is_some_and(|it| clients.contains(&it))
        })
    }

    /// Whether the job may have a session that neither its sockets nor its tag give away.
    pub fn may_hide(&self, job: &JobSessions, tags: &[String]) -> bool {
        let is_any_hidden = self.all.iter().any(|it| it.id.started.is_none() && it.is_busy);
        let is_unidentified = |socket: &&JobSocket| {
            socket.recent
                && !socket.is_traceable
                && (self.client_address(socket).is_none() || is_any_hidden)
        };
        let processes = |sockets: &mut dyn Iterator<Item = &JobSocket>| -> HashSet<i32> {
            sockets.map(|socket| socket.process).collect()
        };
        // A process that has its server is taken to use its other sockets for something else.
        let clients = processes(&mut job.sockets.iter().filter(|socket| socket.is_likely));
        let unidentified = job.sockets.iter().filter(is_unidentified);
        let likely = processes(&mut unidentified.clone().filter(|socket| socket.is_likely));
        let possible =
            processes(&mut unidentified.filter(|socket| !clients.contains(&socket.process)));

        let ours: HashSet<i32> = self.behind(&job.sockets).map(|it| it.id.pid).collect();
        let is_tagged = |session: &&Session| session.has_tag(tags);
        let tagged =
            self.all.iter().filter(is_tagged).filter(|it| !ours.contains(&it.id.pid)).count();
        let is_another_busy =
            self.all.iter().any(|it| it.is_busy && !is_tagged(&it) && !ours.contains(&it.id.pid));
        let suspected = likely.len().max(usize::from(job.has_unread || !possible.is_empty()));
        (tags.is_empty() && !likely.is_empty()) || (suspected > tagged && is_another_busy)
    }
}

/// The backends that are in a transaction. Even one that waits with no snapshot, as a concurrent index
/// build does, holds a lock on its own virtual id, and every role can see that.
fn in_transaction(backend: &mut Backend) -> Result<Option<HashSet<i32>>, DbError> {
    let sql = format!("SELECT pid FROM {LOCKS} WHERE locktype = 'virtualxid' AND granted");
    let answer = backend.optional(&sql, STATEMENT_TIMEOUT)?;
    Ok(answer.map(|it| it.rows_with("pid").filter_map(|row| row.optional("pid")).collect()))
}

impl Session {
    pub fn has_tag(&self, tags: &[String]) -> bool {
        tags.iter().any(|tag| self.name.contains(tag))
    }

    /// Whether it is still in the transaction or the statement of `earlier`, for all that we can see.
    pub fn continues(&self, earlier: &Self) -> bool {
        let is_same =
            |(now, then): (&Option<String>, &Option<String>)| now.is_some() && now == then;
        self.work == earlier.work || self.work.iter().zip(&earlier.work).any(is_same)
    }
}
