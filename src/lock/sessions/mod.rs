//! Ending the sessions that a stopped job left on the server, and waiting until they are gone.
//!
//! A session is ended only on proof that it is the job's: a socket that the job had open, or its tag.

mod activity;
pub mod signal;

use std::collections::HashMap;
use std::os::fd::AsFd;
use std::time::Duration;

use postgres::error::SqlState;

use super::mailbox::FindSessions;
use super::server::backend::Backend;
use super::sql::join;
use crate::model::key::Key;
use crate::model::notice::{Notice, Notify};
use crate::model::session::{self, BackendId};
use crate::model::text::sql_literal;
use crate::model::time::Moment;
use crate::pg::DbError;
use activity::{IS_CLIENT, Session, Sessions};

const STATEMENT_TIMEOUT: Duration = Duration::from_secs(2);
/// The pause between rounds grows from the first of these to the second.
const PAUSES: [Duration; 2] = [Duration::from_millis(2), Duration::from_millis(500)];
/// How long a statement that the job sent as it died may still be on its way.
const IN_FLIGHT: Duration = Duration::from_millis(250);
/// PgBouncer leaves a backend's name as it is for a client that gives none, so a tag can be stale.
/// A tagged statement therefore counts only if it began before we did, and is ended only if it is
/// still running after this long. That spares everything but such a client's long statements.
const TAG_GRACE: Duration = Duration::from_millis(500);
/// How long a session gets to act on a cancel before it is terminated.
const CANCEL_GRACE: Duration = Duration::from_millis(500);
const LINGER_WARNING_AFTER: Duration = Duration::from_secs(3);

pub struct Cleanup {
    /// `None` for earlier runs, which are known only by their tags.
    job: Option<FindSessions>,
    tags: Vec<String>,
    /// `None` until the first reading.
    targets: Option<Vec<Target>>,
    /// Whether the job may have sessions besides.
    may_miss: bool,
    ended: usize,
    told_of_lingering: bool,
    began: Moment,
    next_round: Moment,
}

struct Target {
    session: Session,
    by_socket: bool,
    stage: Stage,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Stage {
    Found,
    Cancelled(Moment),
    Terminated(Moment),
    Denied,
}

/// An expression for whether no session has a tag of these keys, in any database.
pub fn none_tagged(keys: &[Key]) -> String {
    let has_tag =
        |&key| format!("strpos(application_name, {}) > 0", sql_literal(&session::key_tag(key)));
    format!(
        "NOT EXISTS (SELECT FROM pg_stat_get_activity(NULL) WHERE {IS_CLIENT} AND ({}))",
        join(keys.iter().map(has_tag), " OR ")
    )
}

impl Cleanup {
    pub fn of_job(find: FindSessions, tag: Option<String>) -> Self {
        Self { job: Some(find), ..Self::of_earlier_runs(tag.into_iter().collect()) }
    }

    /// `tags` are whole tags, or their starts.
    pub fn of_earlier_runs(tags: Vec<String>) -> Self {
        let began = Moment::now();
        let (may_miss, told_of_lingering) = (false, false);
        Self {
            job: None,
            tags,
            targets: None,
            may_miss,
            ended: 0,
            told_of_lingering,
            began,
            next_round: began,
        }
    }

    pub fn next_round(&self) -> Moment {
        self.next_round
    }

    /// Whether a session remains that our role may not end.
    pub fn is_denied(&self) -> bool {
        self.targets.iter().flatten().any(|target| target.stage == Stage::Denied)
    }

    /// Ends whatever is there, and returns whether nothing was.
    pub fn round(&mut self, backend: &mut Backend, notify: Notify<'_>) -> Result<bool, DbError> {
        let Some(sessions) = Sessions::read(backend)? else {
            notify(Notice::SessionsAbandoned);
            return Ok(true);
        };
        let mut targets = self.update_targets(backend, &sessions);
        let earlier = self.job.is_none();
        if targets.is_empty() {
            if self.ended > 0 {
                notify(Notice::SessionsEnded { count: self.ended, earlier });
            }
            if self.may_miss {
                notify(Notice::SessionsUnidentified { tagged: !self.tags.is_empty() });
            }
            return Ok(true);
        }

        let pids = |targets: &[Target], wanted: &dyn Fn(Stage) -> bool| -> Vec<i32> {
            targets.iter().filter(|it| wanted(it.stage)).map(|it| it.session.id.pid).collect()
        };
        let denied_before = pids(&targets, &|stage| stage == Stage::Denied).len();
        self.signal(backend, &mut targets)?;
        let backends = pids(&targets, &|stage| stage == Stage::Denied);
        if backends.len() > denied_before {
            notify(Notice::SessionsDenied { backends, earlier });
        }
        let backends = pids(
            &targets,
            &|stage| matches!(stage, Stage::Terminated(at) if at.elapsed() >= LINGER_WARNING_AFTER),
        );
        if !backends.is_empty() && !std::mem::replace(&mut self.told_of_lingering, true) {
            notify(Notice::SessionsLinger { backends, earlier });
        }
        self.targets = Some(targets);
        self.next_round = Moment::after((self.began.elapsed() / 4).clamp(PAUSES[0], PAUSES[1]));
        Ok(false)
    }

    /// Drops the targets that are over, and at first finds them.
    fn update_targets(&mut self, backend: &Backend, sessions: &Sessions) -> Vec<Target> {
        let found = |session: &Session, by_socket| Target {
            session: session.clone(),
            by_socket,
            stage: Stage::Found,
        };
        let mut targets = self.targets.take().unwrap_or_else(|| {
            self.began = Moment::now();
            let Some(find) = &self.job else {
                return Vec::new();
            };
            let job = find(backend.connection.socket().as_fd(), backend.pid);
            self.may_miss = sessions.may_hide(&job, &self.tags);
            self.began = Moment::now();
            sessions.behind(&job.sockets).map(|session| found(session, true)).collect()
        });

        let mut others: HashMap<i32, &Session> =
            sessions.all.iter().map(|it| (it.id.pid, it)).collect();
        let is_at_work = |session: &Session| session.is_busy && session.has_tag(&self.tags);
        targets.retain(|target| {
            let now =
                others.remove(&target.session.id.pid).filter(|now| now.id == target.session.id);
            now.is_some_and(|now| match target.stage {
                _ if target.by_socket => true,
                Stage::Found | Stage::Denied => is_at_work(now) && now.continues(&target.session),
                Stage::Cancelled(_) | Stage::Terminated(_) => is_at_work(now),
            })
        });
        if self.began.elapsed() < IN_FLIGHT {
            targets.extend(
                others.into_values().filter(|it| is_at_work(it)).map(|it| found(it, false)),
            );
        }
        targets
    }

    /// A session behind one of the job's own sockets is direct, and is terminated. A tagged one may be
    /// a pooler's, and is first cancelled. One statement does that for all the sessions of a role.
    fn signal(&mut self, backend: &mut Backend, targets: &mut [Target]) -> Result<(), DbError> {
        let is_due = |target: &&mut Target| {
            target.stage == Stage::Found && (target.by_socket || self.began.elapsed() >= TAG_GRACE)
        };
        let mut due: Vec<&mut Target> = targets.iter_mut().filter(is_due).collect();
        let kind = |target: &Target| (target.by_socket, target.session.role);
        due.sort_by_key(|target| kind(target));
        for group in due.chunk_by_mut(|left, right| kind(left) == kind(right)) {
            let ids: Vec<&BackendId> = group.iter().map(|target| &target.session.id).collect();
            let stage = match group[0].by_socket {
                true => stage_after(signal::terminate_direct(backend, &ids), Stage::Terminated)?,
                false => stage_after(signal::cancel(backend, &ids), Stage::Cancelled)?,
            };
            self.ended += if matches!(stage, None | Some(Stage::Denied)) { 0 } else { group.len() };
            group.iter_mut().for_each(|target| target.stage = stage.unwrap_or(target.stage));
        }

        let until = Moment::after(PAUSES[1]);
        for target in targets {
            if matches!(target.stage, Stage::Cancelled(at) if at.elapsed() >= CANCEL_GRACE)
                && !until.has_passed()
            {
                let stage =
                    stage_after(signal::terminate(backend, &target.session.id), Stage::Terminated)?;
                target.stage = stage.unwrap_or(target.stage);
            }
        }
        Ok(())
    }
}

/// `None` if the signal has to be sent again.
fn stage_after(
    sent: Result<(), DbError>,
    stage: fn(Moment) -> Stage,
) -> Result<Option<Stage>, DbError> {
    match sent {
        Ok(()) => Ok(Some(stage(Moment::now()))),
        Err(error) if error.is(&SqlState::INSUFFICIENT_PRIVILEGE) => Ok(Some(Stage::Denied)),
        Err(error) if error.is_rejection => Ok(None),
        Err(error) => Err(error),
    }
}
