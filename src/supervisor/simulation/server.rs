//! A model of PostgreSQL: sessions that hold the key or the reclaim marker, and time out when idle.

use std::time::Duration;

use super::worker::{Order, Packet, Reply, Statement};
use super::{Happening, World};
use crate::model::event::LockCommand;
use crate::model::time::Moment;

pub struct Server {
    sessions: Vec<Session>,
    pub down_until: Moment,
    /// Until then, a winner whose session has just ended may not have heard that it won.
    gap_until: Moment,
}

struct Session {
    owner: usize,
    worker: u32,
    is_open: bool,
    last_statement_at: Moment,
    has_key: bool,
    has_marker: bool,
}

impl Default for Server {
    fn default() -> Self {
        Self {
            sessions: Vec::new(),
            down_until: Moment(Duration::ZERO),
            gap_until: Moment(Duration::ZERO),
        }
    }
}

impl Server {
    /// Whether the contender has the key or the marker.
    pub fn holds(&self, who: usize) -> bool {
        self.sessions.iter().any(|it| it.owner == who && (it.has_key || it.has_marker))
    }
}

impl World {
    pub fn serve(&mut self, packet: Packet) {
        let Packet { who, worker, statement, .. } = packet;
        if self.contenders[who].silent_until > self.now {
            let transit = self.transit(who);
            return self.schedule(transit, Happening::ToServer(packet));
        }
        if let Statement::Close = statement {
            return self.close_where(|it| it.owner == who && it.worker <= worker);
        }
        let session = match packet.session {
            Some(session) if self.server.sessions[session].is_open => session,
            None if self.server.down_until <= self.now => self.open(who, worker),
            session => return self.reply(who, worker, Reply::Broken(session)),
        };
        self.server.sessions[session].last_statement_at = self.now;

        let is_unprotected =
            |other: usize| self.contenders[other].job.is_alive() && !self.server.holds(other);
        let in_the_gap =
            (0..self.contenders.len()).any(is_unprotected) || self.now < self.server.gap_until;
        let claimants =
            self.server.sessions.iter().filter(|it| it.has_marker && it.owner != who).count();
        let yes = match statement {
            Statement::Take => claimants == 0 && self.try_lock(session),
            Statement::Reclaim => {
                if claimants > 0 {
                    self.count("two claimants");
                }
                self.server.sessions[session].has_marker = true;
                if self.contenders[who].policy.lease.survive.is_some() {
                    self.close_where(|it| it.owner == who && it.worker < worker);
                }
                self.try_lock(session)
            }
            Statement::Order(Order::Lock(LockCommand::Check)) => claimants > 0,
            Statement::Order(Order::Lock(LockCommand::GiveBack)) => {
                std::mem::take(&mut self.server.sessions[session].has_key)
            }
            Statement::Order(Order::Lock(LockCommand::Release { hand_over })) => {
                self.release(session, hand_over)
            }
            Statement::Order(Order::EndSessions) => {
                std::mem::take(&mut self.contenders[who].job.sql)
            }
            Statement::Order(_) | Statement::Heartbeat | Statement::Close => true,
        };
        self.reply(who, worker, Reply::Answer { packet, session, yes, in_the_gap });
    }

    fn open(&mut self, owner: usize, worker: u32) -> usize {
        let (session, last_statement_at) = (self.server.sessions.len(), self.now);
        let opened = Session {
            owner,
            worker,
            is_open: true,
            last_statement_at,
            has_key: false,
            has_marker: false,
        };
        self.server.sessions.push(opened);
        self.schedule(self.contenders[owner].policy.lease.ttl, Happening::IdleTimeout(session));
        session
    }

    /// Replies to one contender arrive in order.
    fn reply(&mut self, who: usize, worker: u32, reply: Reply) {
        let arrival = self.now + self.transit(who);
        let last = &mut self.contenders[who].last_reply_at;
        *last = arrival.max(*last);
        let delay = last.since(self.now);
        self.schedule(delay, Happening::ToWorker(who, worker, reply));
    }

    fn try_lock(&mut self, session: usize) -> bool {
        let is_shared = |it: &Session| self.contenders[it.owner].shared;
        let sessions = &self.server.sessions;
        let won = sessions
            .iter()
            .all(|other| !other.has_key || is_shared(other) && is_shared(&sessions[session]));
        if won {
            let winner = &mut self.server.sessions[session];
            (winner.has_key, winner.has_marker) = (true, false);
        }
        won
    }

    fn release(&mut self, session: usize, hand_over: bool) -> bool {
        let releaser = &mut self.server.sessions[session];
        let (owner, had_key) = (releaser.owner, std::mem::take(&mut releaser.has_key));
        releaser.has_marker = false;
        let mut named = (hand_over && !self.contenders[owner].shared).then_some(self.now);
        let waiters = self
            .server
            .sessions
            .iter()
            .filter(|it| had_key && it.is_open && !it.has_key && it.owner != owner);
        for (who, worker) in waiters.map(|it| (it.owner, it.worker)).collect::<Vec<_>>() {
            self.reply(who, worker, Reply::Release(named.take()));
        }
        had_key
    }

    pub fn check_idle(&mut self, number: usize) {
        let session = &self.server.sessions[number];
        let (who, had_key) = (session.owner, session.has_key);
        let expiry = session.last_statement_at + self.contenders[who].policy.lease.ttl;
        if session.is_open && expiry > self.now {
            self.schedule(expiry.since(self.now), Happening::IdleTimeout(number));
        } else if session.is_open {
            self.close(number);
            let job = &self.contenders[who].job;
            if had_key && !self.server.holds(who) {
                self.require(
                    !job.is_alive() || job.killed,
                    who,
                    "sent no KILL before its lease ended",
                );
                self.count("leases run out");
            }
        }
    }

    pub fn end_sessions(&mut self, of: impl Fn(usize) -> bool) {
        self.close_where(|session| of(session.owner));
    }

    fn close_where(&mut self, picks: impl Fn(&Session) -> bool) {
        for number in 0..self.server.sessions.len() {
            if self.server.sessions[number].is_open && picks(&self.server.sessions[number]) {
                self.close(number);
            }
        }
    }

    fn close(&mut self, number: usize) {
        let session = &mut self.server.sessions[number];
        if session.has_key {
            self.server.gap_until = self.now + Duration::from_millis(25);
        }
        (session.is_open, session.has_key, session.has_marker) = (false, false, false);
        let (who, worker) = (session.owner, session.worker);
        self.reply(who, worker, Reply::Broken(Some(number)));
    }
}
