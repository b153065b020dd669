//! Other people's text, made fit for a terminal or for SQL.

use unicode_width::{UnicodeWidthChar, UnicodeWidthStr};

/// Spells out control and text-direction characters.
pub fn printable(text: &str) -> String {
    spell_out(text, is_control, char::escape_default)
}

fn spell_out<S: ToString>(text: &str, when: fn(char) -> bool, spell: fn(char) -> S) -> String {
    let mut spelled = String::with_capacity(text.len());
    for character in text.chars() {
        if when(character) {
            spelled += &spell(character).to_string();
        } else {
            spelled.push(character);
        }
    }
    spelled
}

fn is_control(character: char) -> bool {
    character.is_control() || matches!(character, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
}

/// Drops white space, and the byte order mark that a file saved by Windows may begin with.
pub fn trim(text: &str) -> &str {
    text.trim_matches(|c: char| c.is_whitespace() || c == '\u{feff}')
}

/// The passwords of a connection string that was typed where none belongs. Each comes with the
/// characters that mark it as one, and with what to show instead.
pub fn passwords_in(value: &str) -> Vec<(String, String)> {
    let mut found = Vec::new();
    if let Some((_, after_scheme)) = value.split_once(":/")
        && let Some((_, after_user)) = after_scheme.split_once(':')
        && let Some((password, _)) = after_user.rsplit_once('@')
    {
        found.push((format!(":{password}@"), ":***@".to_owned()));
    }
    if let Some(start) = value.to_ascii_lowercase().find("password=") {
        let setting = trim(&value[start..]);
        found.push((
            setting.to_owned(),
            format!("{}***", &setting[.."password=".len()]),
        ));
    }
    // One may lie within the other.
    found.sort_by_key(|(password, _)| std::cmp::Reverse(password.len()));
    found
}

pub fn hide(text: &str, passwords: &[(String, String)]) -> String {
    let mut text = text.to_owned();
    for (password, mask) in passwords {
        text = text.replace(password, mask);
    }
    text
}

/// For one value, such as a key. In a whole message, a URL and a later `@` would pass for a
/// password.
pub fn without_password(value: &str) -> String {
    hide(value, &passwords_in(value))
}

/// JSON itself escapes only the control characters below space.
pub fn escape_controls(json: &str) -> String {
    let escape = |c| format!("\\u{:04x}", u32::from(c));
    spell_out(json, |c| c != '\n' && is_control(c), escape)
}

/// Spells out every character that a database's encoding may lack.
pub fn in_ascii(text: &str) -> String {
    spell_out(text, |c| !c.is_ascii(), char::escape_unicode)
}

/// A literal that means the same whatever `standard_conforming_strings` is.
pub fn sql_literal(text: &str) -> String {
    let prefix = if text.contains('\\') { "E" } else { "" };
    format!(
        "{prefix}'{}'",
        text.replace('\\', r"\\").replace('\'', "''")
    )
}

/// Cuts `text` to `width` columns, marking the cut.
pub fn fit(text: &str, width: usize) -> String {
    if text.width() <= width {
        return text.to_owned();
    }
    let mut used = 1;
    let kept = text.chars().take_while(|character| {
        used += character.width().unwrap_or(0);
        used <= width
    });
    kept.chain(['…']).collect()
}

/// Cuts the middle out of a host name. Its start tells machines apart, and its end pods.
pub fn fit_host(host: &str, width: usize, mark: char) -> String {
    let characters: Vec<char> = host.chars().collect();
    if characters.len() <= width {
        return host.to_owned();
    }
    let kept = width.saturating_sub(1);
    let start = &characters[..kept / 2];
    let end = &characters[characters.len() - kept.div_ceil(2)..];
    start.iter().chain([&mark]).chain(end).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn control_characters_are_spelled_out() {
        assert_eq!(printable("é\x1b[2J\r\u{9b}"), r"é\u{1b}[2J\r\u{9b}");
    }

    #[test]
    fn passwords_are_hidden() {
        assert_eq!(without_password("x://u:p@s/s@h/d"), "x://u:***@h/d");
        assert_eq!(
            without_password("user=u password='a b'"),
            "user=u password=***"
        );
        assert_eq!(without_password("x://u@h:1/d"), "x://u@h:1/d");
    }

    #[test]
    fn wide_characters_count_twice() {
        assert_eq!(fit("日本語です", 6), "日本…");
        assert_eq!(fit("abc", 3), "abc");
    }
}
