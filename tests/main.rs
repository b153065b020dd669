//! The real binary against real servers, one module for each behaviour.
//!
//! A test that needs more than PostgreSQL is marked as ignored. `scripts/test --all` runs those
//! too.

#![allow(clippy::disallowed_methods, reason = "the tests never fork")]

mod advice;
mod architecture;
mod arguments;
mod bystanders;
mod cancels;
mod combinations;
mod command;
mod completions;
mod connecting;
mod defaults;
mod diagnostics;
mod evict;
mod failover;
mod flock;
mod footprint;
mod guarantees;
mod history;
mod hold;
mod indirect;
mod leader;
mod lease;
mod limits;
mod listing;
mod log;
mod logins;
mod nesting;
mod once;
mod operations;
mod order;
mod outages;
mod pause;
mod periods;
mod pooling;
mod primary;
mod promise;
mod recipes;
mod reclaim;
mod record;
mod record_setup;
mod restores;
mod resuming;
mod revocation;
mod scale;
mod sessions;
mod several;
mod signals;
mod slow_link;
mod soak;
mod sparing;
mod standby;
mod stopping;
mod support;
mod survive;
mod systemd;
mod terminal;
mod timing;
mod tls;
mod tool_keys;
mod unidentified;
mod versions;
mod waiting;
