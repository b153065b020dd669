//! The lock as the monitor handles it: the current worker, and the sockets that keep the lock.

use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::sync::Arc;

use anyhow::Context;
use nix::sys::socket::{Shutdown, shutdown};

use crate::job::dead_man_switch::DeadManSwitch;
use crate::lock::{Command, Grant, Message, Progress, Request, Worker};
use crate::model::event::{LockCommand, LockEvent};
use crate::model::key::Key;
use crate::model::notice::Notice;

pub struct LockHandle<'a> {
    request: &'a Arc<Request>,
    switch: &'a DeadManSwitch,
    worker: Option<Worker>,
    grant: Option<Grant>,
    /// The server may still hold the lock for these, so they stay open until they are replaced.
    retired: Vec<(Worker, Option<Arc<OwnedFd>>)>,
    outer_holders: Vec<UnixStream>,
    outer_holder_lost: bool,
}

pub enum Update {
    Event(LockEvent),
    Granted { key: Key, location: String, database: String },
    OuterHolderLost,
    Notice(Notice),
    Progress(Progress),
}

impl<'a> LockHandle<'a> {
    pub fn new(request: &'a Arc<Request>, switch: &'a DeadManSwitch) -> Self {
        Self {
            request,
            switch,
            worker: None,
            grant: None,
            retired: Vec::new(),
            outer_holders: Vec::new(),
            outer_holder_lost: false,
        }
    }

    pub fn grant(&self) -> Option<&Grant> {
        self.grant.as_ref()
    }

    pub fn acquire(&mut self, after_outage: bool) -> anyhow::Result<()> {
        self.worker = Some(
            Worker::acquire(Arc::clone(self.request), after_outage)
                .context("cannot start a thread")?,
        );
        Ok(())
    }

    /// If no thread can be had, the lease still stops the job in time.
    pub fn reclaim(&mut self) {
        let own = self.grant.as_ref().and_then(|grant| grant.own.clone());
        let socket = own.as_ref().map(|own| Arc::clone(&own.socket));
        self.retired.extend(self.worker.take().map(|worker| (worker, socket)));
        self.worker = own.and_then(|own| Worker::reclaim(Arc::clone(self.request), own).ok());
    }

    pub fn send(&self, command: Command) {
        if let Some(worker) = &self.worker {
            worker.send(command);
        }
    }

    /// Returns the answer, if there is no worker to give one.
    pub fn command(&self, command: LockCommand) -> Option<LockEvent> {
        self.send(Command::Lock(command));
        let is_release = matches!(command, LockCommand::Release { .. });
        (is_release && self.worker.is_none())
            .then(|| LockEvent::Disconnected("no connection".into()))
    }

    pub fn descriptors(&self) -> impl Iterator<Item = BorrowedFd<'_>> {
        let outer = self.outer_holders.iter().filter(|_| !self.outer_holder_lost);
        self.worker.iter().filter_map(Worker::descriptor).chain(outer.map(AsFd::as_fd))
    }

    pub fn updates(&mut self, is_ready: impl Fn(BorrowedFd<'_>) -> bool) -> Vec<Update> {
        let mut updates = Vec::new();
        if self.outer_holders.iter().any(|stream| is_ready(stream.as_fd())) {
            self.outer_holder_lost = true;
            updates.push(Update::OuterHolderLost);
        }
        let messages = self.worker.as_mut().map(Worker::messages).unwrap_or_default();
        for message in messages {
            match message {
                Message::Event(event) => updates.push(Update::Event(event)),
                Message::Notice(notice) => updates.push(Update::Notice(notice)),
                Message::Progress(progress) => updates.push(Update::Progress(progress)),
                Message::Granted(grant, outer_holders) => {
                    let (location, database) = (grant.location.clone(), grant.database.clone());
                    updates.push(Update::Granted {
                        key: grant.info.keys[0].key,
                        location,
                        database,
                    });
                    self.outer_holders.extend(outer_holders);
                    self.grant = Some(*grant);
                    if !self.retired.is_empty() {
                        // Without this, only a kill of the monitor would free the lock early.
                        let _ = self.share_with_parent();
                        self.close_retired();
                    }
                }
            }
        }
        updates
    }

    /// Keeps the lock from ending with the monitor, while the parent stops the job.
    pub fn share_with_parent(&self) -> nix::Result<()> {
        let own = self.grant.iter().flat_map(|grant| &grant.own).map(|own| own.socket.as_raw_fd());
        let sockets: Vec<_> =
            own.chain(self.outer_holders.iter().map(AsRawFd::as_raw_fd)).collect();
        self.switch.keep_connections(&sockets)
    }

    /// Closes the connections even if their workers are stuck on them.
    pub fn disconnect(&mut self) {
        self.switch.drop_connections();
        let socket = self.grant.take().and_then(|grant| grant.own).map(|own| own.socket);
        self.retired.extend(self.worker.take().map(|worker| (worker, socket)));
        self.close_retired();
        (self.outer_holders, self.outer_holder_lost) = (Vec::new(), false);
    }

    fn close_retired(&mut self) {
        for socket in self.retired.drain(..).filter_map(|(_, socket)| socket) {
            let _ = shutdown(socket.as_raw_fd(), Shutdown::Both);
        }
    }
}
