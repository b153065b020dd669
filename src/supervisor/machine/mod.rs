//! Every decision of the supervisor, as a value that is fed events and the time.
//!
//! An event only records what happened, or passes it on. Deadlines, and whatever follows from
//! several events together, are decided at [`Event::Tick`], which ends each batch of events. So the
//! order within a batch cannot start a job that a signal in the same batch forbids, or stop one
//! whose heartbeat in the same batch was answered.
//!
//! Start at [`Machine::handle`]. `lock`, `job`, `pause`, `stop`, `containers`, `steps`, `sessions` and
//! `signals` each have the rules for one part.

mod containers;
mod events;
mod job;
mod lock;
mod pause;
mod sessions;
mod signals;
mod state;
mod steps;
mod stop;

use crate::notice::Notice;
use crate::outcome::{LossReason, Outcome};
use crate::time::Moment;
pub use events::{Action, Event, Keep, Policy};
pub use state::Machine;
pub use stop::READ_BEFORE_SIGNAL;

impl Machine {
    pub fn handle(&mut self, now: Moment, event: Event) -> Vec<Action> {
        match event {
            Event::Tick => {
                self.last_tick_at = now;
                self.watch_lease(now);
                self.pause_if_in_doubt(now);
                self.advance_job(now);
                self.resume_if_doubt_is_over(now);
                self.advance_lock(now);
            }
            Event::Lock(event) => self.on_lock_event(now, event),
            Event::ServerAnswered(moment) => self.last_answer_at = Some(moment),
            Event::OuterHolderLost => self.lose(LossReason::OuterHolderLost),
            Event::Signal(signal, recipient) => self.on_signal(now, signal, recipient),
            Event::ParentDied => self.on_parent_died(now),
            Event::ParentInSync => self.on_parent_in_sync(),
            Event::StartFailed(failure) => {
                // A host that cannot run the command must not keep the others out with --min-hold.
                (self.run.outcome, self.run.taken_at) = (Some(Outcome::Failed(failure)), None);
                self.end_job(now);
            }
            Event::CommandExited(status) => self.on_command_exited(status),
            Event::TreeEmpty => self.run.tree_empty = true,
            Event::Paused(programs) => self.on_paused(&programs),
            Event::Frozen(took) => self.on_frozen(took),
            Event::Killed { clients, others } => self.on_killed(clients, others),
            Event::Containers { any, proxies } => {
                (self.run.has_container, self.run.proxies) = (any, proxies);
            }
            Event::LostTrackOfContainer => self.report(Notice::ContainerNotFollowed),
            Event::Steps(steps) if self.looks_for_steps() => self.run.steps = Some(steps),
            Event::Steps(_) => {}
            Event::NestedClients(any) => self.run.nested_clients = any,
            Event::UnlockRequested => self.run.unlock_requested = true,
            Event::ScriptEnded => self.script_ended = true,
        }
        std::mem::take(&mut self.actions)
    }

    /// When the next [`Event::Tick`] is due, if nothing happens before.
    pub fn next_deadline(&self) -> Option<Moment> {
        state::earliest([self.lock_deadline(), self.job_deadline()])
    }
}
