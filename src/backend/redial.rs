//! Reconnecting in a hurry.
//!
//! An attempt on a silent link can hang for the whole connect timeout, and TCP backs off meanwhile.
//! So each attempt has a thread, and one that stalls is joined by another instead of being waited
//! for.

use std::os::fd::AsRawFd;
use std::sync::{Arc, Weak, mpsc};
use std::time::Duration;

use nix::sys::socket::{Shutdown, shutdown};

use super::startup;
use super::transaction::{Backend, Then};
use crate::connecting::{ConnectNotice, DbError, DbErrorKind, Dial, OnStall, STANDBY, Settings};
use crate::lease::Lease;
use crate::sys;
use crate::time::Moment;

/// The pause after every host has failed.
const PAUSE: Duration = Duration::from_millis(50);
/// After a refused login the pause doubles, up to this or to a 24th of the lease.
const LONGEST_PAUSE: Duration = Duration::from_secs(2);
const MAX_UNDER_WAY: usize = 8;

/// All that it takes to connect for the lock.
pub struct Login {
    pub settings: Settings,
    pub application: String,
    pub lease: Lease,
}

impl Login {
    pub fn dial<'a>(&'a self, notify: &'a dyn Fn(ConnectNotice)) -> Dial<'a> {
        Dial::new(&self.settings, &self.application, notify)
    }
}

pub struct Redial {
    login: Arc<Login>,
    /// What the first round trip selects.
    columns: Vec<String>,
    first_host: usize,
    started: usize,
    under_way: usize,
    next_start: Moment,
    /// How long an attempt may take before the next begins.
    stall: Duration,
    refusal_pause: Duration,
    sender: mpsc::Sender<Result<Backend, DbError>>,
    results: mpsc::Receiver<Result<Backend, DbError>>,
}

impl Redial {
    pub fn new(login: &Arc<Login>, first_host: usize, columns: Vec<String>) -> Self {
        let (sender, results) = mpsc::channel();
        let stall = (login.lease.until_expiry() / 16).clamp(2 * PAUSE, Duration::from_secs(1));
        Self {
            login: Arc::clone(login),
            columns,
            first_host,
            started: 0,
            under_way: 0,
            next_start: Moment::now(),
            stall,
            refusal_pause: PAUSE,
            sender,
            results,
        }
    }

    /// The result of an attempt, unless none ends within `timeout`.
    pub fn next(&mut self, timeout: Duration) -> Option<Result<Backend, DbError>> {
        let hosts = self.login.settings.ports().len();
        if self.next_start.has_passed() && self.under_way < MAX_UNDER_WAY {
            self.start((self.first_host + self.started) % hosts);
        }
        let result = self.results.recv_timeout(timeout).ok()?;
        self.under_way -= 1;
        let has_tried_all = self.started.is_multiple_of(hosts) || result.is_ok();
        self.next_start = Moment::after(if has_tried_all { PAUSE } else { Duration::ZERO });
        Some(result)
    }

    /// Waits longer before the next attempt if this one cost a login, or a new password.
    pub fn back_off(&mut self, error: &DbError) {
        let has_used_password =
            self.login.settings.password_command.is_some() && error.text.contains(STANDBY);
        if error.kind != DbErrorKind::Unreachable || has_used_password {
            let longest = (self.login.lease.until_expiry() / 24).clamp(PAUSE, LONGEST_PAUSE);
            self.refusal_pause = (self.refusal_pause * 2).min(longest);
            self.next_start = Moment::after(self.refusal_pause);
        }
    }

    fn start(&mut self, host: usize) {
        let login = Arc::clone(&self.login);
        let columns = self.columns.clone();
        let sender = self.sender.clone();
        // Attempts that hang must make room for new ones in time.
        let timeout = Some(self.stall * MAX_UNDER_WAY as u32);
        let spawned = sys::spawn_thread("redial", move || {
            let dial = Dial {
                only_host: Some(host),
                timeout,
                ..login.dial(&drop)
            };
            let _ = sender.send(
                startup::connect(dial, login.lease.ttl, |_| columns.clone(), "")
                    .map(|(backend, _)| backend),
            );
        });
        if let Err(error) = spawned {
            let _ = self.sender.send(Err(DbErrorKind::Declined.because(error)));
        }
        (self.started, self.under_way) = (self.started + 1, self.under_way + 1);
        self.next_start = Moment::after(self.stall);
    }
}

/// For a waiter. While a query goes unanswered, searches for the primary on other connections, and
/// ends this one if its backend is not there.
pub fn leave_if_replaced(login: &Arc<Login>, backend: &mut Backend) {
    let login = Arc::clone(login);
    let socket = Arc::downgrade(&backend.connection.socket());
    let host = backend.connection.endpoint.host_index;
    let server = backend.server.started.clone();
    let sql = format!(
        "SELECT NOT EXISTS (SELECT FROM pg_stat_get_activity({})) AS gone",
        backend.pid
    );
    let lease = login.lease;
    let act = move |waiting: Weak<()>| {
        let mut redial = Redial::new(&login, host, Vec::new());
        let socket = socket.clone();
        let server = server.clone();
        let sql = sql.clone();
        let is_replaced = move |mut found: Backend| {
            // A pooler may have given us another backend since, and then we only reconnect.
            found.server.started != server
                || found
                    .query(&sql, Then::Unchanged)
                    .is_ok_and(|it| it.is_true("gone"))
        };
        let _ = sys::spawn_thread("search", move || {
            while waiting.strong_count() > 0 {
                // Many waiters may be doing this, and one that is blocked in the server does it
                // throughout.
                match redial.next(PAUSE).map(|found| found.map(&is_replaced)) {
                    Some(Ok(true)) => {
                        if let Some(socket) = socket.upgrade() {
                            let _ = shutdown(socket.as_raw_fd(), Shutdown::Both);
                        }
                        return;
                    }
                    Some(Ok(false)) => std::thread::sleep(lease.ttl / 2),
                    Some(Err(_)) => std::thread::sleep(lease.until_search() / 4),
                    None => {}
                }
            }
        });
    };
    backend.connection.on_stall = Some(OnStall {
        after: lease.until_search(),
        act: Arc::new(act),
    });
}
