//! The table of runs, and the options that need it.

mod history;
mod once;
mod periods;
mod restores;
mod runs;
mod setup;
mod standby;
mod status;
mod takeover;
