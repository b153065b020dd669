//! Waiting for the lock on one connection.
//!
//! A waiter blocked in a query holds a snapshot, and the holder's pg_repack or concurrent index
//! build would wait for that snapshot for ever. So unless told otherwise, a waiter is idle.

use std::os::fd::AsFd;
use std::sync::Arc;
use std::time::Duration;

use super::attempt::{AcquireError, Attempt, Try, Win};
use super::line::{POLL, STALL};
use super::mailbox::{Command, Mailbox, Message, Progress};
use super::nest::{self, Borrowing};
use super::predecessor::PredecessorWatch;
use super::queue::Queue;
use super::sql::{self, AcquireMode};
use super::{capacity, hand_over, server_queue};
use crate::model::blocker::Blocker;
use crate::model::event::Predecessor;
use crate::model::key::Key;
use crate::model::notice::Notice;
use crate::model::time::Moment;
use crate::pg::{DbError, Wake};

/// How long drawing a ticket may take before we wait without one.
const JOIN_TIMEOUT: Duration = Duration::from_secs(4);
/// Reading `pg_locks` is too costly to do for each redraw of the progress line.
const DESCRIPTION_LIFETIME: Duration = Duration::from_secs(3);

/// What outlasts a connection.
pub struct Wait<'a> {
    pub mailbox: &'a Arc<Mailbox>,
    /// Whether the pooler takes its backend away from an idle client, once that is known.
    pooler_shares: Option<bool>,
    /// Since when the lock has been free for us, and left to a waiter that came first.
    available_since: Option<Moment>,
    description: Option<Description>,
    /// Whether a description was asked for, and has not been given yet.
    owes_description: bool,
    began: Moment,
    next_outer_look: Moment,
    told_of_scarcity: bool,
}

struct Description {
    position: Option<usize>,
    blocker: Option<Box<Blocker>>,
    made_at: Moment,
}

pub enum Waited {
    Won(Win, Predecessor),
    Borrowed,
    /// The connection is better left to others for a while.
    Reconnect,
}

impl<'a> Wait<'a> {
    pub fn new(mailbox: &'a Arc<Mailbox>) -> Self {
        let began = Moment::now();
        Self {
            mailbox,
            pooler_shares: None,
            available_since: None,
            description: None,
            owes_description: false,
            began,
            next_outer_look: began,
            told_of_scarcity: false,
        }
    }

    pub fn run(&mut self, attempt: &mut Attempt<'_>) -> Result<Waited, AcquireError> {
        loop {
            match self.look_for_outer_holders(attempt)? {
                Borrowing::Nothing => {}
                Borrowing::Some => {
                    attempt.leave_queue()?;
                    attempt.has_tried = false;
                }
                Borrowing::NotYet => {
                    self.sleep(Moment::after(POLL / 4))?;
                    continue;
                }
            }
            if attempt.set.is_empty() {
                return Ok(Waited::Borrowed);
            }
            if !std::mem::replace(&mut attempt.has_tried, true)
                && let Some(win) = attempt.take(AcquireMode::IfNoWaiters)?
            {
                return Ok(Waited::Won(win, Predecessor::Gone));
            }
            if let Some(waited) = self.wait_in_turn(attempt)? {
                return Ok(waited);
            }
        }
    }

    /// Each way of waiting returns `None` when an outer holder has turned up.
    fn wait_in_turn(&mut self, attempt: &mut Attempt<'_>) -> Result<Option<Waited>, AcquireError> {
        let request = attempt.request;
        if request.wait.is_over(Moment::now()) {
            return match attempt.try_now(false)? {
                Try::Won(win) => Ok(Some(Waited::Won(win, Predecessor::Gone))),
                Try::Lost(blocker) => Err(attempt.busy(blocker)),
            };
        }
        if attempt.queue.is_some() {
            return self.wait_in_queue(attempt);
        }
        if !attempt.backend.server.pooled
            && let Some(timeout) = attempt.diagnostic_timeout()
            && capacity::is_scarce(&mut attempt.backend, timeout)?
        {
            if !std::mem::replace(&mut self.told_of_scarcity, true) {
                self.mailbox.notify(Notice::FewConnectionsLeft);
            }
            return self.poll(attempt, false);
        }
        if request.server_queue {
            // A blocked backend would be granted the key before a holder that is taking it back.
            let unclaimed =
                format!("SELECT {} AS unclaimed", sql::nobody_reclaims(&attempt.set.keys));
            while !attempt.backend.query(&unclaimed)?.is_true("unclaimed") {
                self.idle(attempt, Moment::after(POLL.min(request.lease.keepalive)))?;
            }
            return Ok(Some(Waited::Won(
                server_queue::wait(attempt, self.mailbox)?,
                Predecessor::Unknown,
            )));
        }
        if attempt.backend.server.pooled {
            // In session mode even an idle waiter uses up a backend, which the holder's job may need.
            let may_stay = match self.pooler_shares {
                Some(known) => known,
                None => *self.pooler_shares.insert(pooler_shares(attempt)?),
            };
            return self.poll(attempt, may_stay);
        }
        if !attempt.set.keys.is_empty() {
            let timeout =
                Moment::after(JOIN_TIMEOUT).capped(request.wait.deadline()).remaining().max(POLL);
            attempt.queue = Queue::join(
                &mut attempt.backend,
                &attempt.set,
                attempt.borrowed.is_nested,
                timeout,
            )?;
        }
        let Some(queue) = &attempt.queue else {
            return self.poll(attempt, true);
        };
        self.mailbox.notify(Notice::Queued { position: queue.line.position() });
        self.wait_in_queue(attempt)
    }

    fn wait_in_queue(&mut self, attempt: &mut Attempt<'_>) -> Result<Option<Waited>, AcquireError> {
        let mut watch =
            PredecessorWatch::new(attempt.queue.as_ref().is_some_and(Queue::is_our_turn));
        while let Some(queue) = &mut attempt.queue {
            queue.advance(&mut attempt.backend, &attempt.set, attempt.request.lease.keepalive)?;
            let next_look = queue.next_look;
            if queue.is_our_turn() {
                match attempt.take(AcquireMode::Try)? {
                    Some(win) => {
                        return Ok(Some(Waited::Won(win, watch.predecessor(attempt, win)?)));
                    }
                    None => watch.on_failed_try(attempt)?,
                }
            }
            if let Wake::Notified(notification) = self.idle(attempt, next_look)? {
                watch.on_notification(&notification);
                if let (Some(queue), Ok(ticket)) =
                    (&mut attempt.queue, notification.payload.parse())
                {
                    queue.line.on_left(Moment::now(), Key::Single(ticket));
                }
            } else if self.has_outer_holder_appeared(attempt) {
                break;
            }
        }
        Ok(None)
    }

    /// Waits with no state on the server, as a client of a pooler must.
    fn poll(
        &mut self,
        attempt: &mut Attempt<'_>,
        may_stay: bool,
    ) -> Result<Option<Waited>, AcquireError> {
        loop {
            let sql = format!("SELECT {} AS available", sql::is_available(&attempt.set));
            if attempt.backend.query(&sql)?.is_true("available") {
                let waited = self.available_since.get_or_insert_with(Moment::now).elapsed();
                if let Try::Won(win) =
                    attempt.try_now(attempt.borrowed.is_nested && waited > 2 * STALL)?
                {
                    let predecessor = match hand_over::accept_offer(attempt, win)? {
                        true => Predecessor::HandedOver,
                        false => Predecessor::Gone,
                    };
                    return Ok(Some(Waited::Won(win, predecessor)));
                }
            } else {
                self.available_since = None;
            }
            let pause =
                if may_stay { POLL.min(attempt.request.lease.keepalive) } else { Duration::ZERO };
            self.idle(attempt, Moment::after(pause))?;
            if !may_stay {
                return Ok(Some(Waited::Reconnect));
            }
            if self.has_outer_holder_appeared(attempt) {
                return Ok(None);
            }
        }
    }

    fn look_for_outer_holders(&mut self, attempt: &mut Attempt<'_>) -> Result<Borrowing, DbError> {
        self.schedule_outer_look(attempt);
        attempt.borrow()
    }

    fn has_outer_holder_appeared(&mut self, attempt: &Attempt<'_>) -> bool {
        if !self.next_outer_look.has_passed() {
            return false;
        }
        self.schedule_outer_look(attempt);
        nest::has_new_offer(attempt.request, &attempt.set, &attempt.borrowed)
    }

    fn schedule_outer_look(&mut self, attempt: &Attempt<'_>) {
        let pause = match attempt.request.nesting.may_appear {
            true => POLL,
            false => self.began.elapsed().clamp(Duration::from_secs(3), Duration::from_secs(60)),
        };
        self.next_outer_look = Moment::after(pause);
    }

    fn idle(&mut self, attempt: &mut Attempt<'_>, until: Moment) -> Result<Wake, AcquireError> {
        let wait = attempt.request.wait;
        loop {
            if wait.is_over(Moment::now()) {
                let blocker = attempt.blocker()?;
                return Err(attempt.busy(blocker));
            }
            self.sleep(Moment::now())?;
            if std::mem::take(&mut self.owes_description) {
                self.describe(attempt)?;
            }
            match attempt
                .backend
                .connection
                .idle(self.mailbox.as_fd(), until.capped(wait.deadline()))?
            {
                Wake::Interrupted => {}
                wake => return Ok(wake),
            }
        }
    }

    /// Takes commands until it is time, without using a connection.
    pub fn sleep(&mut self, until: Moment) -> Result<(), AcquireError> {
        while let Some(command) = self.mailbox.await_command(Some(until)) {
            match command {
                Command::Describe => self.owes_description = true,
                command if command.is_cancellation() => return Err(AcquireError::Cancelled),
                _ => {}
            }
        }
        Ok(())
    }

    fn describe(&mut self, attempt: &mut Attempt<'_>) -> Result<(), DbError> {
        let position = attempt.queue.as_ref().map(|queue| queue.line.position());
        let is_fresh = |it: &Description| {
            it.position == position && it.made_at.elapsed() < DESCRIPTION_LIFETIME
        };
        let description = match self.description.take().filter(is_fresh) {
            Some(fresh) => fresh,
            None => Description { position, blocker: attempt.blocker()?, made_at: Moment::now() },
        };
        let blocker = self.description.insert(description).blocker.clone();
        let location = attempt.backend.location().to_owned();
        self.mailbox.send(Message::Progress(Progress { position, location, blocker }));
        Ok(())
    }
}

/// Whether the pooler takes its backend away from an idle client. Only then can two clients meet on
/// one backend, or one client on two. A wrong "no" costs only a login for each poll.
fn pooler_shares(attempt: &mut Attempt<'_>) -> Result<bool, DbError> {
    let (ours, backend) = (attempt.backend.pid, &mut attempt.backend);
    let sql = "SELECT pg_catalog.pg_backend_pid() AS backend";
    let theirs = backend.connection.endpoint.query_once(sql, Duration::from_millis(250));
    backend.query("")?;
    Ok(theirs.is_ok_and(|theirs| theirs.optional("backend") == Some(ours)) || backend.pid != ours)
}
