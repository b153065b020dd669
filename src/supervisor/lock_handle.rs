//! The lock as the monitor handles it: the workers, and the sockets that keep the lock.

use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, RawFd};
use std::os::unix::net::UnixStream;
use std::sync::Arc;

use anyhow::Context;

use crate::lock::messages::{Grant, LockEvent, Order, OwnLock, Task};

/// What a [`LockHandle`] needs of the operating system. The simulation has its own.
pub trait System {
    type Worker: WorkerHandle;

    fn start(&mut self, task: Task, orders: Vec<Order>) -> io::Result<Self::Worker>;
    /// Has these outlive the monitor, in place of any earlier ones.
    fn keep_connections(&mut self, sockets: &[RawFd]) -> nix::Result<()>;
    fn drop_connections(&mut self);
    /// Closes the lock's connection even if its worker is stuck on it.
    fn close(&mut self, lock: OwnLock);
}

/// Dropping it tells the worker that it has been abandoned.
pub trait WorkerHandle {
    fn send(&self, order: Order);
    fn events(&mut self) -> Vec<LockEvent>;
    /// Readable when there are events.
    fn descriptor(&self) -> Option<BorrowedFd<'_>>;
}

pub struct LockHandle<S: System> {
    pub system: S,
    /// The orders that have no answer yet. A worker that is started later gets them too, so that
    /// whichever has a connection carries them out.
    standing_orders: Vec<Order>,
    /// The server may still hold the lock for its connection, so that stays open until it is
    /// replaced.
    worker: Option<S::Worker>,
    reclaimer: Option<S::Worker>,
    grant: Option<Grant>,
    outer_streams: Vec<Arc<UnixStream>>,
    has_lost_outer_holder: bool,
}

impl<S: System> LockHandle<S> {
    pub fn new(system: S) -> Self {
        Self {
            system,
            standing_orders: Vec::new(),
            worker: None,
            reclaimer: None,
            grant: None,
            outer_streams: Vec::new(),
            has_lost_outer_holder: false,
        }
    }

    pub fn grant(&self) -> Option<&Grant> {
        self.grant.as_ref()
    }

    /// The connection that holds the lock, unless outer holders have all of it.
    pub fn socket(&self) -> Option<BorrowedFd<'_>> {
        Some(self.grant.as_ref()?.own.as_ref()?.socket.as_ref()?.as_fd())
    }

    pub fn acquire(&mut self, after_loss: bool) -> anyhow::Result<()> {
        let worker = self.system.start(Task::Acquire { after_loss }, Vec::new());
        self.worker = Some(worker.context("cannot start a thread")?);
        Ok(())
    }

    /// If no thread can be had, the lease still stops the job in time.
    pub fn reclaim(&mut self, is_broken: bool) {
        let mut orders = Vec::new();
        if is_broken {
            orders.push(Order::ConnectionFailed);
        }
        if let Some(reclaimer) = &self.reclaimer {
            for order in orders {
                reclaimer.send(order);
            }
        } else if let Some(lost) = self.grant.as_ref().and_then(|grant| grant.own.clone()) {
            orders.extend(self.standing_orders.clone());
            self.reclaimer = self
                .system
                .start(Task::Reclaim(Box::new(lost)), orders)
                .ok();
        }
    }

    pub fn stop_reclaiming(&mut self) {
        self.reclaimer = None;
    }

    /// Both workers get it, since either may be the one with a connection.
    pub fn order(&mut self, order: Order) {
        match order {
            Order::Describe | Order::ConnectionFailed | Order::Adopt => {}
            Order::RecordEnd(_) => self.standing_orders = vec![order.clone()],
            _ => self.standing_orders.push(order.clone()),
        }
        for worker in self.worker.iter().chain(&self.reclaimer) {
            worker.send(order.clone());
        }
    }

    pub fn descriptors(&self) -> Vec<BorrowedFd<'_>> {
        let workers = self.worker.iter().chain(&self.reclaimer);
        let mut descriptors: Vec<_> = workers.filter_map(S::Worker::descriptor).collect();
        if !self.has_lost_outer_holder {
            descriptors.extend(self.outer_streams.iter().map(|stream| stream.as_fd()));
        }
        descriptors
    }

    /// An outer holder shuts its end of the stream when its lock no longer covers us.
    pub fn notice_lost_outer_holder(&mut self, is_ready: impl Fn(BorrowedFd<'_>) -> bool) -> bool {
        let is_lost = self
            .outer_streams
            .iter()
            .any(|stream| is_ready(stream.as_fd()));
        self.has_lost_outer_holder |= is_lost;
        is_lost
    }

    pub fn events(&mut self) -> Vec<LockEvent> {
        let mut events = self
            .reclaimer
            .as_mut()
            .map(S::Worker::events)
            .unwrap_or_default();
        let is_reclaimed = events
            .iter()
            .any(|event| matches!(event, LockEvent::Reclaimed { .. }));
        // Once the reclaimer has the lock, the old connection no longer matters.
        if !is_reclaimed && let Some(worker) = &mut self.worker {
            events.extend(worker.events());
        }
        for event in &events {
            if let LockEvent::EndRecorded = event {
                self.standing_orders
                    .retain(|order| !matches!(order, Order::RecordEnd(_)));
            }
            let Some(grant) = event.grant() else {
                continue;
            };
            self.outer_streams
                .extend(grant.outer_streams.iter().cloned());
            let old_grant = self.grant.replace(grant.clone());
            if is_reclaimed {
                // Without this, only a kill of the monitor would free the lock early.
                let _ = self.share_with_parent();
                self.close(old_grant);
                self.worker = self.reclaimer.take();
                self.order(Order::Adopt);
            }
        }
        events
    }

    /// Keeps the lock from ending with the monitor, while the parent stops the job.
    pub fn share_with_parent(&mut self) -> nix::Result<()> {
        let mut sockets: Vec<_> = self.socket().iter().map(AsRawFd::as_raw_fd).collect();
        sockets.extend(self.outer_streams.iter().map(|stream| stream.as_raw_fd()));
        self.system.keep_connections(&sockets)
    }

    pub fn disconnect(&mut self) {
        self.system.drop_connections();
        let grant = self.grant.take();
        self.close(grant);
        self.standing_orders.clear();
        (self.worker, self.reclaimer) = (None, None);
        self.outer_streams.clear();
        self.has_lost_outer_holder = false;
    }

    fn close(&mut self, grant: Option<Grant>) {
        if let Some(lock) = grant.and_then(|grant| grant.own) {
            self.system.close(lock);
        }
    }
}
