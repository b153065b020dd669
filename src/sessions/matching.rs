//! Which of the server's sessions are the job's, by proof and by tags. There is no I/O here.
//!
//! Proof is a socket's peer, or its untranslated port on a backend that started while the job had
//! it. A tag is less, since PgBouncer leaves it on its backend for the next client that has no name.
//! Only a job that was cut short also goes by `times`.

use super::activity::{Link, Session, Sessions};
use super::evidence::{JobEnd, JobSocket, JobSockets, SocketAddress, SocketState, TICK};
use super::sockets::exchange::Exchange;
use super::times;
use super::verdict::{Matches, Verdict};

/// `job` is `None` for earlier runs, which are known only by their tags.
pub fn find(sessions: &Sessions, job: Option<&JobSockets>, tags: &[String]) -> Matches {
    let mut matches = Matches::default();
    if let Some(job) = job {
        for socket in &job.sockets {
            let Some(session) = proved_session(sessions, job, socket) else {
                continue;
            };
            if socket.state != SocketState::Open {
                matches.add(session, Verdict::Direct);
                matches.explained.insert(socket.inode);
            } else if socket.is_of_step {
                matches.add(session, Verdict::OfStep);
            }
        }
        if job.end.is_cut_short() {
            // A daemon's sessions have the tag too.
            let tags = if job.has_daemons { &[] } else { tags };
            times::find(sessions, job, tags, &mut matches);
        }
    }
    let has_had_rival = !matches.rivalled.is_empty()
        || job.is_some_and(|job| job.sockets.iter().any(|it| it.has_had_rival));
    for session in &sessions.all {
        if session.is_busy
            && session.has_tag(tags)
            && let Some(verdict) = judge_tagged(sessions, job, session, has_had_rival)
        {
            matches.add(session, verdict);
        }
    }
    matches
}

pub fn proved_session<'a>(
    sessions: &'a Sessions,
    job: &JobSockets,
    socket: &JobSocket,
) -> Option<&'a Session> {
    if socket.is_traceable {
        return sessions
            .all
            .iter()
            .find(|it| Some(it.id.pid) == socket.backend);
    }
    // Another client behind the same address may have had the port before or since.
    sessions
        .with_port_of(socket)
        .find(|it| it.started_during(socket, job))
}

fn judge_tagged(
    sessions: &Sessions,
    job: Option<&JobSockets>,
    session: &Session,
    has_had_rival: bool,
) -> Option<Verdict> {
    match session.link {
        Link::Closed => return Some(Verdict::OwnBackend),
        // Its client is alive, and the job is not.
        Link::Open => return None,
        Link::Unknown => {}
    }
    let may_be_inherited = has_had_rival || sessions.may_be_pooled(session);
    let Some(job) = job else {
        return Some(if may_be_inherited {
            Verdict::Possible
        } else {
            Verdict::OwnStatement
        });
    };
    let is_local = session.client.is_none() && session.began.is_some();
    let is_on_own_socket = |it: &JobSocket| {
        is_local && it.has_locks_address && matches!(it.address, SocketAddress::Unix { .. })
    };
    let is_stopped = job.end == JobEnd::Stopped;
    let was_open = |it: &JobSocket| it.is_recent && was_awaiting(it, session, is_stopped);
    let may_have_sent = |it: &JobSocket| {
        let closed_by = it.closed_by.unwrap_or(job.ended_at);
        was_awaiting(it, session, false) || session.may_have_begun(it.last_open_at, closed_by)
    };
    // With no pooler in the way, no other client has inherited the tag.
    let has_own_backend = |it: &JobSocket| {
        !sessions.is_pooled && it.has_locks_address && session.started_during(it, job)
    };
    let sockets = || {
        job.sockets
            .iter()
            .filter(|it| it.state != SocketState::Open)
    };
    let is_sure = (job.has_unread || sockets().any(was_open))
        && (!may_be_inherited || sockets().any(is_on_own_socket));
    // A daemon's sessions have the tag too.
    if is_sure && !job.has_daemons {
        return Some(Verdict::OwnStatement);
    }
    let is_possible = match job.end {
        JobEnd::Succeeded => sockets().any(|it| has_own_backend(it) && was_open(it)),
        _ if job.has_daemons => sockets().any(was_open),
        _ => is_stopped || sockets().any(may_have_sent),
    };
    is_possible.then_some(Verdict::Possible)
}

/// Whether the statement began while the socket waited for an answer. One that began later can be
/// that of the backend's next client. A stopped job may have had one on its way.
fn was_awaiting(socket: &JobSocket, session: &Session, is_stopped: bool) -> bool {
    let (since, until) = match socket.traffic {
        Some(it) if it.exchange == Exchange::Answered => (it.sent_at - TICK, it.received_at + TICK),
        _ if is_stopped => return true,
        Some(it) => (it.sent_at - TICK, socket.last_open_at),
        None => (socket.opened_after, socket.last_open_at),
    };
    session.may_have_begun(since, until)
}

#[cfg(test)]
mod tests {
    //! The tests of the real binary have the pooler on the same host, where its connections can be
    //! seen. These have it on another.

    use std::net::SocketAddr;
    use std::time::Duration;

    use super::*;
    use crate::backend::signal::BackendId;
    use crate::sessions::activity::Span;
    use crate::sessions::evidence::Traffic;
    use crate::sessions::sockets::exchange::Exchange;
    use crate::time::Moment;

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
        verdicts_after((JobEnd::Stopped, 9000), is_pooled, received, all)
    }

    fn verdicts_after(
        (end, ended): (JobEnd, u64),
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
            read_at: at(ended),
            exchange,
            has_logged_in: true,
        };
        let socket = JobSocket {
            traffic: Some(traffic),
            logged_in_by: Some(at(1100)),
            is_recent: true,
            was_read_frozen: end == JobEnd::Stopped,
            address,
            is_database: true,
            has_locks_address: true,
            opened_after: at(900),
            last_open_at: at(ended),
            ..JobSocket::default()
        };
        let job = JobSockets {
            end,
            has_daemons: false,
            sockets: vec![socket],
            has_unread: false,
            began_at: at(0),
            signalled_at: at(ended),
            ended_at: at(ended),
        };
        let sessions = Sessions {
            all,
            is_pooled,
            own_peer: Some(peer),
            own_client: Some(SocketAddr::from(([10, 0, 0, 9], 999))),
            is_untranslated: false,
            port: 5432,
            read_at: at(ended + 10),
            round_trip: Duration::from_millis(1),
            drift: Duration::ZERO,
        };
        let mut verdicts: Vec<_> = find(&sessions, Some(&job), &["pgl.tag".into()])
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
    fn behind_a_proxy_no_unnamed_client_inherits_the_tag() {
        let all = vec![session(1, "pgl.tag", Some(5003)), session(2, "", Some(100))];
        assert_eq!(verdicts(false, 4990, all), [(1, Verdict::OwnBackend)]);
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
            verdicts_after((JobEnd::Interrupted, 9000), false, 4990, all.clone()),
            [(2, Verdict::Likely)]
        );
        assert_eq!(
            verdicts_after((JobEnd::Interrupted, 9000), false, 5004, all.clone()),
            []
        );
        for end in [JobEnd::Failed, JobEnd::Succeeded] {
            assert_eq!(verdicts_after((end, 9000), false, 4990, all.clone()), []);
        }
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
    fn a_tag_cancels_nothing_in_a_busy_pool_while_the_jobs_statement_may_be_queued() {
        let tagged = session(1, "pgl.tag", Some(5003));
        let idle = |name, began, ended| Session {
            began: span(began),
            state_changed: span(ended),
            ..session(2, name, None)
        };
        let cases = [
            (5500, session(2, "psql", Some(100)), Verdict::Likely),
            (5500, idle("pgl.tag", 5200, 5502), Verdict::Likely),
            (5500, idle("pgl.tag", 5200, 5300), Verdict::OwnStatement),
            (5500, idle("pgl.tag", 5504, 5505), Verdict::OwnStatement),
            (5500, idle("psql", 5200, 5502), Verdict::OwnStatement),
            (9000, session(2, "", Some(5010)), Verdict::OwnStatement),
            (9000, session(2, "psql", Some(100)), Verdict::OwnStatement),
        ];
        for (ended, other, verdict) in cases {
            let all = vec![tagged.clone(), other];
            let found = verdicts_after((JobEnd::Stopped, ended), true, 4990, all);
            assert_eq!(found[0], (1, verdict));
        }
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
