//! Tables for people.

use std::io::stdout;

use unicode_width::UnicodeWidthStr;

use crate::model::text::{fit, fit_host, printable};

/// The columns that may be cut to fit a terminal, down to the width of their headings.
const ELASTIC: [&str; 6] = ["DATABASE", "HOST", "PROGRAM", "USER", "MESSAGE", "ONCE"];

/// At a terminal, fits the table into its width as far as cutting text can.
pub fn lay_out(headings: &[&str], rows: impl Iterator<Item = Vec<Option<String>>>) -> String {
    let rows =
        rows.map(|row| row.into_iter().map(|cell| printable(&cell.unwrap_or_default())).collect());
    let rows: Vec<Vec<String>> =
        [headings.iter().map(|&it| it.to_owned()).collect()].into_iter().chain(rows).collect();

    let widest_cell = |column: usize| rows.iter().map(|row| row[column].width()).max().unwrap_or(0);
    let mut widths: Vec<usize> = (0..headings.len()).map(widest_cell).collect();
    let total =
        |widths: &[usize], gap: usize| widths.iter().sum::<usize>() + (widths.len() - 1) * gap;
    let width =
        terminal_size::terminal_size_of(stdout()).map_or(usize::MAX, |(width, _)| width.0.into());
    let gap = if total(&widths, 2) <= width { 2 } else { 1 };
    while total(&widths, gap) > width {
        let can_shrink = |&column: &usize| {
            ELASTIC.contains(&headings[column]) && widths[column] > headings[column].len()
        };
        match (0..headings.len()).filter(can_shrink).max_by_key(|&column| widths[column]) {
            Some(widest) => widths[widest] -= 1,
            None => break,
        }
    }

    let line = |row: &Vec<String>| {
        let cells = row.iter().zip(&widths).zip(headings).map(|((cell, &width), &heading)| {
            let cell =
                if heading == "HOST" { fit_host(cell, width, '…') } else { fit(cell, width) };
            let padding = " ".repeat(width + gap - cell.width().min(width));
            cell + &padding
        });
        cells.collect::<String>().trim_end().to_owned() + "\n"
    };
    rows.iter().map(line).collect()
}
