//! Which statements began as a job that was cut short sent one. There is no I/O here.
//!
//! Through a pooler or a proxy there is no proof. The kernel says when each of the job's sockets
//! last sent and received, and the server when each statement began. Times can agree by chance, so a
//! statement is cancelled only on more than that, and otherwise waited for.

use std::collections::{HashMap, HashSet};
use std::time::Duration;

use super::activity::{Link, Session, Sessions, Span};
use super::evidence::{JobEnd, JobSocket, JobSockets, SocketAddress, SocketState, TICK, Traffic};
use super::sockets::exchange::Exchange;
use super::verdict::{Matches, Verdict};
use crate::time::Moment;

/// How long after its send a statement begins on a busy machine, beside the round trip.
const BEGIN_TIME: Duration = Duration::from_millis(150);
/// How long a statement can be on its way after the job's death, and after its send.
pub const IN_FLIGHT: Duration = Duration::from_millis(250);
const LONGEST_WAY: Duration = Duration::from_millis(1500);
/// A job that sent this lately may still be in a pool's queue, or be about to get its answer.
const QUEUE_TIME: Duration = Duration::from_secs(2);
/// A server whose clock has moved further against ours gives no reason to cancel.
const LARGEST_DRIFT: Duration = Duration::from_secs(1);

/// The sessions that may be at work for one socket.
struct Candidates<'a> {
    socket: &'a JobSocket,
    traffic: Traffic,
    likely: Vec<&'a Session>,
    possible: Vec<&'a Session>,
}

/// One reading of the sessions, and what is known of the job.
struct Scene<'a> {
    sessions: &'a Sessions,
    job: &'a JobSockets,
    tags: &'a [String],
    /// The sessions at work that no proof has explained.
    running: Vec<&'a Session>,
}

pub fn find(sessions: &Sessions, job: &JobSockets, tags: &[String], matches: &mut Matches) {
    let mut running: Vec<&Session> = sessions.all.iter().filter(|it| it.is_running()).collect();
    running.retain(|session| !matches.verdicts.contains_key(&session.id.pid));
    let scene = Scene {
        sessions,
        job,
        tags,
        running,
    };
    let is_stopped = job.end == JobEnd::Stopped;
    if job.has_unread && is_stopped {
        scene.wait_for_all_since(job.began_at, matches);
    }
    let mut all = Vec::new();
    for socket in &job.sockets {
        let is_settled = socket.is_traceable || matches.explained.contains(&socket.inode);
        if is_settled || socket.state == SocketState::Open {
            continue;
        }
        // Most connections that closed before the job's last moments did so in the ordinary way.
        let takes_weak_evidence = is_stopped && socket.is_recent;
        match socket.traffic {
            _ if sessions.shows_port_of(socket) && !takes_weak_evidence => {}
            _ if sessions.shows_port_of(socket) => {
                // The server's clock may have stepped.
                for session in sessions.with_port_of(socket).filter(|it| it.is_running()) {
                    matches.add(session, Verdict::Possible);
                }
                scene.find_hidden(socket, matches);
            }
            Some(traffic) if is_stopped || (socket.is_database && traffic.has_logged_in) => {
                all.push(scene.candidates(socket, traffic));
            }
            None if socket.is_database && takes_weak_evidence => {
                scene.wait_for_all_since(socket.opened_after, matches);
            }
            _ => {}
        }
    }
    let rivalled = scene.with_rivals(&all);
    for found in &all {
        scene.judge(found, &rivalled, matches);
    }
}

/// Whether an idle connection of the job's would be closed at both ends by now.
pub fn has_had_time_to_close(sessions: &Sessions, job: &JobSockets) -> bool {
    sessions.read_at > job.ended_at + IN_FLIGHT / 2 + sessions.round_trip
}

impl<'a> Scene<'a> {
    fn wait_for_all_since(&self, since: Moment, matches: &mut Matches) {
        let last_start = self.job.ended_at + IN_FLIGHT;
        for session in &self.running {
            if session.may_have_begun(since, last_start) {
                matches.add(session, Verdict::Possible);
            }
        }
    }

    /// The server shows no address or time of another role's session.
    fn hidden(&self) -> impl Iterator<Item = &&'a Session> {
        self.running.iter().filter(|it| it.began.is_none())
    }

    /// For a socket that no visible session explains.
    fn find_hidden(&self, socket: &JobSocket, matches: &mut Matches) {
        for session in self.hidden() {
            match socket.traffic {
                Some(traffic) if traffic.exchange == Exchange::Answered => {
                    matches.may_be_hidden = true
                }
                _ => matches.add(session, Verdict::Possible),
            }
        }
    }

    /// Whether the socket has a backend of its own, behind the same proxy or address translation as
    /// ours.
    fn is_behind_our_proxy(&self, socket: &JobSocket) -> bool {
        let is_tcp = matches!(socket.address, SocketAddress::Tcp { .. });
        is_tcp && socket.has_locks_address && !self.sessions.is_pooled
    }

    /// Whether the backend started as the socket logged in, and has our own client address.
    fn was_started_for(&self, session: &Session, socket: &JobSocket) -> bool {
        session.client.map(|it| it.ip()) == self.sessions.own_client.map(|it| it.ip())
            && session.started_during(socket, self.job)
    }

    fn in_flight_until(&self, socket: &JobSocket, traffic: Traffic) -> Moment {
        let noticed_at = match socket.unnoticed_at {
            _ if socket.state == SocketState::HalfClosed => self.sessions.read_at,
            Some(last_round) => last_round + LONGEST_WAY,
            None => self.job.ended_at,
        };
        (noticed_at + IN_FLIGHT).max(traffic.sent_at + LONGEST_WAY) + self.sessions.round_trip
    }

    fn candidates(&self, socket: &'a JobSocket, traffic: Traffic) -> Candidates<'a> {
        let Traffic {
            sent_at,
            received_at,
            exchange,
            ..
        } = traffic;
        let (earliest, answered_at) = (sent_at - TICK, received_at + TICK);
        let round_trip = self.sessions.round_trip;
        let begin_time = BEGIN_TIME + round_trip;
        let closed_at = socket.closed_by.unwrap_or(self.job.ended_at);
        // It may have been queued in a full pool. A NOTICE is an answer too.
        let (latest, queued_until) = match exchange {
            Exchange::Answered => (answered_at.min(sent_at + begin_time), answered_at),
            _ if self.job.end == JobEnd::Stopped && socket.is_recent => {
                (sent_at + begin_time, self.in_flight_until(socket, traffic))
            }
            _ => (sent_at + begin_time, closed_at + begin_time),
        };
        let is_likely = |session: &Session, began: Span| {
            let began_as_sent = |span: Span| span.overlaps(earliest, latest);
            // The next statement of a batch begins as the last one answers. COPY FROM asks for its
            // rows.
            let began_as_answered = match exchange {
                Exchange::Answered => began.overlaps(received_at - TICK - round_trip, answered_at),
                _ => session.is_copy && began.overlaps(received_at - begin_time, answered_at),
            };
            began_as_sent(began)
                || session.transaction_began.is_some_and(began_as_sent)
                || began_as_answered
        };
        let is_possible = |session: &Session, began: Span| {
            let was_sent_unseen =
                !socket.was_read_frozen && began.overlaps(traffic.read_at, closed_at + begin_time);
            began.overlaps(earliest, queued_until)
                || was_sent_unseen
                || (session.is_copy && began.overlaps(socket.opened_after, answered_at))
        };

        let (mut likely, mut possible) = (Vec::new(), Vec::new());
        let may_have_sent =
            socket.is_database && (traffic.has_logged_in || !socket.was_read_frozen);
        for &session in &self.running {
            match session.began {
                Some(began) if traffic.has_logged_in && is_likely(session, began) => {
                    likely.push(session)
                }
                Some(began) if may_have_sent && is_possible(session, began) => {
                    possible.push(session)
                }
                _ => {}
            }
        }

        if self.is_behind_our_proxy(socket) {
            let is_own = |it: &&Session| self.was_started_for(it, socket);
            // Pgpool-II reads the catalog before it passes a statement on, and that can take long.
            likely.extend(possible.extract_if(.., |it| it.has_tag(self.tags) && is_own(it)));
            // It passes for a proxy, and can give a client an older backend.
            let has_own = likely.iter().any(is_own);
            if has_own || exchange == Exchange::Answered {
                likely.retain(is_own);
                possible.retain(|it| !has_own && is_own(it));
            }
        }
        // A pooler or a proxy closes the connection of a client that dies in a statement.
        let is_dropped = |it: &&Session| it.link == Link::Closed;
        if exchange != Exchange::Answered && !likely.iter().any(is_dropped) {
            likely.extend(possible.extract_if(.., |it| is_dropped(it)));
        }
        let has_dropped = likely.iter().any(is_dropped);
        if has_dropped {
            likely.retain(|it| it.link != Link::Open);
        }
        if has_dropped || socket.state != SocketState::HalfClosed {
            possible.retain(|it| it.link != Link::Open);
        }
        Candidates {
            socket,
            traffic,
            likely,
            possible,
        }
    }

    /// The likely statements in whose place another could be the job's. Each socket that awaits an
    /// answer has one statement.
    fn with_rivals(&self, all: &[Candidates<'a>]) -> HashSet<i32> {
        let mut fitting: HashMap<i32, Vec<&Candidates<'a>>> = HashMap::new();
        for found in all {
            for session in &found.likely {
                fitting.entry(session.id.pid).or_default().push(found);
            }
        }
        let has_rival = |session: &&&Session| {
            let Some(sockets) = fitting.get(&session.id.pid) else {
                return false;
            };
            let is_tagged = session.has_tag(self.tags);
            let counts = |other: &&&Session| !is_tagged || other.has_tag(self.tags);
            let awaited = sockets
                .iter()
                .filter(|it| it.traffic.exchange == Exchange::Awaited)
                .count()
                .max(1);
            let mut statements = HashSet::new();
            let mut each = sockets
                .iter()
                .flat_map(|it| it.likely.iter().chain(&it.possible))
                .filter(counts);
            let has_too_many = awaited < self.running.len()
                && each.any(|it| statements.insert(it.id.pid) && statements.len() > awaited);
            let fits = |it: &Session| fitting.contains_key(&it.id.pid);
            let may_have_inherited_tag =
                is_tagged && self.may_have_inherited_tag(session, sockets[0], fits);
            has_too_many || self.hidden().any(|it| counts(&it)) || may_have_inherited_tag
        };
        self.running
            .iter()
            .filter(has_rival)
            .map(|it| it.id.pid)
            .collect()
    }

    /// A pooler's client with no name inherits any. In a full pool it gets the job's last backend,
    /// while the job's own statement is queued, or runs on another.
    fn may_have_inherited_tag(
        &self,
        session: &Session,
        found: &Candidates<'_>,
        fits: impl Fn(&Session) -> bool,
    ) -> bool {
        if session.link != Link::Unknown || self.is_behind_our_proxy(found.socket) {
            return false;
        }
        let may_be_queued = self.job.ended_at < found.traffic.sent_at + QUEUE_TIME;
        // An idle backend can have had the job's statement only if it was at work as the stop began.
        let stop = self.job.signalled_at;
        let was_at_work = |other: &Session| {
            let has_ended_since = |it: Span| it.latest + TICK + self.sessions.round_trip >= stop;
            other.may_have_begun(found.traffic.sent_at - TICK, stop)
                && other.state_changed.is_some_and(has_ended_since)
        };
        self.sessions.beside(session).any(|other| {
            if !may_be_queued {
                let is_unnamed = other.name.is_empty() || other.name.contains("pgl.");
                other.is_busy && is_unnamed && !fits(other)
            } else if other.is_busy {
                let is_ours = other.has_tag(self.tags) && fits(other);
                !is_ours && !other.is_pglock
            } else {
                other.has_tag(self.tags) && was_at_work(other)
            }
        })
    }

    fn judge(&self, found: &Candidates<'_>, rivalled: &HashSet<i32>, matches: &mut Matches) {
        let (socket, traffic) = (found.socket, found.traffic);
        let is_stopped = self.job.end == JobEnd::Stopped;
        let is_awaited = traffic.exchange != Exchange::Answered;
        // A connection that was idle when last seen is nothing to go by, after a job's own end.
        let is_current = socket.is_recent && (is_stopped || is_awaited);
        // A backend that is slow to exit keeps its connection half closed too.
        let is_exiting =
            |it: &Session| !it.is_active && !it.is_pglock && self.was_started_for(it, socket);
        let has_idle_rival = !socket.was_read_frozen && self.sessions.all.iter().any(is_exiting);
        let mut arrival = None;
        for &session in &found.likely {
            let has_rival = has_idle_rival || rivalled.contains(&session.id.pid);
            if has_rival && session.link != Link::Open {
                matches.rivalled.insert(socket.inode);
            }
            let verdict = self.judge_likely(session, found, !has_rival && !socket.has_had_rival);
            // A backend that has been dropped may be that of another client that died.
            if verdict > Verdict::Dropped
                || (verdict == Verdict::Dropped && socket.state == SocketState::Closed)
            {
                matches.explained.insert(socket.inode);
            }
            if session.link == Link::Open && !is_stopped && verdict <= Verdict::Dropped {
                // Its client is alive, unless that is a pooler which is about to drop it.
                arrival = Some(self.job.ended_at + IN_FLIGHT);
            } else if is_current || verdict >= Verdict::Dropped {
                matches.add(session, verdict);
            }
        }
        if is_stopped
            && is_current
            && socket.is_database
            && !matches.explained.contains(&socket.inode)
        {
            for session in &found.possible {
                matches.add(session, Verdict::Possible);
            }
            if traffic.has_logged_in {
                self.find_hidden(socket, matches);
                arrival = is_awaited.then(|| self.in_flight_until(socket, traffic));
            }
        }
        matches.in_flight_until = matches.in_flight_until.max(arrival);
    }

    /// For a statement that began as the socket of `found` sent. `is_alone` says that it has never had
    /// a rival.
    fn judge_likely(&self, session: &Session, found: &Candidates<'_>, is_alone: bool) -> Verdict {
        let socket = found.socket;
        let has_own_backend =
            self.is_behind_our_proxy(socket) && self.was_started_for(session, socket);
        let is_half_closed = socket.state == SocketState::HalfClosed;
        let may_be_queued = socket.unnoticed_at.is_some() || is_half_closed;
        let is_awaited = match found.traffic.exchange {
            Exchange::Awaited => true,
            // The other end of an idle connection would have noticed the job's death.
            Exchange::Unclear => may_be_queued,
            Exchange::Answered => false,
        };
        // If the job's own statement has ended since the last reading, the one that fits is a
        // stranger's. A connection that stays half closed shows that it has not.
        let is_current = if is_half_closed {
            has_had_time_to_close(self.sessions, self.job)
        } else {
            socket.was_read_frozen
        };
        let is_sure = is_alone && is_current;
        let is_tagged = is_sure && is_awaited && session.has_tag(self.tags);
        match session.link {
            _ if self.sessions.drift > LARGEST_DRIFT => Verdict::Likely,
            Link::Closed | Link::Unknown if is_sure && has_own_backend => Verdict::OwnBackend,
            Link::Closed => Verdict::Dropped,
            // Behind a full pool, a stranger gets the backend and its tag while the job's statement
            // waits.
            Link::Unknown if is_tagged && !may_be_queued => Verdict::OwnStatement,
            // Pgpool-II keeps a dead client's backend.
            Link::Open if is_tagged && has_own_backend => Verdict::OwnStatement,
            Link::Unknown | Link::Open => Verdict::Likely,
        }
    }
}
