//! What the parent and the monitor tell each other. Its closing tells either that the other died.

use std::ffi::OsString;
use std::io::{self, Read, Write};
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::os::unix::net::UnixStream;
use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;

use nix::unistd::Pid;

use crate::job::signals::{Origin, Received};
use crate::job::spared::{OwnServer, Spared};
use crate::sys;

const ORIGINS: [Origin; 3] = [Origin::Process, Origin::Terminal, Origin::HangUp];

pub enum ToMonitor {
    Signal(Received),
    /// The answer to [`ToParent::Sync`].
    InSync,
    /// `--hold` cannot return with success after all, so let go.
    Abort,
}

pub enum ToParent {
    /// Answer this after relaying any signals that have been caught.
    Sync,
    /// `--hold` has its lock.
    Holding,
    /// What the parent has to leave alone, should it ever stop the job.
    Spare(Spared),
    /// The lock is free, and this is how to end.
    Done(ExitStatus),
}

pub struct ParentsEnd(UnixStream);

pub struct MonitorsEnd(UnixStream);

pub fn pair() -> io::Result<(ParentsEnd, MonitorsEnd)> {
    let (parents, monitors) = UnixStream::pair()?;
    Ok((ParentsEnd(parents), MonitorsEnd(monitors)))
}

/// Each message is four numbers, of which the first tells its kind. A path may follow.
type Message = [i32; 4];

fn write(mut stream: &UnixStream, message: Message) {
    let _ = stream.write_all(message.map(i32::to_ne_bytes).as_flattened());
}

/// `None` once the other side has gone.
fn read(mut stream: &UnixStream) -> Option<Message> {
    let mut bytes = [[0; 4]; 4];
    stream.read_exact(bytes.as_flattened_mut()).ok()?;
    Some(bytes.map(i32::from_ne_bytes))
}

impl ParentsEnd {
    pub fn send(&self, message: ToMonitor) {
        let message = match message {
            ToMonitor::Signal(signal) => [0, signal.number, signal.origin as i32, 0],
            ToMonitor::InSync => [1, 0, 0, 0],
            ToMonitor::Abort => [2, 0, 0, 0],
        };
        write(&self.0, message);
    }

    pub fn receive(&self) -> Option<ToParent> {
        Some(match read(&self.0)? {
            [0, ..] => ToParent::Sync,
            [1, ..] => ToParent::Holding,
            [2, postmaster, tunnel, length] => {
                let mut path = vec![0; length as usize];
                (&self.0).read_exact(&mut path).ok()?;
                let server = (postmaster != 0).then(|| OwnServer {
                    data_directory: OsString::from_vec(path).into(),
                    postmaster: Pid::from_raw(postmaster),
                });
                let tunnel = sys::process(Pid::from_raw(tunnel));
                ToParent::Spare(Spared {
                    server,
                    tunnel,
                    ..Spared::NOTHING
                })
            }
            [_, status, ..] => ToParent::Done(ExitStatus::from_raw(status)),
        })
    }
}

impl MonitorsEnd {
    pub fn send(&self, message: ToParent) {
        match message {
            ToParent::Sync => write(&self.0, [0, 0, 0, 0]),
            ToParent::Holding => write(&self.0, [1, 0, 0, 0]),
            ToParent::Spare(Spared { server, tunnel, .. }) => {
                let postmaster = server.as_ref().map_or(0, |it| it.postmaster.as_raw());
                let tunnel = tunnel.map_or(0, |tunnel| tunnel.pid.as_raw());
                let path = server.map(|it| it.data_directory).unwrap_or_default();
                let path = path.as_os_str().as_bytes();
                write(&self.0, [2, postmaster, tunnel, path.len() as i32]);
                let _ = (&self.0).write_all(path);
            }
            ToParent::Done(status) => write(&self.0, [3, status.into_raw(), 0, 0]),
        }
    }

    pub fn receive(&self) -> Option<ToMonitor> {
        Some(match read(&self.0)? {
            [0, number, origin, _] => ToMonitor::Signal(Received {
                number,
                origin: ORIGINS[origin as usize],
            }),
            [1, ..] => ToMonitor::InSync,
            _ => ToMonitor::Abort,
        })
    }
}

impl AsFd for ParentsEnd {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

impl AsFd for MonitorsEnd {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}
