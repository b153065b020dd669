//! Points in time, and how long to wait for a lock.

use std::ops::{Add, Sub};
use std::time::Duration;

use crate::sys;

pub const SECOND: Duration = Duration::from_secs(1);

/// The time since boot, on a clock that runs on during suspend, as the server's does.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Moment(pub Duration);

impl Moment {
    /// Zero if `earlier` is in fact later.
    pub fn since(self, earlier: Self) -> Duration {
        self.0.saturating_sub(earlier.0)
    }

    /// This moment, or `limit` if there is one and it comes first.
    pub fn capped(self, limit: Option<Self>) -> Self {
        limit.map_or(self, |limit| limit.min(self))
    }
}

impl Add<Duration> for Moment {
    type Output = Self;

    fn add(self, delay: Duration) -> Self {
        Self(self.0 + delay)
    }
}

impl Sub<Duration> for Moment {
    type Output = Self;

    /// It goes back no further than the boot.
    fn sub(self, time: Duration) -> Self {
        Self(self.0.saturating_sub(time))
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum WaitPolicy {
    NoWait,
    Until(Moment),
    Forever,
    /// For ever, also for a server that is not up yet, and again after losing the lock.
    Leader,
}

impl WaitPolicy {
    pub fn deadline(self) -> Option<Moment> {
        match self {
            Self::Until(deadline) => Some(deadline),
            _ => None,
        }
    }

    pub fn is_over(self, now: Moment) -> bool {
        self == Self::NoWait || self.deadline().is_some_and(|deadline| deadline <= now)
    }
}

impl Moment {
    pub fn now() -> Self {
        let now = sys::CLOCK.now().expect("the system clock is readable");
        Self(now.into())
    }

    pub fn after(delay: Duration) -> Self {
        Self::now() + delay
    }

    pub fn elapsed(self) -> Duration {
        Self::now().since(self)
    }

    pub fn remaining(self) -> Duration {
        self.since(Self::now())
    }

    pub fn has_passed(self) -> bool {
        self <= Self::now()
    }
}

/// The processor time that this thread has used.
pub fn thread_time() -> Duration {
    nix::time::ClockId::CLOCK_THREAD_CPUTIME_ID
        .now()
        .map(Duration::from)
        .unwrap_or_default()
}
