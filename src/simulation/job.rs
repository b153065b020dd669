//! A model of a job: a command, its descendants and its SQL, and what signals do to them.

use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;
use std::time::Duration;

use libc::{SIGCONT, SIGHUP, SIGINT, SIGKILL, SIGUSR1};

use super::world::{Happening, Job, ScheduleKind, World, millis};
use crate::job::signals::{Origin, Received, Recipient};
use crate::supervisor::machine::Event;
use crate::time::WaitPolicy;

/// The wait status of `exit 1`.
const FAILURE: i32 = 1 << 8;

impl World {
    pub fn start_job(&mut self, who: usize) {
        self.count("jobs");
        self.require(
            !self.contenders[who].was_asked_to_end,
            who,
            "started after a request to end",
        );
        let [has_descendants, is_stubborn, has_sql, crashes] =
            [2, 2, 2, 8].map(|odds| self.one_in(odds));
        let contender = &mut self.contenders[who];
        let run = contender.job.run + 1;
        let lock = contender.lock.grant().map(|grant| grant.info.clone());
        contender.job = Job {
            run,
            started_at: self.now.0,
            slot: lock.as_ref().and_then(|lock| lock.slot),
            has_command: true,
            has_descendants,
            is_stubborn,
            has_sql,
            middle_lock: lock,
            ..Job::default()
        };
        let survives = contender.options().lease.survive.is_some();
        let key_count = contender.options().keys.len();
        if key_count > 1 {
            self.count("jobs under two keys");
        }
        self.judge_start(who);
        self.judge_id(who);
        self.aim_at_job(who);
        let [nesting, first, second] = [5000, 9000, 9000].map(|most| self.any_time(most));
        if survives {
            self.schedule(nesting, Happening::Nest(who, run));
        }
        let status = match (crashes, self.one_in(4)) {
            (true, _) => SIGKILL,
            (false, true) => FAILURE,
            (false, false) => 0,
        };
        self.schedule(first, Happening::CommandEnds(who, run, status));
        self.schedule(second, Happening::DescendantsEnd(who, run));
        // The moments around a start are where a Ctrl-C can be lost.
        if self.kind != ScheduleKind::ShortOutage && self.one_in(20) {
            let ctrl_c = Received {
                number: SIGINT,
                origin: Origin::Terminal,
            };
            self.relay(who, Event::Signal(ctrl_c, Recipient::Parent));
        }
    }

    /// A signal to the process that the caller sees.
    pub fn signal(&mut self, who: usize, number: i32, origin: Origin) {
        if origin == Origin::Terminal && self.contenders[who].is_at_terminal {
            self.signal_command(who, number);
        }
        self.relay(
            who,
            Event::Signal(Received { number, origin }, Recipient::Parent),
        );
    }

    /// Has the monitor hear of something that happens to the present job.
    pub fn deliver_after(&mut self, delay: Duration, who: usize, event: Event) {
        let run = self.contenders[who].job.run;
        self.schedule(delay, Happening::Deliver(who, run, event));
    }

    /// Has the parent pass an event on to the monitor.
    pub fn relay(&mut self, who: usize, event: Event) {
        let arrival = self.now + self.any_time(60);
        let contender = &mut self.contenders[who];
        contender.parent_busy_until = arrival.max(contender.parent_busy_until);
        let delay = contender.parent_busy_until.since(self.now);
        self.deliver_after(delay, who, event);
    }

    pub fn signal_command(&mut self, who: usize, signal: i32) {
        let job = &mut self.contenders[who].job;
        if !job.has_command || [SIGCONT, SIGUSR1].contains(&signal) {
            return;
        }
        job.interrupts += 1;
        let run = job.run;
        if !job.is_stubborn && signal != SIGHUP {
            // Some die of the signal, and some catch it and exit.
            let status = if self.one_in(2) { signal } else { 0 };
            let delay = self.any_time(40);
            self.schedule(delay, Happening::CommandEnds(who, run, status));
        }
    }

    /// Some jobs turn out to be big, and some to have a container, which no signal ends.
    pub fn freeze(&mut self, who: usize) {
        let (is_big, has_container) = (self.one_in(8), self.one_in(8));
        let took = self.any_time(if is_big { 300 } else { 1 });
        let lifetime = self.any_time(3000);
        let job = &mut self.contenders[who].job;
        if !job.is_stopping && has_container {
            job.has_container = true;
            let gone = Event::Containers {
                any: false,
                proxies: Vec::new(),
            };
            self.deliver_after(lifetime, who, gone);
        }
        self.contenders[who].job.is_stopping = true;
        self.deliver_after(Duration::ZERO, who, Event::Frozen(took));
    }

    pub fn end_tree(&mut self, who: usize, signal: i32, within_millis: u64) {
        let run = self.contenders[who].job.run;
        for happening in [
            Happening::CommandEnds(who, run, signal),
            Happening::DescendantsEnd(who, run),
        ] {
            let delay = millis(1) + self.any_time(within_millis);
            self.schedule(delay, happening);
        }
    }

    pub fn command_ends(&mut self, who: usize, run: u32, status: i32) {
        let contender = &mut self.contenders[who];
        let is_leader = contender.options().wait == WaitPolicy::Leader;
        let job = &mut contender.job;
        if job.run != run || !job.has_command {
            return self.feed(who, Vec::new());
        }
        if job.is_paused {
            job.put_off.push(Happening::CommandEnds(who, run, status));
            return self.feed(who, Vec::new());
        }
        // A leader's daemon takes HUP as a reload.
        let is_normal = [0, FAILURE].contains(&status)
            && (job.interrupts == 0 || is_leader && !contender.was_asked_to_end);
        job.has_command = false;
        job.has_failed = status == FAILURE;
        job.command_ended_at = self.now;
        job.has_sql &= !is_normal || status == FAILURE;
        job.may_leave_a_daemon = is_normal && !contender.job_options.wait_all;
        let mut events = vec![Event::CommandExited(ExitStatus::from_raw(status))];
        if !job.has_descendants {
            events.push(Event::TreeEmpty);
        }
        self.feed(who, events);
    }

    pub fn descendants_end(&mut self, who: usize, run: u32) {
        let job = &mut self.contenders[who].job;
        if job.run != run || !job.has_descendants {
            return self.feed(who, Vec::new());
        }
        if job.is_paused {
            job.put_off.push(Happening::DescendantsEnd(who, run));
            return self.feed(who, Vec::new());
        }
        job.has_descendants = false;
        let is_empty = !job.has_command;
        self.feed(who, Vec::from_iter(is_empty.then_some(Event::TreeEmpty)));
    }
}
