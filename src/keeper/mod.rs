//! The process that holds the lock and owns the job. It is the one place where the two meet.

mod command;
mod hold;
mod watch;

use std::ffi::OsString;
use std::os::fd::AsRawFd;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Context;
use nix::sys::signal::{SigSet, Signal};
use nix::unistd::Pid;

use crate::channel::{Channel, Message};
use crate::clock::Moment;
use crate::door::{Door, Sign};
use crate::duration::brief;
use crate::exit::{Exit, Failure};
use crate::lock::{Patience, Request};
use crate::process::job::Seat;
use crate::process::script::Script;
use crate::process::signals::Inherited;
use crate::process::tree::Tree;
use crate::process::tripwire::Tripwire;
use crate::{say, sys};
use watch::{Tenure, Watch};

/// How long a connection that is of no more use gets to close politely.
const GOODBYE: Duration = Duration::from_millis(200);
/// How long past `-w` the keepalive thread may take to find out who is in the way.
const OVERTIME: Duration = Duration::from_secs(2);

pub struct Plan {
    pub request: Arc<Request>,
    pub work: Work,
    pub lock_delay: Duration,
    pub min_hold: Duration,
}

pub enum Work {
    Command(Command),
    Script(Script),
}

pub struct Command {
    pub argv: Vec<OsString>,
    pub wait_all: bool,
    pub max_runtime: Option<Duration>,
}

struct Keeper<'a> {
    plan: &'a Plan,
    tripwire: &'a Tripwire,
    seat: Seat,
    watch: Watch<'a>,
}

/// What comes of one spell of waiting for the lock and holding it.
enum Outcome {
    Done(Exit),
    QueueAgain,
}

pub fn run(plan: Plan, front: Channel, tripwire: &Tripwire, inherited: Inherited) -> Exit {
    let exit = serve(&plan, &front, tripwire, inherited).unwrap_or_else(Failure::report);
    say::flush(Duration::from_secs(2));
    front.send(Message::Done(exit));
    Exit::SUCCESS
}

fn serve(
    plan: &Plan,
    front: &Channel,
    tripwire: &Tripwire,
    inherited: Inherited,
) -> Result<Exit, Failure> {
    // With `stty tostop`, a message from outside the foreground group would stop the heartbeats.
    SigSet::from(Signal::SIGTTOU).thread_block().context("cannot block SIGTTOU")?;
    let mut tenure = Tenure::begin(&plan.request, false)?;
    sys::adopt_orphans().context("cannot adopt the command's orphans")?;
    let script = match &plan.work {
        Work::Script(script) => Some(script),
        Work::Command(_) => None,
    };
    let mut keeper =
        Keeper { plan, tripwire, seat: Seat::find(), watch: Watch::new(front, inherited, script)? };
    loop {
        let outcome = keeper.take_turn(&mut tenure);
        keeper.release(tenure);
        match outcome? {
            Outcome::Done(exit) => return Ok(exit),
            Outcome::QueueAgain => tenure = Tenure::begin(&plan.request, true)?,
        }
    }
}

impl Keeper<'_> {
    fn take_turn(&mut self, tenure: &mut Tenure) -> Result<Outcome, Failure> {
        tenure.door = match &self.plan.work {
            // Without a door a nested pglock waits like any other, which is safe.
            Work::Command(_) => sys::process(Pid::this()).and_then(|us| Door::open(us, None).ok()),
            Work::Script(script) => Some(
                Door::open(script.process, script.caller)
                    .map_err(|error| Exit::USAGE.because(error))?,
            ),
        };
        let sign = match self.await_lock(tenure)? {
            Ok(sign) => sign,
            Err(outcome) => return Ok(outcome),
        };
        let outcome = match &self.plan.work {
            Work::Command(command) => self.run_command(tenure, command, sign),
            Work::Script(script) => self.hold(tenure, script, sign),
        };
        // A daemon that the job left on purpose is left alone.
        self.tripwire.aim_at(None);
        if outcome.is_ok() {
            self.hold_longer(tenure);
        }
        outcome
    }

    /// Returns the sign once the lock is held, `--lock-delay` is over, and the lease is fresh.
    fn await_lock(&mut self, tenure: &mut Tenure) -> Result<Result<Sign, Outcome>, Failure> {
        let request = &self.plan.request;
        let overtime = request.patience.deadline().map(|deadline| deadline + OVERTIME);
        let mut until = overtime;
        loop {
            self.watch.wait(tenure, until);
            if let Some(exit) = tenure.gave_up.or(self.watch.interruption()) {
                return Ok(Err(Outcome::Done(exit)));
            }
            if self.watch.script_ended {
                return Err(Exit::USAGE.because("the process to hold the lock for has ended"));
            }
            let (Some(grant), Some(taken)) = (&tenure.grant, tenure.taken) else {
                if overtime.is_some_and(Moment::has_passed) {
                    let key = &request.keys[0];
                    return Err(Exit::NO_SERVER.because(format_args!(
                        "cannot get {key}: the server did not answer within the time to wait"
                    )));
                }
                continue;
            };
            if let Some(why) = &tenure.lost {
                let lost = format!("lost {} before the job began: {why}", grant.label);
                if request.patience.is_spent() {
                    return Err(Exit::LOCK_LOST.because(lost));
                }
                say::warn(format_args!("{lost}; waiting again"));
                return Ok(Err(Outcome::QueueAgain));
            }
            let start = taken + self.plan.lock_delay;
            until = Some(start).filter(|start| !start.has_passed());
            if until.is_none() && tenure.is_fresh() {
                let socket = grant.tie.iter().map(|tie| tie.socket.as_raw_fd());
                let ties: Vec<_> =
                    socket.chain(grant.lenders.iter().map(AsRawFd::as_raw_fd)).collect();
                self.tripwire
                    .keep_open(&ties)
                    .context("cannot share the connection with the front process")?;
                say::step(format_args!("locked {}", grant.label));
                // The live line has to be gone before the command writes.
                say::flush(Duration::from_millis(100));
                return Ok(Ok(grant.sign.clone()));
            }
        }
    }

    /// TERM, then KILL after `--kill-after` or when the lease demands it, until nothing is left.
    fn stop(&mut self, tenure: &mut Tenure, tree: &mut impl Tree) {
        let grace = Moment::after(self.plan.request.lease.kill_after);
        let mut complain_at = Some(grace + Duration::from_secs(5));
        if !tree.is_empty() {
            tree.signal(Signal::SIGTERM);
        }
        while !tree.is_empty() {
            let kill_at = grace.capped(tenure.kill_deadline());
            let mut pause = Duration::from_millis(10);
            if kill_at.has_passed() {
                tree.signal(Signal::SIGKILL);
                pause = (kill_at.elapsed() / 4).clamp(pause, Duration::from_secs(1));
            }
            if complain_at.take_if(|moment| moment.has_passed()).is_some() {
                say::error(
                    "part of the job survives KILL (another user's process?); waiting for it",
                );
            }
            self.watch.wait(tenure, Some(Moment::after(pause)));
        }
        self.watch.signals.clear();
        say::step("stopped the job");
    }

    /// `--min-hold`.
    fn hold_longer(&mut self, tenure: &mut Tenure) {
        tenure.door.iter_mut().for_each(Door::shut);
        let until = tenure.taken.map(|taken| taken + self.plan.min_hold);
        if tenure.lost.is_some() || self.watch.told.is_some() {
            return;
        }
        while until.is_some_and(|until| !until.has_passed()) && self.watch.interruption().is_none()
        {
            if let Some(why) = &tenure.lost {
                return say::warn(format_args!(
                    "lost {} after the job ended: {why}",
                    tenure.label()
                ));
            }
            self.watch.wait(tenure, until);
        }
    }

    /// Returns when the server has confirmed the release, or has had the time to do it unasked.
    fn release(&mut self, mut tenure: Tenure) {
        tenure.session.ring();
        let request = &self.plan.request;
        let expiry =
            tenure.heard.filter(|_| tenure.lost.is_none()).map(|heard| heard + request.lease.ttl);
        let goodbye = if request.server_queue { OVERTIME } else { GOODBYE };
        let mut until = expiry.unwrap_or(Moment::after(goodbye));
        self.watch.signals.clear();
        while !tenure.ended && !until.has_passed() {
            self.watch.wait(&mut tenure, Some(until));
            if self.watch.interruption().is_some() {
                until = until.min(Moment::after(GOODBYE));
            }
        }
        self.tripwire.let_close();
        let label = tenure.label().to_owned();
        match (expiry, &tenure.lost, tenure.ended) {
            (None, ..) => {}
            (_, None, true) => say::step(format_args!("released {label}")),
            (_, why, _) => say::warn(format_args!(
                "the server did not confirm the release of {label} ({}); it frees the lock within {}",
                why.as_deref().unwrap_or("no answer"),
                brief(request.lease.ttl)
            )),
        }
        tenure.end();
    }

    fn is_leader(&self) -> bool {
        self.plan.request.patience == Patience::Follower
    }
}
