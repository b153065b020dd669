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
const LONGEST_TTL: Duration = Duration::from_secs(24 * 24 * 3600);
const SHORTEST_KEEPALIVE: Duration = Duration::from_millis(10);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Lease {
    pub ttl: Duration,
    pub keepalive: Duration,
    pub kill_after: Duration,
}

impl Lease {
    pub fn new(
        ttl: Option<Duration>,
        keepalive: Option<Duration>,
        kill_after: Option<Duration>,
    ) -> Result<Self> {
        ensure!(
            keepalive.is_none_or(|period| period >= SHORTEST_KEEPALIVE),
            "--keepalive must be at least 10ms"
        );
        // Half the ttl is for an outage and a tenth for the answer and for KILL to take effect.
        // That leaves two fifths, of which a defaulted value takes a sixth of the ttl.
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
            keepalive: keepalive.unwrap_or(beside(kill_after)),
            kill_after: kill_after.unwrap_or(beside(keepalive)),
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

    /// The silence after which the job gets TERM.
    pub fn until_term(&self) -> Duration {
        self.until_kill() - self.kill_after
    }

    /// The silence after which the job gets KILL.
    pub fn until_kill(&self) -> Duration {
        self.ttl - self.ttl / 12
    }

    /// The silence after which a job is no longer worth starting.
    pub fn until_stale(&self) -> Duration {
        self.ttl / 2
    }

    /// How long a stopped keeper may lie before it has to wake and send a heartbeat.
    pub fn until_overdue(&self) -> Duration {
        self.keepalive + self.ttl / 12
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn seconds(count: u64) -> Option<Duration> {
        Some(Duration::from_secs(count))
    }

    #[test]
    fn defaults_are_sixths_of_a_minute() {
        let lease = Lease::new(None, None, None).unwrap();
        let times =
            [lease.ttl, lease.keepalive, lease.kill_after, lease.until_term(), lease.until_kill()];
        assert_eq!(times.map(|time| time.as_secs()), [60, 10, 10, 45, 55]);
    }

    #[test]
    fn only_a_given_ttl_can_be_too_short() {
        assert_eq!(Lease::new(None, None, seconds(70)).unwrap().ttl.as_secs(), 301);
        assert!(Lease::new(seconds(60), None, seconds(70)).is_err());
        assert!(Lease::new(seconds(60), seconds(12), seconds(12)).is_ok());
        assert!(Lease::new(seconds(60), seconds(12), seconds(13)).is_err());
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
            assert!(lease.until_term() + lease.kill_after < lease.ttl);
        }
        assert!(accepted > 10_000);
    }
}
