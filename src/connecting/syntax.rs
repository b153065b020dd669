//! The three things that psql's `-d` can be: a URI, keywords, or a database's name.
//!
//! A badly escaped password spills into the parts around it, so errors quote no value.

use anyhow::{Context, Result, bail, ensure};
use percent_encoding::percent_decode_str;

use super::parameters::{self, Parameters};
use super::tls::SSL_MODES;

#[derive(Default)]
pub struct Parsed {
    pub parameters: Parameters,
    /// The host or database could be a piece of the password, and must not be shown.
    pub may_have_spilled: bool,
}

/// What libpq, Django, Rails, Doctrine, Ecto, Tortoise, golang-migrate and Java call PostgreSQL.
const SCHEMES: &[&str] = &[
    "asyncpg",
    "ecto",
    "jdbc:postgresql",
    "pdo-pgsql",
    "pdo_pgsql",
    "pg",
    "pgsql",
    "pgx",
    "pgx4",
    "pgx5",
    "postgis",
    "postgres",
    "postgresql",
    "psql",
    "psycopg",
    "r2dbc:postgresql",
    "timescale",
    "timescalegis",
];

pub const SPILL_ADVICE: &str = "if its password has an @ or a /, write them as %40 and %2F";

pub fn parse(text: &str) -> Result<Parsed> {
    if let Some(rest) = after_scheme(text) {
        return uri(rest).context("bad connection URI");
    }
    let before_values = text.split('=').next().unwrap_or_default();
    ensure!(
        !before_values.contains("://"),
        "a connection URI must start with postgresql://"
    );
    let mut parsed = Parsed::default();
    if text.contains('=') {
        parsed.parameters = keywords(text).context("bad connection string")?;
    } else if !text.is_empty() {
        refuse_broken_uri(text)?;
        parsed.parameters.set("dbname", text);
    }
    Ok(parsed)
}

/// The server would quote such a name in its answer and in its log, password and all.
pub fn refuse_broken_uri(dbname: &str) -> Result<()> {
    ensure!(
        !dbname
            .split_once(':')
            .is_some_and(|(_, rest)| rest.contains('@')),
        "the database's name looks like a connection URI, which only -d and DATABASE_URL take, \
         and which must start with postgresql://"
    );
    Ok(())
}

/// What follows the `://` of a PostgreSQL URL. Its scheme may name a driver after a `+`.
pub fn after_scheme(text: &str) -> Option<&str> {
    let (scheme, rest) = text.trim().split_once("://")?;
    let scheme = scheme.split('+').next()?;
    SCHEMES
        .iter()
        .any(|known| known.eq_ignore_ascii_case(scheme))
        .then_some(rest)
}

fn uri(text: &str) -> Result<Parsed> {
    let mut parameters = Parameters::default();
    let (credentials, rest) = match text.split_once('@') {
        Some((credentials, rest)) if !credentials.contains('/') => (credentials, rest),
        _ => ("", text),
    };
    let (user, password) = credentials.split_once(':').unwrap_or((credentials, ""));
    let (location, query) = rest.split_once('?').unwrap_or((rest, ""));
    let (addresses, dbname) = location.split_once('/').unwrap_or((location, ""));
    ensure!(
        !addresses.contains('@'),
        "it has a second @; {SPILL_ADVICE}"
    );
    let addresses: Vec<_> = addresses.split(',').map(address).collect::<Result<_>>()?;
    let (hosts, ports): (Vec<&str>, Vec<&str>) = addresses.into_iter().unzip();
    for (name, value) in [
        ("user", user),
        ("password", password),
        ("host", &hosts.join(",")),
        ("port", &ports.join(",")),
        ("dbname", dbname),
    ] {
        if !value.is_empty() {
            parameters.set(name, decode(value, name)?);
        }
    }

    let mut may_have_spilled = location.contains('@');
    let mut ssl = None;
    let mut may_quote = !rest.contains('@');
    for pair in query.split('&').filter(|pair| !pair.is_empty()) {
        let (name, value) = pair
            .split_once('=')
            .context("a parameter after the ? has no =")?;
        let name = decode(name, "parameter")?;
        // The URL belongs to the application, whose driver has parameters of its own.
        if parameters::known(&name).is_none() && !parameters::may_be_critical(&name) {
            may_have_spilled |= pair.contains('@');
            continue;
        }
        ensure!(
            !value.contains('='),
            "a parameter has a second =; write it as %3D"
        );
        let value = decode(value, "parameter")?;
        match (name.as_str(), value.as_str()) {
            // JDBC and node-postgres write the first, and asyncpg any of libpq's modes.
            ("ssl", "true" | "1") => ssl = Some("require".to_owned()),
            ("ssl", "false" | "0") => ssl = Some("disable".to_owned()),
            ("ssl", _) => ssl = Some(value),

            (name, _) => store(&mut parameters, name, value, &mut may_quote)?,
        }
    }
    let modes = [parameters.word("sslmode"), ssl.as_deref()]
        .into_iter()
        .flatten();
    // Where the two differ the stricter counts, and a word that is no mode is refused later.
    let strictness = |mode: &&str| {
        SSL_MODES
            .iter()
            .position(|(word, _)| word.eq_ignore_ascii_case(mode))
    };
    if let Some(mode) = modes
        .max_by_key(|mode| strictness(mode).unwrap_or(usize::MAX))
        .map(str::to_owned)
    {
        parameters.set("sslmode", mode);
    }
    Ok(Parsed {
        parameters,
        may_have_spilled,
    })
}

fn address(text: &str) -> Result<(&str, &str)> {
    let Some(bracketed) = text.strip_prefix('[') else {
        return Ok(text.split_once(':').unwrap_or((text, "")));
    };
    let (host, rest) = bracketed
        .split_once(']')
        .context("an IPv6 address lacks its ]")?;
    ensure!(!host.is_empty(), "an IPv6 address is empty");
    ensure!(
        rest.is_empty() || rest.starts_with(':'),
        "only :PORT may follow an IPv6 address"
    );
    Ok((host, rest.strip_prefix(':').unwrap_or_default()))
}

fn decode(text: &str, part: &str) -> Result<String> {
    let is_escape = |after: &str| after.bytes().take(2).filter(u8::is_ascii_hexdigit).count() == 2;
    ensure!(
        text.split('%').skip(1).all(is_escape),
        "its {part} has a % without two hex digits; write a literal % as %25"
    );
    match percent_decode_str(text).decode_utf8() {
        Ok(decoded) if !decoded.contains('\0') => Ok(decoded.into_owned()),
        _ => bail!("its {part} does not decode to UTF-8 text"),
    }
}

fn keywords(text: &str) -> Result<Parameters> {
    let mut parameters = Parameters::default();
    let mut may_quote = true;
    let mut rest = text.trim_ascii_start();
    while !rest.is_empty() {
        let (name, after) = rest
            .split_once('=')
            .map(|(name, after)| (name.trim_ascii_end(), after))
            .filter(|(name, _)| !name.contains(|c: char| c.is_ascii_whitespace()))
            .context("a word has no =; put single quotes around a value with spaces")?;
        let (value, after) = keyword_value(after.trim_ascii_start())?;
        store(&mut parameters, name, value, &mut may_quote)?;
        rest = after.trim_ascii_start();
    }
    Ok(parameters)
}

/// Takes one value off the front of `text`.
fn keyword_value(text: &str) -> Result<(String, &str)> {
    let quoted = text.starts_with('\'');
    let mut characters = text[usize::from(quoted)..].chars();
    let mut value = String::new();
    loop {
        match characters.next() {
            None if quoted => bail!("a single quote is not closed"),
            None => break,
            Some('\\') => value.extend(characters.next()),
            Some('\'') if quoted => break,
            Some(space) if space.is_ascii_whitespace() && !quoted => break,
            Some(character) => value.push(character),
        }
    }
    Ok((value, characters.as_str()))
}

/// An unknown name right after a password may be the rest of that password.
fn store(into: &mut Parameters, name: &str, value: String, may_quote: &mut bool) -> Result<()> {
    match parameters::known(name) {
        Some("requiressl") if value.starts_with('1') => into.set("sslmode", "require"),
        Some(known) => into.set(known, value),
        None if name == "sslaccept" => bail!(
            "pglock does not know Prisma's sslaccept; give pglock a URL of its own with -d, and in that \
             write sslmode=verify-full for strict, or sslmode=require, and sslrootcert for Prisma's sslcert"
        ),
        None if *may_quote => {
            bail!("pglock does not know the parameter '{name}'; correct it or remove it")
        }
        None => bail!("it has an unknown parameter, not shown in case it is part of the password"),
    }
    *may_quote &= !name.ends_with("password");
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn fields(text: &str) -> String {
        let parameters = parse(text).unwrap().parameters;
        ["user", "password", "host", "port", "dbname"]
            .map(|name| parameters.text(name).unwrap_or("-").to_owned())
            .join(" | ")
    }

    #[test]
    fn forms() {
        for (text, expected) in [
            ("app", "- | - | - | - | app"),
            ("postgres://", "- | - | - | - | -"),
            (
                " postgresql+psycopg://u@h/d?schema=x\r\n",
                "u | - | h | - | d",
            ),
            (
                "postgres://u:a#?+$:%40@[::1]:1,h2/d",
                "u | a#?+$:@ | ::1,h2 | 1, | d",
            ),
            (
                "postgres://%2Ftmp/d?application_name=a@b",
                "- | - | /tmp | - | d",
            ),
            ("postgres://h/d?host=x&host=y&port=2&", "- | - | y | 2 | d"),
            (
                r#"user = u password='a \'b' dbname="d" "#,
                r#"u | a 'b | - | - | "d""#,
            ),
            (
                r"password=a\ b://c port=1 port=2",
                "- | a b://c | - | 2 | -",
            ),
        ] {
            assert_eq!(fields(text), expected, "{text}");
        }
    }

    #[test]
    fn no_text_panics_and_no_error_quotes_the_password() {
        let mut random = fastrand::Rng::with_seed(7);
        let parts: Vec<&str> = "zq|zq|@|/|:|?|&|=|%|%0|%ff|,|[|]|'|\\| |é|1|host"
            .split('|')
            .collect();
        let frames = [
            ("postgres://u:", "@h:1/d?sslmode=require"),
            ("postgres://h/d?password=", "&user=u"),
            ("mysql://u:", "@h/d"),
            ("host=h password=", " user=u"),
            ("password='", "'"),
        ];
        let mut errors = 0;
        for _ in 0..50_000 {
            let password: String = (0..random.usize(1..8))
                .map(|_| parts[random.usize(..parts.len())])
                .collect();
            let (before, after) = frames[random.usize(..frames.len())];
            if let Err(error) = parse(&format!("{before}{password}{after}")) {
                errors += 1;
                assert!(
                    !format!("{error:#}").contains("zq"),
                    "{before}{password}{after}"
                );
            }
        }
        assert!(errors > 10_000);
    }
}
