//! A connection to a primary, and the transaction on it.
//!
//! Each round trip starts by asking which backend answers, and whether it is a primary. That also
//! makes it a query of several statements, which Pgpool-II never sends to a standby.
//!
//! An error would undo a transaction's locks and settings, and the lease with them. So those come
//! before a savepoint, and every other statement after it. Anybody can cause an error, with
//! `pg_cancel_backend`. After a rejection, the transaction and our locks are as they were.

use std::time::Duration;

use postgres::error::SqlState;

use super::session::SessionSettings;
use super::sql::{self, Held};
use crate::connecting::{Answer, Connection, DbError, DbErrorKind, STANDBY, allow_rejection};
use crate::text::{in_ascii, sql_literal};
use crate::time::Moment;

const IDENTITY: &str = "SELECT pg_catalog.pg_backend_pid() AS backend; \
    SELECT pg_catalog.pg_is_in_recovery() AS standby";
pub const BEGIN: &str = "BEGIN ISOLATION LEVEL READ COMMITTED";
/// No error undoes what came before this.
pub const KEEP: &str = "SAVEPOINT kept";
const UNDO: &str = "ROLLBACK TO kept";
/// A bare ROLLBACK would give a pooled backend away, with the session locks on it.
const RESTART: &str = "ROLLBACK AND CHAIN";

/// Whether a row of `pg_stat_activity` is a pglock's between two transactions, or NULL if its
/// statement is hidden. Its name is local to each, so it has none just after [`Backend::chain`] commits.
pub fn is_between_transactions() -> String {
    format!(
        "CASE WHEN state <> 'disabled' THEN state ~ 'active|aborted' AND application_name !~ '^pglock '
           AND (strpos(query, '{IDENTITY}') > 0 OR query ~ '^({UNDO};|{RESTART}; SET LOCAL statement_timeout)')
         END"
    )
}

pub struct Backend {
    pub connection: Connection,
    /// Behind a pooler, this is true only within the transaction that learned it.
    pub pid: i32,
    pub server: ServerInfo,
    /// Whether locks are taken for the transaction. A pooler may roll a dead client's transaction back
    /// and reuse its backend, which frees only those.
    pub locks_in_transaction: bool,
    /// How long to wait for each answer. Giving up ends the connection, so a holder never does.
    pub timeout: Option<Duration>,
    /// When the last statement was sent that this very backend answered, and how long that took.
    pub last_ack_sent_at: Moment,
    pub round_trip: Duration,
    /// It is told when each such statement was sent. For a holder, each renews the lease.
    pub on_answer: Option<Box<dyn Fn(Moment) + Send>>,
    pub connected_at: Moment,
    pub session: SessionSettings,
    in_transaction: bool,
    /// The locks that belong to the open transaction, and are passed on to any that replaces it.
    transaction_locks: Vec<Held>,
    /// Until the first round trip's transaction ends, our settings are local to it.
    is_first_transaction: bool,
}

/// What the first round trip found out.
#[derive(Clone, Default)]
pub struct ServerInfo {
    pub version: u32,
    pub pooled: bool,
    /// Only for a connection that was opened to read the record.
    pub is_standby: bool,
    pub encoding: String,
    pub database: String,
    /// The database and the host, for messages, and the host's place in the list of hosts.
    pub location: String,
    pub host_index: usize,
    /// The port that the server itself listens on.
    pub port: u16,
    /// When the server started, which tells it from any other.
    pub started: Option<String>,
}

impl ServerInfo {
    /// A character that the database's encoding lacks would fail the statement.
    pub fn literal(&self, text: &str) -> String {
        if self.encoding == "UTF8" {
            sql_literal(text)
        } else {
            sql_literal(&in_ascii(text))
        }
    }
}

impl Backend {
    /// After the first round trip, which was sent at `sent_at` and has left its transaction open.
    pub fn new(
        connection: Connection,
        session: SessionSettings,
        server: ServerInfo,
        pid: i32,
        sent_at: Moment,
    ) -> Self {
        Self {
            connection,
            pid,
            locks_in_transaction: server.pooled,
            server,
            timeout: Some(session.answer_timeout()),
            last_ack_sent_at: sent_at,
            round_trip: sent_at.elapsed(),
            on_answer: None,
            connected_at: sent_at,
            session,
            in_transaction: true,
            transaction_locks: Vec::new(),
            is_first_transaction: true,
        }
    }

    /// Whether a holder keeps a transaction open. PostgreSQL 13 has no timeout for an idle session.
    /// The transaction is replaced often, since pg_repack waits for every older one.
    pub fn needs_transaction(&self) -> bool {
        self.locks_in_transaction || self.server.version < 14_0000
    }

    /// The connection is about to close, so its settings need not outlast the transaction.
    pub fn prepare_to_close(&mut self) {
        if !self.server.pooled {
            self.is_first_transaction = false;
        }
    }

    pub fn in_transaction(&self) -> bool {
        self.in_transaction
    }

    pub fn has_transaction_locks(&self) -> bool {
        !self.transaction_locks.is_empty()
    }

    /// Runs `sql`, which may be empty, under our own settings.
    pub fn query(&mut self, sql: &str, then: Then) -> Result<Answer, DbError> {
        self.run("", sql, then)
    }

    /// Renews the transaction in a message that starts with `first`, for `pg_stat_activity` to show.
    pub fn renew_showing(&mut self, first: &str) -> Result<Answer, DbError> {
        self.run(first, "", Then::Renew)
    }

    /// Undoes the last query with [`Then::Keep`], and so gives back the transaction locks that it took.
    pub fn undo_keep(&mut self) -> Result<(), DbError> {
        self.send(&format!("RELEASE kept; {UNDO}")).map(drop)
    }

    pub fn end_transaction(&mut self) -> Result<(), DbError> {
        if self.in_transaction {
            self.query("", Then::Commit)?;
        }
        Ok(())
    }

    /// For locks that a query with [`Then::Keep`] or the first round trip has taken in the transaction.
    pub fn add_transaction_locks(&mut self, locks: impl IntoIterator<Item = Held>) {
        self.transaction_locks.extend(locks);
    }

    /// Runs `sql` in the open transaction or in a new one.
    fn run(&mut self, first: &str, sql: &str, then: Then) -> Result<Answer, DbError> {
        let stays_open = match then {
            Then::Unchanged => self.in_transaction,
            Then::StayOpen => true,
            Then::Keep => self.in_transaction || self.needs_transaction(),
            Then::Renew => self.needs_transaction(),
            Then::Commit => false,
        };
        // A backend of our own has our settings already, and needs no transaction for them.
        if !(stays_open || self.in_transaction || self.is_first_transaction || self.server.pooled) {
            return self.exchange(&[first, IDENTITY, sql]);
        }
        let mut begin = String::new();
        if !self.in_transaction {
            begin = format!("{}; {KEEP}", self.session.open(BEGIN, ""));
        }
        let chains = stays_open && then == Then::Renew;
        let end = match then {
            _ if !stays_open => format!("{}; COMMIT", self.lasting_settings()),
            Then::Renew => format!("{}; {}", self.lasting_settings(), self.chain("")),
            Then::Keep => KEEP.to_owned(),
            _ => String::new(),
        };
        let answer = self.exchange(&[first, &begin, IDENTITY, sql, &end]);
        let answer = self.recover_from(answer, chains)?;
        self.in_transaction = true;
        self.is_first_transaction &= stays_open && !chains;
        if !stays_open {
            self.note_no_transaction();
        }
        Ok(answer)
    }

    /// Commits, and opens the next transaction with `setup` and the same locks. In between they are
    /// session locks, which a pooler's rollback would not free. The server never refuses a lock to
    /// a backend that has it already, whoever else is waiting.
    fn chain(&self, setup: &str) -> String {
        let locks = &self.transaction_locks;
        let commit = format!("{}; COMMIT AND CHAIN; {setup}", sql::retake(locks, false));
        format!(
            "{}; {}",
            self.session.open(&commit, ""),
            into_transaction(locks)
        )
    }

    fn note_no_transaction(&mut self) {
        self.in_transaction = false;
        self.transaction_locks.clear();
    }

    /// What has to run before the transaction ends.
    fn lasting_settings(&self) -> String {
        if self.is_first_transaction {
            self.session
                .lasting(self.server.pooled, self.server.version)
        } else {
            String::new()
        }
    }

    /// Sends the statements, of which any may be empty. One of them is [`IDENTITY`].
    fn exchange(&mut self, statements: &[&str]) -> Result<Answer, DbError> {
        let statements: Vec<&str> = statements
            .iter()
            .copied()
            .filter(|sql| !sql.is_empty())
            .collect();
        let sent_at = Moment::now();
        let answer = self.ask(&statements.join("; "))?;
        let pid: i32 = answer.get("backend")?;
        if answer.is_true("standby") && !self.server.is_standby {
            return Err(DbErrorKind::Unreachable.because(STANDBY));
        }
        if pid != self.pid && (self.in_transaction || !self.server.pooled) {
            return Err(DbErrorKind::Refused.because(format_args!(
                "a proxy moved the connection from backend {} to backend {pid}",
                self.pid
            )));
        }
        self.pid = pid;
        self.last_ack_sent_at = sent_at;
        self.round_trip = sent_at.elapsed();
        if let Some(on_answer) = &self.on_answer {
            on_answer(sent_at);
        }
        Ok(answer)
    }

    fn ask(&mut self, sql: &str) -> Result<Answer, DbError> {
        self.connection.query(sql, self.timeout.map(Moment::after))
    }

    /// Sends `sql` as it is. Its answer says nothing about our backend.
    pub fn send(&mut self, sql: &str) -> Result<Answer, DbError> {
        let answer = self.ask(sql);
        if self.in_transaction {
            self.recover_from(answer, false)
        } else {
            answer
        }
    }

    /// `has_chained` says that the message had a [`Self::chain`] in it.
    fn recover_from<T>(
        &mut self,
        result: Result<T, DbError>,
        has_chained: bool,
    ) -> Result<T, DbError> {
        if result.as_ref().is_err_and(|error| error.is_rejection) {
            self.recover(has_chained)?;
        }
        result
    }

    /// Puts things back as they were before a message, wherever in it the error came.
    fn recover(&mut self, has_chained: bool) -> Result<(), DbError> {
        let locks = self.transaction_locks.clone();
        let mut may_have_session_locks = has_chained;
        let mut has_savepoint = true;
        loop {
            let sql = if !self.in_transaction {
                "ROLLBACK".to_owned()
            } else if !has_savepoint {
                let begin = self.session.open(RESTART, "");
                format!("{begin}; {}", into_transaction(&locks))
            } else if may_have_session_locks {
                format!("{UNDO}; {}", sql::unlock_each(&locks))
            } else {
                UNDO.to_owned()
            };
            let Err(error) = self.ask(&format!("{sql}; SHOW port")) else {
                return Ok(());
            };
            if error.is_cancel() {
                has_savepoint = true;
            } else if error.is(&SqlState::S_E_INVALID_SPECIFICATION) && has_savepoint {
                // It came between a commit and the next savepoint.
                (has_savepoint, may_have_session_locks) = (false, true);
            } else if error.is(&SqlState::NO_ACTIVE_SQL_TRANSACTION)
                && (locks.is_empty() || !has_chained)
            {
                // The commit itself failed.
                self.note_no_transaction();
                return Ok(());
            } else {
                return Err(DbErrorKind::Unreachable.because(error));
            }
        }
    }

    /// Commits `sql` in a transaction of its own, whatever the defaults, and waits for the disk if
    /// `synchronous_commit` says so.
    pub fn write(
        &mut self,
        sql: &str,
        synchronous_commit: &str,
        timeout: Duration,
    ) -> Result<Answer, DbError> {
        let is_pinned = self.needs_transaction();
        let stays_open = self.in_transaction && is_pinned;
        let setup = format!(
            "SET TRANSACTION READ WRITE; SET LOCAL synchronous_commit = {synchronous_commit}"
        );
        let lasting = self.lasting_settings();
        let begin = match (self.in_transaction, is_pinned) {
            (true, true) => format!("{IDENTITY}; {lasting}; {}", self.chain(&setup)),
            (true, false) => format!("{IDENTITY}; {lasting}; COMMIT AND CHAIN; {setup}; {KEEP}"),
            (false, true) => {
                format!(
                    "{}; {IDENTITY}",
                    self.session.open(&format!("{BEGIN}; {setup}"), "")
                )
            }
            (false, false) => format!("{BEGIN}; {setup}; {IDENTITY}"),
        };
        let commit = if stays_open {
            // A deferred trigger that failed in the commit would end the transaction.
            format!("SET CONSTRAINTS ALL IMMEDIATE; {}", self.chain(""))
        } else {
            "COMMIT".to_owned()
        };
        let sent_at = Moment::now();
        let answer = self.exchange(&[&begin, &statement_timeout(timeout), sql, &commit]);
        let is_timely = sent_at.elapsed() < timeout;
        match self.recover_from(answer, stays_open) {
            Ok(answer) => {
                self.in_transaction = stays_open;
                self.is_first_transaction = false;
                Ok(answer)
            }
            Err(mut error) => {
                // A failed write has given the transaction an id, which holds VACUUM back.
                if error.is_rejection && self.in_transaction {
                    allow_rejection(self.query("", Then::Renew))?;
                }
                // Somebody's cancel may have come after the commit.
                error.may_have_committed = stays_open && is_timely && error.is_cancel();
                Err(error)
            }
        }
    }

    /// Runs statements that the lock does not depend on. Each has `timeout`, and none leaves a lock
    /// on a catalog.
    pub fn guarded(&mut self, sql: &str, timeout: Duration) -> Result<Answer, DbError> {
        let mut sql = format!("{}; {sql}", statement_timeout(timeout));
        if self.in_transaction {
            sql += &format!("; SELECT pg_stat_clear_snapshot(); {UNDO}");
        }
        self.query(&sql, Then::Unchanged)
    }

    /// [`Self::guarded`] for `sql`, and for whatever `then` sends after its answer.
    pub fn guarded_steps(
        &mut self,
        timeout: Duration,
        sql: &str,
        then: impl FnOnce(&mut Self, Answer) -> Result<(), DbError>,
    ) -> Result<(), DbError> {
        let was_open = self.in_transaction;
        let answer = self.query(
            &format!("{}; {sql}", statement_timeout(timeout)),
            Then::StayOpen,
        )?;
        let result = then(self, answer);
        if result.as_ref().is_err_and(|error| !error.is_rejection) {
            return result;
        }
        self.recover(false)?;
        if !was_open {
            self.query("", Then::Commit)?;
        }
        result
    }

    /// [`Self::guarded`], with `None` for a rejection.
    pub fn optional(&mut self, sql: &str, timeout: Duration) -> Result<Option<Answer>, DbError> {
        allow_rejection(self.guarded(sql, timeout))
    }

    /// [`Self::query`], for statements that notify. If a notification fails, its commit is rolled
    /// back. That ends the transaction, and does not bring back the session locks that were given up
    /// in it.
    pub fn notify(&mut self, sql: &str, then: Then) -> Result<(), DbError> {
        // The second is a full notification queue.
        let lost = [
            SqlState::LOCK_NOT_AVAILABLE,
            SqlState::PROGRAM_LIMIT_EXCEEDED,
        ];
        match self.query(&format!("{}; {sql}", sql::BEFORE_NOTIFYING), then) {
            Err(error) if error.is_rejection && lost.iter().any(|state| error.is(state)) => Ok(()),
            result => result.map(drop),
        }
    }
}

/// What becomes of the transaction at the end of a query.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Then {
    /// One stays open only if one was.
    Unchanged,
    /// One is left open. A later error may undo the query.
    StayOpen,
    /// No later error undoes the query. One stays open if one was, or if a lock would need one.
    Keep,
    /// It is committed. If a lock would need one, another is opened with the same locks.
    Renew,
    /// None is left open, and so no transaction lock.
    Commit,
}

/// Turns session locks into transaction locks, with no gap.
fn into_transaction(locks: &[Held]) -> String {
    let (take, give_back) = (sql::retake(locks, true), sql::unlock_each(locks));
    format!("{take}; {KEEP}; {give_back}")
}

/// Steps of 100 ms keep the number of different statements small.
pub fn statement_timeout(timeout: Duration) -> String {
    format!(
        "SET LOCAL statement_timeout = {}",
        timeout.as_millis().max(1).next_multiple_of(100)
    )
}
