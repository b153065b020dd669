//! The job as the monitor handles it: a command's tree, or the script that `--hold` follows.

use std::collections::HashSet;
use std::env;
use std::process::ExitStatus;
use std::sync::Arc;
use std::time::Duration;

use libc::{SIGCONT, SIGSTOP};
use nix::unistd::{Pid, setpgid, setsid};

use super::containers::Containers;
use super::plan::{CommandLine, Plan};
use super::shutdown_watch::ShutdownWatch;
use crate::backend::redial::Login;
use crate::invocation::Invocation;
use crate::job::command::{CommandTree, ProcessGroupPolicy};
use crate::job::dead_man_switch::DeadManSwitch;
use crate::job::signals::Inherited;
use crate::job::spared::Spared;
use crate::job::stopped::{Pause, Stopped};
use crate::job::tree::{Children, StopSignal, Tree};
use crate::nest::info::LockInfo;
use crate::outcome::Failure;
use crate::report::{self, systemd};
use crate::script::follow::{self, Script, Stderr};
use crate::script::tree::ScriptTree;
use crate::sessions::evidence::JobEnd;
use crate::sessions::sockets::found::DeadSockets;
use crate::sessions::sockets::reader::{Reader, Root};
use crate::sessions::sockets::watch::SocketWatch;
use crate::sessions::tag::nested_tags;
use crate::sys::Variable;
use crate::time::{Moment, WaitPolicy};

/// How long a frozen job may wait for its sockets to be read, which usually takes a millisecond.
pub const READ_BEFORE_SIGNAL: Duration = Duration::from_secs(2);
const READ_BEFORE_KILL: Duration = Duration::from_millis(100);

pub struct JobHandle<'a> {
    processes: Processes<'a>,
    pub sockets: Option<SocketWatch>,
    /// What that had seen when the job ended.
    last_sockets: Option<DeadSockets>,
    /// The stop signal of a job that is still frozen, and how much of the lease it takes to send
    /// it.
    unsent: Option<(StopSignal, Duration)>,
    pause: Option<Pause>,
    shutdown_watch: Option<ShutdownWatch>,
    spared: Spared,
    /// Every CONT goes through this, since another pglock may have paused the same processes.
    stopped: Stopped,
    /// The nested pglocks that are connected. Under `--hold` they need not descend from the script.
    pub nested: Vec<Pid>,
    containers: Containers,
    is_empty: bool,
    is_stopping: bool,
    was_killed: bool,
}

enum Processes<'a> {
    Command(CommandTree),
    /// The tree is read only once it has to be stopped.
    Script {
        script: &'a Script,
        stderr: Stderr,
        tree: Option<ScriptTree>,
    },
}

/// What has happened to the job since the last poll.
pub struct Changes {
    pub exited: Option<ExitStatus>,
    pub emptied: bool,
}

/// The variables that tell a command about its lock, and those of systemd's that name `pglock`.
pub fn variables(
    info: &LockInfo,
    tag: Option<String>,
    invocation: &Invocation,
) -> Vec<(&'static str, Variable)> {
    let set = |value: Option<String>| value.map_or(Variable::Unset, Variable::Text);
    let mut variables = vec![
        ("PGLOCK_KEY", Variable::Text(info.keys[0].key.to_string())),
        (
            "PGLOCK_BACKEND_PID",
            Variable::Text(info.keys[0].backend.to_string()),
        ),
        (
            "PGLOCK_SLOT",
            set(info.slot.map(|(_, slot)| slot.to_string())),
        ),
        (
            "PGLOCK_TOKEN",
            set(info.token.map(|token| token.to_string())),
        ),
    ];
    if let Some(once) = &invocation.options.once {
        variables.push(("PGLOCK_ONCE", Variable::Text(once.id.clone())));
    }
    if let Some(tag) = tag {
        let tags = nested_tags(&env::var("PGLOCK_TAG").unwrap_or_default(), &tag);
        variables
            .extend(["PGAPPNAME", "PGLOCK_TAG"].map(|name| (name, Variable::Text(tags.clone()))));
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

impl<'a> JobHandle<'a> {
    pub fn spawn(
        plan: &Plan,
        command: &CommandLine,
        variables: Vec<(&'static str, Variable)>,
        group: ProcessGroupPolicy,
        inherited: &Inherited,
        switch: &DeadManSwitch,
    ) -> Result<Self, Failure> {
        let program = command.argv[0].display();
        let job = CommandTree::spawn(&command.argv, variables, group, inherited, switch);
        leave_callers_group(plan.invocation.options.wait);
        let job = job.map_err(|error| {
            let (failure, message) = command.explain(&error);
            failed(failure, message)
        })?;
        report::step(format_args!("started {program}"));
        Ok(Self::new(Processes::Command(job)))
    }

    pub fn follow(script: &'a Script, switch: &DeadManSwitch) -> Result<Self, Failure> {
        let stderr = follow::detach().map_err(|error| {
            failed(
                Failure::Internal,
                format!("cannot detach from the script: {error}"),
            )
        })?;
        switch.aim_at((!script.interactive).then_some(script.process.pid));
        Ok(Self::new(Processes::Script {
            script,
            stderr,
            tree: None,
        }))
    }

    fn new(processes: Processes<'a>) -> Self {
        Self {
            processes,
            sockets: None,
            last_sockets: None,
            unsent: None,
            pause: None,
            shutdown_watch: None,
            spared: Spared::default(),
            stopped: Stopped::default(),
            nested: Vec::new(),
            containers: Containers::default(),
            is_empty: false,
            is_stopping: false,
            was_killed: false,
        }
    }

    pub fn watch_sockets(&mut self, ports: Vec<u16>, began_at: Moment) {
        let root = match &self.processes {
            Processes::Command(_) => Some(Root::Children {
                unrelated: Vec::new(),
            }),
            Processes::Script { script, .. } => script.socket_root(),
        };
        let reader = root.map(|root| Reader::new(root, self.spared, ports));
        self.sockets = reader.map(|reader| SocketWatch::new(reader, began_at));
    }

    pub fn spare(&mut self, spared: Spared) {
        self.spared = spared;
        match &mut self.processes {
            Processes::Command(job) => job.spared = spared,
            Processes::Script {
                tree: Some(tree), ..
            } => tree.spared = spared,
            Processes::Script { tree: None, .. } => {}
        }
    }

    /// For when the lock is free. A script that we have stopped cannot end its own tunnel.
    pub fn finish(self) {
        if let Processes::Script { tree: Some(_), .. } = self.processes {
            self.spared.end_tunnel();
        }
    }

    pub fn poll(&mut self, kill_deadline: Option<Moment>) -> Changes {
        let until = if self.was_killed { None } else { kill_deadline };
        match &self.pause {
            Some(pause) if pause.may_repeat() => self.keep_paused(until),
            Some(_) => {}
            None => self.continue_unless_paused(kill_deadline),
        }
        let (is_empty, exited) = match &mut self.processes {
            _ if self.is_empty => (true, None),
            Processes::Command(job) => (job.is_empty(until), job.take_status()),
            Processes::Script { tree, .. } => {
                (tree.as_mut().is_some_and(|it| it.is_empty(until)), None)
            }
        };
        if (self.is_stopping || self.containers.exist()) && self.containers.may_scan() {
            self.find_containers(kill_deadline);
        }
        let emptied = is_empty && !self.is_empty;
        self.is_empty = is_empty;
        Changes { exited, emptied }
    }

    /// Whether the job had a Docker client when we last looked. We look only before a signal, and
    /// from then on while it matters.
    pub fn has_containers(&self) -> bool {
        self.containers.exist()
    }

    fn find_containers(&mut self, until: Option<Moment>) {
        let (covered, spared) = (self.covered(), self.spared);
        self.containers.scan(|| match &self.processes {
            _ if self.was_killed => Vec::new(),
            Processes::Script {
                tree: Some(tree), ..
            } => tree.running_pids().collect(),
            _ => Children::without(spared).descendants(covered, until),
        });
    }

    /// When [`Self::poll`] has something to do.
    pub fn due(&self) -> Option<Moment> {
        let signals = match &self.pause {
            Some(pause) => Some(pause.due()),
            None => self.stopped.due(),
        };
        signals
            .into_iter()
            .chain(self.sockets.as_ref().and_then(SocketWatch::starts_at))
            .chain(self.containers.due())
            .min()
    }

    pub fn pause(&mut self, login: &Arc<Login>, server_port: u16, until: Option<Moment>) {
        self.keep_paused(until);
        // Another pglock may have been quicker to stop some of them.
        let mut paused = Children::without(self.spared).descendants(self.covered(), until);
        paused.extend(Some(self.covered()).filter(|&pid| pid != Pid::this()));
        self.containers.scan(|| paused.clone());
        self.shutdown_watch = Some(ShutdownWatch::start(paused, login, server_port));
    }

    /// The process whose descendants are the job.
    fn covered(&self) -> Pid {
        match &self.processes {
            Processes::Command(_) => Pid::this(),
            Processes::Script { script, .. } => script.process.pid,
        }
    }

    fn keep_paused(&mut self, until: Option<Moment>) {
        let awaited = self.shutdown_watch.as_ref().map(ShutdownWatch::awaited);
        self.stopped.let_run(awaited.unwrap_or_default());
        let covered = self.covered();
        let pause = self.pause.get_or_insert_with(|| Pause::new(covered));
        pause.enforce(|| match &mut self.processes {
            Processes::Command(job) => job.pause(&mut self.stopped, until),
            Processes::Script { script, tree, .. } => {
                let mut others = self.nested.clone();
                others.extend(tree.iter().flat_map(ScriptTree::running_pids));
                script.pause(&others, self.spared, &mut self.stopped, until);
            }
        });
    }

    pub fn resume(&mut self, kill_deadline: Option<Moment>) {
        self.pause = None;
        self.shutdown_watch = None;
        self.stopped.let_run(HashSet::new());
        self.continue_unless_paused(kill_deadline);
    }

    /// A signal may close the job's sockets, so they are read first. The job is frozen meanwhile,
    /// or it could open another before the signal arrives.
    fn read_sockets(&mut self, until: Moment) {
        if let Some(sockets) = &mut self.sockets {
            sockets.read_now(until);
        }
    }

    pub fn forward(&mut self, signal: i32, stop_signal: StopSignal) {
        let Processes::Command(job) = &self.processes else {
            return;
        };
        if signal == SIGCONT {
            self.stopped
                .adopt(job.command().into_iter().collect(), None);
            self.stopped.resume();
        } else {
            job.forward(signal, stop_signal);
        }
    }

    /// `deadline` is the next that the monitor has to meet.
    pub fn ask_to_end(&mut self, signal: i32, stop_signal: StopSignal, deadline: Option<Moment>) {
        self.forward(SIGSTOP, stop_signal);
        self.read_sockets(Moment::after(READ_BEFORE_SIGNAL).capped(deadline));
        let pids = Children::without(self.spared).descendants(self.covered(), deadline);
        self.containers.scan(|| pids.clone());
        match &self.processes {
            Processes::Command(job) if self.containers.exist() => {
                if let Some(command) = job.command() {
                    let signal = stop_signal.in_place_of(signal, command);
                    self.containers.ask_to_end(command, signal);
                }
            }
            _ => self.forward(signal, stop_signal),
        }
        self.forward(SIGCONT, stop_signal);
    }

    pub fn stop(&mut self, signal: StopSignal, kill_deadline: Option<Moment>) {
        let began = Moment::now();
        // The script's parent must not take the freeze for Ctrl-Z either.
        if let Processes::Script { script, .. } = &self.processes {
            script.pause(&[], self.spared, &mut self.stopped, kill_deadline);
        }
        self.tree().freeze(kill_deadline);
        self.unsent = Some((signal, 3 * began.elapsed()));
        self.is_stopping = true;
        self.read_sockets(Moment::after(READ_BEFORE_SIGNAL).capped(kill_deadline));
        self.continue_unless_paused(kill_deadline);
    }

    /// Sends the stop signal if it is still owed, and continues what we have stopped.
    ///
    /// Waking a big job and freezing it again takes longer than the first freeze did. If the lease
    /// leaves no time for that, the job stays frozen until a heartbeat is answered or KILL is due.
    fn continue_unless_paused(&mut self, kill_deadline: Option<Moment>) {
        if self.pause.is_some() {
            return;
        }
        let has_time = |(_, needed): &mut (StopSignal, Duration)| {
            kill_deadline.is_none_or(|deadline| deadline.remaining() > *needed)
        };
        if let Some((signal, _)) = self.unsent.take_if(has_time) {
            let frozen = self.tree().frozen();
            self.containers.scan(|| frozen.clone());
            if self.containers.exist() {
                self.containers.stop(&frozen, |pid| signal.for_process(pid));
            } else {
                self.tree().stop(signal);
            }
            let (pids, group) = self.tree().take_frozen();
            self.stopped.adopt(pids, group);
        }
        if self.unsent.is_none() {
            self.stopped.resume();
        }
    }

    pub fn kill(&mut self, kill_deadline: Option<Moment>) {
        let is_first = !self.was_killed;
        self.was_killed = true;
        let until = Moment::after(READ_BEFORE_KILL).capped(kill_deadline);
        if self.unsent.take().is_none() && is_first && !until.has_passed() {
            self.tree().freeze(Some(until));
            self.read_sockets(until);
        }
        self.tree().kill();
    }

    fn tree(&mut self) -> &mut dyn Tree {
        match &mut self.processes {
            Processes::Command(job) => job,
            // A paused process leaves the script's tree if its parent is killed.
            Processes::Script { script, tree, .. } => tree.get_or_insert_with(|| {
                script.tree(
                    self.spared,
                    self.nested
                        .iter()
                        .copied()
                        .chain(self.stopped.running_pids()),
                )
            }),
        }
    }

    /// What the job's sessions can be found by, unless it can have none.
    pub fn dead_sockets(&mut self, end: JobEnd, is_tagged: bool) -> Option<Arc<DeadSockets>> {
        let sockets = self.last_sockets.get_or_insert_with(|| DeadSockets {
            has_daemons: !self.is_empty,
            ..self
                .sockets
                .as_mut()
                .map_or_else(DeadSockets::none, SocketWatch::finish)
        });
        sockets.end = end;
        sockets
            .may_have_sessions(is_tagged)
            .then(|| Arc::new(sockets.clone()))
    }

    /// Before a message: has it go where the script's do, while the script is there to ask.
    pub fn prepare_stderr(&self) {
        if let Processes::Script { script, stderr, .. } = &self.processes {
            script.borrow_stderr(*stderr);
        }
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

pub fn failed(failure: Failure, message: String) -> Failure {
    report::error(message);
    failure
}
