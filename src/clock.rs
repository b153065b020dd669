//! Reading the clock.

use std::time::Duration;

use crate::model::time::Moment;
use crate::sys;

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
    nix::time::ClockId::CLOCK_THREAD_CPUTIME_ID.now().map(Duration::from).unwrap_or_default()
}
