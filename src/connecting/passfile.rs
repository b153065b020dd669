//! The password file: lines of `host:port:database:user:password`.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::sync::Once;

/// `login` is the host, port, database and user. The file is read anew for each connection, so a
/// long wait picks up a rotated password. One that others can use is ignored.
pub fn look_up(file: &Path, login: [&str; 4], on_unsafe: &dyn Fn(&Path)) -> Option<Vec<u8>> {
    let metadata = fs::metadata(file).ok().filter(fs::Metadata::is_file)?;
    if metadata.permissions().mode() & 0o077 != 0 {
        static WARNED: Once = Once::new();
        WARNED.call_once(|| on_unsafe(file));
        return None;
    }
    first_match(&fs::read(file).ok()?, login)
}

fn first_match(contents: &[u8], login: [&str; 4]) -> Option<Vec<u8>> {
    let contents = contents
        .strip_prefix("\u{feff}".as_bytes())
        .unwrap_or(contents);
    let mut lines = contents
        .split(|&byte| byte == b'\n')
        .filter(|line| !line.starts_with(b"#"));
    lines.find_map(|mut line| {
        while let Some(shorter) = line.strip_suffix(b"\r") {
            line = shorter;
        }
        for wanted in login {
            let any = line.starts_with(b"*:");
            let (value, rest) = field(line);
            if !any && value != wanted.as_bytes() {
                return None;
            }
            line = rest?;
        }
        Some(field(line).0)
    })
}

/// Unescapes the first field, and returns what follows its colon.
fn field(mut line: &[u8]) -> (Vec<u8>, Option<&[u8]>) {
    let mut value = Vec::new();
    loop {
        match line {
            [] => return (value, None),
            [b':', rest @ ..] => return (value, Some(rest)),
            [b'\\', byte, rest @ ..] | [byte, rest @ ..] => {
                value.push(*byte);
                line = rest;
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_password_survives_escaping_among_other_lines() {
        let mut random = fastrand::Rng::with_seed(9);
        let alphabet: Vec<char> = r"a:\*# é".chars().collect();
        for _ in 0..5000 {
            let mut any = || -> String {
                (0..random.usize(..6))
                    .map(|_| alphabet[random.usize(..alphabet.len())])
                    .collect()
            };
            let (noise, password) = (any(), any());
            let escaped = password.replace('\\', r"\\").replace(':', r"\:");
            let file = format!(
                "#*:*:*:*:no\r\n\r\nx{noise}\n\\*:*:*:*:no\nh*:1:d:u:no\n\\:\\:1:*:d:u:{escaped}\r\n*:*:*:*:late"
            );
            let found = first_match(file.as_bytes(), ["::1", "1", "d", "u"]);
            assert_eq!(found, Some(password.into_bytes()));
        }
    }
}
