//! Ending the sessions that a job left on the server, and waiting until they are gone.
//!
//! Each round reads the sessions (`activity`), finds the job's (`matching`), and ends those that
//! are surely its own (`targets`). The others are only waited for.

use std::time::Duration;

use postgres::error::SqlState;

use super::activity::{IS_CLIENT, Sessions, blocked_by_us};
use super::evidence::{JobEnd, JobSockets, ServerClock};
use super::matching;
use super::tag::key_tag;
use super::targets::{Stage, Targets};
use super::times::{IN_FLIGHT, has_had_time_to_close};
use super::verdict::{Matches, Verdict};
use crate::backend::sql::join;
use crate::backend::transaction::Backend;
use crate::connecting::DbError;
use crate::key::Key;
use crate::sys;
use crate::text::sql_literal;
use crate::time::Moment;

/// The pause between rounds grows from the first of these to the second.
const PAUSES: [Duration; 2] = [Duration::from_millis(1), Duration::from_millis(500)];
const LINGER_WARNING_AFTER: Duration = Duration::from_secs(3);
/// A job that has ended by itself has most likely left nothing, and its backends may be slow to
/// exit. So a wait for it is told of later.
const PATIENCE_AFTER_OWN_END: Duration = Duration::from_secs(2);

/// What there is to tell the user. A list is of backends.
#[derive(Clone, Debug)]
pub enum CleanupNotice {
    Ended(usize),
    Denied(Vec<i32>),
    /// These statements may be the job's, and may be another client's.
    Awaited {
        backends: Vec<i32>,
        is_likely: bool,
        tagged: bool,
    },
    /// A job that succeeded seems to have left these statements.
    LeftRunning(Vec<i32>),
    /// A process that a failed command has left is in these statements.
    OfSteps(Vec<i32>),
    ConnectionStillOpen,
    ConnectionNeverClosed,
    Linger(Vec<i32>),
    OutOfReach,
    Unidentified {
        tagged: bool,
    },
    Abandoned,
}

impl CleanupNotice {
    pub fn is_error(&self) -> bool {
        matches!(self, Self::Denied(_) | Self::Linger(_) | Self::Abandoned)
    }
}

pub enum CleanupProgress {
    Done,
    /// A statement that may be the job's was left running.
    GaveUp,
    /// Another round is due after `pause`. With `can_only_wait`, the user has been told of a
    /// session that we may not end.
    Waiting {
        can_only_wait: bool,
        pause: Duration,
    },
}

pub struct Cleanup {
    /// `None` for earlier runs, which are known only by their tags.
    job: Option<JobSockets>,
    clock: Option<ServerClock>,
    tags: Vec<String>,
    /// No wait on weak evidence, or for a server that does not tell, lasts longer.
    ttl: Duration,
    began: Moment,
    /// When a round last had a session to end or to wait for.
    had_target_at: Moment,
    search: Search,
    targets: Targets,
    /// Whether the job may have sessions besides.
    may_miss: bool,
    has_left_connection: bool,
    told: Told,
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
        job: JobSockets,
        tag: Option<String>,
        clock: Option<ServerClock>,
        ttl: Duration,
    ) -> Self {
        Self {
            job: Some(job),
            clock,
            ..Self::of_earlier_runs(Vec::from_iter(tag), ttl)
        }
    }

    /// `tags` are whole tags, or their starts.
    pub fn of_earlier_runs(tags: Vec<String>, ttl: Duration) -> Self {
        Self {
            job: None,
            clock: None,
            tags,
            ttl,
            began: Moment::now(),
            had_target_at: Moment::now(),
            search: Search::NotBegun,
            targets: Targets::default(),
            may_miss: false,
            has_left_connection: false,
            told: Told::default(),
        }
    }

    /// Between rounds, whatever would stop a job turns a success into a failure, and ends the wait
    /// for steps.
    pub fn update(&mut self, latest: &JobSockets) {
        if let Some(job) = &mut self.job {
            job.end = latest.end;
        }
        if !latest.sockets.iter().any(|socket| socket.is_of_step) {
            self.targets.all.retain(|it| it.verdict != Verdict::OfStep);
        }
    }

    fn end(&self) -> JobEnd {
        self.job.as_ref().map_or(JobEnd::Stopped, |job| job.end)
    }

    /// Ends whatever is there.
    pub fn round(
        &mut self,
        backend: &mut Backend,
        notify: &dyn Fn(CleanupNotice),
    ) -> Result<CleanupProgress, DbError> {
        // Proof shows at the first look. After that, only the job's own sockets have news.
        let needs_proof_only = !self.end().is_cut_short() && self.tags.is_empty();
        if needs_proof_only && self.search == Search::AwaitsClose && self.targets.all.is_empty() {
            self.note_sockets();
            self.search = self.next_search(None);
        } else {
            match self.look(backend) {
                Err(error) if error.is_rejection => return Ok(self.after_rejection(&error, notify)),
                result => result?,
            }
        }
        if self.began.elapsed() >= self.ttl {
            self.give_up_weak_evidence();
        }
        if self.targets.all.is_empty() && self.search == Search::Settled {
            return Ok(self.finish(notify));
        }

        if self.end() != JobEnd::Succeeded {
            self.targets.signal(backend)?;
        }
        self.tell(notify);
        Ok(CleanupProgress::Waiting {
            can_only_wait: self.can_only_wait(),
            pause: (self.began.elapsed() / 4).clamp(PAUSES[0], PAUSES[1]),
        })
    }

    fn look(&mut self, backend: &mut Backend) -> Result<(), DbError> {
        let end = self.end();
        let is_first = self.search == Search::NotBegun;
        // Nearly every ordinary job has left nothing, and a quick reading shows that.
        let is_quick = is_first && !end.is_cut_short();
        let mut sessions = Sessions::read(backend, self.clock, !is_quick)?;
        self.note_sockets();
        if is_first && let Some(job) = &mut self.job {
            job.trace(&sessions, backend);
        }
        let mut matches = matching::find(&sessions, self.job.as_ref(), &self.tags);
        if is_quick
            && sessions.all.iter().any(|it| {
                it.is_busy && (it.has_tag(&self.tags) || matches.verdicts.contains_key(&it.id.pid))
            })
        {
            sessions = Sessions::read(backend, self.clock, true)?;
            matches = matching::find(&sessions, self.job.as_ref(), &self.tags);
        }
        self.targets.follow(&sessions, end == JobEnd::Stopped);
        // A pooler takes a moment to pass a statement on, and to close a dead client's connection.
        if self.search != Search::Settled || sessions.read_at < self.began + 2 * IN_FLIGHT {
            self.note_matches(&sessions, &matches);
        }

        // After a job's own end, a backend with no statement is on its way out.
        let targets = &mut self.targets.all;
        targets.retain(|it| end == JobEnd::Stopped || it.session.is_active);
        // What we do not cancel could be waiting for our own key.
        let strongest = self.strongest_awaited();
        let waiting = self
            .targets
            .backends(|it| it.session.waits_for_advisory_lock && it.verdict <= strongest);
        if !waiting.is_empty() {
            let blocked = blocked_by_us(backend, &waiting)?;
            self.targets
                .all
                .retain(|it| !blocked.contains(&it.session.id.pid));
        }
        Ok(())
    }

    fn note_sockets(&mut self) {
        let Some(job) = &mut self.job else {
            return;
        };
        let unnoticed: Vec<bool> = job
            .sockets
            .iter()
            .map(|it| it.is_unnoticed(job.end))
            .collect();
        job.note_states();
        // Linux forgets a half closed socket after a time, which says nothing of its statement.
        for (socket, was_unnoticed) in job.sockets.iter().zip(unnoticed) {
            self.has_left_connection |= was_unnoticed
                && !socket.is_unnoticed(job.end)
                && socket.traffic.is_some()
                && socket.last_open_at.elapsed() >= sys::tcp_fin_timeout();
        }
    }

    fn note_matches(&mut self, sessions: &Sessions, matches: &Matches) {
        if let Some(job) = &mut self.job {
            job.sockets
                .retain(|it| !matches.explained.contains(&it.inode));
            let has_had_time = has_had_time_to_close(sessions, job);
            for socket in &mut job.sockets {
                socket.has_had_rival |= matches.rivalled.contains(&socket.inode);
                // A step's later statements are not waited for.
                socket.is_of_step = false;
                if has_had_time && socket.is_unnoticed(job.end) {
                    socket.unnoticed_at = Some(sessions.read_at);
                }
            }
        }
        self.search = self.next_search(matches.in_flight_until.filter(|&it| sessions.read_at < it));
        self.may_miss |= matches.may_be_hidden;
        self.targets.add(sessions, matches);
    }

    fn next_search(&self, in_flight_until: Option<Moment>) -> Search {
        let mut sockets = self.job.iter().flat_map(|job| &job.sockets);
        if sockets.any(|socket| socket.is_unnoticed(self.end())) {
            Search::AwaitsClose
        } else if in_flight_until.is_some() {
            Search::AwaitsArrival
        } else {
            Search::Settled
        }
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
        if self.end() == JobEnd::Stopped || has_found_one {
            notify(CleanupNotice::Abandoned);
        }
        self.result()
    }

    fn give_up_weak_evidence(&mut self) {
        let targets = &mut self.targets.all;
        let count = targets.len();
        targets.retain(|target| target.verdict > Verdict::Possible);
        self.may_miss |= targets.len() < count;
        self.has_left_connection |= self.search == Search::AwaitsClose && targets.is_empty();
        self.search = Search::Settled;
    }

    fn finish(&self, notify: &dyn Fn(CleanupNotice)) -> CleanupProgress {
        let count = self.targets.ended;
        if count > 0 {
            notify(CleanupNotice::Ended(count));
        }
        if self.may_miss && self.job.is_some() {
            notify(CleanupNotice::Unidentified {
                tagged: !self.tags.is_empty(),
            });
        } else if self.has_left_connection {
            notify(CleanupNotice::ConnectionNeverClosed);
        }
        self.result()
    }

    fn result(&self) -> CleanupProgress {
        if self.may_miss {
            CleanupProgress::GaveUp
        } else {
            CleanupProgress::Done
        }
    }

    /// The strongest verdict that gets no signal.
    fn strongest_awaited(&self) -> Verdict {
        match self.end() {
            JobEnd::Succeeded => Verdict::Direct,
            _ => Verdict::Dropped,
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

    fn tell(&mut self, notify: &dyn Fn(CleanupNotice)) {
        let backends = self.targets.backends(|it| it.stage == Stage::Denied);
        if backends.len() > self.told.denied {
            self.told.denied = backends.len();
            notify(CleanupNotice::Denied(backends));
        }

        let strongest = self.strongest_awaited();
        let backends = self
            .targets
            .backends(|it| it.verdict <= strongest && it.found_at.elapsed() > IN_FLIGHT);
        if !backends.is_empty() && !self.told.waiting {
            self.told.waiting = true;
            let is_likely = |verdict| verdict > Verdict::Possible && verdict <= strongest;
            notify(if self.end() == JobEnd::Succeeded {
                CleanupNotice::LeftRunning(backends)
            } else if self
                .targets
                .all
                .iter()
                .all(|it| it.verdict == Verdict::OfStep)
            {
                CleanupNotice::OfSteps(backends)
            } else {
                CleanupNotice::Awaited {
                    backends,
                    is_likely: self.targets.all.iter().any(|it| is_likely(it.verdict)),
                    tagged: !self.tags.is_empty(),
                }
            });
        }

        let patience = match self.end() {
            JobEnd::Stopped => 2 * IN_FLIGHT,
            _ => PATIENCE_AFTER_OWN_END,
        };
        if !self.targets.all.is_empty() {
            self.had_target_at = Moment::now();
        } else if self.search == Search::AwaitsClose
            && !self.told.open_connection
            && !self.told.waiting
            && self.had_target_at.elapsed() > patience
        {
            self.told.open_connection = true;
            notify(CleanupNotice::ConnectionStillOpen);
        }

        let backends = self.targets.backends(|target| {
            matches!(target.stage, Stage::Terminated(at) if at.elapsed() >= LINGER_WARNING_AFTER)
        });
        if !backends.is_empty() && !self.told.lingering {
            self.told.lingering = true;
            notify(CleanupNotice::Linger(backends));
        }
    }
}
