//! The client's side. Anybody can listen under any name, and a holder can be stopped, so nothing
//! here waits without a deadline until it knows who is at the other end.

use std::io::{BufRead, BufReader, Read, Write};
use std::os::unix::net::UnixStream;
use std::time::Duration;

use nix::unistd::Pid;

use super::info::{LockInfo, OuterHolder};
use super::protocol::{FREED, Relation, UNLOCK, addresses};
use crate::job::local_socket::connect_all;
use crate::job::tree::ancestry;
use crate::key::Key;
use crate::list::entry::Entry;
use crate::sys;
use crate::time::Moment;

/// How long to try a socket whose backlog is full.
const CONNECT_TIMEOUT: Duration = Duration::from_millis(300);
const ANSWER_TIMEOUT: Duration = Duration::from_secs(1);

/// A connection to a holder's control socket.
pub struct ControlClient {
    pub info: LockInfo,
    pub relation: Relation,
    stream: UnixStream,
}

/// The holders whose locks cover this process, nearest first. We stay connected to those that hold
/// one of `wanted`.
pub fn outer_holders(wanted: &[Key]) -> Vec<OuterHolder> {
    let holders = ancestry(Pid::parent()).flat_map(|ancestor| holders_for(ancestor.pid));
    let inside = holders.filter(|holder| holder.relation == Relation::Inside);
    inside
        .map(|ControlClient { info, stream, .. }| OuterHolder {
            stream: info.has_any(wanted).then_some(stream),
            info,
        })
        .collect()
}

/// Every holder that listens under `pid`'s name, and answers.
pub fn holders_for(pid: Pid) -> Vec<ControlClient> {
    let streams = connect_all(addresses(pid), pid, CONNECT_TIMEOUT);
    let deadline = Moment::after(ANSWER_TIMEOUT);
    streams
        .into_iter()
        .filter_map(|stream| read_greeting(stream, deadline))
        .collect()
}

fn read_greeting(stream: UnixStream, deadline: Moment) -> Option<ControlClient> {
    stream.set_nonblocking(false).ok()?;
    let timeout = deadline.remaining().max(Duration::from_millis(1));
    stream.set_read_timeout(Some(timeout)).ok()?;
    let mut line = String::new();
    BufReader::new((&stream).take(1 << 20))
        .read_line(&mut line)
        .ok()?;
    stream.set_read_timeout(None).ok()?;
    let (relation, info) = serde_json::from_str(&line).ok()?;
    Some(ControlClient {
        info,
        relation,
        stream,
    })
}

impl ControlClient {
    pub fn ask_to_unlock(&self) {
        let _ = (&self.stream).write_all(UNLOCK);
    }

    /// False if the holder went away without having kept the lock until then. It takes as long as
    /// `--min-hold` and any nested job do; the holder's own timer wakes it if it is stopped.
    pub fn await_unlock(mut self) -> bool {
        let mut answer = Vec::new();
        self.stream.read_to_end(&mut answer).is_ok() && answer == FREED
    }
}

/// Whether this holder is a pglock that we run under, as far as that can be told without it.
pub fn is_ancestor(holder: &Entry) -> bool {
    let inherited = std::env::var("PGLOCK_BACKEND_PID")
        .ok()
        .and_then(|pid| pid.parse().ok());
    // Our parent is this pglock itself, whose name a pooler may have put on the holder's backend.
    let mut ancestors = ancestry(Pid::parent()).skip(1);
    holder.identity().is_some_and(|who| {
        (inherited.is_some() && inherited == holder.backend)
            || (who.pid > 1
                && who.is_on(&sys::host_name())
                && ancestors.any(|it| it.pid.as_raw() as u32 == who.pid))
    })
}
