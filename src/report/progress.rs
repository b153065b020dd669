//! Making a long wait visible: a live line at a terminal, one line anywhere else.

use std::io::stderr;
use std::time::Duration;

use nix::unistd::{getpgrp, tcgetpgrp};

use super::subject::Subject;
use super::{Verbosity, holders};
use crate::duration::brief;
use crate::lock::messages::Progress;
use crate::nest::client::is_ancestor;
use crate::notice::Delay;
use crate::time::{Moment, SECOND};

pub struct ProgressLine {
    began: Moment,
    due: Option<Moment>,
    /// When the job will start, once the lock is held.
    starts_at: Option<Moment>,
    /// Whether that is the start delay of `--survive`.
    is_start_delay: bool,
    /// Whether the next description was asked for only in case the holder is our own ancestor.
    is_early: bool,
    /// Whether we have asked for a description. One is also asked for on behalf of systemd.
    has_asked: bool,
    told_of_wait: bool,
    told_of_delay: bool,
    told_of_ancestor: bool,
}

impl ProgressLine {
    /// `may_be_nested` asks who holds the lock at once.
    pub fn new(subject: &Subject, may_be_nested: bool) -> Self {
        let began = Moment::now();
        let mut line = Self {
            began,
            due: None,
            starts_at: None,
            is_start_delay: false,
            is_early: may_be_nested,
            has_asked: false,
            told_of_wait: false,
            told_of_delay: false,
            told_of_ancestor: false,
        };
        line.due = if may_be_nested {
            Some(began)
        } else {
            line.first_due(subject)
        };
        line
    }

    fn first_due(&self, subject: &Subject) -> Option<Moment> {
        match super::verbosity() {
            Verbosity::Quiet => None,
            _ if is_watched() => Some(self.began + SECOND),
            Verbosity::Normal if !subject.busy_is_news || subject.waits_in_silence => None,
            _ => Some(self.began + 2 * SECOND),
        }
    }

    pub fn due(&self) -> Option<Moment> {
        self.due
    }

    /// The lock is held, and the job starts after `time`.
    pub fn delay(&mut self, subject: &Subject, time: Duration, delay: &Delay) {
        (self.starts_at, self.due) = (Some(Moment::after(time)), self.first_due(subject));
        self.is_start_delay = *delay == Delay::Survive;
    }

    /// The lock has been given back or lost.
    pub fn resume(&mut self, subject: &Subject) {
        if self.starts_at.take().is_some() {
            self.due = self.first_due(subject);
        }
    }

    /// Shows what is due. Returns whether that takes a description of the holder, for
    /// [`Self::show`].
    pub fn tick(&mut self, subject: &Subject) -> bool {
        if self.due.take_if(|due| due.has_passed()).is_none() {
            return false;
        }
        let Some(starts_at) = self.starts_at else {
            self.has_asked = true;
            return true;
        };
        let left = brief(Duration::from_secs(
            starts_at.remaining().as_secs_f64().ceil() as u64,
        ));
        let advice = format!(
            "every contender needs --survive {}, or run pglock --init",
            brief(subject.lease.survive.unwrap_or_default())
        );
        if is_watched() {
            let advice = if self.is_start_delay {
                format!(": {advice}")
            } else {
                String::new()
            };
            super::show_progress(format_args!("locked; starting in {left}{advice}"));
            self.due = Some(Moment::after(SECOND));
        } else if self.is_start_delay && !self.told_of_delay {
            self.told_of_delay = true;
            super::warn(format_args!(
                "locked; starting in {left}, after the start delay of --survive; {advice}"
            ));
        }
        false
    }

    pub fn show(&mut self, subject: &Subject, progress: &Progress) {
        if !std::mem::take(&mut self.has_asked) {
            return;
        }
        let blocker = progress.blocker.as_deref();
        let sentence = holders::in_the_way(subject, &progress.location, blocker);
        if !self.told_of_ancestor && blocker.is_some_and(|it| is_ancestor(&it.client)) {
            self.told_of_ancestor = true;
            super::error(format_args!(
                "{sentence}; this command runs under that pglock but cannot reach it, as from \
                 another pid or network namespace or without AF_UNIX, and so waits for it to end"
            ));
            self.told_of_wait = true;
        }
        if std::mem::take(&mut self.is_early) {
            self.due = self.first_due(subject);
            return;
        }
        let queue = progress
            .position
            .map(|position| format!(", #{position} in line"))
            .unwrap_or_default();
        if is_watched() {
            let waited = Duration::from_secs(self.began.elapsed().as_secs());
            super::show_progress(format_args!(
                "waiting {}{queue}: {}",
                brief(waited),
                holders::predicate(blocker)
            ));
            self.due = Some(self.began + waited + SECOND);
        } else if !self.told_of_wait {
            self.told_of_wait = true;
            super::warn(format_args!("waiting{queue}: {sentence}"));
        }
    }
}

impl Drop for ProgressLine {
    fn drop(&mut self) {
        super::clear_progress();
    }
}

/// A background job would write over the prompt.
fn is_watched() -> bool {
    tcgetpgrp(stderr()) == Ok(getpgrp())
        && std::env::var_os("TERM").is_none_or(|term| term != "dumb")
}
