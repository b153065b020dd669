//! Getting the lock: the first try, the ways of waiting, and reconnecting in between.
//!
//! A waiter blocked in a query holds a snapshot, and the holder's pg_repack or concurrent index
//! build would wait for that snapshot for ever. So unless told otherwise, a waiter is idle.

use std::os::fd::BorrowedFd;
use std::time::Duration;

use super::backend::is_true;
use super::bid::{Bid, Halt};
use super::held::Held;
use super::notice::Notice;
use super::queue::{POLL, Queue};
use super::sql::{self, Manner};
use super::{Patience, Request, nest, server_queue};
use crate::clock::Moment;
use crate::connect::{Trouble, Wake};
use crate::{say, sys};

const SHORTEST_BACKOFF: Duration = Duration::from_millis(100);
const LONGEST_BACKOFF: Duration = Duration::from_secs(2);
const LONGEST_ABSENCE: Duration = Duration::from_secs(1);

pub struct Waiter<'a> {
    request: &'a Request,
    bell: BorrowedFd<'a>,
    notice: Notice,
    /// Until a server has been reached, a failure is final.
    reached: bool,
    complaint: Option<String>,
    backoff: Duration,
    /// Whether the pooler takes its backend away from an idle client, once that is known.
    pooler_shares: Option<bool>,
    absence: Duration,
}

impl<'a> Waiter<'a> {
    /// `resuming` says that an earlier session of this process has used the server.
    pub fn new(request: &'a Request, bell: BorrowedFd<'a>, resuming: bool) -> Self {
        Self {
            request,
            bell,
            notice: Notice::new(request.conflict_status),
            reached: resuming,
            complaint: None,
            backoff: SHORTEST_BACKOFF,
            pooler_shares: None,
            absence: POLL,
        }
    }

    pub fn acquire(mut self) -> Result<Held<'a>, Halt> {
        loop {
            let pause = match self.connect_and_wait() {
                Ok(Some(held)) => return Ok(held),
                Ok(None) => {
                    self.absence = (self.absence * 5 / 4).min(LONGEST_ABSENCE);
                    self.absence
                }
                Err(Halt::Trouble(trouble)) => self.back_off(trouble)?,
                Err(halt) => return Err(halt),
            };
            let until = Moment::after(pause).capped(self.request.patience.deadline());
            while !until.has_passed() {
                if !sys::wait_readable(&[self.bell], Some(until.remaining())).is_empty() {
                    return Err(Halt::Told);
                }
            }
        }
    }

    fn back_off(&mut self, trouble: Trouble) -> Result<Duration, Halt> {
        let patience = self.request.patience;
        let first_may_wait = patience == Patience::Follower && trouble.fault.may_pass();
        if patience.is_spent() || (!self.reached && !first_may_wait) {
            return Err(trouble.into());
        }
        if self.complaint.as_ref() != Some(&trouble.text) {
            say::warn(format_args!("{trouble}; trying again"));
            self.complaint = Some(trouble.text);
        }
        let pause = self.backoff;
        self.backoff = (pause * 2).min(LONGEST_BACKOFF);
        Ok(pause)
    }

    /// `None` means that the connection was given up for a while, to be of use to others.
    fn connect_and_wait(&mut self) -> Result<Option<Held<'a>>, Halt> {
        let (mut bid, first_try) = Bid::open(self.request)?;
        let place = bid.backend.link.login.place.clone();
        self.reached = true;
        let outcome = first_try.map_or_else(|| self.wait(&mut bid), |slot| Ok(Some(slot)));
        let held = match outcome {
            Ok(slot) => slot.map(|slot| Held::new(bid, slot)).transpose().map_err(Halt::from),
            Err(halt) => {
                if let Some(queue) = bid.queue.filter(|_| !matches!(halt, Halt::Trouble(_))) {
                    // Closing would free the tickets too, but would not wake the next in line.
                    let _ = queue.leave(&mut bid.backend);
                }
                Err(halt)
            }
        };
        held.map_err(|halt| match halt {
            Halt::Trouble(trouble) => {
                let key = &self.request.keys[0];
                let trouble =
                    trouble.fault.because(format_args!("cannot get {key} in {place}: {trouble}"));
                if trouble.fault.may_pass() {
                    trouble.into()
                } else {
                    Halt::Refused(trouble.into())
                }
            }
            other => other,
        })
    }

    fn wait(&mut self, bid: &mut Bid<'_>) -> Result<Option<u32>, Halt> {
        let has_tried = bid.backend.in_transaction;
        if has_tried {
            bid.backend.end_transaction()?;
        }
        bid.borrowed = nest::borrow(&mut bid.backend, &mut bid.claim, bid.keys[0])?;
        if (!has_tried || !bid.borrowed.lenders.is_empty())
            && let Some(slot) = bid.take(Manner::Polite)?
        {
            return Ok(Some(slot));
        }
        if self.request.patience.is_spent() {
            return bid.try_now()?.map(Some).map_err(Halt::Busy);
        }
        if self.request.server_queue {
            server_queue::wait(bid, self.bell, &mut self.notice)
        } else if bid.backend.pooled || bid.claim.keys.is_empty() {
            self.poll(bid)
        } else {
            self.queue(bid).map(Some)
        }
    }

    fn queue(&mut self, bid: &mut Bid<'_>) -> Result<u32, Halt> {
        let mut queue = Queue::join(&mut bid.backend, &bid.claim)?;
        say::step(format_args!("joined the line as #{}", queue.place()));
        let mut take_turn = || loop {
            queue.advance(&mut bid.backend, &bid.claim, self.request.lease.keepalive)?;
            if queue.is_our_turn()
                && let Some(slot) = bid.take(Manner::Try)?
            {
                return Ok(slot);
            }
            if let Wake::Notified(payload) = self.idle(bid, Some(queue.place()), queue.next_look)? {
                queue.hear(&payload);
            }
        };
        let outcome = take_turn();
        bid.queue = Some(queue);
        outcome
    }

    /// Waits with no state on the server, as a client of a pooler must.
    fn poll(&mut self, bid: &mut Bid<'_>) -> Result<Option<u32>, Halt> {
        // In session mode even an idle waiter uses up a backend, which the holder's job may need.
        let may_stay = match self.pooler_shares {
            Some(known) => known,
            None => *self.pooler_shares.insert(!bid.backend.pooled || bid.backend.pooler_shares()?),
        };
        loop {
            if is_true(&bid.backend.row(&sql::peek(&bid.claim))?, 0)
                && let Ok(slot) = bid.try_now()?
            {
                return Ok(Some(slot));
            }
            let pause =
                if may_stay { POLL.min(self.request.lease.keepalive) } else { Duration::ZERO };
            self.idle(bid, None, Moment::after(pause))?;
            if !may_stay {
                return Ok(None);
            }
        }
    }

    fn idle(
        &mut self,
        bid: &mut Bid<'_>,
        place: Option<usize>,
        until: Moment,
    ) -> Result<Wake, Halt> {
        (self.complaint, self.backoff) = (None, SHORTEST_BACKOFF);
        let request = self.request;
        if request.patience.is_spent() {
            return Err(Halt::Busy(bid.obstacle(false)?));
        }
        self.notice.show_if_due(place, |short| bid.obstacle(short))?;
        let until = until.capped(request.patience.deadline()).capped(self.notice.due);
        match bid.backend.link.idle(self.bell, until)? {
            Wake::Rung => Err(Halt::Told),
            wake => Ok(wake),
        }
    }
}
