//! The process that the caller sees. It relays signals, mirrors the status, and stops the job if
//! the keeper is killed, as the keeper does if the front is.

use std::os::fd::{AsFd, AsRawFd};
use std::time::Duration;

use anyhow::{Context, Result};
use nix::sys::signal::{Signal, kill};
use nix::sys::wait::waitpid;
use nix::unistd::{Pid, getsid};

use crate::channel::{Channel, Message};
use crate::exit::Exit;
use crate::keeper::{self, Plan, Work};
use crate::process::job::{self, Job};
use crate::process::script::{self, Stderr};
use crate::process::signals::{Inherited, Signals};
use crate::process::tree::Tree;
use crate::process::tripwire::Tripwire;
use crate::{say, sys};

/// Forks, and returns in both processes with the way for each to end.
pub fn run(plan: Plan) -> Result<Exit> {
    let inherited = Inherited::note()?;
    let strangers = job::inherited_children();
    let tripwire = Tripwire::new().context("cannot make a socket pair")?;
    let (channel, keeper_end) = Channel::pair().context("cannot make a socket pair")?;
    sys::adopt_orphans()?;
    let Some(keeper) = sys::fork().context("cannot fork")? else {
        drop(channel);
        sys::exit(keeper::run(plan, keeper_end, &tripwire, inherited));
    };
    drop(keeper_end);

    let mut signals = Signals::catch()?;
    let mut detached = None;
    loop {
        let ready = sys::wait_readable(&[signals.as_fd(), channel.as_fd()], None);
        relay(&mut signals, &channel, keeper);
        if !ready.contains(&channel.as_fd().as_raw_fd()) {
            // As PID 1 we are sent the whole container's orphans.
            while matches!(sys::reap(), sys::Reaped::Child(..)) {}
            continue;
        }
        match channel.receive() {
            Some(Message::Done(exit)) => {
                let _ = waitpid(keeper, None);
                return Ok(exit);
            }
            // The script has to go on, so a copy of us stays behind to watch the keeper.
            Some(Message::Holding) => match sys::fork().context("cannot fork")? {
                Some(_) => return Ok(Exit::SUCCESS),
                None => detached = Some(script::detach().unwrap_or(Stderr::Kept)),
            },
            Some(echo) => channel.send(echo),
            None => break,
        }
    }

    // The tripwire keeps the connection open, but nobody sends heartbeats, and the lease may have
    // almost run out. So there is no time for TERM.
    match (&plan.work, detached) {
        (Work::Script(script), Some(stderr)) => {
            script.borrow_stderr(stderr);
            say::error("the keeper process was killed, and the lock goes with it");
            kill_all(&mut script.tree([].into_iter()));
        }
        _ => {
            kill_all(&mut Job::orphaned(tripwire.target_group(), strangers));
            say::error("the keeper process was killed; any command that it ran has been stopped");
        }
    }
    tripwire.let_close();
    Ok(Exit::INTERNAL)
}

fn relay(signals: &mut Signals, channel: &Channel, keeper: Pid) {
    for mut caught in signals.take() {
        // A terminal sends its hangup to the session's leader alone.
        if caught.signal == Signal::SIGHUP && getsid(None) == Ok(Pid::this()) {
            caught.from_terminal = false;
        }
        channel.send(Message::Signal(caught));
        let _ = kill(keeper, Signal::SIGCONT);
    }
}

fn kill_all(tree: &mut impl Tree) {
    let mut pause = Duration::from_millis(1);
    while !tree.is_empty() {
        tree.signal(Signal::SIGKILL);
        std::thread::sleep(pause);
        pause = (pause * 2).min(Duration::from_secs(1));
    }
}
