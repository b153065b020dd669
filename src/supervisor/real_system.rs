//! [`System`] with real threads and sockets.

use std::io;
use std::os::fd::{AsRawFd, BorrowedFd, RawFd};

use nix::sys::socket::{Shutdown, shutdown};

use super::lock_handle::{System, WorkerHandle};
use super::plan::Plan;
use crate::job::dead_man_switch::DeadManSwitch;
use crate::lock::messages::{LockEvent, Order, OwnLock};
use crate::lock::postgres::thread::WorkerThread;

pub struct RealSystem<'a> {
    pub plan: &'a Plan,
    pub switch: &'a DeadManSwitch,
}

impl System for RealSystem<'_> {
    type Worker = WorkerThread;

    fn start_acquiring(&mut self, after_loss: bool) -> io::Result<WorkerThread> {
        WorkerThread::acquire(&self.plan.invocation, &self.plan.login, after_loss)
    }

    fn start_reclaiming(&mut self, orders: Vec<Order>, lost: OwnLock) -> io::Result<WorkerThread> {
        WorkerThread::reclaim(&self.plan.invocation, &self.plan.login, orders, lost)
    }

    fn keep_connections(&mut self, sockets: &[RawFd]) -> nix::Result<()> {
        self.switch.keep_connections(sockets)
    }

    fn drop_connections(&mut self) {
        self.switch.drop_connections();
    }

    fn close(&mut self, lock: OwnLock) {
        if let Some(socket) = lock.socket {
            let _ = shutdown(socket.as_raw_fd(), Shutdown::Both);
        }
    }
}

impl WorkerHandle for WorkerThread {
    fn send(&self, order: Order) {
        WorkerThread::send(self, order);
    }

    fn events(&mut self) -> Vec<LockEvent> {
        WorkerThread::events(self)
    }

    fn descriptor(&self) -> Option<BorrowedFd<'_>> {
        WorkerThread::descriptor(self)
    }
}
