//! Holding a lock behind a pooler.

mod pooling;
mod renewals;
mod reused_backends;
