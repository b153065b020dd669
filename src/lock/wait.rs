//! Getting the lock: the first try, the ways of waiting, and reconnecting in between.
//!
//! A waiter blocked in a query holds a snapshot, and the holder's pg_repack or concurrent index
//! build would wait for that snapshot for ever. So unless told otherwise, a waiter is idle.

use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::os::unix::net::UnixStream;
use std::thread;
use std::time::Duration;

use super::backend::{Backend, column, is_true};
use super::blocker::{self, Blocker};
use super::claim::Claim;
use super::held::Held;
use super::nest::{self, Borrowed};
use super::notice::Notice;
use super::queue::{POLL, Queue};
use super::sql::{self, Manner, Scope};
use super::{Mode, Patience, Request, list};
use crate::clock::Moment;
use crate::connect::{Fault, Trouble, Wake};
use crate::exit::Failure;
use crate::key::{Key, Spec};
use crate::{door, say, sys};

const SHORTEST_BACKOFF: Duration = Duration::from_millis(100);
const LONGEST_BACKOFF: Duration = Duration::from_secs(2);
const LONGEST_ABSENCE: Duration = Duration::from_secs(1);

/// Why waiting ended without the lock.
pub enum Halt {
    /// The keeper rang the bell.
    Told,
    Busy(String),
    Refused(Failure),
    Trouble(Trouble),
}

impl From<Trouble> for Halt {
    fn from(trouble: Trouble) -> Self {
        Self::Trouble(trouble)
    }
}

pub struct Waiter<'a> {
    request: &'a Request,
    bell: BorrowedFd<'a>,
    notice: Notice,
    /// Where the last connection went. Until there was one, a failure is final.
    reached: Option<String>,
    complaint: Option<String>,
    backoff: Duration,
    /// Whether the pooler takes its backend away from an idle client, once that is known.
    pooler_shares: Option<bool>,
    absence: Duration,
}

/// One connection's attempt at the lock.
pub struct Bid {
    pub backend: Backend,
    /// In the order of the request's keys.
    pub keys: Vec<Key>,
    pub claim: Claim,
    pub borrowed: Borrowed,
    pub queue: Option<Queue>,
}

impl<'a> Waiter<'a> {
    /// `resuming` says that an earlier session of this process has used the server.
    pub fn new(request: &'a Request, bell: BorrowedFd<'a>, resuming: bool) -> Self {
        Self {
            request,
            bell,
            notice: Notice::new(request.conflict_status),
            reached: resuming.then(String::new),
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
        if patience.is_spent() || (self.reached.is_none() && !first_may_wait) {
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
        let (mut bid, first_try) = self.connect()?;
        let place = bid.backend.link.place.clone();
        self.reached = Some(place.clone());
        let outcome = first_try.map_or_else(|| self.wait(&mut bid), |slot| Ok(Some(slot)));
        let held = match outcome {
            Ok(slot) => {
                slot.map(|slot| Held::new(self.request, bid, slot)).transpose().map_err(Halt::from)
            }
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

    /// Tries for the lock in the first round trip wherever it can.
    fn connect(&mut self) -> Result<(Bid, Option<u32>), Trouble> {
        let Request { settings, application, lease, keys: specs, mode, .. } = self.request;
        let known: Option<Vec<Key>> = specs.iter().map(Spec::known).collect();
        // A free slot would be won, where the outer pglock's slot should be borrowed.
        let may_borrow_slot = matches!(mode, Mode::Slots(_)) && !door::around_us().is_empty();
        let (backend, keys, slot) = match known.filter(|_| !may_borrow_slot) {
            Some(keys) => {
                let claim = Claim::new(&keys, *mode);
                let take = sql::take(&claim, self.scope(), Manner::Polite);
                let take = sql::unless_inherited(&claim, Some(application), &take);
                let (backend, answers) = Backend::open(settings, application, lease.ttl, &[take])?;
                let slot = answers.into_iter().flatten().find_map(|slot| slot.parse().ok());
                (backend, keys, slot)
            }
            None => {
                let (backend, keys) = Backend::resolving(settings, application, lease.ttl, specs)?;
                (backend, keys, None)
            }
        };
        let bid = Bid {
            backend,
            claim: Claim::new(&keys, *mode),
            keys,
            borrowed: Borrowed::default(),
            queue: None,
        };
        Ok((bid, slot))
    }

    fn scope(&self) -> Scope {
        if self.request.xact { Scope::Transaction } else { Scope::Session }
    }

    fn wait(&mut self, bid: &mut Bid) -> Result<Option<u32>, Halt> {
        let has_tried = bid.backend.in_transaction;
        if has_tried {
            bid.backend.end_transaction()?;
        }
        bid.borrowed = nest::borrow(&mut bid.backend, &mut bid.claim, bid.keys[0])?;
        if (!has_tried || !bid.borrowed.lenders.is_empty())
            && let Some(slot) = bid.backend.take(&bid.claim, self.scope(), Manner::Polite)?
        {
            return Ok(Some(slot));
        }
        if self.request.patience.is_spent() {
            return self.last_try(bid).map(Some);
        }
        if self.request.server_queue {
            self.block(bid)
        } else if bid.backend.pooled || bid.claim.keys.is_empty() {
            self.poll(bid)
        } else {
            self.queue(bid).map(Some)
        }
    }

    /// Takes the lock unless the listing shows somebody in the way. A try can also fail on
    /// another pglock's probe, which is over by the time we look.
    fn try_now(&self, bid: &mut Bid) -> Result<Result<u32, Option<Blocker>>, Trouble> {
        for _ in 0..5 {
            let entries = list::contenders(&mut bid.backend, &bid.claim.subjects())?;
            if let Some(blocker) = blocker::find(&entries, &bid.claim, &self.request.application) {
                return Ok(Err(Some(blocker)));
            }
            if let Some(slot) = bid.backend.take(&bid.claim, self.scope(), Manner::Try)? {
                return Ok(Ok(slot));
            }
        }
        Ok(Err(None))
    }

    fn last_try(&self, bid: &mut Bid) -> Result<u32, Halt> {
        self.try_now(bid)?
            .map_err(|blocker| Halt::Busy(describe(self.request, bid, blocker, false)))
    }

    fn queue(&mut self, bid: &mut Bid) -> Result<u32, Halt> {
        let mut queue = Queue::join(&mut bid.backend, &bid.claim)?;
        say::step(format_args!("joined the line as #{}", queue.place()));
        let mut take_turn = || loop {
            queue.advance(&mut bid.backend, &bid.claim, self.request.lease.keepalive)?;
            if queue.is_our_turn()
                && let Some(slot) = bid.backend.take(&bid.claim, Scope::Session, Manner::Try)?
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
    fn poll(&mut self, bid: &mut Bid) -> Result<Option<u32>, Halt> {
        let may_stay = !bid.backend.pooled || self.pooler_shares(&mut bid.backend)?;
        loop {
            if is_true(&bid.backend.row(&sql::peek(&bid.claim))?, 0)
                && let Ok(slot) = self.try_now(bid)?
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

    /// In session mode even an idle waiter uses up a backend, which the holder's command may need.
    /// Only in transaction mode can two clients meet on one backend, or one client on two.
    fn pooler_shares(&mut self, backend: &mut Backend) -> Result<bool, Trouble> {
        if self.pooler_shares.is_none() {
            let other =
                backend.second_client_pid(&self.request.settings, &self.request.application);
            let ours: i32 = column(&backend.row(sql::BACKEND_PID)?, 0)?;
            self.pooler_shares = Some(other == Some(backend.pid) || ours != backend.pid);
        }
        Ok(self.pooler_shares == Some(true))
    }

    fn idle(&mut self, bid: &mut Bid, place: Option<usize>, until: Moment) -> Result<Wake, Halt> {
        (self.complaint, self.backoff) = (None, SHORTEST_BACKOFF);
        let request = self.request;
        if request.patience.is_spent() {
            return Err(Halt::Busy(obstacle(request, bid, false)?));
        }
        self.notice.show_if_due(place, |short| obstacle(request, bid, short))?;
        let until = until.capped(request.patience.deadline()).capped(self.notice.due);
        match bid.backend.link.idle(self.bell, until)? {
            Wake::Rung => Err(Halt::Told),
            wake => Ok(wake),
        }
    }

    /// `--server-queue`. Closing the connection would leave the backend queued, so a second thread
    /// stands by to cancel the query.
    fn block(&mut self, bid: &mut Bid) -> Result<Option<u32>, Halt> {
        let (request, bell, scope) = (self.request, self.bell, self.scope());
        let sentence = obstacle(request, bid, false)?;
        if !bid.backend.pooled && bid.backend.version >= 14_0000 {
            let _ = bid.backend.send(sql::NOTICE_DEAD_CLIENT);
        }
        let (done, is_done) = UnixStream::pair().map_err(|error| Fault::Declined.because(error))?;
        let (cancel, notice) = (bid.backend.link.canceller(), &mut self.notice);
        let stand_by = move || {
            let mut halt = None;
            loop {
                let wake = Moment::after(POLL)
                    .capped(request.patience.deadline().filter(|_| halt.is_none()));
                let watched = [is_done.as_fd(), bell];
                let ready = sys::wait_readable(
                    &watched[..if halt.is_some() { 1 } else { 2 }],
                    Some(wake.remaining()),
                );
                if ready.contains(&is_done.as_raw_fd()) {
                    return halt;
                } else if ready.contains(&bell.as_raw_fd()) {
                    halt = Some(Halt::Told);
                } else if halt.is_none() && request.patience.is_spent() {
                    halt = Some(Halt::Busy(sentence.clone()));
                }
                // A cancel that overtakes the query is lost, so it is repeated.
                match halt {
                    Some(_) => cancel(),
                    None => drop(notice.show_if_due(None, |_| Ok::<_, ()>(sentence.clone()))),
                }
            }
        };
        let timeout = bid.backend.timeout.take();
        let (taken, halt) = thread::scope(|threads| {
            let standing_by = threads.spawn(stand_by);
            let taken = bid.backend.take(&bid.claim, scope, Manner::Block);
            drop(done);
            (taken, standing_by.join().ok().flatten())
        });
        bid.backend.timeout = timeout;
        if let Some(halt) = halt {
            return Err(halt);
        }
        let slot = taken?;
        if slot.is_some() {
            // The lease counts from a send, and this one's was long ago.
            bid.backend.row(sql::BACKEND_PID)?;
        }
        Ok(slot)
    }
}

fn obstacle(request: &Request, bid: &mut Bid, short: bool) -> Result<String, Trouble> {
    let (subjects, ours) = (bid.claim.subjects(), &request.application);
    let mut blocker = blocker::find(&list::holders(&mut bid.backend, &subjects)?, &bid.claim, ours);
    if blocker.is_none() {
        blocker = blocker::find(&list::contenders(&mut bid.backend, &subjects)?, &bid.claim, ours);
    }
    Ok(describe(request, bid, blocker, short))
}

fn describe(request: &Request, bid: &Bid, blocker: Option<Blocker>, short: bool) -> String {
    let (key, predicate) =
        blocker.map_or((bid.keys[0], "busy".into()), |blocker| (blocker.key, blocker.predicate));
    let index = bid.keys.iter().position(|&ours| ours == key).unwrap_or(0);
    match short {
        true => predicate,
        false => format!("{} in {} is {predicate}", request.keys[index], bid.backend.link.place),
    }
}
