//! Making up a schedule: the contenders with their options, and the faults.

use std::rc::Rc;
use std::time::Duration;

use libc::{SIGHUP, SIGINT, SIGTERM, SIGUSR1};

use super::system::ModelSystem;
use super::world::ScheduleKind::{
    Mixed, NewRecord, NoRevocation, Once, Record, Revocation, ShortOutage, Surviving,
};
use super::world::{Contender, Fault, Happening, Job, LAST_CALL, OUTAGE, World, millis};
use crate::invocation::{Invocation, Nesting, RunId};
use crate::job::signals::Origin;
use crate::key::set::Sharing;
use crate::key::spec::KeySpec;
use crate::lease::Lease;
use crate::list::identity;
use crate::options::{self, JobOptions, LockOptions, Scheduled};
use crate::supervisor::lock_handle::LockHandle;
use crate::time::{Moment, WaitPolicy};

/// Faults and arrivals happen before this.
const ACTIVE_MILLIS: u64 = 12_000;

/// The invocation of a pglock with this process id.
pub fn any_invocation(options: LockOptions, pid: usize) -> Invocation {
    let run = RunId((pid as u128) << 104);
    let application = identity::application("job", "host", pid as u32, None, &run.mark());
    Invocation {
        options,
        location: String::new(),
        application,
        program: "job".into(),
        pid: pid as u32,
        run,
        warns: false,
        nesting: Nesting {
            is_likely: false,
            may_appear: false,
        },
    }
}

/// The options that a schedule's contenders may have. Leaving some out of each schedule makes the
/// rest meet more often.
#[derive(Clone, Copy)]
struct Mix {
    shared: bool,
    slots: bool,
    two_keys: bool,
    pooled: bool,
    server_queue: bool,
    /// `-n`, `-w` and `--leader`.
    other_waits: bool,
}

impl World {
    pub fn fill(&mut self) {
        let mix = Mix {
            shared: self.one_in(2),
            slots: self.one_in(4),
            two_keys: self.one_in(3),
            pooled: self.one_in(3),
            server_queue: self.one_in(2),
            other_waits: self.one_in(2),
        };
        let last_arrival = if self.kind == Revocation || self.one_in(2) {
            1500
        } else {
            ACTIVE_MILLIS / 2
        };
        // Shared holders with an exclusive waiter blocked behind them seldom come about by chance.
        let has_blocked_writer = self.kind == ShortOutage && !mix.two_keys && self.one_in(4);
        // Nor do several shared winners that wait out one exclusive run.
        let has_one_writer = self.kind == Record && self.one_in(3);
        let count = self.random.usize(2..=4);
        for who in 0..count {
            let is_writer = has_one_writer && who == 0;
            let arrival = self.any_time(if is_writer { 0 } else { last_arrival });
            let mut options = self.any_options(arrival, mix);
            if has_blocked_writer {
                options.server_queue = who == count - 1;
                options.sharing = if options.server_queue {
                    Sharing::Exclusive
                } else {
                    Sharing::Shared
                };
            }
            if has_one_writer {
                options.sharing = if is_writer {
                    Sharing::Exclusive
                } else {
                    Sharing::Shared
                };
            }
            if self.kind == Once && !self.one_in(6) {
                self.add_id(&mut options);
            }
            let contender = self.any_contender(any_invocation(options, who), mix);
            self.contenders.push(contender);
            self.schedule(arrival, Happening::Arrive(who));
            self.schedule(LAST_CALL, Happening::Signal(who, SIGTERM, Origin::Process));
        }
        if matches!(self.kind, Record | Once) {
            self.make_record(1_000_000);
        } else if self.kind == NewRecord {
            let time = self.any_time(2 * ACTIVE_MILLIS);
            self.schedule(time, Happening::MakeRecord);
        }
        if self.kind == ShortOutage {
            // The others get theirs when a job starts.
            if self.one_in(3) {
                let time = self.any_time(ACTIVE_MILLIS);
                let who = self.random.usize(..self.contenders.len());
                self.add_short_outage(time, who);
            }
            return;
        }
        let most_faults = if self.one_in(2) { 5 } else { 0 };
        for _ in 0..self.random.usize(..=most_faults) {
            let (time, happening) = (self.any_time(ACTIVE_MILLIS), self.any_happening());
            self.schedule(time, happening);
            // Faults in quick succession reach the states that last only a moment.
            if self.one_in(2) {
                let (pause, second) = (self.any_time(300), self.any_happening());
                self.schedule(time + pause, second);
            }
        }
    }

    fn add_short_outage(&mut self, time: Duration, who: usize) {
        self.has_short_outage = true;
        // A waiter in the server's queue is ahead of a holder that reclaims.
        if !self.database.queue.is_empty() && self.one_in(2) {
            return self.schedule(time / 10, Happening::Strike(Fault::Terminate(who)));
        }
        if !self.one_in(3) {
            let happening = self.any_happening_to(who);
            return self.schedule(time, happening);
        }
        // Another program is waiting for the key as the outage begins.
        let span = self.any_time(1400);
        let fault = if self.one_in(2) {
            Fault::Silence(who, span)
        } else {
            Fault::Stall(who, OUTAGE * 19 / 20)
        };
        self.schedule(time, Happening::Strike(Fault::BlockedClient));
        self.schedule(time + millis(100), Happening::Strike(fault));
    }

    fn sometimes(&mut self, most_millis: u64) -> Option<Duration> {
        self.one_in(4).then(|| self.any_time(most_millis))
    }

    fn any_contender(&mut self, invocation: Invocation, mix: Mix) -> Contender {
        let zero = Moment(Duration::ZERO);
        Contender {
            invocation: Rc::new(invocation),
            job_options: JobOptions {
                min_hold: self.sometimes(3000).unwrap_or_default(),
                wait_all: self.one_in(2),
                max_runtime: self.sometimes(4000),
                stop_signal: self.one_in(4).then_some(SIGINT),
            },
            is_at_terminal: self.one_in(2),
            is_pooled: mix.pooled && self.one_in(2),
            login_time: if self.one_in(2) {
                self.any_time(500)
            } else {
                Duration::ZERO
            },
            silent_until: zero,
            arrived_at: zero,
            machine: None,
            has_ended: false,
            has_succeeded: false,
            timer: None,
            lock: LockHandle::new(ModelSystem::default()),
            nested: None,
            job: Job::default(),
            was_asked_to_end: false,
            parent_busy_until: zero,
        }
    }

    fn any_options(&mut self, arrival: Duration, mix: Mix) -> LockOptions {
        let survives = match self.kind {
            Surviving | ShortOutage => true,
            Revocation => false,
            NoRevocation | Mixed | Record | Once => self.one_in(2),
            NewRecord => !self.one_in(4),
        };
        let kill_after = self.any_time(1000);
        let lease = if survives {
            Lease::surviving(
                OUTAGE,
                self.one_in(2).then_some(5 * OUTAGE),
                None,
                Some(kill_after),
            )
        } else {
            Lease::new(Some(2 * OUTAGE), None, Some(kill_after + millis(400)))
        };
        let wait = match self.random.u8(..6) {
            _ if !mix.other_waits => WaitPolicy::Forever,
            0 => WaitPolicy::NoWait,
            1 => WaitPolicy::Until(Moment(arrival + self.any_time(8000))),
            2 => WaitPolicy::Leader,
            _ => WaitPolicy::Forever,
        };
        let sharing = match self.random.u8(..6) {
            0..3 if mix.shared => Sharing::Shared,
            1..5 if mix.slots => Sharing::Slots(2),
            _ => Sharing::Exclusive,
        };
        let choices: [&[&str]; 4] = [&["1"], &["2"], &["1", "2"], &["2", "1"]];
        let keys = choices[if mix.two_keys {
            self.random.usize(..4)
        } else {
            0
        }];
        // The command line refuses the others.
        let may_block = sharing != Sharing::Slots(2) && !(survives && keys.len() > 1);
        LockOptions {
            keys: keys
                .iter()
                .map(|key| KeySpec::parse(key).unwrap())
                .collect(),
            sharing,
            wait,
            connect_until: None,
            busy_status: None,
            lease: lease.unwrap(),
            lock_delay: self.sometimes(500).unwrap_or_default(),
            message: None,
            xact: false,
            server_queue: may_block && mix.server_queue && self.one_in(2),
            fence: false,
            tag_sessions: false,
            no_record: false,
            once: None,
        }
    }

    /// It takes away the options that the command line refuses beside an ID.
    fn add_id(&mut self, options: &mut LockOptions) {
        options.sharing = Sharing::Exclusive;
        if options.wait == WaitPolicy::Leader {
            options.wait = WaitPolicy::Forever;
        }
        let retry = self.one_in(3);
        let takes_over_until = (retry && self.one_in(2))
            .then(|| Moment(Duration::from_secs(40)).capped(options.wait.deadline()));
        options.once = Some(options::Once {
            id: String::new(),
            schedule: self.one_in(2).then(|| Scheduled {
                begins_at: Moment(Duration::ZERO),
                previous_id: String::new(),
                takes_over_until,
            }),
            retry,
        });
    }

    fn any_happening(&mut self) -> Happening {
        let who = self.random.usize(..self.contenders.len());
        self.any_happening_to(who)
    }

    fn any_happening_to(&mut self, who: usize) -> Happening {
        let kind = self.kind;
        // A slow login is part of the outage.
        let span = self.any_time(if kind == ShortOutage { 1400 } else { 7000 });
        loop {
            let fault = match self.random.u8(..17) {
                0..3 if kind != Revocation => Fault::Silence(who, span),
                3 if kind != Revocation => Fault::Forget(who),
                4..7 if kind != NoRevocation => Fault::Terminate(who),
                7 if kind != NoRevocation => Fault::Restart(span),
                8 if kind != NoRevocation && kind != Revocation => Fault::HungPrimary(span / 2),
                9 if kind != ShortOutage => Fault::BlockedClient,
                10 => Fault::StepClock(self.random.i64(-100_000..100_000)),
                0..11 => continue,
                _ if kind == ShortOutage => continue,
                11 => return Happening::KillParent(who),
                12 => return Happening::Signal(who, SIGINT, Origin::Terminal),
                13 => return Happening::Signal(who, SIGHUP, Origin::Process),
                14 => return Happening::Signal(who, SIGUSR1, Origin::Process),
                _ => return Happening::Signal(who, SIGTERM, Origin::Process),
            };
            return Happening::Strike(fault);
        }
    }

    fn has_any_fault(&self) -> bool {
        matches!(self.kind, Surviving | Mixed | Record | NewRecord | Once)
    }

    /// Random faults seldom strike a job that has others waiting behind it.
    pub fn aim_at_job(&mut self, who: usize) {
        if self.now.0 > millis(2 * ACTIVE_MILLIS) {
            return;
        }
        let silences = self
            .contenders
            .iter()
            .map(|other| other.silent_until.since(self.now));
        let longest_silence = silences.max().unwrap_or_default();
        let time = self.any_time(3000);
        match self.random.u8(..4) {
            0..3 if self.kind == ShortOutage && !self.has_short_outage => {
                self.add_short_outage(time, who);
            }
            0..3 if self.has_any_fault() && !longest_silence.is_zero() => {
                self.revoke_and_cut_off(longest_silence.saturating_sub(millis(100)), who);
            }
            0 if self.has_any_fault() => self.revoke_and_cut_off(time, who),
            1 if self.has_any_fault() => {
                self.schedule(time, Happening::Strike(Fault::Silence(who, 3 * OUTAGE)))
            }
            0 if self.kind == Revocation => {
                self.schedule(time, Happening::Strike(Fault::Terminate(who)))
            }
            1 if self.kind == Revocation => self.schedule(time, Happening::TerminateHolders),
            2 if self.kind == Revocation => {
                let span = self.any_time(200);
                self.schedule(time, Happening::Strike(Fault::Restart(span)));
            }
            _ => {}
        }
    }

    /// Nor do they strike a delay while the job that it protects is still running.
    pub fn aim_at_delay(&mut self, who: usize, delay: Duration) {
        if self.kind == ShortOutage || !self.contenders.iter().any(|other| other.job.is_alive()) {
            return;
        }
        let time = self.any_time(delay.as_millis() as u64 / 2);
        match self.random.u8(..4) {
            0 if self.has_any_fault() => self.revoke_and_cut_off(time, who),
            1 => self.schedule(time, Happening::Signal(who, SIGTERM, Origin::Process)),
            // The other winners of a shared key go on waiting.
            2 if self.kind == Record
                && self.contenders[who].options().sharing == Sharing::Shared =>
            {
                self.schedule(delay / 2, Happening::Signal(who, SIGTERM, Origin::Process));
            }
            _ if self.kind == NewRecord => self.schedule(time, Happening::MakeRecord),
            _ => {}
        }
    }

    /// Nor a waiter just as it is named.
    pub fn aim_at_hand_over(&mut self, next: usize) {
        if let Some(who) = self.database.sessions[next].owner
            && self.has_any_fault()
            && self.one_in(2)
        {
            let span = 3 * OUTAGE + self.any_time(3000);
            self.strike(Fault::Silence(who, span));
        }
    }

    fn revoke_and_cut_off(&mut self, time: Duration, who: usize) {
        // The longer silence ends when the next job has started, and our SQL is still looked for.
        let span = if self.one_in(2) {
            OUTAGE / 2 + self.any_time(4000)
        } else {
            2 * OUTAGE + self.any_time(2500)
        };
        self.schedule(time, Happening::Strike(Fault::Silence(who, span)));
        self.schedule(time, Happening::Strike(Fault::Terminate(who)));
    }
}
