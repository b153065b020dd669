//! Looking at holders, and evicting them.

mod diagnostics;
mod evict;
mod listing;
mod log;
