//! `--check`: whether `-n` would get the lock. It reads `pg_locks`, and takes nothing.

use crate::backend::startup;
use crate::connecting::{DbError, Dial};
use crate::invocation::Invocation;
use crate::key::set::LockSet;
use crate::list::blocker::{self, Blocker};
use crate::list::inspect;
use crate::nest::client;
use crate::nest::loans::Borrowed;

pub enum Availability {
    Free,
    Busy {
        location: String,
        blocker: Box<Blocker>,
    },
}

pub fn check(invocation: &Invocation, dial: Dial<'_>) -> Result<Availability, DbError> {
    let options = &invocation.options;
    let (mut backend, keys) = startup::connect_resolving(dial, options.lease.ttl, &options.keys)?;
    let mut set = LockSet::new(&keys, options.sharing);
    let outers = client::outer_holders(&set.keys);
    let entries = inspect::required_on_keys(&mut backend, &set.all_keys())?;
    Borrowed::default().take(invocation, keys[0], &mut set, outers, &entries)?;
    Ok(match blocker::find(&entries, &set, backend.pid) {
        Some(blocker) => Availability::Busy {
            location: backend.location().to_owned(),
            blocker: blocker.named(&keys, &options.keys),
        },
        None => Availability::Free,
    })
}
