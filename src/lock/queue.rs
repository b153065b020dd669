//! A waiter's place in line, on a backend of its own.
//!
//! Tickets only order the waiters. The key itself does the excluding, so nothing here can let two
//! jobs run at once.

use std::time::Duration;

use super::backend::{Backend, column, is_true, text};
use super::claim::Claim;
use super::sql;
use crate::clock::Moment;
use crate::connect::Trouble;
use crate::key::Key;
use crate::key::derived::{TICKET_STEP, Want};

/// How often to look when no notification comes: crashed holders and other programs send none.
pub const POLL: Duration = Duration::from_millis(200);
/// A notification wakes every listening backend in the database, so only the front listens.
const LISTENING: usize = 6;
/// No line moves faster than this for each waiter, which tells the back how long it can sleep.
const QUICKEST_TURN: Duration = Duration::from_micros(1500);
/// How long a free key is left to a waiter that may be stopped, cut off or stuck on another key.
const STALL: Duration = Duration::from_secs(1);

pub struct Queue {
    /// Each key, with our ticket for it.
    tickets: Vec<(Key, Key)>,
    /// The tickets that we wait behind, earliest first, less those seen to have gone.
    ahead: Vec<Key>,
    listening: bool,
    pause: Duration,
    pub next_look: Moment,
    last_moved: Moment,
    free_since: Option<Moment>,
}

impl Queue {
    pub fn join(backend: &mut Backend, claim: &Claim) -> Result<Self, Trouble> {
        let row = backend.row(&sql::join_queue(claim))?;
        let drawn: u32 = column(&row, 0)?;
        let families: Vec<_> =
            claim.keys.iter().map(|&key| (key.family(), claim.want(key))).collect();
        let ahead = text(&row, 1).unwrap_or_default().split(' ').filter_map(|word| {
            let (family, number) = word.split_once(':')?;
            let (family, number) = (family.parse().ok()?, number.parse().ok()?);
            let (_, want) = families.iter().find(|(ours, _)| *ours == family)?;
            want.waits_behind(Want::of_ticket(number)).then(|| Key::from_columns(family, number, 1))
        });
        let ticket = |&key: &Key| (key, key.member(drawn + claim.want(key) as u32));
        Ok(Self {
            tickets: claim.keys.iter().map(ticket).collect(),
            ahead: ahead.collect(),
            listening: false,
            pause: POLL,
            next_look: Moment::now(),
            last_moved: Moment::now(),
            free_since: None,
        })
    }

    pub fn is_our_turn(&self) -> bool {
        self.ahead.is_empty()
    }

    pub fn place(&self) -> usize {
        let drawn = |ticket: &Key| ticket.columns().1 / TICKET_STEP;
        1 + self.ahead.chunk_by(|left, right| drawn(left) == drawn(right)).count()
    }

    /// A waiter that leaves announces its ticket.
    pub fn hear(&mut self, payload: &str) {
        let left = payload.parse().ok().map(Key::Single);
        self.forget(|ticket| Some(ticket) == left);
    }

    /// Catches up with the line, if it is time to. `longest_pause` keeps the session alive.
    pub fn advance(
        &mut self,
        backend: &mut Backend,
        claim: &Claim,
        longest_pause: Duration,
    ) -> Result<(), Trouble> {
        if !self.next_look.has_passed() {
            return Ok(());
        }
        let moved = self.look(backend, claim)?;
        if !self.listening && self.ahead.len() <= LISTENING {
            backend.send(&sql::listen(claim))?;
            self.listening = true;
            // Whoever left a moment ago was not heard.
            self.look(backend, claim)?;
        }
        let soonest_turn = QUICKEST_TURN * self.ahead.len().saturating_sub(LISTENING / 2) as u32;
        self.pause = match (self.listening, moved) {
            (true, _) => POLL,
            (false, true) => soonest_turn,
            (false, false) => (self.pause * 3 / 2).min(POLL).max(soonest_turn),
        };
        self.next_look = Moment::after(self.pause.min(longest_pause));
        Ok(())
    }

    fn look(&mut self, backend: &mut Backend, claim: &Claim) -> Result<bool, Trouble> {
        if self.ahead.is_empty() {
            return Ok(false);
        }
        // Testing the keys can cost the first in line its try, so it waits for cause.
        let suspicious = self.last_moved.elapsed() > STALL;
        let keys: &[Key] = if suspicious { &claim.keys } else { &[] };
        let row = backend.row(&sql::look_ahead(&self.ahead, LISTENING + 1, keys))?;
        let words = text(&row, 0).unwrap_or_default().split(' ');
        let present: Vec<Key> =
            words.filter_map(|word| word.parse().ok().map(Key::Single)).collect();
        // The server stopped looking at the last that it returned.
        let mut to_find = LISTENING + 1;
        let moved = self.forget(|ticket| {
            let gone = to_find > 0 && !present.contains(&ticket);
            to_find = to_find.saturating_sub(usize::from(!gone));
            gone
        });

        if moved || !suspicious || !is_true(&row, 1) {
            self.free_since = None;
        } else if self.free_since.get_or_insert_with(Moment::now).elapsed() > STALL {
            self.ahead.remove(0);
            self.free_since = None;
        }
        Ok(moved)
    }

    fn forget(&mut self, mut gone: impl FnMut(Key) -> bool) -> bool {
        let before = self.ahead.len();
        self.ahead.retain(|&ticket| !gone(ticket));
        let moved = self.ahead.len() < before;
        if moved {
            self.last_moved = Moment::now();
        }
        moved
    }

    pub fn leave(self, backend: &mut Backend) -> Result<(), Trouble> {
        backend.send(&sql::leave_queue(&self.tickets)).map(drop)
    }
}
