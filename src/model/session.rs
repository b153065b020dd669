//! The evidence by which a job's sessions are found on the server.

use std::net::SocketAddr;

use super::key::{Key, sha256_prefix};

/// The server keeps this much of an application name.
const MAX_NAME: usize = 63;

#[derive(Clone, Debug, Default)]
pub struct JobSessions {
    pub sockets: Vec<JobSocket>,
    /// Whether the job may have had others, which could not be read.
    pub has_unread: bool,
}

/// A socket that one of the job's processes had open, and that nobody has open now.
#[derive(Clone, Debug)]
pub struct JobSocket {
    pub address: SocketAddress,
    pub process: i32,
    /// False if it could as well lead to another service.
    pub is_likely: bool,
    /// Whether it was still open in the last moments of the job.
    pub recent: bool,
    /// Whether another client connects from the same address and port, to another address.
    pub is_ambiguous: bool,
    /// Whether it leads straight to the lock's server, whose processes are visible.
    pub is_traceable: bool,
    /// The backend at the other end, if it is traceable and the backend is still there.
    pub backend: Option<i32>,
}

impl JobSocket {
    pub fn new(address: SocketAddress, process: i32, is_likely: bool) -> Self {
        let [recent, is_ambiguous, is_traceable] = [false; 3];
        Self { address, process, is_likely, recent, is_ambiguous, is_traceable, backend: None }
    }
}

/// One backend, and no later one with its pid. The start is the server's own text, and is only ever
/// compared for equality, since clocks step. The server hides it for another role.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct BackendId {
    pub pid: i32,
    pub started: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum SocketAddress {
    Tcp {
        local: SocketAddr,
        peer: SocketAddr,
    },
    /// Connected to a Unix socket of this name, which is of the kind that PostgreSQL uses.
    Unix(Vec<u8>),
}

/// The start of every tag of `key`. Hosts on different versions must agree on it.
pub fn key_tag(key: Key) -> String {
    format!("pgl.{}", base32::<6>(&format!("pglock tag {key}")))
}

/// The start of every tag of `key` in one database.
pub fn lock_tag(key: Key, database: &str) -> String {
    format!("{}{}.", key_tag(key), base32::<4>(&format!("pglock tag {key} in {database}")))
}

/// The tag of one run. `unique` is anything that no other run has.
pub fn run_tag(key: Key, database: &str, unique: &str) -> String {
    lock_tag(key, database) + &base32::<5>(unique)
}

/// A nested job also carries the tags of the jobs around it, as many of the outermost as fit.
pub fn nested_tags(outer: &str, own: &str) -> String {
    let room = (MAX_NAME + 1) / (own.len() + 1) - 1;
    let is_tag = |word: &&str| word.starts_with("pgl.") && word.len() == own.len();
    outer.split(' ').filter(is_tag).take(room).chain([own]).collect::<Vec<_>>().join(" ")
}

fn base32<const N: usize>(text: &str) -> String {
    let digit = |byte: &u8| char::from_digit(u32::from(byte % 32), 32);
    sha256_prefix::<N>(text.as_bytes()).iter().filter_map(digit).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn vectors() {
        assert_eq!(lock_tag(Key::Single(12345), "app"), "pgl.0q6b6idvsd.");
        assert_eq!(lock_tag(Key::Pair(100, -42), "postgres"), "pgl.9qllmno670.");
    }

    #[test]
    fn three_tags_fit_in_a_name() {
        let tags = [1, 2, 3, 4].map(|key| run_tag(Key::Single(key), "app", "run"));
        let name = tags.iter().fold("my program".to_owned(), |outer, own| nested_tags(&outer, own));
        assert_eq!(name, format!("{} {} {}", tags[0], tags[1], tags[3]));
        assert!(name.len() <= MAX_NAME);
    }
}
