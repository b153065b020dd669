//! What the parent and the monitor tell each other. Its closing tells either that the other died.

use std::ffi::OsString;
use std::io::{self, Read, Write};
use std::marker::PhantomData;
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::net::UnixStream;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::job::signals::Received;

#[derive(Serialize, Deserialize)]
pub enum ToMonitor {
    Signal(Received),
    /// The answer to [`ToParent::Sync`].
    InSync,
    /// `--hold` cannot return with success after all, so let go.
    Abort,
}

#[derive(Serialize, Deserialize)]
pub enum ToParent {
    /// Answer this after relaying any signals that have been caught.
    Sync,
    /// `--hold` has its lock.
    Holding,
    /// What the parent has to leave alone, should it ever stop the job: the lock's postmaster with
    /// its data directory, and a tunnel.
    SpareServer(i32, OsString),
    SpareTunnel(i32),
    /// The lock is free, and this is the wait status to end with.
    Done(i32),
}

pub struct End<Sent, Heard>(UnixStream, PhantomData<(Sent, Heard)>);
pub type ParentsEnd = End<ToMonitor, ToParent>;
pub type MonitorsEnd = End<ToParent, ToMonitor>;

pub fn pair() -> io::Result<(ParentsEnd, MonitorsEnd)> {
    let (parents, monitors) = UnixStream::pair()?;
    Ok((End(parents, PhantomData), End(monitors, PhantomData)))
}

impl<Sent: Serialize, Heard: DeserializeOwned> End<Sent, Heard> {
    pub fn send(&self, message: Sent) {
        let json = serde_json::to_vec(&message).unwrap_or_default();
        let _ = (&self.0).write_all(&[&json.len().to_ne_bytes()[..], &json].concat());
    }

    /// `None` once the other side has gone.
    pub fn receive(&self) -> Option<Heard> {
        let mut length = [0; size_of::<usize>()];
        (&self.0).read_exact(&mut length).ok()?;
        let mut json = vec![0; usize::from_ne_bytes(length)];
        (&self.0).read_exact(&mut json).ok()?;
        serde_json::from_slice(&json).ok()
    }
}

impl<Sent, Heard> AsFd for End<Sent, Heard> {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}
