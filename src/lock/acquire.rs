//! Getting the lock, over as many connections as it takes.

use std::sync::Arc;
use std::time::Duration;

use postgres::error::SqlState;

use super::attempt::{AcquireError, Attempt};
use super::hold::{Ending, Holder};
use super::line::POLL;
use super::mailbox::Mailbox;
use super::wait::{Wait, Waited};
use super::{Request, grant, nest};
use crate::model::event::{Failure, LockEvent, Predecessor};
use crate::model::lease::RECLAIM_GRACE;
use crate::model::notice::Notice;
use crate::model::time::{Moment, WaitPolicy};
use crate::pg::{DbError, DbErrorKind};

const BACKOFF: [Duration; 2] = [Duration::from_millis(100), Duration::from_secs(2)];
/// The longest pause of a waiter that logs in for each poll.
const LONGEST_ABSENCE: Duration = Duration::from_secs(1);
/// How long a login that used to work may be refused, as while a password is being changed.
const REFUSAL_LIMIT: Duration = Duration::from_secs(30);

struct Acquirer<'a> {
    request: &'a Request,
    wait: Wait<'a>,
    /// Until a server has been reached, a failure is final.
    has_connected: bool,
    outage: Outage,
    refused_since: Option<Moment>,
    complaint: Option<String>,
    backoff: Duration,
    absence: Duration,
}

/// Whatever took our connection may have taken the holder's.
#[derive(Clone, Copy)]
enum Outage {
    None,
    Ongoing,
    EndedAt(Moment),
}

/// What one connection came to.
enum Round<'a> {
    Holding(Box<Holder<'a>>),
    Borrowed(Box<Attempt<'a>>),
    Pause(Duration),
}

pub fn run(request: &Request, mailbox: &Arc<Mailbox>, after_outage: bool) {
    let mut acquirer = Acquirer {
        request,
        wait: Wait::new(mailbox),
        has_connected: after_outage,
        outage: if after_outage { Outage::Ongoing } else { Outage::None },
        refused_since: None,
        complaint: None,
        backoff: BACKOFF[0],
        absence: POLL,
    };
    let event = match acquirer.run(mailbox) {
        Ok(()) => return,
        Err(AcquireError::Cancelled) => LockEvent::Released,
        Err(AcquireError::Busy { location, blocker }) => {
            mailbox.notify(Notice::Busy {
                location,
                blocker,
                timed_out: request.wait != WaitPolicy::NoWait,
            });
            LockEvent::Busy
        }
        Err(AcquireError::Db(error)) => {
            mailbox.notify(Notice::Error(error.text));
            LockEvent::Failed(if error.kind == DbErrorKind::Settings {
                Failure::Usage
            } else {
                Failure::NoServer
            })
        }
    };
    mailbox.emit(event);
}

impl<'a> Acquirer<'a> {
    fn run(&mut self, mailbox: &'a Mailbox) -> Result<(), AcquireError> {
        if self.has_connected {
            // A deposed leader lets go cleanly, and a follower that polls has to get its turn.
            self.wait.sleep(Moment::after(LONGEST_ABSENCE).capped(self.request.wait.deadline()))?;
        }
        let mut given_back = None;
        loop {
            match self.round(given_back.take())? {
                Round::Holding(holder) => match holder.serve() {
                    Ending::GaveBack(attempt) => given_back = Some(*attempt),
                    Ending::Done => return Ok(()),
                },
                Round::Borrowed(attempt) => return Ok(grant::serve_borrowed(*attempt, mailbox)?),
                Round::Pause(pause) => {
                    let deadline = self.request.wait.deadline().filter(|it| !it.has_passed());
                    self.wait.sleep(Moment::after(pause).capped(deadline))?;
                }
            }
        }
    }

    fn round(&mut self, given_back: Option<Attempt<'a>>) -> Result<Round<'a>, AcquireError> {
        let mailbox = self.wait.mailbox;
        let (mut attempt, first_win) = match given_back {
            Some(attempt) => (attempt, None),
            None => match Attempt::open(self.request, &|notice| mailbox.notify(notice)) {
                Ok(opened) => opened,
                Err(error) => return self.back_off(error),
            },
        };
        self.on_connected(&attempt);
        let location = attempt.backend.location().to_owned();
        let waited = match first_win {
            Some(win) => Ok(Waited::Won(win, Predecessor::Gone)),
            None => self.wait.run(&mut attempt),
        };
        let error = match waited {
            Ok(Waited::Won(win, predecessor)) => {
                match Holder::acquired(attempt, mailbox, win, self.after_own_outage(predecessor)) {
                    Ok(holder) => return Ok(Round::Holding(Box::new(holder))),
                    Err(error) => error,
                }
            }
            Ok(Waited::Borrowed) => return Ok(Round::Borrowed(Box::new(attempt))),
            Ok(Waited::Reconnect) => {
                self.absence = (self.absence * 5 / 4).min(LONGEST_ABSENCE);
                return Ok(Round::Pause(self.absence));
            }
            Err(AcquireError::Db(error)) => error,
            Err(other) => {
                let _ = attempt.leave_queue();
                return Err(other);
            }
        };
        let key = &self.request.keys[0];
        let in_context = || error.reworded(format_args!("cannot get {key} in {location}: {error}"));
        match error.kind {
            DbErrorKind::Settings => Err(error.into()),
            DbErrorKind::Refused => Err(in_context().into()),
            DbErrorKind::Declined | DbErrorKind::Unreachable => self.back_off(in_context()),
        }
    }

    fn on_connected(&mut self, attempt: &Attempt<'_>) {
        if !self.has_connected
            && attempt.backend.server.pooled
            && self.request.wait == WaitPolicy::Leader
        {
            self.wait.mailbox.notify(Notice::PooledLeader);
        }
        if let Outage::Ongoing = self.outage {
            self.outage = Outage::EndedAt(Moment::now());
        }
        (self.has_connected, self.refused_since) = (true, None);
    }

    fn after_own_outage(&self, predecessor: Predecessor) -> Predecessor {
        match (self.outage, predecessor) {
            (Outage::EndedAt(moment), Predecessor::Gone | Predecessor::Unknown)
                if moment.elapsed() < RECLAIM_GRACE =>
            {
                Predecessor::MayReconnectBy(moment + RECLAIM_GRACE)
            }
            _ => predecessor,
        }
    }

    fn back_off(&mut self, error: DbError) -> Result<Round<'a>, AcquireError> {
        if !self.may_retry(&error) {
            return Err(error.into());
        }
        if !error.is(&SqlState::TOO_MANY_CONNECTIONS) {
            // After a connection that lasted, this is a new outage.
            if matches!(self.outage, Outage::EndedAt(moment) if moment.elapsed() > BACKOFF[1]) {
                (self.complaint, self.backoff) = (None, BACKOFF[0]);
            }
            self.outage = Outage::Ongoing;
        }
        if self.complaint.as_ref() != Some(&error.text) {
            self.wait.mailbox.notify(Notice::Retrying(error.text.clone()));
            self.complaint = Some(error.text);
        }
        let pause = self.backoff;
        self.backoff = (pause * 2).min(BACKOFF[1]);
        let connect_until = self.request.connect_until.filter(|_| !self.has_connected);
        Ok(Round::Pause(
            Moment::after(pause).capped(connect_until.filter(|it| !it.has_passed())).remaining(),
        ))
    }

    fn may_retry(&mut self, error: &DbError) -> bool {
        let (request, may_wait) = (self.request, !self.request.wait.is_over(Moment::now()));
        if !error.kind.is_transient() {
            let refused_for = self.refused_since.get_or_insert_with(Moment::now).elapsed();
            return self.has_connected && may_wait && refused_for < REFUSAL_LIMIT;
        }
        self.refused_since = None;
        if self.has_connected {
            return may_wait;
        }
        request.wait == WaitPolicy::Leader
            || request.connect_until.is_some_and(|until| !until.has_passed())
            || (may_wait && error.is(&SqlState::TOO_MANY_CONNECTIONS))
            || nest::is_under_survivor(request)
    }
}
