//! A pg_repack that is being stopped. It needs a moment to drop its trigger, in which a wrapper's
//! TERM or a broken pipe would end it.

use std::fs::{self, File};

use nix::sys::signal::kill;
use nix::unistd::Pid;

use super::programs::Program;
use super::wrappers::Wrappers;
use crate::sys::{self, Process};

pub struct Repack {
    pub process: Process,
    /// They get no TERM, and end when their command does.
    pub wrappers: Wrappers,
    /// The reading ends of its output, since the real reader gets the signal too. They are never read.
    _pipes: [Option<File>; 2],
}

/// Only one that we may signal counts.
pub fn is_repack(pid: Pid) -> bool {
    Program::of(pid) == Program::PgRepack && kill(pid, None).is_ok()
}

impl Repack {
    pub fn all_in(job: &[Process]) -> Vec<Self> {
        let repack = |&process: &Process| Self {
            process,
            wrappers: Wrappers::of(process, job),
            _pipes: ["fd/1", "fd/2"].map(|descriptor| open_pipe(process.pid, descriptor)),
        };
        let found = job.iter().filter(|it| is_repack(it.pid));
        found.map(repack).collect()
    }
}

/// It goes by the link's text, since a look at the file itself can block.
fn open_pipe(pid: Pid, descriptor: &str) -> Option<File> {
    let link = sys::process_file(pid, descriptor)?;
    let target = fs::read_link(&link).ok()?;
    if !target.to_str()?.starts_with("pipe:") {
        return None;
    }
    File::open(link).ok()
}
