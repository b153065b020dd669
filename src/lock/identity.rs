//! How a pglock appears in `pg_stat_activity`, and how `--list` reads that back.

use crate::key::Spec;
use crate::text::without_password;

/// The server keeps this much of an application name, and only printable ASCII.
const LONGEST: usize = 63;
const DEFAULT_MESSAGE: &str = "pglock holds ";

pub struct Identity<'a> {
    pub program: &'a str,
    pub host: &'a str,
    pub pid: u32,
    pub key_name: &'a str,
}

/// `pglock PROGRAM@HOST:PID`, and the key's name if it fits. Every role can read it.
pub fn application(program: &str, pid: u32, key: Option<&Spec>) -> String {
    let word = |text: &str, most: usize| -> String {
        let plain = |c: char| if c.is_ascii_graphic() { c } else { '_' };
        text.chars().map(plain).take(most).collect()
    };
    let host = nix::unistd::gethostname().unwrap_or_default();
    let host = host.to_string_lossy();
    let room = LONGEST - format!("pglock @:{pid}").len();
    let program = word(program, room.saturating_sub(host.len()).max(20));
    let mut name = format!("pglock {program}@{}:{pid}", word(&host, room - program.len()));
    if let Some(key) = key.and_then(|key| key.name.as_deref()).map(without_password)
        && name.len() + 1 + key.len() <= LONGEST
        && key.chars().all(|c| c == ' ' || c.is_ascii_graphic())
    {
        name = format!("{name} {key}");
    }
    name
}

impl<'a> Identity<'a> {
    pub fn parse(application: &'a str) -> Option<Self> {
        let rest = application.strip_prefix("pglock ")?;
        let (who, key_name) = rest.split_once(' ').unwrap_or((rest, ""));
        let (program, place) = who.rsplit_once('@')?;
        let (host, pid) = place.rsplit_once(':')?;
        Some(Self { program, host, pid: pid.parse().ok()?, key_name })
    }
}

pub fn default_message(keys: &[Spec]) -> String {
    let keys: Vec<String> = keys.iter().map(|key| without_password(&key.to_string())).collect();
    format!("{DEFAULT_MESSAGE}{}", keys.join(" and "))
}

/// What may be key names in a default message.
pub fn names_in(message: &str) -> impl Iterator<Item = &str> {
    let keys = message.strip_prefix(DEFAULT_MESSAGE).unwrap_or_default();
    keys.split(" and ").chain([keys])
}

/// The message in a keepalive's `SELECT 'message'`, which the server may have cut short.
pub fn message_in(query: &str) -> Option<String> {
    let literal = query.strip_prefix("SELECT '").or(query.strip_prefix("SELECT E'"))?;
    let message = literal.strip_suffix('\'').unwrap_or(literal);
    Some(message.replace("''", "'").replace(r"\\", r"\"))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::lock::sql;

    #[test]
    fn any_name_fits_and_any_message_reads_back() {
        let mut random = fastrand::Rng::with_seed(10);
        let alphabet: Vec<char> = "a'\\ @:é\n".chars().collect();
        for _ in 0..5000 {
            let text: String =
                (0..random.usize(..80)).map(|_| alphabet[random.usize(..alphabet.len())]).collect();
            let pid = random.u32(..);
            let name = application(&text, pid, Spec::parse(&text).ok().as_ref());
            assert!(name.len() <= LONGEST && name.bytes().all(|byte| (32..127).contains(&byte)));
            assert_eq!(Identity::parse(&name).map(|identity| identity.pid), Some(pid));
            assert_eq!(message_in(&sql::select([sql::literal(&text)])), Some(text));
        }
    }
}
