//! [`System`] with real threads and sockets.

use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, RawFd};
use std::sync::Arc;
use std::sync::mpsc::TryRecvError;

use nix::sys::socket::{Shutdown, shutdown};

use super::lock_handle::{System, WorkerHandle};
use super::plan::Plan;
use crate::job::dead_man_switch::DeadManSwitch;
use crate::job::monitor_name::WORKER_THREAD;
use crate::lock::messages::{LockEvent, Order, OwnLock, Task};
use crate::lock::postgres::channel::{self, Channel};
use crate::lock::postgres::environment::RealEnvironment;
use crate::lock::worker::Worker;
use crate::{lock, sys};

pub struct RealSystem<'a> {
    pub plan: &'a Plan,
    pub switch: &'a DeadManSwitch,
}

/// The monitor never joins the thread, because a query on a silent link does not return.
pub struct WorkerThread {
    channel: Channel<Order, LockEvent>,
    has_ended: bool,
}

impl System for RealSystem<'_> {
    type Worker = WorkerThread;

    fn start(&mut self, task: Task, orders: Vec<Order>) -> io::Result<WorkerThread> {
        let (channel, monitor) = channel::pair()?;
        for order in orders {
            channel.sender.send(order);
        }
        let invocation = Arc::clone(&self.plan.invocation);
        let login = Arc::clone(&self.plan.login);
        sys::spawn_thread(WORKER_THREAD, move || {
            sys::accept_ctrl_z(matches!(task, Task::Acquire { .. }));
            let environment = RealEnvironment {
                invocation: &invocation,
                login: &login,
                monitor,
            };
            lock::run(&Worker::new(&invocation, &environment), task);
        })?;
        Ok(WorkerThread {
            channel,
            has_ended: false,
        })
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
        self.channel.sender.send(order);
    }

    fn events(&mut self) -> Vec<LockEvent> {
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

    fn descriptor(&self) -> Option<BorrowedFd<'_>> {
        (!self.has_ended).then(|| self.channel.as_fd())
    }
}
