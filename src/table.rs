//! A listing on stdout: a table for people, or an array of JSON for programs. There can be millions
//! of lines, and stdout can block, so they wait in a file.

use std::borrow::Cow;
use std::io::{self, BufRead, BufReader, BufWriter, Seek, Write, stdout};
use std::iter::repeat_n;

use serde::Serialize;
use tempfile::SpooledTempFile;
use unicode_width::UnicodeWidthStr;

use crate::text::{escape_controls, fit, fit_host, printable};

/// Less than this stays in memory.
const SPOOL_BYTES: usize = 8 << 20;
/// The columns that may be cut to fit a terminal, down to the width of their headings.
const ELASTIC: [&str; 6] = ["DATABASE", "HOST", "PROGRAM", "USER", "MESSAGE", "ONCE"];

pub type Cell<'a> = Option<Cow<'a, str>>;

pub struct Printout {
    /// The JSON as it is printed, or a line for each row with a tab after each cell.
    spool: io::Result<BufWriter<SpooledTempFile>>,
    /// `None` for JSON.
    table: Option<Table>,
    pub is_empty: bool,
}

impl Printout {
    pub fn new(headings: &'static [&'static str], as_json: bool) -> Self {
        Self {
            spool: Ok(BufWriter::new(SpooledTempFile::new(SPOOL_BYTES))),
            table: (!as_json).then(|| Table::new(headings)),
            is_empty: true,
        }
    }

    /// Adds one item, which is given in both of its forms.
    pub fn add(&mut self, object: &impl Serialize, cells: &[Cell<'_>]) {
        let Ok(spool) = &mut self.spool else {
            return;
        };
        let written = match &mut self.table {
            Some(table) => table.add(spool, cells),
            None => add_json(spool, object, self.is_empty),
        };
        self.is_empty = false;
        if let Err(error) = written {
            self.spool = Err(io::Error::other(format!("temporary file: {error}")));
        }
    }

    pub fn print(self) -> io::Result<()> {
        let mut spool = self.spool?.into_inner()?;
        spool.rewind()?;
        let mut out = BufWriter::new(stdout().lock());
        if let Some(mut table) = self.table {
            table.fit_terminal();
            writeln!(out, "{}", table.line(table.headings.iter().copied()))?;
            for row in BufReader::new(spool).lines() {
                writeln!(out, "{}", table.line(row?.split('\t')))?;
            }
        } else {
            write!(out, "[")?;
            io::copy(&mut spool, &mut out)?;
            writeln!(out, "{}]", if self.is_empty { "" } else { "\n" })?;
        }
        out.flush()
    }
}

fn add_json(spool: &mut impl Write, object: &impl Serialize, is_first: bool) -> io::Result<()> {
    // An array of one gives it its indentation.
    let array = escape_controls(&serde_json::to_string_pretty(&[object])?);
    let separator = if is_first { "" } else { "," };
    write!(
        spool,
        "{separator}{}",
        array.trim_matches(['[', ']']).trim_end()
    )
}

struct Table {
    headings: &'static [&'static str],
    widths: Vec<usize>,
    gap: usize,
}

impl Table {
    fn new(headings: &'static [&'static str]) -> Self {
        Self {
            headings,
            widths: headings.iter().map(|heading| heading.len()).collect(),
            gap: 2,
        }
    }

    /// Widens the columns to suit the row.
    fn add(&mut self, spool: &mut impl Write, cells: &[Cell<'_>]) -> io::Result<()> {
        for (width, cell) in self.widths.iter_mut().zip(cells) {
            if let Some(cell) = cell {
                let cell = printable(cell);
                *width = columns_of(&cell).max(*width);
                spool.write_all(cell.as_bytes())?;
            }
            spool.write_all(b"\t")?;
        }
        spool.write_all(b"\n")
    }

    /// Narrows the columns as far as cutting text can, if stdout is a terminal.
    fn fit_terminal(&mut self) {
        let Some((terminal_size::Width(limit), _)) = terminal_size::terminal_size_of(stdout())
        else {
            return;
        };
        if self.total_width() > limit.into() {
            self.gap = 1;
        }
        while self.total_width() > limit.into() {
            let can_shrink = |&column: &usize| {
                let heading = self.headings[column];
                ELASTIC.contains(&heading) && self.widths[column] > heading.len()
            };
            let columns = (0..self.headings.len()).filter(can_shrink);
            match columns.max_by_key(|&column| self.widths[column]) {
                Some(widest) => self.widths[widest] -= 1,
                None => break,
            }
        }
    }

    fn total_width(&self) -> usize {
        self.widths.iter().sum::<usize>() + (self.widths.len() - 1) * self.gap
    }

    fn line<'a>(&self, cells: impl Iterator<Item = &'a str>) -> String {
        let mut line = String::with_capacity(self.total_width() + self.gap);
        for ((cell, &width), &heading) in cells.zip(&self.widths).zip(self.headings) {
            let cell = match heading {
                _ if columns_of(cell) <= width => Cow::from(cell),
                "HOST" => fit_host(cell, width, '…').into(),
                _ => fit(cell, width).into(),
            };
            line += &cell;
            line.extend(repeat_n(
                ' ',
                width + self.gap - columns_of(&cell).min(width),
            ));
        }
        line.truncate(line.trim_end().len());
        line
    }
}

/// Looking each character up is slow, and printable ASCII needs none of it.
fn columns_of(printable: &str) -> usize {
    if printable.is_ascii() {
        printable.len()
    } else {
        printable.width()
    }
}
