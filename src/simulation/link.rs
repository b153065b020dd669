//! A simulated thread, and its connections over a link that delays or goes silent.

use std::cell::RefCell;
use std::time::Duration;

use corosensei::Yielder;

use super::system::Mailbox;
use super::world::World;
use crate::backend::transaction::ServerInfo;
use crate::connecting::{DbError, DbErrorKind};
use crate::invocation::Invocation;
use crate::lock::messages::LockEvent;
use crate::lock::server::Environment;
use crate::time::Moment;

pub struct Thread<'a> {
    pub world: &'a RefCell<World>,
    pub yielder: &'a Yielder<(), ()>,
    pub invocation: &'a Invocation,
    pub who: usize,
    pub mailbox: &'a RefCell<Mailbox>,
}

pub struct ModelServer<'a> {
    pub thread: &'a Thread<'a>,
    pub pid: usize,
    pub timeout: Option<Duration>,
    pub last_ack_sent_at: Moment,
    /// Whether each answer is sent on as a heartbeat.
    pub is_holding: bool,
    pub info: ServerInfo,
    /// Whether there was a record at the last try.
    pub may_have_record: bool,
}

pub fn broken() -> DbError {
    DbErrorKind::Unreachable.because("the connection has failed")
}

impl Thread<'_> {
    pub fn with<T>(&self, action: impl FnOnce(&mut World) -> T) -> T {
        action(&mut self.world.borrow_mut())
    }

    /// Until it is time, or until `is_done` says so when the contender is woken.
    pub fn wait(&self, until: Option<Moment>, is_done: impl Fn(&World) -> bool) {
        if let Some(until) = until {
            self.with(|world| world.wake(self.who, until.since(world.now)));
        }
        while !self.with(|world| until.is_some_and(|until| until <= world.now) || is_done(world)) {
            self.yielder.suspend(());
        }
    }

    pub fn has_orders(&self) -> bool {
        let mailbox = self.mailbox.borrow();
        mailbox.is_abandoned || !mailbox.orders.is_empty()
    }

    pub fn log_in(&self, timeout: Duration) -> Result<ModelServer<'_>, DbError> {
        let arrival = self.with(|world| {
            world.now + world.transit(self.who) + world.contenders[self.who].login_time
        });
        self.wait(Some(arrival), |_| false);
        let pid =
            self.with(|world| world.open_session(Some(self.who), &self.invocation.application));
        Ok(ModelServer {
            thread: self,
            pid: pid.ok_or_else(broken)?,
            timeout: Some(timeout),
            last_ack_sent_at: arrival,
            is_holding: false,
            info: ServerInfo {
                pooled: self.with(|world| world.contenders[self.who].is_pooled),
                ..ServerInfo::default()
            },
            may_have_record: false,
        })
    }
}

impl ModelServer<'_> {
    pub fn has_ended(&self, world: &World) -> bool {
        world.database.sessions[self.pid]
            .ended_at
            .is_some_and(|end| end <= world.now)
    }

    fn travel(&self, deadline: Option<Moment>) -> Result<(), DbError> {
        let arrival = self.thread.with(|world| {
            let departure = world.database.sessions[self.pid]
                .stalled_until
                .unwrap_or(world.now);
            let arrival = departure.max(world.now) + world.transit(self.thread.who);
            (!world.database.sessions[self.pid].is_cut_off).then_some(arrival)
        });
        self.thread
            .wait(arrival.into_iter().chain(deadline).min(), |world| {
                self.has_ended(world)
            });
        match arrival {
            Some(arrival) if arrival <= self.thread.now() => Ok(()),
            _ => Err(broken()),
        }
    }

    /// One round trip, in which `statement` runs on the server. It is given the session's number.
    pub fn ask<T>(&mut self, statement: impl FnOnce(&mut World, usize) -> T) -> Result<T, DbError> {
        let (sent_at, pid) = (self.thread.now(), self.pid);
        let deadline = self.timeout.map(|timeout| sent_at + timeout);
        self.travel(deadline)?;
        let answer = self.thread.with(|world| {
            world.database.sessions[pid].last_statement_at = Some(world.now);
            world.database.sessions[pid]
                .is_open
                .then(|| statement(world, pid))
        });
        let notifications = self
            .thread
            .with(|world| world.database.sessions[pid].inbox.len());
        self.travel(deadline)?;
        // Earlier notifications arrive before the answer.
        self.thread.with(|world| {
            for (_, arrival) in world.database.sessions[pid]
                .inbox
                .range_mut(..notifications)
            {
                *arrival = world.now;
            }
        });
        let answer = answer.ok_or_else(broken)?;
        self.last_ack_sent_at = sent_at;
        if self.is_holding {
            self.thread.send(LockEvent::Heartbeat { sent_at });
        }
        Ok(answer)
    }

    /// The same, and notes whether there is a record.
    pub fn ask_with_record<T>(
        &mut self,
        statement: impl FnOnce(&mut World, usize) -> T,
    ) -> Result<T, DbError> {
        let (answer, record) =
            self.ask(|world, pid| (statement(world, pid), world.database.record_created))?;
        self.may_have_record = record.is_some();
        Ok(answer)
    }
}

impl Drop for ModelServer<'_> {
    fn drop(&mut self) {
        self.thread.with(|world| world.hang_up(self.pid));
    }
}
