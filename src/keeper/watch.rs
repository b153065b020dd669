//! The keeper's one place to sleep. Whatever happens is noted here, and decided on elsewhere.

use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use nix::sys::signal::Signal;
use nix::sys::socket::{Shutdown, shutdown};

use crate::channel::{Channel, Message};
use crate::clock::Moment;
use crate::door::{Door, Sign};
use crate::duration::brief;
use crate::exit::Exit;
use crate::lease::Lease;
use crate::lock::{Grant, Report, Request, Session};
use crate::process::script::Script;
use crate::process::signals::{Caught, ENDING, Inherited, Signals};
use crate::sys::{self, Alarm};

/// A signal that reaches both processes this close together was sent once, to both.
const SAME_SENDING: Duration = Duration::from_millis(250);
const SCRIPT_POLL: Duration = Duration::from_millis(100);

/// One connection's life, from waiting to release.
pub struct Tenure {
    pub session: Session,
    lease: Lease,
    alarm: Alarm,
    pub grant: Option<Grant>,
    pub taken: Option<Moment>,
    /// When the last answered heartbeat was sent.
    pub heard: Option<Moment>,
    pub lost: Option<String>,
    pub gave_up: Option<Exit>,
    pub ended: bool,
    pub door: Option<Door>,
}

impl Tenure {
    pub fn begin(request: &Arc<Request>, resuming: bool) -> Result<Self> {
        Ok(Self {
            session: Session::start(Arc::clone(request), resuming)
                .context("cannot start a thread")?,
            lease: request.lease,
            alarm: Alarm::new().context("cannot make a timer")?,
            grant: None,
            taken: None,
            heard: None,
            lost: None,
            gave_up: None,
            ended: false,
            door: None,
        })
    }

    pub fn label(&self) -> &str {
        self.grant.as_ref().map_or("the lock", |grant| &grant.label)
    }

    pub fn is_fresh(&self) -> bool {
        self.heard.is_none_or(|heard| heard.elapsed() < self.lease.until_stale())
    }

    pub fn kill_deadline(&self) -> Option<Moment> {
        self.heard.map(|heard| heard + self.lease.until_kill())
    }

    fn term_deadline(&self) -> Option<Moment> {
        self.heard.filter(|_| self.lost.is_none()).map(|heard| heard + self.lease.until_term())
    }

    pub fn post(&mut self, sign: Sign) {
        if let Some(door) = &mut self.door {
            door.sign = Some(sign);
        }
    }

    pub fn has_guests(&self) -> bool {
        self.door.as_ref().is_some_and(|door| door.guests().next().is_some())
    }

    fn lenders(&self) -> impl Iterator<Item = BorrowedFd<'_>> {
        let grant = self.grant.iter().filter(|_| self.lost.is_none());
        grant.flat_map(|grant| &grant.lenders).map(AsFd::as_fd)
    }

    /// The alarm also wakes a keeper that was stopped or suspended, in time for its heartbeat.
    fn set_alarm(&mut self, until: Option<Moment>) {
        if let Some(heard) = self.heard {
            let overdue =
                (heard + self.lease.until_overdue()).max(Moment::after(self.lease.ttl / 24));
            self.alarm.set(overdue.capped(until).remaining());
        }
    }

    fn hear_reports(&mut self) {
        for report in self.session.reports() {
            match report {
                Report::Granted(grant) => {
                    self.heard = grant.tie.as_ref().map(|tie| tie.heard);
                    (self.grant, self.taken) = (Some(*grant), Some(Moment::now()));
                }
                Report::Heard(sent) => self.heard = Some(sent),
                // With everything borrowed, our own connection carries no lock.
                Report::Lost(why) => self.lost = self.lost.take().or(self.heard.and(Some(why))),
                Report::GaveUp(exit) => self.gave_up = Some(exit),
                Report::Ended => self.ended = true,
            }
        }
        if self.term_deadline().is_some_and(Moment::has_passed) {
            self.lost =
                Some(format!("no answer from the server for {}", brief(self.lease.until_term())));
        }
    }

    /// Closes the connection even if the keepalive thread is stuck on it.
    pub fn end(self) {
        if let Some(tie) = self.grant.and_then(|grant| grant.tie) {
            let _ = shutdown(tie.socket.as_raw_fd(), Shutdown::Both);
        }
        if let Some(door) = self.door {
            door.close(self.lost.is_none());
        }
    }
}

pub struct Watch<'a> {
    own_signals: Signals,
    front: &'a Channel,
    script: Option<&'a Script>,
    pub inherited: Inherited,
    /// Signals for the job that nobody has acted on.
    pub signals: Vec<Caught>,
    /// The first signal that asked the job to end.
    pub told: Option<Signal>,
    pub front_died: bool,
    pub script_ended: bool,
    echoed: bool,
    /// Recent signals, whether each came through the front, and when.
    unpaired: Vec<(Signal, bool, Moment)>,
}

impl<'a> Watch<'a> {
    pub fn new(
        front: &'a Channel,
        inherited: Inherited,
        script: Option<&'a Script>,
    ) -> Result<Self> {
        Ok(Self {
            own_signals: Signals::catch().context("cannot catch signals")?,
            front,
            script,
            inherited,
            signals: Vec::new(),
            told: None,
            front_died: false,
            script_ended: false,
            echoed: false,
            unpaired: Vec::new(),
        })
    }

    /// Sleeps until something happens, or at most until `until`.
    pub fn wait(&mut self, tenure: &mut Tenure, until: Option<Moment>) {
        let script = self.script.filter(|_| !self.script_ended);
        let script_poll =
            script.filter(|script| script.end.is_none()).map(|_| Moment::after(SCRIPT_POLL));
        let until = [until, tenure.term_deadline(), script_poll].into_iter().flatten().min();
        tenure.set_alarm(until);

        let mut watched = vec![self.own_signals.as_fd()];
        watched.extend((!self.front_died).then(|| self.front.as_fd()));
        watched.extend((!tenure.ended).then(|| tenure.session.as_fd()));
        watched.extend(script.and_then(|script| script.end.as_ref()).map(AsFd::as_fd));
        watched.extend(tenure.lenders());
        watched.extend(tenure.door.iter().flat_map(Door::descriptors));
        let ready = sys::wait_readable(&watched, until.map(Moment::remaining));
        let is_ready = |fd: BorrowedFd<'_>| ready.contains(&fd.as_raw_fd());

        if tenure.lenders().any(is_ready) {
            tenure.lost = Some("the outer pglock no longer holds it".into());
        }
        tenure.hear_reports();
        if let Some(door) = tenure.door.as_mut().filter(|door| door.descriptors().any(is_ready)) {
            door.attend();
        }
        self.script_ended |= script.is_some_and(|script| match &script.end {
            Some(end) => is_ready(end.as_fd()),
            None => !script.process.is_running(),
        });
        for caught in self.own_signals.take() {
            self.note(caught, false);
        }
        if is_ready(self.front.as_fd()) {
            match self.front.receive() {
                Some(Message::Signal(caught)) => self.note(caught, true),
                Some(_) => self.echoed = true,
                None => self.front_died = true,
            }
        }
    }

    fn note(&mut self, caught: Caught, through_front: bool) {
        let signal = caught.signal;
        self.unpaired.retain(|(.., when)| when.elapsed() < SAME_SENDING);
        let twin =
            |&(other, route, _): &(Signal, bool, Moment)| other == signal && route != through_front;
        if let Some(index) = self.unpaired.iter().position(twin) {
            self.unpaired.remove(index);
            return;
        }
        self.unpaired.push((signal, through_front, Moment::now()));
        self.signals.push(caught);
        if ENDING.contains(&signal) && !self.inherited.ignores(signal) {
            self.told.get_or_insert(signal);
        }
    }

    /// With no command to pass it to, a signal does what it would do to any program.
    pub fn interruption(&mut self) -> Option<Exit> {
        let mut signals = self.signals.drain(..).map(|caught| caught.signal);
        let fatal = signals.find(|&signal| !self.inherited.ignores(signal));
        let fatal = fatal.or(self.front_died.then_some(Signal::SIGKILL))?;
        Some(Exit::Signal(fatal as i32))
    }

    /// Waits until the front has relayed all that it has caught, unless it is stopped.
    pub fn catch_up(&mut self, tenure: &mut Tenure) {
        self.echoed = false;
        self.front.send(Message::Echo);
        let until = Moment::after(Duration::from_secs(1));
        while !(self.echoed || self.front_died || tenure.lost.is_some() || until.has_passed()) {
            self.wait(tenure, Some(until));
        }
    }

    /// From here on the front is only a spare pair of eyes, and its death changes nothing.
    pub fn announce_holding(&self) {
        self.front.send(Message::Holding);
    }
}
