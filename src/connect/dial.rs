//! Trying each host, each of its addresses, and with or without TLS, in libpq's order.

use std::net::{IpAddr, ToSocketAddrs};
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use postgres::Config;
use postgres::config::{SslMode, SslNegotiation};

use super::settings::{Host, Settings};
use super::syntax::SPILL_ADVICE;
use super::tls::Mode;
use super::tls_stream::Handshake;
use super::{Fault, Link, Login, Trouble, passfile};
use crate::clock::Moment;
use crate::say;

enum Route {
    Unix(PathBuf),
    Tcp(IpAddr),
}

/// Connects to the first server that `greet` accepts. The connect timeout covers the greeting.
pub fn dial<T>(
    settings: &Settings,
    application: &str,
    mut greet: impl FnMut(Link, Option<Moment>) -> Result<T, Trouble>,
) -> Result<T, Trouble> {
    let mut complaints = Vec::new();
    let mut fault = Fault::Unreachable;
    'hosts: for host in &settings.hosts {
        if host.socket_directory().is_none() {
            settings.tls.warm_up();
        }
        let routes = routes(host).unwrap_or_else(|error| {
            complaints.push(format!("{host}: {error}"));
            vec![]
        });
        for route in routes {
            let deadline = settings.connect_timeout.map(Moment::after);
            let link = log_in(settings, application, host, &route, deadline);
            match link.and_then(|link| greet(link, deadline)) {
                Ok(greeted) => return Ok(greeted),
                Err(trouble) => {
                    complaints.push(format!("{host}: {trouble}"));
                    fault = trouble.fault;
                }
            }
            if fault != Fault::Unreachable {
                break 'hosts;
            }
        }
    }
    complaints.dedup();
    Err(fault.because(if settings.may_have_spilled {
        format!("cannot use the database that the connection URI names; {SPILL_ADVICE}")
    } else {
        format!("cannot use database {} at {}", settings.dbname, complaints.join("; at "))
    }))
}

fn routes(host: &Host) -> std::io::Result<Vec<Route>> {
    Ok(match (host.socket_directory(), host.address) {
        (Some(directory), _) => vec![Route::Unix(directory)],
        (None, Some(address)) => vec![Route::Tcp(address)],
        (None, None) => {
            let addresses = (host.name.as_str(), host.port).to_socket_addrs()?;
            addresses.map(|address| Route::Tcp(address.ip())).collect()
        }
    })
}

fn log_in(
    settings: &Settings,
    application: &str,
    host: &Host,
    route: &Route,
    deadline: Option<Moment>,
) -> Result<Link, Trouble> {
    let mut config = Config::new();
    config.user(&settings.user).dbname(&settings.dbname).port(host.port);
    config.application_name(application).channel_binding(settings.channel_binding);
    // Only a wait inside the server's own queue is ever quiet for this long.
    config.keepalives_idle(Duration::from_secs(120));
    match route {
        Route::Unix(directory) => config.host_path(directory),
        Route::Tcp(address) => config.host(&address.to_string()),
    };
    if let Some(options) = &settings.options {
        config.options(options);
    }
    if let Some(timeout) = settings.connect_timeout {
        config.connect_timeout(timeout);
    }
    let password = password(settings, host);
    if let Some(password) = &password {
        config.password(password);
    }
    let (first, second) = match (route, settings.tls.mode) {
        (Route::Unix(_), _) | (_, Mode::Disable) => (SslMode::Disable, None),
        (_, Mode::Allow) => (SslMode::Disable, Some(SslMode::Require)),
        (_, Mode::Prefer) => (SslMode::Prefer, Some(SslMode::Disable)),
        _ => (SslMode::Require, None),
    };
    if settings.tls.direct {
        config.ssl_negotiation(SslNegotiation::Direct);
    }

    config.ssl_mode(first);

    let mut login = Login {
        config,
        handshake: Handshake {
            tls: settings.tls.clone(),
            host: host.name.clone(),
            begun: Arc::default(),
        },
        peer: settings.requirepeer.clone().filter(|_| matches!(route, Route::Unix(_))),
        place: format!("{}@{host}", settings.dbname),
    };
    let opened = login.open(deadline).or_else(|refusal| {
        let (mode, other_way) = match (second, refusal.fault) {
            (_, Fault::Settings) => return Err(refusal),
            (Some(mode @ SslMode::Disable), _) if login.handshake.begun.load(Relaxed) => {
                (mode, "without")
            }
            (Some(mode @ SslMode::Require), Fault::Refused | Fault::Declined) => (mode, "with"),
            _ => return Err(refusal),
        };
        login.config.ssl_mode(mode);
        login.open(deadline).map_err(|again| match again.text == refusal.text {
            true => again,
            false => again.fault.because(format_args!("{refusal}; and {other_way} TLS: {again}")),
        })
    });
    let link = opened.map_err(|trouble| advise(trouble, password.as_deref()))?;
    say::step(format_args!("connected to {}", login.place));
    Ok(link)
}

fn password(settings: &Settings, host: &Host) -> Option<Vec<u8>> {
    let from_file = || {
        let (file, port) = (settings.passfile.as_ref()?, host.port.to_string());
        let look_up =
            |name| passfile::look_up(file, [name, &port, &settings.dbname, &settings.user]);
        host.passfile_names().iter().map(String::as_str).find_map(look_up)
    };
    settings.password.clone().map(String::into_bytes).or_else(from_file)
}

fn advise(trouble: Trouble, password: Option<&[u8]>) -> Trouble {
    let advice = match password {
        None if trouble.text.contains("password missing") => {
            return Fault::Refused.because(
                "it asks for a password, and pglock never prompts; set PGPASSWORD, or add a line \
                 to ~/.pgpass with exactly this host, port, database and user, and no stray spaces",
            );
        }
        Some(password) if password.trim_ascii() != password && trouble.fault == Fault::Refused => {
            "the password begins or ends with white space"
        }
        _ if trouble.text.contains("(os error") => {
            "check the host and port, and that the server is up"
        }
        _ => return trouble,
    };
    trouble.fault.because(format_args!("{trouble}; {advice}"))
}
