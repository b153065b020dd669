//! A model of the monitor: it feeds the real machine, and carries out its actions on the model job.

use std::process::ExitStatus;
use std::sync::Arc;
use std::time::Duration;

use libc::{SIGHUP, SIGKILL, SIGTERM, SIGUSR1};

use super::system::ModelSystem;
use super::world::{Happening, LAST_CALL, World, millis};
use crate::job::command_line::DockerCommand;
use crate::job::signals::Origin;
use crate::lock::messages::{LockEvent, Order, Task};
use crate::notice::Notice;
use crate::options::JobKind;
use crate::outcome::Outcome;
use crate::record::row::Ending;
use crate::sessions::cleanup::CleanupNotice;
use crate::sessions::evidence::JobSockets;
use crate::supervisor::lock_handle::{LockHandle, System, WorkerHandle};
use crate::supervisor::machine::{Action, Event, Machine, Policy};
use crate::time::WaitPolicy;

impl World {
    pub fn arrive(&mut self, who: usize) {
        let contender = &mut self.contenders[who];
        let policy = Policy {
            lock: contender.options().clone(),
            job: contender.job_options,
            ignored: Vec::new(),
            kind: JobKind::Command,
            is_at_terminal: contender.is_at_terminal,
        };
        contender.machine = Some(Machine::new(policy.clone()));
        contender.arrived_at = self.now;
        self.log(|| format!("  {who} has {policy:?}"));
        self.with_lock(who, |lock| lock.acquire(false)).unwrap();
        self.feed(who, Vec::new());
    }

    /// Afterwards it carries out what the handle has asked of the system.
    fn with_lock<T>(
        &mut self,
        who: usize,
        action: impl FnOnce(&mut LockHandle<ModelSystem>) -> T,
    ) -> T {
        let lock = &mut self.contenders[who].lock;
        let result = action(lock);
        for session in std::mem::take(&mut lock.system.closed) {
            self.hang_up(session);
        }
        self.wake(who, Duration::ZERO);
        result
    }

    fn order(&mut self, who: usize, order: Order) {
        self.with_lock(who, |lock| lock.order(order));
    }

    /// Under `--survive`, a job runs a pglock under a pglock.
    pub fn nest(&mut self, who: usize, run: u32) {
        let job = &self.contenders[who].job;
        if job.run == run && job.is_alive() {
            let task = Task::Acquire { after_loss: false };
            let nested = self
                .with_lock(who, |lock| lock.system.start(task, Vec::new()))
                .unwrap();
            nested.0.borrow_mut().is_nested = true;
            self.contenders[who].nested = Some(nested);
        }
    }

    fn dismiss_nested(&mut self, who: usize) {
        self.contenders[who].nested = None;
        self.wake(who, Duration::ZERO);
    }

    pub fn hear_workers(&mut self, who: usize) {
        let nested = self.contenders[who].nested.as_mut();
        for event in nested.map(WorkerHandle::events).unwrap_or_default() {
            if let LockEvent::Borrowed(grant) = event {
                self.judge_loan(who, &grant);
                self.dismiss_nested(who);
            }
        }
        for event in self.with_lock(who, LockHandle::events) {
            self.log(|| format!("  {who} hears {event:?}"));
            if let LockEvent::Acquired { taken_at, .. } = event {
                let start_delay = self.contenders[who].options().lease.start_delay();
                if self.record_made_at.is_none() && self.now.since(taken_at) < start_delay {
                    self.count("hand-overs");
                }
            }
            self.feed(who, vec![Event::Lock(event)]);
        }
    }

    /// One batch of events, as the monitor gives it.
    pub fn feed(&mut self, who: usize, events: Vec<Event>) {
        let any = self.contenders[who].job.has_container;
        let container = Event::Containers {
            any,
            proxies: Vec::from_iter(any.then_some(DockerCommand::StopsContainers)),
        };
        let has_step =
            self.contenders[who].job.has_descendants && self.contenders[who].job.has_failed;
        let steps = Event::Steps(if has_step { "step" } else { "" }.into());
        for event in events.into_iter().chain([container, steps, Event::Tick]) {
            let Some(machine) = &mut self.contenders[who].machine else {
                return;
            };
            for action in machine.handle(self.now, event) {
                self.log(|| format!("  {who} does {action:?}"));
                self.perform(who, action);
            }
        }
        let contender = &mut self.contenders[who];
        if let Some(deadline) = contender.machine.as_ref().and_then(Machine::next_deadline)
            && contender.timer.is_none_or(|timer| deadline < timer)
        {
            contender.timer = Some(deadline);
            self.schedule(deadline.since(self.now), Happening::Timer(who));
        }
    }

    pub fn on_timer(&mut self, who: usize) {
        if self.contenders[who]
            .timer
            .is_some_and(|timer| timer <= self.now)
        {
            self.contenders[who].timer = None;
            self.feed(who, Vec::new());
        }
    }

    pub fn deliver(&mut self, who: usize, run: u32, event: Event) {
        let contender = &mut self.contenders[who];
        let is_leader = contender.options().wait == WaitPolicy::Leader;
        let asks_to_end = match &event {
            Event::Signal(signal, _) => {
                signal.number != SIGUSR1 && !(is_leader && signal.number == SIGHUP)
            }
            Event::ParentDied => true,
            Event::ParentInSync => false,
            _ if run != contender.job.run => return,
            Event::Containers { .. } => {
                contender.job.has_container = false;
                false
            }
            _ => false,
        };
        contender.job.requests_in_pause += u32::from(asks_to_end && contender.job.is_paused);
        contender.was_asked_to_end |= asks_to_end && contender.machine.is_some();
        let is_ctrl_c = matches!(&event, Event::Signal(it, _) if it.origin == Origin::Terminal);
        let job = &contender.job;
        let was_running =
            job.has_command && job.interrupts == 0 && !job.is_paused && !job.is_stopping;
        self.feed(who, vec![event]);
        let job = &self.contenders[who].job;
        let is_swallowed = is_ctrl_c && was_running && job.interrupts == 0 && !job.is_paused;
        self.require(!is_swallowed, who, "swallowed a Ctrl-C");
    }

    fn perform(&mut self, who: usize, action: Action) {
        let job = &mut self.contenders[who].job;
        let run = job.run;
        match action {
            Action::AcquireAgain => self.with_lock(who, |lock| lock.acquire(true)).unwrap(),
            Action::Reclaim { is_broken } => self.with_lock(who, |lock| lock.reclaim(is_broken)),
            Action::StopReclaiming => self.with_lock(who, LockHandle::stop_reclaiming),
            Action::RecordEnd {
                outcome, started, ..
            } => {
                self.require_no_job(who);
                let ending = Ending {
                    outcome: if started { outcome.name() } else { "error" },
                    status: Some(i32::from(outcome != Outcome::Ran(ExitStatus::default()))),
                };
                self.contenders[who].has_succeeded = ending.status == Some(0);
                self.order(who, Order::RecordEnd(ending));
            }
            Action::Release(release) => {
                self.require_no_job(who);
                self.order(who, Order::Release(release));
            }
            Action::Disconnect => {
                self.require_no_job(who);
                self.with_lock(who, LockHandle::disconnect);
            }
            Action::StartJob => self.start_job(who),
            Action::Pause => {
                job.is_paused = true;
                self.count("pauses");
                self.judge_pause(who);
            }
            Action::Resume => {
                job.is_paused = false;
                for happening in std::mem::take(&mut job.put_off) {
                    self.schedule(millis(1), happening);
                }
                self.contenders[who].job.was_out_of_reach = self.is_out_of_reach(who);
            }
            Action::Forward(signal) | Action::AskToEnd(signal) => {
                let is_paused = job.is_paused;
                self.require(!is_paused, who, "woke a paused job with a signal");
                self.signal_command(who, signal);
            }
            Action::Freeze { .. } => self.freeze(who),
            Action::SignalClients => {}
            Action::SignalTree => {
                job.interrupts += 1;
                if !job.is_stubborn {
                    self.end_tree(who, SIGTERM, 100);
                }
            }
            Action::KillTree { .. } => {
                let (is_first, is_alive) = (!job.is_killed, job.is_alive());
                job.is_killed = true;
                if is_first && is_alive {
                    self.count("kills");
                    self.judge_kill(who);
                    self.end_tree(who, SIGKILL, 20);
                }
                let killed = Event::Killed {
                    clients: false,
                    others: is_alive,
                };
                self.deliver_after(Duration::ZERO, who, killed);
            }
            Action::EndCommandsSessions(_) => {}
            Action::EndSessions { .. } if job.has_sql => {
                self.order(who, Order::EndSessions(Arc::new(JobSockets::none())))
            }
            Action::EndSessions { .. } => {
                self.deliver_after(Duration::ZERO, who, Event::Lock(LockEvent::SessionsEnded))
            }
            Action::DismissClients => {
                if job.may_leave_a_daemon {
                    let has_step = std::mem::take(&mut job.has_descendants) && job.has_failed;
                    self.judge_steps(who, has_step);
                }
                self.dismiss_nested(who);
            }
            Action::SyncWithParent => self.relay(who, Event::ParentInSync),
            Action::Report(notice) => self.hear_notice(who, notice),
            Action::RunEnded { last, outcome } => {
                let contender = &mut self.contenders[who];
                if last {
                    contender.has_ended = true;
                    contender.machine = None;
                }
                let is_bounded = matches!(
                    contender.options().wait,
                    WaitPolicy::NoWait | WaitPolicy::Until(_)
                );
                self.require(
                    !is_bounded || self.now.0 < LAST_CALL,
                    who,
                    "waited far longer than it may",
                );
                self.require(
                    !last || run > 0 || outcome != Outcome::Lost,
                    who,
                    "lost a lock before its job, and gave up",
                );
            }
        }
    }

    fn hear_notice(&mut self, who: usize, notice: Notice) {
        match notice {
            Notice::Delaying(time, _) => self.aim_at_delay(who, time),
            Notice::AlreadyDone(_) | Notice::AlreadyFailed(_) => self.judge_skip(who),
            Notice::GivingBack => self.count("give-backs"),
            Notice::Resumed {
                is_stopping: false, ..
            } => self.count("jobs that went on"),
            Notice::Reclaimed { survived: true } => self.count("survived outages"),
            Notice::WaitingForContainer => self.count("waits for a container"),
            Notice::ContainerLeftRunning => self.contenders[who].job.has_container = false,
            Notice::Lost { .. } => self.judge_loss(who),
            Notice::Cleanup(CleanupNotice::Abandoned) => self.contenders[who].job.has_sql = false,
            _ => {}
        }
    }
}
