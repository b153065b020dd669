//! The state of one schedule, and what is due to happen in it.

use std::collections::BTreeMap;
use std::rc::Rc;
use std::time::Duration;

use fastrand::Rng;

use super::database::Database;
use super::system::{ModelSystem, ModelWorker};
use crate::invocation::Invocation;
use crate::job::signals::Origin;
use crate::key::Key;
use crate::nest::info::LockInfo;
use crate::options::{JobOptions, LockOptions};
use crate::supervisor::lock_handle::LockHandle;
use crate::supervisor::machine::{Event, Machine};
use crate::time::Moment;

/// KEY, and another for `--also`.
pub const KEYS: [Key; 2] = [Key::Single(1), Key::Single(2)];
pub const OUTAGE: Duration = Duration::from_secs(2);
/// Everybody is asked to end then.
pub const LAST_CALL: Duration = Duration::from_secs(100);

pub struct World {
    pub kind: ScheduleKind,
    pub random: Rng,
    pub now: Moment,
    pub agenda: BTreeMap<(Moment, usize), Happening>,
    /// It counts what has been scheduled.
    pub counter: usize,
    pub database: Database,
    pub contenders: Vec<Contender>,
    pub faults: Vec<(Moment, Fault)>,
    pub record_made_at: Option<Moment>,
    /// After that, the waiters take the key from a job that has ended in the usual way.
    pub has_passed_a_paused_job: bool,
    /// Whether the one fault of a `ShortOutage` has been scheduled.
    pub has_short_outage: bool,
    pub trace: Option<Vec<String>>,
    pub counts: BTreeMap<&'static str, u32>,
    pub violation: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ScheduleKind {
    /// Signals and silences.
    NoRevocation,
    /// Revocations of holders that hear of them, with default options.
    Revocation,
    /// Any fault, with `--survive` everywhere.
    Surviving,
    /// Any fault and any options.
    Mixed,
    /// The same with a record, and with one that is made meanwhile.
    Record,
    NewRecord,
    /// The same with a record, where most contenders have `--once` or `--once-per`.
    Once,
    /// One outage that is shorter than `--survive`. No job may be stopped.
    ShortOutage,
}

/// One pglock.
pub struct Contender {
    pub invocation: Rc<Invocation>,
    pub job_options: JobOptions,
    pub is_at_terminal: bool,
    /// It polls, with no place in line.
    pub is_pooled: bool,
    pub login_time: Duration,
    /// Its link carries nothing until then, and then catches up.
    pub silent_until: Moment,
    pub arrived_at: Moment,
    /// From its arrival to its end.
    pub machine: Option<Machine>,
    pub has_ended: bool,
    /// Whether its last job ended by itself, with 0.
    pub has_succeeded: bool,
    pub timer: Option<Moment>,
    pub lock: LockHandle<ModelSystem>,
    /// The worker of a pglock that its job runs.
    pub nested: Option<ModelWorker>,
    pub job: Job,
    pub was_asked_to_end: bool,
    /// The parent passes things on in order.
    pub parent_busy_until: Moment,
}

#[derive(Default)]
pub struct Job {
    /// It counts the contender's jobs.
    pub run: u32,
    pub started_at: Duration,
    pub slot: Option<(Key, u32)>,
    pub has_command: bool,
    pub has_descendants: bool,
    pub has_sql: bool,
    /// Whether its command ended with a status of its own that is not 0, and when.
    pub has_failed: bool,
    pub command_ended_at: Moment,
    pub has_container: bool,
    /// Whether it dies only of KILL.
    pub is_stubborn: bool,
    pub is_killed: bool,
    pub is_paused: bool,
    /// Whether it has been frozen for its stop signal, or is cleaning up.
    pub is_stopping: bool,
    /// Whether it was continued when the server could not be reached.
    pub was_out_of_reach: bool,
    /// What would have happened to it, had it not been paused.
    pub put_off: Vec<Happening>,
    /// Whether it ended in a way that lets its descendants and its SQL go on.
    pub may_leave_a_daemon: bool,
    pub interrupts: u32,
    /// How often it has been asked to end while it was paused.
    pub requests_in_pause: u32,
    /// The lock as a pglock in the middle of the job borrowed it, at the job's start.
    pub middle_lock: Option<LockInfo>,
}

/// A number is a contender's.
#[derive(Clone, Copy, Debug)]
pub enum Fault {
    Silence(usize, Duration),
    /// Its open connections go silent for this time, or for good. New ones work.
    Stall(usize, Duration),
    Forget(usize),
    Terminate(usize),
    Restart(Duration),
    /// A synchronous standby is promoted after this time.
    HungPrimary(Duration),
    /// Another program waits in `pg_advisory_lock`.
    BlockedClient,
    StepClock(i64),
}

/// The first number is a contender's, and a `u32` is that of the job to which it belongs.
#[derive(Clone, Debug)]
pub enum Happening {
    Arrive(usize),
    Timer(usize),
    Deliver(usize, u32, Event),
    CommandEnds(usize, u32, i32),
    DescendantsEnd(usize, u32),
    /// The job starts a pglock under another that it runs.
    Nest(usize, u32),
    Signal(usize, i32, Origin),
    KillParent(usize),
    WakeThreads(usize),
    /// With a session's number.
    IdleTimeout(usize),
    Close(usize),
    Strike(Fault),
    TerminateHolders,
    MakeRecord,
}

pub fn millis(count: u64) -> Duration {
    Duration::from_millis(count)
}

impl World {
    pub fn new(kind: ScheduleKind, seed: u64, with_trace: bool) -> Self {
        Self {
            kind,
            random: Rng::with_seed(seed),
            now: Moment(Duration::ZERO),
            agenda: BTreeMap::new(),
            counter: 0,
            database: Database::default(),
            contenders: Vec::new(),
            faults: Vec::new(),
            record_made_at: None,
            has_passed_a_paused_job: false,
            has_short_outage: false,
            trace: with_trace.then(Vec::new),
            counts: BTreeMap::new(),
            violation: None,
        }
    }

    pub fn any_time(&mut self, most_millis: u64) -> Duration {
        millis(self.random.u64(..=most_millis))
    }

    pub fn one_in(&mut self, odds: u8) -> bool {
        self.random.u8(..odds) == 0
    }

    pub fn schedule(&mut self, delay: Duration, happening: Happening) {
        self.counter += 1;
        self.agenda
            .insert((self.now + delay, self.counter), happening);
    }

    pub fn wake(&mut self, who: usize, delay: Duration) {
        self.schedule(delay, Happening::WakeThreads(who));
    }

    pub fn log(&mut self, line: impl FnOnce() -> String) {
        if let Some(trace) = &mut self.trace {
            trace.push(format!("{:6} {}", self.now.0.as_millis(), line()));
        }
    }

    pub fn count(&mut self, what: &'static str) {
        *self.counts.entry(what).or_default() += 1;
    }

    pub fn require(&mut self, holds: bool, who: usize, otherwise: &str) {
        if !holds {
            self.violation
                .get_or_insert_with(|| format!("contender {who} {otherwise}"));
        }
    }

    /// The time that a packet takes, in either direction.
    pub fn transit(&mut self, who: usize) -> Duration {
        self.contenders[who].silent_until.since(self.now) + millis(1) + self.any_time(10)
    }

    /// The server's clock, in milliseconds.
    pub fn server_time(&self) -> i64 {
        self.now.0.as_millis() as i64 + self.database.clock_offset
    }
}

impl Contender {
    pub fn options(&self) -> &LockOptions {
        &self.invocation.options
    }
}

impl Job {
    pub fn is_alive(&self) -> bool {
        self.has_command || self.has_descendants
    }

    pub fn is_running(&self) -> bool {
        // What a failed command leaves is never paused.
        let is_only_step = self.has_failed && self.may_leave_a_daemon;
        self.is_alive() && !self.is_paused && !self.is_killed && !is_only_step
    }
}

impl Fault {
    pub fn strikes(&self, contender: usize) -> bool {
        match *self {
            Self::Silence(who, _)
            | Self::Stall(who, _)
            | Self::Forget(who)
            | Self::Terminate(who) => who == contender,
            _ => true,
        }
    }

    pub fn revokes(&self) -> bool {
        matches!(
            self,
            Self::Terminate(_) | Self::Restart(_) | Self::HungPrimary(_)
        )
    }

    pub fn disturbs(&self) -> bool {
        self.revokes() || self.cuts_off()
    }

    pub fn cuts_off(&self) -> bool {
        matches!(
            self,
            Self::Silence(..) | Self::Stall(..) | Self::Forget(_) | Self::HungPrimary(_)
        )
    }
}
