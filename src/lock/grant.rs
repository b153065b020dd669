//! What the monitor is told once the locks are held, and the run that has borrowed them all.

use std::net::Ipv4Addr;

use super::attempt::Attempt;
use super::backend::Backend;
use super::fence;
use super::mailbox::{Command, Grant, Mailbox, Message, OwnLock};
use super::sessions;
use super::sql::Scope;
use crate::model::event::LockEvent;
use crate::model::lock_info::{HeldKey, LockInfo};
use crate::pg::DbError;

/// For a run whose locks are all borrowed. It needs no connection, unless its job has to be stopped.
pub fn serve_borrowed(mut attempt: Attempt<'_>, mailbox: &Mailbox) -> Result<(), DbError> {
    let (request, mut token) = (attempt.request, attempt.borrowed.token);
    if request.fence && token.is_none() {
        token = Some(fence::token(&mut attempt, Scope::Session)?);
    }
    let grant = grant(&attempt.backend, lock_info(&attempt, token), None);
    mailbox.send(Message::Granted(grant, std::mem::take(&mut attempt.borrowed.streams)));
    mailbox.emit(LockEvent::Borrowed);
    drop(attempt);
    loop {
        match mailbox.await_command(None) {
            Some(Command::EndSessions(find)) => {
                sessions::end_on_new_connection(request, find, None, &|message| {
                    mailbox.send(message)
                })
            }
            Some(command) if command.is_cancellation() => break,
            _ => {}
        }
    }
    mailbox.emit(LockEvent::Released);
    Ok(())
}

pub fn grant(backend: &Backend, info: LockInfo, own: Option<OwnLock>) -> Box<Grant> {
    let addresses = backend.connection.tcp_addresses();
    Box::new(Grant {
        location: backend.location().to_owned(),
        database: backend.server.database.clone(),
        server: addresses.map_or(Ipv4Addr::LOCALHOST.into(), |(_, server)| server.ip()),
        info,
        own,
    })
}

/// The attempt's set must have its slot.
pub fn lock_info(attempt: &Attempt<'_>, token: Option<i64>) -> LockInfo {
    let Attempt { request, backend, keys, set, borrowed, .. } = attempt;
    let own = set.keys.iter().map(|&key| HeldKey {
        key,
        backend: backend.pid,
        application: request.application.clone(),
    });
    let mut held: Vec<HeldKey> = own.chain(borrowed.keys.iter().cloned()).collect();
    held.sort_by_key(|held| held.key != keys[0]);
    let slot = set.slots.map(|slots| slots.first).or(borrowed.slot);
    LockInfo {
        keys: held,
        shared: set.shared,
        slot: slot.map(|slot| (keys[0], slot)),
        token,
        hold: None,
        survives_in: request.lease.survive.map(|_| request.settings.location()),
    }
}
