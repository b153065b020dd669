//! Catching signals, and remembering how they stood so that the command gets them back.

use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::net::UnixStream;

use nix::sys::signal::{SigSet, SigmaskHow, Signal};
use signal_hook::iterator::backend::SignalDelivery;
use signal_hook::iterator::exfiltrator::WithRawSiginfo;

use crate::sys;

/// These ask the job to end.
pub const ENDING: [Signal; 4] = [Signal::SIGTERM, Signal::SIGINT, Signal::SIGHUP, Signal::SIGQUIT];
const PASSED_ON: [Signal; 2] = [Signal::SIGUSR1, Signal::SIGUSR2];
/// These only wake the event loop.
const WAKING: [Signal; 2] = [Signal::SIGCHLD, Signal::SIGCONT];

fn caught() -> impl Iterator<Item = Signal> {
    ENDING.into_iter().chain(PASSED_ON).chain(WAKING)
}

/// The signal state that pglock was started with.
#[derive(Clone)]
pub struct Inherited {
    pub dispositions: Vec<(Signal, bool)>,
    pub mask: SigSet,
}

impl Inherited {
    /// Also blocks the signals, so that none is missed until [`Signals::catch`].
    pub fn note() -> nix::Result<Self> {
        let changed = caught().chain([Signal::SIGPIPE]);
        Ok(Self {
            mask: caught().collect::<SigSet>().thread_swap_mask(SigmaskHow::SIG_BLOCK)?,
            dispositions: changed.map(|signal| (signal, sys::was_ignored(signal))).collect(),
        })
    }

    pub fn ignores(&self, signal: Signal) -> bool {
        self.dispositions.contains(&(signal, true))
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Caught {
    pub signal: Signal,
    pub from_terminal: bool,
}

pub struct Signals(SignalDelivery<UnixStream, WithRawSiginfo>);

impl Signals {
    pub fn catch() -> io::Result<Self> {
        let (read, write) = UnixStream::pair()?;
        let numbers = caught().map(|signal| signal as i32);
        let delivery = SignalDelivery::with_pipe(read, write, WithRawSiginfo, numbers)?;
        caught().collect::<SigSet>().thread_unblock()?;
        Ok(Self(delivery))
    }

    /// The signals meant for the job that have come since the last call.
    pub fn take(&mut self) -> Vec<Caught> {
        let for_the_job = self.0.pending().filter_map(|info| {
            let signal =
                Signal::try_from(info.si_signo).ok().filter(|signal| !WAKING.contains(signal))?;
            Some(Caught { signal, from_terminal: sys::sent_by_terminal(&info) })
        });
        for_the_job.collect()
    }
}

impl AsFd for Signals {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.get_read().as_fd()
    }
}
