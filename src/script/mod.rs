//! `--hold`, where the job is a script that is already running and is not our child.
//!
//! Start at `follow`.

pub mod follow;
pub mod tunnel;
