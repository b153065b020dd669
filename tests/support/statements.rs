//! A job's long statement and another client's, and queries that count those that are running.

pub const WORK: &str = "SELECT pg_sleep(600) AS job";
pub const WORKING: &str =
    "SELECT count(*) FROM pg_stat_activity WHERE query LIKE '% AS job' AND state = 'active'";
pub const STANDING_BY: &str =
    "SELECT count(*) FROM pg_stat_activity WHERE query LIKE '% AS bystander' AND state = 'active'";
