//! Ending the sessions that a stopped job left on the server, and waiting until they are gone.
//!
//! A session is ended only on proof that it is the job's: a socket that the job had open, or its tag.

use std::cell::Cell;
use std::collections::HashSet;
use std::os::fd::AsFd;
use std::time::Duration;

use postgres::error::SqlState;

use super::activity::{IS_BUSY, SLACK, Sessions};
use super::backend::Backend;
use super::mailbox::{FindSessions, Mailbox, Message};
use super::sql::{NOW, join};
use super::{Request, startup};
use crate::model::event::LockEvent;
use crate::model::key::Key;
use crate::model::notice::{Notice, Notify};
use crate::model::session::{self, JobSessions};
use crate::model::text::sql_literal;
use crate::model::time::Moment;
use crate::pg::DbError;

/// The pause between rounds grows from the first of these to the second.
const PAUSES: [Duration; 2] = [Duration::from_millis(2), Duration::from_millis(500)];
/// PgBouncer leaves a backend's name as it is for a client that gives none, so a tag can be stale.
/// A tagged statement therefore counts only if it began before we did, and is ended only if it is
/// still running after this long. That spares everything but such a client's long statements.
const TAG_GRACE: Duration = Duration::from_millis(500);
/// How long the parent waits, when nobody renews the lease.
const PARENT_LIMIT: Duration = Duration::from_secs(5);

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
    mailbox: &Mailbox,
) -> Result<(), DbError> {
    if let Some(current) = cleanup.as_mut().filter(|it| it.next_round.has_passed())
        && current.round(backend, &|message| mailbox.send(message))?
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
    pub fn of_earlier_runs(keys: &[Key], database: &str) -> Self {
        Self::new(Target::EarlierRuns(
            keys.iter().map(|&key| session::lock_tag(key, database)).collect(),
        ))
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
