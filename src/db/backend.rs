//! A connection to a primary, and the transaction on it.
//!
//! Each round trip starts by asking which backend answers, and whether it is a primary. That also
//! makes it a query of several statements, which Pgpool-II never sends to a standby.

use std::time::Duration;

use postgres::error::SqlState;

use super::session::SessionSettings;
use super::sql;
use crate::key::set::LockSet;
use crate::pg::{Answer, Connection, DbError, DbErrorKind};
use crate::time::Moment;

const IDENTITY: &str = "SELECT pg_catalog.pg_backend_pid() AS backend; \
    SELECT pg_catalog.pg_is_in_recovery() AS standby";
pub const BEGIN: &str = "BEGIN ISOLATION LEVEL READ COMMITTED";
pub const STANDBY: &str =
    "it is a standby, where a lock excludes nobody; connect to the primary or list both hosts";

pub struct Backend {
    pub connection: Connection,
    /// Behind a pooler, this is true only within the transaction that learned it.
    pub pid: i32,
    pub server: ServerInfo,
    pub pinning: Pinning,
    /// How long to wait for each answer. Giving up ends the connection, so a holder never does.
    pub timeout: Option<Duration>,
    /// When the last statement was sent that this very backend answered, and how long that took.
    pub last_ack_sent_at: Moment,
    pub round_trip: Duration,
    /// It is told when each such statement was sent. For a holder, each renews the lease.
    pub on_answer: Option<Box<dyn Fn(Moment) + Send>>,
    pub connected_at: Moment,
    session: SessionSettings,
    in_transaction: bool,
    /// Until the first round trip's transaction ends, our settings are local to it.
    is_first_transaction: bool,
}

/// What keeps a backend, and the locks on it, ours.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Pinning {
    /// The backend lasts as long as the connection, and needs no transaction.
    Connection,
    /// A pooler takes the backend away between transactions, and PostgreSQL 13 has no timeout for
    /// an idle session. So one is kept open, and replaced often, since pg_repack waits for every
    /// older one.
    RenewedTransaction,
    /// `--xact`: these locks belong to the open transaction, and end with it.
    Transaction(LockSet),
}

/// What the first round trip found out.
#[derive(Clone, Default)]
pub struct ServerInfo {
    pub version: u32,
    pub pooled: bool,
    /// The application name with which the backend was started. A pooler may give its own.
    pub first_name: String,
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
    fn usual_pinning(&self) -> Pinning {
        if self.pooled || self.version < 14_0000 {
            Pinning::RenewedTransaction
        } else {
            Pinning::Connection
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
            pinning: server.usual_pinning(),
            server,
            timeout: Some(session.answer_timeout()),
            last_ack_sent_at: sent_at,
            round_trip: sent_at.elapsed(),
            on_answer: None,
            connected_at: sent_at,
            session,
            in_transaction: true,
            is_first_transaction: true,
        }
    }

    pub fn resume_timeout(&mut self) {
        self.timeout = Some(self.session.answer_timeout());
    }

    /// The connection is about to close, so its settings need not outlast the transaction.
    pub fn prepare_to_close(&mut self) {
        if !self.server.pooled {
            self.is_first_transaction = false;
        }
    }

    pub fn session(&self) -> &SessionSettings {
        &self.session
    }

    pub fn location(&self) -> &str {
        &self.server.location
    }

    pub fn in_transaction(&self) -> bool {
        self.in_transaction
    }

    pub fn has_transaction_locks(&self) -> bool {
        matches!(self.pinning, Pinning::Transaction(_))
    }

    /// Runs `sql`, which may be empty, under our own settings. A transaction stays open only if one
    /// was.
    pub fn query(&mut self, sql: &str) -> Result<Answer, DbError> {
        if self.in_transaction {
            self.begin(sql)
        } else {
            self.commit(sql)
        }
    }

    /// The same, and leaves a transaction open if a lock would need one.
    pub fn query_pinned(&mut self, sql: &str) -> Result<Answer, DbError> {
        if self.pinning == Pinning::Connection {
            self.query(sql)
        } else {
            self.begin(sql)
        }
    }

    /// The same, and leaves a transaction open.
    pub fn begin(&mut self, sql: &str) -> Result<Answer, DbError> {
        self.run("", sql, None)
    }

    /// The same, and leaves none open.
    pub fn commit(&mut self, sql: &str) -> Result<Answer, DbError> {
        self.commit_showing("", sql)
    }

    pub fn end_transaction(&mut self) -> Result<(), DbError> {
        if self.in_transaction {
            self.commit("")?;
        }
        Ok(())
    }

    /// The same for a holder: it ends the transaction as far as the pinning allows.
    pub fn renew(&mut self, sql: &str) -> Result<Answer, DbError> {
        self.run_renewing("", sql)
    }

    /// The same, with a first statement for `pg_stat_activity` to show.
    pub fn renew_showing(&mut self, first: &str) -> Result<Answer, DbError> {
        self.run_renewing(first, "")
    }

    /// For `--xact`: turns these session locks into transaction locks, with no gap.
    pub fn move_into_transaction(&mut self, set: &LockSet) -> Result<(), DbError> {
        if !self.has_transaction_locks() {
            self.begin(&sql::to_transaction_locks(set))?;
            self.pinning = Pinning::Transaction(set.clone());
        }
        Ok(())
    }

    fn run_renewing(&mut self, first: &str, sql: &str) -> Result<Answer, DbError> {
        match self.pinning {
            Pinning::Connection => self.commit_showing(first, sql),
            Pinning::RenewedTransaction if self.in_transaction || !sql.is_empty() => {
                self.run(first, sql, Some(&self.session.open("COMMIT AND CHAIN", "")))
            }
            Pinning::RenewedTransaction | Pinning::Transaction(_) => self.run(first, sql, None),
        }
    }

    fn commit_showing(&mut self, first: &str, sql: &str) -> Result<Answer, DbError> {
        // A backend of our own has our settings already, and needs no transaction for them.
        let answer = if self.in_transaction || self.server.pooled {
            self.run(first, sql, Some("COMMIT"))?
        } else {
            self.exchange(&[first, IDENTITY, sql])?
        };
        self.note_no_transaction();
        Ok(answer)
    }

    fn note_no_transaction(&mut self) {
        self.in_transaction = false;
        self.is_first_transaction = false;
        self.pinning = self.server.usual_pinning();
    }

    /// Runs `sql` in the open transaction or in a new one. `commit` is the statements that then end
    /// it.
    fn run(&mut self, first: &str, sql: &str, commit: Option<&str>) -> Result<Answer, DbError> {
        let begin = if self.in_transaction {
            String::new()
        } else {
            self.session.open(BEGIN, "")
        };
        let lasting = if commit.is_some() {
            self.lasting_settings()
        } else {
            String::new()
        };
        let answer = self.exchange(&[
            first,
            &begin,
            IDENTITY,
            sql,
            &lasting,
            commit.unwrap_or_default(),
        ])?;
        self.in_transaction = true;
        self.is_first_transaction &= commit.is_none();
        Ok(answer)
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

    /// Sends those of the statements that are not empty. One of them is [`IDENTITY`].
    fn exchange(&mut self, statements: &[&str]) -> Result<Answer, DbError> {
        let statements: Vec<&str> = statements
            .iter()
            .copied()
            .filter(|sql| !sql.is_empty())
            .collect();
        let sent_at = Moment::now();
        let answer = self.send(&statements.join("; "))?;
        let pid: i32 = answer.get("backend")?;
        if answer.is_true("standby") {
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

    /// Commits `sql` in a transaction of its own, whatever the defaults, and waits for the disk if
    /// `synchronous_commit` says so. Afterwards, also after a rejection, our locks are as they
    /// were.
    pub fn write(
        &mut self,
        sql: &str,
        synchronous_commit: &str,
        timeout: Duration,
    ) -> Result<Answer, DbError> {
        let is_pinned = self.pinning != Pinning::Connection;
        let stays_open = self.in_transaction && is_pinned;
        let how = if self.in_transaction {
            "COMMIT AND CHAIN"
        } else {
            BEGIN
        };
        let mut begin = format!("{how}; SET TRANSACTION READ WRITE");
        if is_pinned {
            begin = self.session.open(&begin, "");
        }
        let mut after_commit = if stays_open {
            self.session.open(" AND CHAIN", "")
        } else {
            String::new()
        };
        // Transaction locks are session locks in between.
        let mut retake = String::new();
        if let Pinning::Transaction(set) = &self.pinning {
            retake = sql::retake(set, false);
            after_commit = format!("{after_commit}; {}", sql::to_transaction_locks(set));
        }
        // An error outside a savepoint would undo the settings, and the lease with them.
        let write = format!(
            "SET LOCAL synchronous_commit = {synchronous_commit}; SAVEPOINT guard; {};
             {sql};
             COMMIT{after_commit}",
            statement_timeout(timeout)
        );
        let result = if self.in_transaction {
            self.exchange(&[IDENTITY, &retake, &self.lasting_settings(), &begin, &write])
        } else {
            self.exchange(&[&begin, IDENTITY, &write])
        };
        if result.as_ref().is_err_and(|error| error.is_rejection) {
            let undone = self.send(&format!("ROLLBACK{after_commit}; SHOW port"));
            undone.map_err(|error| DbErrorKind::Unreachable.because(error))?;
        }
        self.in_transaction = stays_open;
        self.is_first_transaction = false;
        result
    }

    /// Sends `sql` as it is. Its answer says nothing about our backend.
    pub fn send(&mut self, sql: &str) -> Result<Answer, DbError> {
        self.connection.query(sql, self.timeout.map(Moment::after))
    }

    /// Runs statements that the lock does not depend on. Each has `timeout`, none leaves a lock on
    /// a catalog, and after a rejection the transaction and our locks are as they were.
    pub fn guarded(&mut self, sql: &str, timeout: Duration) -> Result<Answer, DbError> {
        self.run_guarded(sql, timeout, "ROLLBACK TO guard")
    }

    /// Runs a `COPY … TO STDOUT` after the statements `setup`, as [`Self::guarded`] would.
    pub fn guarded_copy(
        &mut self,
        setup: &str,
        sql: &str,
        timeout: Duration,
        on_line: impl FnMut(&str),
    ) -> Result<(), DbError> {
        let was_open = self.in_transaction();
        let setup = format!("SAVEPOINT guard; {}; {setup}", statement_timeout(timeout));
        self.begin(&setup)?;
        let result = self
            .connection
            .copy_out(sql, self.timeout.map(Moment::after), on_line);
        if result.as_ref().is_err_and(|error| !error.is_rejection) {
            return result;
        }
        self.leave_savepoint()?;
        if !was_open {
            self.commit("")?;
        }
        result
    }

    /// The same as [`Self::guarded`], for a statement that reads no catalog and takes a transaction
    /// lock.
    pub fn guarded_lock(&mut self, sql: &str, timeout: Duration) -> Result<Answer, DbError> {
        self.run_guarded(sql, timeout, "SET LOCAL statement_timeout = 0")
    }

    fn run_guarded(&mut self, sql: &str, timeout: Duration, undo: &str) -> Result<Answer, DbError> {
        let sql = format!("{}; {sql}", statement_timeout(timeout));
        let in_transaction = self.in_transaction();
        let answer = if in_transaction {
            self.query(&format!(
                "SAVEPOINT guard; {sql}; SELECT pg_stat_clear_snapshot(); {undo}; RELEASE guard"
            ))
        } else {
            self.query(&sql)
        };
        match &answer {
            Err(error) if error.is_rejection && in_transaction => self.leave_savepoint()?,
            Err(error) if error.is_rejection && self.server.pooled => {
                self.send("ROLLBACK; SHOW port")
                    .map_err(|it| DbErrorKind::Unreachable.because(it))?;
            }
            _ => {}
        }
        answer
    }

    /// Undoes everything since `SAVEPOINT guard`, also after a rejection.
    pub fn leave_savepoint(&mut self) -> Result<(), DbError> {
        let undone = self.send("ROLLBACK TO guard; RELEASE guard");
        undone
            .map(drop)
            .map_err(|error| DbErrorKind::Unreachable.because(error))
    }

    /// [`Self::guarded`], with `None` for a rejection.
    pub fn optional(&mut self, sql: &str, timeout: Duration) -> Result<Option<Answer>, DbError> {
        match self.guarded(sql, timeout) {
            Err(error) if error.is_rejection => Ok(None),
            answer => answer.map(Some),
        }
    }

    /// [`Self::commit`], for statements that notify.
    pub fn notify_and_commit(&mut self, sql: &str) -> Result<(), DbError> {
        let result = self.commit(&format!("{}; {sql}", sql::BEFORE_NOTIFYING));
        self.allow_lost_notification(result)
    }

    /// [`Self::renew`], for statements that notify.
    pub fn notify_and_renew(&mut self, sql: &str) -> Result<(), DbError> {
        let result = self.renew(&format!("{}; {sql}", sql::BEFORE_NOTIFYING));
        self.allow_lost_notification(result)
    }

    /// If a notification fails, its commit is rolled back. That ends the transaction, and does not
    /// bring back the session locks that were given up in it.
    fn allow_lost_notification(&mut self, result: Result<Answer, DbError>) -> Result<(), DbError> {
        let Err(error) = result else {
            return Ok(());
        };
        // The second is a full notification queue.
        let is_lost =
            error.is(&SqlState::LOCK_NOT_AVAILABLE) || error.is(&SqlState::PROGRAM_LIMIT_EXCEEDED);
        if !(error.is_rejection && is_lost) {
            return Err(error);
        }
        self.note_no_transaction();
        Ok(())
    }
}

/// Steps of 100 ms keep the number of different statements small.
pub fn statement_timeout(timeout: Duration) -> String {
    format!(
        "SET LOCAL statement_timeout = {}",
        timeout.as_millis().max(1).next_multiple_of(100)
    )
}
