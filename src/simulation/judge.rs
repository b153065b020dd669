//! Whether an overlap or a stopped job is one of the limits that docs/limits.md states. It
//! looks only at the options, at when jobs ran and at which faults struck, and never at what a
//! pglock believed.

use std::time::Duration;

use super::record::key_of_id;
use super::world::{Fault, OUTAGE, ScheduleKind, World, millis};
use crate::key::set::Sharing;
use crate::key::spec::KeySpec;
use crate::lock::messages::Grant;
use crate::time::Moment;

/// The slowest login, and the round trips from there into the line or to a job's start.
const SETTLING: Duration = Duration::from_millis(700);
/// The time in which the waiters learn who has won.
const ROUND_TRIPS: Duration = Duration::from_millis(250);
/// The longest that the end of a connection takes to reach its client.
const HEARING: Duration = Duration::from_millis(25);

impl World {
    /// Looks at the jobs that are running now.
    pub fn judge_overlaps(&mut self) {
        let running: Vec<usize> = (0..self.contenders.len())
            .filter(|&who| self.contenders[who].job.is_running())
            .collect();
        for (index, &one) in running.iter().enumerate() {
            for &other in &running[..index] {
                if self.conflict(one, other) {
                    let is_excused =
                        self.is_stated_limit(one, other) || self.is_stated_limit(other, one);
                    self.require(is_excused, one, &format!("ran beside the job of {other}"));
                    self.count("overlaps within the limits");
                }
            }
        }
    }

    /// `who` is starting its job. If it passes one that is paused, that loses its clean-up.
    pub fn judge_start(&mut self, who: usize) {
        for other in 0..self.contenders.len() {
            let job = &self.contenders[other].job;
            if job.is_alive() && job.is_paused && !job.is_killed && self.conflict(who, other) {
                let is_excused = self.has_passed_a_paused_job || self.may_pass(who, other);
                self.require(
                    is_excused,
                    who,
                    &format!("passed the paused job of {other}"),
                );
                self.has_passed_a_paused_job = true;
            }
        }
    }

    /// `who` is starting its job. Under `--retry`, a success may be repeated only if a fault may
    /// have kept it out of the record.
    pub fn judge_id(&mut self, who: usize) {
        let once = self.contenders[who].options().once.as_ref();
        let retries = once.is_some_and(|once| once.retry);
        for other in self.earlier_runs_of_id(who) {
            let is_disturbed = self.was_struck(other, Fault::disturbs);
            let may_repeat = retries && (!self.contenders[other].has_succeeded || is_disturbed);
            self.require(may_repeat, who, &format!("repeated the run of {other}"));
            self.count("IDs retried");
        }
    }

    /// `who` runs no job because of its ID. A row can also be left by a run that was about to start.
    pub fn judge_skip(&mut self, who: usize) {
        let has_run = !self.earlier_runs_of_id(who).is_empty();
        let is_periodic = self.contenders[who].options().is_periodic();
        self.require(
            has_run || is_periodic || !self.faults.is_empty(),
            who,
            "skipped an ID that had not run",
        );
        self.count("IDs skipped");
    }

    /// The other contenders that have started a job with the ID of `who`.
    fn earlier_runs_of_id(&self, who: usize) -> Vec<usize> {
        let key = |who: usize| key_of_id(&self.contenders[who].invocation);
        (0..self.contenders.len())
            .filter(|&other| other != who && self.contenders[other].job.run > 0)
            .filter(|&other| key(who).is_some() && key(other) == key(who))
            .collect()
    }

    /// `who` has paused its job.
    pub fn judge_pause(&mut self, who: usize) {
        let is_revoked = self.was_struck(who, Fault::revokes);
        // With a quick login, a new connection confirms the lock in time.
        let is_slow = self.contenders[who].login_time > millis(300);
        let is_silenced = self.was_struck(who, |fault| matches!(fault, Fault::Silence(..)));
        let is_cut_off = self.was_struck(who, Fault::cuts_off);
        self.require(
            is_revoked || is_silenced || (is_cut_off && is_slow),
            who,
            "paused a healthy job",
        );
    }

    /// `who` has sent its job KILL.
    pub fn judge_kill(&mut self, who: usize) {
        let is_revoked = self.was_struck(who, Fault::revokes);
        let contender = &self.contenders[who];
        let is_due_at_once =
            contender.options().lease.kill_after.is_zero() || contender.job.requests_in_pause > 1;
        let is_right = contender.job.is_stopping || is_revoked || is_due_at_once;
        self.require(is_right, who, "sent KILL and no TERM");
    }

    /// `who` is stopping its job because it has lost the lock.
    pub fn judge_loss(&mut self, who: usize) {
        // This is both half the ttl and the time of `--survive`.
        let may_have_lasted = self
            .struck(who, Fault::cuts_off)
            .any(|at| self.now >= at + OUTAGE);
        let is_revoked = self.was_struck(who, Fault::revokes);
        let has_cause = self.kind != ScheduleKind::ShortOutage && (is_revoked || may_have_lasted);
        self.require(has_cause, who, "stopped its job for a short outage");
    }

    /// Whether faults have kept `who` from the server for much of its lease, and until a login ago.
    pub fn is_out_of_reach(&self, who: usize) -> bool {
        let reachable_from = self.contenders[who]
            .silent_until
            .max(self.database.down_until.unwrap_or(Moment(Duration::ZERO)));
        let cuts: Vec<Moment> = self.struck(who, Fault::disturbs).collect();
        let is_long = cuts.iter().any(|&time| self.now >= time + OUTAGE * 3 / 4);
        let is_recent = cuts.iter().any(|&time| self.now < time + 2 * SETTLING);
        is_long && (is_recent || self.now < reachable_from + SETTLING)
    }

    /// `who` no longer keeps its lock for what its command has left.
    pub fn judge_steps(&mut self, who: usize, has_step: bool) {
        let contender = &self.contenders[who];
        let has_waited = self.now >= contender.job.command_ended_at + contender.options().lease.ttl;
        let has_cause = contender.was_asked_to_end
            || contender.job_options.max_runtime.is_some()
            || self.was_struck(who, Fault::disturbs);
        self.require(
            !has_step || has_waited || has_cause,
            who,
            "let go beside a failed command's step",
        );
    }

    pub fn require_no_job(&mut self, who: usize) {
        let job = &self.contenders[who].job;
        self.require(
            !job.is_alive() && !job.has_sql && !job.has_container,
            who,
            "let go while its job was alive",
        );
    }

    /// A pglock two levels under `who` has borrowed its lock.
    pub fn judge_loan(&mut self, who: usize, loan: &Grant) {
        let backend = loan.info.keys[0].backend;
        let lost_at = self.database.sessions[backend as usize].ended_at;
        let is_stale = lost_at.is_some_and(|lost_at| self.now > lost_at + 2 * SETTLING);
        let is_cut_off = self.was_struck(who, Fault::cuts_off);
        self.require(
            !is_stale || is_cut_off,
            who,
            "lent a lock that had long been lost",
        );
        let middle_lock = &self.contenders[who].job.middle_lock;
        if middle_lock
            .as_ref()
            .is_some_and(|lock| lock.keys[0].backend != backend)
        {
            self.count("loans after a reclaim");
        }
    }

    fn conflict(&self, left: usize, right: usize) -> bool {
        let [left, right] = [left, right].map(|who| &self.contenders[who]);
        let has_key = |key: &KeySpec| {
            right
                .options()
                .keys
                .iter()
                .any(|other| other.known() == key.known())
        };
        let is_exclusive = [left, right]
            .iter()
            .any(|each| each.options().sharing == Sharing::Exclusive);
        let has_same_slot = left.job.slot.is_some() && left.job.slot == right.job.slot;
        has_same_slot || (is_exclusive && left.options().keys.iter().any(has_key))
    }

    fn struck(&self, who: usize, is_wanted: fn(&Fault) -> bool) -> impl Iterator<Item = Moment> {
        self.faults
            .iter()
            .filter(move |(_, fault)| is_wanted(fault) && fault.strikes(who))
            .map(|(time, _)| *time)
    }

    fn was_struck(&self, who: usize, is_wanted: fn(&Fault) -> bool) -> bool {
        self.struck(who, is_wanted).next().is_some()
    }

    /// Whether `new` had no way to know that `old` was on its way back, or `old` was slow.
    fn may_pass(&self, new: usize, old: usize) -> bool {
        let (successor, holder) = (&self.contenders[new], &self.contenders[old]);
        let is_cut_off = |who| self.was_struck(who, Fault::cuts_off);
        let since = Moment(holder.job.started_at.saturating_sub(SETTLING));
        let mut revocations = self
            .struck(old, Fault::revokes)
            .filter(|&time| time >= since);
        let (Some(revoked_at), None) = (revocations.next(), revocations.next()) else {
            return true;
        };
        let is_newcomer = successor.arrived_at + SETTLING > revoked_at;
        // One that lost its own connection at the same moment has reason to stand back.
        let has_shared_the_fault = self
            .struck(new, Fault::revokes)
            .any(|time| time == revoked_at);
        let has_no_place =
            successor.options().server_queue || (successor.is_pooled && !has_shared_the_fault);
        // The line is not told of a holder that came through the server's queue.
        let is_unannounced = holder.options().server_queue;
        let had_just_won = holder.job.started_at + ROUND_TRIPS > revoked_at.0;
        let has_other_program = self.was_struck(new, |it| matches!(it, Fault::BlockedClient));
        is_newcomer
            || has_no_place
            || is_unannounced
            || had_just_won
            || has_other_program
            || is_cut_off(new)
            || is_cut_off(old)
    }

    /// Whether the job of `old` may be running although `new` has the key.
    fn is_stated_limit(&self, new: usize, old: usize) -> bool {
        let (successor, holder) = (&self.contenders[new], &self.contenders[old]);
        let lease = holder.options().lease;
        let since = Moment(holder.job.started_at.saturating_sub(SETTLING));
        let is_cut_off = self.was_struck(old, Fault::cuts_off);
        let revocations: Vec<Moment> = self
            .struck(old, Fault::revokes)
            .filter(|&time| time >= since || is_cut_off)
            .collect();
        let (Some(&first), Some(&last)) = (revocations.first(), revocations.last()) else {
            return false;
        };
        if let Some(made_at) = self.record_made_at {
            // A holder finds a new record at its next heartbeat.
            let is_recorded = made_at.0 + SETTLING < holder.job.started_at
                || (made_at + lease.keepalive + SETTLING < first && !is_cut_off);
            if is_recorded || made_at.0.is_zero() {
                return false;
            }
        }
        if lease.survive.is_some() {
            // It runs on in doubt, which takes the same option or a record of the right age.
            let has_stepped = self.was_struck(new, |it| matches!(it, Fault::StepClock(_)));
            return successor.options().lease.survive.is_none()
                || (self.record_made_at.is_some() && has_stepped);
        }
        let has_not_heard = self.now <= last + HEARING;
        let is_in_short_silence = is_cut_off && self.now <= last + lease.until_pause();
        let is_cleaning_up = holder.job.is_stopping && holder.job.was_out_of_reach;
        has_not_heard || is_in_short_silence || is_cleaning_up
    }
}
