//! How a pglock finds the ones that it runs under, for nesting and for `-u`.
//!
//! A keeper that holds a lock listens on a local socket named after the process whose descendants
//! the lock covers. Ancestry, unlike a variable, cannot be copied to a process outside the job.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::Shutdown;
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::net::{UnixListener, UnixStream};

use anyhow::{Result, anyhow};
use nix::unistd::{Pid, Uid};
use serde::{Deserialize, Serialize};

use crate::key::Key;
use crate::process::tree::ancestry;
use crate::sys::{self, Process};

/// How many locks one script can have under `--hold` at a time.
const MOST_DOORS: usize = 32;
const UNLOCK: &[u8] = b"u";
const FREED: &[u8] = b"f";

/// What a keeper tells each visitor.
#[derive(Clone, Serialize, Deserialize)]
pub struct Sign {
    pub holdings: Vec<Holding>,
    pub shared: bool,
    pub slot: Option<(Key, u32)>,
    pub token: Option<i64>,
    pub hold: Option<Hold>,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Holding {
    pub key: Key,
    pub backend: i32,
    pub application: String,
}

/// What `-u` goes by, since it does not ask the server.
#[derive(Clone, Serialize, Deserialize)]
pub struct Hold {
    pub typed: Vec<String>,
    pub place: String,
}

/// What the visitor is to the keeper.
#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum Relation {
    /// Under the process that the lock covers.
    Inside,
    /// Under the one that took the lock for another, with `--pid`.
    Caller,
    SameUser,
}

pub struct Visit {
    pub sign: Sign,
    pub relation: Relation,
    pub stream: UnixStream,
}

/// The keepers whose locks cover this process, nearest first.
pub fn around_us() -> Vec<Visit> {
    let visits = ancestry(Pid::parent()).flat_map(|ancestor| visit(ancestor.pid));
    visits.filter(|visit| visit.relation == Relation::Inside).collect()
}

/// Calls on every keeper that listens under `pid`'s name.
pub fn visit(pid: Pid) -> Vec<Visit> {
    let enter = |number| {
        let stream = sys::connect_locally(&format!("{pid}.{number}")).ok()?;
        // Anybody can listen under any name.
        let keeper = sys::peer(stream.as_fd()).ok()?;
        let trusted = [Some(0), Some(Uid::effective().as_raw()), sys::process_owner(pid)];
        if !trusted.contains(&Some(keeper.uid)) {
            return None;
        }
        let mut line = String::new();
        BufReader::new(&stream).read_line(&mut line).ok()?;
        let (relation, sign) = serde_json::from_str(&line).ok()?;
        Some(Visit { sign, relation, stream })
    };
    (0..MOST_DOORS).filter_map(enter).collect()
}

impl Visit {
    pub fn ask_to_unlock(&self) {
        let _ = (&self.stream).write_all(UNLOCK);
    }

    /// False if the keeper went away without having kept the lock until then.
    pub fn await_unlock(mut self) -> bool {
        let mut answer = Vec::new();
        self.stream.read_to_end(&mut answer).is_ok() && answer == FREED
    }
}

/// The keeper's side.
pub struct Door {
    /// Until there is one, visitors are turned away.
    pub sign: Option<Sign>,
    covered: Process,
    caller: Option<Process>,
    listeners: Vec<(String, UnixListener)>,
    /// Nested pglocks. The lock is kept until the last has gone.
    guests: Vec<(Pid, UnixStream)>,
    unlockers: Vec<UnixStream>,
}

impl Door {
    pub fn open(covered: Process, caller: Option<Process>) -> Result<Self> {
        let listen = |pid: Pid| {
            let mut names = (0..MOST_DOORS).map(|number| format!("{pid}.{number}"));
            let found =
                names.find_map(|name| Some((name.clone(), sys::listen_locally(&name).ok()?)));
            let (name, listener) = found.ok_or_else(|| {
                anyhow!(
                    "cannot listen for pglock -u; one process can have {MOST_DOORS} holds at most"
                )
            })?;
            listener.set_nonblocking(true)?;
            Ok((name, listener))
        };
        let names = [covered].into_iter().chain(caller).map(|process| process.pid);
        Ok(Self {
            listeners: names.map(listen).collect::<Result<_>>()?,
            sign: None,
            covered,
            caller,
            guests: Vec::new(),
            unlockers: Vec::new(),
        })
    }

    pub fn descriptors(&self) -> impl Iterator<Item = BorrowedFd<'_>> {
        let listeners = self.listeners.iter().map(|(_, listener)| listener.as_fd());
        listeners.chain(self.guests.iter().map(|(_, stream)| stream.as_fd()))
    }

    /// Admits visitors and hears the guests. It never blocks.
    pub fn attend(&mut self) {
        let arrivals =
            self.listeners.iter().flat_map(|(_, door)| door.incoming().map_while(Result::ok));
        let admitted: Vec<_> = arrivals.filter_map(|stream| self.admit(stream)).collect();
        self.guests.extend(admitted);
        for (pid, mut stream) in std::mem::take(&mut self.guests) {
            match stream.read(&mut [0]) {
                Err(error) if error.kind() == std::io::ErrorKind::WouldBlock => {
                    self.guests.push((pid, stream))
                }
                Ok(1) if self.sign.as_ref().is_some_and(|sign| sign.hold.is_some()) => {
                    self.unlockers.push(stream)
                }
                _ => {}
            }
        }
    }

    fn admit(&self, mut stream: UnixStream) -> Option<(Pid, UnixStream)> {
        let (sign, visitor) = (self.sign.as_ref()?, sys::peer(stream.as_fd()).ok()?);
        let is_under =
            |process: Process| ancestry(visitor.pid).any(|ancestor| ancestor.is(process));
        let relation = if is_under(self.covered) {
            Relation::Inside
        } else if self.caller.is_some_and(is_under) {
            Relation::Caller
        } else if [0, Uid::effective().as_raw()].contains(&visitor.uid) {
            Relation::SameUser
        } else {
            return None;
        };
        let line = serde_json::to_string(&(relation, sign)).ok()? + "\n";
        stream.set_nonblocking(true).and_then(|()| stream.write_all(line.as_bytes())).ok()?;
        Some((visitor.pid, stream))
    }

    pub fn guests(&self) -> impl Iterator<Item = Pid> {
        self.guests.iter().map(|(pid, _)| *pid)
    }

    pub fn is_asked_to_unlock(&self) -> bool {
        !self.unlockers.is_empty()
    }

    /// Admits nobody more, and tells the guests that the lock no longer covers them.
    pub fn shut(&mut self) {
        for (name, _) in self.listeners.drain(..) {
            sys::stop_listening(&name);
        }
        for (_, stream) in &self.guests {
            let _ = stream.shutdown(Shutdown::Write);
        }
    }

    /// `kept` says that the lock was held until it was let go.
    pub fn close(mut self, kept: bool) {
        self.shut();
        for mut unlocker in self.unlockers.into_iter().filter(|_| kept) {
            let _ = unlocker.write_all(FREED);
        }
    }
}
