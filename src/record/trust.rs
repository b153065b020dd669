//! Finding the record, and whether it is whole and safe to use.
//!
//! Whoever owns the schema or one of its relations, or may put a trigger on one, can have every
//! writer run code. `SET ROLE` is no defence, since that code can undo it. So a superuser writes
//! only to a superuser's record. Other roles also accept that of the database's owner, whom they
//! have to trust anyway, and of members of their own role.

use std::time::Duration;

use postgres::error::SqlState;

use crate::backend::sql::{RECORD, is_superuser};
use crate::backend::transaction::{Backend, Then};
use crate::connecting::{Answer, DbError, DbErrorKind, Row};

const RELATIONS: &str = "relnamespace = to_regnamespace('pglock') \
    AND relname = ANY ('{runs,runs_pkey,format_1,own_runs,unfinished_runs,expired_runs}')";
const VIEWS: [&str; 3] = ["own_runs", "unfinished_runs", "expired_runs"];

/// Proof that the record is there, whole and in our format.
#[derive(Clone)]
#[cfg_attr(test, derive(Default))]
pub struct Record {
    /// Why our role may only copy rows out of it.
    distrust: Option<String>,
    /// The `xmin` of each of its relations in `pg_class`.
    versions: Vec<u32>,
}

/// The statements whose answer [`Record::from_catalog`] reads. They touch nothing of the record.
pub fn catalog_query() -> String {
    let is_ours = |owner| {
        format!(
            "{} OR pg_get_userbyid({owner}) = session_user AS is_ours",
            is_superuser(owner)
        )
    };
    format!(
        "SELECT {} FROM pg_namespace WHERE nspname = 'pglock';
         SELECT relname, {}, relhastriggers, relacl, xmin FROM pg_class WHERE {RELATIONS}",
        is_ours("nspowner"),
        is_ours("relowner")
    )
}

impl Record {
    pub fn is_trusted(&self) -> bool {
        self.distrust.is_none()
    }

    /// `None` if there is none.
    pub fn open(backend: &mut Backend, timeout: Duration) -> Result<Option<Self>, DbError> {
        match backend.guarded(&catalog_query(), timeout) {
            Ok(answer) => Self::from_catalog(&answer, backend, timeout),
            Err(error) if error.is(&SqlState::INSUFFICIENT_PRIVILEGE) => {
                let exists = backend
                    .query(&format!("SELECT {RECORD}"), Then::Unchanged)?
                    .text("record")
                    .is_some();
                if exists { Err(error) } else { Ok(None) }
            }
            Err(error) => Err(error),
        }
    }

    pub fn from_catalog(
        answer: &Answer,
        backend: &mut Backend,
        timeout: Duration,
    ) -> Result<Option<Self>, DbError> {
        let has = |name| {
            answer
                .rows_with("relname")
                .any(|row| row.text("relname") == Some(name))
        };
        if !has("runs") {
            return Ok(None);
        }
        if !has("format_1") {
            return Err(DbErrorKind::Refused.rejection(
                "pglock.runs is not in format 1; if a later pglock made it, upgrade this one",
            ));
        }
        // A restore adds the key after the rows. Until then some are missing, and one of ours could
        // keep it from being added.
        if !has("runs_pkey") || !VIEWS.into_iter().all(has) {
            let why =
                "it is only half restored; if no restore is running, pglock --init repairs it";
            return Err(DbError {
                code: Some(SqlState::UNDEFINED_TABLE),
                ..DbErrorKind::Declined.rejection(why)
            });
        }

        let is_plain = |row: &Row| {
            row.is_true("is_ours") && !row.is_true("relhastriggers") && !shares_trigger(row)
        };
        let distrust = if answer.rows_with("is_ours").all(is_plain) {
            None
        } else {
            find_less_trusted(backend, timeout)?
        };
        let versions = answer
            .rows_with("xmin")
            .filter_map(|row| row.optional("xmin"))
            .collect();
        Ok(Some(Self { distrust, versions }))
    }

    /// Fails unless our role may safely query the record and write to it.
    pub fn check_trust(&self) -> Result<(), DbError> {
        match &self.distrust {
            Some(why) => Err(DbErrorKind::Refused.rejection(why)),
            None => Ok(()),
        }
    }

    /// A statement that fails, with a division by zero, if the record has been replaced or given
    /// away since it was opened. It saves opening it again.
    pub fn unchanged(&self) -> String {
        let versions: Vec<String> = self.versions.iter().map(u32::to_string).collect();
        format!(
            "SELECT 1 / (count(*) = {})::int AS record_is_unchanged
             FROM pg_class
             WHERE {RELATIONS} AND xmin = ANY ('{{{}}}')",
            versions.len(),
            versions.join(",")
        )
    }
}

/// For `option`, which cannot do without a record.
pub fn require(found: Option<Record>, option: &str, backend: &Backend) -> Result<Record, DbError> {
    let Some(record) = found else {
        return Err(DbErrorKind::Refused.because(format_args!(
            "{option} needs the record, and database {} has none; create it with pglock --init",
            backend.server.database
        )));
    };
    record.check_trust()?;
    Ok(record)
}

/// Whether TRIGGER may have been granted to anybody. The owner has it as its own grantor.
fn shares_trigger(row: &Row) -> bool {
    let items = row
        .text("relacl")
        .unwrap_or_default()
        .trim_matches(['{', '}'])
        .split(',');
    items.filter(|item| !item.is_empty()).any(|item| {
        match item
            .split_once('=')
            .and_then(|(to, rest)| Some((to, rest.split_once('/')?)))
        {
            Some((grantee, (privileges, grantor))) if !item.contains('"') => {
                privileges.contains('t') && grantee != grantor
            }
            // A name that needs quoting is left to the server.
            _ => true,
        }
    })
}

/// Says which role could have ours run its code, if there is one.
fn find_less_trusted(backend: &mut Backend, timeout: Duration) -> Result<Option<String>, DbError> {
    let can_become_superuser = |role| {
        format!(
            "EXISTS (SELECT FROM pg_roles WHERE rolsuper AND pg_has_role({role}, oid, 'MEMBER'))"
        )
    };
    let sql = format!(
        "WITH relations AS (SELECT oid, relowner, relacl FROM pg_class WHERE {RELATIONS}),
         powers (what, role) AS (
             SELECT 'owner', nspowner FROM pg_namespace WHERE nspname = 'pglock'
             UNION ALL
             SELECT 'owner', relowner FROM relations
             UNION ALL
             SELECT 'privilege', grantee FROM relations, aclexplode(relacl)
             WHERE privilege_type = 'TRIGGER'
             UNION ALL
             SELECT 'trigger', proowner FROM relations, pg_trigger, pg_proc p
             WHERE tgrelid = relations.oid AND tgfoid = p.oid)
         SELECT what, CASE role WHEN 0 THEN 'PUBLIC' ELSE pg_get_userbyid(role) END AS who
         FROM powers
         WHERE role = 0 OR NOT ({} OR NOT {} AND (
             pg_has_role(role, session_user, 'MEMBER')
             OR role = (SELECT datdba FROM pg_database WHERE datname = current_database())))",
        can_become_superuser("role"),
        can_become_superuser("session_user")
    );
    let answer = match backend.guarded(&sql, timeout) {
        Err(error) if error.is(&SqlState::INSUFFICIENT_PRIVILEGE) => {
            return Ok(Some(format!("this role cannot tell whose it is: {error}")));
        }
        answer => answer?,
    };
    let who = answer.text("who").unwrap_or_default();
    Ok(answer.text("what").map(|what| match what {
        "owner" => format!(
            "it belongs to {who}, who could have this role run a trigger; \
             pglock --init as a superuser takes it over, and keeps its rows"
        ),
        "privilege" => format!(
            "{who} may put triggers on it, which this role would run; pglock --init revokes that"
        ),
        _ => format!("it has a trigger of {who}'s, which this role would run; drop the trigger"),
    }))
}
