//! A channel each way between two threads, which either can wait for in poll(2) beside its sockets.

use std::io::{self, Read, Write};
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::sync::mpsc::{self, TryRecvError};

/// One thread's ends of the two channels.
pub struct Channel<Out, In> {
    pub sender: Sender<Out>,
    receiver: mpsc::Receiver<In>,
}

#[derive(Clone)]
pub struct Sender<T> {
    messages: mpsc::Sender<T>,
    /// Each message is followed by a byte here, which wakes the other thread.
    wake: Arc<UnixStream>,
}

pub fn pair<A, B>() -> io::Result<(Channel<A, B>, Channel<B, A>)> {
    let (left, right) = UnixStream::pair()?;
    left.set_nonblocking(true)?;
    right.set_nonblocking(true)?;
    let (to_right, from_left) = mpsc::channel();
    let (to_left, from_right) = mpsc::channel();
    Ok((
        Channel {
            sender: Sender {
                messages: to_right,
                wake: Arc::new(left),
            },
            receiver: from_right,
        },
        Channel {
            sender: Sender {
                messages: to_left,
                wake: Arc::new(right),
            },
            receiver: from_left,
        },
    ))
}

impl<T> Sender<T> {
    pub fn send(&self, message: T) {
        let _ = self.messages.send(message);
        let _ = (&*self.wake).write(&[0]);
    }
}

impl<Out, In> Channel<Out, In> {
    /// It does not block. Once it finds nothing, the descriptor is readable only for a later
    /// message.
    pub fn receive(&self) -> Result<In, TryRecvError> {
        if let Ok(message) = self.receiver.try_recv() {
            return Ok(message);
        }
        while let Ok(64) = (&*self.sender.wake).read(&mut [0; 64]) {}
        self.receiver.try_recv()
    }
}

impl<Out, In> AsFd for Channel<Out, In> {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.sender.wake.as_fd()
    }
}
