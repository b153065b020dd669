//! Ending the sessions that a job left on the server, and waiting until they are gone.
//!
//! Each round reads the sessions (`activity`), finds the job's (`matching`), and ends those that
//! are surely its own (`targets`). The others are only waited for.

use std::collections::HashSet;
use std::os::fd::AsFd;
use std::sync::Arc;
use std::time::Duration;

use postgres::error::SqlState;

use super::activity::{IS_CLIENT, Sessions};
use super::evidence::{JobEnd, JobSessions, ServerClock};
use super::matching::{self, IN_FLIGHT, Verdict};
use super::sockets::found::DeadSockets;
use super::tag::key_tag;
use super::targets::{Stage, Targets};
use crate::backend::sql::join;
use crate::backend::transaction::Backend;
use crate::connecting::DbError;
use crate::key::Key;
use crate::text::sql_literal;
use crate::time::Moment;

/// The pause between rounds grows from the first of these to the second.
const PAUSES: [Duration; 2] = [Duration::from_millis(2), Duration::from_millis(500)];
const LINGER_WARNING_AFTER: Duration = Duration::from_secs(3);
/// A job that has ended by itself has most likely left nothing, and its backends may be slow to
/// exit. So a wait for it is told of later.
const PATIENCE_AFTER_OWN_END: Duration = Duration::from_secs(2);

/// What there is to tell the user. `earlier` says that the sessions are an earlier run's.
#[derive(Clone, Debug)]
pub enum CleanupNotice {
    Ended {
        count: usize,
        earlier: bool,
    },
    Denied {
        backends: Vec<i32>,
        earlier: bool,
    },
    /// These statements may be the job's, and may be another client's.
    Awaited {
        backends: Vec<i32>,
        earlier: bool,
        is_likely: bool,
        tagged: bool,
    },
    /// A job that succeeded seems to have left these statements.
    LeftRunning {
        backends: Vec<i32>,
    },
    ConnectionStillOpen,
    Linger {
        backends: Vec<i32>,
        earlier: bool,
    },
    OutOfReach,
    Unidentified {
        tagged: bool,
    },
    Abandoned,
}

pub enum CleanupProgress {
    /// With `has_given_up`, a statement that may be the job's was left running.
    Done { has_given_up: bool },
    /// Another round is due after `pause`. With `can_only_wait`, the user has been told of a
    /// session that we may not end.
    Waiting {
        can_only_wait: bool,
        pause: Duration,
    },
}

pub struct Cleanup {
    /// It can change from `Succeeded` to `Failed` between rounds.
    pub end: JobEnd,
    /// `None` for earlier runs, which are known only by their tags.
    job: Option<EndedJob>,
    tags: Vec<String>,
    /// No wait on weak evidence, or for a server that does not tell, lasts longer.
    ttl: Duration,
    began: Moment,
    search: Search,
    targets: Targets,
    /// Whether the job may have sessions besides.
    may_miss: bool,
    told: Told,
}

struct EndedJob {
    sockets: Arc<DeadSockets>,
    clock: Option<ServerClock>,
    /// What the sockets lead to, from the first reading on.
    traced: Option<JobSessions>,
}

/// How far the search for the job's sessions has come.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Search {
    /// No reading has succeeded yet.
    NotBegun,
    /// A statement may be on its way.
    AwaitsArrival,
    /// The other end of one of the job's connections is still open, and no session explains that.
    AwaitsClose,
    /// Only the targets are left to wait for.
    Settled,
}

/// What the user has been told of.
#[derive(Default)]
struct Told {
    denied: usize,
    waiting: bool,
    open_connection: bool,
    lingering: bool,
}

/// An expression for whether no session has a tag of these keys, in any database.
pub fn none_tagged(keys: &[Key]) -> String {
    let has_tag = |&key| {
        format!(
            "strpos(application_name, {}) > 0",
            sql_literal(&key_tag(key))
        )
    };
    format!(
        "NOT EXISTS (SELECT FROM pg_stat_get_activity(NULL) WHERE {IS_CLIENT} AND ({}))",
        join(keys.iter().map(has_tag), " OR ")
    )
}

impl Cleanup {
    pub fn of_job(
        sockets: Arc<DeadSockets>,
        tag: Option<String>,
        clock: Option<ServerClock>,
        ttl: Duration,
    ) -> Self {
        // A daemon's sessions have the tag too.
        let tags = if sockets.has_daemons {
            Vec::new()
        } else {
            Vec::from_iter(tag)
        };
        Self {
            end: sockets.end,
            job: Some(EndedJob {
                sockets,
                clock,
                traced: None,
            }),
            ..Self::of_earlier_runs(tags, ttl)
        }
    }

    /// `tags` are whole tags, or their starts.
    pub fn of_earlier_runs(tags: Vec<String>, ttl: Duration) -> Self {
        Self {
            end: JobEnd::Stopped,
            job: None,
            tags,
            ttl,
            began: Moment::now(),
            search: Search::NotBegun,
            targets: Targets::default(),
            may_miss: false,
            told: Told::default(),
        }
    }

    /// Ends whatever is there.
    pub fn round(
        &mut self,
        backend: &mut Backend,
        notify: &dyn Fn(CleanupNotice),
    ) -> Result<CleanupProgress, DbError> {
        let sessions = match Sessions::read(backend, self.job.as_ref().and_then(|job| job.clock)) {
            Ok(sessions) => sessions,
            Err(error) if error.is_rejection => return Ok(self.after_rejection(&error, notify)),
            Err(error) => return Err(error),
        };
        self.targets.follow(&sessions);
        // A pooler takes a moment to pass a statement on, and to close a dead client's connection.
        if self.search != Search::Settled || sessions.read_at < self.began + 2 * IN_FLIGHT {
            self.look_for_targets(backend, &sessions);
        }
        if self.end != JobEnd::Stopped {
            self.keep_only_statements(&sessions);
        }
        if self.began.elapsed() >= self.ttl {
            self.give_up_weak_evidence();
        }
        if self.targets.all.is_empty() && self.search == Search::Settled {
            return Ok(self.finish(notify));
        }

        if self.end != JobEnd::Succeeded {
            self.targets.signal(backend)?;
        }
        self.tell(sessions.read_at, notify);
        Ok(CleanupProgress::Waiting {
            can_only_wait: self.can_only_wait(),
            pause: (self.began.elapsed() / 4).clamp(PAUSES[0], PAUSES[1]),
        })
    }

    fn after_rejection(&self, error: &DbError, notify: &dyn Fn(CleanupNotice)) -> CleanupProgress {
        let is_denied = error.is(&SqlState::INSUFFICIENT_PRIVILEGE);
        let has_found_one = self
            .targets
            .all
            .iter()
            .any(|it| it.verdict > Verdict::Possible);
        if !is_denied && (has_found_one || self.began.elapsed() < self.ttl) {
            return CleanupProgress::Waiting {
                can_only_wait: self.can_only_wait(),
                pause: PAUSES[1],
            };
        }
        if self.end == JobEnd::Stopped || has_found_one {
            notify(CleanupNotice::Abandoned);
        }
        CleanupProgress::Done {
            has_given_up: self.may_miss,
        }
    }

    fn look_for_targets(&mut self, backend: &Backend, sessions: &Sessions) {
        let mut job = self.job.as_mut().map(|job| {
            let trace = || {
                job.sockets
                    .trace(backend.connection.socket().as_fd(), backend.pid)
            };
            job.traced.get_or_insert_with(trace)
        });
        let matches = matching::find(sessions, job.as_deref(), self.end, &self.tags);
        if let Some(job) = &mut job {
            job.sockets
                .retain(|socket| !matches.explained.contains(&socket.address));
            let has_had_time = matching::has_had_time_to_close(sessions, job);
            for socket in &mut job.sockets {
                socket.has_had_rival |= matches.rivalled.contains(&socket.address);
                if has_had_time && matches.unnoticed.contains(&socket.address) {
                    socket.unnoticed_at = Some(sessions.read_at);
                }
            }
        }
        self.search = if !matches.unnoticed.is_empty() {
            Search::AwaitsClose
        } else if matches
            .in_flight_until
            .is_some_and(|until| sessions.read_at < until)
        {
            Search::AwaitsArrival
        } else {
            Search::Settled
        };
        self.may_miss |= matches.may_be_hidden;
        self.targets.add(sessions, &matches);
    }

    /// After a job's own end, a backend with no statement is on its way out.
    fn keep_only_statements(&mut self, sessions: &Sessions) {
        let mut at_work = HashSet::new();
        for session in &sessions.all {
            // What we do not cancel could be waiting for our own key.
            let may_never_end = self.end == JobEnd::Succeeded && session.waits_for_advisory_lock;
            if session.is_active && !may_never_end {
                at_work.insert(session.id.pid);
            }
        }
        self.targets.all.retain(|target| {
            target.verdict > Verdict::Possible && at_work.contains(&target.session.id.pid)
        });
    }

    fn give_up_weak_evidence(&mut self) {
        let targets = &mut self.targets.all;
        let count = targets.len();
        targets.retain(|target| target.verdict > Verdict::Possible);
        self.may_miss |=
            targets.len() < count || (self.search == Search::AwaitsClose && targets.is_empty());
        self.search = Search::Settled;
    }

    fn finish(&self, notify: &dyn Fn(CleanupNotice)) -> CleanupProgress {
        let (count, earlier) = (self.targets.ended, self.job.is_none());
        if count > 0 {
            notify(CleanupNotice::Ended { count, earlier });
        }
        if self.may_miss && !earlier {
            notify(CleanupNotice::Unidentified {
                tagged: !self.tags.is_empty(),
            });
        }
        CleanupProgress::Done {
            has_given_up: self.may_miss,
        }
    }

    /// The strongest verdict that gets no signal.
    fn strongest_awaited(&self) -> Verdict {
        match self.end {
            JobEnd::Succeeded => Verdict::Direct,
            JobEnd::Stopped | JobEnd::Failed => Verdict::Dropped,
        }
    }

    /// Whether the user has been told of a session that we can only wait for.
    fn can_only_wait(&self) -> bool {
        (self.told.open_connection && self.search == Search::AwaitsClose)
            || self.targets.all.iter().any(|target| {
                target.stage == Stage::Denied
                    || (self.told.waiting && target.verdict <= self.strongest_awaited())
            })
    }

    fn tell(&mut self, read_at: Moment, notify: &dyn Fn(CleanupNotice)) {
        let earlier = self.job.is_none();
        let backends = self.targets.backends(|it| it.stage == Stage::Denied);
        if backends.len() > self.told.denied {
            self.told.denied = backends.len();
            notify(CleanupNotice::Denied { backends, earlier });
        }

        let strongest = self.strongest_awaited();
        let backends = self
            .targets
            .backends(|it| it.verdict <= strongest && read_at > it.found_at + IN_FLIGHT);
        if !backends.is_empty() && !self.told.waiting {
            self.told.waiting = true;
            let is_likely = |verdict| verdict > Verdict::Possible && verdict <= strongest;
            notify(if self.end == JobEnd::Succeeded {
                CleanupNotice::LeftRunning { backends }
            } else {
                CleanupNotice::Awaited {
                    backends,
                    earlier,
                    is_likely: self.targets.all.iter().any(|it| is_likely(it.verdict)),
                    tagged: !self.tags.is_empty(),
                }
            });
        }

        let patience = match self.end {
            JobEnd::Stopped => 2 * IN_FLIGHT,
            JobEnd::Failed | JobEnd::Succeeded => PATIENCE_AFTER_OWN_END,
        };
        if self.search == Search::AwaitsClose
            && !self.told.open_connection
            && !self.told.waiting
            && self.began.elapsed() > patience
        {
            self.told.open_connection = true;
            notify(CleanupNotice::ConnectionStillOpen);
        }

        let backends = self.targets.backends(|target| {
            matches!(target.stage, Stage::Terminated(at) if at.elapsed() >= LINGER_WARNING_AFTER)
        });
        if !backends.is_empty() && !self.told.lingering {
            self.told.lingering = true;
            notify(CleanupNotice::Linger { backends, earlier });
        }
    }
}
