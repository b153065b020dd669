//! [`Waiting`] on a real backend.

use std::os::fd::AsFd;
use std::time::Duration;

use super::RealServer;
use crate::connecting::{DbError, DbErrorKind};
use crate::key::Key;
use crate::key::set::LockSet;
use crate::lock::postgres::blocking::{self, Blocking};
use crate::lock::postgres::line;
use crate::lock::server::{Joining, Probe, Ticket, Waiting, Watch};
use crate::time::Moment;

impl Waiting for RealServer<'_> {
    fn is_crowded(&mut self, timeout: Duration) -> Result<bool, DbError> {
        line::is_crowded(self.backend()?, timeout)
    }

    fn pooler_shares(&mut self) -> Result<bool, DbError> {
        line::pooler_shares(self.backend()?)
    }

    fn join_line(&mut self, set: &LockSet, timeout: Duration) -> Result<Joining, DbError> {
        line::join(self.backend()?, set, timeout)
    }

    fn poll_line(
        &mut self,
        tickets: &[Key],
        most: usize,
        probe: Option<Probe<'_>>,
    ) -> Result<(Vec<Key>, bool), DbError> {
        line::poll(self.backend()?, tickets, most, probe)
    }

    fn leave_line(&mut self, tickets: &[Ticket], has_won: bool) -> Result<(), DbError> {
        line::leave(self.backend()?, tickets, has_won)
    }

    fn start_blocking(&mut self, set: &LockSet, deadline: Option<Moment>) -> Result<(), DbError> {
        blocking::prepare(self.backend()?, deadline)?;
        if let Some(backend) = self.backend.take() {
            let blocking = Blocking::start(backend, set.clone());
            let blocking = blocking.map_err(|error| {
                DbErrorKind::Refused.because(format_args!("cannot start a thread: {error}"))
            })?;
            self.blocking = Some((blocking, set.clone()));
        }
        Ok(())
    }

    fn await_grant(&mut self) -> Option<Result<Option<u32>, DbError>> {
        let (backend, answer) = self.blocking.as_ref()?.0.wait(self.monitor.as_fd())?;
        let (_, set) = self.blocking.take()?;
        self.backend = Some(backend);
        Some(answer.and_then(|answer| {
            let slot = self.note_try(&answer, &set)?;
            if slot.is_some() {
                blocking::clear_timeout(self.backend()?)?;
                // The statement saw the catalogs as they were before it blocked.
                self.may_have_record = !self.invocation.options.no_record;
            }
            Ok(slot)
        }))
    }

    fn cancel_blocking(&mut self) {
        if let Some((blocking, _)) = self.blocking.take() {
            self.backend = Some(blocking.cancel());
        }
    }

    fn watch(&mut self, keys: &[Key]) -> Result<Option<Watch>, DbError> {
        if !self.may_have_record {
            return Ok(None);
        }
        line::watch(self.backend()?, keys).map(Some)
    }
}
