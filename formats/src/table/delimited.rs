//! CSV and TSV files, as people really save them.

use std::io::Read;
use std::path::Path;

use polyreme_core::{Result, ensure};

use super::columns::{Cell, Choice, Collector, Columns};
use super::header::{self, Header, cells};
use crate::file;

/// The most bytes that a gzipped table may unpack to.
const MOST_UNPACKED: u64 = 16_000_000_000;

pub(super) fn read(path: &Path, choice: &Choice) -> Result<Columns> {
    file::read_as(path, file::Wanted::Table, |mut bytes| {
        if file::extension(path) == "gz" {
            let mut plain = Vec::new();
            let unpacked = flate2::bufread::MultiGzDecoder::new(&bytes[..]).take(MOST_UNPACKED).read_to_end(&mut plain);
            let len = unpacked.map_err(|cause| file::damaged("a gzip file", cause))?;
            ensure!((len as u64) < MOST_UNPACKED, Data, "it unpacks to over 16 GB; save it as arrays in an .npz file");
            bytes = plain.into();
        }
        let (text, _, malformed) = encoding_rs::UTF_8.decode(&bytes);
        ensure!(!malformed, Data, "it is not UTF-8 text; save it as \"CSV UTF-8\"");
        parse(&text, choice)
    })
}

fn parse(text: &str, choice: &Choice) -> Result<Columns> {
    let (header, mut records) = Header::find(text, choice.label, choice.known)?;
    let mut collector = Collector::new(&header.names, choice, header.delimiter);
    let last_parsed = (0..header.names.len()).rfind(|&column| collector.parses(column)).unwrap_or(0);

    let mut record = csv::StringRecord::new();
    while records.read_record(&mut record).map_err(|cause| file::damaged("a table", cause))? {
        let Some((last_filled, _)) = cells(&record).enumerate().filter(|(_, cell)| !cell.is_empty()).last() else {
            continue;
        };
        let line = header::line(text, &record);
        ensure!(
            last_filled < header.names.len(),
            Data,
            "line {line} has {} cells, but the header on line {} has {}",
            last_filled + 1,
            header.line,
            header.names.len()
        );
        for (column, name) in header.names.iter().enumerate() {
            let cell = record.get(column).unwrap_or_default().trim();
            // Unnamed columns are margins, or the row numbers that pandas and R write.
            let is_harmless =
                || cell.is_empty() || column > last_parsed || (column == 0 && cell.parse::<u64>().is_ok());
            ensure!(
                !name.is_empty() || is_harmless(),
                Data,
                "column {} holds {cell:?} on line {line}, but has no name; name it or remove it",
                column + 1
            );
            let pushed = collector.push(column, Cell::Text(cell.into()), line);
            pushed.map_err(|error| error.context(format!("at line {line}, column {name:?}")))?;
        }
        collector.end_row();
    }
    let columns = collector.finish()?;
    ensure!(columns.rows > 0, Data, "it has a header on line {}, but no rows", header.line);
    Ok(columns)
}
