//! Catching signals, and remembering how they stood so that the command gets them back.

use std::collections::HashMap;
use std::fs::File;
use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::net::UnixStream;
use std::time::Duration;

use libc::{
    SIGALRM, SIGCHLD, SIGCONT, SIGHUP, SIGINT, SIGIO, SIGPIPE, SIGPROF, SIGQUIT, SIGTERM, SIGURG,
    SIGUSR1, SIGUSR2, SIGVTALRM, SIGWINCH,
};
use nix::sys::signal::{SigSet, SigmaskHow};
use serde::{Deserialize, Serialize};
use signal_hook::iterator::backend::SignalDelivery;
use signal_hook::iterator::exfiltrator::WithRawSiginfo;

use crate::sys::{self, SignalQueue};
use crate::time::Moment;

/// A signal that comes twice within this was sent once. timeout(1) sends each to its child and to
/// its own group.
pub const COPY_WINDOW: Duration = Duration::from_millis(250);
/// These ask the job to end.
pub const TERMINATING: [i32; 4] = [SIGTERM, SIGINT, SIGHUP, SIGQUIT];
/// A program that does not catch these ignores them.
pub const IGNORED_BY_DEFAULT: [i32; 3] = [SIGWINCH, SIGURG, SIGCONT];

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Received {
    pub number: i32,
    pub origin: Origin,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Origin {
    Process,
    /// The terminal, which sent it to the whole foreground process group.
    Terminal,
    /// The terminal has gone, and this HUP may have reached pglock alone.
    HangUp,
}

/// Which of pglock's two processes caught a signal.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Recipient {
    Parent,
    Monitor,
}

/// The signals that have asked pglock to end, each with when it first did.
#[derive(Default)]
pub struct RequestsToEnd(HashMap<(i32, Recipient), Moment>);

impl RequestsToEnd {
    /// Returns how much longer the job's sessions are waited for, if this signal limits that.
    ///
    /// A CI runner sends INT and then TERM, or TERM to one process after the other, and must not free
    /// the lock under a statement. So only a repeat to one process ends the wait, and at once only
    /// if waiting is all that we can do.
    pub fn add(
        &mut self,
        signal: i32,
        recipient: Recipient,
        now: Moment,
        can_only_wait: bool,
    ) -> Option<Duration> {
        let first_at = *self.0.entry((signal, recipient)).or_insert(now);
        if now.since(first_at) < COPY_WINDOW {
            None
        } else if can_only_wait {
            Some(Duration::ZERO)
        } else {
            Some(Duration::from_secs(5))
        }
    }
}

/// What both processes catch.
fn common() -> impl Iterator<Item = i32> + Clone {
    TERMINATING
        .into_iter()
        .chain([SIGUSR1, SIGUSR2, SIGCONT, SIGCHLD])
}

/// The other signals that daemons use. The parent relays them, and the monitor keeps them blocked.
fn rare() -> impl Iterator<Item = i32> {
    [SIGWINCH, SIGALRM, SIGVTALRM, SIGPROF, SIGURG, SIGIO]
        .into_iter()
        .chain(sys::extra_signals())
}

/// The signal state that pglock was started with.
#[derive(Clone)]
pub struct Inherited {
    /// The signals whose handling the monitor changes, and whether each was ignored.
    pub dispositions: Vec<(i32, bool)>,
    pub mask: SigSet,
}

impl Inherited {
    /// Notes the state and blocks the signals, so that none is missed until they are caught.
    pub fn block() -> nix::Result<Self> {
        let changed = common().chain([SIGPIPE]);
        Ok(Self {
            mask: sys::signal_set(common().chain(rare()))
                .thread_swap_mask(SigmaskHow::SIG_BLOCK)?,
            dispositions: changed
                .map(|signal| (signal, sys::was_ignored(signal)))
                .collect(),
        })
    }

    pub fn ignored(&self) -> Vec<i32> {
        let changed = self.dispositions.iter().filter(|(_, ignored)| *ignored);
        changed
            .map(|(signal, _)| *signal)
            .chain(rare().filter(|&it| sys::was_ignored(it)))
            .collect()
    }
}

pub struct Signals {
    delivery: SignalDelivery<UnixStream, WithRawSiginfo>,
    /// The rare signals, where the system can queue them with no handler. Installing one for each
    /// would take a tenth of an uncontended run.
    queue: Option<SignalQueue>,
    had_terminal: bool,
}

impl Signals {
    pub fn catch_common() -> io::Result<Self> {
        Self::catch(&common().collect::<Vec<_>>())
    }

    pub fn catch_all() -> io::Result<Self> {
        match SignalQueue::new(&sys::signal_set(rare()))? {
            None => Self::catch(&common().chain(rare()).collect::<Vec<_>>()),
            queue => Ok(Self {
                queue,
                ..Self::catch_common()?
            }),
        }
    }

    fn catch(signals: &[i32]) -> io::Result<Self> {
        let (read, write) = UnixStream::pair()?;
        let delivery = SignalDelivery::with_pipe(read, write, WithRawSiginfo, signals)?;
        sys::signal_set(signals.iter().copied()).thread_unblock()?;
        Ok(Self {
            delivery,
            queue: None,
            had_terminal: has_terminal(),
        })
    }

    /// The signals that have come since the last call. CHLD only wakes the event loop.
    pub fn take(&mut self) -> Vec<Received> {
        let caught = self
            .delivery
            .pending()
            .map(|info| (info.si_signo, sys::sent_by_terminal(&info)));
        let queued = self.queue.iter().flat_map(SignalQueue::take);
        let receive = |(number, by_terminal)| {
            let origin = match number {
                SIGINT | SIGQUIT | SIGHUP | SIGWINCH if by_terminal => Origin::Terminal,
                // A shell passes its terminal's hang-up on to its jobs.
                SIGHUP if self.had_terminal && !has_terminal() => Origin::HangUp,
                _ => Origin::Process,
            };
            Received { number, origin }
        };
        caught
            .chain(queued)
            .filter(|(number, _)| *number != SIGCHLD)
            .map(receive)
            .collect()
    }

    /// One of them is readable when there is a signal to take.
    pub fn descriptors(&self) -> Vec<BorrowedFd<'_>> {
        self.queue
            .iter()
            .map(AsFd::as_fd)
            .chain([self.delivery.get_read().as_fd()])
            .collect()
    }
}

pub fn has_terminal() -> bool {
    File::open("/dev/tty").is_ok()
}
