//! What the front and the keeper tell each other. Its closing tells either that the other died.

use std::io::{self, Read, Write};
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::net::UnixStream;

use nix::sys::signal::Signal;

use crate::exit::Exit;
use crate::process::signals::Caught;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Message {
    /// To the keeper.
    Signal(Caught),
    /// The front sends it back after any signals that it has caught.
    Echo,
    /// To the front: `--hold` has its lock.
    Holding,
    /// To the front: the lock is free, and this is how to end.
    Done(Exit),
}

pub struct Channel(UnixStream);

impl Channel {
    pub fn pair() -> io::Result<(Self, Self)> {
        UnixStream::pair().map(|(left, right)| (Self(left), Self(right)))
    }

    pub fn send(&self, message: Message) {
        let bytes = match message {
            Message::Signal(caught) => [caught.from_terminal.into(), caught.signal as u8],
            Message::Echo => [2, 0],
            Message::Holding => [3, 0],
            Message::Done(Exit::Code(code)) => [4, code],
            Message::Done(Exit::Signal(signal)) => [5, signal as u8],
        };
        let _ = (&self.0).write_all(&bytes);
    }

    /// `None` once the other side has gone.
    pub fn receive(&self) -> Option<Message> {
        let mut bytes = [0; 2];
        (&self.0).read_exact(&mut bytes).ok()?;
        Some(match bytes {
            [kind @ (0 | 1), signal] => Message::Signal(Caught {
                signal: Signal::try_from(i32::from(signal)).ok()?,
                from_terminal: kind == 1,
            }),
            [2, _] => Message::Echo,
            [3, _] => Message::Holding,
            [4, code] => Message::Done(Exit::Code(code)),
            [_, signal] => Message::Done(Exit::Signal(signal.into())),
        })
    }
}

impl AsFd for Channel {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}
