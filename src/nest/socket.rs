//! The holder's side. It never blocks, and does a bounded amount of work at a time.

use std::io::{ErrorKind, Read, Write};
use std::net::Shutdown;
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::net::UnixStream;

use anyhow::{Context, Result};
use nix::sys::socket::{Backlog, listen};
use nix::unistd::{Pid, Uid};

use super::info::LockInfo;
use super::protocol::{FREED, MAX_HOLDS, Relation, addresses};
use crate::job::NO_UNIX_SOCKET;
use crate::job::local_socket::Listener;
use crate::job::tree::ancestry;
use crate::sys::{self, Process};

/// Any local user can connect in a loop, and must not keep the monitor from its deadlines.
const ACCEPTS_AT_A_TIME: usize = 8;

pub struct ControlSocket {
    /// Until there is one, the sockets only reserve their names, and connecting to them fails.
    info: Option<LockInfo>,
    covered: Process,
    caller: Option<Process>,
    listeners: Vec<Listener>,
    /// Nested pglocks. The lock is kept until the last has gone.
    clients: Vec<(Pid, UnixStream)>,
    unlockers: Vec<UnixStream>,
}

impl ControlSocket {
    pub fn bind(covered: Process, caller: Option<Process>) -> Result<Self> {
        let bind_for = |process: Process| {
            let listener = Listener::bind(&addresses(process.pid)).context(NO_UNIX_SOCKET)?;
            listener.with_context(|| {
                format!(
                    "cannot listen for pglock -u; one process can have {MAX_HOLDS} holds at most"
                )
            })
        };
        Ok(Self {
            listeners: [covered]
                .into_iter()
                .chain(caller)
                .map(bind_for)
                .collect::<Result<_>>()?,
            info: None,
            covered,
            caller,
            clients: Vec::new(),
            unlockers: Vec::new(),
        })
    }

    /// Starts to accept clients, or changes what they are told.
    pub fn publish(&mut self, info: LockInfo) {
        self.listeners
            .retain(|Listener(listener)| listen(listener, Backlog::MAXCONN).is_ok());
        self.info = Some(info);
    }

    pub fn descriptors(&self) -> impl Iterator<Item = BorrowedFd<'_>> {
        let listeners = if self.info.is_some() {
            &self.listeners[..]
        } else {
            &[]
        };
        let listeners = listeners.iter().map(|Listener(listener)| listener.as_fd());
        listeners.chain(self.clients.iter().map(|(_, stream)| stream.as_fd()))
    }

    /// Accepts new clients, and reads from the others.
    pub fn serve(&mut self) {
        let arrivals = self.listeners.iter().flat_map(|Listener(listener)| {
            listener
                .incoming()
                .take(ACCEPTS_AT_A_TIME)
                .map_while(Result::ok)
        });
        let accepted: Vec<_> = arrivals.filter_map(|stream| self.greet(stream)).collect();
        self.clients.extend(accepted);
        for (pid, mut stream) in std::mem::take(&mut self.clients) {
            match stream.read(&mut [0]) {
                Err(error) if error.kind() == ErrorKind::WouldBlock => {
                    self.clients.push((pid, stream))
                }
                Ok(1) if self.info.as_ref().is_some_and(|info| info.hold.is_some()) => {
                    self.unlockers.push(stream)
                }
                _ => {}
            }
        }
    }

    fn greet(&self, mut stream: UnixStream) -> Option<(Pid, UnixStream)> {
        let (info, client) = (self.info.as_ref()?, sys::peer(stream.as_fd()).ok()?);
        let is_under = |process: Process| ancestry(client.pid).any(|ancestor| ancestor.is(process));
        let relation = if is_under(self.covered) {
            Relation::Inside
        } else if self.caller.is_some_and(is_under) {
            Relation::Caller
        } else if [0, Uid::effective().as_raw()].contains(&client.uid) {
            Relation::SameUser
        } else {
            return None;
        };
        let line = serde_json::to_string(&(relation, info)).ok()? + "\n";
        stream
            .set_nonblocking(true)
            .and_then(|()| stream.write_all(line.as_bytes()))
            .ok()?;
        Some((client.pid, stream))
    }

    pub fn clients(&self) -> impl Iterator<Item = Pid> {
        self.clients.iter().map(|(pid, _)| *pid)
    }

    pub fn is_asked_to_unlock(&self) -> bool {
        !self.unlockers.is_empty()
    }

    /// Accepts nobody more, and tells the clients that the lock no longer covers them.
    pub fn dismiss_clients(&mut self) {
        self.listeners.clear();
        for (_, stream) in &self.clients {
            let _ = stream.shutdown(Shutdown::Write);
        }
    }

    /// `kept` says that the lock was held until it was let go.
    pub fn close(mut self, kept: bool) {
        self.dismiss_clients();
        if !kept {
            return;
        }
        for mut unlocker in self.unlockers {
            let _ = unlocker.write_all(FREED);
        }
    }
}
