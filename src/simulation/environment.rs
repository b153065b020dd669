//! What a simulated worker has in place of the clock, its channels and the network.

use std::sync::mpsc::TryRecvError;

use super::link::Thread;
use super::world::millis;
use crate::backend::sql::AcquireMode;
use crate::connecting::DbError;
use crate::key::Key;
use crate::key::set::LockSet;
use crate::lock::messages::{LockEvent, Order, OwnLock};
use crate::lock::server::{Connected, Environment, Locks, NextConnection, Server};
use crate::nest::info::OuterHolder;
use crate::time::Moment;

impl Environment for Thread<'_> {
    fn now(&self) -> Moment {
        self.with(|world| world.now)
    }

    fn sleep(&self, until: Option<Moment>) {
        self.wait(until, |_| self.has_orders());
    }

    /// The monitor reads it at once.
    fn send(&self, event: LockEvent) {
        if !self.mailbox.borrow().is_abandoned {
            self.mailbox.borrow_mut().events.push(event);
            self.with(|world| world.hear_workers(self.who));
        }
    }

    fn receive(&self) -> Result<Order, TryRecvError> {
        let mut mailbox = self.mailbox.borrow_mut();
        match mailbox.orders.pop_front() {
            Some(order) => Ok(order),
            None if mailbox.is_abandoned => Err(TryRecvError::Disconnected),
            None => Err(TryRecvError::Empty),
        }
    }

    fn outer_holders(&self, _wanted: &[Key]) -> Vec<OuterHolder> {
        self.with(|world| {
            let contender = &world.contenders[self.who];
            if !self.mailbox.borrow().is_nested || self.mailbox.borrow().is_abandoned {
                return Vec::new();
            }
            let outermost = contender.lock.grant().map(|grant| &grant.info);
            let outers = contender.job.middle_lock.iter().chain(outermost);
            outers
                .map(|info| OuterHolder {
                    info: info.clone(),
                    stream: None,
                })
                .collect()
        })
    }

    fn connect(&self, first_try: Option<&LockSet>) -> Result<Connected<'_>, DbError> {
        let options = &self.invocation.options;
        let mut server = self.log_in(options.lease.ttl)?;
        let slot = match first_try {
            Some(set) => server.take(set, AcquireMode::IfNoWaiters)?,
            None => server.ask(|_, _| None)?,
        };
        let keys = options.known_keys().unwrap();
        Ok(Connected {
            server: Box::new(server),
            keys,
            has_tried: first_try.is_some(),
            slot,
            may_have_earlier_sessions: false,
        })
    }

    fn redial(&self, lost: &OwnLock) -> NextConnection<'_> {
        let keys = lost.set.all_keys();
        Box::new(move |last_error| {
            if last_error.is_some() {
                self.wait(Some(self.now() + millis(50)), |_| false);
            }
            let markers = keys.iter().map(|key| (key.reclaim_marker(), true));
            Some(self.log_in(millis(1000)).and_then(|mut server| {
                server.ask(|world, pid| world.database.sessions[pid].locks.extend(markers))?;
                Ok(Box::new(server) as Box<dyn Server>)
            }))
        })
    }
}
