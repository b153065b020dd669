//! Taking the lock back after losing the connection.
//!
//! The first round trip of each new connection takes the reclaim marker, which has every pglock that
//! has not started its job leave the key alone or give it back. Only the key renews the lease.

use std::os::fd::AsFd;
use std::sync::Arc;
use std::time::Duration;

use postgres::error::SqlState;

use super::Request;
use super::attempt::Attempt;
use super::backend::Backend;
use super::hold::Holder;
use super::inspect::{self, Whom};
use super::mailbox::{Command, Mailbox, OwnLock};
use super::redial::Redial;
use super::sessions::{self, Cleanup};
use super::sql::{self, AcquireMode, LOCKS, NOW};
use crate::model::event::{LockCommand, LockEvent};
use crate::model::listing::State;
use crate::model::notice::Notice;
use crate::model::text::sql_literal;
use crate::model::time::Moment;
use crate::pg::DbError;

/// The pause between tries grows from the first of these to the second.
const PAUSES: [Duration; 2] = [Duration::from_millis(2), Duration::from_millis(50)];
/// How long a contender that has not started may take to give the key back. Under `--survive` a
/// mistake would stop a healthy job, and otherwise only print a wrong line.
const YIELD_TIME: Duration = Duration::from_millis(500);
const SURVIVING_YIELD_TIME: Duration = Duration::from_secs(2);
const STATEMENT_TIMEOUT: Duration = Duration::from_millis(500);

struct Reclaim<'a> {
    request: &'a Request,
    mailbox: &'a Mailbox,
    lost: &'a OwnLock,
    /// Each backend that we have used, and a moment at which it existed. It may still hold locks.
    old_backends: Vec<(i32, Moment)>,
    cleanup: Option<Cleanup>,
    /// Whether the job is gone, so that the lock is no longer needed.
    releasing: bool,
    closed: bool,
    told_of_taker: bool,
}

pub fn run(request: &Arc<Request>, mailbox: &Arc<Mailbox>, lost: &OwnLock) {
    let mut reclaim = Reclaim {
        request,
        mailbox,
        lost,
        old_backends: vec![(lost.backend, lost.seen_at)],
        cleanup: None,
        releasing: false,
        closed: false,
        told_of_taker: false,
    };
    // It goes with the transaction, so not even a pooler that reuses the backend can leave it behind.
    let markers = lost
        .set
        .all_keys()
        .into_iter()
        .map(|key| sql::call("advisory_xact_lock", key.reclaim_marker(), true));
    let mut redial = Redial::new(request, lost.host_index, markers.collect());
    let mut told_of_drop = false;
    loop {
        let backend = redial.next(Duration::from_millis(5));
        reclaim.take_commands();
        let error = match backend {
            _ if reclaim.closed => return,
            Some(Ok(backend)) => match reclaim.on_connection(backend) {
                Ok(Some(holder)) => {
                    drop(redial);
                    return drop(holder.serve());
                }
                Ok(None) => return mailbox.emit(LockEvent::Released),
                Err(error) => error,
            },
            Some(Err(error)) => error,
            None => continue,
        };
        if error.is(&SqlState::INVALID_CATALOG_NAME) && !std::mem::replace(&mut told_of_drop, true)
        {
            mailbox.notify(Notice::DatabaseDropped);
        }
        if reclaim.releasing {
            return mailbox.emit(LockEvent::Disconnected(error.text));
        }
    }
}

impl<'a> Reclaim<'a> {
    fn take_commands(&mut self) {
        while !self.closed
            && let Some(command) = self.mailbox.next_command()
        {
            match command {
                Command::EndSessions(find) => {
                    self.cleanup = Some(Cleanup::of_job(find, self.lost.keys[0]))
                }
                Command::Lock(LockCommand::Release { .. }) => {
                    (self.releasing, self.cleanup) = (true, None)
                }
                Command::Close => self.closed = true,
                Command::Lock(_) | Command::Describe => {}
            }
        }
    }

    /// Returns the holder, or `None` once the job is gone and the server holds nothing for us.
    fn on_connection(&mut self, mut backend: Backend) -> Result<Option<Box<Holder<'a>>>, DbError> {
        let lease = self.request.lease;
        backend.timeout = Some(
            lease.survive.map_or(lease.keepalive, |outage| outage / 6).max(2 * STATEMENT_TIMEOUT),
        );
        self.old_backends.push((backend.pid, Moment::now()));
        self.cleanup.iter_mut().for_each(Cleanup::restart);
        let mut attempt = Attempt::new(self.request, backend, self.lost.keys.clone());
        attempt.set = self.lost.set.clone();
        let began = Moment::now();
        let mut taken_since = None;
        while attempt.take(AcquireMode::Reclaim)?.is_none() {
            // By default the old backend is left to keep the lock until the job is gone.
            if self
                .end_old_backends(&mut attempt.backend, lease.survive.is_some() || self.releasing)?
            {
                taken_since = None;
            } else if self.is_taken(&mut attempt, *taken_since.get_or_insert_with(Moment::now))?
                && self.releasing
            {
                return Ok(None);
            }
            sessions::advance(&mut self.cleanup, &mut attempt.backend, self.mailbox)?;
            let pause = (began.elapsed() / 4).clamp(PAUSES[0], PAUSES[1]).min(lease.keepalive);
            attempt.backend.connection.idle(self.mailbox.as_fd(), Moment::after(pause))?;
            self.take_commands();
            if self.closed {
                return Ok(None);
            }
        }
        // A shared lock is granted beside our old one.
        self.end_old_backends(&mut attempt.backend, true)?;
        let mut holder =
            Box::new(Holder::reclaimed(attempt, self.mailbox, self.lost, &mut self.cleanup)?);
        if !self.releasing {
            return Ok(Some(holder));
        }
        holder.release(false).map(|()| None)
    }

    /// Whether somebody else has kept the key for too long to be about to give it back.
    fn is_taken(&mut self, attempt: &mut Attempt<'_>, since: Moment) -> Result<bool, DbError> {
        let limit = if self.request.lease.survive.is_some() && !self.releasing {
            SURVIVING_YIELD_TIME
        } else {
            YIELD_TIME
        };
        if since.elapsed() >= limit && !std::mem::replace(&mut self.told_of_taker, true) {
            let holders = inspect::on_keys(
                &mut attempt.backend,
                &attempt.set.all_keys(),
                Whom::Holders,
                STATEMENT_TIMEOUT,
            )?;
            let ours = attempt.set.slots.map(|slots| slots.first);
            let mut holders: Vec<_> =
                holders.into_iter().flatten().filter(|entry| entry.state == State::Held).collect();
            holders.sort_by_key(|holder| holder.slot != ours);
            self.mailbox.notify(Notice::TakenBy(holders.into_iter().next().map(Box::new)));
            self.mailbox.emit(LockEvent::Taken);
        }
        Ok(self.told_of_taker)
    }

    /// Returns whether any old backend of ours still holds a lock, and ends them if told to.
    /// A pid can be reused, and a pooled backend goes on to other clients, so more than that must match.
    fn end_old_backends(&mut self, backend: &mut Backend, end: bool) -> Result<bool, DbError> {
        let each = self.old_backends.iter().map(|(pid, seen_at)| {
            format!(
                "pid = {pid} AND {NOW} - date_part('epoch', backend_start) >= {}",
                seen_at.elapsed().as_secs_f64() * 0.999
            )
        });
        let sql = format!(
            "SET LOCAL role = none; \
             SELECT pid AS found FROM pg_stat_get_activity(NULL) a \
             WHERE pid <> pg_backend_pid() AND application_name = {} AND ({}) \
               AND EXISTS (SELECT FROM {LOCKS} WHERE pid = a.pid AND locktype = 'advisory')",
            sql_literal(&self.request.application),
            sql::join(each, " OR ")
        );
        let Some(answer) = backend.optional(&sql, STATEMENT_TIMEOUT)? else {
            return Ok(false);
        };
        for row in answer.rows_with("found").filter(|_| end) {
            let id = crate::model::session::BackendId { pid: row.get("found")?, started: None };
            let _ = sessions::signal::terminate(backend, &id);
        }
        Ok(answer.text("found").is_some())
    }
}
