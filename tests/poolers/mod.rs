//! Holding a lock behind a pooler.

mod pooling;
mod reused_backends;
