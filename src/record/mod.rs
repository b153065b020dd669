//! The record, `pglock.runs`: whether the last job has ended, and if not, how long it may still
//! run.
//!
//! The advisory lock stays the lock. Neither the order of rows nor the server's time has a part in
//! excluding a recorded run. Start at schema.sql. `trust` opens the record, `others` reads and
//! marks other runs' rows, and `own` writes a run's own.

pub mod errors;
pub mod forget;
pub mod fragments;
pub mod history;
pub mod init;
pub mod others;
pub mod output;
pub mod own;
pub mod period;
pub mod row;
pub mod status;
pub mod trust;
