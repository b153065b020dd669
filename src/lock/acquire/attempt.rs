//! One connection's attempt at the lock.

use std::time::Duration;

use super::error::AcquireError;
use super::queue::Queue;
use crate::backend::sql::AcquireMode;
use crate::connecting::{DbError, DbErrorKind};
use crate::key::Key;
use crate::key::set::{LockSet, Sharing};
use crate::list::blocker::{self, Blocker, Reason};
use crate::list::inspect::Whom;
use crate::lock::announcement::Announcement;
use crate::lock::server::Server;
use crate::lock::worker::Worker;
use crate::nest::info::{HeldKey, LockInfo};
use crate::nest::loans::{Borrowed, Borrowing};
use crate::time::Moment;

/// How long the server gets for a statement that the lock does not depend on.
const DIAGNOSTIC_TIMEOUT: Duration = Duration::from_secs(1);
/// How long past `-w` such statements may go on.
const DIAGNOSTIC_OVERTIME: Duration = Duration::from_secs(1);
/// Without the answer we would wait for our own ancestor, so it is worth more than a diagnostic.
const CONFIRM_TIMEOUT: Duration = Duration::from_secs(4);

pub struct Attempt<'a> {
    worker: &'a Worker<'a>,
    pub server: Box<dyn Server + 'a>,
    pub opened_at: Moment,
    /// In the order of the options.
    pub keys: Vec<Key>,
    /// What is left to take, once outer holders have been asked.
    pub set: LockSet,
    pub borrowed: Borrowed,
    pub queue: Option<Queue>,
    /// Whether the set has been tried for, without joining the line.
    pub has_tried: bool,
    /// False once it is known that no session has the tag of an earlier run.
    pub may_have_earlier_sessions: bool,
    /// The set with the slot that was won, from the win on.
    pub held: Option<LockSet>,
    /// Any notification that we have yet to read was sent after this.
    pub notified_until: Moment,
}

impl<'a> Attempt<'a> {
    /// Connects, and wherever it can, tries for the lock in the first round trip.
    pub fn open(worker: &'a Worker<'a>) -> Result<Self, DbError> {
        let connected = worker.environment.connect(first_try(worker).as_ref())?;
        let set = LockSet::new(&connected.keys, worker.invocation.options.sharing);
        Ok(Self {
            worker,
            opened_at: worker.now(),
            held: connected.slot.map(|slot| set.with_slot(slot)),
            notified_until: connected.server.last_ack_sent_at(),
            server: connected.server,
            keys: connected.keys,
            set,
            borrowed: Borrowed::default(),
            queue: None,
            has_tried: connected.has_tried,
            may_have_earlier_sessions: connected.may_have_earlier_sessions,
        })
    }

    /// Takes out of the set whatever an outer holder has.
    pub fn borrow(&mut self) -> Result<Borrowing, DbError> {
        let outers = self.worker.environment.outer_holders(&self.set.keys);
        self.borrowed.is_nested |= !outers.is_empty();
        if !outers
            .iter()
            .any(|outer| outer.info.has_any(&self.set.keys))
        {
            return Ok(Borrowing::Nothing);
        }
        let Some(holders) = self
            .server
            .entries(&self.set.keys, Whom::Holders, CONFIRM_TIMEOUT)?
        else {
            return Err(DbErrorKind::Refused.because(
                "an outer pglock holds it, and the server's locks cannot be read to confirm that",
            ));
        };
        self.borrowed.take(
            self.worker.invocation,
            self.keys[0],
            &mut self.set,
            outers,
            &holders,
        )
    }

    /// Goes for the set, and returns it with its slot if it won.
    pub fn take(&mut self, mode: AcquireMode) -> Result<Option<LockSet>, DbError> {
        let slot = self.server.take(&self.set, mode)?;
        Ok(self.note_result(slot))
    }

    pub fn note_result(&mut self, slot: Option<u32>) -> Option<LockSet> {
        self.held = slot.map(|slot| self.set.with_slot(slot));
        self.held.clone()
    }

    /// Takes the lock unless the listing shows somebody in the way, and then says who. A try can
    /// also fail on another pglock's probe, which is over by the time that we read the listing.
    pub fn try_now(&mut self, passes_waiters: bool) -> Result<Try, DbError> {
        for _ in 0..5 {
            if let Some(blocker) = self.find_blocker(Whom::Contenders)?
                && !(passes_waiters && matches!(blocker.reason, Reason::Queued(_)))
            {
                return Ok(Try::Lost(Some(blocker)));
            }
            if let Some(held) = self.take(AcquireMode::Try)? {
                return Ok(Try::Won(held));
            }
        }
        Ok(Try::Lost(None))
    }

    /// Who is in the way, if the server tells us in time.
    pub fn blocker(&mut self) -> Result<Option<Box<Blocker>>, DbError> {
        match self.find_blocker(Whom::Holders)? {
            None => self.find_blocker(Whom::Contenders),
            holder => Ok(holder),
        }
    }

    fn find_blocker(&mut self, whom: Whom) -> Result<Option<Box<Blocker>>, DbError> {
        let (now, options) = (self.worker.now(), &self.worker.invocation.options);
        let end = options
            .wait
            .deadline()
            .map(|deadline| deadline + DIAGNOSTIC_OVERTIME);
        let timeout = (now + DIAGNOSTIC_TIMEOUT).capped(end).since(now);
        // The time to wait is so far over that only the status matters.
        if timeout.is_zero() {
            return Ok(None);
        }
        let entries = self
            .server
            .entries(&self.set.all_keys(), whom, timeout)?
            .unwrap_or_default();
        let blocker = blocker::find(&entries, &self.set, self.server.backend_pid());
        Ok(blocker.map(|blocker| blocker.named(&self.keys, &options.keys)))
    }

    pub fn busy(&self, blocker: Option<Box<Blocker>>) -> AcquireError {
        AcquireError::Busy {
            location: self.server.info().location.clone(),
            blocker,
        }
    }

    pub fn leave_queue(&mut self, has_won: bool) -> Result<(), DbError> {
        match self.queue.take() {
            Some(queue) => self.server.leave_line(&queue.tickets, has_won),
            None => Ok(()),
        }
    }

    /// Lets go of a lock under which no job has run. Our ticket keeps our place.
    pub fn give_back(&mut self) -> Result<(), DbError> {
        self.may_have_earlier_sessions = true;
        let Some(held) = self.held.take() else {
            // A pooler would close the backend of a client that leaves inside a transaction.
            return self.server.end_transaction();
        };
        let left = |key| (key, Announcement::Left);
        let announcements: Vec<_> = held.all_keys().into_iter().map(left).collect();
        self.server.release(&held, &announcements)
    }

    /// What nested pglocks are told. `own` is what we hold ourselves.
    pub fn lock_info(&self, own: &LockSet, token: Option<i64>) -> LockInfo {
        let invocation = self.worker.invocation;
        let mut keys = Vec::new();
        for &key in &own.keys {
            keys.push(HeldKey {
                key,
                backend: self.server.backend_pid(),
                application: invocation.application.clone(),
            });
        }
        keys.extend(self.borrowed.keys.iter().cloned());
        keys.sort_by_key(|held| held.key != self.keys[0]);
        let slot = own.slots.map(|slots| slots.first).or(self.borrowed.slot);
        LockInfo {
            keys,
            shared: own.shared,
            slot: slot.map(|slot| (self.keys[0], slot)),
            token,
            hold: None,
            survives_in: invocation
                .options
                .lease
                .survive
                .is_some()
                .then(|| invocation.location.clone()),
        }
    }
}

pub enum Try {
    Won(LockSet),
    Lost(Option<Box<Blocker>>),
}

/// The set to try for in the first round trip, unless something has to come first.
fn first_try(worker: &Worker<'_>) -> Option<LockSet> {
    let options = &worker.invocation.options;
    // An ID that has run takes no lock, which could make another host skip its own.
    if options.once.is_some() {
        return None;
    }
    let keys = options.known_keys()?;
    // A try could win a free slot where the outer holder's should be borrowed, or the key itself
    // while an outer holder is taking it back.
    let asks_outers_first = worker.invocation.nesting.is_likely
        || options.lease.survive.is_some()
        || matches!(options.sharing, Sharing::Slots(_));
    if asks_outers_first
        && worker
            .environment
            .outer_holders(&[])
            .iter()
            .any(|outer| outer.info.has_any(&keys))
    {
        return None;
    }
    Some(LockSet::new(&keys, options.sharing))
}
