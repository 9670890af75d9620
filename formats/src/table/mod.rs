//! CSV and TSV files, as people really save them: a header, a column of labels, and columns of numbers.

mod header;
mod labels;
mod numbers;

use std::collections::{HashMap, HashSet};
use std::path::Path;
use std::sync::Arc;

use polyreme_core::{Array, DType, Result, ensure, error};
use serde::{Deserialize, Serialize};

use crate::{Arrays, file};
use header::{Header, cells, key};
use labels::Labels;
pub use labels::list_classes;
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
    /// The name of each feature, as the header has it.
    names: Vec<String>,
    /// As `f64`, for the models that take more than `f32` holds.
    features: Array,
    labels: Option<LabelColumn>,
}

#[derive(Clone)]
struct LabelColumn {
    name: String,
    cells: Arc<Labels>,
    /// As the legend numbers them.
    array: Array,
}

/// Reads a table. If no column is called `label`, all are features.
pub fn read(path: &Path, label: &str) -> Result<Table> {
    read_without(path, label, &|_| false)
}

/// The same, without the features whose names are ignored. Their cells may hold anything.
pub fn read_without(path: &Path, label: &str, is_ignored: &dyn Fn(&str) -> bool) -> Result<Table> {
    file::read_as(path, file::Wanted::Table, |bytes| {
        let (text, _, malformed) = encoding_rs::UTF_8.decode(&bytes);
        ensure!(!malformed, Data, "it is not UTF-8 text; save it as \"CSV UTF-8\"");
        parse(&text, label, is_ignored)
    })
}

fn parse(text: &str, label: &str, is_ignored: &dyn Fn(&str) -> bool) -> Result<Table> {
    let (header, mut records) = Header::find(text, label)?;
    let is_read =
        |&(column, name): &(usize, &String)| Some(column) == header.label || name.is_empty() || !is_ignored(name);
    let mut read = Vec::from_iter(header.names.iter().enumerate().filter(is_read));
    read.truncate(read.iter().rposition(|(_, name)| !name.is_empty()).map_or(0, |last| last + 1));
    let is_feature = |&&(column, name): &&(usize, &String)| Some(column) != header.label && !name.is_empty();
    let names = Vec::from_iter(read.iter().filter(is_feature).map(|(_, name)| name.to_string()));
    ensure!(!names.is_empty(), Data, "no column is left beside the label; name the features, and do not ignore all");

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
        for &(column, name) in &read {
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
                features.push(numbers.parse(cell, line).map_err(at)?);
            }
        }
        rows += 1;
    }
    ensure!(rows > 0, Data, "it has a header on line {}, but no rows", header.line);
    numbers.check()?;

    let legend = Legend { columns: names.iter().map(|name| key(name)).collect(), classes: labels.classes()? };
    let array = labels.array(&legend.classes)?;
    let labels = header.label.map(|_| LabelColumn { name: label.to_owned(), cells: Arc::new(labels), array });
    Ok(Table { legend, features: Array::new(&[rows, names.len()], &features)?, names, labels })
}

impl Table {
    /// The name of the features as one array.
    pub const FEATURES: &str = "features";

    /// The features as `f32`, and the labels if there are any.
    pub fn arrays(&self) -> Result<Arrays> {
        self.arrays_as(DType::F32)
    }

    /// The same, with features of this type.
    pub fn arrays_as(&self, dtype: DType) -> Result<Arrays> {
        let mut named = vec![(Self::FEATURES.to_owned(), self.features.cast(dtype)?.into())];
        if let Some(labels) = &self.labels {
            named.push((labels.name.clone(), labels.array.clone().into()));
        }
        Arrays::new(named)
    }

    /// The name of each feature, as the header has it.
    pub fn names(&self) -> &[String] {
        &self.names
    }

    /// The features as they were read, row after row.
    pub fn features(&self) -> &[f64] {
        self.features.as_slice().expect("they are kept as f64")
    }

    /// For each class that is written in ways that may mean different things, two of them.
    pub fn merged_classes(&self) -> Vec<[&str; 2]> {
        self.labels.as_ref().map_or(Vec::new(), |labels| labels.cells.merged())
    }

    /// Two classes that are in this order here, and in the other wherever capitals come first.
    pub fn reordered_classes(&self) -> Option<[&str; 2]> {
        self.labels.as_ref()?.cells.reordered()
    }

    /// Whether its labels are numbers that are taken as they are.
    pub fn has_plain_labels(&self) -> bool {
        self.labels.as_ref().is_some_and(|labels| !labels.cells.name(&self.legend.classes))
    }

    /// The names of the features that `legend` lacks.
    pub fn spare_columns(&self, legend: &Legend) -> Vec<&str> {
        let wanted: HashSet<&String> = legend.columns.iter().collect();
        let columns = self.legend.columns.iter().zip(&self.names);
        columns.filter(|(key, _)| !wanted.contains(key)).map(|(_, name)| name.as_str()).collect()
    }

    /// This table with its columns and classes in the order of another's, so that one model serves both.
    pub fn aligned(&self, legend: &Legend) -> Result<Self> {
        let own: HashMap<&String, usize> = self.legend.columns.iter().zip(0..).collect();
        let position = |name: &String| {
            let missing = || error!(Data, "it has no column {name:?}, which the model was trained on");
            own.get(name).copied().ok_or_else(missing)
        };
        let order: Vec<usize> = legend.columns.iter().map(position).collect::<Result<_>>()?;
        let is_sound = !order.is_empty() && HashSet::<&usize>::from_iter(&order).len() == order.len();
        ensure!(is_sound, Data, "the list of columns that was saved with the model is damaged");

        let rows = self.features().chunks_exact(self.names.len());
        let features = Vec::from_iter(rows.flat_map(|row| order.iter().map(|&column| row[column])));
        let mut labels = self.labels.clone();
        if let Some(labels) = &mut labels {
            labels.array = labels.cells.array(&legend.classes)?;
        }
        Ok(Self {
            legend: legend.clone(),
            names: order.iter().map(|&column| self.names[column].clone()).collect(),
            features: Array::new(&[self.features.shape()[0], order.len()], &features)?,
            labels,
        })
    }
}
