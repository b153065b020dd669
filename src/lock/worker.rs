//! The thread that owns a connection: commands go in, and messages come out.
//!
//! The monitor never joins the thread, because a query on a silent link does not return.

use std::io::{self, Read, Write};
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::sync::mpsc;

use super::mailbox::{Command, Mailbox, Message, OwnLock};
use super::{Request, acquire, reclaim};
use crate::sys;

/// The monitor's end.
pub struct Worker {
    commands: mpsc::Sender<Command>,
    messages: mpsc::Receiver<Message>,
    /// Each side writes a byte for whatever it sends, so that the other can wait in poll(2).
    wake: UnixStream,
    has_ended: bool,
}

impl Worker {
    /// `after_outage` says that an earlier worker of this process has lost its connection.
    pub fn acquire(request: Arc<Request>, after_outage: bool) -> io::Result<Self> {
        Self::start(move |mailbox| acquire::run(&request, mailbox, after_outage))
    }

    pub fn reclaim(request: Arc<Request>, lock: OwnLock) -> io::Result<Self> {
        Self::start(move |mailbox| reclaim::run(&request, mailbox, &lock))
    }

    fn start(body: impl FnOnce(&Arc<Mailbox>) + Send + 'static) -> io::Result<Self> {
        let (wake, thread_wake) = UnixStream::pair()?;
        wake.set_nonblocking(true).and(thread_wake.set_nonblocking(true))?;
        let ((commands, command_receiver), (message_sender, messages)) =
            (mpsc::channel(), mpsc::channel());
        let mailbox = Mailbox::new(command_receiver, message_sender, thread_wake);
        sys::spawn_thread("lock", move || body(&Arc::new(mailbox)))?;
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
