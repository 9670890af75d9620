//! Parquet files.

use std::collections::HashSet;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::Path;

use bytes::Bytes;
use parquet::file::reader::{FileReader, SerializedFileReader};
use parquet::record::Field;
use polyreme_core::{Error, Result, ensure, panicked};

use super::columns::{Cell, Choice, Collector, Columns};
use super::header::key;
use crate::file;

/// What pandas calls an index that has no name.
const INDEX: &str = "__index_level_";

fn damaged(cause: impl std::fmt::Display) -> Error {
    file::damaged("a Parquet file", cause)
}

pub(super) fn read(path: &Path, choice: &Choice) -> Result<Columns> {
    file::read_as(path, file::Wanted::Parquet, |bytes| {
        // The library asserts some of what a sound file has.
        catch_unwind(AssertUnwindSafe(|| parse(bytes, choice)))
            .unwrap_or_else(|payload| Err(damaged(panicked(payload))))
    })
}

fn parse(bytes: Bytes, choice: &Choice) -> Result<Columns> {
    let reader = SerializedFileReader::new(bytes).map_err(damaged)?;
    let fields = reader.metadata().file_metadata().schema().get_fields();
    let name = |name: &str| if name.starts_with(INDEX) { String::new() } else { name.trim().to_owned() };
    let names = Vec::from_iter(fields.iter().map(|field| name(field.name())));
    let mut seen = HashSet::new();
    for name in names.iter().filter(|name| !name.is_empty()) {
        ensure!(seen.insert(key(name)), Data, "it has the column {name:?} twice; rename one");
    }
    ensure!(!seen.is_empty(), Data, "it has no columns");

    let mut collector = Collector::new(&names, choice, b',');
    for (row, number) in reader.get_row_iter(None).map_err(damaged)?.zip(1..) {
        let row = row.map_err(damaged)?;
        ensure!(row.len() == names.len(), Data, "{}", damaged("a row has too few columns"));
        for (column, (_, field)) in row.get_column_iter().enumerate() {
            let pushed = collector.push(column, cell(field), number);
            pushed.map_err(|error| error.context(format!("at row {number}, column {:?}", names[column])))?;
        }
        collector.end_row();
    }
    let columns = collector.finish()?;
    ensure!(columns.rows > 0, Data, "it has no rows");
    Ok(columns)
}

fn cell(field: &Field) -> Cell<'_> {
    match field {
        Field::Null => Cell::Text("".into()),
        Field::Bool(truth) => Cell::Number(f64::from(*truth), truth),
        Field::Byte(number) => Cell::Number(f64::from(*number), number),
        Field::Short(number) => Cell::Number(f64::from(*number), number),
        Field::Int(number) => Cell::Number(f64::from(*number), number),
        Field::Long(number) => Cell::Number(*number as f64, number),
        Field::UByte(number) => Cell::Number(f64::from(*number), number),
        Field::UShort(number) => Cell::Number(f64::from(*number), number),
        Field::UInt(number) => Cell::Number(f64::from(*number), number),
        Field::ULong(number) => Cell::Number(*number as f64, number),
        Field::Float16(number) => Cell::Number(number.to_f64(), number),
        Field::Float(number) => Cell::Number(f64::from(*number), number),
        Field::Double(number) => Cell::Number(*number, number),
        Field::Str(text) => Cell::Text(text.into()),
        Field::Bytes(bytes) => Cell::Text(String::from_utf8_lossy(bytes.data())),
        other => Cell::Text(other.to_string().into()),
    }
}
