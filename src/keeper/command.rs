//! Running a command under the lock.

use std::io::ErrorKind;

use nix::sys::signal::Signal;
use nix::unistd::{Pid, setpgid, setsid};

use super::watch::Tenure;
use super::{Command, Keeper, Outcome};
use crate::clock::Moment;
use crate::door::Sign;
use crate::duration::brief;
use crate::exit::{Exit, Failure};
use crate::process::job::{Job, Seat};
use crate::process::tree::Tree;
use crate::say;

impl Keeper<'_> {
    pub(super) fn run_command(
        &mut self,
        tenure: &mut Tenure,
        command: &Command,
        sign: Sign,
    ) -> Result<Outcome, Failure> {
        let main = &sign.holdings[0];
        let mut variables = vec![
            ("PGLOCK_KEY", main.key.to_string()),
            ("PGLOCK_BACKEND_PID", main.backend.to_string()),
        ];
        variables.extend(sign.slot.map(|(_, slot)| ("PGLOCK_SLOT", slot.to_string())));
        variables.extend(sign.token.map(|token| ("PGLOCK_TOKEN", token.to_string())));
        tenure.post(sign);

        let program = command.argv[0].display();
        let spawned =
            Job::spawn(&command.argv, &variables, self.seat, &self.watch.inherited, self.tripwire);
        self.leave_callers_group();
        let mut job = match spawned {
            Ok(job) => job,
            Err(error) => {
                say::error(format_args!("cannot run {program}: {error}"));
                let missing = error.kind() == ErrorKind::NotFound;
                return Ok(Outcome::Done(if missing { Exit::NOT_FOUND } else { Exit::CANNOT_RUN }));
            }
        };
        say::step(format_args!("started {program}"));

        let Some(exit) = self.supervise(tenure, &mut job, command) else {
            say::step(format_args!("{program} ended"));
            return Ok(Outcome::Done(job.exit.unwrap_or(Exit::INTERNAL)));
        };
        let was_lost = tenure.lost.is_some();
        self.stop(tenure, &mut job);
        Ok(match &tenure.lost {
            None => Outcome::Done(exit),
            Some(_)
                if was_lost
                    && self.is_leader()
                    && self.watch.told.is_none()
                    && !self.watch.front_died =>
            {
                Outcome::QueueAgain
            }
            Some(why) => {
                if !was_lost {
                    say::error(format_args!(
                        "lost {} while stopping the job: {why}",
                        tenure.label()
                    ));
                }
                Outcome::Done(Exit::LOCK_LOST)
            }
        })
    }

    /// Returns `None` when the job has ended by itself, or else the status to stop it with.
    fn supervise(&mut self, tenure: &mut Tenure, job: &mut Job, command: &Command) -> Option<Exit> {
        let limit = command.max_runtime.map(|limit| (limit, Moment::after(limit)));
        let mut caught_up = false;
        loop {
            let is_empty = job.is_empty();
            for caught in self.watch.signals.drain(..) {
                // The terminal has already sent it to the whole foreground group.
                if !(caught.from_terminal && matches!(self.seat, Seat::Terminal(_))) {
                    job.forward(caught.signal);
                }
            }
            if let Some(why) = &tenure.lost {
                say::error(format_args!("lost {}: {why}; stopping the job", tenure.label()));
                return Some(Exit::LOCK_LOST);
            }
            if self.watch.front_died {
                return Some(Exit::Signal(Signal::SIGKILL as i32));
            }
            match (job.exit, self.watch.told) {
                (None, _) => {}
                (Some(_), _) if is_empty => return None,
                // We were only waiting for the descendants, and now they are cut short.
                (Some(_), Some(signal)) if caught_up => return Some(Exit::Signal(signal as i32)),
                (Some(exit @ Exit::Signal(_)), _) | (Some(exit), Some(_)) => return Some(exit),
                // A Ctrl-C that ended the command may still be on its way through the front.
                (Some(_), None) if !caught_up => {
                    self.watch.catch_up(tenure);
                    caught_up = self.watch.told.is_none();
                    continue;
                }
                (Some(_), None) if !command.wait_all && !tenure.has_guests() => return None,
                (Some(_), None) => {}
            }
            if let Some((limit, _)) = limit.filter(|(_, end)| end.has_passed()) {
                say::error(format_args!(
                    "--max-runtime of {} is up; stopping the job",
                    brief(limit)
                ));
                return Some(Exit::OUT_OF_TIME);
            }
            self.watch.wait(tenure, limit.map(|(_, end)| end));
        }
    }

    /// Gets out of reach of Ctrl-Z and of a KILL to the caller's group. From another session we
    /// also cannot keep that group from counting as orphaned, but a leader has to stay in the
    /// session to start its command there again.
    fn leave_callers_group(&self) {
        let _ =
            if self.is_leader() { setpgid(Pid::this(), Pid::this()) } else { setsid().map(drop) };
    }
}
