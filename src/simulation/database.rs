//! A model of PostgreSQL: sessions with their advisory locks, and the record.

use std::collections::VecDeque;

use crate::backend::signal::BackendId;
use crate::backend::sql::AcquireMode;
use crate::connecting::Notification;
use crate::invocation::RunId;
use crate::key::Key;
use crate::key::set::LockSet;
use crate::lock::server::Claim;
use crate::record::row::{Ending, PastRun, Unfinished};
use crate::time::Moment;

#[derive(Default)]
pub struct Database {
    /// A session's number is its backend's pid.
    pub sessions: Vec<ModelSession>,
    /// The numbers of those that have not ended.
    pub open: Vec<usize>,
    /// The blocked sessions, in the order in which they asked.
    pub queue: Vec<usize>,
    pub down_until: Option<Moment>,
    /// How far its clock is ahead of ours, in milliseconds.
    pub clock_offset: i64,
    /// When the record was made, on that clock.
    pub record_created: Option<i64>,
    pub unfinished: Vec<Unfinished>,
    /// The rows that have an ID, the oldest first. Every schedule uses one ID.
    pub runs_with_id: Vec<(Key, PastRun)>,
}

#[derive(Default)]
pub struct ModelSession {
    /// `None` for another program.
    pub owner: Option<usize>,
    pub application: String,
    pub is_open: bool,
    /// Each with whether it is shared.
    pub locks: Vec<(Key, bool)>,
    /// While it is blocked, the locks that it has yet to get.
    pub wanted: VecDeque<(Key, bool)>,
    pub shows_message: bool,
    pub channels: Vec<Key>,
    /// Each with the time at which it reaches the client.
    pub inbox: VecDeque<(Notification, Moment)>,
    pub last_statement_at: Option<Moment>,
    /// Nothing passes between it and its client any more.
    pub is_cut_off: bool,
    pub stalled_until: Option<Moment>,
    /// When the client hears that it has ended.
    pub ended_at: Option<Moment>,
}

impl Database {
    pub fn open_sessions(&self) -> impl Iterator<Item = (usize, &ModelSession)> {
        self.open.iter().map(|&pid| (pid, &self.sessions[pid]))
    }

    /// Whether another session has a lock on `key` that conflicts with this one.
    fn is_held_against(&self, pid: usize, key: Key, shared: bool) -> bool {
        let conflicts = |&(held, is_shared): &(Key, bool)| held == key && !(shared && is_shared);
        self.open_sessions()
            .any(|(other, session)| other != pid && session.locks.iter().any(conflicts))
    }

    /// Nobody passes a blocked session.
    pub fn is_free(&self, pid: usize, key: Key, shared: bool) -> bool {
        let conflicts =
            |&(wanted, is_shared): &(Key, bool)| wanted == key && !(shared && is_shared);
        let is_wanted = self
            .queue
            .iter()
            .any(|&other| self.sessions[other].wanted.front().is_some_and(conflicts));
        !is_wanted && !self.is_held_against(pid, key, shared)
    }

    /// The slot that a try would get, or 0 without slots.
    pub fn available(&self, pid: usize, set: &LockSet) -> Option<u32> {
        if !set
            .keys
            .iter()
            .all(|&key| self.is_free(pid, key, set.shared))
        {
            return None;
        }
        match set.slots {
            Some(slots) => (slots.first..=slots.last)
                .find(|&slot| self.is_free(pid, slots.key.member(slot), false)),
            None => Some(0),
        }
    }

    pub fn is_reclaimed(&self, pid: usize, keys: &[Key]) -> bool {
        keys.iter()
            .any(|key| self.is_held_against(pid, key.reclaim_marker(), false))
    }

    pub fn take(&mut self, pid: usize, set: &LockSet, mode: AcquireMode) -> Option<u32> {
        let has_waiter = |key: &Key| self.is_held_against(pid, key.low_marker(), false);
        if mode != AcquireMode::Reclaim && self.is_reclaimed(pid, &set.all_keys()) {
            return None;
        }
        if mode == AcquireMode::IfNoWaiters && set.keys.iter().any(has_waiter) {
            return None;
        }
        let slot = self.available(pid, set)?;
        self.sessions[pid].locks.extend(set.with_slot(slot).locks());
        Some(slot)
    }

    /// Grants the next lock that can be granted to a blocked session. Returns that session.
    pub fn grant_next(&mut self) -> Option<usize> {
        let mut passed = Vec::new();
        for (place, &pid) in self.queue.iter().enumerate() {
            let &(key, shared) = self.sessions[pid].wanted.front()?;
            if passed.contains(&key) || self.is_held_against(pid, key, shared) {
                passed.push(key);
                continue;
            }
            self.queue.remove(place);
            let session = &mut self.sessions[pid];
            session.locks.extend(session.wanted.pop_front());
            if !session.wanted.is_empty() {
                self.queue.push(pid);
            }
            return Some(pid);
        }
        None
    }

    /// Changes the runs with the ID that `is_meant` chooses. An end takes the place of `lost`.
    pub fn set_outcome(&mut self, is_meant: impl Fn(RunId) -> bool, ending: Ending) {
        for (_, row) in &mut self.runs_with_id {
            if is_meant(row.run) && ["running", "lost"].contains(&row.outcome.as_str()) {
                (row.outcome, row.status) = (ending.outcome.into(), ending.status);
            }
        }
    }

    /// Every lock, held or waited for.
    pub fn lock_table(&self) -> Vec<Claim> {
        let claim = |pid: usize, &(key, is_shared): &(Key, bool), is_granted| Claim {
            backend: BackendId {
                pid: pid as i32,
                started: None,
            },
            key,
            is_shared,
            is_granted,
            application: self.sessions[pid].application.clone(),
            is_renewing: false,
            shows_message: self.sessions[pid].shows_message,
        };
        let mut table = Vec::new();
        for (pid, session) in self.open_sessions() {
            table.extend(session.locks.iter().map(|lock| claim(pid, lock, true)));
        }
        for &pid in &self.queue {
            let wanted = self.sessions[pid].wanted.front();
            table.extend(wanted.map(|lock| claim(pid, lock, false)));
        }
        table
    }

    /// Gives back a session's locks on these keys.
    pub fn unlock(&mut self, pid: usize, keys: &[Key]) {
        let locks = &mut self.sessions[pid].locks;
        locks.retain(|(key, _)| !keys.contains(key));
    }

    pub fn end_runs(&mut self, is_meant: impl Fn(RunId) -> bool, ending: Ending) {
        self.set_outcome(&is_meant, ending);
        self.unfinished.retain(|row| !is_meant(row.run));
    }
}
