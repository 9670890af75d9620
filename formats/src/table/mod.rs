//! Tables: a column of labels, and columns of numbers, categories or sentences.

mod columns;
mod delimited;
mod header;
mod labels;
mod numbers;
#[cfg(feature = "parquet")]
mod parquet;
mod preparation;
mod totals;

use std::collections::{HashMap, HashSet};
use std::path::Path;
use std::sync::Arc;

use columns::{Cells, Feature};
pub use columns::{Choice, Columns, Role, Text};
pub use header::key;
pub use labels::{LabelColumn, list_classes};
use polyreme_core::{Array, DType, Result, ensure, error};
pub use preparation::{Preparation, Preparing};
use serde::{Deserialize, Serialize};

#[cfg(not(feature = "parquet"))]
use crate::absent::parquet;
use crate::{Arrays, file};

/// The most numbers of a table's features.
const MOST_NUMBERS: usize = 1 << 31;

/// What the positions in a table's arrays stand for.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Legend {
    /// The name of each column that the features are made of, in lower case.
    pub columns: Vec<String>,
    /// The text of each class, in lower case. Empty if the labels are numbers.
    pub classes: Vec<String>,
    /// What is done to each column. Empty if all are taken as they are.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub preparation: Vec<Preparation>,
}

/// A table in memory.
#[derive(Clone)]
pub struct Table {
    /// What its features and classes stand for.
    pub legend: Legend,
    /// As the legend numbers them.
    pub labels: Option<LabelColumn>,
    /// For each column with categories that the legend lacks: its name, and one of those.
    pub unknown: Vec<[String; 2]>,
    columns: Arc<[Feature]>,
    spare: Vec<String>,
    /// The name of each feature, as the header has it.
    names: Vec<String>,
    /// As `f64`, for the models that take more than `f32` holds.
    features: Array,
}

/// Whether a file is read as a table, by its name.
pub fn is_table(path: &Path) -> bool {
    match &*file::extension(path) {
        "gz" => ["csv", "tsv"].contains(&&*file::extension(&path.with_extension(""))),
        extension => ["csv", "tsv", "parquet", "pq"].contains(&extension),
    }
}

/// Reads the columns of a table.
pub fn read_columns(path: &Path, choice: &Choice) -> Result<Columns> {
    let is_parquet = ["parquet", "pq"].contains(&&*file::extension(path));
    if is_parquet { parquet::read(path, choice) } else { delimited::read(path, choice) }
}

/// Reads a table of numbers. If no column is called `label`, all are features.
pub fn read(path: &Path, label: &str) -> Result<Table> {
    let choice = Choice { label, role: &|_| Role::Number, known: &[], allows_gaps: false, is_for_prediction: false };
    Table::new(read_columns(path, &choice)?, Preparing::default())
}

impl Table {
    /// The name of the features as one array.
    pub const FEATURES: &str = "features";

    /// With a preparation that is learnt from all its rows.
    pub fn new(columns: Columns, how: Preparing) -> Result<Self> {
        ensure!(
            !columns.features.is_empty(),
            Data,
            "no column is left beside the label; name the features, and do not ignore all"
        );
        let rows = Vec::from_iter(0..columns.rows);
        Self::without_features(columns)?.learnt_from(&rows, how)
    }

    /// With the columns of another table, prepared as they were there, and with classes of its own.
    pub fn like(columns: Columns, legend: &Legend) -> Result<Self> {
        Self::without_features(columns)?.with_columns(legend)
    }

    fn without_features(columns: Columns) -> Result<Self> {
        Ok(Self {
            legend: Legend::default(),
            labels: columns.labels,
            unknown: Vec::new(),
            columns: columns.features.into(),
            spare: columns.spare,
            names: Vec::new(),
            features: Array::zeros(DType::F64, &[columns.rows, 0])?,
        })
    }

    /// With a preparation that is learnt from some of its rows.
    pub fn learnt_from(&self, rows: &[usize], how: Preparing) -> Result<Self> {
        let learnt = self.columns.iter().map(|feature| Preparation::learn(feature, rows, how));
        let mut legend = Legend {
            columns: self.columns.iter().map(|feature| key(&feature.name)).collect(),
            classes: Vec::new(),
            preparation: learnt.collect::<Result<_>>()?,
        };
        if legend.preparation.iter().all(|own| *own == Preparation::default()) {
            legend.preparation.clear();
        }
        self.with_columns(&legend)
    }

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

    /// The name of each feature, as the header has it. That of a category is `column=category`.
    pub fn names(&self) -> &[String] {
        &self.names
    }

    /// The features, row after row.
    pub fn features(&self) -> &[f64] {
        self.features.as_slice().expect("they are kept as f64")
    }

    /// Its columns of numbers as they were read, with NaN for a gap, and their names.
    pub fn numbers(&self) -> impl Iterator<Item = (&str, &[f64])> {
        let used: HashSet<&String> = self.legend.columns.iter().collect();
        self.columns.iter().filter_map(move |feature| match &feature.cells {
            Cells::Numbers(numbers) if used.contains(&key(&feature.name)) => Some((&*feature.name, &numbers[..])),
            _ => None,
        })
    }

    /// The names of the columns that its legend lacks, and that have not been ignored.
    pub fn spare_columns(&self) -> Vec<&str> {
        let used: HashSet<&String> = self.legend.columns.iter().collect();
        let names = self.columns.iter().map(|feature| &feature.name).filter(|name| !used.contains(&key(name)));
        names.chain(&self.spare).map(String::as_str).collect()
    }

    /// This table with its columns and classes as another has them, so that one model serves both.
    pub fn aligned(&self, legend: &Legend) -> Result<Self> {
        self.with_columns(legend)?.with_classes(&legend.classes)
    }

    /// With its labels numbered as these classes are.
    pub fn with_classes(mut self, classes: &[String]) -> Result<Self> {
        self.labels = self.labels.map(|labels| labels.aligned(classes)).transpose()?;
        self.legend.classes = classes.iter().map(|class| key(class)).collect();
        Ok(self)
    }

    /// With the columns of a legend, in its order and under its preparation.
    pub fn with_columns(&self, legend: &Legend) -> Result<Self> {
        if (&legend.columns, &legend.preparation) == (&self.legend.columns, &self.legend.preparation)
            && !self.names.is_empty()
        {
            return Ok(self.clone());
        }
        let is_sound = !legend.columns.is_empty()
            && HashSet::<&String>::from_iter(&legend.columns).len() == legend.columns.len()
            && [0, legend.columns.len()].contains(&legend.preparation.len());
        ensure!(is_sound, Data, "the list of columns that was saved with the model is damaged");

        let own: HashMap<String, &Feature> = self.columns.iter().map(|feature| (key(&feature.name), feature)).collect();
        let plain = Preparation::default();
        let mut names = Vec::new();
        let mut steps = Vec::new();
        for (position, name) in legend.columns.iter().enumerate() {
            let feature = own
                .get(name)
                .ok_or_else(|| error!(Data, "it has no column {name:?}, which the model was trained on"))?;
            let preparation = legend.preparation.get(position).unwrap_or(&plain);
            steps.push((*feature, preparation, names.len()));
            names.extend(preparation.names(&feature.name));
        }

        let rows = self.features.shape()[0];
        ensure!(
            rows.saturating_mul(names.len()) <= MOST_NUMBERS,
            Data,
            "its {rows} rows of {} features are over 2^31 numbers; use fewer categories, or arrays in an .npz file",
            names.len()
        );
        let mut features = Array::zeros(DType::F64, &[rows, names.len()])?;
        let mut unknown = Vec::new();
        for (feature, preparation, first) in steps {
            let rows = features.as_mut_slice::<f64>()?.chunks_exact_mut(names.len()).map(|row| &mut row[first..]);
            unknown.extend(preparation.apply(feature, rows)?.map(|category| [feature.name.clone(), category]));
        }
        let classes = self.labels.as_ref().map_or(Vec::new(), LabelColumn::keys);
        Ok(Self { legend: Legend { classes, ..legend.clone() }, unknown, names, features, ..self.clone() })
    }
}
