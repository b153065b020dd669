//! Skipping the start delay of `--survive` after a clean release.
//!
//! An exclusive holder whose job has ended knows that no job runs under the key. Its release names
//! one waiter, with the server's time. Everybody else has to hold the key for the whole delay first,
//! so if that waiter wins within half of it, no job can have started in between.
//!
//! A follower behind a pooler hears no release. For it, the leader takes the offer marker before it
//! lets go, and keeps that until somebody has the key. No job starts while the marker is held, so a
//! winner that has the key both before and after the marker goes is the first since the leader.

use std::time::Duration;

use super::attempt::{Attempt, Win};
use super::backend::Transaction;
use super::inspect::{self, Whom};
use super::sql::{self, NOW};
use crate::model::key::Key;
use crate::model::listing::State;
use crate::model::time::Moment;
use crate::pg::{DbError, Notification};

/// Long enough for several polls, or for a distant follower's round trips.
const OFFER_TIME: Duration = Duration::from_secs(1);
const OFFER_POLL: Duration = Duration::from_millis(10);

pub struct HandOver {
    pub channel: String,
    backend: i32,
    /// In seconds since 1970, on the server's clock.
    released_at: f64,
    heard_at: Moment,
}

/// For each of our keys that has a waiter, the expression for a payload that names the first one.
/// It has to be evaluated while the key is still held.
pub fn payloads(
    attempt: &mut Attempt<'_>,
    timeout: Duration,
) -> Result<Vec<(Key, String)>, DbError> {
    let keys = if attempt.set.shared { &[][..] } else { &attempt.set.keys };
    let entries = inspect::on_keys(&mut attempt.backend, keys, Whom::Contenders, timeout)?
        .unwrap_or_default();
    let payload = |&key: &Key| {
        let first = entries
            .iter()
            .find(|entry| entry.key == key && matches!(entry.state, State::Queued(_)))?;
        Some((key, format!("'next {} ' || {NOW}", first.backend?)))
    };
    Ok(keys.iter().filter_map(payload).collect())
}

impl HandOver {
    pub fn parse(notification: &Notification) -> Option<Self> {
        let (backend, time) = notification.payload.strip_prefix("next ")?.split_once(' ')?;
        Some(Self {
            channel: notification.channel.clone(),
            backend: backend.parse().ok()?,
            released_at: time.parse().ok()?,
            heard_at: Moment::now(),
        })
    }

    /// Whether every key that the attempt has just won was handed over to it, recently enough by
    /// both the server's clock and ours.
    pub fn cover(hand_overs: &[Self], attempt: &mut Attempt<'_>) -> Result<bool, DbError> {
        let Some(limit) = attempt.request.lease.survive else {
            return Ok(false);
        };
        let ours = |key: &Key| {
            let is_ours =
                |it: &&Self| (it.backend, &it.channel) == (attempt.backend.pid, &key.channel());
            hand_overs.iter().find(is_ours).filter(|it| it.heard_at.elapsed() < limit)
        };
        let Some(ours) = attempt.set.keys.iter().map(ours).collect::<Option<Vec<_>>>() else {
            return Ok(false);
        };
        let now: f64 = attempt.backend.query(&format!("SELECT {NOW} AS now"))?.get("now")?;
        Ok(ours.iter().all(|it| (0.0..limit.as_secs_f64()).contains(&(now - it.released_at))))
    }
}

/// Gives the keys back with `unlock`, under the offer marker. A transaction is left open, and the
/// marker goes with it.
pub fn offer(attempt: &mut Attempt<'_>, unlock: &str) -> Result<(), DbError> {
    let Attempt { backend, set, .. } = attempt;
    let markers =
        set.keys.iter().map(|key| sql::call("advisory_xact_lock", key.offer_marker(), true));
    backend.run(&format!("{}; {unlock}", sql::select(markers)), Transaction::Open)?;
    let (until, is_available) =
        (Moment::after(OFFER_TIME), format!("SELECT {} AS available", sql::is_available(set)));
    // A key that is busy only once may have met a follower's test.
    let mut times_busy = 0;
    while times_busy < 2 && !until.has_passed() {
        std::thread::sleep(OFFER_POLL);
        times_busy =
            if backend.query(&is_available)?.is_true("available") { 0 } else { times_busy + 1 };
    }
    Ok(())
}

/// Call it right after winning. Returns whether every key was on offer, and is no longer.
pub fn accept_offer(attempt: &mut Attempt<'_>, win: Win) -> Result<bool, DbError> {
    if !win.was_offered {
        return Ok(false);
    }
    let Attempt { backend, set, .. } = attempt;
    let until = Moment::after(OFFER_TIME);
    while !until.has_passed() {
        std::thread::sleep(OFFER_POLL);
        if backend
            .query(&format!("SELECT {} AS unoffered", sql::nobody_offers(&set.keys)))?
            .is_true("unoffered")
        {
            return Ok(true);
        }
    }
    Ok(false)
}
