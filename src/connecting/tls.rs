//! What libpq's `ssl*` parameters mean, in OpenSSL's terms.

use std::net::IpAddr;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::Once;
use std::{env, fs};

use anyhow::{Context, Result, anyhow, bail, ensure};
use openssl::error::ErrorStack;
use openssl::pkey::PKey;
use openssl::ssl::{
    Ssl, SslContext, SslContextBuilder, SslFiletype, SslMethod, SslVerifyMode, SslVersion,
};
use openssl::x509::store::X509Lookup;
use openssl::x509::verify::X509VerifyFlags;

use super::parameters::Parameters;
use crate::sys;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd)]
pub enum TlsMode {
    Disable,
    Allow,
    Prefer,
    Require,
    VerifyCa,
    VerifyFull,
}

/// From the weakest to the strictest. `no-verify` is node-postgres's, and the rest are libpq's.
pub const SSL_MODES: [(&str, TlsMode); 7] = [
    ("disable", TlsMode::Disable),
    ("allow", TlsMode::Allow),
    ("prefer", TlsMode::Prefer),
    ("no-verify", TlsMode::Require),
    ("require", TlsMode::Require),
    ("verify-ca", TlsMode::VerifyCa),
    ("verify-full", TlsMode::VerifyFull),
];

#[derive(Clone)]
pub struct Tls {
    pub mode: TlsMode,
    pub direct: bool,
    oldest: SslVersion,
    newest: Option<SslVersion>,
    given: Parameters,
}

impl Tls {
    pub fn new(given: &Parameters) -> Result<Self> {
        let versions = [
            ("TLSv1", SslVersion::TLS1),
            ("TLSv1.1", SslVersion::TLS1_1),
            ("TLSv1.2", SslVersion::TLS1_2),
            ("TLSv1.3", SslVersion::TLS1_3),
        ];
        let system_roots = given.word("sslrootcert") == Some("system");
        let mode = match given.choice("sslmode", &SSL_MODES)? {
            Some(mode) => mode,
            None if system_roots => TlsMode::VerifyFull,
            None if given.word("requiressl") == Some("1") => TlsMode::Require,
            None => TlsMode::Prefer,
        };
        ensure!(
            !system_roots || mode == TlsMode::VerifyFull,
            "sslrootcert=system needs sslmode=verify-full: public authorities sign for anyone"
        );
        let direct = given.choice("sslnegotiation", &[("postgres", false), ("direct", true)])?;
        let direct = direct.unwrap_or(false);
        ensure!(
            !direct || mode >= TlsMode::Require,
            "sslnegotiation=direct needs sslmode=require"
        );
        Ok(Self {
            mode,
            direct,
            oldest: (given.choice("ssl_min_protocol_version", &versions)?)
                .unwrap_or(SslVersion::TLS1_2),
            newest: given.choice("ssl_max_protocol_version", &versions)?,
            given: given.clone(),
        })
    }

    /// OpenSSL takes 2 ms to make its first context, and can do so while the server starts a
    /// backend. That saves a twentieth of the baseline in `scripts/bench tls`.
    pub fn warm_up(&self) {
        static BEGUN: Once = Once::new();
        if self.mode >= TlsMode::Prefer {
            BEGUN.call_once(|| {
                let _ = sys::spawn_thread("tls", || drop(empty_context()));
            });
        }
    }

    /// Prepares one handshake with `host`, which is empty when only an address was given.
    pub fn prepare(&self, host: &str) -> Result<Ssl> {
        ensure!(
            self.mode != TlsMode::VerifyFull || !host.is_empty(),
            "sslmode=verify-full needs a host name to check; give host beside hostaddr"
        );
        // Each connection reads the files again, in case they have been renewed.
        let context = self.context()?;
        let mut ssl = Ssl::new(&context)?;
        let is_name = !host.is_empty() && host.parse::<IpAddr>().is_err();
        if is_name && self.given.word("sslsni") != Some("0") {
            ssl.set_hostname(host)?;
        }
        Ok(ssl)
    }

    fn context(&self) -> Result<SslContext> {
        let mut context = empty_context()?;
        context.set_min_proto_version(Some(self.oldest))?;
        context.set_max_proto_version(self.newest)?;
        context.set_alpn_protos(b"\x0apostgresql")?;
        // Until 18 the server takes only P-256, and a first offer of anything else costs a round
        // trip. An older OpenSSL that cannot read the list keeps its own.
        let _ = context.set_groups_list("P-256:?X25519MLKEM768:X25519:P-384:P-521:X448");
        if self.trust_roots(&mut context)? {
            context.set_verify(SslVerifyMode::PEER);
            self.load_revocations(&mut context)?;
        } else if self
            .given
            .text("sslcrl")
            .or(self.given.text("sslcrldir"))
            .is_some()
        {
            bail!("a revocation list is checked only beside a root certificate; set sslrootcert");
        }
        if self.given.word("sslcertmode") != Some("disable") {
            self.offer_certificate(&mut context)?;
        }
        Ok(context.build())
    }

    /// The file that a parameter names, or its default if that exists.
    fn file(&self, parameter: &str, default: &str) -> Option<PathBuf> {
        let default = || Some(env::home_dir()?.join(".postgresql").join(default));
        let named = self.given.text(parameter).map(PathBuf::from);
        named.or_else(|| default().filter(|file| file.exists()))
    }

    /// As in libpq, a root certificate is enforced in every mode once there is one.
    fn trust_roots(&self, context: &mut SslContextBuilder) -> Result<bool> {
        if self.given.word("sslrootcert") == Some("system") {
            let mut system = openssl_probe::probe();
            let mut bundles = sys::ROOT_BUNDLES.iter().map(PathBuf::from);
            system.cert_file = system
                .cert_file
                .or_else(|| bundles.find(|file| file.exists()));
            // As for OpenSSL, the variable is a list, in which a missing directory is no error.
            let listed = env::var_os("SSL_CERT_DIR").unwrap_or_default();
            system
                .cert_dir
                .extend(env::split_paths(&listed).filter(|directory| directory.is_dir()));
            if let Some(bundle) = &system.cert_file {
                load("the system's root certificates", bundle, |file| {
                    context.set_ca_file(file)
                })?;
            }
            for directory in &system.cert_dir {
                load("the system's root certificates", directory, |path| {
                    add_directory(context, path)
                })?;
            }
        } else if let Some(roots) = self.file("sslrootcert", "root.crt") {
            load("sslrootcert", &roots, |file| context.set_ca_file(file))?;
        } else {
            ensure!(
                self.mode < TlsMode::VerifyCa,
                "there is no root certificate to verify the server with; \
                 put it in ~/.postgresql/root.crt, or set sslrootcert to a file or to 'system'"
            );
            return Ok(false);
        }
        Ok(true)
    }

    fn load_revocations(&self, context: &mut SslContextBuilder) -> Result<()> {
        let directory = self.given.text("sslcrldir").map(Path::new);
        let list = match directory {
            Some(_) => self.given.text("sslcrl").map(PathBuf::from),
            None => self.file("sslcrl", "root.crl"),
        };
        if let Some(list) = &list {
            load("sslcrl", list, |file| context.set_ca_file(file))?;
        }
        if let Some(directory) = directory {
            load("sslcrldir", directory, |path| add_directory(context, path))?;
        }
        if list.is_some() || directory.is_some() {
            let whole_chain = X509VerifyFlags::CRL_CHECK | X509VerifyFlags::CRL_CHECK_ALL;
            context.cert_store_mut().set_flags(whole_chain)?;
        }
        Ok(())
    }

    /// With no certificate, it is for the server to say whether it needs one.
    fn offer_certificate(&self, context: &mut SslContextBuilder) -> Result<()> {
        let Some(certificate) = self
            .file("sslcert", "postgresql.crt")
            .filter(|file| file.exists())
        else {
            return Ok(());
        };
        load("sslcert", &certificate, |file| {
            context.set_certificate_chain_file(file)
        })?;
        let key = self
            .file("sslkey", "postgresql.key")
            .context(
                "sslcert is the client's certificate, and needs an sslkey; if it is the server's, as for \
                 Prisma, give pglock a URL of its own with -d, and call it sslrootcert there",
            )?;
        let about_key = || format!("cannot use sslkey {}", key.display());
        let metadata = fs::metadata(&key).with_context(about_key)?;
        // Root may lend its key to a group.
        let forbidden = if metadata.uid() == 0 { 0o037 } else { 0o077 };
        ensure!(
            metadata.mode() & forbidden == 0,
            "{}: others can use it; chmod 600 it",
            about_key()
        );
        let bytes = fs::read(&key).with_context(about_key)?;
        // With a passphrase given, even an empty one, OpenSSL never prompts.
        let passphrase = self
            .given
            .text("sslpassword")
            .unwrap_or_default()
            .as_bytes();
        PKey::private_key_from_pem_passphrase(&bytes, passphrase)
            .or_else(|_| PKey::private_key_from_der(&bytes))
            .and_then(|key| context.set_private_key(&key))
            .and_then(|()| context.check_private_key())
            .map_err(|_| {
                anyhow!(
                    "{}: it is not sslcert's key, or sslpassword is wrong",
                    about_key()
                )
            })
    }
}

/// `SslConnector` would load the system's bundle, slowly, and trust it beside `sslrootcert`.
fn empty_context() -> Result<SslContextBuilder, ErrorStack> {
    sys::start_tls();
    SslContextBuilder::new(SslMethod::tls_client())
}

fn load(what: &str, path: &Path, how: impl FnOnce(&str) -> Result<(), ErrorStack>) -> Result<()> {
    let about = || format!("cannot use {what} {}", path.display());
    fs::metadata(path).with_context(about)?;
    how(path.to_str().with_context(about)?)
        .map_err(|stack| anyhow!("{}: {}", about(), reason(&stack)))
}

fn add_directory(context: &mut SslContextBuilder, path: &str) -> Result<(), ErrorStack> {
    context
        .cert_store_mut()
        .add_lookup(X509Lookup::hash_dir())?
        .add_dir(path, SslFiletype::PEM)
}

/// OpenSSL's complaint, without its source locations.
pub fn reason(stack: &ErrorStack) -> &'static str {
    stack
        .errors()
        .iter()
        .find_map(|error| error.reason())
        .unwrap_or("it is unreadable")
}

/// Why a TLS stream failed.
pub fn explain(error: &openssl::ssl::Error) -> String {
    match error.ssl_error().map(reason) {
        Some(reason) if !reason.contains("eof") => format!("TLS failed: {reason}"),
        _ => error
            .io_error()
            .map_or("connection closed".into(), ToString::to_string),
    }
}
