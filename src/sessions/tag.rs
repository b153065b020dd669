//! The application names that `--tag-sessions` gives a job's sessions.

use crate::key::{Key, sha256_prefix};
use crate::list::identity::MAX_NAME;

/// The start of every tag of `key`. Hosts on different versions must agree on it.
pub fn key_tag(key: Key) -> String {
    format!("pgl.{}", base32::<6>(&format!("pglock tag {key}")))
}

/// The start of every tag of `key` in one database.
pub fn lock_tag(key: Key, database: &str) -> String {
    format!(
        "{}{}.",
        key_tag(key),
        base32::<4>(&format!("pglock tag {key} in {database}"))
    )
}

/// The tag of one run. `unique` is anything that no other run has.
pub fn run_tag(key: Key, database: &str, unique: &str) -> String {
    lock_tag(key, database) + &base32::<5>(unique)
}

/// A nested job also carries the tags of the jobs around it, as many of the outermost as fit.
pub fn nested_tags(outer: &str, own: &str) -> String {
    let room = (MAX_NAME + 1) / (own.len() + 1) - 1;
    let is_tag = |word: &&str| word.starts_with("pgl.") && word.len() == own.len();
    outer
        .split(' ')
        .filter(is_tag)
        .take(room)
        .chain([own])
        .collect::<Vec<_>>()
        .join(" ")
}

fn base32<const N: usize>(text: &str) -> String {
    let digit = |byte: &u8| char::from_digit(u32::from(byte % 32), 32);
    sha256_prefix::<N>(text.as_bytes())
        .iter()
        .filter_map(digit)
        .collect()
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
        let name = tags.iter().fold("my program".to_owned(), |outer, own| {
            nested_tags(&outer, own)
        });
        assert_eq!(name, format!("{} {} {}", tags[0], tags[1], tags[3]));
        assert!(name.len() <= MAX_NAME);
    }
}
