//! Service files. They look like INI, but have no quoting and no comments after a value.

use std::path::{Path, PathBuf};
use std::{env, fs};

use anyhow::{Context, Result, bail};

use super::parameters::{self, Parameters};

/// libpq has one such directory built in. These are Debian's, Red Hat's and a source build's.
const SYSTEM_DIRECTORIES: [&str; 3] = [
    "/etc/postgresql-common",
    "/etc/sysconfig/pgsql",
    "/usr/local/pgsql/etc",
];

/// The first file that defines the service supplies all of it.
pub fn look_up(service: &str) -> Result<Parameters> {
    let named = env::var_os("PGSERVICEFILE")
        .filter(|file| !file.is_empty())
        .map(PathBuf::from);
    let personal = env::home_dir().map(|home| home.join(".pg_service.conf"));
    let system = match env::var_os("PGSYSCONFDIR") {
        Some(directory) => vec![directory.into()],
        None => SYSTEM_DIRECTORIES.map(PathBuf::from).to_vec(),
    };
    let system = system
        .into_iter()
        .map(|directory| directory.join("pg_service.conf"));
    let files: Vec<PathBuf> = named
        .or(personal.filter(|file| file.exists()))
        .into_iter()
        .chain(system.filter(|file| file.exists()))
        .collect();
    for file in &files {
        if let Some(found) =
            read(file, service).context(format!("service file {}", file.display()))?
        {
            return Ok(found);
        }
    }
    match files.first() {
        Some(file) => bail!("service '{service}' is not defined in {}", file.display()),
        None => bail!("service '{service}' is not defined: there is no ~/.pg_service.conf"),
    }
}

fn read(file: &Path, service: &str) -> Result<Option<Parameters>> {
    section(&String::from_utf8_lossy(&fs::read(file)?), service)
}

fn section(text: &str, service: &str) -> Result<Option<Parameters>> {
    let header = format!("[{service}]");
    let mut lines = text
        .trim_start_matches('\u{feff}')
        .lines()
        .map(str::trim_ascii)
        .zip(1..);
    if !lines.any(|(line, _)| line.starts_with(&header)) {
        return Ok(None);
    }
    let mut found = Parameters::default();
    for (line, number) in lines.take_while(|(line, _)| !line.starts_with('[')) {
        if line.is_empty() || line.starts_with('#') {
            continue;
        }
        match line
            .split_once('=')
            .and_then(|(name, value)| Some((parameters::known(name)?, value)))
        {
            Some(("service", _)) => bail!("line {number}: a service cannot name another"),
            Some((name, value)) => found.fill(name, value),
            None => {
                bail!("line {number}: expected a known parameter=value, with no space at the =")
            }
        }
    }
    Ok(Some(found))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn reads_one_section_however_it_was_saved() {
        let text = "\u{feff}[a]\r\n\r\n # note\r\n host=h #1 \r\nhost=later\r\n[b]\r\nnonsense\r\n";
        assert_eq!(
            section(text, "a").unwrap().unwrap().text("host"),
            Some("h #1")
        );
        assert!(section(text, "b").is_err());
        assert!(section(text, "c").unwrap().is_none());
    }

    #[test]
    fn no_file_panics_and_no_error_quotes_the_password() {
        let mut random = fastrand::Rng::with_seed(8);
        let parts = [
            "password=zq",
            "password = zq",
            "zq",
            "\n",
            "\r\n",
            "[",
            "[a]",
            "#",
            "é",
            "=",
        ];
        for _ in 0..20_000 {
            let body: String = (0..random.usize(..8))
                .map(|_| parts[random.usize(..parts.len())])
                .collect();
            if let Err(error) = section(&format!("[a]\n{body}"), "a") {
                assert!(!format!("{error:#}").contains("zq"), "{body}");
            }
        }
    }
}
