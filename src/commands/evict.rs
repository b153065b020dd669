//! `--evict`.

use std::process::ExitStatus;
use std::time::Duration;

use super::dialer::Dialer;
use super::status::Fatal;
use crate::duration::brief;
use crate::key::spec::KeySpec;
use crate::list::entry::Entry;
use crate::lock;
use crate::lock::evict::Obstacle;
use crate::outcome::code;
use crate::record::others::mark_waited_out;
use crate::record::row::Unfinished;
use crate::report::{self, holders};
use crate::time::Moment;

/// Twice the default ttl, within which even a holder that is cut off loses the key.
const DEFAULT_WAIT: Duration = Duration::from_secs(120);

pub fn run(key: &KeySpec, wait: Option<Duration>, dialer: Dialer) -> Result<ExitStatus, Fatal> {
    let until = Moment::after(wait.unwrap_or(DEFAULT_WAIT));
    let on_unreached = |run: &Unfinished| {
        report::warn(format_args!(
            "a run of {key} is unconfirmed: it has recorded no end and has no connection ({}); \
             waiting up to {} for it to reconnect",
            run.description,
            brief(run.lease)
        ));
        report::warn(format_args!(
            "only if its host is known to be off, end every wait for that run with: {}",
            mark_waited_out(&[run.run])
        ));
    };
    let (eviction, location) = dialer.ask_primary(Some(key), |backend, keys| {
        let eviction = lock::evict::evict(backend, keys[0], until, on_unreached)?;
        Ok((eviction, backend.server.location.clone()))
    })?;
    if let Some(why) = eviction.record_error {
        report::warn(format_args!(
            "cannot read the record, and so may miss a holder that is reconnecting: {why}"
        ));
    }
    for holder in &eviction.evicted {
        report::warn(format_args!(
            "evicted {} from {key} in {location}",
            holders::client(holder)
        ));
    }
    for (holder, obstacle) in &eviction.remaining {
        report::error(format_args!(
            "{key} in {location} is held by {}, which {}",
            holders::client(holder),
            explain(holder, *obstacle)
        ));
    }
    for run in &eviction.unreached {
        report::error(format_args!(
            "a run of {key} in {location} has not reconnected ({}), and its job may run for up to {}; \
             stop it on its host, or try again with a longer -w",
            run.description,
            brief(run.lease)
        ));
    }
    let is_free = eviction.remaining.is_empty() && eviction.unreached.is_empty();
    if is_free && eviction.evicted.is_empty() {
        report::warn(format_args!(
            "nobody holds {key} in {location}; see pglock --list --all"
        ));
    }
    Ok(code(u8::from(!is_free)))
}

fn explain(holder: &Entry, obstacle: Obstacle) -> String {
    match (obstacle, holder.backend) {
        (Obstacle::NoPglock, Some(backend)) => format!(
            "is no pglock, and was left alone; if it is safe to end, run \
             SELECT pg_terminate_backend({backend})"
        ),
        (Obstacle::NoPglock, None) => {
            "was left alone; find it in pg_prepared_xacts, and commit it or roll it back".into()
        }
        (Obstacle::NotStarted, _) => "has not let go: it has probably not started its job, and is \
             waiting for the unconfirmed run"
            .into(),
        (Obstacle::Silent, _) => "has not let go, nor sent anything since it was asked: it is \
             probably cut off from the server; the key is freed when its --ttl runs out"
            .into(),
        (Obstacle::Stopping, _) => "has not let go: it is probably still stopping its job or \
             waiting for the job's SQL; see its messages on its host, or try again with a longer -w"
            .into(),
    }
}
