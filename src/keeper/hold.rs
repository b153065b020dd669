//! Keeping the lock for a script, with `--hold`.

use anyhow::Context;

use super::watch::Tenure;
use super::{Keeper, Outcome};
use crate::door::{Door, Hold, Sign};
use crate::exit::{Exit, Failure};
use crate::process::script::{self, Script};
use crate::{say, unlock};

impl Keeper<'_> {
    pub(super) fn hold(
        &mut self,
        tenure: &mut Tenure,
        script: &Script,
        mut sign: Sign,
    ) -> Result<Outcome, Failure> {
        let request = &self.plan.request;
        sign.hold = Some(Hold {
            typed: request.keys.iter().map(unlock::spelling).collect(),
            place: request.settings.place(),
        });
        tenure.post(sign);
        let stderr = script::detach().context("cannot detach from the script")?;
        self.tripwire.aim_at((!script.interactive).then_some(script.process.pid));
        self.watch.announce_holding();

        let why = loop {
            self.watch.wait(tenure, None);
            self.watch.signals.clear();
            let is_asked = tenure.door.as_ref().is_some_and(Door::is_asked_to_unlock);
            if let Some(why) = &tenure.lost {
                break format!("lost {}: {why}", tenure.label());
            } else if (is_asked || self.watch.script_ended) && !tenure.has_guests() {
                return Ok(Outcome::Done(Exit::SUCCESS));
            } else if let Some(signal) = self.watch.told {
                break format!("giving up {} on {signal}", tenure.label());
            }
        };

        script.borrow_stderr(stderr);
        match script.interactive {
            true => say::error(format_args!("{why}; this shell no longer holds it")),
            false => say::error(format_args!("{why}; stopping {}", script.name)),
        }
        let mut tree = script.tree(tenure.door.iter().flat_map(Door::guests));
        self.stop(tenure, &mut tree);
        Ok(Outcome::Done(Exit::LOCK_LOST))
    }
}
