//! What passes between the monitor and a lock worker, and the worker's end of that.

use std::io::{Read, Write};
use std::net::IpAddr;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::sync::mpsc::{self, TryRecvError};
use std::sync::{Arc, Mutex};

use crate::model::blocker::Blocker;
use crate::model::event::{LockCommand, LockEvent};
use crate::model::key::Key;
use crate::model::lock_info::LockInfo;
use crate::model::lock_set::LockSet;
use crate::model::notice::Notice;
use crate::model::session::JobSessions;
use crate::model::time::Moment;
use crate::sys;

/// Given our own socket and backend, KEY and the database, returns the evidence.
pub type FindSessions = Box<dyn Fn(BorrowedFd<'_>, i32, Key, &str) -> JobSessions + Send>;

pub enum Command {
    Lock(LockCommand),
    /// Say who is in the way.
    Describe,
    EndSessions(FindSessions),
    /// The monitor has dropped its handle.
    Close,
}

pub enum Message {
    Event(LockEvent),
    /// It comes before the event that says that the lock is held, with the streams of any outer holders.
    Granted(Box<Grant>, Vec<UnixStream>),
    Notice(Notice),
    Progress(Progress),
}

pub struct Progress {
    pub position: Option<usize>,
    pub location: String,
    pub blocker: Option<Box<Blocker>>,
}

pub struct Grant {
    /// The database and the host, for messages.
    pub location: String,
    pub database: String,
    pub server: IpAddr,
    pub info: LockInfo,
    /// Absent when outer holders have everything.
    pub own: Option<OwnLock>,
}

/// What it takes to keep a lock, and to take it back.
#[derive(Clone)]
pub struct OwnLock {
    /// The lock lasts while any copy of this is open.
    pub socket: Arc<OwnedFd>,
    pub(super) keys: Vec<Key>,
    pub(super) set: LockSet,
    pub(super) info: LockInfo,
    pub(super) backend: i32,
    pub(super) host_index: usize,
    pub(super) taken_at: Moment,
    /// When the backend was known to exist.
    pub(super) seen_at: Moment,
}

/// The thread's end.
pub struct Mailbox {
    commands: Mutex<mpsc::Receiver<Command>>,
    messages: mpsc::Sender<Message>,
    wake: UnixStream,
}

impl Mailbox {
    pub fn new(
        commands: mpsc::Receiver<Command>,
        messages: mpsc::Sender<Message>,
        wake: UnixStream,
    ) -> Self {
        Self { commands: Mutex::new(commands), messages, wake }
    }

    pub fn send(&self, message: Message) {
        let _ = self.messages.send(message);
        let _ = (&self.wake).write(&[0]);
    }

    pub fn emit(&self, event: LockEvent) {
        self.send(Message::Event(event));
    }

    pub fn notify(&self, notice: Notice) {
        self.send(Message::Notice(notice));
    }

    pub fn next_command(&self) -> Option<Command> {
        let _ = (&self.wake).read(&mut [0; 64]);
        match self.commands.lock().map(|commands| commands.try_recv()) {
            Ok(Ok(command)) => Some(command),
            Ok(Err(TryRecvError::Empty)) => None,
            _ => Some(Command::Close),
        }
    }

    /// The next command, unless it is time first.
    pub fn await_command(&self, until: Option<Moment>) -> Option<Command> {
        loop {
            let command = self.next_command();
            if command.is_some() || until.is_some_and(Moment::has_passed) {
                return command;
            }
            sys::wait_readable(&[self.as_fd()], until.map(Moment::remaining));
        }
    }
}

impl AsFd for Mailbox {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.wake.as_fd()
    }
}

impl Command {
    /// Whether it ends a wait.
    pub(super) fn is_cancellation(&self) -> bool {
        matches!(self, Self::Close | Self::Lock(LockCommand::Release { .. }))
    }
}
