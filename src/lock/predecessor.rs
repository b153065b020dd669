//! What a waiter in the queue knows of the holder that it is waiting behind.
//!
//! A pglock that lets go says so. If its key comes free with no such word, it may have lost its
//! connection and still be running its job.

use std::time::Duration;

use super::attempt::{Attempt, Win};
use super::hand_over::{self, HandOver};
use super::inspect::{self, Whom};
use super::line::POLL;
use crate::model::event::Predecessor;
use crate::model::listing::State;
use crate::model::time::Moment;
use crate::pg::{DbError, Notification};

pub struct PredecessorWatch {
    began: Moment,
    /// Whether a try has failed, and no release has been announced since.
    unannounced: bool,
    /// True unless `pg_locks` has shown otherwise since the line last moved.
    behind_pglock: bool,
    next_look: Option<Moment>,
    hand_overs: Vec<HandOver>,
}

/// A waiter that leaves the queue announces its ticket, and a holder that lets go anything else.
pub fn is_release(notification: &Notification) -> bool {
    notification.payload.parse::<i64>().is_err()
}

impl PredecessorWatch {
    /// In a line that moves quickly, nobody stays first for long enough to read `pg_locks`.
    pub fn new(is_first: bool) -> Self {
        let began = Moment::now();
        let next_look = is_first.then_some(began);
        Self { began, unannounced: false, behind_pglock: true, next_look, hand_overs: Vec::new() }
    }

    pub fn on_notification(&mut self, notification: &Notification) {
        self.unannounced &= !is_release(notification);
        (self.behind_pglock, self.next_look) = (true, None);
        self.hand_overs
            .retain(|earlier| earlier.channel != notification.channel || !is_release(notification));
        self.hand_overs.extend(HandOver::parse(notification));
    }

    pub fn on_failed_try(&mut self, attempt: &mut Attempt<'_>) -> Result<(), DbError> {
        self.unannounced = true;
        if !self.next_look.get_or_insert(Moment::after(POLL / 2)).has_passed() {
            return Ok(());
        }
        let holders = match attempt.diagnostic_timeout() {
            Some(timeout) => {
                inspect::on_keys(&mut attempt.backend, &attempt.set.keys, Whom::Holders, timeout)?
            }
            None => None,
        };
        self.behind_pglock = holders.is_none_or(|entries| {
            let mut holders = entries.iter().filter(|entry| entry.state <= State::Reclaiming);
            holders.any(|holder| holder.identity().is_some() || !holder.activity.is_known)
        });
        // A pglock that does not queue may take another program's place unannounced.
        let pause =
            (self.began.elapsed() / 4).clamp(Duration::from_secs(1), Duration::from_secs(60));
        self.next_look = Some(Moment::after(if self.behind_pglock { 60 * pause } else { pause }));
        Ok(())
    }

    /// Call it right after winning.
    pub fn predecessor(&self, attempt: &mut Attempt<'_>, win: Win) -> Result<Predecessor, DbError> {
        // A leader that could not read the queue in time names nobody, and makes an offer instead.
        let handed_over =
            HandOver::cover(&self.hand_overs, attempt)? || hand_over::accept_offer(attempt, win)?;
        Ok(if handed_over {
            Predecessor::HandedOver
        } else if self.unannounced && self.behind_pglock {
            Predecessor::Silent
        } else {
            Predecessor::Gone
        })
    }
}
