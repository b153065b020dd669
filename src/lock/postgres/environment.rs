//! The real clock, the channels to the monitor, and connecting.

use std::os::fd::AsFd;
use std::sync::Arc;
use std::sync::mpsc::TryRecvError;
use std::time::Duration;

use super::channel::Channel;
use super::server::reclaiming::CLAIMS_TIMEOUT;
use super::server::{RealServer, locks};
use crate::backend::redial::{self, Login, Redial};
use crate::backend::transaction::Backend;
use crate::backend::{sql, startup};
use crate::connecting::{Connection, DbError};
use crate::invocation::Invocation;
use crate::key::Key;
use crate::key::set::LockSet;
use crate::lock::messages::{LockEvent, Order, OwnLock};
use crate::lock::server::{Connected, Environment, NextConnection};
use crate::nest::client;
use crate::nest::info::OuterHolder;
use crate::notice::Notice;
use crate::record::trust::{self, Record};
use crate::sys;
use crate::time::Moment;

/// How long a worker that is reconnecting goes without reading its orders.
const REDIAL_POLL: Duration = Duration::from_millis(5);
const OPEN_TIMEOUT: Duration = Duration::from_secs(1);

pub struct RealEnvironment<'a> {
    pub invocation: &'a Invocation,
    pub login: &'a Arc<Login>,
    pub monitor: Channel<LockEvent, Order>,
}

impl RealEnvironment<'_> {
    fn server(&self, backend: Backend) -> RealServer<'_> {
        RealServer::new(self.invocation, &self.monitor, backend)
    }
}

impl Environment for RealEnvironment<'_> {
    fn now(&self) -> Moment {
        Moment::now()
    }

    fn sleep(&self, until: Option<Moment>) {
        sys::wait_readable(&[self.monitor.as_fd()], until.map(Moment::remaining));
    }

    fn send(&self, event: LockEvent) {
        self.monitor.sender.send(event);
    }

    fn receive(&self) -> Result<Order, TryRecvError> {
        self.monitor.receive()
    }

    fn outer_holders(&self, wanted: &[Key]) -> Vec<OuterHolder> {
        // An outer holder keeps its lock while we are connected to it, so we must not be stopped
        // then.
        sys::accept_ctrl_z(false);
        let outers = client::outer_holders(wanted);
        sys::accept_ctrl_z(true);
        outers
    }

    fn connect(&self, first_try: Option<&LockSet>) -> Result<Connected<'_>, DbError> {
        let options = &self.invocation.options;
        let notify = |notice| self.send(LockEvent::Notice(Notice::Connecting(notice)));
        let (dial, ttl) = (self.login.dial(&notify), options.lease.ttl);
        let (mut has_tried, mut slot, mut may_have_earlier_sessions) = (false, None, true);
        let (mut server, keys) = match (options.known_keys(), first_try) {
            (Some(keys), Some(set)) => {
                let columns =
                    |connection: &Connection| locks::first_try(self.invocation, set, connection);
                let (backend, answer) = startup::connect(dial, ttl, columns, "")?;
                let mut server = self.server(backend);
                has_tried = answer.rows_with("slot").next().is_some();
                slot = server.note_try(&answer, set)?;
                may_have_earlier_sessions = slot.is_none() || !answer.is_true("untagged");
                (server, keys)
            }
            // The transaction stays open for the first try, which follows the check of the ID.
            (Some(keys), None) if options.once.is_some() => {
                let (mut backend, answer) =
                    startup::connect(dial, ttl, |_| Vec::new(), &trust::catalog_query())?;
                // Whatever is wrong with the record is found again, and told of, at that check.
                let record =
                    Record::from_catalog(&answer, &mut backend, OPEN_TIMEOUT).unwrap_or_default();
                let mut server = self.server(backend);
                server.first_record = record;
                (server, keys)
            }
            _ => {
                let (backend, keys) = startup::connect_resolving(dial, ttl, &options.keys)?;
                (self.server(backend), keys)
            }
        };
        redial::leave_if_replaced(self.login, &mut server.backend);
        Ok(Connected {
            server: Box::new(server),
            keys,
            has_tried,
            slot,
            may_have_earlier_sessions,
        })
    }

    fn redial(&self, lost: &OwnLock) -> NextConnection<'_> {
        let markers = sql::take_reclaim_markers(&lost.set.all_keys());
        let mut redial = Redial::new(self.login, lost.host_index, markers);
        Box::new(move |last_error| {
            if let Some(error) = last_error {
                redial.back_off(&error);
            }
            let mut backend = match redial.next(REDIAL_POLL)? {
                Ok(backend) => backend,
                Err(error) => return Some(Err(error)),
            };
            let slowest_answer = 2 * CLAIMS_TIMEOUT + 2 * backend.round_trip;
            backend.timeout = Some(self.login.lease.until_search().max(slowest_answer));
            Some(Ok(Box::new(self.server(backend))))
        })
    }
}
