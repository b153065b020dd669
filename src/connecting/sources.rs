//! Which source of a parameter wins: `-d`, the other flags, the service, then the variables.

use std::env::{self, VarError};

use anyhow::{Context, Result, bail, ensure};

use super::parameters::{self, Parameters};
use super::service;
use super::syntax::{self, Parsed};

#[derive(clap::Args, Default)]
pub struct Flags {
    /// Name, URI or keyword string, as for psql
    #[arg(short, long, value_name = "DB")]
    pub dbname: Option<String>,
    /// Server or socket directory; a,b tries each
    #[arg(short, long)]
    pub host: Option<String>,
    /// Server port
    #[arg(short, long)]
    pub port: Option<String>,
    /// Database user
    #[arg(short = 'U', long, value_name = "USER")]
    pub username: Option<String>,
    /// Lock in this database of the same server
    #[arg(long, value_name = "NAME")]
    pub lock_db: Option<String>,
    /// Which of host, port and user win over `dbname`, because that is only a default.
    #[arg(skip)]
    pub overriding: [bool; 3],
}

/// Why DATABASE_URL is set and not used.
type IgnoredUrl = &'static str;
const NOT_POSTGRES: IgnoredUrl = "which is not a PostgreSQL URL";
const KEYWORDS: IgnoredUrl = "which has keywords, and is not a PostgreSQL URL";
const OVERRIDDEN: IgnoredUrl = "since -d names the database";

pub fn merge(flags: &Flags) -> Result<(Parsed, Option<IgnoredUrl>)> {
    let mut from_flags = Parameters::default();
    let given = [
        ("host", &flags.host),
        ("port", &flags.port),
        ("user", &flags.username),
    ];
    for (name, value) in given {
        if let Some(value) = value.as_deref().filter(|value| !value.is_empty()) {
            from_flags.set(name, value);
        }
    }
    let mut from_variables = Parameters::default();
    for (name, variable_name) in parameters::variables() {
        if let Some(value) = variable(variable_name)? {
            from_variables.set(name, value);
        }
    }

    if let Some(name) = from_variables.text("dbname")
        && flags.dbname.is_none()
    {
        syntax::refuse_broken_uri(name).context("PGDATABASE")?;
    }
    let url = variable("DATABASE_URL").map(|url| url.filter(|url| !url.trim().is_empty()));
    let (mut merged, ignored_url) = match (&flags.dbname, url) {
        (Some(dbname), Ok(None)) => (syntax::parse(dbname)?, None),
        (Some(dbname), _) => (syntax::parse(dbname)?, Some(OVERRIDDEN)),
        (None, url) => match url? {
            Some(url) => database_url(&url, &from_flags, &from_variables)?,
            None => Default::default(),
        },
    };
    let parameters = &mut merged.parameters;
    for ((name, _), overrides) in given.into_iter().zip(flags.overriding) {
        if let Some(value) = from_flags.text(name)
            && overrides
            && flags.dbname.is_some()
        {
            parameters.set(name, value);
        }
    }
    parameters.fill_from(from_flags);
    if let Some(service) = parameters
        .word("service")
        .or(from_variables.word("service"))
    {
        parameters.fill_from(service::look_up(service)?);
    }
    parameters.fill_from(from_variables);
    let has_database = parameters.text("dbname").is_some() || flags.lock_db.is_some();
    // Older hosts ignore it too, so locking where it says would not exclude them.
    ensure!(
        has_database || ignored_url != Some(KEYWORDS),
        "DATABASE_URL has keywords in place of a URL, and pglock does not read those; \
         name the lock's database with PGDATABASE or -d, on all hosts at once"
    );
    Ok((merged, ignored_url))
}

fn variable(name: &str) -> Result<Option<String>> {
    match env::var(name) {
        Ok(value) => Ok(Some(value)),
        Err(VarError::NotPresent) => Ok(None),
        Err(VarError::NotUnicode(_)) => bail!("{name} is not UTF-8 text"),
    }
}

/// psql does not read DATABASE_URL. Where the two would part ways, either guess could lock the
/// wrong database.
fn database_url(
    text: &str,
    flags: &Parameters,
    variables: &Parameters,
) -> Result<(Parsed, Option<IgnoredUrl>)> {
    if syntax::after_scheme(text).is_none() {
        let unquoted = text.trim().trim_matches(['"', '\'']);
        ensure!(
            syntax::after_scheme(unquoted).is_none(),
            "DATABASE_URL has quotes in its value; remove them"
        );
        let is_name = |name: &str| {
            !name.is_empty()
                && name
                    .chars()
                    .all(|c| c.is_ascii_alphabetic() || "_ ".contains(c))
        };
        let why = match unquoted.split_once('=') {
            // SQLite's and SQL Server's begin so, and Npgsql's never does.
            Some(("Data Source", _)) => NOT_POSTGRES,
            Some((name, _)) if is_name(name) => KEYWORDS,
            _ => NOT_POSTGRES,
        };
        return Ok((Parsed::default(), Some(why)));
    }
    let url = syntax::parse(text).context("DATABASE_URL")?;
    let service = variables
        .word("service")
        .map(service::look_up)
        .transpose()?
        .unwrap_or_default();
    for (name, rival, source) in [
        ("host", "-h", flags),
        ("port", "-p", flags),
        ("host", "PGHOST", variables),
        ("port", "PGPORT", variables),
        ("dbname", "PGDATABASE", variables),
        ("host", "PGSERVICE", &service),
        ("port", "PGSERVICE", &service),
        ("dbname", "PGSERVICE", &service),
    ] {
        if let (Some(ours), Some(theirs)) = (url.parameters.word(name), source.word(name))
            && ours != theirs
        {
            let ours = if url.may_have_spilled {
                "(hidden)"
            } else {
                ours
            };
            bail!(
                "DATABASE_URL names {name} {ours}, but {rival} names {theirs}; \
                 unset one of them, or choose with -d. To lock in another database of the same server, use --lock-db"
            );
        }
    }
    Ok((url, None))
}
