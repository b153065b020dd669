//! [`Server`] on the model server, apart from the record.

use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::time::Duration;

use super::link::{ModelServer, broken};
use super::world::{KEYS, World};
use crate::backend::signal::BackendId;
use crate::backend::sql::AcquireMode;
use crate::backend::transaction::ServerInfo;
use crate::connecting::{DbError, Notification, Wake};
use crate::key::Key;
use crate::key::derived::{FIRST_TICKET, TICKET_STEP};
use crate::key::set::LockSet;
use crate::list::entry::{self, Activity, Entry, State};
use crate::list::inspect::Whom;
use crate::lock::announcement::Announcement;
use crate::lock::messages::OwnLock;
use crate::lock::server::{
    Availability, Check, Claim, HolderPoll, Holding, Joining, Locks, Notifications, Probe,
    Reclaiming, Server, Starting, Ticket, Waiting, Watch,
};
use crate::record::trust::Record;
use crate::sessions::cleanup::CleanupProgress;
use crate::sessions::evidence::{JobSockets, ServerClock};
use crate::time::Moment;

impl Server for ModelServer<'_> {
    fn info(&self) -> &ServerInfo {
        &self.info
    }

    fn backend_pid(&self) -> i32 {
        self.pid as i32
    }

    fn socket(&self) -> Option<Arc<OwnedFd>> {
        None
    }

    fn last_ack_sent_at(&self) -> Moment {
        self.last_ack_sent_at
    }
}

impl Locks for ModelServer<'_> {
    fn take(&mut self, set: &LockSet, mode: AcquireMode) -> Result<Option<u32>, DbError> {
        self.ask_with_record(|world, pid| world.database.take(pid, set, mode))
    }

    fn availability(&mut self, set: &LockSet) -> Result<Availability, DbError> {
        self.ask(|world, pid| match world.database.available(pid, set) {
            Some(_) => Availability::Free,
            None => Availability::Held,
        })
    }

    fn is_reclaimed(&mut self, keys: &[Key]) -> Result<bool, DbError> {
        self.ask(|world, pid| world.database.is_reclaimed(pid, keys))
    }

    fn entries(
        &mut self,
        keys: &[Key],
        whom: Whom,
        _timeout: Duration,
    ) -> Result<Option<Vec<Entry>>, DbError> {
        let mut locks = Vec::new();
        for claim in self.ask(|world, _| world.database.lock_table())? {
            let (key, backend) = (claim.key, Some(claim.backend.pid));
            let activity = Activity {
                is_known: true,
                application: Some(claim.application),
                ..Activity::default()
            };
            if !key.is_marker() {
                locks.push(Entry {
                    activity,
                    ..Entry::new(key, claim.is_shared, claim.is_granted, backend)
                });
            }
        }
        let mut entries = entry::fold(locks, &KEYS, 0);
        entries.retain(|entry| {
            keys.contains(&entry.key) && (whom == Whom::Contenders || entry.state <= State::Blocked)
        });
        Ok(Some(entries))
    }

    fn release(
        &mut self,
        set: &LockSet,
        announcements: &[(Key, Announcement)],
    ) -> Result<(), DbError> {
        self.ask(|world, pid| {
            let keys: Vec<Key> = set.locks().map(|(key, _)| key).collect();
            world.database.unlock(pid, &keys);
            world.grant_locks();
            for &(key, announcement) in announcements {
                if let Announcement::Released { next: Some(next) } = announcement {
                    world.aim_at_hand_over(next as usize);
                }
                world.announce(pid, key, announcement);
            }
        })
    }

    fn end_transaction(&mut self) -> Result<(), DbError> {
        Ok(())
    }
}

impl Notifications for ModelServer<'_> {
    fn listen(&mut self, keys: &[Key]) -> Result<(), DbError> {
        self.ask(|world, pid| world.database.sessions[pid].channels = keys.to_vec())
    }

    fn idle(&mut self, until: Moment) -> Result<Wake, DbError> {
        let thread = self.thread;
        let is_notified = |world: &World| {
            world.database.sessions[self.pid]
                .inbox
                .front()
                .is_some_and(|&(_, arrival)| arrival <= world.now)
        };
        thread.wait(Some(until), |world| {
            self.has_ended(world) || is_notified(world) || thread.has_orders()
        });
        if let Some(notification) = self.take_notification()? {
            Ok(Wake::Notified(notification))
        } else if thread.with(|world| self.has_ended(world)) {
            Err(broken())
        } else if thread.has_orders() {
            Ok(Wake::Interrupted)
        } else {
            Ok(Wake::Due)
        }
    }

    fn take_notification(&mut self) -> Result<Option<Notification>, DbError> {
        Ok(self.thread.with(|world| {
            let inbox = &mut world.database.sessions[self.pid].inbox;
            if inbox.front()?.1 > world.now {
                return None;
            }
            inbox.pop_front().map(|(notification, _)| notification)
        }))
    }

    fn is_up_to_date(&self) -> bool {
        true
    }

    fn flush_notifications(&mut self) -> Result<(), DbError> {
        Ok(())
    }
}

impl Waiting for ModelServer<'_> {
    fn is_crowded(&mut self, _timeout: Duration) -> Result<bool, DbError> {
        self.ask(|_, _| false)
    }

    fn pooler_shares(&mut self) -> Result<bool, DbError> {
        self.ask(|_, _| true)
    }

    fn join_line(&mut self, set: &LockSet, _timeout: Duration) -> Result<Joining, DbError> {
        self.ask(|world, pid| {
            let is_ticket = |lock: &Key| {
                set.keys.iter().any(|&key| {
                    lock.number_under(key)
                        .is_some_and(|number| number >= FIRST_TICKET)
                })
            };
            let claims = world.database.lock_table();
            let mut earlier: Vec<Key> = claims.iter().map(|it| it.key).filter(is_ticket).collect();
            earlier.sort_by_key(|ticket| ticket.columns().1);
            let drawn = earlier.last().map_or(FIRST_TICKET, |last| {
                (last.columns().1 / TICKET_STEP + 1) * TICKET_STEP
            });
            let mut tickets = Vec::new();
            for &key in &set.keys {
                let lock = key.member(drawn + set.mode(key) as u32);
                world.database.sessions[pid]
                    .locks
                    .extend([(lock, false), (key.low_marker(), true)]);
                tickets.push(Ticket { key, lock });
            }
            Joining::Joined { tickets, earlier }
        })
    }

    fn poll_line(
        &mut self,
        tickets: &[Key],
        most: usize,
        probe: Option<Probe<'_>>,
    ) -> Result<(Vec<Key>, bool), DbError> {
        self.ask(|world, pid| {
            let database = &world.database;
            let present = tickets
                .iter()
                .filter(|&&ticket| !database.is_free(pid, ticket, true));
            let could_go = probe.is_some_and(|probe| {
                database.available(pid, probe.set).is_some()
                    && probe
                        .exclusive
                        .is_none_or(|key| database.is_free(pid, key, false))
            });
            (present.take(most).copied().collect(), could_go)
        })
    }

    fn leave_line(&mut self, tickets: &[Ticket], has_won: bool) -> Result<(), DbError> {
        self.ask(|world, pid| {
            world.database.sessions[pid].channels.clear();
            for &Ticket { key, lock } in tickets {
                world.database.unlock(pid, &[lock, key.low_marker()]);
                world.announce(pid, key, Announcement::Ticket(lock));
                if !has_won {
                    world.announce(pid, key, Announcement::Left);
                }
            }
        })
    }

    fn block(
        &mut self,
        set: &LockSet,
        deadline: Option<Moment>,
        gives_up: &mut dyn FnMut() -> bool,
    ) -> Result<Option<u32>, DbError> {
        self.ask(|world, pid| world.block(pid, set))?;
        let (thread, pid) = (self.thread, self.pid);
        let is_blocked = |world: &World| world.database.queue.contains(&pid);
        while !gives_up() {
            thread.wait(deadline, |world| !is_blocked(world) || thread.has_orders());
            if thread.with(|world| is_blocked(world) && thread.has_orders()) {
                continue;
            }
            self.may_have_record = true;
            return self.ask(|world, pid| {
                world.cancel(pid);
                world.database.sessions[pid].wanted.is_empty().then_some(0)
            });
        }
        let _ = self.ask(|world, pid| world.cancel(pid));
        Ok(None)
    }

    fn watch(&mut self, keys: &[Key]) -> Result<Option<Watch>, DbError> {
        if !self.may_have_record {
            return Ok(None);
        }
        self.ask(|world, _| {
            let database = &world.database;
            let activity = keys.iter().map(|&key| {
                let (pid, holder) = database
                    .open_sessions()
                    .find(|(_, session)| session.locks.contains(&(key, false)))?;
                Some(format!("{pid} {:?}", holder.last_statement_at))
            });
            let unfinished = database
                .unfinished
                .iter()
                .filter(|run| keys.contains(&run.key));
            Some(Watch {
                unfinished: unfinished.cloned().collect(),
                activity: activity.collect(),
            })
        })
    }
}

impl Starting for ModelServer<'_> {
    fn check(&mut self, keys: &[Key]) -> Result<Check, DbError> {
        self.ask_with_record(|world, pid| Check {
            is_wanted_back: world.database.is_reclaimed(pid, keys),
            is_evicted: false,
        })
    }

    fn end_earlier_sessions(
        &mut self,
        _: Option<&Record>,
        _keys: &[Key],
    ) -> Result<CleanupProgress, DbError> {
        unreachable!("no schedule has --tag-sessions")
    }

    fn fencing_token(&mut self) -> Result<i64, DbError> {
        unreachable!("no schedule has --fence")
    }
}

impl Holding for ModelServer<'_> {
    fn start_holding(&mut self) {
        self.timeout = None;
        self.is_holding = true;
    }

    fn heartbeat(&mut self, _lock: &OwnLock) -> Result<Moment, DbError> {
        self.ask(|world, pid| world.database.sessions[pid].channels.clear())?;
        Ok(self.last_ack_sent_at + self.thread.invocation.options.lease.keepalive)
    }

    fn poll_as_holder(&mut self, _keys: &[Key]) -> Result<Option<HolderPoll>, DbError> {
        self.ask(|world, _| {
            Some(HolderPoll {
                is_evicted: false,
                has_record: world.database.record_created.is_some(),
            })
        })
    }

    fn show_holder(&mut self, _lock: &OwnLock) -> Result<(), DbError> {
        self.ask(|world, pid| world.database.sessions[pid].shows_message = true)
    }

    fn cancel_index_builds(
        &mut self,
        _sockets: &JobSockets,
        _clock: Option<ServerClock>,
    ) -> Result<(), DbError> {
        unreachable!("no model job runs pg_repack")
    }

    fn end_job_sessions(
        &mut self,
        _sockets: &Arc<JobSockets>,
        _key: Key,
        _clock: Option<ServerClock>,
    ) -> Result<CleanupProgress, DbError> {
        let who = self.thread.who;
        self.ask(|world, _| world.contenders[who].job.has_sql = false)?;
        Ok(CleanupProgress::Done)
    }

    fn next_to_be_granted(&mut self, blocked: &[i32]) -> Result<Option<i32>, DbError> {
        self.ask(|world, _| {
            world
                .database
                .queue
                .iter()
                .map(|&pid| pid as i32)
                .find(|pid| blocked.contains(pid))
        })
    }

    fn stop_holding(&mut self) {
        self.is_holding = false;
    }
}

impl Reclaiming for ModelServer<'_> {
    fn claims(&mut self, keys: &[Key]) -> Result<Option<Vec<Claim>>, DbError> {
        self.ask(|world, _| {
            // Now and then the statement times out.
            if world.one_in(8) {
                return None;
            }
            let mut claims = world.database.lock_table();
            claims.retain(|claim| keys.contains(&claim.key));
            Some(claims)
        })
    }

    fn terminate(&mut self, backend: &BackendId) -> Result<(), DbError> {
        self.ask(|world, _| world.close_sessions(&[backend.pid as usize]))
    }

    fn cancel(&mut self, backends: &[i32]) -> Result<(), DbError> {
        self.ask(|world, _| {
            world.count("blocked waiters cancelled");
            for &pid in backends {
                world.cancel(pid as usize);
            }
        })
    }

    fn drop_reclaim_markers(&mut self) -> Result<(), DbError> {
        let markers = KEYS.map(Key::reclaim_marker);
        self.ask(|world, pid| world.database.unlock(pid, &markers))
    }
}
