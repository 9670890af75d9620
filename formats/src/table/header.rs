//! Finds a table's separator and header, below any title.

use std::collections::HashSet;

use csv::{Reader, ReaderBuilder, StringRecord};
use polyreme_core::{Result, bail, ensure};

use unicode_normalization::UnicodeNormalization;

/// How many rows may stand above the header.
const SEARCHED: usize = 100;

pub(super) struct Header {
    pub delimiter: u8,
    pub line: u64,
    /// Trimmed, and up to the last that is not empty.
    pub names: Vec<String>,
}

/// The form in which names and text labels are compared.
pub fn key(name: &str) -> String {
    name.nfkc().collect::<String>().split_whitespace().collect::<Vec<_>>().join(" ").to_lowercase()
}

pub(super) fn cells(record: &StringRecord) -> impl Iterator<Item = &str> {
    record.iter().map(str::trim)
}

/// The line on which a record starts. Its own position lies before the empty lines above it.
pub(super) fn line(text: &str, record: &StringRecord) -> u64 {
    let Some(position) = record.position() else { return 0 };
    let blank = text.as_bytes()[position.byte() as usize..].iter().take_while(|byte| b"\r\n".contains(byte));
    position.line() + blank.filter(|&&byte| byte == b'\n').count() as u64
}

/// NumPy writes a header as a comment, and pandas makes up a name for a column that had none.
fn column_name(cell: &str) -> &str {
    if cell.starts_with("Unnamed: ") { "" } else { cell.strip_prefix("# ").unwrap_or(cell) }
}

fn reader(text: &str, delimiter: u8) -> Reader<&[u8]> {
    ReaderBuilder::new().delimiter(delimiter).has_headers(false).flexible(true).from_reader(text.as_bytes())
}

impl Header {
    /// The header, and a reader of the rows below it. It is the row that names the label, or else a `known` column, or
    /// else the widest, under the separator that gives it the most names; of equals, the first.
    pub fn find<'a>(text: &'a str, label: &str, known: &[String]) -> Result<(Self, Reader<&'a [u8]>)> {
        let label = key(label);
        let mut candidates = Vec::new();
        for delimiter in *b"\t;,|" {
            for (index, record) in reader(text, delimiter).records().take(SEARCHED).map_while(Result::ok).enumerate() {
                let names = cells(&record).filter(|cell| cell.chars().any(char::is_alphabetic)).count();
                let width = cells(&record).filter(|cell| !cell.is_empty()).count();
                let keys = HashSet::<String>::from_iter(cells(&record).map(|cell| key(column_name(cell))));
                let is_known = known.iter().any(|name| keys.contains(name));
                let rank = ((keys.contains(&label), is_known), names > 0, width);
                if width >= 2 || is_known {
                    candidates.push((rank, delimiter, index, record));
                }
            }
        }
        let best = candidates.into_iter().min_by_key(|&(rank, ..)| std::cmp::Reverse(rank));
        let Some(((_, true, _), delimiter, index, record)) = best else {
            bail!(
                Data,
                "it has no header; the first row must name the columns, with commas, semicolons or tabs between them"
            )
        };
        let mut names: Vec<String> = cells(&record).map(|cell| column_name(cell).to_owned()).collect();
        names.truncate(names.iter().rposition(|name| !name.is_empty()).map_or(0, |last| last + 1));
        let line = line(text, &record);
        let mut seen = HashSet::new();
        for name in names.iter().filter(|name| !name.is_empty()) {
            ensure!(
                seen.insert(key(name)),
                Data,
                "the header on line {line} has the column {name:?} twice; rename one"
            );
        }
        let mut rows = reader(text, delimiter);
        rows.records().nth(index);
        Ok((Self { delimiter, line, names }, rows))
    }
}
