//! The arithmetic that has the job dead before the server gives up on a silent holder.
//!
//! Every time here counts from when the last answered heartbeat was *sent*. The server's timer
//! started no earlier than that, so our count can only be early.

use std::time::Duration;

use anyhow::{Result, ensure};

use crate::duration::brief;

const DEFAULT_TTL: Duration = Duration::from_secs(60);
const SHORTEST_TTL: Duration = Duration::from_millis(100);
/// The server's timeouts are 32-bit milliseconds.
pub const LONGEST_TTL: Duration = Duration::from_secs(24 * 24 * 3600);
const SHORTEST_OUTAGE: Duration = Duration::from_secs(1);
const LONGEST_DEFAULT_KEEPALIVE: Duration = Duration::from_secs(5);
/// The longest that an answer may take before the job is paused. Patroni promotes after 20 s or
/// more.
const LONGEST_STALL: Duration = Duration::from_secs(10);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Lease {
    pub ttl: Duration,
    pub keepalive: Duration,
    pub kill_after: Duration,
    /// The longest outage that the job runs through, with `--survive`.
    pub survive: Option<Duration>,
}

/// The silence after which a job gets KILL, where another may start after `until_expiry`. The
/// readers of the record count on this, whatever their version.
pub fn until_kill(until_expiry: Duration) -> Duration {
    until_expiry - until_expiry / 12
}

fn default_keepalive(ttl: Duration) -> Duration {
    (ttl / 12).min(LONGEST_DEFAULT_KEEPALIVE)
}

impl Lease {
    /// Every contender holds the lock for twice `outage` before it starts, whatever its other
    /// options, so a holder that has lost its connection has that long.
    pub fn surviving(
        outage: Duration,
        ttl: Option<Duration>,
        keepalive: Option<Duration>,
        kill_after: Option<Duration>,
    ) -> Result<Self> {
        ensure!(
            (SHORTEST_OUTAGE..=LONGEST_TTL / 2).contains(&outage),
            "--survive must be between 1s and 12 days"
        );
        let outage = Duration::from_millis(outage.as_millis() as u64);
        let ttl = ttl.unwrap_or(2 * outage);
        ensure!(
            (2 * outage..=LONGEST_TTL).contains(&ttl),
            "with --survive {}, the --ttl must be between {} and 24 days; or leave it out",
            brief(outage),
            brief(2 * outage)
        );
        // After the outage, a sixth of its length is left for reconnecting.
        let room = outage * 2 / 3;
        let beside = |other: Option<Duration>, usual: Duration| {
            room.saturating_sub(other.unwrap_or_default())
                .clamp(outage / 20, usual)
        };
        let lease = Self {
            ttl: Duration::from_millis(ttl.as_millis() as u64),
            keepalive: keepalive.unwrap_or(beside(kill_after, outage / 6)),
            kill_after: kill_after.unwrap_or(beside(keepalive, outage / 3)),
            survive: Some(outage),
        };
        ensure!(
            lease.keepalive + lease.kill_after <= room,
            "--keepalive {} and --kill-after {} do not fit in --survive {}: together they may \
             take two thirds of it; lower them, or leave them out",
            brief(lease.keepalive),
            brief(lease.kill_after),
            brief(outage)
        );
        Ok(lease)
    }

    pub fn new(
        ttl: Option<Duration>,
        keepalive: Option<Duration>,
        kill_after: Option<Duration>,
    ) -> Result<Self> {
        // Half the ttl is for an outage and a tenth for the answer and for KILL to take effect.
        // That leaves two fifths, of which a defaulted value takes at most a sixth of the ttl.
        let roomy = match (keepalive, kill_after) {
            (Some(keepalive), Some(kill_after)) => (keepalive + kill_after) * 5 / 2,
            (Some(given), None) | (None, Some(given)) => given * 30 / 7,
            (None, None) => Duration::ZERO,
        };
        let roomy = Duration::from_secs(roomy.as_secs() + 1);
        let ttl = ttl.unwrap_or(DEFAULT_TTL.max(roomy));
        ensure!(
            (SHORTEST_TTL..=LONGEST_TTL).contains(&ttl),
            "the --ttl would be {}, and must be between 100ms and 24 days",
            brief(ttl)
        );
        let ttl = Duration::from_millis(ttl.as_millis() as u64);

        let room = ttl * 2 / 5;
        let beside = |other: Option<Duration>| {
            let left = room.saturating_sub(other.unwrap_or_default());
            left.clamp(ttl / 20, ttl / 6)
        };
        let lease = Self {
            ttl,
            keepalive: keepalive.unwrap_or(beside(kill_after).min(default_keepalive(ttl))),
            kill_after: kill_after.unwrap_or(beside(keepalive)),
            survive: None,
        };
        ensure!(
            lease.keepalive + lease.kill_after <= room,
            "--keepalive {} and --kill-after {} do not fit in --ttl {}: together they may take \
             two fifths of it; raise --ttl to {}s, or leave it out",
            brief(lease.keepalive),
            brief(lease.kill_after),
            brief(ttl),
            roomy.as_secs()
        );
        Ok(lease)
    }

    /// How long a winner under `--survive` holds the lock before it starts, where there is no
    /// record.
    pub fn start_delay(&self) -> Duration {
        2 * self.survive.unwrap_or_default()
    }

    /// The silence after which another job may start.
    pub fn until_expiry(&self) -> Duration {
        if self.survive.is_some() {
            self.start_delay()
        } else {
            self.ttl
        }
    }

    /// How late an answer may be before the job is paused. A short ttl still leaves a slow link a
    /// second.
    fn tolerated_stall(&self) -> Duration {
        let least = (self.ttl / 3).min(Duration::from_secs(1));
        (self.ttl / 6).clamp(least, LONGEST_STALL)
    }

    /// How long nothing may confirm the lock before the job is paused.
    pub fn until_pause(&self) -> Duration {
        self.keepalive.max(default_keepalive(self.ttl)) + self.tolerated_stall()
    }

    /// The silence after which the job gets TERM.
    pub fn until_term(&self) -> Duration {
        self.until_kill() - self.kill_after
    }

    /// The silence after which the job gets KILL.
    pub fn until_kill(&self) -> Duration {
        until_kill(self.until_expiry())
    }

    /// The silence after which a job is no longer worth starting.
    pub fn until_stale(&self) -> Duration {
        self.until_expiry() / 2
    }

    /// How long an answer may take before we search for the primary on other connections.
    pub fn until_search(&self) -> Duration {
        // A slow link is no reason, however short the keepalive.
        self.keepalive
            .max(Duration::from_secs(1))
            .min(self.until_expiry() / 4)
    }

    /// The silence after which that begins, for a holder. It leaves a new connection time to
    /// confirm the lock before the job would be paused.
    pub fn until_reconnect(&self) -> Duration {
        if self.survive.is_some() {
            return self.keepalive + self.until_search();
        }
        self.keepalive + self.until_search().min(self.tolerated_stall() / 2)
    }

    /// How long a write to the record may take before the job starts, or after it has ended.
    pub fn write_timeout(&self) -> Duration {
        (self.until_expiry() / 2).min(Duration::from_secs(10))
    }

    /// How long a holder's other statements may take. They must leave the next heartbeat its time.
    pub fn diagnostic_timeout(&self) -> Duration {
        (self.keepalive / 2).min(Duration::from_secs(1))
    }

    /// How long the monitor may stay stopped before it has to wake and send a heartbeat.
    pub fn until_overdue(&self) -> Duration {
        self.keepalive + (self.until_expiry() / 12).min(self.tolerated_stall() / 4)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn seconds(count: u64) -> Option<Duration> {
        Some(Duration::from_secs(count))
    }

    #[test]
    fn the_defaults() {
        let lease = Lease::new(None, None, None).unwrap();
        let times = [
            lease.ttl,
            lease.keepalive,
            lease.kill_after,
            lease.until_reconnect(),
            lease.until_pause(),
            lease.until_term(),
            lease.until_kill(),
        ];
        assert_eq!(
            times.map(|time| time.as_secs()),
            [60, 5, 10, 10, 15, 45, 55]
        );
    }

    #[test]
    fn only_a_given_ttl_can_be_too_short() {
        assert_eq!(
            Lease::new(None, None, seconds(70)).unwrap().ttl.as_secs(),
            301
        );
        assert!(Lease::new(seconds(60), None, seconds(70)).is_err());
        assert!(Lease::new(seconds(60), seconds(12), seconds(12)).is_ok());
        assert!(Lease::new(seconds(60), seconds(12), seconds(13)).is_err());
    }

    #[test]
    fn every_accepted_survive_outlasts_its_outage_and_ends_within_the_delay() {
        let mut random = fastrand::Rng::with_seed(11);
        let mut accepted = 0;
        for _ in 0..20_000 {
            let outage = Duration::from_millis(random.u64(1000..100_000));
            let [ttl, keepalive, kill_after] = [4.0, 0.5, 0.8]
                .map(|most| random.bool().then(|| outage.mul_f64(random.f64() * most)));
            let Ok(lease) = Lease::surviving(outage, ttl, keepalive, kill_after) else {
                assert!(ttl.or(keepalive).or(kill_after).is_some());
                continue;
            };
            accepted += 1;
            assert_eq!(lease.start_delay(), 2 * outage);
            assert!(lease.keepalive + outage + outage / 7 < lease.until_term());
            assert!(lease.until_kill() < lease.start_delay().min(lease.ttl));
            assert!(lease.until_overdue() < lease.until_stale());
            assert!(lease.until_reconnect() < lease.until_term());
        }
        assert!(accepted > 10_000);
    }

    #[test]
    fn every_accepted_lease_keeps_the_promise() {
        let mut random = fastrand::Rng::with_seed(3);
        let mut any = || {
            let scale = random.u32(2..9);
            let millis = random.u64(100..=10u64.pow(scale));
            random.bool().then_some(Duration::from_millis(millis))
        };
        let mut accepted = 0;
        for _ in 0..20_000 {
            let (ttl, keepalive, kill_after) = (any(), any(), any());
            let Ok(lease) = Lease::new(ttl, keepalive, kill_after) else {
                assert!(ttl.is_some(), "{keepalive:?} {kill_after:?}");
                continue;
            };
            accepted += 1;
            assert_eq!(ttl.unwrap_or(lease.ttl), lease.ttl);
            assert_eq!(keepalive.unwrap_or(lease.keepalive), lease.keepalive);
            assert_eq!(kill_after.unwrap_or(lease.kill_after), lease.kill_after);
            assert!(lease.keepalive + lease.ttl / 2 < lease.until_term());
            assert!(lease.until_overdue() < lease.until_stale());
            assert!(lease.until_overdue() < lease.until_pause());
            assert!(lease.until_reconnect() < lease.until_pause());
            assert!(lease.until_pause() < lease.until_term());
            assert!(keepalive.is_some() || lease.until_pause() <= Duration::from_secs(15));
            assert!(lease.until_term() + lease.kill_after < lease.ttl);
        }
        assert!(accepted > 10_000);
    }
}
