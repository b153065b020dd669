//! The real binary against real servers, one module for each behaviour.

#![allow(clippy::disallowed_methods, reason = "the tests never fork")]

mod advice;
mod architecture;
mod arguments;
mod bystanders;
mod command;
mod completions;
mod connecting;
mod defaults;
mod diagnostics;
mod failover;
mod flock;
mod footprint;
mod hold;
mod leader;
mod lease;
mod limits;
mod listing;
mod log;
mod logins;
mod nesting;
mod operations;
mod order;
mod pooling;
mod primary;
mod promise;
mod recipes;
mod revocation;
mod scale;
mod sessions;
mod several;
mod signals;
mod soak;
mod stopping;
mod support;
mod survive;
mod terminal;
mod timing;
mod tls;
mod tool_keys;
mod unidentified;
mod versions;
mod waiting;
