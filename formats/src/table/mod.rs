//! CSV and TSV files, as people really save them: a header, a column of labels, and columns of numbers.

mod header;
mod labels;
mod numbers;

use std::path::Path;

use polyreme_core::{Array, Result, bail, ensure, error};
use serde::{Deserialize, Serialize};

use crate::{Arrays, file};
use header::{Header, cells, key};
use labels::Labels;
use numbers::Numbers;

/// What the positions in a table's arrays stand for.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Legend {
    /// The name of each feature, in lower case.
    pub columns: Vec<String>,
    /// The text of each class, in lower case. Empty if the labels are numbers.
    pub classes: Vec<String>,
}

/// A table in memory.
#[derive(Clone)]
pub struct Table {
    /// What its features and classes stand for.
    pub legend: Legend,
    features: Array,
    /// The name of the labels, and the labels.
    labels: Option<(String, Array)>,
}

/// Reads a table. If no column is called `label`, all are features.
pub fn read(path: &Path, label: &str) -> Result<Table> {
    file::read(path, |bytes| {
        let (text, _, malformed) = encoding_rs::UTF_8.decode(&bytes);
        ensure!(!malformed, Data, "it is not UTF-8 text; save it as \"CSV UTF-8\"");
        parse(&text, label)
    })
}

/// Parses the text of a table.
pub fn parse(text: &str, label: &str) -> Result<Table> {
    let (header, mut records) = Header::find(text, label)?;
    let (mut numbers, mut labels) = (Numbers::new(header.delimiter), Labels::default());
    let (mut features, mut rows, mut record) = (Vec::new(), 0, csv::StringRecord::new());
    while records.read_record(&mut record).map_err(|cause| file::damaged("a table", cause))? {
        if cells(&record).all(str::is_empty) {
            continue;
        }
        let line = header::line(text, &record);
        let filled =
            record.iter().enumerate().filter(|(_, cell)| !cell.trim().is_empty()).last().map_or(0, |(at, _)| at + 1);
        ensure!(
            filled <= header.names.len(),
            Data,
            "line {line} has {filled} cells, but the header on line {} has {}",
            header.line,
            header.names.len()
        );
        for (column, name) in header.names.iter().enumerate() {
            let cell = record.get(column).unwrap_or_default().trim();
            let at = |error: polyreme_core::Error| error.context(format!("at line {line}, column {name:?}"));
            if name.is_empty() {
                // Unnamed columns are margins, or the row numbers that pandas and R write.
                ensure!(
                    cell.is_empty() || (column == 0 && cell.parse::<u64>().is_ok()),
                    Data,
                    "column {} holds {cell:?} on line {line}, but has no name; name it or remove it",
                    column + 1
                );
            } else if cell.is_empty() || ["NA", "N/A", "n/a", "#N/A", "NULL", "null", "NaN", "nan"].contains(&cell) {
                return Err(at(error!(Data, "the value is missing ({cell:?}); fill it in or remove the row")));
            } else if Some(column) == header.label {
                labels.push(cell, numbers.parse(cell, line).ok(), line);
            } else {
                features.push(numbers.parse(cell, line).map_err(at)? as f32);
            }
        }
        rows += 1;
    }
    ensure!(rows > 0, Data, "it has a header on line {}, but no rows", header.line);
    numbers.check()?;
    let columns: Vec<String> = header.features().map(key).collect();
    let features = Array::new(&[rows, columns.len()], &features)?;
    let (labels, classes) = labels.finish()?;
    Ok(Table {
        legend: Legend { columns, classes },
        features,
        labels: header.label.map(|_| (label.to_owned(), labels)),
    })
}

impl Table {
    /// The name of the features as one array.
    pub const FEATURES: &str = "features";

    /// The features, and the labels if there are any.
    pub fn arrays(&self) -> Result<Arrays> {
        let named = [(Self::FEATURES.to_owned(), self.features.clone())].into_iter().chain(self.labels.clone());
        Arrays::new(named.map(|(name, array)| (name, array.into())))
    }

    /// This table with its columns and classes in the order of another's, so that one model serves both.
    pub fn aligned(&self, legend: &Legend) -> Result<Self> {
        let position = |name: &String| {
            let found = self.legend.columns.iter().position(|own| own == name);
            found.ok_or_else(|| error!(Data, "it has no column {name:?}, which the model was trained on"))
        };
        let order: Vec<usize> = legend.columns.iter().map(position).collect::<Result<_>>()?;
        let rows = self.features.as_slice::<f32>()?.chunks_exact(self.legend.columns.len());
        let features: Vec<f32> = rows.flat_map(|row| order.iter().map(|&column| row[column])).collect();
        let mut aligned = Self {
            legend: legend.clone(),
            features: Array::new(&[self.features.shape()[0], order.len()], &features)?,
            ..self.clone()
        };
        if let Some((_, labels)) = aligned.labels.as_mut().filter(|_| !self.legend.classes.is_empty()) {
            for label in labels.as_mut_slice::<i64>()? {
                let class = &self.legend.classes[*label as usize];
                let Some(number) = legend.classes.iter().position(|known| known == class) else {
                    bail!(Data, "it has the label {class:?}, but the model was trained on {:?}", legend.classes)
                };
                *label = number as i64;
            }
        }
        Ok(aligned)
    }
}
