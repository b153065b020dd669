//! Whether an overlap or a stopped job is one of the limits that docs/guarantees.md states. It looks
//! only at the options, at when jobs ran and at which faults struck, and never at what a pglock believed.

use std::time::Duration;

use super::{Fault, Kind, OUTAGE, World};
use crate::model::lock_set::Sharing;
use crate::model::time::Moment;

/// The slowest login, and the round trips from there into the line or to a job's start.
const SETTLING: Duration = Duration::from_millis(700);
/// From the start of a job until every waiter has had a look.
const ROUND_TRIPS: Duration = Duration::from_millis(250);

impl World {
    /// `starter` has just started its job.
    pub fn judge_start(&mut self, starter: usize) {
        let is_beside = |&other: &usize| {
            other != starter
                && self.contenders[other].job.is_alive()
                && self.conflict(starter, other)
        };
        for other in (0..self.contenders.len()).filter(is_beside).collect::<Vec<_>>() {
            self.require(
                self.is_stated_limit(starter, other),
                starter,
                "started beside another job",
            );
            self.count("overlaps within the limits");
            self.has_overlapped = true;
        }
    }

    /// `who` is stopping its job because it has lost the lock.
    pub fn judge_loss(&mut self, who: usize) {
        // This is both half the ttl and the time of `--survive`.
        let may_have_lasted = self.struck(who, Fault::cuts_off).any(|at| self.now >= at + OUTAGE);
        let is_revoked = self.struck(who, Fault::revokes).next().is_some();
        let has_cause = self.kind != Kind::ShortOutage && (is_revoked || may_have_lasted);
        self.require(has_cause, who, "stopped its job for a short outage");
    }

    fn conflict(&self, left: usize, right: usize) -> bool {
        let [left, right] = [left, right].map(|who| &self.contenders[who]);
        let is_exclusive =
            [left, right].iter().any(|it| it.policy.lock.sharing == Sharing::Exclusive);
        is_exclusive || (left.job.slot.is_some() && left.job.slot == right.job.slot)
    }

    fn struck(&self, who: usize, is_wanted: fn(&Fault) -> bool) -> impl Iterator<Item = Moment> {
        self.faults
            .iter()
            .filter(move |(_, fault)| is_wanted(fault) && fault.strikes(who))
            .map(|(time, _)| *time)
    }

    fn is_stated_limit(&self, starter: usize, other: usize) -> bool {
        let [new, old] = [starter, other].map(|who| &self.contenders[who]);
        let since = Moment(old.job.started_at.saturating_sub(SETTLING));
        let is_cut_off = |who| self.struck(who, Fault::cuts_off).next().is_some();
        let revocations: Vec<Moment> = self
            .struck(other, Fault::revokes)
            .filter(|&time| time >= since || is_cut_off(other))
            .collect();
        let Some(&revoked_at) = revocations.last() else {
            return false;
        };
        let survives = [new, old].iter().all(|it| it.policy.lock.lease.survive.is_some());
        if let Some(made_at) = self.record_made_at {
            // A holder finds a new record at its next heartbeat.
            let is_recorded = made_at.0 + SETTLING < old.job.started_at
                || (made_at + old.policy.lock.lease.keepalive + SETTLING < revocations[0]
                    && !is_cut_off(other));
            let has_stepped =
                self.faults.iter().any(|(_, fault)| matches!(fault, Fault::StepClock(_)));
            if is_recorded || made_at.0.is_zero() {
                return false;
            } else if survives {
                return has_stepped;
            }
        }
        let is_newcomer = new.arrived_at + SETTLING > revoked_at;
        let has_no_place = new.is_pooled || new.policy.lock.server_queue || is_cut_off(starter);
        let had_just_won = old.job.started_at + ROUND_TRIPS > revoked_at.0;
        let is_slow_to_return = is_cut_off(other) || revocations.len() > 1;
        let is_other_program =
            self.faults.iter().any(|(_, fault)| matches!(fault, Fault::BlockedClient));
        let is_unprotected =
            is_newcomer || has_no_place || had_just_won || is_slow_to_return || is_other_program;
        !survives && (is_unprotected || self.has_overlapped)
    }
}
