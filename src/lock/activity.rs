//! The server's other sessions: which of them belongs to a socket of the job, and ending one.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::time::Duration;

use super::backend::Backend;
use super::sql::NOW;
use crate::model::session::{JobSocket, SocketAddress};
use crate::model::text::sql_literal;
use crate::model::time::Moment;
use crate::pg::{DbError, Row};

/// A backend starts a little after its client has connected, and clocks are read a little apart.
pub const SLACK: Duration = Duration::from_millis(250);
/// A session that is only connected does nothing, and behind a pooler is no longer the job's.
/// The server hides another role's state, but not its transaction.
pub const IS_BUSY: &str =
    "COALESCE(state <> 'idle', backend_xid IS NOT NULL OR backend_xmin IS NOT NULL)";

const STATEMENT_TIMEOUT: Duration = Duration::from_secs(2);

/// The server's other sessions, as far as our role may see them.
pub struct Sessions {
    pub all: Vec<Session>,
    /// The server's address, if it sees our connection come from where we do.
    untranslated: Option<SocketAddr>,
    /// How long the answer took.
    uncertainty: Duration,
}

pub struct Session {
    pub pid: i32,
    client: Option<SocketAddr>,
    /// On the server's clock, and on ours. The server hides both for another role.
    started: Option<(String, Moment)>,
    pub is_tagged: bool,
    is_busy: bool,
}

impl Sessions {
    pub fn read(backend: &mut Backend, is_tagged: &str) -> Result<Option<Self>, DbError> {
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
    pub fn belongs(&self, session: &Session, socket: &JobSocket) -> bool {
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
    pub fn can_identify(&self, socket: &JobSocket) -> bool {
        socket.is_traceable
            || (self.leads_here(socket).is_some()
                && self.all.iter().all(|it| it.started.is_some() || !it.is_busy))
    }
}

impl Session {
    /// Returns whether it was still the same session, and still met `condition`.
    pub fn terminate(&self, backend: &mut Backend, condition: &str) -> Result<bool, DbError> {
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
