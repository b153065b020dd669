//! A waiter's tickets, on a backend of its own.
//!
//! Tickets only order the waiters. The key itself does the excluding, so nothing here can let two
//! jobs run at once.

use std::time::Duration;

use super::backend::{Backend, Transaction};
use super::line::{LISTENING, Line};
use super::sql::{self, LOCKS, THIS_DATABASE, call, join, select, unlock};
use crate::model::key::Key;
use crate::model::key::derived::{FIRST_TICKET, LockMode, TICKET_STEP};
use crate::model::lock_set::LockSet;
use crate::model::time::Moment;
use crate::pg::DbError;

pub struct Queue {
    /// Each key, with our ticket for it.
    tickets: Vec<(Key, Key)>,
    pub line: Line,
    listening: bool,
    /// A nested pglock holds another lock meanwhile, which those ahead of it may be waiting for.
    is_nested: bool,
    pub next_look: Moment,
}

impl Queue {
    /// Draws one ticket for each key, above all that exist. `None` if the server does not let us.
    pub fn join(
        backend: &mut Backend,
        set: &LockSet,
        is_nested: bool,
        timeout: Duration,
    ) -> Result<Option<Self>, DbError> {
        let keys = || set.keys.iter().copied();
        let turnstiles =
            select(keys().map(|key| call("advisory_xact_lock", key.turnstile(), false)));
        let markers = keys().flat_map(|key| [key.low_marker(), key.high_marker()]);
        let markers = select(markers.map(|marker| call("advisory_lock", marker, true)));
        let families = join(keys().map(|key| format!("'{}'", key.family())), ", ");
        let tickets = keys().map(|key| {
            format!("pg_advisory_lock('{}'::int8 + drawn)", key.member(set.mode(key) as u32))
        });
        let draw = format!(
            "{turnstiles}; {markers}; \
             SELECT drawn, earlier, {} FROM (\
               SELECT COALESCE(max(objid::int8) / {TICKET_STEP} * {TICKET_STEP} + {TICKET_STEP}, \
                               {FIRST_TICKET}) AS drawn, \
                      string_agg(classid || ':' || objid, ' ' ORDER BY objid) AS earlier \
               FROM {LOCKS} WHERE classid IN ({families}) AND objid >= {FIRST_TICKET} AND objsubid = 1 \
                 AND locktype = 'advisory' AND mode = 'ExclusiveLock' AND {THIS_DATABASE}) queue",
            join(tickets, ", ")
        );
        let Some(answer) = backend.optional(&draw, timeout)? else {
            backend.query("SELECT pg_advisory_unlock_all()")?;
            return Ok(None);
        };

        let drawn: u32 = answer.get("drawn")?;
        let earlier = answer.text("earlier").unwrap_or_default().split(' ').filter_map(|word| {
            let (family, number) = word.split_once(':')?;
            Some(Key::from_columns(family.parse().ok()?, number.parse().ok()?, 1))
        });
        let wanted: Vec<_> = keys().map(|key| (key, set.mode(key))).collect();
        Ok(Some(Self {
            tickets: wanted
                .iter()
                .map(|&(key, mode)| (key, key.member(drawn + mode as u32)))
                .collect(),
            line: Line::new(Moment::now(), &wanted, earlier.collect()),
            listening: false,
            is_nested,
            next_look: Moment::now(),
        }))
    }

    pub fn is_our_turn(&self) -> bool {
        self.line.ahead().is_empty()
    }

    /// Catches up with the line, if it is time to. `longest_pause` keeps the session alive.
    pub fn advance(
        &mut self,
        backend: &mut Backend,
        set: &LockSet,
        longest_pause: Duration,
    ) -> Result<(), DbError> {
        if !self.next_look.has_passed() {
            return Ok(());
        }
        let moved = self.look(backend, set)?;
        if !self.listening && self.line.is_near_front() {
            backend.query(&join(
                set.keys.iter().map(|key| format!("LISTEN {}", key.channel())),
                "; ",
            ))?;
            self.listening = true;
            // Whoever left a moment ago was not heard.
            self.look(backend, set)?;
        }
        self.next_look = Moment::after(self.line.next_pause(moved).min(longest_pause));
        Ok(())
    }

    fn look(&mut self, backend: &mut Backend, set: &LockSet) -> Result<bool, DbError> {
        let Some(&first) = self.line.ahead().first() else {
            return Ok(false);
        };
        let first_could_go = match self.line.is_stalled(Moment::now()) {
            true => self.could_go(first, set),
            false => "false".into(),
        };
        let answer = backend.query(&format!(
            "SELECT array_to_string(ARRAY(SELECT ticket FROM unnest('{{{}}}'::int8[]) ticket \
               WHERE CASE WHEN pg_try_advisory_lock_shared(ticket) \
               THEN NOT pg_advisory_unlock_shared(ticket) ELSE true END LIMIT {}), ' ') AS present, \
             {first_could_go} AS first_could_go",
            join(self.line.ahead().iter().map(Key::to_string), ","),
            LISTENING + 1
        ))?;
        let words = answer.text("present").unwrap_or_default().split(' ');
        let present: Vec<Key> =
            words.filter_map(|word| word.parse().ok().map(Key::Single)).collect();
        Ok(self.line.on_look(Moment::now(), &present, answer.is_true("first_could_go")))
    }

    /// An expression for whether we could take the lock, and the holder of `ticket` its part of it.
    /// A nested pglock does not wait for the latter, which could be waiting for it in turn.
    fn could_go(&self, ticket: Key, set: &LockSet) -> String {
        let wants_all = |key: &&Key| {
            ticket.number_under(**key).map(LockMode::of_ticket) == Some(LockMode::Exclusive)
        };
        let theirs = set.keys.iter().find(wants_all).filter(|_| set.shared && !self.is_nested);
        join(
            [sql::is_available(set)].into_iter().chain(theirs.map(|&key| sql::is_free(key, false))),
            " AND ",
        )
    }

    /// Closing would free the tickets too, but would not wake the next in line.
    pub fn leave(self, backend: &mut Backend) -> Result<(), DbError> {
        let give_back = self.tickets.iter().flat_map(|&(key, ticket)| {
            [unlock(ticket, false), unlock(key.high_marker(), true), unlock(key.low_marker(), true)]
        });
        let tell = self
            .tickets
            .iter()
            .map(|&(key, ticket)| sql::wake_waiters(key, &format!("'{ticket}'")));
        let transaction =
            if backend.in_transaction() { Transaction::Renew } else { Transaction::AsIs };
        backend.commit_notifying(
            &format!("UNLISTEN *; {}", select(give_back.chain(tell))),
            transaction,
        )
    }
}
