//! Starting, signalling and stopping processes. Nothing here knows about PostgreSQL.

pub mod job;
pub mod script;
pub mod signals;
pub mod tree;
pub mod tripwire;
