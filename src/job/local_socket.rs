//! The sockets by which pglocks on one host find each other. They are named after a process.

use std::io;
use std::os::fd::{AsFd, AsRawFd};
use std::os::unix::net::{UnixListener, UnixStream};
use std::time::Duration;

use nix::errno::Errno;
use nix::sys::socket::{UnixAddr, bind, connect};
use nix::unistd::{Pid, Uid};

use crate::sys;
use crate::time::Moment;

/// It does not block. Until it listens, it only reserves its name.
pub struct Listener(pub UnixListener);

pub fn addresses(stem: &str, count: usize) -> Vec<UnixAddr> {
    (0..count)
        .filter_map(|number| sys::control_address(&format!("{stem}.{number}")).ok())
        .collect()
}

impl Listener {
    /// Takes the first free address. `None` if there is none.
    pub fn bind(addresses: &[UnixAddr]) -> io::Result<Option<Self>> {
        let socket = sys::nonblocking_unix_socket()?;
        let is_bound = addresses
            .iter()
            .any(|it| bind(socket.as_raw_fd(), it).is_ok());
        Ok(is_bound.then(|| Self(socket.into())))
    }
}

impl Drop for Listener {
    /// On macOS the name is a file.
    fn drop(&mut self) {
        if let Ok(address) = self.0.local_addr()
            && let Some(file) = address.as_pathname()
        {
            let _ = std::fs::remove_file(file);
        }
    }
}

/// Connects to whoever listens, and tries a full backlog for `timeout`. Anybody can listen under any
/// name, so only root, our own user and the owner of `process` count.
pub fn connect_all(mut untried: Vec<UnixAddr>, process: Pid, timeout: Duration) -> Vec<UnixStream> {
    let mut streams = Vec::new();
    let deadline = Moment::after(timeout);
    // Nearly every name is unused, and a socket that was refused can try the next.
    let mut spare = None;
    loop {
        untried.retain(|address| {
            let Some(socket) = spare.take().or_else(|| sys::nonblocking_unix_socket().ok()) else {
                return false;
            };
            let connected = connect(socket.as_raw_fd(), address);
            match connected {
                Ok(()) => streams.push(UnixStream::from(socket)),
                Err(Errno::ECONNREFUSED) => spare = Some(socket),
                Err(_) => {}
            }
            connected == Err(Errno::EAGAIN)
        });
        if untried.is_empty() || deadline.has_passed() {
            break;
        }
        std::thread::sleep(Duration::from_millis(1));
    }
    streams.retain(|stream| {
        let trusted = [
            Some(0),
            Some(Uid::effective().as_raw()),
            sys::process_owner(process),
        ];
        sys::peer(stream.as_fd()).is_ok_and(|peer| trusted.contains(&Some(peer.uid)))
    });
    streams
}
