//! The job's SQL.

mod other_clients;
mod own_end;
mod repack;
mod stopped_jobs;
mod through_proxies;
mod uncertain_statements;
