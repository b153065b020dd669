//! Finding the record, and whether it is safe to use.
//!
//! Whoever owns the schema or one of its relations, or may put a trigger on one, can have every writer
//! run code. `SET ROLE` is no defence, since that code can undo it. So a superuser uses only a
//! superuser's record. Other roles also accept that of the database's owner, whom they have to trust
//! anyway, and of members of their own role.

use std::time::Duration;

use postgres::error::SqlState;

use super::Record;
use crate::lock::server::backend::Backend;
use crate::lock::server::durable::REPLICATED;
use crate::lock::sql::{RECORD, is_superuser};
use crate::pg::{DbError, DbErrorKind, Row};

const RELATIONS: &str = "relnamespace = to_regnamespace('pglock') \
    AND relname = ANY ('{runs,format_1,own_runs,unfinished_runs,expired_runs}')";

pub(super) fn refusal(text: impl std::fmt::Display) -> DbError {
    let code = Some(SqlState::INSUFFICIENT_PRIVILEGE);
    DbError { is_rejection: true, code, ..DbErrorKind::Refused.because(text) }
}

impl Record {
    /// `None` if there is none. Nothing of it is touched before it is known to be safe.
    pub fn open(backend: &mut Backend, timeout: Duration) -> Result<Option<Self>, DbError> {
        let is_ours = |owner| {
            format!("{} OR pg_get_userbyid({owner}) = session_user AS is_ours", is_superuser(owner))
        };
        let sql = format!(
            "SELECT oid AS schema, {}, {REPLICATED} FROM pg_namespace WHERE nspname = 'pglock'; \
             SELECT relname, {}, relhastriggers, relacl FROM pg_class WHERE {RELATIONS}",
            is_ours("nspowner"),
            is_ours("relowner")
        );
        let answer = match backend.guarded(&sql, timeout) {
            Err(error) if error.is(&SqlState::INSUFFICIENT_PRIVILEGE) => {
                let exists = backend.query(&format!("SELECT {RECORD}"))?.text("record").is_some();
                return if exists { Err(error) } else { Ok(None) };
            }
            answer => answer?,
        };
        let has = |name| answer.rows_with("relname").any(|row| row.text("relname") == Some(name));
        if !has("runs") {
            return Ok(None);
        } else if !has("format_1") {
            return Err(refusal(
                "pglock.runs is not in format 1; if a later pglock made it, upgrade this one",
            ));
        }
        let is_plain = |row: &Row| {
            row.is_true("is_ours") && !row.is_true("relhastriggers") && !shares_trigger(row)
        };
        if !answer.rows_with("is_ours").all(is_plain) {
            refuse_less_trusted(backend, timeout)?;
        }
        Ok(Some(Self {
            schema: answer.get("schema")?,
            is_replicated: answer.is_true("replicated"),
        }))
    }

    /// For `option`, which cannot do without one.
    pub fn require(
        backend: &mut Backend,
        option: &str,
        timeout: Duration,
    ) -> Result<Self, DbError> {
        Self::open(backend, timeout)?.ok_or_else(|| {
            DbErrorKind::Refused.because(format_args!(
                "{option} needs the record, and database {} has none; create it with pglock --init",
                backend.server.database
            ))
        })
    }
}

/// Whether TRIGGER may have been granted to anybody. The owner has it as its own grantor.
fn shares_trigger(row: &Row) -> bool {
    let items = row.text("relacl").unwrap_or_default().trim_matches(['{', '}']).split(',');
    items.filter(|item| !item.is_empty()).any(|item| {
        match item.split_once('=').and_then(|(to, rest)| Some((to, rest.split_once('/')?))) {
            Some((grantee, (privileges, grantor))) if !item.contains('"') => {
                privileges.contains('t') && grantee != grantor
            }
            // A name that needs quoting is left to the server.
            _ => true,
        }
    })
}

fn refuse_less_trusted(backend: &mut Backend, timeout: Duration) -> Result<(), DbError> {
    let sql = format!(
        "WITH relations AS (SELECT oid, relowner, relacl FROM pg_class WHERE {RELATIONS}) \
         SELECT what, CASE role WHEN 0 THEN 'PUBLIC' ELSE pg_get_userbyid(role) END AS who FROM (\
           SELECT 'owner', nspowner FROM pg_namespace WHERE nspname = 'pglock' \
           UNION ALL SELECT 'owner', relowner FROM relations \
           UNION ALL SELECT 'privilege', grantee FROM relations, aclexplode(relacl) WHERE privilege_type = 'TRIGGER' \
           UNION ALL SELECT 'trigger', proowner FROM relations, pg_trigger, pg_proc p \
             WHERE tgrelid = relations.oid AND tgfoid = p.oid) roles (what, role) \
         WHERE role = 0 OR NOT ({} OR NOT {} AND (pg_has_role(role, session_user, 'MEMBER') \
           OR role = (SELECT datdba FROM pg_database WHERE datname = current_database())))",
        is_superuser("role"),
        is_superuser("session_user")
    );
    let answer = backend.guarded(&sql, timeout)?;
    let who = answer.text("who").unwrap_or_default();
    Err(refusal(match answer.text("what") {
        None => return Ok(()),
        Some("owner") => format!(
            "it belongs to {who}, who could have this role run a trigger; \
             as a superuser, run DROP SCHEMA pglock CASCADE and then pglock --init"
        ),
        Some("privilege") => format!(
            "{who} may put triggers on it, which this role would run; pglock --init revokes that"
        ),
        Some(_) => {
            format!("it has a trigger of {who}'s, which this role would run; drop the trigger")
        }
    }))
}
