//! What the manual's pages show, run as it is written there.

mod guarantees;
mod links;
mod operations;
mod recipes;
mod runners;
