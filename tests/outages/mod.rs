//! Silences, revocations, restarts and failovers.

mod cancels;
mod failover;
mod leader;
mod lease;
mod reclaim;
mod revocation;
mod slow_link;
mod standing_back;
mod survive;
