//! Which of the server's sessions are the job's, and how sure that is. There is no I/O here.
//!
//! A port or a traced socket proves it. Through a pooler or a proxy there are only times: the
//! kernel says when each of the job's sockets last sent and received, and the server when each
//! statement began. Times can agree by chance, and PgBouncer leaves a tag on its backend for the
//! next client that has no name. So a statement is cancelled only on more than one of these, and
//! otherwise waited for.

use std::collections::{HashMap, HashSet};
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};
use std::time::Duration;

use super::activity::{Link, Session, Sessions, Span};
use super::evidence::{Exchange, JobEnd, JobSessions, JobSocket, SocketAddress, Traffic};
use crate::sys::postgres_port;
use crate::time::Moment;

/// The kernel counts in ticks of up to 10 ms.
const TICK: Duration = Duration::from_millis(12);
/// How long after its send a statement begins on a busy machine, beside the round trip.
const BEGIN_TIME: Duration = Duration::from_millis(150);
/// How long a statement can be on its way after the job's death, and after its send.
pub const IN_FLIGHT: Duration = Duration::from_millis(250);
const LONGEST_WAY: Duration = Duration::from_millis(1500);
/// A server whose clock has moved further against ours gives no reason to cancel.
const LARGEST_DRIFT: Duration = Duration::from_secs(1);

/// What to do about a session, from the weakest evidence to the strongest.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Verdict {
    /// It may be the job's statement. Wait for it, but for at most the ttl.
    Possible,
    /// It began as the job sent one. Wait for it.
    Likely,
    /// It began then, and its pooler has dropped it. Wait for as long as the backend is busy.
    Dropped,
    /// It is the job's statement, on a backend that may go on to other clients.
    OwnStatement,
    /// The backend is the job's, through a proxy that may not know of a termination.
    OwnBackend,
    /// The backend is at the other end of one of the job's sockets.
    Direct,
}

#[derive(Default)]
pub struct Matches {
    /// By backend.
    pub verdicts: HashMap<i32, Verdict>,
    /// The sockets whose session has been found. Once that has ended, others would seem to fit
    /// them.
    pub explained: HashSet<SocketAddress>,
    /// Until then, a statement that the job sent may still arrive.
    pub in_flight_until: Option<Moment>,
    /// The sockets that may await an answer, and whose other end has not noticed the job's death.
    /// A backend does not read during a statement. Nor does PgBouncer read from a client in its
    /// queue, and it runs that client's statement when its turn comes.
    pub unnoticed: HashSet<SocketAddress>,
    /// The sockets that more than one statement fits.
    pub rivalled: HashSet<SocketAddress>,
    /// Whether one of the job's statements may be among those that our role cannot see.
    pub may_be_hidden: bool,
}

/// The sessions that may be at work for one socket.
struct Candidates<'a> {
    socket: &'a JobSocket,
    traffic: Traffic,
    likely: Vec<&'a Session>,
    possible: Vec<&'a Session>,
}

impl Matches {
    /// A verdict below `weakest` is passed over.
    fn add(&mut self, session: &Session, verdict: Verdict, weakest: Verdict) {
        // It may be waiting for our own key.
        let verdict = if verdict <= Verdict::Dropped && session.waits_for_advisory_lock {
            Verdict::Possible
        } else {
            verdict
        };
        if verdict >= weakest {
            let known = self.verdicts.entry(session.id.pid).or_insert(verdict);
            *known = verdict.max(*known);
        }
    }

    fn await_arrival(&mut self, until: Moment) {
        self.in_flight_until = self.in_flight_until.max(Some(until));
    }
}

impl JobEnd {
    /// The weakest verdict that is acted on. `is_recent` says that the evidence is from the job's
    /// last moments. Most connections that closed before did so in the ordinary way.
    fn weakest(self, is_recent: bool) -> Verdict {
        match self {
            Self::Stopped if is_recent => Verdict::Possible,
            Self::Failed if is_recent => Verdict::Likely,
            _ => Verdict::Dropped,
        }
    }
}

/// `job` is `None` for earlier runs, which are known only by their tags.
pub fn find(
    sessions: &Sessions,
    job: Option<&JobSessions>,
    end: JobEnd,
    tags: &[String],
) -> Matches {
    let mut matches = Matches::default();
    if let Some(job) = job {
        find_by_sockets(sessions, job, end, tags, &mut matches);
    }
    let has_had_rival = !matches.rivalled.is_empty()
        || job.is_some_and(|job| job.sockets.iter().any(|it| it.has_had_rival));
    for session in sessions
        .all
        .iter()
        .filter(|it| it.is_busy && it.has_tag(tags))
    {
        let verdict = match session.link {
            Link::Closed => Verdict::OwnBackend,
            // Its client is alive, and the job is not.
            Link::Open => continue,
            Link::Unknown
                if (has_had_rival || sessions.may_be_pooled(session))
                    && !is_on_own_socket(sessions, session, job) =>
            {
                Verdict::Possible
            }
            Link::Unknown => Verdict::OwnStatement,
        };
        matches.add(session, verdict, end.weakest(true));
    }
    matches
}

/// Whether this session came through the server's Unix socket, to which the job was connected too.
fn is_on_own_socket(sessions: &Sessions, session: &Session, job: Option<&JobSessions>) -> bool {
    let is_local = session.client.is_none() && session.began.is_some();
    is_local
        && job.is_some_and(|job| {
            job.sockets
                .iter()
                .any(|it| leads_to_unix_socket(sessions, it))
        })
}

fn leads_to_unix_socket(sessions: &Sessions, socket: &JobSocket) -> bool {
    matches!(&socket.address, SocketAddress::Unix { name, .. } if postgres_port(name) == Some(sessions.port))
}

fn find_by_sockets(
    sessions: &Sessions,
    job: &JobSessions,
    end: JobEnd,
    tags: &[String],
    matches: &mut Matches,
) {
    let unexplained = find_direct(sessions, job, end, matches);
    let mut running: Vec<&Session> = sessions.all.iter().filter(|it| it.is_running()).collect();
    running.retain(|session| !matches.verdicts.contains_key(&session.id.pid));
    let wait_for_all_since = |since: Moment, is_recent: bool, matches: &mut Matches| {
        let last_start = job.ended_at + IN_FLIGHT;
        for session in &running {
            if session
                .began
                .is_none_or(|began| began.overlaps(since, last_start))
            {
                matches.add(session, Verdict::Possible, end.weakest(is_recent));
            }
        }
    };
    if job.has_unread {
        wait_for_all_since(job.began_at, true, matches);
    }

    let mut all = Vec::new();
    for socket in unexplained {
        match socket.traffic {
            Some(traffic) if end != JobEnd::Stopped && !traffic.has_logged_in => {}
            Some(traffic) => all.push(candidates(
                sessions, &running, job, end, socket, traffic, tags,
            )),
            None if socket.is_database => {
                wait_for_all_since(socket.opened_after, socket.is_recent, matches)
            }
            None => {}
        }
    }
    for found in &all {
        judge(sessions, job, end, found, &all, tags, matches);
    }

    for socket in &job.sockets {
        // Any other may lead to another server, which is no reason to keep an ordinary job waiting.
        let is_of_interest = leads_where_ours_does(sessions, socket)
            || leads_to_unix_socket(sessions, socket)
            || (end == JobEnd::Stopped
                && socket.is_recent
                && socket.is_database
                && socket.traffic.is_some());
        if is_of_interest
            && socket.may_await_answer()
            && sessions.half_closed.contains(&socket.address)
            && !matches.explained.contains(&socket.address)
        {
            matches.unnoticed.insert(socket.address.clone());
        }
    }
}

/// Finds the backends at the other end of the job's sockets. Returns the sockets that may lead to a
/// proxy or a pooler instead.
fn find_direct<'a>(
    sessions: &Sessions,
    job: &'a JobSessions,
    end: JobEnd,
    matches: &mut Matches,
) -> Vec<&'a JobSocket> {
    let by_pid: HashMap<i32, &Session> = sessions.all.iter().map(|it| (it.id.pid, it)).collect();
    let by_client: HashMap<SocketAddr, &Session> = sessions
        .all
        .iter()
        .filter_map(|it| Some((it.client?, it)))
        .collect();
    let mut unexplained = Vec::new();
    for socket in &job.sockets {
        let weakest = end.weakest(socket.is_recent);
        let address = direct_address(sessions, socket);
        let traced = socket.backend.and_then(|pid| by_pid.get(&pid));
        let has_port = address.and_then(|address| by_client.get(&address));
        // Another client behind the same address may have had the port before or since.
        match traced.or(has_port.filter(|it| started_during(it, socket, job))) {
            Some(session) => {
                matches.add(session, Verdict::Direct, weakest);
                matches.explained.insert(socket.address.clone());
            }
            None if socket.is_traceable => {}
            None if address.is_none() => unexplained.push(socket),
            None => {
                // The server's clock may have stepped.
                if let Some(session) = has_port.filter(|it| it.is_running()) {
                    matches.add(session, Verdict::Possible, weakest);
                }
                find_hidden(sessions, socket, weakest, matches);
            }
        }
    }
    unexplained
}

/// Whether an idle connection of the job's would be closed at both ends by now.
pub fn has_had_time_to_close(sessions: &Sessions, job: &JobSessions) -> bool {
    sessions.read_at > job.ended_at + IN_FLIGHT / 2 + sessions.round_trip
}

/// Whether the backend started while the job had the socket, and before that had logged in.
pub fn started_during(session: &Session, socket: &JobSocket, job: &JobSessions) -> bool {
    let latest = socket
        .logged_in_by
        .or(socket.closed_by)
        .unwrap_or(job.ended_at);
    session
        .connected
        .is_some_and(|it| it.overlaps(socket.opened_after - TICK, latest))
}

/// The address under which the server would show this socket's session, if that is its own.
fn direct_address(sessions: &Sessions, socket: &JobSocket) -> Option<SocketAddr> {
    let SocketAddress::Tcp { local, .. } = socket.address else {
        return None;
    };
    let is_direct = sessions.is_untranslated && leads_where_ours_does(sessions, socket);
    (is_direct && !socket.is_traceable && !socket.is_ambiguous).then_some(local)
}

fn leads_where_ours_does(sessions: &Sessions, socket: &JobSocket) -> bool {
    let (&SocketAddress::Tcp { peer, .. }, Some(ours)) = (&socket.address, sessions.own_peer)
    else {
        return false;
    };
    let is_localhost = |address: SocketAddr| {
        address.ip() == Ipv4Addr::LOCALHOST || address.ip() == Ipv6Addr::LOCALHOST
    };
    peer == ours || (peer.port() == ours.port() && is_localhost(peer) && is_localhost(ours))
}

impl Sessions {
    /// Whether the socket leads to our own address for the server, or to the server's own port.
    pub fn may_be_reached_by(&self, socket: &JobSocket) -> bool {
        let has_port =
            matches!(socket.address, SocketAddress::Tcp { peer, .. } if peer.port() == self.port);
        has_port || leads_where_ours_does(self, socket) || leads_to_unix_socket(self, socket)
    }
}

/// Whether the socket has a backend of its own, behind the same proxy or address translation as
/// ours.
fn is_behind_our_proxy(sessions: &Sessions, socket: &JobSocket) -> bool {
    !sessions.is_pooled && leads_where_ours_does(sessions, socket)
}

/// For a socket that no visible session explains. The server shows no address or time of another
/// role's.
fn find_hidden(sessions: &Sessions, socket: &JobSocket, weakest: Verdict, matches: &mut Matches) {
    let is_answered = socket
        .traffic
        .is_some_and(|it| it.exchange == Exchange::Answered);
    for session in sessions.hidden() {
        if is_answered {
            matches.may_be_hidden |= weakest == Verdict::Possible;
        } else {
            matches.add(session, Verdict::Possible, weakest);
        }
    }
}

fn in_flight_until(
    sessions: &Sessions,
    job: &JobSessions,
    socket: &JobSocket,
    traffic: Traffic,
) -> Moment {
    let noticed_at = match socket.unnoticed_at {
        _ if sessions.half_closed.contains(&socket.address) => sessions.read_at,
        Some(last_round) => last_round + LONGEST_WAY,
        None => job.ended_at,
    };
    (noticed_at + IN_FLIGHT).max(traffic.sent_at + LONGEST_WAY) + sessions.round_trip
}

fn candidates<'a>(
    sessions: &Sessions,
    running: &[&'a Session],
    job: &JobSessions,
    end: JobEnd,
    socket: &'a JobSocket,
    traffic: Traffic,
    tags: &[String],
) -> Candidates<'a> {
    let Traffic {
        sent_at,
        received_at,
        read_at,
        exchange,
        ..
    } = traffic;
    let (earliest, answered_at) = (sent_at - TICK, received_at + TICK);
    let begin_time = BEGIN_TIME + sessions.round_trip;
    let latest = match exchange {
        Exchange::Awaited | Exchange::Unclear => sent_at + begin_time,
        Exchange::Answered => answered_at.min(sent_at + begin_time),
    };
    let is_likely = |session: &Session, began: Span| {
        let began_as_sent = |span: Span| span.overlaps(earliest, latest);
        // The next statement of a batch begins as the last one answers. COPY FROM asks for its
        // rows.
        let began_as_answered = match exchange {
            Exchange::Answered => {
                began.overlaps(received_at - TICK - sessions.round_trip, answered_at)
            }
            _ => session.is_copy && began.overlaps(received_at - begin_time, answered_at),
        };
        began_as_sent(began)
            || session.transaction_began.is_some_and(began_as_sent)
            || began_as_answered
    };
    let closed_at = socket.closed_by.unwrap_or(job.ended_at);
    let queued_until = if end == JobEnd::Stopped && socket.is_recent {
        in_flight_until(sessions, job, socket, traffic)
    } else {
        closed_at + begin_time
    };
    let is_possible = |session: &Session, began: Span| {
        // It may have been queued in a full pool. A NOTICE is an answer too.
        let was_queued = match exchange {
            Exchange::Awaited | Exchange::Unclear => began.overlaps(earliest, queued_until),
            Exchange::Answered => began.overlaps(earliest, answered_at),
        };
        let was_sent_unseen =
            !socket.was_read_frozen && began.overlaps(read_at, closed_at + begin_time);
        was_queued
            || was_sent_unseen
            || (session.is_copy && began.overlaps(socket.opened_after, answered_at))
    };

    let mut found = Candidates {
        socket,
        traffic,
        likely: Vec::new(),
        possible: Vec::new(),
    };
    for &session in running {
        let Some(began) = session.began else {
            continue;
        };
        if traffic.has_logged_in && is_likely(session, began) {
            found.likely.push(session);
        } else if socket.is_database
            && (traffic.has_logged_in || !socket.was_read_frozen)
            && is_possible(session, began)
        {
            found.possible.push(session);
        }
    }

    if is_behind_our_proxy(sessions, socket) {
        // Pgpool-II reads the catalog before it passes a statement on, and that can take long.
        let is_own =
            |it: &mut &Session| it.has_tag(tags) && was_started_for(sessions, job, it, socket);
        found.likely.extend(found.possible.extract_if(.., is_own));
        // It passes for a proxy, and can give a client an older backend.
        let has_own = found
            .likely
            .iter()
            .any(|it| was_started_for(sessions, job, it, socket));
        if has_own || exchange == Exchange::Answered {
            found
                .likely
                .retain(|it| was_started_for(sessions, job, it, socket));
            found
                .possible
                .retain(|it| !has_own && was_started_for(sessions, job, it, socket));
        }
    }
    // A pooler or a proxy closes the connection of a client that dies in a statement.
    if !sessions.half_closed.contains(&socket.address) {
        found.possible.retain(|it| it.link != Link::Open);
    }
    if exchange != Exchange::Answered && !found.likely.iter().any(|it| it.link == Link::Closed) {
        found
            .likely
            .extend(found.possible.extract_if(.., |it| it.link == Link::Closed));
    }
    if found.likely.iter().any(|it| it.link == Link::Closed) {
        found.likely.retain(|it| it.link != Link::Open);
        found.possible.retain(|it| it.link != Link::Open);
    }
    found
}

/// Whether the backend started as the socket logged in, and has our own client address.
fn was_started_for(
    sessions: &Sessions,
    job: &JobSessions,
    session: &Session,
    socket: &JobSocket,
) -> bool {
    session.client.map(|it| it.ip()) == sessions.own_client.map(|it| it.ip())
        && started_during(session, socket, job)
}

fn judge(
    sessions: &Sessions,
    job: &JobSessions,
    end: JobEnd,
    found: &Candidates<'_>,
    all: &[Candidates<'_>],
    tags: &[String],
    matches: &mut Matches,
) {
    let (socket, traffic) = (found.socket, found.traffic);
    let is_half_closed = sessions.half_closed.contains(&socket.address);
    let is_awaited = traffic.exchange != Exchange::Answered;
    // A connection that was idle when last seen is nothing to go by, after a job's own end.
    let is_recent =
        socket.is_recent && (end == JobEnd::Stopped || (is_awaited && socket.is_database));
    let weakest = end.weakest(is_recent);
    let mut is_explained = false;
    for &session in &found.likely {
        let has_rival = has_rival(sessions, session, all, tags);
        if has_rival && session.link != Link::Open {
            matches.rivalled.insert(socket.address.clone());
        }
        let is_alone = !has_rival && !socket.has_had_rival;
        let verdict = judge_likely(sessions, job, session, found, is_alone, tags);
        // A backend that has been dropped may be that of another client that died.
        is_explained |=
            verdict > Verdict::Dropped || (verdict == Verdict::Dropped && !is_half_closed);
        if session.link == Link::Open && end != JobEnd::Stopped && verdict <= Verdict::Dropped {
            // Its client is alive, unless that is a pooler which is about to drop it.
            matches.await_arrival(job.ended_at + IN_FLIGHT);
        } else {
            matches.add(session, verdict, weakest);
        }
    }
    if is_explained {
        matches.explained.insert(socket.address.clone());
    }
    if is_explained || !socket.is_database || weakest > Verdict::Possible {
        return;
    }
    for session in &found.possible {
        matches.add(session, Verdict::Possible, weakest);
    }
    if traffic.has_logged_in {
        find_hidden(sessions, socket, weakest, matches);
    }
    if traffic.has_logged_in && is_awaited {
        matches.await_arrival(in_flight_until(sessions, job, socket, traffic));
    }
}

/// For a statement that began as the socket of `found` sent. `is_alone` says that it has never had
/// a rival.
fn judge_likely(
    sessions: &Sessions,
    job: &JobSessions,
    session: &Session,
    found: &Candidates<'_>,
    is_alone: bool,
    tags: &[String],
) -> Verdict {
    let socket = found.socket;
    let has_own_backend =
        is_behind_our_proxy(sessions, socket) && was_started_for(sessions, job, session, socket);
    let is_tagged = session.has_tag(tags);
    let is_half_closed = sessions.half_closed.contains(&socket.address);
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
        has_had_time_to_close(sessions, job)
    } else {
        socket.was_read_frozen
    };
    let is_proved = is_alone && is_current;
    match session.link {
        _ if sessions.drift > LARGEST_DRIFT => Verdict::Likely,
        Link::Closed | Link::Unknown if is_proved && has_own_backend => Verdict::OwnBackend,
        Link::Closed => Verdict::Dropped,
        // Behind a full pool, a stranger gets the backend and its tag while the job's statement
        // waits.
        Link::Unknown if is_proved && is_tagged && is_awaited && !may_be_queued => {
            Verdict::OwnStatement
        }
        // Pgpool-II keeps a dead client's backend.
        Link::Open if is_proved && is_tagged && is_awaited && has_own_backend => {
            Verdict::OwnStatement
        }
        Link::Unknown | Link::Open => Verdict::Likely,
    }
}

/// Whether another statement could be the job's in place of this one. Each socket that awaits an
/// answer has one statement.
fn has_rival(
    sessions: &Sessions,
    session: &Session,
    all: &[Candidates<'_>],
    tags: &[String],
) -> bool {
    let is_tagged = session.has_tag(tags);
    let counts = |other: &Session| !is_tagged || other.has_tag(tags);
    let is_likely =
        |found: &Candidates<'_>, it: &Session| found.likely.iter().any(|other| other.id == it.id);
    let (mut fitting, mut awaited) = (HashSet::new(), 0);
    for found in all.iter().filter(|found| is_likely(found, session)) {
        awaited += usize::from(found.traffic.exchange == Exchange::Awaited);
        let each = found.likely.iter().chain(&found.possible);
        fitting.extend(each.filter(|it| counts(it)).map(|it| it.id.pid));
    }
    let is_ours = |other: &Session| all.iter().any(|found| is_likely(found, other));
    let may_have_inherited_tag =
        is_tagged && session.link == Link::Unknown && sessions.has_unnamed_beside(session, is_ours);
    fitting.len() > awaited.max(1) || sessions.hidden().any(counts) || may_have_inherited_tag
}

#[cfg(test)]
mod tests {
    //! The tests of the real binary have the pooler on the same host, where its connections can be
    //! seen. These have it on another.

    use super::*;
    use crate::backend::signal::BackendId;

    fn at(millis: u64) -> Moment {
        Moment(Duration::from_millis(millis))
    }

    fn span(millis: u64) -> Option<Span> {
        Some(Span {
            earliest: at(millis),
            latest: at(millis + 1),
        })
    }

    /// Its backend started at 1 s, as the job's socket was opened.
    fn session(pid: i32, name: &str, began: Option<u64>) -> Session {
        Session {
            id: BackendId {
                pid,
                started: Some("1".into()),
            },
            name: name.into(),
            client: Some(SocketAddr::from(([10, 0, 0, 9], pid as u16))),
            is_busy: began.is_some(),
            is_active: began.is_some(),
            connected: span(1000),
            began: began.and_then(span),
            ..Session::default()
        }
    }

    /// The socket sent at 5 s, and the job died at 9 s.
    fn verdicts(is_pooled: bool, received: u64, all: Vec<Session>) -> Vec<(i32, Verdict)> {
        verdicts_after(JobEnd::Stopped, is_pooled, received, all)
    }

    fn verdicts_after(
        end: JobEnd,
        is_pooled: bool,
        received: u64,
        all: Vec<Session>,
    ) -> Vec<(i32, Verdict)> {
        let peer = SocketAddr::from(([10, 0, 0, 9], 6432));
        let address = SocketAddress::Tcp {
            local: SocketAddr::from(([10, 0, 0, 1], 40000)),
            peer,
        };
        let exchange = if received > 5000 {
            Exchange::Answered
        } else {
            Exchange::Awaited
        };
        let traffic = Traffic {
            sent_at: at(5000),
            received_at: at(received),
            read_at: at(9000),
            exchange,
            has_logged_in: true,
        };
        let socket = JobSocket {
            traffic: Some(traffic),
            logged_in_by: Some(at(1100)),
            is_recent: true,
            was_read_frozen: end == JobEnd::Stopped,
            ..JobSocket::new(address, true, at(900))
        };
        let job = JobSessions {
            sockets: vec![socket],
            has_unread: false,
            began_at: at(0),
            ended_at: at(9000),
        };
        let sessions = Sessions {
            all,
            half_closed: HashSet::new(),
            is_pooled,
            own_peer: Some(peer),
            own_client: Some(SocketAddr::from(([10, 0, 0, 9], 999))),
            is_untranslated: false,
            port: 5432,
            read_at: at(9010),
            round_trip: Duration::from_millis(1),
            drift: Duration::ZERO,
        };
        let mut verdicts: Vec<_> = find(&sessions, Some(&job), end, &["pgl.tag".into()])
            .verdicts
            .into_iter()
            .collect();
        verdicts.sort();
        verdicts
    }

    #[test]
    fn behind_a_pooler_a_statement_is_waited_for_by_when_it_began() {
        let all = vec![
            session(1, "", Some(4000)),
            session(2, "", Some(5003)),
            session(3, "", Some(7000)),
        ];
        assert_eq!(
            verdicts(true, 4990, all.clone()),
            [(2, Verdict::Likely), (3, Verdict::Possible)]
        );
        // It has had its answer, or a NOTICE, since.
        assert_eq!(verdicts(true, 6000, all), [(2, Verdict::Likely)]);
    }

    #[test]
    fn behind_a_proxy_it_is_cancelled_unless_another_fits_as_well() {
        let older = Session {
            connected: span(200),
            ..session(1, "", Some(5002))
        };
        let own = session(2, "", Some(5003));
        assert_eq!(
            verdicts(false, 4990, vec![older.clone(), own.clone()]),
            [(2, Verdict::OwnBackend)]
        );
        assert_eq!(verdicts(false, 5004, vec![older]), []);
        let twins = vec![own, session(3, "", Some(5004))];
        assert_eq!(
            verdicts(false, 4990, twins),
            [(2, Verdict::Likely), (3, Verdict::Likely)]
        );
    }

    #[test]
    fn a_hidden_session_is_a_rival_and_a_live_client_is_never_cancelled() {
        let fitting = session(2, "", Some(5003));
        let hidden = Session {
            began: None,
            ..session(1, "", Some(0))
        };
        assert_eq!(
            verdicts(false, 4990, vec![hidden, fitting.clone()]),
            [(1, Verdict::Possible), (2, Verdict::Likely)]
        );
        let alive = Session {
            link: Link::Open,
            ..fitting
        };
        assert_eq!(verdicts(false, 4990, vec![alive]), [(2, Verdict::Likely)]);
        let dropped = [2, 3].map(|pid| Session {
            link: Link::Closed,
            ..session(pid, "", Some(5003))
        });
        assert_eq!(
            verdicts(false, 4990, dropped.into()),
            [(2, Verdict::Dropped), (3, Verdict::Dropped)]
        );
    }

    #[test]
    fn after_a_jobs_own_end_times_alone_cancel_nothing() {
        let all = vec![session(2, "", Some(5003)), session(3, "", Some(4000))];
        assert_eq!(
            verdicts_after(JobEnd::Failed, false, 4990, all.clone()),
            [(2, Verdict::Likely)]
        );
        assert_eq!(verdicts_after(JobEnd::Failed, false, 5004, all.clone()), []);
        assert_eq!(verdicts_after(JobEnd::Succeeded, false, 4990, all), []);
    }

    #[test]
    fn a_tag_cancels_only_what_began_as_the_job_sent_and_not_beside_unnamed_clients() {
        let tagged = session(1, "pgl.tag", Some(5003));
        assert_eq!(
            verdicts(true, 4990, vec![tagged.clone(), session(2, "", None)]),
            [(1, Verdict::OwnStatement)]
        );
        assert_eq!(
            verdicts(true, 4990, vec![tagged, session(2, "", Some(100))]),
            [(1, Verdict::Likely)]
        );
        assert_eq!(
            verdicts(true, 5001, vec![session(1, "pgl.tag", Some(7000))]),
            [(1, Verdict::Possible)]
        );
    }

    #[test]
    fn a_tagged_statement_on_a_new_backend_that_the_pooler_keeps_is_only_waited_for() {
        let kept = Session {
            link: Link::Open,
            connected: span(4990),
            ..session(1, "pgl.tag", Some(5003))
        };
        assert_eq!(verdicts(true, 4990, vec![kept]), [(1, Verdict::Likely)]);
    }
}
