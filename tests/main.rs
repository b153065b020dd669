//! The real binary against real servers, with a directory for each subject.
//!
//! A test that needs more than PostgreSQL is marked as ignored. `scripts/test --all` runs those
//! too.

#![allow(clippy::disallowed_methods, reason = "the tests never fork")]

mod architecture;
mod combinations;
mod soak;
mod support;
mod versions;
mod cli;
mod connecting;
mod job;
mod waiting;
mod pause;
mod outages;
mod poolers;
mod sessions;
mod record;
mod inspecting;
mod manual;
