//! Signals that pglock receives, and what each means.

use libc::{SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGURG, SIGWINCH};

/// These ask the job to end.
pub const TERMINATING: [i32; 4] = [SIGTERM, SIGINT, SIGHUP, SIGQUIT];
/// A program that does not catch these ignores them.
pub const IGNORED_BY_DEFAULT: [i32; 2] = [SIGWINCH, SIGURG];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Received {
    pub number: i32,
    pub origin: Origin,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Origin {
    Process,
    /// The terminal, which sent it to the whole foreground process group.
    Terminal,
    /// The terminal has gone, and this HUP may have reached pglock alone.
    HangUp,
}

/// Which of pglock's two processes caught a signal.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Recipient {
    Parent,
    Monitor,
}

pub fn name(number: i32) -> String {
    nix::sys::signal::Signal::try_from(number)
        .map_or_else(|_| format!("signal {number}"), |signal| signal.to_string())
}
