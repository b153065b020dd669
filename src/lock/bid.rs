//! One connection's attempt at the lock.

use super::backend::Backend;
use super::blocker::{self, Blocker};
use super::claim::Claim;
use super::list::{self, Entry};
use super::nest::Borrowed;
use super::queue::Queue;
use super::sql::{self, Manner};
use super::{Mode, Request};
use crate::connect::Trouble;
use crate::door;
use crate::exit::Failure;
use crate::key::{Key, Spec};

pub struct Bid<'a> {
    pub request: &'a Request,
    pub backend: Backend,
    /// In the order of the request's keys.
    pub keys: Vec<Key>,
    pub claim: Claim,
    pub borrowed: Borrowed,
    pub queue: Option<Queue>,
}

/// Why a bid ended without the lock.
pub enum Halt {
    /// The keeper rang the bell.
    Told,
    Busy(String),
    Refused(Failure),
    Trouble(Trouble),
}

impl From<Trouble> for Halt {
    fn from(trouble: Trouble) -> Self {
        Self::Trouble(trouble)
    }
}

impl<'a> Bid<'a> {
    /// Connects, and wherever it can, tries for the lock in the first round trip.
    pub fn open(request: &'a Request) -> Result<(Self, Option<u32>), Trouble> {
        let Request { settings, application, lease, keys: specs, mode, .. } = request;
        let known: Option<Vec<Key>> = specs.iter().map(Spec::known).collect();
        // A free slot would be won, where the outer pglock's slot should be borrowed.
        let may_borrow_slot = matches!(mode, Mode::Slots(_)) && !door::around_us().is_empty();
        let (backend, keys, slot) = match known.filter(|_| !may_borrow_slot) {
            Some(keys) => {
                let claim = Claim::new(&keys, *mode);
                let take = sql::take(&claim, request.scope(), Manner::Polite);
                let take = sql::unless_inherited(&claim, Some(application), &take);
                let (backend, answers) = Backend::open(settings, application, lease.ttl, &[take])?;
                (backend, keys, answers.into_iter().flatten().find_map(|slot| slot.parse().ok()))
            }
            None => {
                let (backend, keys) = Backend::resolving(settings, application, lease.ttl, specs)?;
                (backend, keys, None)
            }
        };
        let claim = Claim::new(&keys, *mode);
        Ok((
            Self { request, backend, keys, claim, borrowed: Borrowed::default(), queue: None },
            slot,
        ))
    }

    pub fn take(&mut self, manner: Manner) -> Result<Option<u32>, Trouble> {
        self.backend.take(&self.claim, self.request.scope(), manner)
    }

    /// Takes the lock unless the listing shows somebody in the way, and then says who. A try can
    /// also fail on another pglock's probe, which is over by the time we look.
    pub fn try_now(&mut self) -> Result<Result<u32, String>, Trouble> {
        for _ in 0..5 {
            if let blocker @ Some(_) = self.blocker(list::contenders)? {
                return Ok(Err(self.describe(blocker, false)));
            }
            if let Some(slot) = self.take(Manner::Try)? {
                return Ok(Ok(slot));
            }
        }
        Ok(Err(self.describe(None, false)))
    }

    /// Who is in the way, as a sentence or, if `short`, as the end of one.
    pub fn obstacle(&mut self, short: bool) -> Result<String, Trouble> {
        let blocker = match self.blocker(list::holders)? {
            None => self.blocker(list::contenders)?,
            holder => holder,
        };
        Ok(self.describe(blocker, short))
    }

    fn blocker(
        &mut self,
        among: fn(&mut Backend, &[Key]) -> Result<Vec<Entry>, Trouble>,
    ) -> Result<Option<Blocker>, Trouble> {
        let entries = among(&mut self.backend, &self.claim.subjects())?;
        Ok(blocker::find(&entries, &self.claim, &self.request.application))
    }

    fn describe(&self, blocker: Option<Blocker>, short: bool) -> String {
        let Blocker { key, predicate } =
            blocker.unwrap_or(Blocker { key: self.keys[0], predicate: "busy".into() });
        let typed = &self.request.keys[self.keys.iter().position(|&ours| ours == key).unwrap_or(0)];
        match short {
            true => predicate,
            false => format!("{typed} in {} is {predicate}", self.backend.link.login.place),
        }
    }
}
