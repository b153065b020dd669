//! The job's SQL.

mod left_alone;
mod other_clients;
mod own_end;
mod repack;
mod steps;
mod stopped_jobs;
mod through_proxies;
mod uncertain_statements;
