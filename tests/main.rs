//! The real binary against real servers, with a directory for each subject.
//!
//! A test that needs more than PostgreSQL is marked as ignored. `scripts/test --all` runs those
//! too.

#![allow(clippy::disallowed_methods, reason = "the tests never fork")]

mod architecture;
mod cli;
mod combinations;
mod connecting;
mod inspecting;
mod job;
mod manual;
mod outages;
mod pause;
mod poolers;
mod record;
mod sessions;
mod soak;
mod support;
mod versions;
mod waiting;
