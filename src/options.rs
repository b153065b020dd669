//! What the options say about the lock and the job.

use std::ffi::OsString;
use std::time::Duration;

use crate::key::Key;
use crate::key::set::Sharing;
use crate::key::spec::KeySpec;
use crate::lease::Lease;
use crate::time::{Moment, WaitPolicy};

#[derive(Clone, Debug)]
pub struct LockOptions {
    /// KEY first, then those of `--also`.
    pub keys: Vec<KeySpec>,
    pub sharing: Sharing,
    pub wait: WaitPolicy,
    /// The end of `--connect-wait`.
    pub connect_until: Option<Moment>,
    /// `-E`.
    pub busy_status: Option<u8>,
    pub lease: Lease,
    pub lock_delay: Duration,
    pub message: Option<String>,
    pub xact: bool,
    pub server_queue: bool,
    pub fence: bool,
    pub tag_sessions: bool,
    pub no_record: bool,
    pub once: Option<Once>,
}

/// `--once` or `--once-per`.
#[derive(Clone, Debug)]
pub struct Once {
    pub id: String,
    /// Under `--once-per`.
    pub schedule: Option<Scheduled>,
    pub retry: bool,
}

#[derive(Clone, Debug)]
pub struct Scheduled {
    /// When the period begins, or the time of the call if that is later.
    pub begins_at: Moment,
    pub previous_id: String,
    /// Under `--retry`: until when to wait for a run of the period that is under way.
    pub takes_over_until: Option<Moment>,
}

impl Once {
    pub fn is_periodic(&self) -> bool {
        self.schedule.is_some()
    }

    pub fn option(&self) -> &'static str {
        if self.is_periodic() {
            "--once-per"
        } else {
            "--once"
        }
    }
}

impl LockOptions {
    /// The keys, unless it takes a server to tell one of them.
    pub fn known_keys(&self) -> Option<Vec<Key>> {
        self.keys.iter().map(KeySpec::known).collect()
    }

    pub fn may_take_over(&self, now: Moment) -> bool {
        let schedule = self.once.as_ref().and_then(|once| once.schedule.as_ref());
        schedule
            .and_then(|it| it.takes_over_until)
            .is_some_and(|until| now < until)
    }

    pub fn is_periodic(&self) -> bool {
        self.once.as_ref().is_some_and(Once::is_periodic)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum JobKind {
    Command,
    /// This and the next are what `--hold` follows.
    Script,
    InteractiveShell,
}

#[derive(Clone, Copy, Debug, Default)]
pub struct JobOptions {
    pub min_hold: Duration,
    pub wait_all: bool,
    pub max_runtime: Option<Duration>,
    /// `--signal`.
    pub stop_signal: Option<i32>,
}

pub struct CommandLine {
    pub argv: Vec<OsString>,
    /// Whether `argv` is the shell for `-c`.
    pub in_shell: bool,
    /// What else the user may have meant, should the command not be found.
    pub hint: String,
}
