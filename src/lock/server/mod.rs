//! Reaching a primary, and running statements there that cannot cost us a lock.

pub mod backend;
pub mod durable;
pub mod inspect;
pub mod redial;
pub mod startup;
