//! What the manual's pages show, run as it is written there.

mod guarantees;
mod operations;
mod recipes;
mod runners;
