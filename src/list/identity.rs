//! How a pglock appears in `pg_stat_activity`, and how `--list` reads that back.

use crate::key::spec::KeySpec;
use crate::text::{fit_host, without_password};

/// The server keeps this much of an application name, and only printable ASCII.
pub const MAX_NAME: usize = 63;
const MAX_PROGRAM_BESIDE_LONG_HOST: usize = 20;
/// A longer message could push the key's name out of what the server shows of a query.
const MAX_SHOWN_MESSAGE: usize = 256;
const DEFAULT_MESSAGE: &str = "pglock holds ";

#[derive(Clone, Copy)]
pub struct Identity<'a> {
    pub program: &'a str,
    pub host: &'a str,
    pub pid: u32,
    pub key_name: &'a str,
    pub mark: &'a str,
}

/// `pglock PROGRAM@HOST:PID NAME #MARK`, with the key's name if it can be made to fit. Every role
/// can read it. The mark tells apart two that are alike otherwise, such as PID 1 in two containers.
pub fn application(
    program: &str,
    host: &str,
    pid: u32,
    key: Option<&KeySpec>,
    mark: &str,
) -> String {
    let word = |text: &str, most: usize| -> String {
        let plain = |c: char| if c.is_ascii_graphic() { c } else { '_' };
        text.chars().map(plain).take(most).collect()
    };
    let room = MAX_NAME - format!("pglock @:{pid} #{mark}").len();
    // The key's name may shorten the program and the host, down to 8 characters each.
    let needed = program.chars().count().min(8) + host.chars().count().min(8);
    let key = key
        .and_then(|key| key.name.as_deref())
        .map(without_password)
        .filter(|key| {
            needed + 1 + key.len() <= room && key.chars().all(|c| c == ' ' || c.is_ascii_graphic())
        });
    let key = key.map(|key| format!(" {key}")).unwrap_or_default();
    let room = room - key.len();
    let share = MAX_PROGRAM_BESIDE_LONG_HOST.min(room / 2);
    let program = word(program, room.saturating_sub(host.len()).max(share));
    let host = fit_host(&word(host, usize::MAX), room - program.len(), '~');
    format!("pglock {program}@{host}:{pid}{key} #{mark}")
}

impl<'a> Identity<'a> {
    /// The name of the host may have lost its middle.
    pub fn is_on(&self, host: &str) -> bool {
        let (start, end) = self.host.split_once('~').unwrap_or((self.host, ""));
        host.starts_with(start) && host.ends_with(end)
    }

    pub fn parse(application: &'a str) -> Option<Self> {
        let (rest, end) = application.strip_prefix("pglock ")?.rsplit_once(" #")?;
        // PgBouncer can add the client's address.
        let mark = end.split(' ').next().filter(|mark| mark.len() == 6)?;
        let (who, key_name) = rest.split_once(' ').unwrap_or((rest, ""));
        let (program, address) = who.rsplit_once('@')?;
        let (host, pid) = address.rsplit_once(':')?;
        Some(Self {
            program,
            host,
            pid: pid.parse().ok()?,
            key_name,
            mark,
        })
    }
}

/// The statement of a heartbeat. If `-m` hides a key's name that `application` lacks too, the name
/// is a second column, or the first beside a long message.
pub fn keepalive(
    message: Option<&str>,
    keys: &[KeySpec],
    application: &str,
    literal: &dyn Fn(&str) -> String,
) -> String {
    let names: Vec<String> = keys
        .iter()
        .map(|key| without_password(&key.to_string()))
        .collect();
    let Some(message) = message else {
        return format!(
            "SELECT {}",
            literal(&format!("{DEFAULT_MESSAGE}{}", names.join(" and ")))
        );
    };
    let is_shown = Identity::parse(application).is_some_and(|who| !who.key_name.is_empty());
    let (short, message) = (message.len() <= MAX_SHOWN_MESSAGE, literal(message));
    match literal(&names[0]) {
        _ if is_shown || keys[0].name.is_none() => format!("SELECT {message}"),
        name if short => format!("SELECT {message}, {name}"),
        name => format!("SELECT {name} AS key, {message}"),
    }
}

/// The message and the key's name in a [`keepalive`], which the server may have cut short.
pub fn parse_keepalive(query: &str) -> Option<(String, String)> {
    let (first, rest) = read_literal(query.strip_prefix("SELECT ")?)?;
    let after = |separator| Some(read_literal(rest.strip_prefix(separator)?)?.0);
    Some(match after(" AS key, ") {
        Some(message) => (message, first),
        None => (first, after(", ").unwrap_or_default()),
    })
}

fn read_literal(text: &str) -> Option<(String, &str)> {
    let mut rest = text.strip_prefix('\'').or(text.strip_prefix("E'"))?.chars();
    let mut value = String::new();
    while let Some(character) = rest.next() {
        if character == '\'' && !rest.as_str().starts_with('\'') {
            break;
        }
        if matches!(character, '\'' | '\\') {
            rest.next();
        }
        value.push(character);
    }
    Some((value, rest.as_str()))
}

/// What may be key names in a default message.
pub fn names_in(message: &str) -> impl Iterator<Item = &str> {
    let keys = message.strip_prefix(DEFAULT_MESSAGE).unwrap_or_default();
    keys.split(" and ").chain([keys])
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::text::sql_literal;

    #[test]
    fn any_name_fits_and_any_message_and_key_read_back() {
        let mut random = fastrand::Rng::with_seed(10);
        let alphabet: Vec<char> = "a'\\ @:,é\n".chars().collect();
        for _ in 0..5000 {
            let [program, host, key, message] = [80, 80, 80, 300].map(|most| -> String {
                (0..random.usize(..most))
                    .map(|_| alphabet[random.usize(..alphabet.len())])
                    .collect()
            });
            let (pid, key) = (random.u32(..), KeySpec::parse(&format!("k{key}")).unwrap());
            let name = application(&program, &host, pid, Some(&key), "0a1b2c");
            assert!(name.len() <= MAX_NAME && name.bytes().all(|byte| (32..127).contains(&byte)));
            let identity = Identity::parse(&name).unwrap();
            assert_eq!((identity.pid, identity.mark), (pid, "0a1b2c"));
            let with_address = format!("{name} - 127.0.0.1:5");
            assert_eq!(Identity::parse(&with_address).unwrap().mark, "0a1b2c");
            let query = keepalive(
                Some(&message),
                std::slice::from_ref(&key),
                &name,
                &sql_literal,
            );
            let (read, appended) = parse_keepalive(&query).unwrap();
            assert_eq!(read, message);
            assert_eq!(
                appended + identity.key_name,
                without_password(&key.to_string())
            );
        }
    }
}
