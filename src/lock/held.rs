//! Keeping a lock that was won, and letting it go.
//!
//! On a backend of our own, from version 14, no transaction stays open and `idle_session_timeout`
//! is the lease. Otherwise an open transaction pins the backend, and the lease is
//! `idle_in_transaction_session_timeout`.

use std::os::fd::{AsFd, BorrowedFd};
use std::time::Duration;

use super::backend::{column, only_row};
use super::bid::Bid;
use super::list::{self, State};
use super::session::{Grant, Tie};
use super::sql::{self, Scope};
use super::{Request, blocker};
use crate::clock::Moment;
use crate::connect::{Fault, Trouble, Wake};
use crate::door::{Holding, Sign};
use crate::{say, sys};

/// pg_repack waits for every older transaction, so a pinning one is renewed at least this often.
const LONGEST_TRANSACTION: Duration = Duration::from_secs(1);

pub struct Held<'a> {
    request: &'a Request,
    bid: Bid<'a>,
    slot: u32,
    token: Option<i64>,
    since: Moment,
    /// When to next look for programs that are blocked on our keys.
    next_check: Option<Moment>,
}

impl<'a> Held<'a> {
    /// Finishes whatever must be done before the job starts.
    pub fn new(bid: Bid<'a>, slot: u32) -> Result<Self, Trouble> {
        let (request, since) = (bid.request, Moment::now());
        let mut held = Self {
            request,
            token: bid.borrowed.token,
            bid,
            slot,
            since,
            next_check: (say::volume() != say::Volume::Quiet)
                .then(|| since + Duration::from_secs(1)),
        };
        if request.xact && !held.bid.backend.in_transaction {
            held.leave_queue()?;
            let sql = format!("{}; {}", sql::begin(request.lease.ttl), held.swap_scope());
            held.bid.backend.send(&sql)?;
            held.bid.backend.in_transaction = true;
        }
        if request.fence && held.token.is_none() {
            held.token = Some(held.fence()?);
        }
        Ok(held)
    }

    /// Statements that swap session locks for transaction locks, with no gap.
    fn swap_scope(&self) -> String {
        let (claim, slot) = (&self.bid.claim, self.slot);
        let retake = sql::retake(claim, slot, Scope::Transaction);
        format!("{retake}; {}", sql::select(sql::unlock_all(claim, slot)))
    }

    /// The token must be committed, which transaction locks outlive only as session locks.
    fn fence(&mut self) -> Result<i64, Trouble> {
        let ttl = self.request.lease.ttl;
        let mut statements = vec![sql::FENCE.to_owned()];
        if self.request.xact {
            statements.push(sql::retake(&self.bid.claim, self.slot, Scope::Session));
        }
        if self.bid.backend.in_transaction {
            statements.push(sql::chain(ttl));
        }
        if self.request.xact {
            statements.push(self.swap_scope());
        }
        let results = self.bid.backend.send(&statements.join("; "))?;
        column(&only_row(results.into_iter().next().unwrap_or_default())?, 0)
    }

    /// What the keeper needs to know. From here on, only it may give up on the server.
    pub fn grant(&mut self) -> Grant {
        let Bid { backend, keys, claim, borrowed, .. } = &mut self.bid;
        backend.timeout = None;
        let own = claim.keys.iter().map(|&key| Holding {
            key,
            backend: backend.pid,
            application: self.request.application.clone(),
        });
        let mut holdings: Vec<Holding> = own.chain(borrowed.holdings.drain(..)).collect();
        holdings.sort_by_key(|holding| holding.key != keys[0]);
        let slot = claim.slots.map(|_| self.slot).or(borrowed.slot);
        Grant {
            label: format!("{} in {}", self.request.keys[0], backend.link.login.place),
            sign: Sign {
                holdings,
                shared: claim.shared,
                slot: slot.map(|slot| (keys[0], slot)),
                token: self.token,
                hold: None,
            },
            tie: (!claim.is_empty())
                .then(|| Tie { socket: backend.link.socket(), heard: backend.heard }),
            lenders: std::mem::take(&mut borrowed.lenders),
        }
    }

    /// Sends heartbeats until the bell rings, and tells `heard` when each answered one was sent.
    pub fn keep(&mut self, bell: BorrowedFd<'_>, heard: impl Fn(Moment)) -> Result<(), Trouble> {
        if self.bid.claim.is_empty() {
            return Ok(());
        }
        let lease = self.request.lease;
        sys::retransmit_briskly(self.bid.backend.link.socket().as_fd(), lease.ttl);
        self.leave_queue()?;
        let keepalive = sql::select([sql::literal(&self.message())]);
        loop {
            self.confirm_backend()?;
            let sent = self.bid.backend.heard;
            heard(sent);
            self.warn_of_blocked()?;
            // Last, so that it is what pg_stat_activity shows.
            self.bid.backend.send(&keepalive)?;
            let renewing = self.bid.backend.in_transaction && !self.request.xact;
            let next = sent
                + if renewing { lease.keepalive.min(LONGEST_TRANSACTION) } else { lease.keepalive };
            loop {
                match self.bid.backend.link.idle(bell, next)? {
                    Wake::Rung => return Ok(()),
                    Wake::Due => break,
                    Wake::Notified(_) => {}
                }
            }
        }
    }

    /// A character that the database's encoding lacks would fail the heartbeat.
    fn message(&self) -> String {
        let message = &self.request.message;
        if self.bid.backend.takes_unicode {
            return message.clone();
        }
        let spell =
            |c: char| if c.is_ascii() { c.to_string() } else { c.escape_unicode().to_string() };
        message.chars().map(spell).collect()
    }

    fn leave_queue(&mut self) -> Result<(), Trouble> {
        self.bid.queue.take().map_or(Ok(()), |queue| queue.leave(&mut self.bid.backend))
    }

    /// Puts the transaction in its steady state, and checks that we still talk to the holder.
    fn confirm_backend(&mut self) -> Result<(), Trouble> {
        let backend = &mut self.bid.backend;
        let pinning = backend.pooled || backend.version < 14_0000;
        let before = match (backend.in_transaction, pinning) {
            _ if self.request.xact => String::new(),
            (false, false) => String::new(),
            (true, false) => backend.ending(),
            (true, true) => sql::chain(backend.ttl),
            (false, true) => {
                backend.in_transaction = true;
                sql::begin(backend.ttl)
            }
        };
        let pid: i32 = column(&backend.row(&format!("{before}; {}", sql::BACKEND_PID))?, 0)?;
        if pid != backend.pid {
            return Err(Fault::Refused.because(format_args!(
                "a proxy moved the connection from backend {} to backend {pid}",
                backend.pid
            )));
        }
        Ok(())
    }

    /// Reading `pg_locks` briefly stalls the server's lock manager, so it gets rarer with time.
    fn warn_of_blocked(&mut self) -> Result<(), Trouble> {
        if !self.next_check.is_some_and(Moment::has_passed) {
            return Ok(());
        }
        let pause =
            (self.since.elapsed() / 4).clamp(Duration::from_secs(1), Duration::from_secs(60));
        self.next_check = Some(Moment::after(pause));
        let entries = list::holders(&mut self.bid.backend, &self.bid.claim.subjects())?;
        if let Some(blocked) = entries.iter().find(|entry| entry.state == State::Blocked) {
            self.next_check = None;
            say::warn(format_args!(
                "{} is blocked on key {}; until it gives up, its snapshot will stall any \
                 pg_repack or concurrent index build in this job",
                blocker::client(blocked),
                blocked.key
            ));
        }
        Ok(())
    }

    pub fn release(mut self) -> Result<(), Trouble> {
        let Bid { backend, claim, .. } = &mut self.bid;
        let unlock = if self.request.xact { vec![] } else { sql::unlock_all(claim, self.slot) };
        let wake = claim.keys.iter().map(|&key| sql::wake_waiters(key, ""));
        let mut sql = sql::select(unlock.into_iter().chain(wake));
        if backend.in_transaction {
            sql = format!("{sql}; {}", sql::COMMIT);
        }
        backend.send(&sql).map(drop)
    }
}
