//! The label column of a table: whole numbers, real numbers, or the names of classes.

use std::collections::BTreeSet;

use polyreme_core::{Array, Result, bail};

use super::header::key;

#[derive(Default)]
pub(super) struct Labels {
    texts: Vec<String>,
    numbers: Vec<f64>,
    /// The first cell that is no number, and its line.
    first_text: Option<(String, u64)>,
}

impl Labels {
    pub fn push(&mut self, cell: &str, number: Option<f64>, line: u64) {
        self.texts.push(key(cell));
        match number {
            Some(number) => self.numbers.push(number),
            None => _ = self.first_text.get_or_insert_with(|| (cell.to_owned(), line)),
        }
    }

    /// The labels, and the classes that they number, in alphabetical order.
    pub fn finish(self) -> Result<(Array, Vec<String>)> {
        let (rows, numbers) = (self.texts.len(), self.numbers);
        match self.first_text {
            None if numbers.iter().all(|number| number.fract() == 0.0 && number.abs() < 1e15) => {
                Ok((Array::new(&[rows], &numbers.iter().map(|&number| number as i64).collect::<Vec<_>>())?, Vec::new()))
            }
            None => Ok((Array::new(&[rows], &numbers)?, Vec::new())),
            // A slip among numbers would otherwise turn every number into a class of its own.
            Some((cell, line)) if 2 * numbers.len() >= rows => {
                bail!(
                    Data,
                    "the label on line {line}, {cell:?}, is not a number, though most are; correct it or remove the row"
                )
            }
            Some(_) => {
                let classes: Vec<String> = self.texts.iter().collect::<BTreeSet<_>>().into_iter().cloned().collect();
                let labels: Vec<i64> =
                    self.texts.iter().map(|text| classes.partition_point(|class| class < text) as i64).collect();
                Ok((Array::new(&[rows], &labels)?, classes))
            }
        }
    }
}
