//! Writes a table as CSV that a spreadsheet opens as it is.

use std::borrow::Cow;
use std::io::{self, Write};

/// Rows on their way into a file.
pub struct Sheet<W: Write>(csv::Writer<W>);

/// A spreadsheet would run text that begins like a formula, so that gets an apostrophe.
fn as_text(cell: &str) -> Cow<'_, [u8]> {
    let is_number = || cell.replace(',', ".").parse::<f64>().is_ok_and(f64::is_finite);
    let is_formula = cell.trim_start().starts_with(['=', '+', '-', '@']) && !is_number();
    if is_formula { format!("'{cell}").into_bytes().into() } else { cell.as_bytes().into() }
}

impl<W: Write> Sheet<W> {
    /// With commas.
    pub fn new(to: W) -> Self {
        Self(csv::Writer::from_writer(to))
    }

    /// Adds a row.
    pub fn write(&mut self, cells: &[String]) -> io::Result<()> {
        Ok(self.0.write_record(cells.iter().map(|cell| as_text(cell)))?)
    }

    /// Writes what is left.
    pub fn finish(mut self) -> io::Result<()> {
        self.0.flush()
    }
}
