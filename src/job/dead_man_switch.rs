//! What the kernel does for us when every pglock process has been killed.
//!
//! The parent and the monitor both hold both ends of a socket pair. When the last holder dies, the
//! end that closes first makes the other send KILL to the job.
//!
//! A copy of the server's socket is kept in flight, unread, so that the connection outlives either
//! process and closes only after that KILL. Data arriving on the first pair would send the KILL
//! too, so the copy lies in a second pair, whose receiving end lies in the first.

use std::io::{self, IoSlice, Read};
use std::os::fd::{AsFd, AsRawFd, RawFd};
use std::os::unix::net::UnixStream;

use nix::sys::socket::{ControlMessage, MsgFlags, recv, sendmsg};
use nix::unistd::Pid;

use crate::sys;

pub struct DeadManSwitch {
    ends: [UnixStream; 2],
    store_sender: UnixStream,
    store_receiver: UnixStream,
}

impl DeadManSwitch {
    pub fn new() -> io::Result<Self> {
        let ends: [UnixStream; 2] = UnixStream::pair()?.into();
        let (store_sender, store_receiver) = UnixStream::pair()?;
        store_receiver.set_nonblocking(true)?;
        send_descriptors(&ends[0], &[store_receiver.as_raw_fd()])?;
        for end in &ends {
            sys::kill_owner_on_hangup(end.as_fd())?;
        }
        Ok(Self {
            ends,
            store_sender,
            store_receiver,
        })
    }

    pub fn ends(&self) -> [RawFd; 2] {
        self.ends.each_ref().map(AsRawFd::as_raw_fd)
    }

    /// Keeps these open, in place of any that were kept before.
    pub fn keep_connections(&self, sockets: &[RawFd]) -> nix::Result<()> {
        let has_earlier = recv(
            self.store_receiver.as_raw_fd(),
            &mut [0],
            MsgFlags::MSG_PEEK,
        )
        .is_ok();
        send_descriptors(&self.store_sender, sockets)?;
        if has_earlier {
            self.drop_connections();
        }
        Ok(())
    }

    /// A plain read discards the descriptors that came with the byte.
    pub fn drop_connections(&self) {
        let _ = (&self.store_receiver).read(&mut [0]);
    }

    /// A command aims it at itself before exec, which leaves no moment uncovered.
    pub fn aim_at(&self, process: Option<Pid>) {
        for end in self.ends() {
            // It fails only for a process that has already gone.
            let _ = sys::set_owner(end, process.map_or(0, Pid::as_raw));
        }
    }

    /// A pid, a negated process group, or 0 for nobody.
    pub fn target(&self) -> i32 {
        sys::owner(self.ends[0].as_fd())
    }
}

fn send_descriptors(socket: &UnixStream, descriptors: &[RawFd]) -> nix::Result<()> {
    let byte = [IoSlice::new(&[0])];
    let rights = [ControlMessage::ScmRights(descriptors)];
    sendmsg::<()>(socket.as_raw_fd(), &byte, &rights, MsgFlags::empty(), None).map(drop)
}
