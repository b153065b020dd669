//! One backend of a primary, and statements there that cannot cost us a lock.
//!
//! Start at `startup`, the first round trip, and go on to `transaction`.

pub mod durable;
pub mod redial;
pub mod session;
pub mod signal;
pub mod sql;
pub mod startup;
pub mod transaction;
