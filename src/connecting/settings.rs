//! The merged parameters, checked and typed.

use std::net::IpAddr;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;
use std::{env, fmt};

use anyhow::{Context, Result, ensure};
use nix::unistd::{Uid, User};
use postgres::config::ChannelBinding;

use super::parameters::Parameters;
use super::password_command::PasswordCommand;
use super::sources::{self, Flags};
use super::tls::Tls;
use crate::sys;

/// Packages of libpq have the first built in, and builds from source the second.
const SOCKET_DIRECTORIES: [&str; 2] = ["/var/run/postgresql", "/tmp"];

pub struct Settings {
    pub(super) hosts: Vec<Host>,
    pub user: String,
    pub dbname: String,
    /// With `--lock-db`, the database that the other settings name. Its password comes first.
    pub(super) job_dbname: Option<String>,
    pub(super) password: Option<String>,
    pub password_command: Option<Arc<PasswordCommand>>,
    pub(super) passfile: Option<PathBuf>,
    pub(super) options: Option<String>,
    pub application_name: Option<String>,
    pub connect_timeout: Option<Duration>,
    pub access: Access,
    pub(super) channel_binding: ChannelBinding,
    pub(super) requirepeer: Option<String>,
    pub(super) tls: Tls,
    pub(super) may_have_spilled: bool,
    /// Why DATABASE_URL is set and not used.
    pub ignored_url: Option<&'static str>,
}

/// What `target_session_attrs` asks of a server, beyond being a primary.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Access {
    Any,
    ReadWrite,
    ReadOnly,
    Standby,
}

pub struct Host {
    /// A host name, an address, a socket directory, or empty for the default directory.
    pub name: String,
    pub address: Option<IpAddr>,
    pub port: u16,
}

impl Settings {
    pub fn resolve(flags: &Flags) -> Result<Self> {
        let (merged, ignored_url) = sources::merge(flags)?;
        let given = &merged.parameters;
        given.refuse_unsupported()?;
        let text = |name| given.text(name).map(str::to_owned);
        let user = match text("user") {
            Some(user) => user,
            None => {
                let uid = Uid::effective();
                user_name(uid).with_context(|| {
                    let place = if sys::IS_STATIC {
                        " in /etc/passwd"
                    } else {
                        ""
                    };
                    format!("uid {uid} has no name{place}; give one with -U")
                })?
            }
        };
        let seconds: i32 = (given.word("connect_timeout").unwrap_or("10").parse().ok())
            .context("connect_timeout must be a whole number of seconds")?;
        let access = [
            ("any", Access::Any),
            ("primary", Access::Any),
            ("prefer-standby", Access::Any),
            ("read-write", Access::ReadWrite),
            ("read-only", Access::ReadOnly),
            ("standby", Access::Standby),
        ];
        let binding = [
            ("disable", ChannelBinding::Disable),
            ("prefer", ChannelBinding::Prefer),
            ("require", ChannelBinding::Require),
        ];
        let dbname = text("dbname").unwrap_or_else(|| user.clone());
        let lock_db = flags.lock_db.as_deref().map(str::trim);
        if let Some(name) = lock_db {
            ensure!(
                !name.is_empty() && !name.contains('='),
                "--lock-db takes the name of a database"
            );
            super::syntax::refuse_broken_uri(name).context("--lock-db")?;
        }
        Ok(Self {
            hosts: hosts(given)?,
            job_dbname: lock_db.map(|_| dbname.clone()),
            dbname: lock_db.map_or(dbname, str::to_owned),
            user,
            password: text("password"),
            password_command: None,
            ignored_url,
            passfile: (text("passfile").map(PathBuf::from))
                .or_else(|| Some(env::home_dir()?.join(".pgpass"))),
            options: text("options"),
            application_name: text("application_name"),
            connect_timeout: (seconds > 0).then(|| Duration::from_secs(seconds as u64)),
            access: given
                .choice("target_session_attrs", &access)?
                .unwrap_or(Access::Any),
            channel_binding: (given.choice("channel_binding", &binding)?)
                .unwrap_or(ChannelBinding::Prefer),
            requirepeer: text("requirepeer"),
            tls: Tls::new(given)?,
            may_have_spilled: merged.may_have_spilled,
        })
    }

    /// The database and every host, as in `app@db1:5432,db2:5432`.
    pub fn location(&self) -> String {
        let hosts: Vec<String> = self.hosts.iter().map(Host::to_string).collect();
        format!("{}@{}", self.dbname, hosts.join(","))
    }

    /// The port of each host.
    pub fn ports(&self) -> Vec<u16> {
        self.hosts.iter().map(|host| host.port).collect()
    }
}

pub fn user_name(uid: Uid) -> Option<String> {
    Some(User::from_uid(uid).ok()??.name)
}

fn hosts(given: &Parameters) -> Result<Vec<Host>> {
    let list = |name| -> Vec<&str> {
        given
            .word(name)
            .map_or(vec![], |list| list.split(',').map(str::trim).collect())
    };
    let (names, addresses, ports) = (list("host"), list("hostaddr"), list("port"));
    let count = names.len().max(addresses.len()).max(1);
    ensure!(
        [names.len(), addresses.len()]
            .iter()
            .all(|&length| length == 0 || length == count),
        "host and hostaddr must list as many entries as each other"
    );
    ensure!(
        ports.len() <= 1 || ports.len() == count,
        "there are {} ports for {count} hosts; give one port, or one for each",
        ports.len()
    );
    let host = |index: usize| {
        let address = addresses.get(index).filter(|address| !address.is_empty());
        let port = match ports.get(index).or(ports.first()) {
            None | Some(&"") => Some(5432),
            Some(port) => port.parse().ok().filter(|&port| port != 0),
        };
        Ok(Host {
            name: names.get(index).copied().unwrap_or_default().to_owned(),
            address: (address.map(|address| address.parse()).transpose())
                .context("hostaddr must be a numeric IP address")?,
            port: port.context("the port must be a number from 1 to 65535")?,
        })
    };
    (0..count).map(host).collect()
}

impl Host {
    pub fn socket_directory(&self) -> Option<PathBuf> {
        if self.address.is_some() {
            return None;
        }
        if self.name.is_empty() {
            let has_socket = |directory: &&str| self.socket_in(Path::new(directory)).exists();
            let found = SOCKET_DIRECTORIES.into_iter().find(has_socket);
            return Some(found.unwrap_or(SOCKET_DIRECTORIES[0]).into());
        }
        match self.name.strip_prefix('@') {
            Some(abstract_name) => Some(format!("\0{abstract_name}").into()),
            None => self.name.starts_with('/').then(|| self.name.clone().into()),
        }
    }

    pub(super) fn socket_in(&self, directory: &Path) -> PathBuf {
        directory.join(format!(".s.PGSQL.{}", self.port))
    }

    /// The names under which the password file may list this host, best first.
    pub fn passfile_names(&self) -> Vec<String> {
        match (self.name.as_str(), self.address) {
            ("", Some(address)) => vec![address.to_string()],
            ("", None) => vec!["localhost".into()],
            (name, _) if SOCKET_DIRECTORIES.contains(&name) => {
                vec!["localhost".into(), name.into()]
            }
            (name, _) => vec![name.into()],
        }
    }
}

impl fmt::Display for Host {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let name = match (self.name.as_str(), self.address) {
            ("", Some(address)) => address.to_string(),
            ("", None) => self
                .socket_directory()
                .unwrap_or_default()
                .display()
                .to_string(),
            (name, _) => name.to_owned(),
        };
        if name.parse::<std::net::Ipv6Addr>().is_ok() {
            write!(f, "[{name}]:{}", self.port)
        } else {
            write!(f, "{name}:{}", self.port)
        }
    }
}
