//! What happens to a job once it is at work.

use std::fs;
use std::process::Command;
use std::time::Duration;

use super::holder::Holder;
use super::jobs::Job;
use super::setups::Site;
use super::{wait_for, watch_for};
use crate::support::pause::{GOES_ON, PAUSED};
use crate::support::shell::Cleanup;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Event {
    Nothing,
    /// The server answers nobody until the job is paused. The lock is never lost.
    Silence,
    Restart,
    /// The server refuses logins and keeps its sessions, but for the holder's.
    SmartShutdown,
    Revocation,
    Signal,
    MaxRuntime,
    /// The job kills its own client, and exits 3.
    Failure,
}

impl Event {
    pub const ALL: [Self; 8] = [
        Self::Nothing,
        Self::Silence,
        Self::Restart,
        Self::SmartShutdown,
        Self::Revocation,
        Self::Signal,
        Self::MaxRuntime,
        Self::Failure,
    ];

    pub fn lease(self) -> &'static str {
        match self {
            // The pause comes after 3 s, and TERM after 10 s.
            Self::Silence => "--ttl 12 --kill-after 1",
            // A restart that waits for the job ends with its TERM, after 17 s.
            Self::Restart | Self::SmartShutdown => "--ttl 20 --kill-after 1",
            _ => "--kill-after 1",
        }
    }

    pub fn limit(self) -> &'static str {
        match self {
            Self::MaxRuntime => "--max-runtime 3",
            _ => "",
        }
    }
}

/// What was seen while the server was out of reach.
#[derive(Debug, Default)]
pub struct Outage {
    pub job_worked_on: bool,
    /// The server did not finish its shutdown until pglock had given the job up and stopped it.
    pub shutdown_outlasted_job: bool,
}

/// Stopping the server's processes silences every route, even a Unix socket.
pub fn silence(site: &Site, holder: &Holder) -> Result<Outage, String> {
    let pid_file = site.server.read("data/postmaster.pid");
    let postmaster = pid_file.lines().next().unwrap();
    let children = format!("$(cat /proc/{postmaster}/task/{postmaster}/children)");
    let stopped = Cleanup::around(
        Command::new("sh"),
        &format!("kill -STOP {postmaster}; kill -STOP {children}"),
        &format!("kill -CONT {children} {postmaster}"),
    );
    wait_for("the pause", || holder.has_said(PAUSED))?;
    let job_worked_on = !comes_to_rest(site);
    drop(stopped);
    wait_for("the end of the pause", || holder.has_said(GOES_ON))?;
    Ok(Outage {
        job_worked_on,
        shutdown_outlasted_job: false,
    })
}

pub fn restart(site: &Site, holder: &Holder) -> Result<Outage, String> {
    site.server.control("stop -m fast");
    let shutdown_outlasted_job = holder.worker_state().is_none();
    wait_for("the pause", || {
        holder.has_said(PAUSED) || matches!(holder.worker_state(), Some('T') | None)
    })?;
    let job_worked_on = !comes_to_rest(site);
    site.server.control("start");
    Ok(Outage {
        job_worked_on,
        shutdown_outlasted_job,
    })
}

/// A replication client runs on, since pglock cannot tell this from a shutdown that waits for it.
pub fn shut_down_smartly(site: &Site, holder: &Holder, job: Job) -> Result<Outage, String> {
    let (mut admin, backend) = (site.server.client(), site.server.holders(1));
    site.server.as_owner("pg_ctl stop -m smart -W -D data");
    wait_for("the shutdown", || {
        site.server.log().contains("smart shutdown request")
    })?;
    let terminate = format!("SELECT pg_terminate_backend({backend})");
    admin.batch_execute(&terminate).unwrap();
    let is_paused = || holder.worker_state() == Some('T');
    wait_for("the pause", || {
        holder.has_said(PAUSED) || is_paused() || holder.worker_state().is_none()
    })?;
    // Parents are stopped first and continued last, so it takes more than a moment.
    let is_child_awake = || is_paused() && holder.child_state().is_some_and(|it| it != 'T');
    let second = Duration::from_secs(1);
    let child_ran = watch_for(second, is_child_awake) && !watch_for(second, || !is_child_awake());
    let outage = restart(site, holder)?;
    Ok(Outage {
        job_worked_on: outage.job_worked_on || (child_ran && job != Job::Replication),
        // A pooler may have had a session left on which pglock took the key back.
        shutdown_outlasted_job: false,
    })
}

/// Returns once pglock has the key again, or has ended.
pub fn revoke(site: &Site, holder: &mut Holder) -> Result<(), String> {
    let old = site.server.holders(1);
    site.server.revoke(1);
    let is_back = format!(
        "SELECT count(*) > 0 FROM pg_locks \
         WHERE (locktype, classid, objid, granted) = ('advisory', 0, 1, true) AND pid <> {old}"
    );
    site.await_true(&is_back, || holder.has_returned())
}

/// pglock reads the job's connections about once a second, and can miss one that is younger when
/// its process dies. That is a stated limit, so the job's connection first outlives two readings.
pub fn await_old_connection(site: &Site) -> Result<(), String> {
    site.await_true(
        "SELECT count(*) = 0 FROM pg_stat_activity \
         WHERE query LIKE '%AS job' AND query_start > now() - interval '2.5 s'",
        || false,
    )
}

/// Whether the log stops growing. A write can still be under way as the pause is announced.
fn comes_to_rest(site: &Site) -> bool {
    let length = || fs::metadata(site.shell.dir.join("log")).unwrap().len();
    for _ in 0..50 {
        let before = length();
        if !watch_for(Duration::from_millis(200), || length() > before) {
            return true;
        }
    }
    false
}
