//! What `--history` and `--status` print. There can be millions of lines, and stdout can block, so
//! they wait in a file.

use std::io::{self, BufRead, BufReader, BufWriter, Seek, Write};
use std::marker::PhantomData;
use std::time::Duration;

use serde::Serialize;
use serde::de::DeserializeOwned;
use tempfile::SpooledTempFile;

use super::row::PastRun;
use super::status::KeyStatus;
use crate::duration::brief;
use crate::table::Table;
use crate::text::escape_controls;

/// Less than this stays in memory.
const SPOOL_BYTES: usize = 8 << 20;

/// A line of a table, or an object in an array of JSON.
pub trait Printed: Serialize + DeserializeOwned {
    const HEADINGS: &[&str];
    fn cells(&self) -> Vec<Option<String>>;
}

pub struct Printout<T> {
    /// A line of JSON for each item.
    spool: io::Result<BufWriter<SpooledTempFile>>,
    table: Table,
    pub is_empty: bool,
    items: PhantomData<T>,
}

impl<T: Printed> Printout<T> {
    pub fn new() -> Self {
        let spool = Ok(BufWriter::new(SpooledTempFile::new(SPOOL_BYTES)));
        Self {
            spool,
            table: Table::new(T::HEADINGS),
            is_empty: true,
            items: PhantomData,
        }
    }

    pub fn add(&mut self, item: &T) {
        self.is_empty = false;
        self.table.measure(item.cells());
        if let Ok(spool) = &mut self.spool {
            let written = serde_json::to_writer(&mut *spool, item).map_err(io::Error::from);
            if let Err(error) = written.and_then(|()| spool.write_all(b"\n")) {
                self.spool = Err(io::Error::other(format!("temporary file: {error}")));
            }
        }
    }

    pub fn print(mut self, as_json: bool) -> io::Result<()> {
        let mut spool = self.spool?.into_inner()?;
        spool.rewind()?;
        let mut out = BufWriter::new(io::stdout().lock());
        self.table.fit_terminal();
        if as_json {
            write!(out, "[")?;
        } else {
            write!(out, "{}", self.table.heading_line())?;
        }
        for (index, line) in BufReader::new(spool).lines().enumerate() {
            let item: T = serde_json::from_str(&line?)?;
            if as_json {
                let object = escape_controls(&serde_json::to_string_pretty(&item)?);
                let separator = if index == 0 { "" } else { "," };
                write!(out, "{separator}\n  {}", object.replace('\n', "\n  "))?;
            } else {
                write!(out, "{}", self.table.line(item.cells()))?;
            }
        }
        if as_json {
            writeln!(out, "{}]", if self.is_empty { "" } else { "\n" })?;
        }
        out.flush()
    }
}

impl Printed for PastRun {
    const HEADINGS: &[&str] = &[
        "KEY", "STARTED", "RAN", "OUTCOME", "STATUS", "ONCE", "HOST", "PROGRAM",
    ];

    fn cells(&self) -> Vec<Option<String>> {
        let outcome = if self.has_failed() {
            "failed"
        } else {
            &self.outcome
        };
        vec![
            self.name.clone().or(Some(self.key.clone())),
            start(self),
            self.ran_seconds
                .and_then(|it| Duration::try_from_secs_f64(it).ok())
                .map(brief),
            Some(outcome.to_owned()),
            self.status.map(|status| status.to_string()),
            self.once.clone(),
            self.host.clone(),
            self.program.clone(),
        ]
    }
}

impl Printed for KeyStatus {
    const HEADINGS: &[&str] = &[
        "KEY",
        "STATE",
        "LAST_RUN",
        "HOST",
        "STATUS",
        "LAST_SUCCESS",
        "FAILED_RUN",
    ];

    fn cells(&self) -> Vec<Option<String>> {
        vec![
            self.name.clone().or(Some(self.key.clone())),
            Some(self.state.clone()),
            start(&self.last_run),
            self.last_run.host.clone(),
            self.last_run.status.map(|status| status.to_string()),
            self.last_success.as_ref().and_then(start),
            self.failed_run.as_ref().and_then(start),
        ]
    }
}

/// To the second.
fn start(run: &PastRun) -> Option<String> {
    run.started
        .split_once('.')
        .map(|(seconds, _)| format!("{seconds}Z"))
}
