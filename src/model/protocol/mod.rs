//! The decisions on which the promise rests, as functions of what was observed.
//!
//! The lock worker sends the statements and reports what they found. The simulation does the same on
//! a model server, so both run this code.

pub mod announcement;
pub mod line;
pub mod nesting;
pub mod reclaim;
pub mod succession;
