//! Keeping a lock that was won, and letting it go.

use std::os::fd::AsFd;
use std::time::Duration;

use super::attempt::{Attempt, Win};
use super::backend::Transaction;
use super::grant::{grant, lock_info};
use super::inspect::{self, Whom};
use super::mailbox::{Command, Mailbox, Message, OwnLock};
use super::sessions::{self, Cleanup};
use super::sql::{self, Scope};
use super::{fence, hand_over, predecessor, timestamp};
use crate::model::event::{LockCommand, LockEvent, Predecessor};
use crate::model::key::Key;
use crate::model::listing::State;
use crate::model::lock_info::LockInfo;
use crate::model::lock_set::LockSet;
use crate::model::notice::Notice;
use crate::model::time::{Moment, WaitPolicy};
use crate::pg::{DbError, Wake};
use crate::sys;

const SECOND: Duration = Duration::from_secs(1);

/// The first heartbeat stays out of the way of the job's start, and a short job needs none.
const FIRST_HEARTBEAT: Duration = Duration::from_millis(10);

/// How the backend is kept, and which of the server's timeouts is the lease.
#[derive(Clone, Copy, PartialEq, Eq)]
enum HoldMode {
    /// A backend of our own with no transaction, under `idle_session_timeout`.
    Session,
    /// An open transaction pins the backend, under `idle_in_transaction_session_timeout`. It is
    /// renewed at each heartbeat, since pg_repack waits for every older one.
    Pinned,
    /// `--xact`: one transaction, under the same timeout.
    Transaction,
}

pub struct Holder<'a> {
    attempt: Attempt<'a>,
    mailbox: &'a Mailbox,
    mode: HoldMode,
    /// The attempt's set, with the slot that was won.
    held: LockSet,
    taken_at: Moment,
    /// The locks that tell `--list` when the keys were taken.
    timestamps: Vec<Key>,
    next_heartbeat: Moment,
    has_sent_heartbeat: bool,
    /// When to next look for programs that are blocked on our keys.
    next_look: Option<Moment>,
    cleanup: Option<Cleanup>,
}

pub enum Ending<'a> {
    GaveBack(Box<Attempt<'a>>),
    Done,
}

impl<'a> Holder<'a> {
    /// Finishes whatever must be done before a job starts, and reports the win.
    pub fn acquired(
        mut attempt: Attempt<'a>,
        mailbox: &'a Mailbox,
        win: Win,
        predecessor: Predecessor,
    ) -> Result<Self, DbError> {
        let (request, wanted) = (attempt.request, attempt.set.clone());
        let mut scope = win.scope;
        attempt.set = wanted.with_slot(win.slot);
        let mut token = attempt.borrowed.token;
        if request.fence && token.is_none() {
            token = Some(fence::token(&mut attempt, scope)?);
            scope = Scope::Session;
        }
        let info = lock_info(&attempt, token);
        let earlier_sessions =
            request.tag_sessions && !wanted.shared && attempt.may_have_earlier_sessions;
        let held = std::mem::replace(&mut attempt.set, wanted);
        let mut holder = Self::new(attempt, mailbox, held, scope, Moment::now())?;
        holder.grant(info);
        let sent_at = holder.attempt.backend.last_ack_sent_at;
        mailbox.emit(LockEvent::Acquired { sent_at, predecessor, earlier_sessions });
        Ok(holder)
    }

    /// For a lock that was taken back, as session locks in an open transaction.
    pub fn reclaimed(
        mut attempt: Attempt<'a>,
        mailbox: &'a Mailbox,
        lost: &OwnLock,
        cleanup: &mut Option<Cleanup>,
    ) -> Result<Self, DbError> {
        // The reclaim marker goes with the transaction.
        let keeps_one = attempt.backend.needs_transaction() || attempt.request.xact;
        attempt
            .backend
            .run("", if keeps_one { Transaction::Renew } else { Transaction::Commit })?;
        let mut info = lost.info.clone();
        for held in info.keys.iter_mut().filter(|held| lost.set.keys.contains(&held.key)) {
            held.backend = attempt.backend.pid;
        }
        let mut holder =
            Self::new(attempt, mailbox, lost.set.clone(), Scope::Session, lost.taken_at)?;
        holder.cleanup = cleanup.take();
        holder.grant(info);
        mailbox.emit(LockEvent::Reclaimed { sent_at: holder.attempt.backend.last_ack_sent_at });
        Ok(holder)
    }

    fn new(
        mut attempt: Attempt<'a>,
        mailbox: &'a Mailbox,
        held: LockSet,
        scope: Scope,
        taken_at: Moment,
    ) -> Result<Self, DbError> {
        let mode = match attempt.request.xact {
            true => HoldMode::Transaction,
            false if attempt.backend.needs_transaction() => HoldMode::Pinned,
            false => HoldMode::Session,
        };
        if mode == HoldMode::Transaction && scope == Scope::Session {
            attempt.leave_queue()?;
            attempt.backend.run(&sql::to_transaction_scope(&held), Transaction::Open)?;
        }
        let now = Moment::now();
        let next_look = attempt.request.warns.then_some(now + SECOND);
        Ok(Self {
            attempt,
            mailbox,
            mode,
            held,
            taken_at,
            timestamps: Vec::new(),
            next_heartbeat: now + FIRST_HEARTBEAT,
            has_sent_heartbeat: false,
            next_look,
            cleanup: None,
        })
    }

    /// From here on, only the monitor may give up on the server.
    fn grant(&mut self, info: LockInfo) {
        let Attempt { backend, keys, borrowed, .. } = &mut self.attempt;
        backend.timeout = None;
        let own = OwnLock {
            socket: backend.connection.socket(),
            keys: keys.clone(),
            set: self.held.clone(),
            info: info.clone(),
            backend: backend.pid,
            host_index: backend.connection.endpoint.host_index,
            taken_at: self.taken_at,
            seen_at: Moment::now(),
        };
        self.mailbox.send(Message::Granted(
            grant(backend, info, Some(own)),
            std::mem::take(&mut borrowed.streams),
        ));
    }

    /// Sends heartbeats and carries out commands, until the lock is let go or the connection fails.
    pub fn serve(mut self: Box<Self>) -> Ending<'a> {
        let mailbox = self.mailbox;
        let error = match self.keep() {
            Ok(Some(LockCommand::Release { hand_over })) => match self.release(hand_over) {
                Ok(()) => {
                    drop(self);
                    mailbox.emit(LockEvent::Released);
                    return Ending::Done;
                }
                Err(error) => error,
            },
            Ok(Some(_)) => match self.give_back() {
                Ok(()) => return Ending::GaveBack(Box::new(self.attempt)),
                Err(error) => error,
            },
            Ok(None) => return Ending::Done,
            Err(error) => error,
        };
        mailbox.emit(LockEvent::Disconnected(error.text));
        // The server may think otherwise, and closing would free the lock under a running job.
        while !mailbox.await_command(None).is_some_and(|command| command.is_cancellation()) {}
        drop(self);
        mailbox.emit(LockEvent::Released);
        Ending::Done
    }

    /// Returns the command that ends the hold, or `None` if the monitor has dropped us.
    fn keep(&mut self) -> Result<Option<LockCommand>, DbError> {
        let lease = self.attempt.request.lease;
        sys::limit_retransmit_backoff(self.attempt.backend.connection.socket().as_fd(), lease.ttl);
        // While we hold the key alone, our ticket keeps our place in case we have to give it back.
        if self.held.shared {
            self.attempt.leave_queue()?;
        }
        loop {
            while let Some(command) = self.mailbox.next_command() {
                match command {
                    Command::Lock(LockCommand::Check) => self.check()?,
                    Command::Lock(LockCommand::Keep) if self.attempt.queue.is_some() => {
                        self.attempt.leave_queue()?;
                        self.next_heartbeat =
                            self.next_heartbeat.min(Moment::after(FIRST_HEARTBEAT));
                    }
                    Command::Lock(LockCommand::EndEarlierSessions) => {
                        let Attempt { set, backend, .. } = &self.attempt;
                        let tag =
                            |&key| crate::model::session::lock_tag(key, &backend.server.database);
                        self.cleanup =
                            Some(Cleanup::of_earlier_runs(set.keys.iter().map(tag).collect()));
                    }
                    Command::EndSessions(find) => {
                        self.cleanup = Some(Cleanup::of_job(find, self.attempt.keys[0]))
                    }
                    Command::Lock(LockCommand::Keep) | Command::Describe => {}
                    Command::Lock(ending) => return Ok(Some(ending)),
                    Command::Close => return Ok(None),
                }
            }
            if self.next_heartbeat.has_passed() {
                self.heartbeat()?;
            }
            sessions::advance(&mut self.cleanup, &mut self.attempt.backend, self.mailbox)?;
            let until = self.next_heartbeat.capped(self.cleanup.as_ref().map(Cleanup::next_round));
            if let Wake::Notified(notification) =
                self.attempt.backend.connection.idle(self.mailbox.as_fd(), until)?
                && predecessor::is_release(&notification)
            {
                self.mailbox.emit(LockEvent::ReleaseHeard);
            }
        }
    }

    fn heartbeat(&mut self) -> Result<(), DbError> {
        let (request, backend) = (self.attempt.request, &mut self.attempt.backend);
        backend.run(
            "",
            match self.mode {
                HoldMode::Session => Transaction::Commit,
                HoldMode::Pinned => Transaction::Renew,
                HoldMode::Transaction => Transaction::AsIs,
            },
        )?;
        let sent_at = backend.last_ack_sent_at;
        self.mailbox.emit(LockEvent::Heartbeat { sent_at });
        // A pooler may have a short timeout of its own for a client that is idle in a transaction.
        let period = match backend.server.pooled || self.mode == HoldMode::Pinned {
            true => request.lease.keepalive.min(SECOND),
            false => request.lease.keepalive,
        };
        self.next_heartbeat = sent_at + period;
        if !std::mem::replace(&mut self.has_sent_heartbeat, true) {
            let (keys, scope, timeout) =
                (self.held.all_keys(), request.scope(), self.diagnostic_timeout());
            self.timestamps =
                timestamp::take(&mut self.attempt.backend, &keys, scope, self.taken_at, timeout)?;
            sys::trim_heap();
        }
        self.warn_of_blocked()?;
        // Last, so that it is what pg_stat_activity shows.
        self.show_message()
    }

    /// A character that the database's encoding lacks would fail the statement.
    fn show_message(&mut self) -> Result<(), DbError> {
        let (keepalive, backend) = (&self.attempt.request.keepalive, &mut self.attempt.backend);
        let sql =
            if backend.server.encoding == "UTF8" { &keepalive.unicode } else { &keepalive.ascii };
        backend.send(sql).map(drop)
    }

    fn check(&mut self) -> Result<(), DbError> {
        let mut unclaimed = sql::nobody_reclaims(&self.held.all_keys());
        if self.attempt.request.lease.survive.is_some() && !self.held.keys.is_empty() {
            unclaimed = format!("{unclaimed} AND {}", sql::nobody_offers(&self.held.keys));
        }
        let backend = &mut self.attempt.backend;
        let answer = backend.query(&format!("SELECT {unclaimed} AS unclaimed"))?;
        self.mailbox.emit(LockEvent::Checked {
            sent_at: backend.last_ack_sent_at,
            wanted_back: !answer.is_true("unclaimed"),
        });
        // The job may start on this answer, and the message should then be showing.
        self.show_message()
    }

    /// A diagnostic must leave the next heartbeat its time.
    fn diagnostic_timeout(&self) -> Duration {
        (self.attempt.request.lease.keepalive / 2).min(SECOND)
    }

    /// Reading `pg_locks` briefly stalls the server's lock manager, so it gets rarer with time.
    fn warn_of_blocked(&mut self) -> Result<(), DbError> {
        if self.next_look.take_if(|moment| moment.has_passed()).is_none() {
            return Ok(());
        }
        let timeout = self.diagnostic_timeout();
        // A server that could not answer is not asked again.
        let Some(entries) = inspect::on_keys(
            &mut self.attempt.backend,
            &self.held.all_keys(),
            Whom::Holders,
            timeout,
        )?
        else {
            return Ok(());
        };
        match entries.into_iter().find(|entry| entry.state == State::Blocked) {
            Some(blocked) => self.mailbox.notify(Notice::Blocking(Box::new(blocked))),
            None => {
                self.next_look =
                    Some(Moment::after((self.taken_at.elapsed() / 4).clamp(SECOND, 60 * SECOND)))
            }
        }
        Ok(())
    }

    /// The expressions that give back our session locks.
    fn unlocks(&self) -> Vec<String> {
        let timestamps = self.timestamps.iter().map(|&key| sql::unlock(key, true));
        let all = timestamps.chain(sql::unlock_all(&self.held));
        all.filter(|_| self.mode != HoldMode::Transaction).collect()
    }

    fn give_back(&mut self) -> Result<(), DbError> {
        let sql = sql::select(self.unlocks());
        self.attempt.backend.resume_timeout();
        self.attempt.may_have_earlier_sessions = true;
        self.attempt.backend.run(&sql, Transaction::Commit).map(drop)
    }

    pub fn release(&mut self, hand_over: bool) -> Result<(), DbError> {
        self.attempt.leave_queue()?;
        let timeout = self.diagnostic_timeout();
        let named =
            if hand_over { hand_over::payloads(&mut self.attempt, timeout)? } else { Vec::new() };
        let mut unlocks = self.unlocks();
        let is_leader = self.attempt.request.wait == WaitPolicy::Leader;
        // Transaction locks could not be given back without ending the offer.
        if hand_over
            && is_leader
            && named.is_empty()
            && !self.held.shared
            && self.mode != HoldMode::Transaction
        {
            hand_over::offer(&mut self.attempt, &sql::select(std::mem::take(&mut unlocks)))?;
        }
        let unnamed =
            self.held.keys.iter().filter(|&key| named.iter().all(|(named, _)| named != key));
        let columns = (named.iter().map(|(key, payload)| sql::wake_waiters(*key, payload)))
            .chain(unlocks)
            .chain(unnamed.map(|&key| sql::wake_waiters(key, "''")));
        let sql = sql::select(columns);
        self.attempt.backend.prepare_to_close();
        self.attempt.backend.commit_notifying(&sql, Transaction::Commit)
    }
}
