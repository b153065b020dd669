//! `--server-queue`: waiting inside `pg_advisory_lock`.
//!
//! Closing the connection would leave the backend queued, so a second thread stands by to cancel
//! the query. It does so in SQL: the `postgres` crate's cancel request can crash PgBouncer 1.18.

use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::os::unix::net::UnixStream;
use std::thread;
use std::time::Duration;

use super::bid::{Bid, Halt};
use super::notice::Notice;
use super::queue::POLL;
use super::sql::{self, Manner};
use crate::clock::Moment;
use crate::connect::Fault;
use crate::sys;

pub fn wait(
    bid: &mut Bid<'_>,
    bell: BorrowedFd<'_>,
    notice: &mut Notice,
) -> Result<Option<u32>, Halt> {
    let obstacle = bid.obstacle(false)?;
    match bid.backend.pooled {
        true => bid.backend.pinned(&sql::notice_dead_client(true))?,
        false => bid.backend.row(&sql::select([sql::notice_dead_client(false)]))?,
    };
    let (login, cancel) = (bid.backend.link.login.clone(), sql::cancel(bid.backend.pid));
    let patience = bid.request.patience;
    let (done, is_done) = UnixStream::pair().map_err(|error| Fault::Declined.because(error))?;

    let stand_by = move || {
        let halt = loop {
            let pause = Moment::after(POLL).capped(patience.deadline()).remaining();
            let ready = sys::wait_readable(&[is_done.as_fd(), bell], Some(pause));
            if ready.contains(&is_done.as_raw_fd()) {
                return None;
            } else if ready.contains(&bell.as_raw_fd()) {
                break Halt::Told;
            } else if patience.is_spent() {
                break Halt::Busy(obstacle);
            }
            let Ok(()) =
                notice.show_if_due(None, |_| Ok::<_, std::convert::Infallible>(obstacle.clone()));
        };
        // A cancel that overtakes the query is lost, so it is repeated.
        loop {
            let _ = login.ask(&cancel, Duration::from_secs(1));
            if !sys::wait_readable(&[is_done.as_fd()], Some(POLL)).is_empty() {
                return Some(halt);
            }
        }
    };
    let timeout = bid.backend.timeout.take();
    let (taken, halt) = thread::scope(|threads| {
        let standing_by = threads.spawn(stand_by);
        let taken = bid.take(Manner::Block);
        drop(done);
        (taken, standing_by.join().ok().flatten())
    });
    bid.backend.timeout = timeout;
    if let Some(halt) = halt {
        return Err(halt);
    }
    let slot = taken?;
    // The lease counts from a send, and that one was long ago.
    bid.backend.row(sql::BACKEND_PID)?;
    Ok(slot)
}
