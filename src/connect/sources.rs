//! Which source of a parameter wins: `-d`, the other flags, the service, then the variables.

use std::env::{self, VarError};

use anyhow::{Context, Result, bail};

use super::parameters::{self, Parameters};
use super::service;
use super::syntax::{self, Parsed};

#[derive(clap::Args, Default, PartialEq, Eq)]
#[command(next_help_heading = "Connection (also PG* variables, DATABASE_URL, .pgpass)")]
pub struct Flags {
    /// Database name, URI or keyword string, as for psql
    #[arg(short, long, value_name = "DB")]
    pub dbname: Option<String>,
    /// Server or socket directory; a,b tries each in turn
    #[arg(short, long)]
    pub host: Option<String>,
    /// Server port
    #[arg(short, long)]
    pub port: Option<String>,
    /// Database user
    #[arg(short = 'U', long, value_name = "USER")]
    pub username: Option<String>,
}

pub fn merge(flags: &Flags) -> Result<Parsed> {
    let mut from_flags = Parameters::default();
    for (name, value) in [("host", &flags.host), ("port", &flags.port), ("user", &flags.username)] {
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

    let mut merged = match &flags.dbname {
        Some(dbname) => syntax::parse(dbname)?,
        None => database_url(&from_flags, &from_variables)?,
    };
    let parameters = &mut merged.parameters;
    parameters.fill_from(from_flags);
    if let Some(service) = parameters.word("service").or(from_variables.word("service")) {
        parameters.fill_from(service::look_up(service)?);
    }
    parameters.fill_from(from_variables);
    Ok(merged)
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
fn database_url(flags: &Parameters, variables: &Parameters) -> Result<Parsed> {
    let text = variable("DATABASE_URL")?.unwrap_or_default();
    if syntax::after_scheme(&text).is_none() {
        if syntax::after_scheme(text.trim().trim_matches(['"', '\''])).is_some() {
            bail!("DATABASE_URL has quotes in its value; remove them");
        }
        return Ok(Parsed::default());
    }
    let url = syntax::parse(&text).context("DATABASE_URL")?;
    let service = variables.word("service").map(service::look_up).transpose()?.unwrap_or_default();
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
            let ours = if url.may_have_spilled { "(hidden)" } else { ours };
            bail!(
                "DATABASE_URL names {name} {ours}, but {rival} names {theirs}; \
                 unset one of them, or choose with -d"
            );
        }
    }
    Ok(url)
}
