//! Getting, keeping and listing advisory locks. Nothing here knows about the job's processes, prints,
//! or picks an exit status.

mod acquire;
mod attempt;
mod backend;
mod capacity;
mod fence;
mod grant;
mod hand_over;
mod hold;
mod inspect;
mod line;
mod mailbox;
mod nest;
mod predecessor;
mod queue;
mod reclaim;
mod redial;
mod request;
mod server_queue;
mod sessions;
mod sql;
mod startup;
mod timestamp;
mod wait;
mod worker;

pub use attempt::{Availability, check};
pub use inspect::{Listing, list, resolve};
pub use mailbox::{Command, FindSessions, Grant, Message, Progress};
pub use request::{Nesting, Request};
pub use sessions::end_sessions_now;
pub use worker::Worker;
