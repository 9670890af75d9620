//! What makes features of a column: categories, a filling for gaps, and a standard scale. It is learnt from the training rows.

use std::collections::{BTreeSet, HashMap};

use polyreme_core::{Result, bail, ensure};
use serde::{Deserialize, Serialize};

use super::columns::{Categories, Cells, Feature};

/// What is done to all columns of numbers.
#[derive(Clone, Copy, Debug, Default)]
pub struct Preparing {
    /// Whether a gap gets the column's mean.
    pub fills: bool,
    /// Whether each column gets mean 0 and variance 1.
    pub standardizes: bool,
}

/// That of one column.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Preparation {
    /// Each is a feature of 0 or 1. A gap is the empty one. A column of numbers has none.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub categories: Vec<String>,
    /// What a gap becomes.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub fill: Option<f64>,
    /// What is subtracted, and what that is then divided by.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub scale: Option<[f64; 2]>,
}

impl Preparation {
    pub(super) fn learn(feature: &Feature, rows: &[usize], how: Preparing) -> Result<Self> {
        let numbers = match &feature.cells {
            Cells::Categories(own) => {
                let seen = BTreeSet::from_iter(rows.iter().map(|&row| own.rows[row]));
                let categories = BTreeSet::from_iter(seen.into_iter().map(|position| own.keys[position].clone()));
                return Ok(Self { categories: categories.into_iter().collect(), ..Self::default() });
            }
            Cells::Numbers(_) if !how.fills && !how.standardizes => return Ok(Self::default()),
            Cells::Numbers(numbers) => rows.iter().map(|&row| numbers[row]).filter(|number| !number.is_nan()),
        };
        let Some(first) = numbers.clone().next() else {
            bail!(Data, "the column {:?} has only gaps; leave it out with --ignore", feature.name)
        };
        // About the first, so that a constant column has no variance at all.
        let mean = first + numbers.clone().map(|number| number - first).sum::<f64>() / numbers.clone().count() as f64;
        let variance = numbers.map(|number| (number - mean).powi(2)).sum::<f64>() / rows.len() as f64;
        let deviation = if variance > 0.0 { variance.sqrt() } else { 1.0 };
        Ok(Self {
            categories: Vec::new(),
            fill: how.fills.then_some(mean),
            scale: how.standardizes.then_some([mean, deviation]),
        })
    }

    /// The names of the features that it makes of a column.
    pub(super) fn names(&self, column: &str) -> Vec<String> {
        if self.categories.is_empty() {
            return vec![column.to_owned()];
        }
        self.categories.iter().map(|category| format!("{column}={category}")).collect()
    }

    /// Writes its features at the start of each row, which holds zeros. It gives a category that it does not know, if any.
    pub(super) fn apply<'a>(
        &self,
        feature: &Feature,
        rows: impl Iterator<Item = &'a mut [f64]>,
    ) -> Result<Option<String>> {
        let name = &feature.name;
        match &feature.cells {
            Cells::Numbers(numbers) if self.categories.is_empty() => {
                let [mean, deviation] = self.scale.unwrap_or([0.0, 1.0]);
                for (row, &number) in rows.zip(numbers) {
                    let filled = if number.is_nan() { self.fill } else { Some(number) };
                    let Some(filled) = filled else {
                        bail!(
                            Data,
                            "the column {name:?} has a gap, but the model was trained without --fill-missing; fill it in"
                        )
                    };
                    row[0] = (filled - mean) / deviation;
                }
                Ok(None)
            }
            Cells::Numbers(numbers) => {
                let mut own = Categories::default();
                numbers
                    .iter()
                    .for_each(|number| own.push(&if number.is_nan() { String::new() } else { number.to_string() }));
                Ok(self.mark(&own, rows))
            }
            Cells::Categories(own) => {
                ensure!(
                    !self.categories.is_empty(),
                    Data,
                    "the model takes the column {name:?} as numbers; leave out --categorical"
                );
                Ok(self.mark(own, rows))
            }
        }
    }

    fn mark<'a>(&self, own: &Categories, rows: impl Iterator<Item = &'a mut [f64]>) -> Option<String> {
        let known: HashMap<&String, usize> = self.categories.iter().zip(0..).collect();
        let positions = Vec::from_iter(own.keys.iter().map(|key| known.get(key).copied()));
        for (row, &category) in rows.zip(&own.rows) {
            if let Some(position) = positions[category] {
                row[position] = 1.0;
            }
        }
        own.keys.iter().find(|key| !key.is_empty() && !known.contains_key(key)).cloned()
    }
}
