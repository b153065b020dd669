//! The keepalive thread, which owns the connection, and the keeper's handle on it.
//!
//! The keeper never joins the thread: a query on a silent link does not return.

use std::io::{self, Read, Write};
use std::net::Shutdown;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::sync::{Arc, mpsc};
use std::thread;

use super::bid::Halt;
use super::wait::Waiter;
use super::{Patience, Request};
use crate::clock::Moment;
use crate::door::Sign;
use crate::exit::{Exit, Failure};
use crate::{say, sys};

pub enum Report {
    Granted(Box<Grant>),
    /// A heartbeat that was sent at this moment has been answered.
    Heard(Moment),
    Lost(String),
    /// There will be no lock, and the user has been told why.
    GaveUp(Exit),
    /// The connection is closed, and the thread has ended.
    Ended,
}

pub struct Grant {
    /// The key and the database, for messages.
    pub label: String,
    /// Its first holding is KEY's.
    pub sign: Sign,
    /// Absent when outer pglocks hold everything.
    pub tie: Option<Tie>,
    pub lenders: Vec<UnixStream>,
}

pub struct Tie {
    /// The lock lasts while any copy of this is open.
    pub socket: Arc<OwnedFd>,
    pub heard: Moment,
}

pub struct Session {
    reports: mpsc::Receiver<Report>,
    /// The thread writes a byte for each report. Our shutting it down is the thread's bell.
    line: UnixStream,
}

impl Session {
    pub fn start(request: Arc<Request>, resuming: bool) -> io::Result<Self> {
        let (line, thread_line) = UnixStream::pair()?;
        line.set_nonblocking(true)?;
        let (sender, reports) = mpsc::channel();
        thread::Builder::new().name("keepalive".into()).spawn(move || {
            let report = |report| {
                let _ = sender.send(report);
                let _ = (&thread_line).write(&[0]);
            };
            run(&request, thread_line.as_fd(), resuming, report);
            report(Report::Ended);
        })?;
        Ok(Self { reports, line })
    }

    pub fn reports(&self) -> impl Iterator<Item = Report> {
        let _ = (&self.line).read(&mut [0; 64]);
        self.reports.try_iter()
    }

    /// Asks the thread to let go of the lock, or to stop waiting for it.
    pub fn ring(&self) {
        let _ = self.line.shutdown(Shutdown::Write);
    }
}

impl AsFd for Session {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.line.as_fd()
    }
}

fn run(request: &Request, bell: BorrowedFd<'_>, resuming: bool, report: impl Fn(Report)) {
    let mut held = match Waiter::new(request, bell, resuming).acquire() {
        Ok(held) => held,
        Err(Halt::Told) => return,
        Err(Halt::Busy(why)) => return report(Report::GaveUp(busy(request, &why))),
        Err(Halt::Refused(failure)) => return report(Report::GaveUp(failure.report())),
        Err(Halt::Trouble(trouble)) => {
            return report(Report::GaveUp(Failure::from(trouble).report()));
        }
    };
    report(Report::Granted(Box::new(held.grant())));
    let kept = held.keep(bell, |sent| report(Report::Heard(sent)));
    if let Err(trouble) = kept {
        report(Report::Lost(trouble.text));
        // The server may think otherwise, and closing would free the lock under a running job.
        while sys::wait_readable(&[bell], None).is_empty() {}
    } else if let Err(trouble) = held.release() {
        report(Report::Lost(trouble.text));
    }
}

fn busy(request: &Request, why: &str) -> Exit {
    match (request.conflict_status, request.patience) {
        (0, _) => say::step(why),
        (_, Patience::None) => say::warn(why),
        _ => say::warn(format_args!("timed out: {why}")),
    }
    Exit::Code(request.conflict_status)
}
