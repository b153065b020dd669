//! What a waiter finds out about the holders, for `Predecessors` to draw conclusions from.

use std::time::Duration;

use super::attempt::Attempt;
use super::waiter::Waiter;
use crate::connecting::{DbError, Notification};
use crate::list::entry::State;
use crate::list::inspect::Whom;
use crate::lock::announcement::Announcement;
use crate::lock::server::Watch;
use crate::time::Moment;

const TIMEOUT: Duration = Duration::from_secs(2);
const MINUTE: Duration = Duration::from_secs(60);
/// A holder is killed a twelfth of its lease before the server frees the key. Its silence has to be
/// seen to begin and to last within that, so it is watched this many times in a lease.
const WATCHES_PER_LEASE: u32 = 40;
const WATCH_PERIODS: [Duration; 2] = [Duration::from_millis(25), Duration::from_millis(1500)];

impl Waiter<'_> {
    pub fn on_notification(&mut self, attempt: &mut Attempt<'_>, notification: &Notification) {
        let own_backend = attempt.server.backend_pid();
        let Some(&key) = attempt
            .set
            .keys
            .iter()
            .find(|key| key.channel() == notification.channel)
        else {
            return;
        };
        if notification.sender == own_backend {
            return;
        }
        let announcement = Announcement::parse(&notification.payload);
        if let (Announcement::Ticket(ticket), Some(queue)) = (announcement, &mut attempt.queue) {
            queue.line.on_left(self.now(), ticket);
        }
        self.next_holders_poll = None;
        self.predecessors
            .on_announced(key, notification.sender, announcement);
        if announcement
            == (Announcement::Released {
                next: Some(own_backend),
            })
        {
            self.predecessors
                .on_handed_over(key, attempt.notified_until);
        }
    }

    /// Reads those that came with earlier answers.
    pub fn read_notifications(&mut self, attempt: &mut Attempt<'_>) -> Result<(), DbError> {
        while let Some(notification) = attempt.server.take_notification()? {
            self.on_notification(attempt, &notification);
        }
        if attempt.server.is_up_to_date() {
            attempt.notified_until = attempt
                .notified_until
                .max(attempt.server.last_ack_sent_at());
        }
        Ok(())
    }

    pub fn poll_holders(&mut self, attempt: &mut Attempt<'_>) -> Result<(), DbError> {
        let entries = attempt
            .server
            .entries(&attempt.set.keys, Whom::Holders, TIMEOUT)?;
        let mut pglocks = Vec::new();
        let mut has_others = false;
        for entry in entries.unwrap_or_default() {
            if entry.state > State::Reclaiming
                || entry.backend == Some(attempt.server.backend_pid())
            {
                continue;
            }
            // A backend that has no name any more may have been a pglock's.
            if entry.identity().is_none() && entry.activity.is_known {
                has_others = true;
            } else if let Some(backend) = entry.backend {
                pglocks.push((entry.key, backend, entry.mode));
            }
        }
        // A pglock that does not queue may take another program's place with no NOTIFY.
        let pause = (self.time_waited() / 4).clamp(Duration::from_secs(1), MINUTE);
        self.next_holders_poll = Some(
            self.now()
                + if pglocks.is_empty() {
                    pause
                } else {
                    60 * pause
                },
        );
        self.predecessors
            .on_holders(self.now(), &pglocks, has_others);
        Ok(())
    }

    /// With a record, sees whether an exclusive holder has gone silent, so that its lease need not
    /// be waited out twice. Returns when to do so again, unless there is nothing to watch.
    pub fn watch_holder(&mut self, attempt: &mut Attempt<'_>) -> Result<Option<Moment>, DbError> {
        // A nested pglock that needs only a slot has no key.
        if attempt.set.keys.is_empty() {
            return Ok(None);
        }
        if self.now() < self.next_watch {
            return Ok(Some(self.next_watch));
        }
        let pause = match attempt.server.watch(&attempt.set.keys) {
            Ok(None) => return Ok(None),
            Ok(Some(Watch {
                unfinished,
                activity,
            })) => {
                let sent_at = attempt.server.last_ack_sent_at();
                for (&key, activity) in attempt.set.keys.iter().zip(activity) {
                    self.predecessors
                        .on_watched(self.now(), key, &unfinished, activity, sent_at);
                }
                match unfinished.iter().map(|run| run.lease).min() {
                    Some(lease) => {
                        (lease / WATCHES_PER_LEASE).clamp(WATCH_PERIODS[0], WATCH_PERIODS[1])
                    }
                    None => WATCH_PERIODS[1] / 4,
                }
            }
            // The winner is the one to complain.
            Err(error) if error.is_rejection => MINUTE,
            Err(error) => return Err(error),
        };
        self.next_watch = self.now() + pause;
        Ok(Some(self.next_watch))
    }
}
