//! The first round trip: our settings, the checks on the server, and whatever else the caller asks.

use std::time::Duration;

use postgres::error::SqlState;

use super::session::SessionSettings;
use super::transaction::{BEGIN, Backend, KEEP, ServerInfo, Then};
use crate::connecting::{
    Access, Answer, Connection, DbError, DbErrorKind, Dial, Endpoint, STANDBY,
};
use crate::key::Key;
use crate::key::spec::KeySpec;
use crate::key::tools::Source;
use crate::text::sql_literal;
use crate::time::Moment;

/// Resetting the name reveals the one in the backend's startup packet.
const FIRST_NAME: &str = "set_config('application_name', NULL, true)";

/// What `version()` says on servers that speak PostgreSQL's protocol and have other locks, or none.
const IMITATIONS: [(&str, &str); 10] = [
    ("CockroachDB", "CockroachDB"),
    ("Redshift", "Redshift"),
    ("-YB-", "YugabyteDB"),
    ("Materialize", "Materialize"),
    ("RisingWave", "RisingWave"),
    ("CrateDB", "CrateDB"),
    ("QuestDB", "QuestDB"),
    ("Doltgres", "Doltgres"),
    ("GreptimeDB", "GreptimeDB"),
    ("openGauss", "openGauss"),
];

/// Connects, and selects `columns` in the same round trip as the checks. Each must have a name. The
/// statements `then` follow. A transaction is left open, in case a lock was taken on a pooled
/// backend.
pub fn connect(
    dial: Dial<'_>,
    ttl: Duration,
    columns: impl Fn(&Connection) -> Vec<String>,
    then: &str,
) -> Result<(Backend, Answer), DbError> {
    let session = SessionSettings {
        application: dial.application.to_owned(),
        ttl,
    };
    dial.connect(|connection, deadline| {
        let columns = columns(&connection);
        start(connection, &session, dial, &columns, then, deadline)
    })
}

/// Only a backend that was started for this very connection has our name in its startup packet.
pub fn is_direct(application: &str) -> String {
    format!("texteq({FIRST_NAME}, {})", sql_literal(application))
}

fn start(
    mut connection: Connection,
    session: &SessionSettings,
    dial: Dial<'_>,
    columns: &[String],
    then: &str,
    deadline: Option<Moment>,
) -> Result<(Backend, Answer), DbError> {
    let checks = format!(
        ", pg_backend_pid() AS backend,
         pg_is_in_recovery() AS standby,
         version() AS product,
         current_setting('server_version_num', true) AS version,
         current_setting('transaction_read_only', true) AS read_only,
         current_setting('server_encoding', true) AS encoding,
         current_setting('port', true) AS port,
         current_database() AS database,
         pg_postmaster_start_time() AS server_start,
         {FIRST_NAME} AS first_name"
    );
    let columns: String = columns.iter().map(|column| format!(", {column}")).collect();
    let sent_at = Moment::now();
    let opening = session.open(BEGIN, &(checks.clone() + &columns));
    let sql = format!("{opening}; {KEEP}; {then}");
    let has_more = !columns.is_empty() || !then.is_empty();
    let answer = match connection.query(&sql, deadline) {
        // The role may not read some catalog, so the caller has to do without its columns.
        Err(error) if error.is(&SqlState::INSUFFICIENT_PRIVILEGE) && has_more => connection.query(
            &format!("ROLLBACK; {}; {KEEP}", session.open(BEGIN, &checks)),
            deadline,
        ),
        answer => answer,
    };
    let answer = answer.map_err(|error| explain_refusal(error, &connection.endpoint))?;
    check_server(&answer, dial)?;
    let server = ServerInfo {
        version: answer.get("version")?,
        is_standby: answer.is_true("standby"),
        pooled: answer.text("first_name") != Some(&session.application),
        encoding: answer.get("encoding")?,
        database: answer.get("database")?,
        location: connection.endpoint.location.clone(),
        host_index: connection.endpoint.host_index,
        port: answer.optional("port").unwrap_or_default(),
        started: answer.optional("server_start"),
    };
    Ok((
        Backend::new(
            connection,
            session.clone(),
            server,
            answer.get("backend")?,
            sent_at,
        ),
        answer,
    ))
}

fn check_server(answer: &Answer, dial: Dial<'_>) -> Result<(), DbError> {
    check_product(answer.text("product").unwrap_or_default())?;
    let version: u32 = answer.get("version")?;
    // Before that, COMMIT AND CHAIN opened no transaction after a savepoint.
    if version < 13_0003 {
        return Err(DbErrorKind::Refused.because(format_args!(
            "it is PostgreSQL {}.{}, and pglock needs 13.3 or later",
            version / 1_0000,
            version % 1_0000
        )));
    }
    let read_only = answer.text("read_only") == Some("on");
    Err(
        DbErrorKind::Unreachable.because(match dial.settings.access {
            _ if dial.accepts_standby => return Ok(()),
            _ if answer.is_true("standby") => STANDBY,
            Access::Standby => {
                "target_session_attrs asks for a standby, where a lock excludes nobody"
            }
            Access::ReadWrite if read_only => {
                "it is read-only, and target_session_attrs is read-write"
            }
            Access::ReadOnly if !read_only => {
                "it is writable, and target_session_attrs is read-only"
            }
            _ => return Ok(()),
        }),
    )
}

fn check_product(version: &str) -> Result<(), DbError> {
    let name = match IMITATIONS.iter().find(|(mark, _)| version.contains(mark)) {
        Some((_, name)) => name,
        None if version.starts_with("PostgreSQL ") || version.starts_with("EnterpriseDB ") => {
            return Ok(());
        }
        None => "not PostgreSQL",
    };
    Err(DbErrorKind::Refused.because(format_args!(
        "it is {name}, whose advisory locks may exclude nobody"
    )))
}

fn explain_refusal(error: DbError, endpoint: &Endpoint) -> DbError {
    let says = |words| error.text.contains(words);
    let ask = |sql| endpoint.query_once(sql, Duration::from_secs(5));
    if error.is_rejection
        && let Ok(answer) = ask("SELECT version() AS product")
        && let Err(imitation) = check_product(answer.text("product").unwrap_or_default())
    {
        return imitation;
    }
    if says("cannot mix SET") {
        return DbErrorKind::Refused.because(
            "it is PgDog, whose query parser refuses pglock's statements; \
             give the lock a direct connection with -d, or a user with pooler_mode = \"session\"",
        );
    }
    // The client library loses a reason that arrives together with the end of the connection.
    if says("statement pooling")
        || (says("connection closed") && ask("SELECT 1").is_ok() && ask("BEGIN").is_err())
    {
        DbErrorKind::Refused.because(
            "it does statement pooling, which cannot keep a lock; \
             use session or transaction pooling, or connect directly",
        )
    } else if [
        "idle_in_transaction_session_timeout",
        "\"lock_timeout\"",
        "\"tcp_user_timeout\"",
    ]
    .into_iter()
    .any(says)
    {
        DbErrorKind::Refused.because("it is too old: pglock needs PostgreSQL 13.3 or later")
    } else {
        error
    }
}

/// Connects, and works out the keys that depend on the server. No transaction is left open.
pub fn connect_resolving(
    dial: Dial<'_>,
    ttl: Duration,
    specs: &[KeySpec],
) -> Result<(Backend, Vec<Key>), DbError> {
    let hashes = specs
        .iter()
        .zip(0..)
        .filter_map(|(spec, index)| match &spec.source {
            Source::Hashtext(text) => {
                Some(format!("hashtext({}) AS key{index}", sql_literal(text)))
            }
            Source::HashtextExtended(text) => Some(format!(
                "hashtextextended({}, 0) AS key{index}",
                sql_literal(text)
            )),
            Source::Known(_) | Source::Database(..) => None,
        });
    let (mut backend, answer) = connect(dial, ttl, |_| hashes.clone().collect(), "")?;
    backend.query("", Then::Commit)?;
    let keys = specs
        .iter()
        .zip(0..)
        .map(|(spec, index)| match &spec.source {
            Source::Known(key) => Ok(*key),
            Source::Database(formula, schema) => Ok(formula(&backend.server.database, schema)),
            _ => answer.get(&format!("key{index}")).map(Key::Single),
        });
    let keys = keys.collect::<Result<_, _>>()?;
    Ok((backend, keys))
}
