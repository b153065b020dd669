//! The job's SQL: finding the sessions that a job left on the server, and ending them.
//!
//! `sockets` watches the job's connections while it runs. After that, start at `cleanup`.
//!
//! The kernel's times are coarse. A connection that had a slow answer and then a quick one can seem
//! to await another, which costs a wait. The reverse can happen on Linux 5.1 to 5.18, or with
//! `net.ipv4.tcp_pingpong_thresh` raised: a statement that was sent right after a long answer, and
//! that a pooler or a proxy then held back, can be missed.
//!
//! Behind a pooler, cancelling a stranger's statement takes a tag, a stranger with no name, and a
//! job whose own statement ends in the milliseconds in which it is stopped.

pub mod activity;
pub mod cleanup;
pub mod evidence;
mod matching;
pub mod repack;
pub mod sockets;
pub mod tag;
mod targets;
mod times;
mod verdict;
