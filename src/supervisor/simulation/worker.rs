//! A model of the lock worker: one round trip at a time, over a link that delays or goes silent.

use std::collections::VecDeque;
use std::time::Duration;

use super::{Happening, World, millis};
use crate::model::event::{Failure, LockCommand, LockEvent, Predecessor};
use crate::model::lease::RECLAIM_GRACE;
use crate::model::time::Moment;
use crate::supervisor::machine::Event;

#[derive(Default)]
pub struct Worker {
    pub number: u32,
    phase: Phase,
    pub session: Option<usize>,
    orders: VecDeque<Order>,
    is_busy: bool,
    /// When the next poll, heartbeat or try is due.
    due: Option<Moment>,
    had_outage: bool,
    reconnected_at: Option<Moment>,
    unannounced: bool,
    handed_over_at: Option<Moment>,
    taken_since: Option<Moment>,
}

#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub enum Phase {
    Waiting,
    Holding,
    Reclaiming,
    Failed,
    #[default]
    Ended,
}

#[derive(Clone, Copy, Debug)]
pub enum Order {
    Lock(LockCommand),
    EndSessions,
}

#[derive(Clone, Copy, Debug)]
pub enum Statement {
    Take,
    Reclaim,
    Heartbeat,
    Order(Order),
    /// The end of every session of the contender that began before this was sent.
    Close,
}

#[derive(Clone, Copy, Debug)]
pub struct Packet {
    pub who: usize,
    pub worker: u32,
    /// `None` opens one.
    pub session: Option<usize>,
    pub statement: Statement,
    pub sent_at: Moment,
}

#[derive(Clone, Copy, Debug)]
pub enum Reply {
    /// `yes` is whether the key was won, or for a check whether it is wanted back.
    Answer { packet: Packet, session: usize, yes: bool, in_the_gap: bool },
    /// `None` for a connection that could not be made.
    Broken(Option<usize>),
    /// With the time of a release that names this waiter.
    Release(Option<Moment>),
}

impl World {
    /// The time that a packet takes, in either direction.
    pub fn transit(&mut self, who: usize) -> Duration {
        self.contenders[who].silent_until.since(self.now) + millis(1) + self.any_time(10)
    }

    pub fn start_worker(&mut self, who: usize, phase: Phase, had_outage: bool) {
        let number = self.contenders[who].worker.number + 1;
        self.contenders[who].worker = Worker { number, phase, had_outage, ..Worker::default() };
        self.sleep(who, Duration::ZERO);
    }

    pub fn order(&mut self, who: usize, order: Order) {
        let worker = &mut self.contenders[who].worker;
        worker.orders.push_back(order);
        let number = worker.number;
        self.schedule(Duration::ZERO, Happening::WorkerWakes(who, number));
    }

    pub fn disconnect(&mut self, who: usize) {
        self.send(who, Statement::Close);
        self.start_worker(who, Phase::Ended, false);
    }

    fn sleep(&mut self, who: usize, pause: Duration) {
        let worker = &mut self.contenders[who].worker;
        worker.due = Some(self.now + pause);
        let number = worker.number;
        self.schedule(pause, Happening::WorkerWakes(who, number));
    }

    fn send(&mut self, who: usize, statement: Statement) {
        let worker = &mut self.contenders[who].worker;
        worker.is_busy = true;
        let packet = Packet {
            who,
            worker: worker.number,
            session: worker.session,
            statement,
            sent_at: self.now,
        };
        let transit = self.transit(who);
        self.schedule(transit, Happening::ToServer(packet));
    }

    fn emit(&mut self, who: usize, event: LockEvent) {
        self.feed(who, vec![Event::Lock(event)]);
    }

    pub fn wake_worker(&mut self, who: usize, number: u32) {
        let worker = &mut self.contenders[who].worker;
        if worker.number != number || worker.is_busy {
            return;
        }
        let is_connected = worker.session.is_some();
        let is_release = |order: &Order| matches!(order, Order::Lock(LockCommand::Release { .. }));
        match worker.phase {
            Phase::Waiting | Phase::Failed if worker.orders.iter().any(is_release) => {
                worker.phase = Phase::Ended;
                return self.emit(who, LockEvent::Released);
            }
            Phase::Holding | Phase::Reclaiming if is_connected => {
                if let Some(order) = worker.orders.pop_front() {
                    return self.send(who, Statement::Order(order));
                }
            }
            _ => {}
        }
        if worker.due.take_if(|due| *due <= self.now).is_some() {
            match worker.phase {
                Phase::Waiting => self.send(who, Statement::Take),
                Phase::Holding => self.send(who, Statement::Heartbeat),
                Phase::Reclaiming => self.send(who, Statement::Reclaim),
                Phase::Failed | Phase::Ended => {}
            }
        }
    }

    pub fn on_reply(&mut self, who: usize, number: u32, reply: Reply) {
        let worker = &mut self.contenders[who].worker;
        if worker.number != number {
            return;
        }
        match reply {
            Reply::Answer { packet, session, yes, in_the_gap }
                if worker.is_busy && worker.session == packet.session =>
            {
                (worker.is_busy, worker.session) = (false, Some(session));
                self.on_answer(who, packet, yes, in_the_gap);
            }
            Reply::Broken(session) if session == worker.session => self.on_broken(who),
            Reply::Release(handed_over_at) if worker.phase == Phase::Waiting => {
                (worker.unannounced, worker.handed_over_at) = (false, handed_over_at);
                self.sleep(who, Duration::ZERO);
            }
            Reply::Release(_) => self.emit(who, LockEvent::ReleaseHeard),
            Reply::Answer { .. } | Reply::Broken(_) => {}
        }
        self.wake_worker(who, number);
    }

    fn on_broken(&mut self, who: usize) {
        let contender = &mut self.contenders[who];
        let worker = &mut contender.worker;
        (worker.is_busy, worker.session, worker.had_outage) = (false, None, true);
        // What a waiter knew of the holder goes with its connection.
        (worker.unannounced, worker.handed_over_at) = (false, None);
        match worker.phase {
            Phase::Waiting if contender.policy.wait.is_over(self.now) => {
                worker.phase = Phase::Ended;
                self.emit(who, LockEvent::Failed(Failure::NoServer));
            }
            Phase::Waiting => self.sleep(who, millis(200)),
            Phase::Reclaiming => self.sleep(who, millis(50)),
            Phase::Holding => {
                worker.phase = Phase::Failed;
                self.emit(who, LockEvent::Disconnected("broken".into()));
            }
            Phase::Failed | Phase::Ended => {}
        }
    }

    fn on_answer(&mut self, who: usize, packet: Packet, yes: bool, in_the_gap: bool) {
        let (now, sent_at, contender) = (self.now, packet.sent_at, &mut self.contenders[who]);
        let (lease, worker) = (contender.policy.lease, &mut contender.worker);
        let next_heartbeat = (sent_at + lease.keepalive).since(now);
        if std::mem::take(&mut worker.had_outage) {
            worker.reconnected_at = Some(now);
        }
        let event = match packet.statement {
            Statement::Take if yes => {
                let is_recent =
                    |moment: &Moment| lease.survive.is_some_and(|limit| now.since(*moment) < limit);
                let predecessor = match worker.reconnected_at.map(|moment| moment + RECLAIM_GRACE) {
                    _ if worker.handed_over_at.take().filter(is_recent).is_some() => {
                        Predecessor::HandedOver
                    }
                    _ if worker.unannounced => Predecessor::Silent,
                    Some(until) if until > now => Predecessor::MayReconnectBy(until),
                    _ => Predecessor::Gone,
                };
                worker.phase = Phase::Holding;
                contender.came_in_the_gap = in_the_gap && predecessor == Predecessor::Gone;
                if predecessor == Predecessor::HandedOver {
                    self.count("hand-overs");
                }
                self.sleep(who, Duration::ZERO);
                LockEvent::Acquired {
                    sent_at,
                    predecessor,
                    earlier_sessions: self.random.u8(..4) == 0,
                }
            }
            Statement::Take if contender.policy.wait.is_over(now) => {
                worker.phase = Phase::Ended;
                LockEvent::Busy
            }
            Statement::Take => {
                worker.unannounced = true;
                return self.sleep(who, millis(200));
            }
            Statement::Reclaim if yes => {
                worker.phase = Phase::Holding;
                self.sleep(who, next_heartbeat);
                LockEvent::Reclaimed { sent_at }
            }
            Statement::Reclaim => {
                let taken_for = now.since(*worker.taken_since.get_or_insert(now));
                self.sleep(who, millis(50));
                if taken_for < millis(2000) {
                    return;
                }
                LockEvent::Taken
            }
            Statement::Heartbeat => {
                self.sleep(who, next_heartbeat);
                LockEvent::Heartbeat { sent_at }
            }
            Statement::Order(Order::Lock(LockCommand::Check)) => {
                LockEvent::Checked { sent_at, wanted_back: yes }
            }
            Statement::Order(Order::Lock(LockCommand::GiveBack)) => {
                (worker.phase, worker.unannounced) = (Phase::Waiting, false);
                return self.sleep(who, Duration::ZERO);
            }
            Statement::Order(Order::Lock(LockCommand::Release { .. })) => {
                worker.phase = Phase::Ended;
                LockEvent::Released
            }
            Statement::Order(Order::EndSessions | Order::Lock(LockCommand::EndEarlierSessions)) => {
                LockEvent::SessionsEnded
            }
            Statement::Order(Order::Lock(LockCommand::Keep)) | Statement::Close => return,
        };
        self.emit(who, event);
    }
}
