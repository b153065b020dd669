//! The pause of a job whose lock is in doubt.

mod pausing;
mod resuming;
mod sparing;
