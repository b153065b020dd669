//! What systemd is told, as sd_notify(3) describes. While the command runs, that is left to it.

use std::env;
use std::ffi::OsString;
use std::time::Duration;

use super::holders;
use super::subject::Subject;
use crate::duration::brief;
use crate::lock::messages::Progress;
use crate::notice::Notice;
use crate::sys::{self, Datagram};
use crate::time::Moment;

/// How often a wait is reported, unless the watchdog needs more.
const PERIOD: Duration = Duration::from_secs(5);
/// What is left of the start timeout when a wait ends. It is systemd's default.
const START_TIME: Duration = Duration::from_secs(90);

pub struct Systemd {
    /// `None` if there is no systemd to tell.
    socket: Option<OsString>,
    period: Duration,
    feeds_watchdog: bool,
    is_leader: bool,
    has_command: bool,
    /// `None` while the command runs, and is not paused.
    due: Option<Moment>,
    /// What we are waiting for, if anything.
    status: Option<String>,
}

/// Whether one of systemd's variables names this process.
pub fn names(variable: &str, pid: u32) -> bool {
    env::var(variable).is_ok_and(|value| value.parse() == Ok(pid))
}

impl Systemd {
    /// `pid` is the process that the caller sees.
    pub fn from_environment(pid: u32, is_leader: bool) -> Self {
        let is_ours = env::var_os("WATCHDOG_PID").is_none() || names("WATCHDOG_PID", pid);
        let watchdog = env::var("WATCHDOG_USEC")
            .ok()
            .and_then(|value| value.parse().ok());
        let watchdog = watchdog
            .filter(|&time| is_ours && time > 0)
            .map(Duration::from_micros);
        Self {
            socket: env::var_os("NOTIFY_SOCKET"),
            period: watchdog.map_or(PERIOD, |time| PERIOD.min(time / 3)),
            feeds_watchdog: watchdog.is_some(),
            is_leader,
            has_command: false,
            due: Some(Moment::now()),
            status: None,
        }
    }

    pub fn due(&self) -> Option<Moment> {
        self.due.filter(|_| self.socket.is_some())
    }

    /// Sends what is due. Returns whether it was time for that, and so to read again who holds the
    /// lock.
    pub fn tick(&mut self) -> bool {
        let is_due = self.due().is_some_and(Moment::has_passed);
        if is_due {
            self.due = Some(Moment::after(self.period));
            self.send_state();
        }
        is_due
    }

    pub fn waiting(&mut self, subject: &Subject, progress: &Progress) {
        let holder = holders::in_the_way(subject, &progress.location, progress.blocker.as_deref());
        self.set_status(format!("waiting: {holder}"));
    }

    pub fn hear(&mut self, subject: &Subject, notice: &Notice) {
        let key = &subject.key;
        self.set_status(match notice {
            Notice::Retrying(why) => format!("waiting for {key}: {why}"),
            Notice::AwaitingRun(_) => format!("waiting for this period's run of {key}"),
            Notice::FewConnectionsLeft => format!("waiting for {key}: few connections are left"),
            Notice::Delaying(time, _) => format!("locked {key}; starting after {}", brief(*time)),
            _ => return,
        });
    }

    /// This comes before the start, so that it does not replace a status that the command sets.
    pub fn command_starts(&mut self, subject: &Subject) {
        if self.status.is_some() {
            self.set_status(format!("locked {}", subject.key));
        }
        (self.status, self.due) = (None, None);
        self.has_command = true;
        self.send_state();
    }

    /// A paused command cannot feed the watchdog. When it goes on, it has a whole period to do so.
    pub fn job_paused(&mut self, is_paused: bool) {
        if self.has_command {
            self.due = is_paused.then(|| Moment::after(self.period));
            self.send_state();
        }
    }

    pub fn command_ended(&mut self) {
        self.has_command = false;
        self.due = Some(Moment::now());
    }

    fn set_status(&mut self, status: String) {
        if self.due.is_some() && self.status.as_ref() != Some(&status) {
            self.status = Some(status);
            self.send_state();
        }
    }

    /// Each message says everything, since one is dropped when systemd has no room for it.
    fn send_state(&self) {
        let mut message = String::new();
        if let Some(status) = &self.status {
            message += &format!("STATUS={}\n", super::fit_to_show(status));
            message += &if self.is_leader {
                "READY=1\n".into()
            } else {
                format!("EXTEND_TIMEOUT_USEC={}\n", START_TIME.as_micros())
            };
        }
        if self.feeds_watchdog {
            message += "WATCHDOG=1\n";
        }
        if let Some(socket) = &self.socket
            && !message.is_empty()
        {
            let message = Datagram {
                bytes: message.into_bytes(),
                descriptors: Vec::new(),
            };
            let _ = sys::notify_service_manager(socket, &message);
        }
    }
}
