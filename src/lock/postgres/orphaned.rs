//! What the parent does on the server after the monitor was killed and the job stopped.

use std::time::Duration;

use crate::backend::redial::Login;
use crate::backend::transaction::{Backend, KEEP, Then};
use crate::backend::{sql, startup};
use crate::connecting::DbError;
use crate::invocation::Invocation;
use crate::key::Key;
use crate::notice::Notice;
use crate::record::own;
use crate::record::row::Ending;
use crate::sessions::cleanup::{Cleanup, CleanupNotice, CleanupProgress};
use crate::sessions::evidence::JobSockets;
use crate::time::Moment;

const RECONNECT_PAUSE: Duration = Duration::from_millis(200);

/// Ends the job's sessions, if it can have any, and records its end. `patience` is told whether
/// waiting is all that is left, and says how much longer to wait if a new signal has limited that.
pub fn clean_up(
    invocation: &Invocation,
    login: &Login,
    sockets: JobSockets,
    ending: Ending,
    patience: &mut dyn FnMut(bool) -> Option<Duration>,
    notify: &dyn Fn(Notice),
) {
    let connect =
        || startup::connect_resolving(login.dial(&drop), login.lease.ttl, &invocation.options.keys);
    let lease_end = Moment::after(login.lease.until_expiry());
    let mut connection = connect();
    if sockets.may_have_sessions(invocation.options.tag_sessions) {
        let is_out_of_reach = |connection: &Result<_, DbError>| {
            connection.as_ref().is_err_and(|it| it.kind.is_transient())
        };
        if is_out_of_reach(&connection) {
            notify(Notice::Cleanup(CleanupNotice::OutOfReach));
        }
        while is_out_of_reach(&connection) && !lease_end.has_passed() && patience(true).is_none() {
            std::thread::sleep(RECONNECT_PAUSE);
            connection = connect();
        }
        let has_ended = match &mut connection {
            Ok((backend, keys)) => {
                end_sessions(invocation, backend, keys, sockets, patience, notify).unwrap_or(false)
            }
            Err(_) => false,
        };
        if !has_ended {
            notify(Notice::Cleanup(CleanupNotice::Abandoned));
        }
    }
    if let Ok((backend, _)) = &mut connection
        && let Err(error) = own::end_all(invocation, backend, ending)
    {
        notify(Notice::EndNotRecorded(Some(error.text)));
    }
}

/// Nobody renews the lease any more. Once it is over, the reclaim markers keep other pglocks out.
fn end_sessions(
    invocation: &Invocation,
    backend: &mut Backend,
    keys: &[Key],
    sockets: JobSockets,
    patience: &mut dyn FnMut(bool) -> Option<Duration>,
    notify: &dyn Fn(Notice),
) -> Result<bool, DbError> {
    let markers = sql::select(sql::take_reclaim_markers(keys));
    backend.query(&format!("{markers}; {KEEP}"), Then::StayOpen)?;
    let lease = invocation.options.lease;
    let tag = invocation.tag(keys[0], &backend.server.database);
    let mut cleanup = Cleanup::of_job(sockets, tag, None, lease.ttl);
    let mut give_up_at: Option<Moment> = None;
    let has_ended = loop {
        let progress = cleanup.round(backend, &|notice| notify(Notice::Cleanup(notice)))?;
        let CleanupProgress::Waiting {
            can_only_wait,
            pause,
        } = progress
        else {
            break true;
        };
        if let Some(patience) = patience(can_only_wait) {
            give_up_at = Some(Moment::after(patience).capped(give_up_at));
        }
        if give_up_at.is_some_and(Moment::has_passed) {
            break false;
        }
        std::thread::sleep(pause.min(lease.keepalive));
    };
    backend.query("", Then::Commit)?;
    Ok(has_ended)
}
