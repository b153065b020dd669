//! libpq's connection parameters: their names, their variables, and those that pglock refuses.

use std::collections::BTreeMap;

use anyhow::{Result, bail};

use Support::{Full, Moot, Only};

/// Values by parameter name. There is no `Debug`, because one of them is the password.
#[derive(Clone, Default)]
pub struct Parameters(BTreeMap<&'static str, String>);

enum Support {
    Full,
    /// It changes nothing that pglock does.
    Moot,
    /// Only these values, which ask for nothing that pglock lacks.
    Only(&'static [&'static str]),
}

const TABLE: &[(&str, Option<&str>, Support)] = &[
    ("host", Some("PGHOST"), Full),
    ("hostaddr", Some("PGHOSTADDR"), Full),
    ("port", Some("PGPORT"), Full),
    ("dbname", Some("PGDATABASE"), Full),
    ("user", Some("PGUSER"), Full),
    ("password", Some("PGPASSWORD"), Full),
    ("passfile", Some("PGPASSFILE"), Full),
    ("service", Some("PGSERVICE"), Full),
    ("options", Some("PGOPTIONS"), Full),
    ("application_name", Some("PGAPPNAME"), Full),
    ("connect_timeout", Some("PGCONNECT_TIMEOUT"), Full),
    ("target_session_attrs", Some("PGTARGETSESSIONATTRS"), Full),
    ("channel_binding", Some("PGCHANNELBINDING"), Full),
    ("requirepeer", Some("PGREQUIREPEER"), Full),
    ("requiressl", Some("PGREQUIRESSL"), Full),
    ("sslmode", Some("PGSSLMODE"), Full),
    ("sslnegotiation", Some("PGSSLNEGOTIATION"), Full),
    ("sslrootcert", Some("PGSSLROOTCERT"), Full),
    ("sslcrl", Some("PGSSLCRL"), Full),
    ("sslcrldir", Some("PGSSLCRLDIR"), Full),
    ("sslcert", Some("PGSSLCERT"), Full),
    ("sslkey", Some("PGSSLKEY"), Full),
    ("sslpassword", None, Full),
    ("sslsni", Some("PGSSLSNI"), Full),
    (
        "ssl_min_protocol_version",
        Some("PGSSLMINPROTOCOLVERSION"),
        Full,
    ),
    (
        "ssl_max_protocol_version",
        Some("PGSSLMAXPROTOCOLVERSION"),
        Full,
    ),
    (
        "sslcertmode",
        Some("PGSSLCERTMODE"),
        Only(&["allow", "disable"]),
    ),
    (
        "gssencmode",
        Some("PGGSSENCMODE"),
        Only(&["disable", "prefer"]),
    ),
    (
        "min_protocol_version",
        Some("PGMINPROTOCOLVERSION"),
        Only(&["3.0"]),
    ),
    ("replication", None, Only(&["0", "false", "no", "off"])),
    ("require_auth", Some("PGREQUIREAUTH"), Only(&[])),
    ("client_encoding", None, Moot),
    ("fallback_application_name", None, Moot),
    ("gssdelegation", None, Moot),
    ("gsslib", None, Moot),
    ("keepalives", None, Moot),
    ("keepalives_count", None, Moot),
    ("keepalives_idle", None, Moot),
    ("keepalives_interval", None, Moot),
    ("krbsrvname", None, Moot),
    ("load_balance_hosts", None, Moot),
    ("max_protocol_version", None, Moot),
    ("sslcompression", None, Moot),
    ("tcp_user_timeout", None, Moot),
];

/// The parameters that choose the server or protect the connection, with what other drivers call
/// them. They are in lower case and have no underscores.
const CRITICAL: &[&str] = &[
    "channelbinding",
    "database",
    "dbname",
    "gssencmode",
    "host",
    "hostaddr",
    "hostname",
    "passfile",
    "password",
    "port",
    "portnumber",
    "requireauth",
    "requirepeer",
    "server",
    "servername",
    "service",
    "socket",
    "socketdir",
    "socketfactory",
    "targetservertype",
    "targetsessionattrs",
    "unixsocket",
    "user",
    "username",
];

/// Whether a name that libpq does not know could be meant as a setting for security or for choosing
/// the server. Passing that over could send a password in the clear, or lock the wrong database.
pub fn may_be_critical(name: &str) -> bool {
    let name = name.to_ascii_lowercase().replace(['_', '-', ' '], "");
    let is_near = |critical: &&str| {
        let typos = if critical.len() > 6 { 2 } else { 1 };
        strsim::damerau_levenshtein(&name, critical) <= typos
    };
    ["ssl", "tls", "cert", "encrypt"]
        .iter()
        .any(|word| name.contains(word))
        || name == "db"
        || CRITICAL
            .iter()
            .chain(&["sslmode", "sslrootcert", "sslkey", "sslcrl"])
            .any(is_near)
}

/// The table's own spelling of `name`, if it is a parameter.
pub fn known(name: &str) -> Option<&'static str> {
    TABLE
        .iter()
        .map(|(known, ..)| *known)
        .find(|known| *known == name)
}

/// Each parameter that has a variable, with that variable.
pub fn variables() -> impl Iterator<Item = (&'static str, &'static str)> {
    TABLE
        .iter()
        .filter_map(|(name, variable, _)| Some((*name, (*variable)?)))
}

impl Parameters {
    pub fn set(&mut self, name: &'static str, value: impl Into<String>) {
        self.0.insert(name, value.into());
    }

    /// Sets what is not set yet. An empty value counts as set, and then means the default.
    pub fn fill(&mut self, name: &'static str, value: impl Into<String>) {
        self.0.entry(name).or_insert_with(|| value.into());
    }

    pub fn fill_from(&mut self, weaker: Self) {
        for (name, value) in weaker.0 {
            self.fill(name, value);
        }
    }

    /// A value in which spaces may be meant: a name, a path, a password.
    pub fn text(&self, name: &str) -> Option<&str> {
        self.0
            .get(name)
            .map(String::as_str)
            .filter(|value| !value.is_empty())
    }

    /// A value in which spaces can only be strays.
    pub fn word(&self, name: &str) -> Option<&str> {
        self.text(name)
            .map(str::trim)
            .filter(|value| !value.is_empty())
    }

    pub fn choice<T: Copy>(&self, name: &str, choices: &[(&str, T)]) -> Result<Option<T>> {
        let Some(value) = self.word(name) else {
            return Ok(None);
        };
        match choices
            .iter()
            .find(|(word, _)| word.eq_ignore_ascii_case(value))
        {
            Some((_, choice)) => Ok(Some(*choice)),
            None => {
                let words: Vec<&str> = choices.iter().map(|(word, _)| *word).collect();
                bail!("{name} must be one of {}", words.join(", "))
            }
        }
    }

    pub fn refuse_unsupported(&self) -> Result<()> {
        for (name, _, support) in TABLE {
            if let (Only(allowed), Some(value)) = (support, self.word(name))
                && !allowed.contains(&value)
            {
                match allowed.join(" or ").as_str() {
                    "" => bail!("pglock cannot honour {name}; remove it"),
                    allowed => bail!("pglock cannot honour this {name}; it supports {allowed}"),
                }
            }
        }
        Ok(())
    }
}
