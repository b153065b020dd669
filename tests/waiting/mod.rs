//! Waiting for a key, and sharing one.

mod footprint;
mod order;
mod slots_and_keys;
mod waiters;
