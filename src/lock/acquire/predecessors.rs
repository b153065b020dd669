//! The earlier jobs that may still be running, and so when a winner may start its own. There is no
//! I/O here, and every time is on our own clock.
//!
//! Winning proves that no other pglock has the key now, and not that the last job is over: a
//! restart or a terminated backend frees the key before its holder hears of it. So the winner holds
//! the key, and gives it back to a holder that turns up, until each of these is over:
//!
//! - the lease of every unfinished run in the record;
//! - where there is no record, the start delay of `--survive`;
//! - a second, for a pglock that lost the key without announcing a release.

use std::time::Duration;

use crate::invocation::RunId;
use crate::key::Key;
use crate::key::derived::LockMode;
use crate::key::set::{LockSet, Sharing};
use crate::lease::{self, Lease};
use crate::lock::announcement::Announcement;
use crate::notice::Delay;
use crate::options::LockOptions;
use crate::record::row::{Reading, Unfinished};
use crate::record::trust::Record;
use crate::time::Moment;

/// How long a winner leaves a holder that may have lost its connection to take the lock back.
pub const RECLAIM_GRACE: Duration = Duration::from_secs(1);

pub struct Predecessors {
    lease: Lease,
    lock_delay: Duration,
    mode: LockMode,
    /// Any run of this process.
    own: RunId,
    /// The pglocks that may be running a job that conflicts with ours.
    suspects: Vec<Suspect>,
    /// Whether another program alone had the key at the last poll, and no NOTIFY has come since.
    is_behind_other: bool,
    /// For each key that was handed over to us, a time before its release.
    hand_overs: Vec<(Key, Moment)>,
    is_disconnected: bool,
    reconnected_at: Option<Moment>,
    /// For each key, its holder's last activity and when we first saw that.
    last_activity: Vec<(Key, String, Moment)>,
    /// The runs that have been seen to go silent, and when each is dead.
    silent_runs: Vec<(RunId, Moment)>,
}

struct Suspect {
    /// The key and the backend, unless all we know is that a try failed.
    who: Option<(Key, i32)>,
    /// When it was first seen to be without the key.
    gone_at: Option<Moment>,
}

/// The keys are held, and the job has not started.
pub struct Win {
    pub at: Moment,
    pub held: LockSet,
    pub record: Option<Record>,
    /// The runs in the record that conflict with ours.
    pub unfinished: Vec<Unfinished>,
    /// Until then the record may lack a job that started before it was made.
    pub young_until: Option<Moment>,
    /// When the last statement was sent that confirmed the lock, with nobody wanting it back.
    pub checked_at: Option<Moment>,
    /// Whether that statement found `--evict` asking us to let go.
    pub is_evicted: bool,
}

impl Win {
    /// With no record, the reading is empty.
    pub fn note_reading(&mut self, now: Moment, reading: Reading, lease: &Lease) {
        let Reading {
            mut unfinished,
            age,
        } = reading;
        unfinished.retain(|run| run.conflicts_with(&self.held));
        self.unfinished = unfinished;
        self.young_until = match age {
            Some(age) if age < lease.start_delay() => Some(now + (lease.start_delay() - age)),
            _ => None,
        };
    }

    /// For a winner that gives up: the unfinished runs, each with what is left of its lease.
    pub fn remaining_waits(&self) -> Vec<Unfinished> {
        let Some(checked_at) = self.checked_at else {
            return Vec::new();
        };
        let mut remaining = self.unfinished.clone();
        for run in &mut remaining {
            run.lease = run.lease.saturating_sub(checked_at.since(self.at));
        }
        remaining
    }
}

impl Predecessors {
    pub fn new(options: &LockOptions, own: RunId) -> Self {
        Self {
            lease: options.lease,
            lock_delay: options.lock_delay,
            mode: match options.sharing {
                Sharing::Exclusive => LockMode::Exclusive,
                Sharing::Shared => LockMode::Shared,
                Sharing::Slots(_) => LockMode::Slot,
            },
            own,
            suspects: Vec::new(),
            is_behind_other: false,
            hand_overs: Vec::new(),
            is_disconnected: false,
            reconnected_at: None,
            last_activity: Vec::new(),
            silent_runs: Vec::new(),
        }
    }

    /// When the job may start and what it waits for until then. `None` if it could start at the
    /// win.
    pub fn earliest_start(&self, win: &Win) -> Option<(Moment, Delay)> {
        let mut delays = self.delays_beside_record(win);
        let end_of_start_delay = if self.is_handed_over(win) {
            win.at
        } else {
            win.at + self.lease.start_delay()
        };
        // Safeguard: with no record, the start delay outlasts any job under `--survive`.
        if win.record.is_none() {
            delays.push((end_of_start_delay, Delay::Survive));
        }
        // Safeguard: a young record keeps the start delay.
        if let Some(young_until) = win.young_until {
            delays.push((young_until.min(end_of_start_delay), Delay::YoungRecord));
        }
        // Safeguard: the lease of each unfinished run is waited out.
        for run in win
            .unfinished
            .iter()
            .filter(|run| !run.run.is_of_same_process(self.own))
        {
            let silent = self.silent_runs.iter().find(|(id, _)| *id == run.run);
            // A holder renews its lease only while it has the key, so it has not since our win.
            let dead_at = (win.at + run.lease).capped(silent.map(|&(_, dead_at)| dead_at));
            delays.push((dead_at, Delay::Unfinished(run.clone())));
        }
        delays.retain(|(until, _)| *until > win.at);
        delays.into_iter().max_by_key(|(until, _)| *until)
    }

    /// Whether only the record could keep the job from starting at the win.
    pub fn waits_only_for_record(&self, win: &Win) -> bool {
        self.delays_beside_record(win)
            .iter()
            .all(|(until, _)| *until <= win.at)
    }

    fn delays_beside_record(&self, win: &Win) -> Vec<(Moment, Delay)> {
        let mut delays = vec![(win.at + self.lock_delay, Delay::Requested)];
        // Safeguard: a holder that has lost the key without a NOTIFY gets time to take it back.
        for gone_at in self.suspects.iter().filter_map(|suspect| suspect.gone_at) {
            delays.push((gone_at + RECLAIM_GRACE, Delay::SilentHolder));
        }
        if let Some(reconnected_at) = self.reconnected_at {
            delays.push((reconnected_at + RECLAIM_GRACE, Delay::SilentHolder));
        }
        delays
    }

    /// Whether the last holder of each key has named us, so that we may skip the start delay.
    fn is_handed_over(&self, win: &Win) -> bool {
        let Some(outage) = self.lease.survive else {
            return false;
        };
        for key in &win.held.keys {
            let Some(&(_, after)) = self.hand_overs.iter().find(|(named, _)| named == key) else {
                return false;
            };
            // Everybody else waits for twice as long, so nobody can have started within this time.
            // Safeguard: a hand-over that is too old does not count.
            if win.at.since(after) >= outage {
                return false;
            }
        }
        self.mode == LockMode::Exclusive
    }

    pub fn on_disconnected(&mut self) {
        self.is_disconnected = true;
        self.suspects.clear();
        self.hand_overs.clear();
    }

    pub fn on_connected(&mut self, now: Moment) {
        if self.is_disconnected {
            self.is_disconnected = false;
            self.reconnected_at = Some(now);
        }
    }

    /// Somebody else has the key or is ahead of us, as we found while we were listening.
    pub fn on_refused(&mut self) {
        self.hand_overs.clear();
        if !self.is_behind_other
            && self
                .suspects
                .iter()
                .all(|suspect| suspect.gone_at.is_some())
        {
            self.suspect(None);
        }
    }

    fn suspect(&mut self, who: Option<(Key, i32)>) {
        self.suspects.push(Suspect { who, gone_at: None });
    }

    /// `pglocks` hold or reclaim our keys. `has_others` says whether any other client holds one.
    pub fn on_holders(&mut self, now: Moment, pglocks: &[(Key, i32, LockMode)], has_others: bool) {
        let conflicting = pglocks
            .iter()
            .filter(|(.., mode)| self.mode.waits_behind(*mode));
        let present: Vec<(Key, i32)> = conflicting
            .map(|&(key, backend, _)| (key, backend))
            .collect();
        self.is_behind_other = has_others && present.is_empty();
        let explains_refusal = has_others || !present.is_empty();
        // Those that are present are added again below.
        self.suspects
            .retain(|suspect| suspect.who.is_none_or(|who| !present.contains(&who)));
        if explains_refusal {
            self.suspects
                .retain(|suspect| suspect.who.is_some() || suspect.gone_at.is_some());
        }
        for suspect in &mut self.suspects {
            suspect.gone_at.get_or_insert(now);
        }
        self.suspects
            .retain(|suspect| suspect.gone_at.is_some_and(|at| now < at + RECLAIM_GRACE));
        for who in present {
            self.suspect(Some(who));
        }
    }

    pub fn on_announced(&mut self, key: Key, sender: i32, announcement: Announcement) {
        self.is_behind_other = false;
        let sender = Some((key, sender));
        if let Announcement::Ticket(ticket) = announcement {
            if self
                .mode
                .waits_behind(LockMode::of_ticket(ticket.columns().1))
            {
                self.suspect(sender);
            }
            return;
        }
        // Safeguard: a pglock that leaves with no job clears only itself of suspicion.
        if announcement == Announcement::Left {
            let is_known = self.suspects.iter().any(|suspect| suspect.who == sender);
            let cleared = if is_known { sender } else { None };
            self.suspects.retain(|suspect| suspect.who != cleared);
            return;
        }
        self.suspects
            .retain(|suspect| suspect.who.is_some_and(|(other, _)| other != key));
        self.hand_overs.retain(|(other, _)| *other != key);
    }

    /// The holder of `key` has named us as it released it, no earlier than `after`.
    pub fn on_handed_over(&mut self, key: Key, after: Moment) {
        self.hand_overs.push((key, after));
    }

    /// While one backend holds the key alone and sends nothing, no run under the key renews its
    /// lease.
    pub fn on_watched(
        &mut self,
        now: Moment,
        key: Key,
        unfinished: &[Unfinished],
        activity: Option<String>,
        sent_at: Moment,
    ) {
        self.last_activity
            .retain(|(other, last, _)| *other != key || Some(last) == activity.as_ref());
        self.silent_runs
            .retain(|(id, _)| unfinished.iter().any(|run| run.run == *id));
        let Some(&(.., since)) = self.last_activity.iter().find(|(other, ..)| *other == key) else {
            if let Some(activity) = activity {
                self.last_activity.push((key, activity, now));
            }
            return;
        };
        for run in unfinished.iter().filter(|run| run.key == key) {
            // Safeguard: a silence counts only once it has lasted until the job's KILL.
            if sent_at.since(since) < lease::until_kill(run.lease) {
                continue;
            }
            self.silent_runs.push((run.run, since + run.lease));
        }
    }

    /// Whether the holders have to be read before [`Self::on_won`]. Winning a slot does not tell
    /// which of the others have gone.
    pub fn needs_holders(&self) -> bool {
        self.mode == LockMode::Slot && !self.suspects.is_empty()
    }

    pub fn on_won(&mut self, now: Moment, held: LockSet) -> Win {
        if held.slots.is_none() {
            self.on_holders(now, &[], false);
        }
        Win {
            at: now,
            held,
            record: None,
            unfinished: Vec::new(),
            young_until: None,
            checked_at: None,
            is_evicted: false,
        }
    }
}
