//! One case, from the job's start to the end of the next job.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, OnceLock};

use super::cases::Case;
use super::events::{self, Event, Outage};
use super::holder::Holder;
use super::judges::{Ending, Seen, fails_by_itself};
use super::others::{CROWD, Others, await_logins};
use super::setups::{Record, Roles, Route, SCRIPTS, Setup, Site};
use super::{wait_for, watch_for};
use crate::support::process::Process;
use crate::support::*;

/// What takes pglock's place in a run without it.
pub fn no_lock() -> PathBuf {
    Path::new(SCRIPTS).join("no-lock")
}

/// An error is a step that never came.
pub fn observe(site: &Site, case: Case) -> Result<Seen, String> {
    let (mut holder, mut others) = start_together(site, case)?;

    // Without the record, a job may start in the moment before the holder learns of a revocation.
    // That is a stated limit, so there the next job arrives after that moment.
    let mut next = None;
    // In a smart shutdown it could not log in.
    let arrives_late = case.event == Event::SmartShutdown
        || (case.event == Event::Revocation && case.setup.record == Record::NoRecord);
    if !arrives_late {
        next = Some(start_next(site)?);
    }

    let (mut outage, mut errors_of_others) = (Outage::default(), Vec::new());
    if fails_by_itself(case) || (case.job.uses_hold() && case.event == Event::Signal) {
        events::await_old_connection(site)?;
    }
    match case.event {
        Event::Nothing | Event::Signal | Event::Failure => end_job(site, case.event, &holder),
        Event::Silence => {
            outage = events::silence(site, &holder)?;
            end_job(site, Event::Nothing, &holder);
        }
        Event::Restart | Event::SmartShutdown => {
            // A restart ends every session, also without pglock.
            errors_of_others = others.finish(site);
            outage = match case.event {
                Event::Restart => events::restart(site, &holder)?,
                _ => events::shut_down_smartly(site, &holder, case.job)?,
            };
            await_logins(site)?;
            others = Others::start(site, "second");
        }
        Event::Revocation => events::revoke(site, &mut holder)?,
        Event::MaxRuntime => {}
    }
    let mut next = match next {
        Some(next) => next,
        None => start_next(site)?,
    };

    // pglock may wait for the statement of a job that did not end well, and for others that could
    // be the job's. Each gets a second in which pglock would let go too early, and is then ended.
    let is_ordinary = matches!(case.event, Event::Nothing | Event::Silence | Event::Failure);
    if !matches!(case.event, Event::Nothing | Event::Silence) {
        wait_for("the end of the job's client", || {
            holder.child_state().is_none() || !next.is_running()
        })?;
        watch_for(seconds(1), || !next.is_running());
        site.end_statements("job");
    }
    // The others' statements last until they are ended, and the shortest ttl is longer than this.
    let patience = seconds(if is_ordinary { 10 } else { 1 });
    let has_waited = !watch_for(patience, || !next.is_running());
    if has_waited {
        errors_of_others.extend(others.finish(site));
    }

    let ending = holder.finish()?;
    wait_for("the end of the next job", || !next.is_running())?;
    let next = next.finish();
    if next.status != 0 {
        return Err(format!("the next job failed: {next:?}"));
    }
    errors_of_others.extend(others.finish(site));
    Ok(Seen {
        ending,
        turns: site.shell.turns(),
        piped: site.shell.read("piped"),
        statements_left: next.stdout.trim().parse().unwrap(),
        outage,
        has_waited_for_others: is_ordinary && has_waited,
        errors_of_others,
    })
}

/// How the job ends with no pglock. The route, the record and the roles make no difference then, so
/// cases share the answer.
pub fn without_pglock(case: Case, event: Event) -> Ending {
    static ENDINGS: Mutex<BTreeMap<String, Arc<OnceLock<Ending>>>> = Mutex::new(BTreeMap::new());
    let setup = Setup {
        route: Route::Socket,
        record: Record::NoRecord,
        roles: Roles::OneRole,
        input: case.setup.input,
    };
    let case = Case {
        setup,
        event,
        ..case
    };
    let shared = Arc::clone(ENDINGS.lock().unwrap().entry(case.name()).or_default());
    let ending = shared.get_or_init(|| {
        let site = Site::start(setup, &no_lock());
        let mut holder = Holder::start(&site, case);
        await_work(&site, case, &mut holder).unwrap();
        end_job(&site, event, &holder);
        holder.finish().unwrap()
    });
    ending.clone()
}

/// The other clients connect when the job does, and send their statements when it does.
fn start_together(site: &Site, case: Case) -> Result<(Holder, Others), String> {
    let start = site.server.session("BEGIN; LOCK start");
    let mut holder = Holder::start(site, case);
    wait_for("the job's start", || {
        site.shell.has("child.pid") || holder.is_out_of_time()
    })?;
    let others = Others::start(site, "first");
    let all_wait = format!(
        "SELECT count(*) = {} FROM pg_locks WHERE relation = 'start'::regclass AND NOT granted",
        CROWD + u32::from(case.job.sends_statements())
    );
    site.await_true(&all_wait, || holder.is_out_of_time())?;
    drop(start);
    await_work(site, case, &mut holder)?;
    others.await_statements(site)?;
    Ok((holder, others))
}

fn await_work(site: &Site, case: Case, holder: &mut Holder) -> Result<(), String> {
    wait_for("the job's first write", || {
        (site.shell.has("worker.pid") && site.shell.turns() == "A") || holder.is_out_of_time()
    })?;
    site.await_true(case.job.is_at_work(), || holder.is_out_of_time())
}

/// The endings that a job can have without pglock too.
fn end_job(site: &Site, event: Event, holder: &Holder) {
    match event {
        Event::Signal => holder.interrupt(),
        Event::Failure => {
            site.shell.write("fail", "");
            site.shell.open("A");
        }
        _ => {
            site.end_statements("job");
            site.shell.open("A");
        }
    }
}

/// Returns once its pglock has said something, or the job has started.
fn start_next(site: &Site) -> Result<Process, String> {
    let (socket, port) = (site.server.dir.display(), site.server.port);
    let next = site.shell.start(&format!(
        "pglock -U \"$LOCK_ROLE\" -v --connect-wait 1m 1 -- \
         bash next -h {socket} -p {port} -U postgres"
    ));
    wait_for("the next job's pglock", || {
        !next.stderr().is_empty() || site.shell.turns().contains('B')
    })?;
    Ok(next)
}
