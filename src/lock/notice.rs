//! Making a long wait visible: a live line at a terminal, one line anywhere else.

use std::io::stderr;
use std::time::Duration;

use nix::unistd::{getpgrp, tcgetpgrp};

use crate::clock::Moment;
use crate::duration::brief;
use crate::say::{self, Volume};

const SECOND: Duration = Duration::from_secs(1);

pub struct Notice {
    began: Moment,
    /// When there is next something to show.
    pub due: Option<Moment>,
    /// Reading `pg_locks` is too dear to do every second.
    holder: Option<(String, Moment)>,
    place: Option<usize>,
}

impl Notice {
    /// `-E 0` says that a busy lock is no news, and cron mails any output.
    pub fn new(conflict_status: u8) -> Self {
        let began = Moment::now();
        let due = match say::volume() {
            Volume::Quiet => None,
            _ if is_watched() => Some(began + SECOND),
            Volume::Normal if conflict_status == 0 => None,
            _ => Some(began + 2 * SECOND),
        };
        Self { began, due, holder: None, place: None }
    }

    /// `obstacle` gives the sentence about the holder, short if asked for a live line.
    pub fn show_if_due<E>(
        &mut self,
        place: Option<usize>,
        obstacle: impl FnOnce(bool) -> Result<String, E>,
    ) -> Result<(), E> {
        if !self.due.is_some_and(Moment::has_passed) {
            return Ok(());
        }
        let queue = place.map(|place| format!(", #{place} in line")).unwrap_or_default();
        if !is_watched() {
            self.due = None;
            say::warn(format_args!("waiting{queue}: {}", obstacle(false)?));
            return Ok(());
        }
        let (holder, stale) = match self.holder.take() {
            Some((holder, stale)) if place == self.place && !stale.has_passed() => (holder, stale),
            _ => (obstacle(true)?, Moment::after(3 * SECOND)),
        };
        let waited = Duration::from_secs(self.began.elapsed().as_secs());
        say::status(format_args!("waiting {}{queue}: {holder}", brief(waited)));
        (self.holder, self.place) = (Some((holder, stale)), place);
        self.due = Some(self.began + waited + SECOND);
        Ok(())
    }
}

impl Drop for Notice {
    fn drop(&mut self) {
        say::clear_status();
    }
}

/// A background job would scribble over the prompt.
fn is_watched() -> bool {
    tcgetpgrp(stderr()) == Ok(getpgrp())
        && std::env::var_os("TERM").is_none_or(|term| term != "dumb")
}
