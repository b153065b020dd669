//! Forking and starting threads, of which a process may do only one at a time.
//!
//! A child of a process with threads can inherit a lock that no thread will ever release. So
//! [`SingleThreaded`] is needed to fork, and has to be given up before [`spawn_thread`] works.
//! clippy.toml forbids every other way of starting a thread.

use std::io;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::thread::{Builder, Scope};

use nix::sys::signal::{SigSet, SigmaskHow, Signal};
use nix::unistd::{ForkResult, Pid};

static THREADS_ALLOWED: AtomicBool = AtomicBool::new(false);

/// Proof that this process has never started a thread.
pub struct SingleThreaded(());

impl SingleThreaded {
    /// There is only one.
    pub fn take() -> Option<Self> {
        static TAKEN: AtomicBool = AtomicBool::new(false);
        (!TAKEN.swap(true, SeqCst)).then_some(Self(()))
    }

    /// Returns the child's pid in the parent.
    pub fn fork(&self) -> nix::Result<Option<Pid>> {
        // SAFETY: with one thread, no lock can be held by a thread that the child lacks.
        Ok(match unsafe { nix::unistd::fork() }? {
            ForkResult::Parent { child } => Some(child),
            ForkResult::Child => None,
        })
    }

    pub fn allow_threads(self) {
        THREADS_ALLOWED.store(true, SeqCst);
    }
}

/// Whether SIGTSTP can come to this thread. It stops the whole process once any thread accepts it.
pub fn accept_ctrl_z(accepts: bool) {
    let how = if accepts {
        SigmaskHow::SIG_UNBLOCK
    } else {
        SigmaskHow::SIG_BLOCK
    };
    let _ = SigSet::from(Signal::SIGTSTP).thread_swap_mask(how);
}

/// Starts a thread that nobody joins.
pub fn spawn_thread(name: &str, body: impl FnOnce() + Send + 'static) -> io::Result<()> {
    #[allow(clippy::disallowed_methods)]
    builder(name)?.spawn(without_ctrl_z(body)).map(drop)
}

pub fn spawn_scoped<'a>(
    scope: &'a Scope<'a, '_>,
    name: &str,
    body: impl FnOnce() + Send + 'a,
) -> io::Result<()> {
    #[allow(clippy::disallowed_methods)]
    builder(name)?
        .spawn_scoped(scope, without_ctrl_z(body))
        .map(drop)
}

fn builder(name: &str) -> io::Result<Builder> {
    if !THREADS_ALLOWED.load(SeqCst) {
        return Err(io::Error::other("the process may still fork"));
    }
    Ok(Builder::new().name(name.into()))
}

fn without_ctrl_z(body: impl FnOnce()) -> impl FnOnce() {
    || {
        accept_ctrl_z(false);
        body();
    }
}
