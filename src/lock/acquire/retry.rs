//! Whether a waiter connects again after a failure, and after how long.

use std::time::Duration;

use postgres::error::SqlState;

use super::line::POLL;
use super::predecessors::Predecessors;
use crate::connecting::{DbError, DbErrorKind, WAIT_FOR_IT, without_host_advice};
use crate::invocation::RunId;
use crate::lock::worker::Worker;
use crate::notice::Notice;
use crate::time::{Moment, WaitPolicy};

const BACKOFF: [Duration; 2] = [Duration::from_millis(100), Duration::from_secs(2)];
/// The longest pause of a waiter that logs in to a pooler for each poll.
const LONGEST_ABSENCE: Duration = Duration::from_secs(1);
/// The same, on average, where the server has no room for it. Each login costs the server a
/// process.
const LONGEST_CROWDED_ABSENCE: Duration = Duration::from_secs(8);
/// How long a login that used to work may be refused, as while a password is being changed.
const REFUSAL_LIMIT: Duration = Duration::from_secs(30);
/// How long beyond its ttl a run that had won the lock waits for the server, whatever `-n` and `-w`
/// say.
const RETRY_TIME: Duration = Duration::from_secs(30);

pub struct Retry<'a> {
    worker: &'a Worker<'a>,
    /// Until a server has been reached, a failure is final.
    has_connected: bool,
    connected_at: Option<Moment>,
    refused_since: Option<Moment>,
    /// After a win was lost with its connection: the end of the time to try again.
    lost_win_until: Option<Moment>,
    /// Once the record has been found locked or half restored: until when even `-n` tries again.
    pub record_until: Option<Moment>,
    /// Under `--once-per --retry`, the run that is waited for, and since when. No outage ends that.
    pub awaited: Option<(RunId, Moment)>,
    /// What the user has been told of in this outage. `None` is that no primary answers.
    complaints: Vec<Option<String>>,
    backoff: Duration,
    /// The last pause of a waiter that left its connection to others.
    absence: Duration,
}

impl<'a> Retry<'a> {
    pub fn new(worker: &'a Worker<'a>) -> Self {
        Self {
            worker,
            has_connected: false,
            connected_at: None,
            refused_since: None,
            lost_win_until: None,
            record_until: None,
            awaited: None,
            complaints: Vec::new(),
            backoff: BACKOFF[0],
            absence: POLL,
        }
    }

    /// An earlier worker has lost the lock. Returns a pause, in which a follower that polls gets
    /// its turn.
    pub fn after_loss(&mut self) -> Duration {
        self.has_connected = true;
        self.on_lost_win();
        LONGEST_ABSENCE
    }

    pub fn on_connected(&mut self, is_pooled: bool) {
        let is_leader = self.worker.invocation.options.wait == WaitPolicy::Leader;
        if !self.has_connected && is_leader && is_pooled {
            self.worker.tell(Notice::PooledLeader);
        }
        self.has_connected = true;
        self.connected_at = Some(self.worker.now());
        self.refused_since = None;
    }

    /// Other hosts may have found the key busy because of us, and skipped their run. Our old
    /// backend can keep the key for the ttl.
    pub fn on_lost_win(&mut self) {
        self.lost_win_until =
            Some(self.worker.now() + RETRY_TIME + self.worker.invocation.options.lease.ttl);
    }

    pub fn is_retrying_lost_win(&self) -> bool {
        self.is_ahead(self.lost_win_until)
    }

    fn is_ahead(&self, moment: Option<Moment>) -> bool {
        moment.is_some_and(|moment| self.worker.now() < moment)
    }

    /// The next pause is to be a short one.
    pub fn return_soon(&mut self) {
        self.absence = POLL / 2;
    }

    /// For a waiter that logs in to a pooler for each poll.
    pub fn pause_between_logins(&mut self) -> Duration {
        self.absence = (self.absence * 5 / 4).min(LONGEST_ABSENCE);
        self.absence
    }

    /// For a server with no room. Waiters that came together must not all return together.
    pub fn pause_for_room(&mut self) -> Duration {
        self.absence = (self.absence * 2).min(LONGEST_CROWDED_ABSENCE);
        self.absence.mul_f64(0.75 + fastrand::f64() / 2.0)
    }

    /// Returns the pause before the next try, or the error if it is final.
    pub fn on_error(
        &mut self,
        mut error: DbError,
        predecessors: &mut Predecessors,
    ) -> Result<Duration, DbError> {
        if self.has_connected {
            error = without_host_advice(&error);
        }
        let (now, options) = (self.worker.now(), &self.worker.invocation.options);
        let is_full = error.is(&SqlState::TOO_MANY_CONNECTIONS);
        if !self.may_retry(&error, is_full) {
            return Err(error);
        }
        // After a connection that lasted, this is a new outage.
        if !is_full
            && self
                .connected_at
                .take()
                .is_some_and(|at| now.since(at) > BACKOFF[1])
        {
            self.complaints.clear();
            self.backoff = BACKOFF[0];
        }
        // In a failover, the words change with each step of each host.
        let complaint = (error.kind != DbErrorKind::Unreachable).then(|| error.text.clone());
        if !self.complaints.contains(&complaint) {
            self.complaints.push(complaint);
            let mut text = error.text;
            if self.is_ahead(options.connect_until) {
                text = text.replace(WAIT_FOR_IT, "");
            }
            self.worker.tell(Notice::Retrying(text));
        }
        if is_full && !options.wait.is_over(now) {
            // A server that is full may next be too slow to say so.
            self.has_connected = true;
            return Ok(self.pause_for_room());
        }
        // Safeguard: whatever took our connection may have taken the holder's, so we stand back for it.
        predecessors.on_disconnected();
        let mut until = now + self.backoff;
        self.backoff = (self.backoff * 2).min(BACKOFF[1]);
        if !self.has_connected && self.is_ahead(options.connect_until) {
            until = until.capped(options.connect_until);
        }
        Ok(until.since(now))
    }

    fn may_retry(&mut self, error: &DbError, is_full: bool) -> bool {
        let (now, options) = (self.worker.now(), &self.worker.invocation.options);
        let waits_for_record =
            options.wait == WaitPolicy::NoWait && self.is_ahead(self.record_until);
        let may_wait =
            !options.wait.is_over(now) || self.is_retrying_lost_win() || waits_for_record;
        if !error.kind.is_transient() {
            let refused_for = now.since(*self.refused_since.get_or_insert(now));
            return self.has_connected && may_wait && refused_for < REFUSAL_LIMIT;
        }
        self.refused_since = None;
        if self.has_connected {
            let is_outage = options.is_periodic() && error.kind == DbErrorKind::Unreachable;
            return may_wait
                || (is_outage && self.is_ahead(options.connect_until))
                || (self.awaited.is_some() && options.may_take_over(now));
        }
        options.wait == WaitPolicy::Leader
            || self.is_ahead(options.connect_until)
            || (may_wait && is_full)
            || self.is_under_survivor()
    }

    /// Whether we run under a holder that sits out outages of our server.
    fn is_under_survivor(&self) -> bool {
        let outers = self.worker.environment.outer_holders(&[]);
        outers
            .iter()
            .any(|outer| outer.info.survives_in.as_ref() == Some(&self.worker.invocation.location))
    }
}
