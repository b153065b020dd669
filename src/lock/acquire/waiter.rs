//! What a waiter keeps from one connection to the next.

use std::sync::Arc;
use std::time::Duration;

use super::error::AcquireError;
use super::line::POLL;
use super::predecessors::Predecessors;
use super::retry::Retry;
use crate::lock::messages::Progress;
use crate::lock::server::Availability;
use crate::lock::worker::Worker;
use crate::options::LockOptions;
use crate::record::own::OwnRows;
use crate::time::Moment;

pub struct Waiter<'a> {
    pub worker: &'a Worker<'a>,
    pub began: Moment,
    pub predecessors: Predecessors,
    pub retry: Retry<'a>,
    /// Rows that may have been written for a job that did not start.
    pub unstarted: Option<Arc<OwnRows>>,
    /// Whether the pooler takes its backend away from an idle client, and how often that was tested.
    pub pooler_shares: bool,
    pub pooler_tests: u32,
    /// What the last poll found.
    pub availability: Availability,
    /// Since when the lock has been free for us, and left to a waiter that came first.
    pub available_since: Option<Moment>,
    /// The last answer to the monitor's question who is in the way, and when it was made.
    pub description: Option<(Progress, Moment)>,
    pub told_of_crowding: bool,
    /// Under `--once-per`, how long a holder may take to start the period's run.
    pub longest_start: Duration,
    /// When to next poll for outer holders, and for the period's run.
    pub next_outer_poll: Moment,
    pub next_id_poll: Moment,
    /// When to next read who holds the key. `None` is soon after the next try that fails.
    pub next_holders_poll: Option<Moment>,
    /// When to next see whether the holder has gone silent.
    pub next_watch: Moment,
}

impl<'a> Waiter<'a> {
    pub fn new(worker: &'a Worker<'a>) -> Self {
        let began = worker.now();
        Self {
            worker,
            began,
            predecessors: Predecessors::new(&worker.invocation.options, worker.invocation.run),
            retry: Retry::new(worker),
            unstarted: None,
            pooler_shares: false,
            pooler_tests: 0,
            availability: Availability::Held,
            available_since: None,
            description: None,
            told_of_crowding: false,
            longest_start: Duration::ZERO,
            next_outer_poll: began,
            next_id_poll: began,
            next_holders_poll: None,
            // Most waits are over before the holder is worth watching.
            next_watch: began + POLL / 4,
        }
    }

    pub fn options(&self) -> &'a LockOptions {
        &self.worker.invocation.options
    }

    pub fn now(&self) -> Moment {
        self.worker.now()
    }

    pub fn time_waited(&self) -> Duration {
        self.now().since(self.began)
    }

    pub fn check_cancelled(&self) -> Result<(), AcquireError> {
        if self.worker.is_cancelled() {
            Err(AcquireError::Cancelled)
        } else {
            Ok(())
        }
    }

    /// Waits without using a connection.
    pub fn sleep(&self, until: Moment) -> Result<(), AcquireError> {
        self.check_cancelled()?;
        while self.now() < until {
            self.worker.environment.sleep(Some(until));
            self.check_cancelled()?;
        }
        Ok(())
    }
}
