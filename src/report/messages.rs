//! The wording of each notice, and when it is shown.

use std::io::{IsTerminal, stderr};
use std::os::unix::process::ExitStatusExt;

use super::Verbosity;
use super::holders::{client, in_the_way};
use super::subject::Subject;
use crate::backend::sql::join;
use crate::connecting::ConnectNotice;
use crate::duration::brief;
use crate::lease::Lease;
use crate::notice::{Delay, Doubt, KillReason, Notice};
use crate::options::{JobKind, Once};
use crate::outcome::{LossReason, shell_status};
use crate::record::row::PastRun;
use crate::sessions::cleanup::CleanupNotice;
use crate::sys;

const SECOND_SIGNAL: &str = "the same signal, such as TERM or Ctrl-C, comes twice";

pub fn is_shown(subject: &Subject, notice: &Notice) -> bool {
    super::verbosity() >= level(subject, notice)
}

pub fn show(subject: &Subject, notice: &Notice) {
    match level(subject, notice) {
        Verbosity::Quiet => super::error(wording(subject, notice)),
        Verbosity::Normal => super::warn(wording(subject, notice)),
        Verbosity::Verbose => super::step(wording(subject, notice)),
    }
}

/// For commands that take no lock.
pub fn show_connecting(notice: ConnectNotice) {
    match notice {
        ConnectNotice::Connected { .. } => super::step(connecting(&notice)),
        _ => super::warn(connecting(&notice)),
    }
}

/// The least verbosity at which a notice is shown.
fn level(subject: &Subject, notice: &Notice) -> Verbosity {
    let is_periodic = subject.once.as_ref().is_some_and(Once::is_periodic);
    match notice {
        // cron would mail these from every host.
        Notice::AlreadyDone(_)
        | Notice::AlreadyFailed(_)
        | Notice::AwaitingRun(_)
        | Notice::Retrying(_)
        | Notice::Delaying(_, Delay::Unfinished(_))
            if is_periodic =>
        {
            if stderr().is_terminal() {
                Verbosity::Normal
            } else {
                Verbosity::Verbose
            }
        }
        Notice::Locked if retried_period(subject).is_some() && stderr().is_terminal() => {
            Verbosity::Normal
        }
        Notice::FoundLost(_) if is_periodic => Verbosity::Quiet,

        Notice::Error(_)
        | Notice::NoAnswerInTime
        | Notice::FollowedProcessEnded
        | Notice::LostBeforeStart {
            waiting_again: false,
            ..
        }
        | Notice::Lost { .. }
        | Notice::LostWhileStopping(_)
        | Notice::TakenBy(_)
        | Notice::DatabaseClosed(_)
        | Notice::GivingUpHold { .. }
        | Notice::Killed(_)
        | Notice::MaxRuntimeReached(_)
        | Notice::SurvivesKill
        | Notice::WaitingForContainer
        | Notice::ContainerLeftRunning
        | Notice::ContainerNotFollowed => Verbosity::Quiet,
        Notice::Cleanup(it) | Notice::EarlierCleanup(it) if it.is_error() => Verbosity::Quiet,
        Notice::EndNotRecorded(_) if subject.once.is_some() => Verbosity::Quiet,

        Notice::Connecting(ConnectNotice::Connected { .. })
        | Notice::Queued { .. }
        | Notice::FewConnectionsLeft
        | Notice::Delaying(_, Delay::Requested | Delay::SilentHolder | Delay::Survive)
        | Notice::FoundLost(_)
        | Notice::GivingBack
        | Notice::Locked
        | Notice::CommandEnded(_)
        | Notice::Reclaimed { survived: false }
        | Notice::JobStopped
        | Notice::Resumed {
            is_confirmed: true,
            is_stopping: true,
        }
        | Notice::Cleanup(CleanupNotice::Ended(_))
        | Notice::Released => Verbosity::Verbose,
        Notice::Busy { .. } | Notice::AlreadyDone(_) | Notice::AlreadyFailed(_)
            if !subject.busy_is_news =>
        {
            Verbosity::Verbose
        }
        Notice::Resumed {
            is_stopping: true, ..
        }
        | Notice::ServerStillDown { .. }
            if subject.job == JobKind::InteractiveShell =>
        {
            Verbosity::Verbose
        }

        _ => Verbosity::Normal,
    }
}

fn wording(subject: &Subject, notice: &Notice) -> String {
    let (lock, lease) = (subject.lock(), &subject.lease);
    let why = |reason| loss(lease, reason);
    match notice {
        Notice::Connecting(notice) => connecting(notice),
        Notice::Retrying(why) => format!("{why}; trying again"),
        Notice::Error(why) => why.clone(),
        Notice::PooledLeader => "a leader behind a pooler keeps a transaction open, so \
            PgBouncer's PAUSE and safe shutdown will wait for it; give pglock a direct \
            connection with -d"
            .into(),

        Notice::Queued { position } => format!("joined the line as #{position}"),
        Notice::FewConnectionsLeft => {
            "the server has few connections left; waiting without one".into()
        }
        Notice::Busy {
            location,
            blocker,
            timed_out,
        } => {
            let prefix = if *timed_out && subject.busy_is_news {
                "timed out: "
            } else {
                ""
            };
            format!(
                "{prefix}{}",
                in_the_way(subject, location, blocker.as_deref())
            )
        }
        Notice::NoAnswerInTime => format!(
            "cannot get {lock}: the server did not answer within the time to wait; check that \
             it is up, or give a longer -w"
        ),
        Notice::FollowedProcessEnded => {
            "the process to hold the lock for has ended, so nothing was locked".into()
        }
        Notice::Delaying(time, delay) => {
            format!(
                "got {lock}; starting in {}{}",
                brief(*time),
                reason_for(delay)
            )
        }
        Notice::FoundLost(run) => format!(
            "a run of {lock} is lost: {}, recorded no end, and its host has not come back",
            run.description
        ),
        Notice::AlreadyDone(run) => format!(
            "skipping the command: {lock} has a run with ID {}, started {} on {}, which {}",
            run.once.as_deref().unwrap_or_default(),
            run.started,
            run.host.as_deref().unwrap_or("?"),
            if run.has_succeeded() {
                "succeeded"
            } else {
                "is still running"
            }
        ),
        Notice::AwaitingRun(run) => format!(
            "waiting for this period's run of {lock}, started {} on {}, to take over if it fails",
            run.started,
            run.host.as_deref().unwrap_or("?")
        ),
        Notice::AlreadyFailed(run) => already_failed(&lock, run),
        Notice::GivingBack => format!("giving {lock} back to a holder that lost its connection"),
        Notice::LostBeforeStart {
            reason,
            waiting_again,
        } => {
            let next = if *waiting_again {
                "waiting again"
            } else {
                "nothing was run"
            };
            format!("lost {lock} before the job began: {}; {next}", why(reason))
        }

        Notice::Locked => match retried_period(subject) {
            Some((id, previous)) => format!(
                "locked {lock}, and running the period {id}; to rerun an earlier one that failed, \
                 name it in place of --once-per, as in --retry --once {previous}"
            ),
            None => format!("locked {lock}"),
        },
        Notice::CommandEnded(status) => match status.signal() {
            Some(number) => format!("{} ended by {}", subject.program, sys::signal_name(number)),
            None => format!(
                "{} ended with status {}",
                subject.program,
                shell_status(*status)
            ),
        },
        Notice::Blocking(blocked) => format!(
            "{} is blocked on key {}; until it gives up, its snapshot will stall any \
             pg_repack or concurrent index build in this job",
            client(blocked),
            blocked.key
        ),
        Notice::ConnectionLost(reason) => format!(
            "lost the connection for {lock}: {}; the job runs on while we reconnect",
            why(reason)
        ),
        Notice::Reclaimed { survived: true } => format!("holding {lock} again"),
        Notice::Reclaimed { survived: false } => format!("took {lock} back until the job is gone"),
        Notice::Paused(doubt) => paused(subject, *doubt),
        Notice::Resumed {
            is_confirmed,
            is_stopping,
        } => resumed(subject, *is_confirmed, *is_stopping),
        Notice::SignalHeld { signal } => format!(
            "got {}, but the job cannot clean up while it is paused; send it again to kill the job",
            sys::signal_name(*signal)
        ),
        Notice::Killed(reason) => killed(subject, *reason),
        Notice::Lost { reason, is_paused } => lost(subject, reason, *is_paused),
        Notice::ServerStillDown { may_be_by_job } => {
            let advice = if *may_be_by_job {
                "; if the job had stopped it, start it by hand, and give such a job a --survive \
                 that outlasts the stop"
            } else {
                ""
            };
            format!("the server of {lock} is still down or out of reach{advice}")
        }
        Notice::LostWhileStopping(reason) => {
            format!("lost {lock} while stopping the job: {}", why(reason))
        }
        Notice::LostAfterJob(reason) => format!("lost {lock} after the job ended: {}", why(reason)),
        Notice::TakenBy(taker) => {
            let taker = taker.as_deref().map_or("another client".into(), client);
            if lease.survive.is_some() {
                format!(
                    "{taker} got {lock} first, and may have run beside this job; check the work of both"
                )
            } else {
                format!("{taker} got {lock} first, so the job will not run again")
            }
        }
        Notice::DatabaseClosed(why) => format!(
            "cannot take {lock} back: {why}; if the job drops or closes that database, lock in \
             another with --lock-db"
        ),
        Notice::GivingUpHold { signal } => {
            format!(
                "giving up {lock} on {}; {}",
                sys::signal_name(*signal),
                consequence(subject)
            )
        }
        Notice::MaxRuntimeReached(limit) => {
            format!("--max-runtime of {} is up; stopping the job", brief(*limit))
        }
        Notice::StillRunning { signal } => format!(
            "{} still runs {} after {}, and keeps the lock; with --signal TERM, a TERM to \
             pglock stops the whole job",
            subject.program,
            brief(lease.kill_after),
            sys::signal_name(*signal)
        ),
        Notice::SurvivesKill => "part of the job survives KILL (another user's process?); \
            waiting for it, so end it by hand"
            .into(),
        Notice::WaitingForContainer => format!(
            "the job's container still runs; keeping {lock} until it ends, as by docker stop, or \
             until {SECOND_SIGNAL}"
        ),
        Notice::ContainerNotPaused => "the job's container is not paused, and runs on".into(),
        Notice::ContainerLeftRunning => format!(
            "no longer keeping {lock} for the job's container, which may run on beside the next \
             job; end it with docker stop"
        ),
        Notice::ContainerNotFollowed => "the job's Docker client has ended, and pglock cannot \
            see whether its container has; it may run on beside the next job, so check docker ps"
            .into(),
        Notice::JobStopped => "stopped the job".into(),

        Notice::WaitingForSteps(steps) => format!(
            "the command has failed, and has left {steps} running; keeping {lock} until that ends, for \
             at most {}, or until a signal",
            brief(lease.ttl)
        ),
        Notice::StepsLeft(steps) => format!(
            "letting go of {lock} although {steps} still runs; --wait-all waits for all that a job \
             leaves, and a daemon that is started with setsid is not waited for"
        ),
        Notice::Cleanup(notice) => cleanup(lease, notice, "the job", SECOND_SIGNAL),
        Notice::EarlierCleanup(notice) => cleanup(lease, notice, "an earlier run", "a signal"),
        Notice::NotRecorded(why) => format!("running with no row in the record: {why}"),
        Notice::EndNotRecorded(Some(why)) => {
            format!("cannot record the end of this run of {lock}: {why}")
        }
        Notice::EndNotRecorded(None) => format!(
            "cannot record the end of this run of {lock}: the server did not take it in time, \
             so the next run will wait up to {}",
            brief(lease.until_expiry())
        ),
        Notice::Released => format!("released {lock}"),
        Notice::ReleaseUnconfirmed(why) => format!(
            "the server did not confirm the release of {lock} ({}); it frees the lock within {}",
            why.as_deref().unwrap_or("no answer"),
            brief(lease.ttl)
        ),
    }
}

/// Under `--once-per` with `--retry`: the period's ID, and that of the one before.
fn retried_period(subject: &Subject) -> Option<(&str, &str)> {
    let once = subject.once.as_ref().filter(|once| once.retry)?;
    Some((&once.id, &once.schedule.as_ref()?.previous_id))
}

fn connecting(notice: &ConnectNotice) -> String {
    match notice {
        ConnectNotice::Connected { location } => format!("connected to {location}"),
        ConnectNotice::ReadingStandby { location } => format!(
            "{location} is a standby, which may lag, and shows a run that is under way as unconfirmed"
        ),
        ConnectNotice::PasswordFileIgnored(file) => {
            format!(
                "ignoring {}: others can use it; chmod 600 it",
                file.display()
            )
        }
    }
}

fn reason_for(delay: &Delay) -> String {
    match delay {
        Delay::Unfinished(run) => {
            format!(
                ", in case a run that recorded no end is still alive ({})",
                run.description
            )
        }
        Delay::YoungRecord => ": the record is newer than the start delay of --survive, and may \
            lack a running job"
            .into(),
        Delay::Requested | Delay::SilentHolder | Delay::Survive => String::new(),
    }
}

fn already_failed(lock: &str, run: &PastRun) -> String {
    let how = match run.outcome.as_str() {
        "ran" => "failed",
        "stopped" => "was stopped",
        "evicted" => "was evicted",
        _ => "was lost",
    };
    format!(
        "{lock} with ID {} {how} on {}, started {}, with {}; --retry runs it again",
        run.once.as_deref().unwrap_or_default(),
        run.host.as_deref().unwrap_or("?"),
        run.started,
        run.status
            .map_or("no status".into(), |status| format!("status {status}"))
    )
}

fn loss(lease: &Lease, reason: &LossReason) -> String {
    match reason {
        LossReason::Disconnected(why) => why.clone(),
        LossReason::NoAnswer => {
            let silence = if lease.survive.is_some() {
                lease.until_reconnect()
            } else {
                lease.until_term()
            };
            format!("no answer from the server for {}", brief(silence))
        }
        LossReason::OutageTooLong => format!(
            "the outage has outlasted --survive {}",
            brief(lease.survive.unwrap_or_default())
        ),
        LossReason::Revoked => "another server is the primary now, or the backend was ended".into(),
        LossReason::Evicted => "evicted by pglock --evict".into(),
        LossReason::Taken => "another client has it, and does not give it back".into(),
        LossReason::OuterHolderLost => "the outer pglock no longer holds it".into(),
    }
}

fn lost(subject: &Subject, reason: &LossReason, is_paused: bool) -> String {
    let next = if is_paused && subject.job != JobKind::InteractiveShell {
        format!("paused {}, and will stop it", what_is_paused(subject))
    } else {
        consequence(subject)
    };
    let is_revoked = matches!(reason, LossReason::Disconnected(_) | LossReason::Revoked);
    let advice = if is_revoked && subject.lease.survive.is_none() {
        "; --survive would have let it run on"
    } else {
        ""
    };
    let (lock, why) = (subject.lock(), loss(&subject.lease, reason));
    match subject.job {
        JobKind::Command | JobKind::Script => format!("lost {lock}: {why}; {next}{advice}"),
        JobKind::InteractiveShell => format!("lost {lock}: {why}; {next}"),
    }
}

fn killed(subject: &Subject, reason: KillReason) -> String {
    let why = match reason {
        KillReason::Grace => format!(
            "it still ran {} after its stop signal; --kill-after sets that time",
            brief(subject.lease.kill_after)
        ),
        KillReason::Lease => format!("the lease of {} is running out", subject.lock()),
        KillReason::Taken => format!("another client has {}", subject.lock()),
        KillReason::SecondSignal => "pglock got a second signal".into(),
        KillReason::StopSignal => "that is its --signal".into(),
    };
    format!("sent KILL to the job, because {why}")
}

fn what_is_paused(subject: &Subject) -> String {
    if sys::can_list_processes() {
        "the job".into()
    } else {
        format!(
            "{} and what could be found of its processes without /proc (others may run on)",
            subject.program
        )
    }
}

fn consequence(subject: &Subject) -> String {
    match subject.job {
        JobKind::Command => "stopping the job".into(),
        JobKind::Script => format!("stopping {}", subject.program),
        JobKind::InteractiveShell => "this shell no longer holds it".into(),
    }
}

fn paused(subject: &Subject, doubt: Doubt) -> String {
    let lock = subject.lock();
    let why = match doubt {
        Doubt::ConnectionEnded => format!("the connection that held {lock} has ended"),
        Doubt::Silence => {
            format!(
                "nothing has confirmed {lock} for {}",
                brief(subject.lease.until_pause())
            )
        }
        Doubt::Revoked => format!("another client has {lock}"),
    };
    match subject.job {
        JobKind::InteractiveShell => format!("{why}, so this shell may not hold it"),
        JobKind::Command | JobKind::Script => {
            format!("paused {}, because {why}", what_is_paused(subject))
        }
    }
}

fn resumed(subject: &Subject, is_confirmed: bool, is_stopping: bool) -> String {
    let lock = subject.lock();
    if !is_stopping {
        format!("{lock} is confirmed, and was never lost; the job goes on")
    } else if subject.job == JobKind::InteractiveShell {
        format!("letting go of {lock}")
    } else if is_confirmed {
        format!("holding {lock}, so the job may clean up")
    } else {
        format!(
            "{lock} is still not confirmed; the job has {} to clean up",
            brief(subject.lease.kill_after)
        )
    }
}

fn cleanup(lease: &Lease, notice: &CleanupNotice, whose: &str, way_out: &str) -> String {
    let list = |pids: &[i32]| join(pids, ", ");
    match notice {
        CleanupNotice::Ended(count) => {
            let plural = if *count == 1 { "" } else { "s" };
            format!("ended {count} session{plural} that {whose} left on the server")
        }
        CleanupNotice::Denied(backends) => format!(
            "this role may not end the sessions that {whose} left (backend {}); keeping the lock \
             until they end, or until {way_out}",
            list(backends)
        ),
        CleanupNotice::Awaited {
            backends,
            is_likely,
            tagged,
        } => {
            let limit = if *is_likely {
                String::new()
            } else {
                format!(", for at most {}", brief(lease.ttl))
            };
            let advice = if *tagged {
                "it is not cancelled, since it could be another client's"
            } else {
                "with --tag-sessions, pglock could cancel it"
            };
            format!(
                "a statement that {whose} may have sent is still running (backend {}); keeping the \
                 lock until it ends{limit}, or until {way_out}; {advice}",
                list(backends)
            )
        }
        CleanupNotice::LeftRunning(backends) => format!(
            "the job seems to have left a statement running (backend {}); keeping the lock until it ends; \
             TERM or Ctrl-C cancels it where pglock may, and a repeat ends the wait",
            list(backends)
        ),
        CleanupNotice::OfSteps(backends) => format!(
            "a process that the command has left is in a statement (backend {}); keeping the lock \
             until that ends, or until a signal",
            list(backends)
        ),
        CleanupNotice::ConnectionNeverClosed => "the job's SQL may still run: a server or a \
            pooler was not seen to close its connection; check pg_stat_activity"
            .into(),
        CleanupNotice::ConnectionStillOpen => format!(
            "a server or a pooler has not closed the job's connection, so its statement may be \
             running or queued; keeping the lock until then, for at most {}, or until {way_out}",
            brief(lease.ttl)
        ),
        CleanupNotice::Linger(backends) => format!(
            "the sessions that {whose} left (backend {}) were terminated and are still there; \
             keeping the lock until they end, or until {way_out}",
            list(backends)
        ),
        CleanupNotice::OutOfReach => format!(
            "cannot reach the server to end the job's SQL; trying until the lease ends, or until {way_out}"
        ),
        CleanupNotice::Unidentified { tagged: true } => "the job's SQL may still run: not all of \
            its connections were seen with its tag; a program that names itself must include \
            $PGLOCK_TAG, and sudo must keep PGAPPNAME"
            .into(),
        CleanupNotice::Unidentified { tagged: false } => "the job's SQL may still run: its \
            sessions on the server cannot be identified; use --tag-sessions"
            .into(),
        CleanupNotice::Abandoned => "the job's SQL may still run: its sessions on the server \
            were not seen to end; check pg_stat_activity before you run the job again"
            .into(),
    }
}
