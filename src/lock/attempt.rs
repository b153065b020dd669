//! One connection's attempt at the lock.

use std::time::Duration;

use postgres::error::SqlState;

use super::backend::{Backend, Transaction};
use super::nest::{self, Borrowed, Borrowing};
use super::queue::Queue;
use super::sql::{self, AcquireMode, Scope};
use super::{Request, inspect, sessions, startup};
use crate::model::blocker::{self, Blocker, Reason};
use crate::model::key::{Key, KeySpec};
use crate::model::listing::Entry;
use crate::model::lock_set::{LockSet, Sharing};
use crate::model::notice::Notify;
use crate::model::time::Moment;
use crate::pg::{Connection, DbError, DbErrorKind};

/// How long the server gets for a statement that the lock does not depend on.
const DIAGNOSTIC_TIMEOUT: Duration = Duration::from_secs(1);
/// How long past `-w` such statements may go on.
const DIAGNOSTIC_OVERTIME: Duration = Duration::from_secs(1);

pub struct Attempt<'a> {
    pub request: &'a Request,
    pub backend: Backend,
    /// In the order of the request's keys.
    pub keys: Vec<Key>,
    /// What is left to take, once outer holders have been asked.
    pub set: LockSet,
    pub borrowed: Borrowed,
    pub queue: Option<Queue>,
    /// Whether the set has been tried for, without joining the queue.
    pub has_tried: bool,
    /// False once it is known that no session has the tag of an earlier run.
    pub may_have_earlier_sessions: bool,
}

#[derive(Clone, Copy)]
pub struct Win {
    pub slot: u32,
    pub scope: Scope,
    /// Whether a leader had every key on offer. Only a try under `--survive` asks.
    pub was_offered: bool,
}

/// Why an attempt ended without the lock.
pub enum AcquireError {
    Cancelled,
    Busy { location: String, blocker: Option<Box<Blocker>> },
    Db(DbError),
}

impl From<DbError> for AcquireError {
    fn from(error: DbError) -> Self {
        Self::Db(error)
    }
}

pub enum Try {
    Won(Win),
    Lost(Option<Box<Blocker>>),
}

impl<'a> Attempt<'a> {
    /// Connects, and wherever it can, tries for the lock in the first round trip.
    pub fn open(request: &'a Request, notify: Notify<'_>) -> Result<(Self, Option<Win>), DbError> {
        let known: Option<Vec<Key>> = request.keys.iter().map(KeySpec::known).collect();
        // A try could win a free slot where the outer holder's should be borrowed, or the key itself
        // while an outer holder is taking it back.
        let looks_first = request.nesting.is_likely
            || request.lease.survive.is_some()
            || matches!(request.sharing, Sharing::Slots(_));
        let Some(keys) = known.filter(|keys| !(looks_first && nest::is_offered(request, keys)))
        else {
            return Ok((Self::open_without_trying(request, notify)?, None));
        };
        let set = LockSet::new(&keys, request.sharing);
        let columns = |connection: &Connection| {
            let mut may_take = startup::is_direct(&request.application);
            // Planning the second test is a quarter of the server's work for this statement.
            if !connection.leads_to_postgres() {
                may_take = format!("{may_take} OR {}", may_take_on_pooled_backend(&set));
            }
            let take = sql::take(&set, request.scope(), AcquireMode::IfNoWaiters);
            let untagged = request
                .tag_sessions
                .then(|| format!("{} AS untagged", sessions::none_tagged(&keys)));
            [format!("CASE WHEN {may_take} THEN {take} END AS slot")]
                .into_iter()
                .chain(untagged)
                .collect()
        };
        let (backend, answer) = startup::connect(request.dial(notify), request.lease.ttl, columns)?;
        let win = answer.optional("slot").map(|slot| Win {
            slot,
            scope: request.scope(),
            was_offered: false,
        });
        let mut attempt = Self::new(request, backend, keys);
        attempt.may_have_earlier_sessions = win.is_none() || !answer.is_true("untagged");
        attempt.has_tried = answer.rows_with("slot").next().is_some();
        if win.is_none() {
            attempt.backend.run("", Transaction::Commit)?;
        }
        Ok((attempt, win))
    }

    fn open_without_trying(request: &'a Request, notify: Notify<'_>) -> Result<Self, DbError> {
        let (backend, keys) =
            startup::connect_resolving(request.dial(notify), request.lease.ttl, &request.keys)?;
        Ok(Self::new(request, backend, keys))
    }

    pub fn new(request: &'a Request, backend: Backend, keys: Vec<Key>) -> Self {
        let (set, borrowed) = (LockSet::new(&keys, request.sharing), Borrowed::default());
        Self {
            request,
            backend,
            keys,
            set,
            borrowed,
            queue: None,
            has_tried: false,
            may_have_earlier_sessions: true,
        }
    }

    pub fn borrow(&mut self) -> Result<Borrowing, DbError> {
        nest::borrow(
            self.request,
            &mut self.backend,
            self.keys[0],
            &mut self.set,
            &mut self.borrowed,
        )
    }

    /// Goes for the set. On a backend of our own the locks are session locks, whatever `--xact` says.
    /// Where only a transaction keeps a lock safe, a win leaves one open.
    pub fn take(&mut self, mode: AcquireMode) -> Result<Option<Win>, DbError> {
        let backend = &mut self.backend;
        let (was_open, pooled) = (backend.in_transaction(), backend.server.pooled);
        let scope = if pooled && mode != AcquireMode::Reclaim {
            self.request.scope()
        } else {
            Scope::Session
        };
        let mut take = sql::take(&self.set, scope, mode);
        if pooled {
            take = format!("CASE WHEN {} THEN {take} END", may_take_on_pooled_backend(&self.set));
        }
        let mut sql = format!("SELECT {take} AS slot");
        let may_be_offered =
            self.request.lease.survive.is_some() && !self.set.shared && !self.set.keys.is_empty();
        if mode == AcquireMode::Try && may_be_offered {
            // An offer ends as soon as the key is taken, so the next round trip would be too late.
            sql = format!(
                "SELECT slot, CASE WHEN slot IS NOT NULL THEN {} END AS offered FROM ({sql}) taken",
                sql::all_are_offered(&self.set.keys)
            );
        }
        let transaction =
            if backend.needs_transaction() { Transaction::Open } else { Transaction::AsIs };
        let answer = backend.run(&sql, transaction).map_err(|error| {
            match pooled && error.is(&SqlState::INSUFFICIENT_PRIVILEGE) {
                true => DbErrorKind::Refused.because(format_args!(
                    "{error}; behind a pooler pglock needs it, to rule out a lock that another client left"
                )),
                false => error,
            }
        })?;
        let was_offered = answer.is_true("offered");
        let win = answer.optional("slot").map(|slot| Win { slot, scope, was_offered });
        if win.is_none() && backend.in_transaction() && !was_open {
            backend.run("", Transaction::Commit)?;
        }
        Ok(win)
    }

    /// Takes the lock unless the listing shows somebody in the way, and then says who. A try can
    /// also fail on another pglock's test, which is over by the time we look.
    pub fn try_now(&mut self, passes_waiters: bool) -> Result<Try, DbError> {
        for _ in 0..5 {
            let blocker = self.find_blocker(inspect::Whom::Contenders)?;
            let blocker =
                blocker.filter(|it| !(passes_waiters && matches!(it.reason, Reason::Queued(_))));
            if blocker.is_some() {
                return Ok(Try::Lost(blocker));
            }
            if let Some(win) = self.take(AcquireMode::Try)? {
                return Ok(Try::Won(win));
            }
        }
        Ok(Try::Lost(None))
    }

    /// Who is in the way, if the server tells us in time.
    pub fn blocker(&mut self) -> Result<Option<Box<Blocker>>, DbError> {
        match self.find_blocker(inspect::Whom::Holders)? {
            None => self.find_blocker(inspect::Whom::Contenders),
            holder => Ok(holder),
        }
    }

    fn find_blocker(&mut self, whom: inspect::Whom) -> Result<Option<Box<Blocker>>, DbError> {
        let Some(timeout) = self.diagnostic_timeout() else {
            return Ok(None);
        };
        let entries = inspect::on_keys(&mut self.backend, &self.set.all_keys(), whom, timeout)?;
        Ok(self.blocker_among(&entries.unwrap_or_default()))
    }

    fn blocker_among(&self, entries: &[Entry]) -> Option<Box<Blocker>> {
        let blocker = blocker::find(entries, &self.set, self.backend.pid)?;
        let typed = self.keys.iter().position(|&key| key == blocker.key)?;
        Some(Box::new(Blocker { name: self.request.keys[typed].to_string(), ..blocker }))
    }

    /// `None` once the time to wait is so far over that only the status matters.
    pub fn diagnostic_timeout(&self) -> Option<Duration> {
        let end = self.request.wait.deadline().map(|deadline| deadline + DIAGNOSTIC_OVERTIME);
        Some(Moment::after(DIAGNOSTIC_TIMEOUT).capped(end).remaining())
            .filter(|left| !left.is_zero())
    }

    pub fn busy(&self, blocker: Option<Box<Blocker>>) -> AcquireError {
        AcquireError::Busy { location: self.backend.location().to_owned(), blocker }
    }

    pub fn leave_queue(&mut self) -> Result<(), DbError> {
        self.queue.take().map_or(Ok(()), |queue| queue.leave(&mut self.backend))
    }
}

/// A pooler may roll back and reuse the backend, so nothing is taken there on a standby either.
fn may_take_on_pooled_backend(set: &LockSet) -> String {
    format!("NOT pg_is_in_recovery() AND {}", sql::nothing_inherited(set))
}

pub enum Availability {
    Free,
    Busy { location: String, blocker: Box<Blocker> },
}

/// `--check`: whether `-n` would get the lock. It reads `pg_locks`, and takes nothing.
pub fn check(request: &Request, notify: Notify<'_>) -> Result<Availability, DbError> {
    let mut attempt = Attempt::open_without_trying(request, notify)?;
    attempt.borrow()?;
    let entries = inspect::required_on_keys(&mut attempt.backend, &attempt.set.all_keys())?;
    Ok(match attempt.blocker_among(&entries) {
        Some(blocker) => {
            Availability::Busy { location: attempt.backend.location().to_owned(), blocker }
        }
        None => Availability::Free,
    })
}
