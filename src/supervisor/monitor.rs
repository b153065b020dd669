//! The event loop of the process that owns the job. It turns what happens into events for the
//! machine, and carries out the machine's actions. It never waits for the network or for stderr.

use std::fmt::Display;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::time::Duration;

use anyhow::{Context, Result};
use nix::sys::signal::{SigSet, Signal};
use nix::unistd::{Pid, setpgid, setsid};

use super::channel::{MonitorsEnd, ToMonitor, ToParent};
use super::job_handle::{self, JobHandle};
use super::lock_handle::LockHandle;
use super::machine::{Action, Event, Machine};
use super::notify_relay::NotifyRelay;
use super::plan::{Plan, Work};
use super::real_system::RealSystem;
use crate::connecting::last_answer_at;
use crate::job;
use crate::job::command::{Command, group_to_share};
use crate::job::dead_man_switch::DeadManSwitch;
use crate::job::pause::Pause;
use crate::job::processes::Top;
use crate::job::signals::{Inherited, Recipient, Signals};
use crate::job::spared::{OwnServer, Spared};
use crate::lock::messages::{LockEvent, Order};
use crate::nest::info::{LockInfo, ScriptHold};
use crate::nest::socket::ControlSocket;
use crate::notice::Notice;
use crate::options::CommandLine;
use crate::outcome::{Failure, Outcome};
use crate::report::log::LogEntry;
use crate::report::run::RunReport;
use crate::report::systemd::Systemd;
use crate::report::{self, messages};
use crate::script::follow::{self, Script, Stderr};
use crate::script::tunnel;
use crate::sessions::evidence::JobSockets;
use crate::sys::{self, Variable, WakeTimer};
use crate::time::{Moment, WaitPolicy};

/// How often to poll a script whose end the system cannot announce.
const SCRIPT_POLL: Duration = Duration::from_millis(100);

struct Monitor<'a> {
    plan: &'a Plan,
    machine: Machine,
    /// Events that actions have led to.
    pending: Vec<Event>,
    outcome: Option<Outcome>,

    /// `None` once the parent has died.
    parent: Option<&'a MonitorsEnd>,
    signals: Signals,
    inherited: Inherited,
    timer: WakeTimer,
    switch: &'a DeadManSwitch,
    /// The caller's, if the command is to share it.
    group: Option<Pid>,
    /// The script that `--hold` follows, until it ends.
    script: Option<&'a Script>,
    /// What became of stderr, once we have detached from the script.
    detached: Option<Stderr>,
    lock: LockHandle<RealSystem<'a>>,
    job: Option<JobHandle>,
    spared: Spared,
    /// Where the lock's server is found: the ports in the settings, and its own.
    ports: Vec<u16>,
    control: Option<ControlSocket>,

    report: RunReport,
    notify_relay: Option<NotifyRelay>,
    log_entry: Option<LogEntry>,
}

pub fn run(
    plan: &Plan,
    parent: &MonitorsEnd,
    switch: &DeadManSwitch,
    inherited: Inherited,
) -> Outcome {
    let monitor = Monitor::start(plan, parent, switch, inherited);
    monitor.map(Monitor::run).unwrap_or_else(|error| {
        report::error(format_args!("{error:#}"));
        let outcome = Outcome::Failed(Failure::Internal);
        plan.log(None, outcome);
        outcome
    })
}

impl<'a> Monitor<'a> {
    fn start(
        plan: &'a Plan,
        parent: &'a MonitorsEnd,
        switch: &'a DeadManSwitch,
        inherited: Inherited,
    ) -> Result<Self> {
        // With `stty tostop`, a message from outside the foreground group would stop the
        // heartbeats.
        SigSet::from(Signal::SIGTTOU)
            .thread_block()
            .context("cannot block SIGTTOU")?;
        // The lock worker knows when a waiter can be stopped without holding anybody up.
        sys::accept_ctrl_z(false);
        // The rest of the set-up is done while the server starts a backend.
        let mut lock = LockHandle::new(RealSystem { plan, switch });
        lock.acquire(false)?;
        let group = group_to_share();
        let machine = Machine::new(plan.policy(group.is_some(), inherited.ignored()));
        sys::become_subreaper().context(job::NO_SUBREAPER)?;
        let is_leader = matches!(plan.invocation.options.wait, WaitPolicy::Leader);
        let systemd = Systemd::from_environment(plan.invocation.pid, is_leader);
        let mut monitor = Self {
            plan,
            machine,
            pending: Vec::new(),
            outcome: None,
            parent: Some(parent),

            signals: Signals::catch_common().context("cannot catch signals")?,
            inherited,
            timer: WakeTimer::new().context("cannot make a timer")?,
            switch,
            group,
            script: match &plan.work {
                Work::Script(script) => Some(script),
                Work::Command(_) => None,
            },
            detached: None,
            lock,
            job: None,
            spared: Spared::default(),
            ports: Vec::new(),
            control: None,
            report: RunReport::new(plan.subject(), systemd),
            notify_relay: NotifyRelay::from_environment(),
            log_entry: None,
        };
        monitor.begin_run();
        Ok(monitor)
    }

    fn run(mut self) -> Outcome {
        loop {
            if self.pending.is_empty() {
                self.wait_for_events();
                self.pending
                    .extend(last_answer_at().map(Event::ServerAnswered));
            }
            self.pending.extend(self.job.as_ref().map(|job| {
                Event::Containers {
                    any: job.containers.exist(),
                    proxies: job
                        .containers
                        .proxies()
                        .map(|(_, command)| command)
                        .collect(),
                }
            }));
            for event in std::mem::take(&mut self.pending)
                .into_iter()
                .chain([Event::Tick])
            {
                for action in self.machine.handle(Moment::now(), event) {
                    self.perform(action);
                }
                if let Some(outcome) = self.outcome {
                    return outcome;
                }
            }
        }
    }

    fn wait_for_events(&mut self) {
        // Once the job is getting KILL, no other deadline is left to meet.
        let busy_until = self
            .machine
            .kill_deadline()
            .filter(|_| !self.machine.is_killing());
        let keep = self.machine.keep();
        let job_due = self.job.as_mut().and_then(|job| job.keep(keep, busy_until));
        let must_poll_script = self.script.is_some_and(|script| script.end.is_none());
        let deadlines = [
            self.machine.next_deadline(),
            self.report.due(),
            self.notify_relay.as_ref().and_then(NotifyRelay::due),
            job_due,
            must_poll_script.then(|| Moment::after(SCRIPT_POLL)),
        ];
        let until = deadlines.into_iter().flatten().min();
        self.set_timer(until);

        let mut watched = self.signals.descriptors();
        watched.extend(self.parent.map(AsFd::as_fd));
        watched.extend(
            self.script
                .and_then(|script| script.end.as_ref())
                .map(AsFd::as_fd),
        );
        watched.extend(self.lock.descriptors());
        watched.extend(self.control.iter().flat_map(ControlSocket::descriptors));
        watched.extend(self.notify_relay.as_ref().and_then(NotifyRelay::descriptor));
        let ready = sys::wait_readable(&watched, until.map(Moment::remaining));
        let is_ready = |fd: BorrowedFd<'_>| ready.contains(&fd.as_raw_fd());

        if self.lock.notice_lost_outer_holder(is_ready) {
            self.pending.push(Event::OuterHolderLost);
        }
        for event in self.lock.events() {
            self.on_lock_event(event);
        }
        if let Some(control) = self
            .control
            .as_mut()
            .filter(|it| it.descriptors().any(is_ready))
        {
            control.serve();
            if let Some(job) = &mut self.job {
                job.processes.nested = control.clients().collect();
            }
            self.pending
                .push(Event::NestedClients(control.clients().next().is_some()));
            if control.is_asked_to_unlock() {
                self.pending.push(Event::UnlockRequested);
            }
        }
        let has_ended = |script: &mut &Script| match &script.end {
            Some(end) => is_ready(end.as_fd()),
            None => !script.process.is_running(),
        };
        if self.script.take_if(has_ended).is_some() {
            self.pending.push(Event::ScriptEnded);
        }
        self.take_signals();
        if self.parent.is_some_and(|parent| is_ready(parent.as_fd())) {
            self.hear_parent();
        }
        for event in self.job.iter_mut().flat_map(|job| job.poll(busy_until)) {
            if let Event::CommandExited(_) = event {
                self.report.systemd.command_ended();
            }
            self.pending.push(event);
        }
        if let Some(job) = &mut self.job
            && self.machine.looks_for_steps()
        {
            self.pending.push(Event::Steps(job.steps(busy_until)));
        }
        if let Some(relay) = &mut self.notify_relay {
            relay.pass_on();
        }
        if self.report.tick() {
            self.lock.order(Order::Describe);
        }
    }

    /// The timer wakes a monitor that was stopped or suspended, in time for its heartbeat.
    fn set_timer(&mut self, until: Option<Moment>) {
        let lease = &self.plan.invocation.options.lease;
        let soonest = Moment::after(lease.until_expiry() / 24);
        let overdue = self
            .machine
            .last_ack_sent_at()
            .map(|it| it + lease.until_overdue());
        // Nobody else continues a monitor whose parent has died.
        let due = overdue.or(self.machine.is_letting_go().then_some(soonest));
        self.timer
            .set(due.map(|due| due.max(soonest).capped(until).remaining()));
    }

    fn take_signals(&mut self) {
        for signal in self.signals.take() {
            // That is how our timer and the parent wake us.
            if signal.number != libc::SIGCONT {
                self.pending.push(Event::Signal(signal, Recipient::Monitor));
            }
        }
    }

    fn hear_parent(&mut self) {
        let event = match self.parent.and_then(MonitorsEnd::receive) {
            Some(ToMonitor::Signal(signal)) => Event::Signal(signal, Recipient::Parent),
            Some(ToMonitor::Abort) => Event::StartFailed(Failure::Internal),
            Some(ToMonitor::InSync) => Event::ParentInSync,
            None => {
                self.parent = None;
                Event::ParentDied
            }
        };
        self.pending.push(event);
    }

    fn on_lock_event(&mut self, event: LockEvent) {
        if let Some(grant) = event.grant() {
            self.report.subject.location = Some(grant.server.location.clone());
            if let Some(entry) = &mut self.log_entry {
                entry.key = Some(grant.info.keys[0].key);
                entry.database = Some(grant.server.database.clone());
            }
        }
        if let LockEvent::Reclaimed { .. } = event {
            self.publish_lock();
            self.find_server();
            self.publish_spared();
        }
        if let LockEvent::Waiting(progress) = &event {
            self.report.describe(progress);
        }
        self.pending.push(Event::Lock(event));
    }

    /// Tells nested pglocks of the lock as it is now.
    fn publish_lock(&mut self) {
        if let (Some(info), Some(control)) = (self.lock_info(), &mut self.control) {
            control.publish(info);
        }
    }

    /// It has to be found before the job can stop it.
    fn find_server(&mut self) {
        if let Some(grant) = self.lock.grant() {
            self.ports = [self.plan.login.settings.ports(), vec![grant.server.port]].concat();
            let found = OwnServer::find(grant.info.keys[0].backend);
            self.spared.server = found.or(self.spared.server.take());
        }
    }

    fn publish_spared(&mut self) {
        if let Some(job) = &mut self.job {
            job.processes.spared = self.spared.clone();
        }
        if let (Some(parent), Some(server)) = (self.parent, self.spared.server.clone()) {
            let directory = server.data_directory.into();
            parent.send(ToParent::SpareServer(server.postmaster.as_raw(), directory));
        }
        if let (Some(parent), Some(tunnel)) = (self.parent, self.spared.tunnel) {
            parent.send(ToParent::SpareTunnel(tunnel.pid.as_raw()));
        }
    }

    fn report(&mut self, notice: Notice) {
        if messages::is_shown(&self.report.subject, &notice)
            && let (Work::Script(script), Some(stderr)) = (&self.plan.work, self.detached)
        {
            script.borrow_stderr(stderr);
        }
        self.report.tell(&notice);
    }

    fn perform(&mut self, action: Action) {
        let kill_deadline = self.machine.kill_deadline();
        match (action, &mut self.job) {
            (Action::AcquireAgain, _) => match self.lock.acquire(true) {
                Ok(()) => self.begin_run(),
                Err(error) => self.fail_to_acquire(&error, Failure::Internal),
            },
            (Action::Reclaim { is_broken }, _) => self.lock.reclaim(is_broken),
            (Action::StopReclaiming, _) => self.lock.stop_reclaiming(),
            (
                Action::RecordEnd {
                    outcome,
                    started,
                    was_evicted,
                },
                _,
            ) => {
                let ending = self.plan.ending(outcome, started, was_evicted);
                self.lock.order(Order::RecordEnd(ending));
            }
            (Action::Release(release), _) => self.lock.order(Order::Release(release)),
            (Action::Disconnect, _) => self.lock.disconnect(),
            (Action::StartJob, _) => {
                if let Err(failure) = self.start_job() {
                    self.pending.push(Event::StartFailed(failure));
                }
            }
            (Action::Forward(signal), Some(job)) => job.forward(signal),
            (Action::AskToEnd(signal), Some(job)) => {
                let repack = job.ask_to_end(signal, self.machine.lock_deadline());
                self.cancel_index_builds(repack);
            }
            (Action::Pause, Some(job)) => {
                let (pause, programs) =
                    Pause::begin(&mut job.processes, &self.ports, kill_deadline);
                job.pause = Some(pause);
                self.pending.push(Event::Paused(programs));
                self.report.systemd.job_paused(true);
            }
            (Action::Resume, Some(job)) => {
                job.pause = None;
                self.report.systemd.job_paused(false);
            }
            (Action::Freeze { read_timeout }, Some(job)) => {
                let took = job.freeze(read_timeout, kill_deadline);
                self.pending.push(Event::Frozen(took));
            }
            (Action::SignalClients, Some(job)) => job.signal_clients(),
            (Action::SignalTree, Some(job)) => {
                let repack = job.signal_tree();
                self.cancel_index_builds(repack);
            }
            (Action::KillTree { spares_clients }, Some(job)) => {
                self.pending.push(job.kill(spares_clients));
            }
            (Action::EndCommandsSessions(end), Some(job)) => {
                if let Some(sockets) = job.commands_sockets(end) {
                    self.lock.order(Order::EndCommandsSessions(sockets));
                }
            }
            (Action::EndSessions { end, awaits_steps }, job) => {
                match job
                    .as_mut()
                    .and_then(|it| it.final_sockets(end, awaits_steps))
                {
                    Some(sockets) => self.lock.order(Order::EndSessions(sockets)),
                    None => self.pending.push(Event::Lock(LockEvent::SessionsEnded)),
                }
            }
            (Action::DismissClients, _) => {
                // A daemon that the job left on purpose is left alone.
                self.switch.aim_at(None);
                if let Some(job) = &mut self.job {
                    job.sockets = None;
                }
                if let Some(control) = &mut self.control {
                    control.dismiss_clients();
                }
                if let Some(entry) = &mut self.log_entry {
                    entry.job_ended = Some(Moment::now());
                }
            }
            (Action::SyncWithParent, _) => {
                // Our own copy of a terminal's signal has to come before the parent's answer too.
                self.take_signals();

                if let Some(parent) = &self.parent {
                    parent.send(ToParent::Sync);
                }
            }
            (Action::Report(notice), _) => self.report(notice),
            (Action::RunEnded { outcome, last }, _) => self.end_run(outcome, last),
            // The rest are for a job, and it could not be started.
            (_, None) => {}
        }
    }

    fn begin_run(&mut self) {
        self.log_entry = self
            .log_entry
            .take()
            .or_else(|| Some(self.plan.log.as_ref()?.entry()));
        self.report
            .wait_begins(self.plan.invocation.nesting.is_likely);
        match &self.plan.work {
            // Without the socket a nested pglock waits like any other, which is safe.
            Work::Command(_) => {
                self.control =
                    sys::process(Pid::this()).and_then(|us| ControlSocket::bind(us, None).ok());
            }
            Work::Script(script) => match ControlSocket::bind(script.process, script.caller) {
                Ok(control) => self.control = Some(control),
                Err(error) => self.fail_to_acquire(&error, Failure::Usage),
            },
        }
    }

    fn fail_to_acquire(&mut self, error: &anyhow::Error, failure: Failure) {
        report::error(format_args!("{error:#}"));
        self.pending
            .push(Event::Lock(LockEvent::GaveUp(Outcome::Failed(failure))));
    }

    fn lock_info(&self) -> Option<LockInfo> {
        let (invocation, mut info) = (&self.plan.invocation, self.lock.grant()?.info.clone());
        if let Work::Script(_) = self.plan.work {
            let typed = invocation
                .options
                .keys
                .iter()
                .map(|key| key.canonical())
                .collect();
            info.hold = Some(ScriptHold {
                typed,
                location: invocation.location.clone(),
            });
        }
        Some(info)
    }

    fn start_job(&mut self) -> Result<(), Failure> {
        let info = self.lock_info().ok_or(Failure::Internal)?;
        self.lock
            .share_with_parent()
            .map_err(|it| failed("cannot share the connection with the parent", it))?;
        // The progress line has to be gone before the command writes.
        report::flush(Duration::from_millis(100));
        self.publish_lock();
        if let Some(entry) = &mut self.log_entry {
            entry.job_started = Some(Moment::now());
        }
        self.report.systemd.command_starts(&self.report.subject);
        self.find_server();
        let began_at = Moment::now();
        let top = match &self.plan.work {
            Work::Script(script) => self.follow(script)?,
            Work::Command(command) => self.spawn(command, &info)?,
        };
        let (spared, ports) = (self.spared.clone(), self.ports.clone());
        self.job = Some(JobHandle::new(self.plan, top, spared, ports, began_at));
        self.publish_spared();
        Ok(())
    }

    fn follow(&mut self, script: &Script) -> Result<Top, Failure> {
        let stderr = follow::detach().map_err(|it| failed("cannot detach from the script", it))?;
        self.detached = Some(stderr);
        self.switch
            .aim_at((!script.interactive).then_some(script.process.pid));
        if let Some(parent) = &self.parent {
            parent.send(ToParent::Holding);
        }
        if let Some(socket) = self.lock.socket() {
            let until = self.machine.lock_deadline();
            self.spared.tunnel = tunnel::find(script.process.pid, socket, &self.spared, until);
        }
        Ok(script.top())
    }

    fn spawn(&self, command: &CommandLine, info: &LockInfo) -> Result<Top, Failure> {
        let (invocation, argv) = (&self.plan.invocation, &command.argv);
        let database = self.lock.grant().map_or("", |grant| &grant.server.database);
        let tag = invocation.tag(info.keys[0].key, database);
        let mut variables = job_handle::variables(info, tag, invocation);
        if let Some(relay) = &self.notify_relay {
            variables.push(("NOTIFY_SOCKET", Variable::Text(relay.address.clone())));
        }
        let job = Command::spawn(argv, variables, self.group, &self.inherited, self.switch);
        leave_callers_group(invocation.options.wait);
        let job = job.map_err(|error| {
            let (failure, message) = job::missing::explain(command, &error);
            report::error(message);
            failure
        })?;
        report::step(format_args!("started {}", argv[0].display()));
        Ok(Top::Command(job))
    }

    fn cancel_index_builds(&mut self, repack: Option<JobSockets>) {
        if let Some(sockets) = repack {
            self.lock.order(Order::CancelIndexBuilds(sockets.into()));
        }
    }

    fn end_run(&mut self, outcome: Outcome, last: bool) {
        let had_job = self.job.take().map(JobHandle::finish).is_some();
        if (last || had_job)
            && let Some(entry) = self.log_entry.take()
        {
            self.plan.log(Some(entry), outcome);
        }
        if let Some(control) = self.control.take() {
            control.close(matches!(outcome, Outcome::Ran(_)));
        }
        self.report.run_ended();
        self.outcome = last.then_some(outcome);
    }
}

/// Gets out of reach of Ctrl-Z and of a KILL to the caller's group. From another session we
/// also cannot keep that group from counting as orphaned, but a leader has to stay in the
/// session to start its command there again.
fn leave_callers_group(wait: WaitPolicy) {
    let _ = match wait {
        WaitPolicy::Leader => setpgid(Pid::this(), Pid::this()),
        _ => setsid().map(drop),
    };
}

fn failed(what: &str, error: impl Display) -> Failure {
    report::error(format_args!("{what}: {error}"));
    Failure::Internal
}
