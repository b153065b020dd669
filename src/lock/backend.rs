//! A connection to a primary, and what kind it is: a backend of our own, or a pooler's.

use std::str::FromStr;
use std::time::Duration;

use postgres::SimpleQueryRow;

use super::claim::Claim;
use super::sql::{self, Manner, Scope};
use crate::clock::Moment;
use crate::connect::{self, Access, Fault, Link, Login, Rows, Settings, Trouble};
use crate::key::{Key, Source, Spec};

pub struct Backend {
    pub link: Link,
    /// Behind a pooler, this is true only within the transaction that learned it.
    pub pid: i32,
    pub version: u32,
    pub pooled: bool,
    pub takes_unicode: bool,
    pub in_transaction: bool,
    /// How long to wait for each answer. Giving up ends the connection, so a holder never does.
    pub timeout: Option<Duration>,
    /// When the last answered statement was sent.
    pub heard: Moment,
    pub ttl: Duration,
}

pub type Answers = Vec<Option<String>>;

impl Backend {
    /// Connects and, in the same round trip as the checks, selects `questions`.
    /// A transaction is left open, in case they took a lock on a pooled backend.
    pub fn open(
        settings: &Settings,
        application: &str,
        ttl: Duration,
        questions: &[String],
    ) -> Result<(Self, Answers), Trouble> {
        let greeting = sql::greeting(ttl, application, questions);
        connect::dial(settings, application, |mut link, deadline| {
            let heard = Moment::now();
            let mut results = link
                .query(&greeting, deadline)
                .map_err(|trouble| explain_refusal(trouble, &link.login))?;
            let row = only_row(results.pop().unwrap_or_default())?;
            let version = column(&row, 2)?;
            check_server(version, is_true(&row, 3), text(&row, 4) == Some("on"), settings.access)?;
            let backend = Self {
                link,
                pid: column(&row, 1)?,
                version,
                pooled: !is_true(&row, 6),
                takes_unicode: text(&row, 5) == Some("UTF8"),
                in_transaction: true,
                timeout: Some(ttl.max(Duration::from_secs(5))),
                heard,
                ttl,
            };
            let answers = (7..row.len()).map(|index| text(&row, index).map(str::to_owned));
            Ok((backend, answers.collect()))
        })
    }

    /// Sends `sql` as it is, and returns the rows of each `SELECT`.
    pub fn send(&mut self, sql: &str) -> Result<Vec<Rows>, Trouble> {
        let sent = Moment::now();
        let results = self.link.query(sql, self.timeout.map(|timeout| sent + timeout))?;
        self.heard = sent;
        Ok(results)
    }

    /// Runs `sql` under our own settings, and returns the rows of its last `SELECT`.
    pub fn rows(&mut self, sql: &str) -> Result<Rows, Trouble> {
        let mut results = if self.pooled && !self.in_transaction {
            self.send(&format!("{}; {sql}; COMMIT", sql::begin(self.ttl)))?
        } else {
            self.send(sql)?
        };
        Ok(results.pop().unwrap_or_default())
    }

    pub fn row(&mut self, sql: &str) -> Result<SimpleQueryRow, Trouble> {
        only_row(self.rows(sql)?)
    }

    /// The statements that end the open transaction, for the caller to send.
    pub fn ending(&mut self) -> String {
        self.in_transaction = false;
        if self.pooled { sql::COMMIT.into() } else { sql::settle(self.ttl, self.version) }
    }

    pub fn end_transaction(&mut self) -> Result<(), Trouble> {
        let ending = self.ending();
        self.send(&ending).map(drop)
    }

    /// Selects `expression` as column 2, in a transaction that is left open.
    pub fn pinned(&mut self, expression: &str) -> Result<SimpleQueryRow, Trouble> {
        let opening = if self.in_transaction { "SELECT NULL".into() } else { sql::begin(self.ttl) };
        self.in_transaction = true;
        let row = self.row(&format!("{opening}, pg_backend_pid(), {expression}"))?;
        self.pid = column(&row, 1)?;
        Ok(row)
    }

    /// Goes for the claim, and returns the slot if it won. On a backend of our own the locks are
    /// session locks whatever `scope` says; a pooled one stays pinned by an open transaction.
    pub fn take(
        &mut self,
        claim: &Claim,
        scope: Scope,
        manner: Manner,
    ) -> Result<Option<u32>, Trouble> {
        if !self.pooled {
            let row = self.row(&sql::select([sql::take(claim, Scope::Session, manner)]))?;
            return Ok(column(&row, 0).ok());
        }
        let take = sql::unless_inherited(claim, None, &sql::take(claim, scope, manner));
        let slot = column(&self.pinned(&take)?, 2).ok();
        if slot.is_none() {
            self.end_transaction()?;
        }
        Ok(slot)
    }

    /// Connects, and works out the keys that depend on the server. No transaction is left open.
    pub fn resolving(
        settings: &Settings,
        application: &str,
        ttl: Duration,
        specs: &[Spec],
    ) -> Result<(Self, Vec<Key>), Trouble> {
        let questions: Vec<_> = specs.iter().map(|spec| sql::key_question(&spec.source)).collect();
        let (mut backend, answers) = Self::open(settings, application, ttl, &questions)?;
        backend.end_transaction()?;
        let keys = specs.iter().zip(answers).map(|(spec, answer)| match &spec.source {
            Source::Known(key) => Some(*key),
            Source::Database(formula, schema) => Some(formula(&answer?, schema)),
            _ => answer?.parse().ok().map(Key::Single),
        });
        Ok((backend, keys.collect::<Option<_>>().ok_or_else(unexpected)?))
    }

    /// Whether the pooler takes its backend away from an idle client. Only then can two clients
    /// meet on one backend, or one client on two. A wrong "no" costs only a login for each poll.
    pub fn pooler_shares(&mut self) -> Result<bool, Trouble> {
        let theirs = self.link.login.ask(sql::BACKEND_PID, Duration::from_millis(250));
        let theirs = theirs.and_then(|rows| column::<i32>(&only_row(rows)?, 0));
        let ours: i32 = column(&self.row(sql::BACKEND_PID)?, 0)?;
        Ok(theirs.is_ok_and(|theirs| theirs == self.pid) || ours != self.pid)
    }

    /// For `--list` and `--print-key`, which take no lock.
    pub fn onlooker(settings: &Settings, specs: &[Spec]) -> Result<(Self, Vec<Key>), Trouble> {
        let application = super::identity::application("pglock", std::process::id(), None);
        Self::resolving(settings, &application, Duration::from_secs(60), specs)
    }
}

/// Asks the server for the key.
pub fn resolve(settings: &Settings, spec: Spec) -> Result<Key, Trouble> {
    Ok(Backend::onlooker(settings, &[spec])?.1[0])
}

fn check_server(
    version: u32,
    standby: bool,
    read_only: bool,
    access: Access,
) -> Result<(), Trouble> {
    if version < 13_0000 {
        return Err(Fault::Refused.because(format_args!(
            "it is PostgreSQL {}, and pglock needs 13 or later",
            version / 1_0000
        )));
    }
    Err(Fault::Unreachable.because(match access {
        _ if standby => {
            "it is a standby, where a lock excludes nobody; connect to the primary or list both hosts"
        }
        Access::Standby => "target_session_attrs asks for a standby, where a lock excludes nobody",
        Access::ReadWrite if read_only => "it is read-only, and target_session_attrs is read-write",
        Access::ReadOnly if !read_only => "it is writable, and target_session_attrs is read-only",
        _ => return Ok(()),
    }))
}

fn explain_refusal(trouble: Trouble, login: &Login) -> Trouble {
    let says = |words| trouble.text.contains(words);
    // The client library loses a reason that arrives together with the end of the connection.
    let works = |sql| login.ask(sql, Duration::from_secs(5)).is_ok();
    if says("statement pooling")
        || (says("connection closed") && works(sql::BACKEND_PID) && !works("BEGIN"))
    {
        Fault::Refused.because(
            "it does statement pooling, which cannot keep a lock; \
             use session or transaction pooling, or connect directly",
        )
    } else if says("idle_in_transaction_session_timeout") || says("\"lock_timeout\"") {
        Fault::Refused.because("it is too old: pglock needs PostgreSQL 13 or later")
    } else {
        trouble
    }
}

pub fn only_row(mut rows: Rows) -> Result<SimpleQueryRow, Trouble> {
    rows.pop().ok_or_else(unexpected)
}

pub fn text(row: &SimpleQueryRow, index: usize) -> Option<&str> {
    row.try_get(index).ok().flatten()
}

pub fn is_true(row: &SimpleQueryRow, index: usize) -> bool {
    text(row, index) == Some("t")
}

pub fn column<T: FromStr>(row: &SimpleQueryRow, index: usize) -> Result<T, Trouble> {
    text(row, index).and_then(|text| text.parse().ok()).ok_or_else(unexpected)
}

fn unexpected() -> Trouble {
    Fault::Refused.because("the server's answer is not one that PostgreSQL would give")
}
