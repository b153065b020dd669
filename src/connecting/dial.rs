//! Trying each host, each of its addresses, and with or without TLS, in libpq's order.

use std::net::{SocketAddr, ToSocketAddrs};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use postgres::Config;
use postgres::config::{SslMode, SslNegotiation};
use postgres::error::SqlState;

use super::connection::{Connection, Endpoint};
use super::error::{DbError, DbErrorKind};
use super::passfile;
use super::settings::{Host, Settings};
use super::socket::Address;
use super::syntax::SPILL_ADVICE;
use super::tls::TlsMode;
use super::tls_stream::Handshake;
use crate::sys;
use crate::time::Moment;

pub const STANDBY: &str = "it is a standby";
const CHECK_THE_HOST: &str = "; check the host and port, and that the server is up";
const LIST_THE_PRIMARY: &str =
    ", where a lock excludes nobody; connect to the primary or list both hosts";
pub const WAIT_FOR_IT: &str =
    "; if it has to wake up first, as a serverless database does, give --connect-wait 1m";
const STATIC_LOOKUP: &str =
    "; this static build looks only in /etc/hosts and DNS, so list the name there or give hostaddr";

#[derive(Clone, Copy)]
pub struct Dial<'a> {
    pub settings: &'a Settings,
    pub application: &'a str,
    /// One place in the list of hosts, instead of all in turn.
    pub only_host: Option<usize>,
    /// For each address.
    pub timeout: Option<Duration>,
    /// For reading the record. No lock may be taken on such a connection.
    pub accepts_standby: bool,
    pub notify: &'a dyn Fn(ConnectNotice),
}

/// What there is to tell the user while connecting.
#[derive(Clone, Debug)]
pub enum ConnectNotice {
    Connected { location: String },
    ReadingStandby { location: String },
    PasswordFileIgnored(PathBuf),
}

impl<'a> Dial<'a> {
    pub fn new(
        settings: &'a Settings,
        application: &'a str,
        notify: &'a dyn Fn(ConnectNotice),
    ) -> Self {
        Self {
            settings,
            application,
            only_host: None,
            accepts_standby: false,
            timeout: settings.connect_timeout,
            notify,
        }
    }

    /// Connects to the first server that `start` accepts. The connect timeout covers `start`.
    pub fn connect<T>(
        self,
        mut start: impl FnMut(Connection, Option<Moment>) -> Result<T, DbError>,
    ) -> Result<T, DbError> {
        let settings = self.settings;
        let (mut complaints, mut standby) = (Vec::new(), None);
        let mut last = DbErrorKind::Unreachable.because("");
        'hosts: for (index, host) in settings.hosts.iter().enumerate() {
            if self.only_host.is_some_and(|only| only != index) {
                continue;
            }
            if host.socket_directory().is_none() {
                settings.tls.warm_up();
            }
            let addresses = addresses(host).unwrap_or_else(|error| {
                let limit = if sys::IS_STATIC { STATIC_LOOKUP } else { "" };
                complaints.push(format!("{host}: {error}{limit}"));
                vec![]
            });
            for address in addresses {
                let mut deadline = self.timeout.map(Moment::after);
                let connection = log_in(self, index, address, deadline);
                if settings.password_command.is_some() {
                    // The command has a deadline of its own.
                    deadline = self.timeout.map(Moment::after);
                }
                match connection.and_then(|connection| start(connection, deadline)) {
                    Ok(started) => return Ok(started),
                    Err(error) => {
                        complaints.push(format!("{host}: {error}"));
                        standby = standby.or(error.text.contains(STANDBY).then_some(index));
                        last = error;
                    }
                }
                if last.kind != DbErrorKind::Unreachable {
                    break 'hosts;
                }
            }
        }
        complaints.dedup();
        last.standby = standby;
        let advice = host_advice(&last, &complaints, settings.hosts.len());
        Err(last.reworded(if settings.may_have_spilled {
            format!("cannot use the database that the connection URI names; {SPILL_ADVICE}")
        } else {
            format!(
                "cannot use database {} at {}{advice}",
                settings.dbname,
                complaints.join("; at ")
            )
        }))
    }
}

/// It is given once, however many hosts have failed.
fn host_advice(last: &DbError, complaints: &[String], hosts: usize) -> &'static str {
    let any_says = |words| complaints.iter().any(|it| it.contains(words));
    if last.kind != DbErrorKind::Unreachable || any_says("target_session_attrs") {
        ""
    } else if any_says(STANDBY) && hosts == 1 {
        LIST_THE_PRIMARY
    } else if any_says(STANDBY) {
        "; none is the primary"
    } else if any_says("timed out") {
        WAIT_FOR_IT
    } else if any_says("(os error") {
        CHECK_THE_HOST
    } else {
        ""
    }
}

fn addresses(host: &Host) -> std::io::Result<Vec<Address>> {
    Ok(match (host.socket_directory(), host.address) {
        (Some(directory), _) => vec![Address::Unix(host.socket_in(&directory))],
        (None, Some(address)) => vec![Address::Tcp(SocketAddr::new(address, host.port))],
        (None, None) => {
            let addresses = (host.name.as_str(), host.port).to_socket_addrs()?;
            addresses.map(Address::Tcp).collect()
        }
    })
}

fn log_in(
    dial: Dial<'_>,
    host_index: usize,
    address: Address,
    deadline: Option<Moment>,
) -> Result<Connection, DbError> {
    let Dial {
        settings,
        application,
        notify,
        ..
    } = dial;
    let host = &settings.hosts[host_index];
    let mut config = Config::new();
    config
        .user(&settings.user)
        .dbname(&settings.dbname)
        .port(host.port);
    config
        .application_name(application)
        .channel_binding(settings.channel_binding);
    match &address {
        Address::Unix(file) => config.host_path(file.parent().expect("it is in a directory")),
        Address::Tcp(address) => config.host(&address.ip().to_string()),
    };
    if let Some(options) = &settings.options {
        config.options(options);
    }
    let password = password(settings, host, notify);
    if let Some(password) = &password {
        config.password(password);
    }
    let (first, second) = match (&address, settings.tls.mode) {
        (Address::Unix(_), _) | (_, TlsMode::Disable) => (SslMode::Disable, None),
        (_, TlsMode::Allow) => (SslMode::Disable, Some(SslMode::Require)),
        (_, TlsMode::Prefer) => (SslMode::Prefer, Some(SslMode::Disable)),
        _ => (SslMode::Require, None),
    };
    if settings.tls.direct {
        config.ssl_negotiation(SslNegotiation::Direct);
    }

    config.ssl_mode(first);

    let mut endpoint = Endpoint {
        config,
        address,
        password_command: settings.password_command.clone(),
        host_index,
        handshake: Handshake {
            tls: settings.tls.clone(),
            host: host.name.clone(),
            begun: Arc::default(),
        },
        peer: settings.requirepeer.clone(),
        location: format!("{}@{host}", settings.dbname),
    };
    let opened = endpoint.open(deadline).or_else(|refusal| {
        let (mode, other_way) = match (second, refusal.kind) {
            (_, DbErrorKind::Settings) => return Err(refusal),
            // It would be no different the other way, and a full server needs no more attempts.
            _ if refusal.is(&SqlState::TOO_MANY_CONNECTIONS) => return Err(refusal),
            (Some(mode @ SslMode::Disable), _) if endpoint.handshake.begun.load(Relaxed) => {
                (mode, "without")
            }
            (Some(mode @ SslMode::Require), DbErrorKind::Refused | DbErrorKind::Declined) => {
                (mode, "with")
            }
            _ => return Err(refusal),
        };
        endpoint.config.ssl_mode(mode);
        endpoint.open(deadline).map_err(|again| {
            if again.text == refusal.text {
                again
            } else {
                again.reworded(format_args!("{refusal}; and {other_way} TLS: {again}"))
            }
        })
    });
    let connection = opened.map_err(|error| advise(error, password.as_deref()))?;
    notify(ConnectNotice::Connected {
        location: endpoint.location,
    });
    Ok(connection)
}

fn password(settings: &Settings, host: &Host, notify: &dyn Fn(ConnectNotice)) -> Option<Vec<u8>> {
    if settings.password_command.is_some() {
        return None;
    }
    let on_unsafe = |file: &Path| notify(ConnectNotice::PasswordFileIgnored(file.to_owned()));
    let from_file = || {
        let (file, port) = (settings.passfile.as_ref()?, host.port.to_string());
        let look_up = |dbname: &String| {
            let names = host.passfile_names();
            names.iter().find_map(|name| {
                passfile::look_up(file, [name, &port, dbname, &settings.user], &on_unsafe)
            })
        };
        settings
            .job_dbname
            .iter()
            .chain([&settings.dbname])
            .find_map(look_up)
    };
    settings
        .password
        .clone()
        .map(String::into_bytes)
        .or_else(from_file)
}

fn advise(error: DbError, password: Option<&[u8]>) -> DbError {
    let advice = match password {
        None if error.text.contains("password missing") => {
            return DbErrorKind::Refused.because(
                "it asks for a password, and pglock never prompts; set PGPASSWORD, or add a line \
                 to ~/.pgpass with exactly this host, port, database and user, and no stray spaces",
            );
        }
        Some(password)
            if password.trim_ascii() != password && error.kind == DbErrorKind::Refused =>
        {
            "the password begins or ends with white space"
        }
        _ if error.is(&SqlState::INVALID_CATALOG_NAME) => {
            "to guard a database that may not exist, lock in another with --lock-db"
        }
        _ if error
            .text
            .contains(&format!("(os error {})", libc::EAFNOSUPPORT)) =>
        {
            "a sandbox may forbid this kind of socket, as RestrictAddressFamilies does"
        }
        _ => return error,
    };
    error.reworded(format_args!("{error}; {advice}"))
}

/// For a client that has been connected with these very settings.
pub fn without_host_advice(error: &DbError) -> DbError {
    let advice = [CHECK_THE_HOST, LIST_THE_PRIMARY, WAIT_FOR_IT];
    error.reworded(
        advice
            .iter()
            .find_map(|it| error.text.strip_suffix(it))
            .unwrap_or(&error.text),
    )
}
