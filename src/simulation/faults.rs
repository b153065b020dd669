//! What the model server does by itself and what happens to it: grants, notifications, timeouts,
//! faults.

use std::time::Duration;

use super::database::ModelSession;
use super::world::{Fault, Happening, KEYS, World};
use crate::connecting::Notification;
use crate::key::Key;
use crate::key::set::{LockSet, Sharing};
use crate::lock::announcement::Announcement;

impl World {
    pub fn open_session(&mut self, owner: Option<usize>, application: &str) -> Option<usize> {
        if self
            .database
            .down_until
            .is_some_and(|until| self.now < until)
        {
            return None;
        }
        let pid = self.database.sessions.len();
        self.database.sessions.push(ModelSession {
            owner,
            application: application.to_owned(),
            is_open: true,
            last_statement_at: Some(self.now),
            ..ModelSession::default()
        });
        self.database.open.push(pid);
        self.schedule(Duration::ZERO, Happening::IdleTimeout(pid));
        Some(pid)
    }

    pub fn block(&mut self, pid: usize, set: &LockSet) {
        self.database.sessions[pid].wanted = set.locks().collect();
        self.database.queue.push(pid);
        self.grant_locks();
    }

    /// Takes a session out of the server's queue.
    pub fn cancel(&mut self, pid: usize) {
        self.database.queue.retain(|&other| other != pid);
        if let Some(who) = self.database.sessions[pid].owner {
            self.wake(who, Duration::ZERO);
        }
        self.grant_locks();
    }

    pub fn grant_locks(&mut self) {
        while let Some(pid) = self.database.grant_next() {
            self.database.sessions[pid].last_statement_at = Some(self.now);
            if let Some(who) = self.database.sessions[pid].owner {
                self.wake(who, Duration::ZERO);
            } else {
                let time = self.any_time(4000);
                self.schedule(time, Happening::Close(pid));
            }
        }
    }

    pub fn announce(&mut self, sender: usize, key: Key, announcement: Announcement) {
        for pid in self.database.open.clone() {
            let session = &self.database.sessions[pid];
            if let Some(who) = session.owner
                && session.channels.contains(&key)
                && !session.is_cut_off
            {
                let arrival = self.now + self.transit(who);
                let inbox = &mut self.database.sessions[pid].inbox;
                let arrival = inbox.back().map_or(arrival, |&(_, last)| arrival.max(last));
                let notification = Notification {
                    sender: sender as i32,
                    channel: key.channel(),
                    payload: announcement.payload(),
                };
                inbox.push_back((notification, arrival));
                self.wake(who, arrival.since(self.now));
            }
        }
    }

    /// Whether a session of this contender has one of the keys, or is taking it back.
    pub fn holds(&self, who: usize) -> bool {
        let is_key = |&(key, _): &(Key, bool)| {
            KEYS.iter()
                .any(|&ours| key == ours || key == ours.reclaim_marker())
        };
        self.database
            .open_sessions()
            .any(|(_, session)| session.owner == Some(who) && session.locks.iter().any(is_key))
    }

    pub fn has_key(&self, pid: usize) -> bool {
        let session = &self.database.sessions[pid];
        session.is_open && session.locks.iter().any(|(key, _)| KEYS.contains(key))
    }

    /// The server ends a session that has been silent for its ttl.
    pub fn check_idle(&mut self, pid: usize) {
        let session = &self.database.sessions[pid];
        let (Some(who), Some(last), true) =
            (session.owner, session.last_statement_at, session.is_open)
        else {
            return;
        };
        let ttl = self.contenders[who].options().lease.ttl;
        let expiry = if self.database.queue.contains(&pid) {
            self.now + ttl
        } else {
            last + ttl
        };
        if expiry > self.now {
            return self.schedule(expiry.since(self.now), Happening::IdleTimeout(pid));
        }
        let had_key = self.has_key(pid);
        self.close_sessions(&[pid]);
        if had_key && !self.holds(who) {
            let job = &self.contenders[who].job;
            self.require(
                !job.is_alive() || job.is_killed,
                who,
                "sent no KILL before its lease ended",
            );
            self.count("leases run out");
        }
    }

    /// None of them is granted a key that another of them gives up.
    pub fn close_sessions(&mut self, pids: &[usize]) {
        self.database.open.retain(|pid| !pids.contains(pid));
        self.database.queue.retain(|pid| !pids.contains(pid));
        for &pid in pids {
            let session = &mut self.database.sessions[pid];
            session.is_open = false;
            if let Some(who) = session.owner
                && !session.is_cut_off
            {
                let delay = self.transit(who);
                self.database.sessions[pid]
                    .ended_at
                    .get_or_insert(self.now + delay);
                self.wake(who, delay);
            }
        }
        self.grant_locks();
    }

    /// The client closes its end of a connection.
    pub fn hang_up(&mut self, pid: usize) {
        let session = &mut self.database.sessions[pid];
        session.ended_at = Some(self.now);
        if let Some(who) = session.owner {
            if !session.is_cut_off && session.is_open {
                let delay = self.transit(who);
                self.schedule(delay, Happening::Close(pid));
            }
            self.wake(who, Duration::ZERO);
        }
    }

    pub fn make_record(&mut self, age_millis: i64) {
        if self.record_made_at.is_some() {
            return;
        }
        self.database.record_created = Some(self.server_time() - age_millis);
        self.record_made_at = Some(self.now);
    }

    pub fn strike(&mut self, fault: Fault) {
        self.faults.push((self.now, fault));
        let mut struck = self.database.open.clone();
        struck.retain(|&pid| {
            self.database.sessions[pid]
                .owner
                .is_some_and(|who| fault.strikes(who))
        });
        if let Fault::Forget(_) | Fault::HungPrimary(_) = fault {
            for &pid in &struck {
                self.database.sessions[pid].is_cut_off = true;
            }
        }
        match fault {
            Fault::Silence(who, span) => {
                let until = &mut self.contenders[who].silent_until;
                *until = (self.now + span).max(*until);
            }
            Fault::Stall(_, span) => {
                for pid in struck {
                    self.database.sessions[pid].stalled_until = Some(self.now + span);
                }
            }
            Fault::Forget(_) => {}
            Fault::Terminate(_) => self.close_sessions(&struck),
            Fault::Restart(span) | Fault::HungPrimary(span) => {
                let until = self
                    .database
                    .down_until
                    .unwrap_or(self.now)
                    .max(self.now + span);
                self.database.down_until = Some(until);
                self.close_sessions(&self.database.open.clone());
            }
            Fault::BlockedClient => {
                if let Some(pid) = self.open_session(None, "another program") {
                    self.block(pid, &LockSet::new(&KEYS[..1], Sharing::Exclusive));
                }
            }
            Fault::StepClock(step) => self.database.clock_offset += step,
        }
    }

    pub fn terminate_holders(&mut self) {
        for pid in self.database.open.clone() {
            if let Some(who) = self.database.sessions[pid].owner
                && self.has_key(pid)
            {
                self.strike(Fault::Terminate(who));
            }
        }
    }
}
