//! Why a command cannot be started.

use std::env;
use std::ffi::OsStr;
use std::fs::File;
use std::io::{self, Read};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use nix::errno::Errno;
use nix::unistd::{AccessFlags, access};

use crate::options::CommandLine;
use crate::outcome::Failure;

/// The kernel reads no more of a `#!` line.
const LONGEST_LINE: u64 = 256;

/// The error that exec would give, as far as that can be told without it.
pub fn foresee(program: &OsStr) -> io::Result<()> {
    // Without a PATH, exec has a list of its own.
    let Some(files) = candidates(program) else {
        return Ok(());
    };
    let can_run = |file: &&PathBuf| file.is_file() && access(*file, AccessFlags::X_OK).is_ok();
    let Some(file) = files.iter().find(can_run) else {
        return Err(if files.is_empty() {
            Errno::ENOENT
        } else {
            Errno::EACCES
        }
        .into());
    };
    match start_of(file).as_deref().and_then(interpreter) {
        Some(interpreter) if !interpreter.exists() => Err(Errno::ENOENT.into()),
        _ => Ok(()),
    }
}

/// What to make of an error from exec.
pub fn explain(command: &CommandLine, error: &io::Error) -> (Failure, String) {
    let program = command.argv[0].display();
    if error.kind() != io::ErrorKind::NotFound {
        return (Failure::CannotRun, format!("cannot run {program}: {error}"));
    }
    let cause = cause(&command.argv[0]).unwrap_or_else(|| {
        if command.in_shell {
            "-c needs this shell, which does not exist; give the command after --".into()
        } else if command.argv.len() == 1 && program.to_string().contains(' ') {
            format!("{error}; to have a shell run it, put -c before it")
        } else {
            format!("{error}{}", command.hint)
        }
    });
    (Failure::NotFound, format!("cannot run {program}: {cause}"))
}

/// What is missing when exec says "No such file or directory". `None` if it is the program itself.
fn cause(program: &OsStr) -> Option<String> {
    let start = start_of(candidates(program)?.first()?)?;
    let Some(interpreter) = interpreter(&start) else {
        return Some(
            if start.starts_with(b"\x7fELF") {
                "it exists, but its dynamic loader does not; is it built for another C library?"
            } else {
                "it has no #! line, and there is no /bin/sh to run it"
            }
            .into(),
        );
    };
    let (exists, interpreter) = (interpreter.exists(), interpreter.to_string_lossy());
    Some(if interpreter.ends_with('\r') {
        "its #! line ends in a carriage return; save it with LF line endings, not CRLF".into()
    } else if exists {
        format!("its interpreter {interpreter} exists, but needs a file that does not")
    } else {
        format!("its #! line names the interpreter {interpreter}, which does not exist")
    })
}

/// The files of that name, in the order in which exec tries them.
fn candidates(program: &OsStr) -> Option<Vec<PathBuf>> {
    let mut files: Vec<PathBuf> = if program.as_encoded_bytes().contains(&b'/') {
        vec![program.into()]
    } else {
        env::split_paths(&env::var_os("PATH")?)
            .map(|it| it.join(program))
            .collect()
    };
    files.retain(|file| file.exists());
    Some(files)
}

fn start_of(file: &Path) -> Option<Vec<u8>> {
    let mut start = Vec::new();
    File::open(file)
        .ok()?
        .take(LONGEST_LINE)
        .read_to_end(&mut start)
        .ok()?;
    Some(start)
}

fn interpreter(start: &[u8]) -> Option<&Path> {
    let line = start
        .strip_prefix(b"#!")?
        .split(|&byte| byte == b'\n')
        .next()?;
    let word = line
        .split(|byte| b" \t".contains(byte))
        .find(|word| !word.is_empty())?;
    Some(Path::new(OsStr::from_bytes(word)))
}
