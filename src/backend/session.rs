//! The settings that override any default of a role or a database, for our own sessions.

use std::time::Duration;

use crate::text::sql_literal;

/// Servers before 17 lack the setting, and get a harmless other one.
const NO_TRANSACTION_TIMEOUT: &str = "set_config(CASE WHEN current_setting('transaction_timeout', \
    true) IS NULL THEN 'lock_timeout' ELSE 'transaction_timeout' END, '0', true)";
/// PgBouncer puts the name of our login on its backend, and leaves it there for a client that has
/// none.
pub const CLEAR_NAME: &str = "SET application_name = ''";

/// The longest that Linux takes for the time before a keepalive probe.
const MAX_KEEPALIVE_IDLE: u64 = 32767;

#[derive(Clone)]
pub struct SessionSettings {
    pub application: String,
    pub ttl: Duration,
}

impl SessionSettings {
    pub fn answer_timeout(&self) -> Duration {
        self.ttl.max(Duration::from_secs(5))
    }

    /// TCP keepalives and the user timeout would end a silent connection before the lease does.
    /// JIT compilation cannot be cancelled, and too few digits would round a lease.
    fn settings(&self, set: &str) -> String {
        let ttl = self.ttl.as_millis();
        let idle = MAX_KEEPALIVE_IDLE.min(self.ttl.as_secs() + 1);
        format!(
            "{set} statement_timeout = 0;
             {set} lock_timeout = 0;
             {set} search_path = pg_catalog, pg_temp;
             {set} idle_in_transaction_session_timeout = {ttl};
             {set} tcp_keepalives_idle = {idle};
             {set} tcp_user_timeout = {ttl};
             {set} jit = off;
             {set} extra_float_digits = 3"
        )
    }

    /// Opens a transaction and selects `columns`. Nothing that it sets outlasts the transaction.
    /// Some poolers keep a name of their own, and `SET` would add each of ours to
    /// pg_stat_statements.
    pub fn open(&self, how: &str, columns: &str) -> String {
        format!(
            "{how}; {};
             SELECT {NO_TRANSACTION_TIMEOUT}{columns}, set_config('application_name', {}, true)",
            self.settings("SET LOCAL"),
            sql_literal(&self.application)
        )
    }

    /// What to run before the first transaction commits. On a backend of our own, the settings then
    /// last.
    pub fn lasting(&self, is_pooled: bool, version: u32) -> String {
        if is_pooled {
            return CLEAR_NAME.to_owned();
        }
        let mut sql =
            self.settings("SET") + "; SET default_transaction_isolation = 'read committed'";
        if version >= 14_0000 {
            sql += &format!("; SET idle_session_timeout = {}", self.ttl.as_millis());
        }
        if version >= 17_0000 {
            sql += "; SET transaction_timeout = 0";
        }
        sql
    }
}
