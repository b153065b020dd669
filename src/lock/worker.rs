//! The thread that owns a connection: commands go in, and messages come out.
//!
//! The monitor never joins the thread, because a query on a silent link does not return.

use std::io::{self, Read, Write};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::sync::mpsc::{self, TryRecvError};
use std::sync::{Arc, Mutex};

use super::sessions::FindSessions;
use super::{Request, acquire, reclaim};
use crate::model::blocker::Blocker;
use crate::model::event::{LockCommand, LockEvent};
use crate::model::key::Key;
use crate::model::lock_info::LockInfo;
use crate::model::lock_set::LockSet;
use crate::model::notice::Notice;
use crate::model::time::Moment;
use crate::sys;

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

/// The monitor's end.
pub struct Worker {
    commands: mpsc::Sender<Command>,
    messages: mpsc::Receiver<Message>,
    /// Each side writes a byte for whatever it sends, so that the other can wait in poll(2).
    wake: UnixStream,
    has_ended: bool,
}

/// The thread's end.
pub struct Port {
    commands: Mutex<mpsc::Receiver<Command>>,
    messages: mpsc::Sender<Message>,
    wake: UnixStream,
}

impl Worker {
    /// `after_outage` says that an earlier worker of this process has lost its connection.
    pub fn acquire(request: Arc<Request>, after_outage: bool) -> io::Result<Self> {
        Self::start(move |port| acquire::run(&request, port, after_outage))
    }

    pub fn reclaim(request: Arc<Request>, lock: OwnLock) -> io::Result<Self> {
        Self::start(move |port| reclaim::run(&request, port, &lock))
    }

    fn start(body: impl FnOnce(&Arc<Port>) + Send + 'static) -> io::Result<Self> {
        let (wake, thread_wake) = UnixStream::pair()?;
        wake.set_nonblocking(true).and(thread_wake.set_nonblocking(true))?;
        let ((commands, command_receiver), (message_sender, messages)) =
            (mpsc::channel(), mpsc::channel());
        let port = Port {
            commands: Mutex::new(command_receiver),
            messages: message_sender,
            wake: thread_wake,
        };
        sys::spawn_thread("lock", move || body(&Arc::new(port)))?;
        Ok(Self { commands, messages, wake, has_ended: false })
    }

    pub fn send(&self, command: Command) {
        let _ = self.commands.send(command);
        let _ = (&self.wake).write(&[0]);
    }

    pub fn messages(&mut self) -> Vec<Message> {
        self.has_ended |= matches!((&self.wake).read(&mut [0; 64]), Ok(0));
        self.messages.try_iter().collect()
    }

    /// Readable when there are messages.
    pub fn descriptor(&self) -> Option<BorrowedFd<'_>> {
        (!self.has_ended).then(|| self.wake.as_fd())
    }
}

impl Port {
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

impl AsFd for Port {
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
