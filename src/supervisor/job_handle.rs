//! The job as the monitor handles it: a command's tree, or the script that `--hold` follows.

use std::env;
use std::sync::Arc;
use std::time::Duration;

use libc::{SIGCONT, SIGKILL, SIGSTOP, SIGTERM};
use nix::unistd::Pid;

use super::machine::{Event, Keep, READ_BEFORE_SIGNAL};
use super::plan::Plan;
use crate::invocation::Invocation;
use crate::job::command_line::DockerCommand;
use crate::job::containers::Containers;
use crate::job::monitor_name::is_holding_monitor;
use crate::job::pause::Pause;
use crate::job::processes::{Processes, Purpose, Top};
use crate::job::programs::Program;
use crate::job::repack::{Repack, is_repack};
use crate::job::spared::Spared;
use crate::nest::info::LockInfo;
use crate::report::systemd;
use crate::sessions::evidence::{JobEnd, JobSockets};
use crate::sessions::sockets::reader::Reader;
use crate::sessions::sockets::watch::SocketWatch;
use crate::sessions::tag::nested_tags;
use crate::sys::{self, Process, Variable};
use crate::time::Moment;

/// It carries out the machine's actions, and decides nothing.
pub struct JobHandle {
    pub processes: Processes,
    /// The signal of `--signal`, or TERM.
    stop_signal: i32,
    is_tagged: bool,
    pub sockets: Option<SocketWatch>,
    /// What that had seen when the job ended.
    last_sockets: Option<JobSockets>,
    may_have_sessions: bool,
    /// What it takes to repeat STOP.
    pub pause: Option<Pause>,
    pub containers: Containers,
    /// Those that a stop has signalled, until they end.
    repacks: Vec<Repack>,
    is_empty: bool,
}

/// The variables that tell a command about its lock, and those of systemd's that name `pglock`.
pub fn variables(
    info: &LockInfo,
    tag: Option<String>,
    invocation: &Invocation,
) -> Vec<(&'static str, Variable)> {
    let (own, once) = (&info.keys[0], invocation.options.once.as_ref());
    let mut variables = vec![
        ("PGLOCK_KEY", text(Some(own.key))),
        ("PGLOCK_BACKEND_PID", text(Some(own.backend))),
        ("PGLOCK_SLOT", text(info.slot.map(|(_, slot)| slot))),
        ("PGLOCK_TOKEN", text(info.token)),
    ];
    variables.extend(once.map(|once| ("PGLOCK_ONCE", text(Some(&once.id)))));
    if let Some(tag) = tag {
        let tags = nested_tags(&env::var("PGLOCK_TAG").unwrap_or_default(), &tag);
        variables.extend(["PGAPPNAME", "PGLOCK_TAG"].map(|name| (name, text(Some(&tags)))));
    }
    if systemd::names("LISTEN_PID", invocation.pid) {
        // The second is another name for the same process, and is checked only if it is there.
        variables.extend([
            ("LISTEN_PID", Variable::OwnPid),
            ("LISTEN_PIDFDID", Variable::Unset),
        ]);
    }
    if systemd::names("WATCHDOG_PID", invocation.pid) {
        variables.push(("WATCHDOG_PID", Variable::OwnPid));
    }
    variables
}

fn text(value: Option<impl ToString>) -> Variable {
    value.map_or(Variable::Unset, |value| Variable::Text(value.to_string()))
}

impl JobHandle {
    /// `ports` are where pglock finds PostgreSQL. The job began no earlier than `began_at`.
    pub fn new(plan: &Plan, top: Top, spared: Spared, ports: Vec<u16>, began_at: Moment) -> Self {
        let is_at_prompt = matches!(top, Top::Script { is_interactive, .. } if is_interactive);
        let processes = Processes::new(top, spared.clone());
        let reader = Reader::new(processes.covered(), spared, ports);
        Self {
            processes,
            stop_signal: plan.job.stop_signal.unwrap_or(SIGTERM),
            is_tagged: plan.invocation.options.tag_sessions,
            sockets: (!is_at_prompt).then(|| SocketWatch::new(reader, began_at)),
            last_sockets: None,
            may_have_sessions: false,
            pause: None,
            containers: Containers::default(),
            repacks: Vec::new(),
            is_empty: false,
        }
    }

    /// For when the lock is free. A script that we have stopped cannot end its own tunnel.
    pub fn finish(self) {
        if self.processes.known().is_some() {
            self.processes.spared.end_tunnel();
        }
    }

    /// Returns when to call it and [`Self::poll`] again.
    pub fn keep(&mut self, keep: Keep, until: Option<Moment>) -> Option<Moment> {
        let signals_due = match (keep, &mut self.pause) {
            (Keep::Paused { spares_replication }, Some(pause)) => {
                pause.repeat(&mut self.processes, spares_replication, until);
                Some(pause.due())
            }
            (Keep::Running, _) => {
                self.processes.stopped.resume();
                self.processes.stopped.due()
            }
            _ => None,
        };
        let sockets_due = self.sockets.as_ref().and_then(SocketWatch::starts_at);
        [signals_due, sockets_due, self.containers.due()]
            .into_iter()
            .flatten()
            .min()
    }

    /// What has happened to the job since the last call.
    pub fn poll(&mut self, until: Option<Moment>) -> Vec<Event> {
        if let Some(sockets) = &mut self.sockets {
            sockets.start_if_due();
        }
        let mut events = Vec::new();
        let has_emptied = !self.is_empty && self.processes.is_empty(until);
        if let Top::Command(command) = &mut self.processes.top {
            events.extend(command.status.take().map(Event::CommandExited));
        }
        if has_emptied {
            self.is_empty = true;
            events.push(Event::TreeEmpty);
        }
        self.repacks.retain(|it| it.process.is_running());
        if self.containers.poll() {
            events.push(Event::LostTrackOfContainer);
        }
        // An ordinary run has no process left, and no pglock under it.
        if !self.is_empty || self.processes.known().is_some() || self.containers.exist() {
            self.containers.ask_others_about(self.processes.covered());
        }
        events
    }

    /// Names the first step, and counts the others. It is empty if there are none.
    pub fn steps(&mut self, until: Option<Moment>) -> String {
        let steps = self.processes.steps(until);
        let Some(Process { pid, .. }) = steps.first().copied() else {
            return String::new();
        };
        let name = sys::process_name(pid).unwrap_or("a process".into());
        match steps.len() - 1 {
            0 => format!("{name} (pid {pid})"),
            others => format!("{name} (pid {pid}) with {others} more"),
        }
    }

    /// A signal may close the job's sockets, so they are read first. The job is frozen meanwhile,
    /// or it could open another before the signal arrives.
    fn read_sockets(&mut self, until: Moment) {
        if let Some(sockets) = &mut self.sockets {
            sockets.read_now(until);
        }
    }

    /// Passes a signal on to the command alone.
    pub fn forward(&mut self, signal: i32) {
        let Some(command) = self.processes.command() else {
            return;
        };
        match signal {
            SIGCONT => self.processes.stopped.adopt(&[Process::find(command)]),
            SIGTERM => sys::kill(command, Program::of(command).stop_signal(self.stop_signal)),
            _ => sys::kill(command, signal),
        }
    }

    /// `deadline` is the next that the monitor has to meet. Returns the sockets of a pg_repack that
    /// got the signal.
    pub fn ask_to_end(&mut self, signal: i32, deadline: Option<Moment>) -> Option<JobSockets> {
        let command = self.processes.command()?;
        self.forward(SIGSTOP);
        self.read_sockets(Moment::after(READ_BEFORE_SIGNAL).capped(deadline));
        let job = self.processes.list(deadline);
        self.containers.search(&job);
        let repack = self.sockets_of(is_repack(command).then_some(command));
        let client = self.containers.in_place_of(command, &job, signal);
        let recipient = client.unwrap_or(command);
        match self.containers.command_of(recipient) {
            None => {
                self.containers.expose();
                self.forward(signal);
            }
            Some(DockerCommand::OnlyAttaches) => {}
            Some(_) => self.containers.signal(recipient, signal, self.stop_signal),
        }
        self.forward(SIGCONT);
        repack
    }

    /// Returns how long the processes took to freeze.
    pub fn freeze(&mut self, read_timeout: Duration, until: Option<Moment>) -> Duration {
        let began = Moment::now();
        let frozen = self.processes.freeze(Purpose::Stop, until);
        let took = began.elapsed();
        self.containers.search(&frozen);
        self.read_sockets(Moment::after(read_timeout).capped(until));
        took
    }

    pub fn signal_clients(&mut self) {
        let proxies = self.containers.signal_proxies(self.stop_signal);
        self.processes.stopped.let_run(proxies);
    }

    /// Returns the sockets of any pg_repack that got the signal.
    pub fn signal_tree(&mut self) -> Option<JobSockets> {
        self.containers.signal_proxies(self.stop_signal);
        let mut frozen = self.processes.known().unwrap_or_default().to_vec();
        frozen.retain(|process| process.is_running());
        self.repacks = Repack::all_in(&frozen);
        // After an INT, bash goes on unless its command has died of it.
        let wraps_repack = |pid| {
            self.stop_signal == SIGTERM && self.repacks.iter().any(|it| it.wrappers.include(pid))
        };
        let is_left = |pid| {
            self.containers.command_of(pid).is_some()
                || self.containers.would_repeat_signal(pid)
                || wraps_repack(pid)
        };
        let signal_for =
            |pid| (!is_left(pid)).then(|| Program::of(pid).stop_signal(self.stop_signal));
        self.processes.signal(&frozen, self.stop_signal, signal_for);
        if frozen.iter().any(|it| !is_left(it.pid)) {
            self.containers.expose();
        }
        self.sockets_of(self.repacks.iter().map(|it| it.process.pid))
    }

    /// A nested pglock counts as a Docker client, since it keeps its own key for the container too.
    pub fn kill(&mut self, spares_clients: bool) -> Event {
        let frozen = self.processes.freeze(Purpose::Kill, None);
        self.containers.search(&frozen);
        let is_client = |pid| {
            self.containers.command_of(pid).is_some()
                || (self.containers.concern_nested_pglocks() && is_holding_monitor(pid))
        };
        let clients = frozen.iter().any(|it| is_client(it.pid));
        let others = frozen.iter().any(|it| !is_client(it.pid));
        let signal_for = |pid| (!spares_clients || !is_client(pid)).then_some(SIGKILL);
        self.processes.signal(&frozen, SIGKILL, signal_for);
        if others {
            self.containers.expose();
        }
        Event::Killed { clients, others }
    }

    fn sockets_of(&self, pids: impl IntoIterator<Item = Pid>) -> Option<JobSockets> {
        let mut inodes = Vec::new();
        for pid in pids {
            inodes.extend(sys::process_sockets(pid).unwrap_or_default());
        }
        if inodes.is_empty() {
            return None;
        }
        let mut sockets = self.sockets.as_ref()?.so_far();
        sockets.sockets.retain(|it| inodes.contains(&it.inode));
        Some(sockets)
    }

    /// What the sessions of a command can be found by while its steps go on, unless it can have none.
    pub fn commands_sockets(&mut self, end: JobEnd) -> Option<Arc<JobSockets>> {
        let sockets = JobSockets {
            end,
            has_daemons: true,
            ..self.sockets.as_ref()?.so_far()
        };
        self.may_have_sessions = sockets.may_have_sessions(self.is_tagged);
        self.may_have_sessions.then(|| Arc::new(sockets))
    }

    /// The same for the whole job.
    pub fn final_sockets(&mut self, end: JobEnd, awaits_steps: bool) -> Option<Arc<JobSockets>> {
        let mut of_steps = Vec::new();
        if awaits_steps {
            for step in self.processes.steps(None) {
                of_steps.extend(sys::process_sockets(step.pid).unwrap_or_default());
            }
        }
        let sockets = self.last_sockets.get_or_insert_with(|| JobSockets {
            has_daemons: !self.is_empty,
            ..self
                .sockets
                .take()
                .map_or_else(JobSockets::none, |it| it.so_far())
        });
        sockets.end = end;
        for socket in &mut sockets.sockets {
            socket.is_of_step = of_steps.contains(&socket.inode);
        }
        self.may_have_sessions |= sockets.may_have_sessions(self.is_tagged);
        self.may_have_sessions.then(|| Arc::new(sockets.clone()))
    }
}
