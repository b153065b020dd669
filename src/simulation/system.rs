//! The threads and sockets of a simulated monitor, for the real `LockHandle`.

use std::cell::RefCell;
use std::collections::VecDeque;
use std::io;
use std::os::fd::{BorrowedFd, RawFd};
use std::rc::Rc;

use crate::lock::messages::{LockEvent, Order, OwnLock, Task};
use crate::supervisor::lock_handle::{System, WorkerHandle};

/// What has been asked of it, until the world carries that out.
#[derive(Default)]
pub struct ModelSystem {
    pub spawned: Vec<(Task, Rc<RefCell<Mailbox>>)>,
    /// The sessions whose connections are to be closed.
    pub closed: Vec<usize>,
}

/// What one side of a worker's channel has sent, and the other has yet to read.
#[derive(Default)]
pub struct Mailbox {
    pub orders: VecDeque<Order>,
    pub events: Vec<LockEvent>,
    pub is_abandoned: bool,
    /// Whether the worker is that of a pglock that the job runs.
    pub is_nested: bool,
}

pub struct ModelWorker(pub Rc<RefCell<Mailbox>>);

impl System for ModelSystem {
    type Worker = ModelWorker;

    fn start(&mut self, task: Task, orders: Vec<Order>) -> io::Result<ModelWorker> {
        let mailbox = Rc::new(RefCell::new(Mailbox {
            orders: orders.into(),
            ..Mailbox::default()
        }));
        self.spawned.push((task, Rc::clone(&mailbox)));
        Ok(ModelWorker(mailbox))
    }

    /// No schedule kills a monitor.
    fn keep_connections(&mut self, _sockets: &[RawFd]) -> nix::Result<()> {
        Ok(())
    }

    fn drop_connections(&mut self) {}

    fn close(&mut self, lock: OwnLock) {
        self.closed.push(lock.backend as usize);
    }
}

impl WorkerHandle for ModelWorker {
    fn send(&self, order: Order) {
        self.0.borrow_mut().orders.push_back(order);
    }

    fn events(&mut self) -> Vec<LockEvent> {
        std::mem::take(&mut self.0.borrow_mut().events)
    }

    fn descriptor(&self) -> Option<BorrowedFd<'_>> {
        None
    }
}

impl Drop for ModelWorker {
    fn drop(&mut self) {
        self.0.borrow_mut().is_abandoned = true;
    }
}
