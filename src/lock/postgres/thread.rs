//! The thread that a worker runs in, as the monitor has it.
//!
//! The monitor never joins the thread, because a query on a silent link does not return. Dropping
//! this tells the worker that it has been abandoned.

use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::sync::mpsc::TryRecvError;

use super::channel::{self, Channel};
use super::environment::RealEnvironment;
use crate::backend::redial::Login;
use crate::invocation::Invocation;
use crate::job::monitor_name::WORKER_THREAD;
use crate::lock::messages::{LockEvent, Order, OwnLock};
use crate::lock::worker::Worker;
use crate::{lock, sys};

pub struct WorkerThread {
    channel: Channel<Order, LockEvent>,
    has_ended: bool,
}

impl WorkerThread {
    /// `after_loss` says that an earlier worker of this process has lost the lock.
    pub fn acquire(
        invocation: &Arc<Invocation>,
        login: &Arc<Login>,
        after_loss: bool,
    ) -> io::Result<Self> {
        Self::start(invocation, login, Vec::new(), move |worker| {
            sys::accept_ctrl_z(true);
            lock::run(worker, after_loss);
        })
    }

    pub fn reclaim(
        invocation: &Arc<Invocation>,
        login: &Arc<Login>,
        orders: Vec<Order>,
        lost: OwnLock,
    ) -> io::Result<Self> {
        Self::start(invocation, login, orders, move |worker| {
            lock::run_reclaimer(worker, &lost)
        })
    }

    fn start(
        invocation: &Arc<Invocation>,
        login: &Arc<Login>,
        orders: Vec<Order>,
        body: impl FnOnce(&Worker<'_>) + Send + 'static,
    ) -> io::Result<Self> {
        let (channel, workers_channel) = channel::pair()?;
        for order in orders {
            channel.sender.send(order);
        }
        let (invocation, login) = (Arc::clone(invocation), Arc::clone(login));
        sys::spawn_thread(WORKER_THREAD, move || {
            let environment = RealEnvironment {
                invocation: &invocation,
                login: &login,
                monitor: workers_channel,
            };
            body(&Worker::new(&invocation, &environment));
        })?;
        Ok(Self {
            channel,
            has_ended: false,
        })
    }

    pub fn send(&self, order: Order) {
        self.channel.sender.send(order);
    }

    pub fn events(&mut self) -> Vec<LockEvent> {
        let mut events = Vec::new();
        loop {
            match self.channel.receive() {
                Ok(event) => events.push(event),
                Err(error) => {
                    self.has_ended = error == TryRecvError::Disconnected;
                    return events;
                }
            }
        }
    }

    /// Readable when there are events.
    pub fn descriptor(&self) -> Option<BorrowedFd<'_>> {
        (!self.has_ended).then(|| self.channel.as_fd())
    }
}
