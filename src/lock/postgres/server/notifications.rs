//! [`Notifications`] on a real backend.

use std::os::fd::AsFd;

use super::RealServer;
use crate::backend::sql;
use crate::backend::transaction::Then;
use crate::connecting::{DbError, Notification, Wake};
use crate::key::Key;
use crate::lock::server::Notifications;
use crate::time::Moment;

impl Notifications for RealServer<'_> {
    fn listen(&mut self, keys: &[Key]) -> Result<(), DbError> {
        let statements = keys.iter().map(|key| format!("LISTEN {}", key.channel()));
        self.backend
            .query(&sql::join(statements, "; "), Then::Unchanged)
            .map(drop)
    }

    fn idle(&mut self, until: Moment) -> Result<Wake, DbError> {
        self.backend.connection.idle(self.monitor.as_fd(), until)
    }

    fn take_notification(&mut self) -> Result<Option<Notification>, DbError> {
        self.backend.connection.take_notification()
    }

    fn is_up_to_date(&self) -> bool {
        !self.backend.in_transaction()
    }

    fn flush_notifications(&mut self) -> Result<(), DbError> {
        let backend = &mut self.backend;
        // That is PostgreSQL 13, whose session locks outlast a moment with no transaction.
        if backend.needs_transaction() && !backend.locks_in_transaction {
            backend.query("", Then::Commit)?;
        }
        Ok(())
    }
}
