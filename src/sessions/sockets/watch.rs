//! The thread that reads the job's sockets.

use std::sync::mpsc::{self, RecvTimeoutError};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use super::reader::{Reader, Sockets};
use crate::sessions::evidence::JobSockets;
use crate::sys;
use crate::time::{Moment, thread_time};

/// The time between readings grows with the job's age, from the first of these to the second.
const PERIODS: [Duration; 2] = [Duration::from_millis(20), Duration::from_secs(1)];
/// On a big job or a crowded host the period is longer, so that reading takes 1% of a core.
const PERIOD_PER_COST: u32 = 100;
/// Any job may spend this much on a reading, which matters while it is young.
const FREE_COST: Duration = Duration::from_millis(5);
/// It may also be this far over its 1%. A new socket makes for a costly reading, and a job that has
/// just opened one is the most likely to open another, or to send a statement.
const BURST_COST: Duration = Duration::from_millis(100);

/// It carries the channel for its answer.
type Request = mpsc::Sender<()>;

/// Dropping it ends the thread.
pub struct SocketWatch {
    /// When the thread starts, and with what. Most short jobs are over before one is worth starting.
    unstarted: Option<(Moment, Reader, mpsc::Receiver<Request>)>,
    requests: mpsc::Sender<Request>,
    seen: Arc<Mutex<Sockets>>,
    /// Whether a signal was sent before the reading for it was done.
    was_late: bool,
    began_at: Moment,
}

impl SocketWatch {
    /// The job began no earlier than `began_at`.
    pub fn new(reader: Reader, began_at: Moment) -> Self {
        let (requests, received) = mpsc::channel();
        Self {
            unstarted: Some((Moment::after(PERIODS[0]), reader, received)),
            requests,
            seen: Arc::default(),
            was_late: false,
            began_at,
        }
    }

    pub fn starts_at(&self) -> Option<Moment> {
        self.unstarted.as_ref().map(|&(moment, ..)| moment)
    }

    pub fn start_if_due(&mut self) {
        if self.starts_at().is_some_and(Moment::has_passed) {
            self.start();
        }
    }

    /// If no thread can be had, every request fails at once.
    fn start(&mut self) {
        if let Some((_, reader, received)) = self.unstarted.take() {
            let seen = Arc::clone(&self.seen);
            let _ = sys::spawn_thread("sockets", move || keep_reading(reader, &received, &seen));
        }
    }

    /// Has the sockets read now, and often from now on. Waits for that, but not past `until`.
    pub fn read_now(&mut self, until: Moment) {
        self.start();
        let (done, is_done) = mpsc::channel();
        let _ = self.requests.send(done);
        self.was_late |= is_done.recv_timeout(until.remaining()).is_err();
    }

    pub fn so_far(&self) -> JobSockets {
        let mut sockets = self
            .seen
            .lock()
            .map(|seen| seen.clone())
            .unwrap_or_default();
        let now = Moment::now();
        // A socket that closed before the job was stopped did so in the ordinary way.
        let ending_since = sockets.ending_since.unwrap_or(now);
        for seen in sockets.by_inode.values_mut() {
            seen.is_recent = seen
                .closed_by
                .is_none_or(|closed| closed >= ending_since - PERIODS[0]);
        }
        let lately = (now - 2 * sockets.period.max(PERIODS[1])).min(ending_since);
        JobSockets {
            sockets: sockets.by_inode.into_values().collect(),
            has_unread: self.was_late || sockets.unread_at.is_some_and(|at| at >= lately),
            began_at: self.began_at,
            signalled_at: ending_since,
            ended_at: now,
            ..JobSockets::none()
        }
    }
}

fn keep_reading(mut reader: Reader, requests: &mpsc::Receiver<Request>, seen: &Mutex<Sockets>) {
    let (mut since, mut sockets) = (Moment::now(), Sockets::default());
    let mut budget = Budget { paid_at: since };
    let mut request = requests.try_recv().ok();
    loop {
        let began = thread_time();
        if request.is_some() {
            since = Moment::now();
            sockets.ending_since.get_or_insert(since);
        }
        reader.read(&mut sockets, request.is_some());
        if let Ok(mut seen) = seen.lock() {
            seen.clone_from(&sockets);
        }
        if let Some(done) = &request {
            let _ = done.send(());
        }

        let cost = thread_time().saturating_sub(began);
        let by_age = (since.elapsed() / 4).clamp(PERIODS[0], PERIODS[1]);
        sockets.period = by_age.max(budget.spend(cost, Moment::now()));
        request = match requests.recv_timeout(sockets.period) {
            Ok(done) => Some(done),
            Err(RecvTimeoutError::Timeout) => None,
            Err(RecvTimeoutError::Disconnected) => return,
        };
    }
}

/// The processor time that readings may take.
struct Budget {
    /// When those so far will have taken no more than their share.
    paid_at: Moment,
}

impl Budget {
    /// Returns how long the next reading must wait.
    fn spend(&mut self, cost: Duration, now: Moment) -> Duration {
        if cost <= FREE_COST {
            return Duration::ZERO;
        }
        let period = cost * PERIOD_PER_COST;
        let burst_end = now + BURST_COST * PERIOD_PER_COST;
        // The readings for signals do not wait, and must not add up to a longer period.
        self.paid_at = self.paid_at.clamp(now, burst_end) + period;
        self.paid_at.since(burst_end)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_few_costly_readings_delay_nothing_and_many_take_one_percent() {
        let cost = Duration::from_millis(20);
        let mut now = Moment(Duration::from_secs(1));
        let mut budget = Budget { paid_at: now };
        let mut pauses = Vec::new();
        for _ in 0..8 {
            let pause = budget.spend(cost, now);
            pauses.push(pause.as_secs());
            now = now + pause;
        }
        assert_eq!(pauses, [0, 0, 0, 0, 0, 2, 2, 2]);

        for _ in 0..100 {
            assert_eq!(budget.spend(cost, now), Duration::from_secs(2));
        }
        // A quiet hour saves up no more than that.
        now = now + Duration::from_secs(3600);
        assert_eq!(budget.spend(6 * cost, now), Duration::from_secs(2));
    }
}
