//! Contenders for two keys on a model server, through random faults, in simulated time.
//!
//! Each contender runs the real machine, `LockHandle` and `lock`, whose workers are coroutines
//! here. The server, the network, the monitor's loop and the job are models. Start at `run`, and
//! read `judge` for what is required.
//!
//! `SIMULATION_SCHEDULES` sets how many schedules run, and `SIMULATION_SEED` runs one alone.

mod connection;
mod database;
mod environment;
mod faults;
mod job;
mod judge;
mod link;
mod monitor;
mod record;
mod run;
mod schedule;
mod system;
mod world;
