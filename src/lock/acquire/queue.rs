//! A waiter's tickets, on a backend of its own.
//!
//! Tickets only order the waiters. The key itself does the excluding, so nothing here can let two
//! jobs run at once.

use super::line::{LISTENING, Line};
use crate::connecting::DbError;
use crate::key::Key;
use crate::key::derived::LockMode;
use crate::key::set::LockSet;
use crate::lock::server::{Probe, Server, Ticket};
use crate::lock::worker::Worker;
use crate::time::Moment;

pub struct Queue {
    pub tickets: Vec<Ticket>,
    pub line: Line,
    pub is_listening: bool,
    /// A nested pglock holds another lock meanwhile, which those ahead of it may be waiting for.
    is_nested: bool,
    pub next_poll: Moment,
}

impl Queue {
    pub fn new(
        now: Moment,
        set: &LockSet,
        tickets: Vec<Ticket>,
        earlier: Vec<Key>,
        is_nested: bool,
    ) -> Self {
        Self {
            tickets,
            line: Line::new(now, set, earlier),
            is_listening: false,
            is_nested,
            next_poll: now,
        }
    }

    pub fn is_our_turn(&self) -> bool {
        self.line.ahead().is_empty()
    }

    /// Catches up with the line. Returns whether we have just begun to listen.
    pub fn advance(
        &mut self,
        worker: &Worker<'_>,
        server: &mut dyn Server,
        set: &LockSet,
    ) -> Result<bool, DbError> {
        let has_moved = self.poll(worker, server, set)?;
        let begins_to_listen = !self.is_listening && self.line.is_near_front();
        if begins_to_listen {
            server.listen(&set.keys)?;
            self.is_listening = true;
            // We missed the NOTIFY of whoever left a moment ago.
            self.poll(worker, server, set)?;
        }
        // The polls also keep the session alive.
        let pause = self
            .line
            .next_pause(has_moved)
            .min(worker.invocation.options.lease.keepalive);
        self.next_poll = worker.now() + pause;
        Ok(begins_to_listen)
    }

    fn poll(
        &mut self,
        worker: &Worker<'_>,
        server: &mut dyn Server,
        set: &LockSet,
    ) -> Result<bool, DbError> {
        let Some(&first) = self.line.ahead().first() else {
            return Ok(false);
        };
        let probe = self
            .line
            .is_stalled(worker.now())
            .then(|| self.probe(first, set));
        let (present, first_could_go) =
            server.poll_line(self.line.ahead(), LISTENING + 1, probe)?;
        Ok(self.line.on_poll(worker.now(), &present, first_could_go))
    }

    /// Whether we could take the lock, and the holder of `ticket` its part of it. A nested pglock
    /// does not wait for the latter, which could be waiting for it in turn.
    fn probe<'a>(&self, ticket: Key, set: &'a LockSet) -> Probe<'a> {
        let wants_exclusively = |key: &Key| {
            ticket.number_under(*key).map(LockMode::of_ticket) == Some(LockMode::Exclusive)
        };
        let mut exclusive = None;
        if set.shared && !self.is_nested {
            exclusive = set.keys.iter().copied().find(wants_exclusively);
        }
        Probe { set, exclusive }
    }
}
