//! A worker's invocation, its environment, and the orders that it has had.

use std::cell::RefCell;
use std::sync::Arc;
use std::sync::mpsc::TryRecvError;

use super::messages::{LockEvent, Order, Release};
use super::server::Environment;
use crate::invocation::Invocation;
use crate::notice::Notice;
use crate::record::row::Ending;
use crate::sessions::evidence::JobSockets;
use crate::time::Moment;

pub struct Worker<'a> {
    pub invocation: &'a Invocation,
    pub environment: &'a dyn Environment,
    orders: RefCell<Orders>,
}

/// What the orders so far add up to.
#[derive(Clone, Default)]
pub struct Orders {
    describe: bool,
    pub has_connection_failed: bool,
    pub is_adopted: bool,
    pub index_builds: Option<Arc<JobSockets>>,
    pub commands_sessions: Option<Arc<JobSockets>>,
    pub end_sessions: Option<Arc<JobSockets>>,
    pub record_end: Option<Ending>,
    pub release: Option<Release>,
    /// The monitor has dropped this worker.
    pub is_abandoned: bool,
}

impl<'a> Worker<'a> {
    pub fn new(invocation: &'a Invocation, environment: &'a dyn Environment) -> Self {
        Self {
            invocation,
            environment,
            orders: RefCell::default(),
        }
    }

    pub fn now(&self) -> Moment {
        self.environment.now()
    }

    pub fn send(&self, event: LockEvent) {
        self.environment.send(event);
    }

    pub fn tell(&self, notice: Notice) {
        self.send(LockEvent::Notice(notice));
    }

    /// Reads any new orders. Until this is called, an order keeps every sleep from lasting.
    pub fn orders(&self) -> Orders {
        let mut orders = self.orders.borrow_mut();
        while !orders.is_abandoned {
            match self.environment.receive() {
                Ok(Order::Describe) => orders.describe = true,
                Ok(Order::ConnectionFailed) => orders.has_connection_failed = true,
                Ok(Order::Adopt) => orders.is_adopted = true,
                Ok(Order::CancelIndexBuilds(sockets)) => orders.index_builds = Some(sockets),
                Ok(Order::EndSessions(sockets)) => orders.end_sessions = Some(sockets),
                Ok(Order::EndCommandsSessions(sockets)) => orders.commands_sessions = Some(sockets),
                Ok(Order::RecordEnd(ending)) => {
                    orders.commands_sessions = None;
                    (orders.index_builds, orders.end_sessions) = (None, None);
                    orders.record_end = Some(ending);
                }
                Ok(Order::Release(release)) => orders.release = Some(release),
                Err(TryRecvError::Empty) => break,
                Err(TryRecvError::Disconnected) => orders.is_abandoned = true,
            }
        }
        orders.clone()
    }

    /// Whether the monitor no longer wants the lock.
    pub fn is_cancelled(&self) -> bool {
        let orders = self.orders();
        orders.is_abandoned || orders.release.is_some()
    }

    /// True once for each [`Order::Describe`] that has been read.
    pub fn is_asked_to_describe(&self) -> bool {
        std::mem::take(&mut self.orders.borrow_mut().describe)
    }
}
