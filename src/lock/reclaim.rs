//! Taking the lock back when the connection has failed or gone silent.
//!
//! The first round trip of each new connection takes the reclaim marker, which has every pglock
//! that has not started its job leave the key alone or give it back. Only the key renews the lease.

use std::sync::Arc;
use std::time::Duration;

use postgres::error::SqlState;

use super::after_job::AfterJob;
use super::holder::{Holder, end_backends};
use super::messages::{LockEvent, OwnLock};
use super::server::Server;
use super::worker::{Orders, Worker};
use crate::backend::signal::BackendId;
use crate::backend::sql::AcquireMode;
use crate::connecting::{DbError, allow_rejection};
use crate::key::Key;
use crate::list::entry::State;
use crate::list::identity::Identity;
use crate::list::inspect::Whom;
use crate::notice::Notice;
use crate::time::Moment;

/// The pause between tries grows from the first of these to the second.
const PAUSES: [Duration; 2] = [Duration::from_millis(2), Duration::from_millis(50)];
/// The pause while our old backend has the lock, and there is no hurry.
const CALM_PAUSE: Duration = Duration::from_millis(200);
/// How long another client may have the key before it counts as taken. Under `--survive` a mistake
/// would stop a healthy job, and otherwise cost a paused one its clean-up.
const YIELD_TIME: Duration = Duration::from_millis(500);
const SURVIVING_YIELD_TIME: Duration = Duration::from_secs(2);
/// The same for a pglock that shows no job. It may be far away, or belong to a role whose job we
/// cannot see.
const CONTENDER_YIELD_TIME: Duration = Duration::from_secs(5);
const NAMING_TIMEOUT: Duration = Duration::from_millis(500);

/// One new connection's attempt.
struct Reclaimer<'a, 'b> {
    worker: &'a Worker<'a>,
    lost: &'b OwnLock,
    /// Each backend that we have used, this one last. The earlier ones may still hold locks.
    used: &'b mut Vec<BackendId>,
    server: Box<dyn Server + 'a>,
    after_job: AfterJob,
    began: Moment,
    /// Since when somebody else has had the key without a break.
    taken_since: Option<Moment>,
    told_of_revocation: bool,
    told_of_taker: bool,
}

/// Who is in the way of our locks.
#[derive(Default)]
struct Rivals {
    /// Our earlier backends that still hold anything, and whether one of them holds the lock.
    old_backends: Vec<BackendId>,
    is_kept: bool,
    /// Whether any other client holds it, and whether that is a pglock with a job or another
    /// program.
    is_held: bool,
    is_in_use: bool,
    /// Whether anybody is blocked on it in the server's queue, and the pglocks among those.
    has_blocked: bool,
    blocked_pglocks: Vec<i32>,
}

/// Returns `None` if the lock is no longer wanted.
pub fn reclaim<'a>(worker: &'a Worker<'a>, lost: &OwnLock) -> Option<Holder<'a>> {
    let mut used = vec![BackendId {
        pid: lost.backend,
        started: lost.started.get().cloned(),
    }];
    let mut next_connection = worker.environment.redial(lost);
    let mut last_error = None;
    while !worker.orders().is_abandoned {
        let Some(connected) = next_connection(last_error.take()) else {
            continue;
        };
        let result = connected.and_then(|server| {
            used.push(BackendId {
                pid: server.backend_pid(),
                started: None,
            });
            let reclaimer = Reclaimer {
                worker,
                lost,
                used: &mut used,
                server,
                after_job: AfterJob::default(),
                began: worker.now(),
                taken_since: None,
                told_of_revocation: false,
                told_of_taker: false,
            };
            reclaimer.run()
        });
        let error = match result {
            Ok(Some(holder)) => return Some(holder),
            Ok(None) => {
                worker.send(LockEvent::Released);
                return None;
            }
            Err(error) => error,
        };
        let orders = worker.orders();
        if error.is_about_the_database() {
            worker.send(LockEvent::DatabaseClosed(error.text.clone()));
        }
        if error.is(&SqlState::INVALID_CATALOG_NAME) {
            // There is nowhere to look for the job's sessions from.
            if orders.end_sessions.is_some() {
                worker.send(LockEvent::SessionsOutOfReach);
            }
            // The record has gone with it.
            if orders.record_end.is_some() {
                worker.send(LockEvent::EndRecorded);
            }
        }
        if orders.has_connection_failed && orders.release.is_some() {
            worker.send(LockEvent::Disconnected(error.text));
            return None;
        }
        last_error = Some(error);
    }
    None
}

impl<'a> Reclaimer<'a, '_> {
    /// Returns `None` once the job is gone and the server holds nothing for us.
    fn run(mut self) -> Result<Option<Holder<'a>>, DbError> {
        let (set, lease) = (&self.lost.set, self.worker.invocation.options.lease);
        // A shared lock is granted beside our old one, and an earlier try may have left its marker.
        let may_have_old_backends = set.shared || self.used.len() > 2;
        let mut has_lock = false;
        loop {
            has_lock = has_lock || self.server.take(set, AcquireMode::Reclaim)?.is_some();
            if has_lock && !may_have_old_backends {
                return self.hold(Rivals::default()).map(Some);
            }
            let orders = self.worker.orders();
            if orders.is_abandoned {
                return Ok(None);
            }
            let may_answer = !orders.has_connection_failed && orders.release.is_none();
            let rivals = self.find_rivals(may_answer)?;
            let sent_at = self.server.last_ack_sent_at();
            // Winning a shared lock does not tell whether the old backend still has it too. A
            // healthy job is stopped if it does not.
            let must_know_rivals = set.shared && lease.survive.is_none() && may_answer;
            if has_lock && (rivals.is_some() || !must_know_rivals) {
                return self.hold(rivals.unwrap_or_default()).map(Some);
            }
            self.after_job
                .advance(self.worker, &orders, &mut *self.server, self.lost)?;

            // Safeguard: a poll that has failed proves nothing.
            if rivals.is_none() {
                self.pause(false)?;
                continue;
            }
            let rivals = rivals.unwrap_or_default();
            if rivals.is_kept {
                self.taken_since = None;
                // Safeguard: a job is not paused while its old backend is seen to hold the lock.
                self.worker.send(LockEvent::Confirmed { sent_at });
                let has_acted = self.replace_old_backend(&rivals, &orders)?;
                self.pause(!has_acted)?;
            } else {
                if self.note_revocation(&rivals, &orders)? {
                    return Ok(None);
                }
                self.pause(false)?;
            }
        }
    }

    fn pause(&mut self, is_calm: bool) -> Result<(), DbError> {
        let now = self.worker.now();
        let pause = if is_calm {
            CALM_PAUSE
        } else {
            (now.since(self.began) / 4).clamp(PAUSES[0], PAUSES[1])
        };
        self.server
            .idle(now + pause.min(self.worker.invocation.options.lease.keepalive))?;
        Ok(())
    }

    /// Our old backend still has the lock. That keeps everybody out, and its connection may yet
    /// answer. Only a job under `--survive` needs the lock on a connection that works. Returns
    /// whether it acted.
    fn replace_old_backend(&mut self, rivals: &Rivals, orders: &Orders) -> Result<bool, DbError> {
        let lease = self.worker.invocation.options.lease;
        if orders.release.is_none() {
            let patience = lease.keepalive.min(lease.until_expiry() / 24);
            let has_waited = self.worker.now().since(self.began) >= patience;
            if lease.survive.is_none() || !(orders.has_connection_failed || has_waited) {
                return Ok(false);
            }
            // Safeguard: the key is not handed to a client that is blocked on it.
            if rivals.has_blocked {
                self.cancel(&rivals.blocked_pglocks)?;
                return Ok(!rivals.blocked_pglocks.is_empty());
            }
        }
        // Safeguard: a backend whose connection has been forgotten is ended.
        end_backends(&mut *self.server, &rivals.old_backends)?;
        Ok(true)
    }

    /// No backend of ours has the lock. Returns true once there is nothing left to do.
    fn note_revocation(&mut self, rivals: &Rivals, orders: &Orders) -> Result<bool, DbError> {
        if !self.told_of_revocation {
            self.told_of_revocation = true;
            self.worker.send(LockEvent::Revoked);
        }
        let is_releasing = orders.release.is_some();
        // Safeguard: blocked pglocks step aside, since the server grants no shared lock past them.
        if !is_releasing {
            self.cancel(&rivals.blocked_pglocks)?;
        }
        let survives = self.worker.invocation.options.lease.survive.is_some() && !is_releasing;
        // Under `--survive` a contender starts no job within our lease, however slow it is.
        let is_taken = rivals.is_in_use || (rivals.is_held && !survives);
        if !is_taken && !is_releasing {
            self.taken_since = None;
            return Ok(false);
        }
        let limit = if survives {
            SURVIVING_YIELD_TIME
        } else if rivals.is_in_use || is_releasing {
            YIELD_TIME
        } else {
            CONTENDER_YIELD_TIME
        };
        let now = self.worker.now();
        if now.since(*self.taken_since.get_or_insert(now)) < limit {
            return Ok(false);
        }
        if is_taken && !self.told_of_taker {
            self.told_of_taker = true;
            self.tell_of_taker()?;
        }
        Ok(is_releasing)
    }

    /// Has these pglocks leave the server's queue. They return once nobody reclaims.
    fn cancel(&mut self, pglocks: &[i32]) -> Result<(), DbError> {
        if !pglocks.is_empty() {
            allow_rejection(self.server.cancel(pglocks))?;
        }
        Ok(())
    }

    fn tell_of_taker(&mut self) -> Result<(), DbError> {
        let set = &self.lost.set;
        let entries = self
            .server
            .entries(&set.all_keys(), Whom::Holders, NAMING_TIMEOUT)?;
        let holders = entries
            .into_iter()
            .flatten()
            .filter(|entry| entry.state == State::Held);
        let our_slot = set.slots.map(|slots| slots.first);
        let taker = holders.min_by_key(|holder| holder.slot != our_slot);
        self.worker.tell(Notice::TakenBy(taker.map(Box::new)));
        self.worker.send(LockEvent::Taken);
        Ok(())
    }

    /// `None` if the server does not tell in time. The same if our old backend shows no name, while
    /// the job waits for its connection, which `may_answer` yet.
    fn find_rivals(&mut self, may_answer: bool) -> Result<Option<Rivals>, DbError> {
        let locks: Vec<(Key, bool)> = self.lost.set.locks().collect();
        let markers = self
            .lost
            .set
            .all_keys()
            .into_iter()
            .map(Key::reclaim_marker);
        let keys: Vec<Key> = locks.iter().map(|&(key, _)| key).chain(markers).collect();
        let Some(claims) = self.server.claims(&keys)? else {
            return Ok(None);
        };
        let mut rivals = Rivals::default();
        for claim in claims {
            if claim.backend.pid == self.server.backend_pid() {
                self.used.pop();
                self.used.push(claim.backend);
                continue;
            }
            let wanted = locks.iter().find(|&&(key, _)| key == claim.key);
            // A pid can be reused.
            let was_ours = self.used.iter().any(|used| {
                used.pid == claim.backend.pid && (used.started.is_none() || *used == claim.backend)
            });
            if was_ours && claim.is_renewing && may_answer {
                return Ok(None);
            }
            // A pooled backend goes on to other clients.
            if was_ours && claim.application == self.worker.invocation.application {
                rivals.is_kept |= wanted.is_some();
                if !rivals.old_backends.contains(&claim.backend) {
                    rivals.old_backends.push(claim.backend);
                }
            } else if wanted.is_some_and(|&(_, is_shared)| !(is_shared && claim.is_shared)) {
                let is_waiting_pglock =
                    Identity::parse(&claim.application).is_some() && !claim.shows_message;
                if claim.is_granted {
                    rivals.is_held = true;
                    rivals.is_in_use |= !is_waiting_pglock;
                } else {
                    rivals.has_blocked = true;
                    if is_waiting_pglock {
                        rivals.blocked_pglocks.push(claim.backend.pid);
                    }
                }
            }
        }
        Ok(Some(rivals))
    }

    /// The lock is ours again.
    fn hold(mut self, rivals: Rivals) -> Result<Holder<'a>, DbError> {
        self.server.drop_reclaim_markers()?;
        let mut lock = OwnLock {
            socket: self.server.socket(),
            backend: self.server.backend_pid(),
            started: Arc::default(),
            host_index: self.server.info().host_index,
            ..self.lost.clone()
        };
        for held in &mut lock.info.keys {
            if lock.set.keys.contains(&held.key) {
                held.backend = lock.backend;
            }
        }
        let holder = Holder {
            after_job: self.after_job,
            old_backends: rivals.old_backends,
            ..Holder::new(self.server, lock)
        };
        self.worker.send(LockEvent::Reclaimed {
            grant: holder.grant(Vec::new()),
            sent_at: holder.server.last_ack_sent_at(),
            was_kept: rivals.is_kept,
        });
        Ok(holder)
    }
}
