//! The real binary against real servers, one module for each behaviour.

mod arguments;
mod command;
mod connecting;
mod failover;
mod flock;
mod hold;
mod leader;
mod listing;
mod nesting;
mod order;
mod pooling;
mod promise;
mod recipes;
mod several;
mod soak;
mod support;
mod terminal;
mod timing;
mod tls;
mod tool_keys;
mod waiting;
