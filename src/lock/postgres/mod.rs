//! The traits of `lock::server` for a real PostgreSQL, and the thread that a worker runs in.
//!
//! Start at `server`, which has a method for each operation.

mod blocking;
mod channel;
mod environment;
pub mod orphaned;
mod server;
pub mod thread;
