//! The sessions that a clean-up has picked out, and the signals that they get.

use std::collections::HashMap;
use std::time::Duration;

use postgres::error::SqlState;

use super::activity::{Session, Sessions};
use super::verdict::{Matches, Verdict};
use crate::backend::signal::{self, BackendId};
use crate::backend::transaction::Backend;
use crate::connecting::DbError;
use crate::time::Moment;

/// How long a session gets to act on a cancel before it is terminated.
const CANCEL_GRACE: Duration = Duration::from_millis(500);
/// How long one round may spend on terminating such sessions, one by one.
const TERMINATION_TIME: Duration = Duration::from_millis(500);

#[derive(Default)]
pub struct Targets {
    pub all: Vec<Target>,
    /// How many have been cancelled or terminated.
    pub ended: usize,
}

pub struct Target {
    /// As it was found, but `is_active` and `waits_for_advisory_lock` follow the latest reading.
    pub session: Session,
    pub verdict: Verdict,
    pub stage: Stage,
    pub found_at: Moment,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Stage {
    Found,
    Cancelled(Moment),
    Terminated(Moment),
    Denied,
}

impl Target {
    fn new(session: &Session, verdict: Verdict) -> Self {
        Self {
            session: session.clone(),
            verdict,
            stage: Stage::Found,
            found_at: Moment::now(),
        }
    }

    /// What is left of it, now that its session looks like this.
    fn follow(mut self, now: &Session, is_stopped: bool) -> Option<Self> {
        self.session.is_active = now.is_active;
        self.session.waits_for_advisory_lock = now.waits_for_advisory_lock;
        match self.verdict {
            Verdict::Direct => Some(self),
            _ if !now.is_busy => None,
            Verdict::Dropped | Verdict::OwnBackend => Some(self),
            _ if now.continues(&self.session) => Some(self),
            Verdict::Possible | Verdict::OfStep => None,
            // It may be the next statement of a batch, or another client's.
            _ => is_stopped.then(|| Self::new(now, Verdict::Possible)),
        }
    }
}

impl Targets {
    /// Drops those that are over.
    pub fn follow(&mut self, sessions: &Sessions, is_stopped: bool) {
        let by_pid: HashMap<i32, &Session> =
            sessions.all.iter().map(|it| (it.id.pid, it)).collect();
        for target in std::mem::take(&mut self.all) {
            if let Some(now) = by_pid.get(&target.session.id.pid)
                && now.id == target.session.id
            {
                self.all.extend(target.follow(now, is_stopped));
            }
        }
    }

    pub fn add(&mut self, sessions: &Sessions, matches: &Matches) {
        if !matches.explained.is_empty() {
            // What only seemed to fit those sockets is somebody else's.
            self.all.retain(|target| {
                !matches!(target.verdict, Verdict::Possible | Verdict::Likely)
                    || matches.verdicts.contains_key(&target.session.id.pid)
            });
        }
        for session in &sessions.all {
            let Some(&verdict) = matches.verdicts.get(&session.id.pid) else {
                continue;
            };
            match self.all.iter_mut().find(|it| it.session.id == session.id) {
                Some(target) => target.verdict = target.verdict.max(verdict),
                None => self.all.push(Target::new(session, verdict)),
            }
        }
    }

    pub fn backends(&self, is_wanted: impl Fn(&Target) -> bool) -> Vec<i32> {
        let wanted = self.all.iter().filter(|target| is_wanted(target));
        wanted.map(|target| target.session.id.pid).collect()
    }

    /// A direct session is terminated. Any other is first cancelled, which is safe behind
    /// Pgpool-II. One statement does that for all the sessions of a role.
    pub fn signal(&mut self, backend: &mut Backend) -> Result<(), DbError> {
        let is_due = |target: &&mut Target| {
            target.stage == Stage::Found && target.verdict > Verdict::Dropped
        };
        let mut due: Vec<&mut Target> = self.all.iter_mut().filter(is_due).collect();
        let kind = |target: &Target| (target.verdict, target.session.role);
        due.sort_by_key(|target| kind(target));
        for group in due.chunk_by_mut(|left, right| kind(left) == kind(right)) {
            let sessions: Vec<&Session> = group.iter().map(|target| &target.session).collect();
            let ids: Vec<&BackendId> = sessions.iter().map(|session| &session.id).collect();
            let stage = match group[0].verdict {
                Verdict::Direct => {
                    stage_after(signal::terminate_direct(backend, &ids), Stage::Terminated)?
                }
                Verdict::OwnBackend => {
                    stage_after(signal::cancel(backend, &ids), Stage::Cancelled)?
                }
                _ => stage_after(cancel_statements(backend, &sessions), Stage::Cancelled)?,
            };
            let Some(stage) = stage else {
                continue;
            };
            if stage != Stage::Denied {
                self.ended += group.len();
            }
            for target in group {
                target.stage = stage;
            }
        }

        let until = Moment::after(TERMINATION_TIME);
        for target in &mut self.all {
            let ignores_cancel =
                matches!(target.stage, Stage::Cancelled(at) if at.elapsed() >= CANCEL_GRACE);
            if ignores_cancel && !until.has_passed() {
                let stage = stage_after(
                    signal::terminate(backend, &target.session.id),
                    Stage::Terminated,
                )?;
                target.stage = stage.unwrap_or(target.stage);
            }
        }
        Ok(())
    }
}

/// Cancels the statements that these sessions were in when they were read, and no later one.
pub fn cancel_statements(backend: &mut Backend, sessions: &[&Session]) -> Result<(), DbError> {
    let ids: Vec<&BackendId> = sessions.iter().map(|session| &session.id).collect();
    let starts = sessions.iter().filter_map(|it| it.work[1].as_deref());
    signal::cancel_statements(backend, &ids, &starts.collect::<Vec<_>>())
}

/// `None` if the signal has to be sent again.
fn stage_after(
    sent: Result<(), DbError>,
    stage: fn(Moment) -> Stage,
) -> Result<Option<Stage>, DbError> {
    match sent {
        Ok(()) => Ok(Some(stage(Moment::now()))),
        Err(error) if error.is(&SqlState::INSUFFICIENT_PRIVILEGE) => Ok(Some(Stage::Denied)),
        Err(error) if error.is_rejection => Ok(None),
        Err(error) => Err(error),
    }
}
