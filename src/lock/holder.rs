//! A lock that is held, with its connection.

use std::os::unix::net::UnixStream;
use std::sync::Arc;

use super::after_job::AfterJob;
use super::messages::{Grant, OwnLock};
use super::server::{Server, Ticket};
use crate::backend::signal::BackendId;
use crate::connecting::{DbError, allow_rejection};

pub struct Holder<'a> {
    pub server: Box<dyn Server + 'a>,
    pub lock: OwnLock,
    /// Leaving the line is put off until the job has been told to start.
    pub tickets: Vec<Ticket>,
    /// Whether the record was read just before the job's start.
    pub has_read_record: bool,
    /// Whether a successor under `--survive` has a start delay to skip.
    pub has_start_delay: bool,
    pub after_job: AfterJob,
    /// After a reclaim, our earlier backends that may still hold a lock.
    pub old_backends: Vec<BackendId>,
}

impl<'a> Holder<'a> {
    pub fn new(server: Box<dyn Server + 'a>, lock: OwnLock) -> Self {
        Self {
            server,
            lock,
            tickets: Vec::new(),
            has_read_record: false,
            has_start_delay: true,
            after_job: AfterJob::default(),
            old_backends: Vec::new(),
        }
    }

    pub fn grant(&self, outer_streams: Vec<Arc<UnixStream>>) -> Box<Grant> {
        Box::new(Grant {
            server: self.server.info().clone(),
            info: self.lock.info.clone(),
            own: Some(self.lock.clone()),
            outer_streams,
        })
    }
}

/// A role that may not end them leaves that to the ttl.
pub fn end_backends(server: &mut dyn Server, backends: &[BackendId]) -> Result<(), DbError> {
    for backend in backends {
        allow_rejection(server.terminate(backend))?;
    }
    Ok(())
}
