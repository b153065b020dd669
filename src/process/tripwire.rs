//! What the kernel does for us when every pglock process has been killed.
//!
//! The front and the keeper both hold both ends of a socket pair. When the last holder dies, the
//! end that closes first makes the other send KILL to the job. A copy of the server's socket lies
//! unread inside the pair, so the connection outlives either process, and closes after that KILL.

use std::io::{self, IoSlice, Read};
use std::os::fd::{AsFd, AsRawFd, RawFd};
use std::os::unix::net::UnixStream;

use nix::sys::socket::{ControlMessage, MsgFlags, sendmsg};
use nix::unistd::Pid;

use crate::sys;

pub struct Tripwire([UnixStream; 2]);

impl Tripwire {
    pub fn new() -> io::Result<Self> {
        let ends: [UnixStream; 2] = UnixStream::pair()?.into();
        for end in &ends {
            end.set_nonblocking(true)?;
            sys::kill_owner_on_hangup(end.as_fd())?;
        }
        Ok(Self(ends))
    }

    pub fn ends(&self) -> [RawFd; 2] {
        self.0.each_ref().map(AsRawFd::as_raw_fd)
    }

    /// Call it before aiming: arriving data would trip the wire too.
    pub fn keep_open(&self, descriptors: &[RawFd]) -> nix::Result<()> {
        let (byte, rights) = ([IoSlice::new(&[0])], [ControlMessage::ScmRights(descriptors)]);
        sendmsg::<()>(self.0[0].as_raw_fd(), &byte, &rights, MsgFlags::empty(), None).map(drop)
    }

    /// A plain read discards the descriptors that came with the byte.
    pub fn let_close(&self) {
        let _ = (&self.0[1]).read(&mut [0]);
    }

    /// A command aims it at itself before exec, which leaves no moment uncovered.
    pub fn aim_at(&self, process: Option<Pid>) {
        for end in self.ends() {
            // It fails only for a process that has already gone.
            let _ = sys::set_owner(end, process.map_or(0, Pid::as_raw));
        }
    }

    pub fn target_group(&self) -> Option<Pid> {
        let owner = sys::owner(self.0[0].as_fd());
        (owner < -1).then(|| Pid::from_raw(-owner))
    }
}
