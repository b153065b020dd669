//! What the messages of a run are about.

use crate::lease::Lease;
use crate::options::{JobKind, LockOptions, Once};
use crate::time::WaitPolicy;

pub struct Subject {
    /// KEY as it was typed.
    pub key: String,
    pub lease: Lease,
    /// The database and the host, once the lock is held there.
    pub location: Option<String>,
    /// The name of the command, or of the script under `--hold`.
    pub program: String,
    pub job: JobKind,
    /// `-E 0` says that a busy lock is no news, and cron mails any output.
    pub busy_is_news: bool,
    pub once: Option<Once>,
    /// Whether it is a cron job, which waits only for other hosts to decide who runs it.
    pub waits_in_silence: bool,
}

impl Subject {
    pub fn new(options: &LockOptions) -> Self {
        Self {
            key: options.keys[0].to_string(),
            lease: options.lease,
            location: None,
            program: String::new(),
            job: JobKind::Command,
            busy_is_news: options.busy_status != Some(0),
            once: options.once.clone(),
            waits_in_silence: options.is_periodic() && options.wait == WaitPolicy::NoWait,
        }
    }

    /// The key, and where it is held.
    pub fn lock(&self) -> String {
        match &self.location {
            Some(location) => format!("{} in {location}", self.key),
            None => self.key.clone(),
        }
    }
}
