//! The traits of `lock::server` for a real PostgreSQL.
//!
//! Start at `server`, which has a method for each operation.

mod blocking;
pub mod channel;
pub mod environment;
pub mod orphaned;
mod server;
