//! What a signal does, in each state of the job.

use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;

use libc::{SIGCONT, SIGHUP, SIGINT, SIGKILL, SIGTERM};

use super::events::Action;
use super::state::{JobState, Machine};
use crate::job::signals::{
    COPY_WINDOW, IGNORED_BY_DEFAULT, Origin, Received, Recipient, TERMINATING,
};
use crate::notice::Notice;
use crate::options::JobKind;
use crate::outcome::Outcome;
use crate::time::Moment;

impl Machine {
    pub(super) fn on_signal(&mut self, now: Moment, signal: Received, recipient: Recipient) {
        if self.asks_to_end(signal) {
            self.end_waits_on_repeat(now, signal.number, recipient);
        }
        if self.is_duplicate(now, signal, recipient) {
            return;
        }
        if self.run.is_paused && self.asks_to_end(signal) {
            self.ask_paused_job_to_end(now, signal.number);
        }
        match self.job {
            JobState::Running { in_sync, .. } if self.policy.kind == JobKind::Command => {
                self.signal_command(now, signal, in_sync);
            }
            JobState::Running { .. }
            | JobState::Exited { .. }
            | JobState::AwaitingSteps { .. }
            | JobState::Stopping { .. }
            | JobState::EndingSessions(_) => {
                if self.asks_to_end(signal) {
                    self.shutdown.get_or_insert(signal.number);
                }
            }
            JobState::NotStarted | JobState::Gone => {
                if self.is_fatal(signal) {
                    self.shutdown.get_or_insert(signal.number);
                    self.hurry_release(now);
                }
            }
        }
    }

    /// The same signal twice ends the wait for the job's SQL, and for its container.
    fn end_waits_on_repeat(&mut self, now: Moment, signal: i32, recipient: Recipient) {
        let can_only_wait = match self.job {
            JobState::EndingSessions(wait) => wait.can_only_wait,
            _ => self.has_told(&Notice::WaitingForContainer) || self.run.is_paused,
        };
        let Some(patience) = self
            .requests_to_end
            .add(signal, recipient, now, can_only_wait)
        else {
            return;
        };
        let limit = match &mut self.job {
            JobState::EndingSessions(wait) => &mut wait.give_up_at,
            _ if self.run.has_container || self.run.is_paused => &mut self.run.give_up_container_at,
            _ => return,
        };
        *limit = Some((now + patience).capped(*limit));
    }

    /// A paused job may not run to clean up, so the only way to end it now is KILL.
    fn ask_paused_job_to_end(&mut self, now: Moment, signal: i32) {
        let Some(first_at) = self.run.asked_in_pause_at else {
            self.run.asked_in_pause_at = Some(now);
            return self.report(Notice::SignalHeld { signal });
        };
        if now.since(first_at) < COPY_WINDOW || self.run.is_hurried {
            return;
        }
        self.run.is_hurried = true;
        if !matches!(self.job, JobState::Stopping { .. }) {
            self.stop(now, Outcome::Stopped(ExitStatus::from_raw(signal)));
        }
    }

    /// A signal that reaches both processes close together was sent once, to both. So was a request
    /// to end that reaches one of them twice, as from timeout(1).
    fn is_duplicate(&mut self, now: Moment, signal: Received, recipient: Recipient) -> bool {
        let (number, asks_to_end) = (signal.number, self.asks_to_end(signal));
        let recent = &mut self.recent_signals;
        recent.retain(|&(.., when)| now.since(when) < COPY_WINDOW);
        if asks_to_end && recent.iter().any(|&(other, ..)| other == number) {
            return true;
        }
        let first = recent
            .iter()
            .position(|&(other, by, _)| other == number && by != recipient);
        match first {
            Some(index) => drop(recent.remove(index)),
            None => recent.push((number, recipient, now)),
        }
        first.is_some()
    }

    fn signal_command(&mut self, now: Moment, signal: Received, in_sync: bool) {
        let asks_to_end = self.asks_to_end(signal);
        if asks_to_end && self.shutdown.is_none() {
            self.shutdown = Some(signal.number);
            self.run.remind_at = Some(now + self.policy.lock.lease.kill_after);
        }
        // A CI runner cancels with INT, after which bash would go on to its next command.
        let is_cancel =
            signal.number == SIGTERM || (signal.number, signal.origin) == (SIGINT, Origin::Process);
        if asks_to_end && is_cancel && self.policy.job.stop_signal.is_some() {
            return self.stop(now, Outcome::Stopped(ExitStatus::from_raw(signal.number)));
        }
        // The terminal has already sent it to the whole foreground group.
        let mut is_delivered = signal.origin == Origin::Terminal && self.policy.is_at_terminal;
        // Safeguard: a Ctrl-C from before the command started is forwarded.
        if !in_sync {
            is_delivered = false;
        }
        let action = match (is_delivered, asks_to_end) {
            (false, false) => Action::Forward(signal.number),
            (false, true) => Action::AskToEnd(signal.number),
            (true, true) => Action::Forward(SIGCONT),
            (true, false) => return,
        };
        self.run.held_signals.push(action);
    }

    fn asks_to_end(&self, signal: Received) -> bool {
        let is_reload =
            self.is_leader() && signal.number == SIGHUP && signal.origin == Origin::Process;
        TERMINATING.contains(&signal.number)
            && !is_reload
            && !self.policy.ignored.contains(&signal.number)
    }

    /// With no command to pass it to, a signal does what it would do to any program. But one that
    /// is meant for a leader's daemon does nothing to a follower.
    fn is_fatal(&self, signal: Received) -> bool {
        let is_ignored = self.policy.ignored.contains(&signal.number)
            || IGNORED_BY_DEFAULT.contains(&signal.number);
        if self.is_leader() {
            self.asks_to_end(signal)
        } else {
            !is_ignored
        }
    }

    pub(super) fn on_parent_died(&mut self, now: Moment) {
        // Once `--hold` has returned, the parent only stands by in case the monitor dies.
        if self.policy.kind == JobKind::Command || !self.run.started {
            self.shutdown = Some(SIGKILL);
            self.hurry_release(now);
        }
    }
}
