//! Cancelling the index builds of a pg_repack that is being stopped.
//!
//! With `--jobs` it acts on no signal until they end, and KILL would leave its trigger on the table.
//! It is alive and about to clean up, so none of its other statements is touched.

use super::activity::{Session, Sessions};
use super::evidence::{JobSocket, JobSockets, ServerClock};
use super::matching::proved_session;
use super::targets::cancel_statements;
use crate::backend::transaction::Backend;
use crate::connecting::DbError;

/// `sockets` are pg_repack's own.
pub fn cancel_index_builds(
    backend: &mut Backend,
    sockets: &JobSockets,
    clock: Option<ServerClock>,
) -> Result<(), DbError> {
    let (sessions, mut job) = (Sessions::read(backend, clock, true)?, sockets.clone());
    job.note_states();
    job.trace(&sessions, backend);
    let mut builds: Vec<&Session> = sessions.all.iter().collect();
    builds.retain(|it| it.is_active && it.is_repack_index && is_its_own(it, &sessions, &job));
    if builds.is_empty() {
        return Ok(());
    }
    cancel_statements(backend, &builds)
}

fn is_its_own(build: &Session, sessions: &Sessions, job: &JobSockets) -> bool {
    let is_proof = |it| proved_session(sessions, job, it).is_some_and(|it| it.id == build.id);
    if job.sockets.iter().any(is_proof) {
        return true;
    }
    // Through a proxy or a socket that cannot be traced, each connection still has a backend that
    // started with it. If there are no more such backends than connections, none is a stranger's.
    let is_untraced = |it: &&JobSocket| !it.is_traceable && it.has_locks_address;
    let untraced: Vec<&JobSocket> = job.sockets.iter().filter(is_untraced).collect();
    let fits = |session: &&Session| {
        (&session.name, session.database) == (&build.name, build.database)
            && untraced.iter().any(|it| session.started_during(it, job))
    };
    fits(&build) && sessions.all.iter().filter(fits).count() == untraced.len()
}
