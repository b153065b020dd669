//! [`Waiting`] on a real backend: a waiter's tickets, whether it may keep its connection, and
//! watching the holder.

use std::os::fd::AsFd;
use std::time::Duration;

use postgres::error::SqlState;

use super::{RealServer, locks};
use crate::backend::session::CLEAR_NAME;
use crate::backend::sql::{self, AcquireMode, BACKEND_START, LOCKS, THIS_DATABASE};
use crate::backend::transaction::{Backend, Then};
use crate::connecting::{Answer, DbError, DbErrorKind};
use crate::key::Key;
use crate::key::derived::{FIRST_TICKET, TICKET_STEP};
use crate::key::set::LockSet;
use crate::lock::announcement::Announcement;
use crate::lock::postgres::blocking;
use crate::lock::server::{Joining, Probe, Ticket, Waiting, Watch};
use crate::record::trust::Record;
use crate::time::Moment;

const WATCH_TIMEOUT: Duration = Duration::from_secs(2);

impl RealServer<'_> {
    /// Reads the answer to a statement that has blocked.
    fn note_grant(&mut self, answer: &Answer, set: &LockSet) -> Result<u32, DbError> {
        let Some(slot) = self.note_try(answer, set)? else {
            let why = "another client left the lock on the pooled backend";
            return Err(DbErrorKind::Declined.because(why));
        };
        // The lease counts from a send, so this is also the first heartbeat.
        let backend = &mut self.backend;
        let is_local = backend.needs_transaction();
        let sql = format!("SELECT set_config('statement_timeout', '0', {is_local})");
        backend.query(&sql, Then::Keep)?;
        // The statement saw the catalogs as they were before it blocked.
        self.may_have_record = !self.invocation.options.no_record;
        Ok(slot)
    }
}

impl Waiting for RealServer<'_> {
    /// The limits are the server's, the role's and the database's. Waiters leave a fifth of each free,
    /// and from 2 to 15 connections.
    fn is_crowded(&mut self, timeout: Duration) -> Result<bool, DbError> {
        let backend = &mut self.backend;
        let sql = "SELECT current_setting('max_connections')::int
                            - current_setting('superuser_reserved_connections')::int
                            - COALESCE(current_setting('reserved_connections', true)::int, 0) AS server_limit,
                          count(*) AS server_used,
                          min(rolconnlimit) AS role_limit,
                          count(*) FILTER (WHERE usesysid = r.oid) AS role_used,
                          min(datconnlimit) AS database_limit,
                          count(*) FILTER (WHERE datid = d.oid) AS database_used
                   FROM pg_stat_get_activity(NULL), pg_roles r, pg_database d
                   WHERE datid IS NOT NULL AND rolname = session_user AND datname = current_database()";
        let Some(answer) = backend.optional(sql, within_answer_timeout(backend, timeout))? else {
            return Ok(false);
        };
        for kind in ["server", "role", "database"] {
            let limit: i64 = answer.get(&format!("{kind}_limit"))?;
            let used: i64 = answer.get(&format!("{kind}_used"))?;
            if limit >= 0 && limit - used < (limit / 5).clamp(2, 15) {
                return Ok(true);
            }
        }
        Ok(false)
    }

    /// Only if it does can two clients meet on one backend, or one client on two. A wrong "no" costs
    /// only a login for each poll.
    fn pooler_shares(&mut self) -> Result<bool, DbError> {
        let backend = &mut self.backend;
        let ours = backend.pid;
        let sql = format!("{CLEAR_NAME}; SELECT pg_catalog.pg_backend_pid() AS backend");
        let timeout = Duration::from_millis(250) + backend.round_trip;
        let theirs = backend.connection.endpoint.query_once(&sql, timeout);
        backend.query("", Then::Unchanged)?;
        Ok(
            theirs.is_ok_and(|theirs| theirs.optional("backend") == Some(ours))
                || backend.pid != ours,
        )
    }

    /// It never blocks, since a crowd that did would time out, and fill the server's log.
    fn join_line(&mut self, set: &LockSet, timeout: Duration) -> Result<Joining, DbError> {
        let backend = &mut self.backend;
        let mut turnstiles = Vec::new();
        let mut families = Vec::new();
        let mut markers = Vec::new();
        let mut tickets = Vec::new();
        for &key in &set.keys {
            turnstiles.push(sql::call("try_advisory_xact_lock", key.turnstile(), false));
            families.push(format!("'{}'", key.family()));
            markers.push(sql::call("advisory_lock", key.low_marker(), true));
            markers.push(sql::call("advisory_lock", key.high_marker(), true));
            tickets.push(format!(
                "pg_advisory_lock('{}'::int8 + drawn)",
                key.member(set.mode(key) as u32)
            ));
        }
        // The subquery is run only once the turnstiles are ours.
        let draw = format!(
            "SELECT CASE WHEN {} THEN (
               SELECT concat_ws(' ', drawn, earlier, {}, {})
               FROM (SELECT COALESCE(max(objid::int8) / {TICKET_STEP} * {TICKET_STEP} + {TICKET_STEP},
                                     {FIRST_TICKET}) AS drawn,
                            string_agg(classid || ':' || objid, ' ' ORDER BY objid) AS earlier
                     FROM {LOCKS}
                     WHERE classid IN ({}) AND objid >= {FIRST_TICKET} AND objsubid = 1
                       AND locktype = 'advisory' AND mode = 'ExclusiveLock' AND {THIS_DATABASE}) queue
             ) END AS line",
            turnstiles.join(" AND "),
            markers.join(", "),
            tickets.join(", "),
            families.join(", ")
        );
        let answer = match backend.guarded(&draw, within_answer_timeout(backend, timeout)) {
            Err(error) if error.is_rejection => {
                backend.query("SELECT pg_advisory_unlock_all()", Then::Unchanged)?;
                let is_final = error.is(&SqlState::INSUFFICIENT_PRIVILEGE);
                return Ok(if is_final {
                    Joining::Forbidden
                } else {
                    Joining::TryAgain
                });
            }
            answer => answer?,
        };
        let mut fields = answer.text("line").unwrap_or_default().split(' ');
        let Some(drawn) = fields.next().and_then(|field| field.parse::<u32>().ok()) else {
            return Ok(Joining::TryAgain);
        };
        let earlier = fields.filter_map(|field| {
            let (family, number) = field.split_once(':')?;
            Some(Key::from_columns(
                family.parse().ok()?,
                number.parse().ok()?,
                1,
            ))
        });
        let ticket = |&key: &Key| Ticket {
            key,
            lock: key.member(drawn + set.mode(key) as u32),
        };
        Ok(Joining::Joined {
            tickets: set.keys.iter().map(ticket).collect(),
            earlier: earlier.collect(),
        })
    }

    fn poll_line(
        &mut self,
        tickets: &[Key],
        most: usize,
        probe: Option<Probe<'_>>,
    ) -> Result<(Vec<Key>, bool), DbError> {
        let backend = &mut self.backend;
        let probe = probe.map_or("false".into(), |probe| {
            let other = probe.exclusive.map(|key| sql::is_free(key, false));
            let tests = [sql::is_available(probe.set)].into_iter().chain(other);
            sql::join(tests, " AND ")
        });
        let answer = backend.query(
            &format!(
                "SELECT array_to_string(ARRAY(
                      SELECT ticket
                      FROM unnest('{{{}}}'::int8[]) ticket
                      WHERE CASE WHEN pg_try_advisory_lock_shared(ticket)
                                 THEN NOT pg_advisory_unlock_shared(ticket) ELSE true END
                      LIMIT {most}), ' ') AS present,
                    {probe} AS probe",
                sql::join(tickets, ",")
            ),
            Then::Unchanged,
        )?;
        let present = answer.text("present").unwrap_or_default().split(' ');
        let present = present.filter_map(|ticket| ticket.parse().ok().map(Key::Single));
        Ok((present.collect(), answer.is_true("probe")))
    }

    /// Closing would free the tickets too, but would not wake the next in line.
    fn leave_line(&mut self, tickets: &[Ticket], has_won: bool) -> Result<(), DbError> {
        let backend = &mut self.backend;
        let mut columns = Vec::new();
        for ticket in tickets {
            columns.push(sql::unlock(ticket.lock, false));
            columns.push(sql::unlock(ticket.key.high_marker(), true));
            columns.push(sql::unlock(ticket.key.low_marker(), true));
        }
        for ticket in tickets {
            columns.push(sql::wake_waiters(
                ticket.key,
                &Announcement::Ticket(ticket.lock).payload(),
            ));
            if !has_won {
                columns.push(sql::wake_waiters(ticket.key, &Announcement::Left.payload()));
            }
        }
        let sql = format!("UNLISTEN *; {}", sql::select(columns));
        let then = if backend.in_transaction() {
            Then::Renew
        } else {
            Then::Commit
        };
        backend.notify(&sql, then)
    }

    /// The server ends the wait at `deadline`, which needs no second connection. Where it can, it
    /// also notices a client that has been killed.
    fn block(
        &mut self,
        set: &LockSet,
        deadline: Option<Moment>,
        gives_up: &mut dyn FnMut() -> bool,
    ) -> Result<Option<u32>, DbError> {
        let backend = &mut self.backend;
        let is_local = backend.needs_transaction();
        // The setting takes at most 24 days.
        let limit = deadline.map_or(0, |deadline| {
            deadline.remaining().as_millis().clamp(1, i32::MAX as u128)
        });
        backend.query(&format!(
            "SELECT CASE WHEN current_setting('server_version_num')::int >= 140000 AND version() ~ 'linux'
                         THEN set_config('client_connection_check_interval', '1000', {is_local}) END,
                    set_config('statement_timeout', '{limit}', {is_local})"
        ), Then::Keep)?;
        let take = |backend: &mut Backend| locks::take(backend, set, AcquireMode::Block);
        let blocked = blocking::run(backend, take, self.monitor.as_fd(), gives_up);
        let answer = blocked.map_err(|error| {
            DbErrorKind::Refused.because(format_args!("cannot start a thread: {error}"))
        })?;
        match answer.map(|answer| self.note_grant(&answer?, set)) {
            Some(Err(error)) if error.is(&SqlState::QUERY_CANCELED) => Ok(None),
            slot => slot.transpose(),
        }
    }

    fn watch(&mut self, keys: &[Key]) -> Result<Option<Watch>, DbError> {
        if !self.may_have_record {
            return Ok(None);
        }
        let backend = &mut self.backend;
        let Some(record) = Record::open(backend, WATCH_TIMEOUT)? else {
            return Ok(Some(Watch {
                unfinished: Vec::new(),
                activity: vec![None; keys.len()],
            }));
        };
        // Copying all of an untrusted record for each poll would cost too much.
        record.check_trust()?;
        let columns = keys.iter().enumerate().map(|(index, &key)| {
            format!(
                "(SELECT pid || ' ' || {BACKEND_START} || ' ' || date_part('epoch', state_change)::numeric
                  FROM {LOCKS}
                  JOIN pg_stat_get_activity(NULL) USING (pid)
                  WHERE {} AND {THIS_DATABASE} AND locktype = 'advisory'
                    AND mode = 'ExclusiveLock' AND granted AND state <> 'disabled') AS activity{index}",
                sql::is_lock_on(key)
            )
        });
        let then = format!("SET LOCAL role = none; {}", sql::select(columns));
        let (unfinished, answer) = record.unfinished(backend, keys, &then, WATCH_TIMEOUT)?;
        let activity = (0..keys.len()).map(|index| answer.optional(&format!("activity{index}")));
        Ok(Some(Watch {
            unfinished,
            activity: activity.collect(),
        }))
    }
}

/// The server has to give up on a statement before we give up on the connection.
fn within_answer_timeout(backend: &Backend, timeout: Duration) -> Duration {
    timeout.min(backend.timeout.unwrap_or(Duration::MAX) / 5 * 4)
}
