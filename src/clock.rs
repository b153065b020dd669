//! Time on a clock that runs on while the machine is suspended, as the server's does.

use std::ops::Add;
use std::time::Duration;

use crate::sys;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Moment(Duration);

impl Moment {
    pub fn now() -> Self {
        let now = sys::CLOCK.now().expect("the system clock is readable");
        Self(now.into())
    }

    pub fn after(delay: Duration) -> Self {
        Self::now() + delay
    }

    pub fn elapsed(self) -> Duration {
        Self::now().0.saturating_sub(self.0)
    }

    pub fn remaining(self) -> Duration {
        self.0.saturating_sub(Self::now().0)
    }

    pub fn has_passed(self) -> bool {
        self <= Self::now()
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
