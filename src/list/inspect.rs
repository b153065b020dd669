//! Reading who holds and who wants advisory locks. None of it may cost us our own.

use std::collections::{BTreeMap, HashMap};
use std::time::Duration;

use super::entry::{self, Activity, Entry};
use crate::backend::sql::{self, LOCKS, NOW, THIS_DATABASE};
use crate::backend::transaction::{Backend, is_between_transactions};
use crate::connecting::DbError;
use crate::key::Key;
use crate::key::derived::FIRST_TICKET;
use crate::key::spec::KeySpec;
use crate::key::tools::{self, Source};
use crate::time::Moment;

/// For `--list` and `--check`, which have nothing else to do.
pub const LISTING_TIMEOUT: Duration = Duration::from_secs(30);
pub const LISTING_TTL: Duration = Duration::from_secs(60);
/// Any lock on pg_authid blocks the view with the names, and only a listing has time to wait.
const NAMES_TIMEOUT: Duration = Duration::from_millis(500);
/// For how long the locks are read again while a pooled pglock shows no name.
const RENEWAL_TIME: Duration = Duration::from_millis(250);

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Whom {
    /// Holders, and whoever reclaims or is blocked in the server.
    Holders,
    /// The same with pglock's waiters, who can be many.
    Contenders,
}

/// Every advisory lock in every database of the server, or those under the key that `only` resolves to.
pub fn list(
    backend: &mut Backend,
    only: Option<&KeySpec>,
    keys: &[Key],
) -> Result<Vec<Entry>, DbError> {
    let mut entries = entries(backend, "true", keys, true, LISTING_TIMEOUT)?;
    // Some tools' keys differ from one database to the next.
    let wanted_in = |database: &str| match only.map(|spec| &spec.source) {
        Some(Source::Database(formula, schema)) => Some(formula(database, schema)),
        _ => keys.first().copied(),
    };
    let database_of = |entry: &Entry| entry.database.clone().unwrap_or_default();
    entries.retain(|entry| wanted_in(&database_of(entry)).is_none_or(|key| key == entry.key));
    for group in entries
        .chunk_by_mut(|left, right| (left.key, &left.database) == (right.key, &right.database))
    {
        let name = (only.and_then(|spec| spec.name.clone()))
            .or_else(|| group.iter().find_map(Entry::offered_name))
            .or_else(|| tools::owner(group[0].key, &database_of(&group[0])));
        for entry in group {
            entry.name.clone_from(&name);
        }
    }
    Ok(entries)
}

/// These keys and their families.
pub fn on_keys(
    backend: &mut Backend,
    keys: &[Key],
    whom: Whom,
    timeout: Duration,
) -> Result<Vec<Entry>, DbError> {
    let members = match whom {
        Whom::Holders => format!(" AND (objid < '{FIRST_TICKET}' OR mode = 'ShareLock')"),
        Whom::Contenders => String::new(),
    };
    let each = keys.iter().map(|key| {
        format!(
            "{} OR classid = '{}' AND objsubid = 1{members}",
            sql::is_lock_on(*key),
            key.family()
        )
    });
    let each = sql::join(each.chain(["false".into()]), " OR ");
    let condition = format!("{THIS_DATABASE} AND ({each})");
    entries(backend, &condition, keys, false, timeout)
}

/// The locks that meet `condition`, with what we may see of each backend.
pub fn entries(
    backend: &mut Backend,
    condition: &str,
    known: &[Key],
    with_text: bool,
    timeout: Duration,
) -> Result<Vec<Entry>, DbError> {
    let mut entries = read(backend, condition, known, with_text, timeout)?;
    let (began, end) = (Moment::now(), Moment::after(RENEWAL_TIME.min(timeout / 2)));
    while entries.iter().any(Entry::is_renewing) && !end.has_passed() {
        std::thread::sleep(began.elapsed().min(end.remaining()));
        entries = read(backend, condition, known, with_text, timeout)?;
    }
    Ok(entries)
}

fn read(
    backend: &mut Backend,
    condition: &str,
    known: &[Key],
    with_text: bool,
    timeout: Duration,
) -> Result<Vec<Entry>, DbError> {
    let sql = format!(
        "SELECT floor({NOW}) AS now;
         SELECT (SELECT datname FROM pg_database WHERE oid = database), classid, objid, objsubid,
                mode = 'ShareLock' AS shared, granted, pid
         FROM {LOCKS}
         WHERE locktype = 'advisory' AND {condition}"
    );
    let locks = backend.guarded(&sql, timeout)?;
    let mut entries = Vec::new();
    for row in locks.rows_with("classid") {
        let key = Key::from_columns(row.get("classid")?, row.get("objid")?, row.get("objsubid")?);
        let (is_shared, is_granted) = (row.is_true("shared"), row.is_true("granted"));
        entries.push(Entry {
            database: row.optional("datname"),
            ..Entry::new(key, is_shared, is_granted, row.optional("pid"))
        });
    }
    let timeout = match timeout {
        LISTING_TIMEOUT => timeout,
        _ => timeout.min(NAMES_TIMEOUT),
    };
    let activities = activities(backend, &entries, with_text, timeout)?;
    // Those who are blocked get the lock in the order in which they asked.
    let found = |entry: &Entry| activities.get(&entry.backend?);
    entries.sort_by_key(|entry| (found(entry).map(|(order, _)| *order), entry.backend));
    let mut by_database = BTreeMap::<_, Vec<Entry>>::new();
    for entry in entries {
        let activity = found(&entry)
            .map(|(_, activity)| activity.clone())
            .unwrap_or_default();
        by_database
            .entry(entry.database.clone())
            .or_default()
            .push(Entry { activity, ..entry });
    }
    let now = locks.get("now")?;
    Ok(by_database
        .into_values()
        .flat_map(|locks| entry::fold(locks, known, now))
        .collect())
}

/// Each backend's activity, with its place by the start of its query.
fn activities(
    backend: &mut Backend,
    entries: &[Entry],
    with_text: bool,
    timeout: Duration,
) -> Result<HashMap<i32, (usize, Activity)>, DbError> {
    let mut pids: Vec<i32> = entries.iter().filter_map(|entry| entry.backend).collect();
    pids.sort();
    pids.dedup();
    if pids.is_empty() {
        return Ok(HashMap::new());
    }
    let query = |text: &str| {
        format!(
            "SELECT pid, application_name, COALESCE(client_hostname, host(client_addr)) AS client,
                    floor({NOW} - date_part('epoch', backend_start)) AS age, {} AS is_renewing{text}
             FROM pg_stat_activity
             WHERE pid = ANY ('{{{}}}'::int4[])
             ORDER BY query_start, pid",
            is_between_transactions(),
            sql::join(pids.iter().map(i32::to_string), ",")
        )
    };
    // The server refuses to send text that has no UTF-8 form, which ASCII always has.
    let texts: &[&str] = if with_text {
        &[
            ", usename, CASE WHEN state IS NOT NULL THEN query END AS query",
            ", regexp_replace(usename, '[^ -~]', '?', 'g') AS usename, \
             CASE WHEN state IS NOT NULL THEN regexp_replace(query, '[^ -~]', '?', 'g') END AS query",
            "",
        ]
    } else {
        &[""]
    };
    for text in texts {
        let Some(answer) = backend.optional(&query(text), timeout)? else {
            continue;
        };
        let rows = answer
            .rows_with("application_name")
            .enumerate()
            .map(|(order, row)| {
                let activity = Activity {
                    is_known: true,
                    is_renewing: row.text("is_renewing").map(|it| it == "t"),
                    application: row.optional("application_name"),
                    user: row.optional("usename"),
                    client: row.optional("client"),
                    age: row.optional("age").map(Duration::from_secs),
                    query: row.optional("query"),
                };
                Ok((row.get("pid")?, (order, activity)))
            });
        return rows.collect();
    }
    Ok(HashMap::new())
}
