//! A column of labels: whole numbers, real numbers, or the names of classes.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use polyreme_core::{Array, DType, Result, bail, ensure};
use unicode_normalization::UnicodeNormalization;

use super::header::key;

/// Labels, and the classes by which they are numbered.
#[derive(Clone)]
pub struct LabelColumn {
    /// The name of its field.
    pub name: String,
    /// The name of each class, as it is written. Empty if the labels are numbers.
    pub classes: Vec<String>,
    /// The number of each row.
    pub array: Array,
    cells: Arc<Labels>,
    /// Whether its classes have come with an order.
    is_ordered: bool,
}

impl LabelColumn {
    pub(super) fn new(name: &str, cells: Labels) -> Result<Self> {
        let classes = cells.classes()?;
        let array = cells.array(&keys(&classes))?;
        Ok(Self { name: name.to_owned(), classes, array, cells: Arc::new(cells), is_ordered: false })
    }

    /// Of the names of classes, which are numbered in alphabetical order.
    pub fn of_names(name: &str, rows: &[String]) -> Result<Self> {
        let mut cells = Labels::default();
        for (row, text) in rows.iter().enumerate() {
            ensure!(!text.trim().is_empty(), Data, "the label of sample {row} (counted from 0) is empty; fill it in");
            cells.push(text.trim(), None, 0);
        }
        Self::new(name, cells)
    }

    /// Of each row's position among some classes.
    pub(crate) fn of_positions(name: &str, classes: Vec<String>, rows: &[usize]) -> Result<Self> {
        let mut seen = HashMap::new();
        for class in &classes {
            if let Some(other) = seen.insert(key(class), class) {
                bail!(
                    Data,
                    "the classes {other:?} and {class:?} differ only in letter case or spaces; rename or join them"
                );
            }
        }
        let mut cells = Labels::default();
        for &class in rows.iter() {
            cells.push(&classes[class], None, 0);
        }
        let array = cells.array(&keys(&classes))?;
        Ok(Self { name: name.to_owned(), classes, array, cells: Arc::new(cells), is_ordered: true })
    }

    /// Its classes, in the form in which they are compared.
    pub fn keys(&self) -> Vec<String> {
        keys(&self.classes)
    }

    /// The same labels, numbered as other `classes` are.
    pub fn aligned(&self, classes: &[String]) -> Result<Self> {
        Ok(Self { classes: classes.to_vec(), array: self.cells.array(&keys(classes))?, ..self.clone() })
    }

    /// For each class that is written in ways that may mean different things, two of them.
    pub fn merged(&self) -> Vec<[&str; 2]> {
        if self.is_ordered { Vec::new() } else { self.cells.merged() }
    }

    /// Two classes that are in this order here, and in the other wherever capitals come first.
    pub fn reordered(&self) -> Option<[&str; 2]> {
        self.cells.reordered().filter(|_| !self.is_ordered)
    }

    /// Whether its labels are numbers that are taken as they are.
    pub fn is_plain(&self) -> bool {
        !self.cells.name(&self.keys())
    }
}

fn keys(classes: &[String]) -> Vec<String> {
    classes.iter().map(|class| key(class)).collect()
}

/// The cells of the column.
#[derive(Default)]
pub(super) struct Labels {
    /// Each different cell, as it is written, and its position among them.
    spellings: HashMap<String, usize>,
    /// That position for each row.
    rows: Vec<usize>,
    numbers: Vec<f64>,
    /// The first cell that is no number, and its line.
    first_text: Option<(String, u64)>,
}

/// The form in which classes are compared. Programs write a whole number among words as `1` or as `1.0`.
pub(super) fn class_key(name: &str) -> String {
    let key = key(name);
    let is_digits = |text: &str| !text.is_empty() && text.bytes().all(|byte| byte.is_ascii_digit());
    match key.trim_end_matches('0').strip_suffix(['.', ',']) {
        Some(whole) if key.ends_with('0') && is_digits(whole.trim_start_matches('-')) => whole.to_owned(),
        _ => key,
    }
}

/// The first classes with their numbers, for a message.
pub fn list_classes(classes: &[String]) -> String {
    const SHOWN: usize = 6;
    let shown = classes.iter().take(SHOWN).enumerate().map(|(number, class)| format!("{class:?} = {number}"));
    let more = if classes.len() > SHOWN { ", ..." } else { "" };
    format!("{}{more}", Vec::from_iter(shown).join(", "))
}

impl Labels {
    pub fn push(&mut self, cell: &str, number: Option<f64>, line: u64) {
        let next = self.spellings.len();
        let known = self.spellings.get(cell).copied();
        self.rows.push(known.unwrap_or_else(|| *self.spellings.entry(cell.to_owned()).or_insert(next)));
        match number {
            Some(number) => self.numbers.push(number),
            None => _ = self.first_text.get_or_insert_with(|| (cell.to_owned(), line)),
        }
    }

    pub fn are_numbers(&self) -> bool {
        self.first_text.is_none()
    }

    /// The spellings of each class, in order, by its [`class_key`]. Numbers have no classes.
    fn groups(&self) -> BTreeMap<String, Vec<&str>> {
        let mut groups = BTreeMap::<String, Vec<&str>>::new();
        if self.are_numbers() {
            return groups;
        }
        for spelling in self.spellings.keys() {
            groups.entry(class_key(spelling)).or_default().push(spelling);
        }
        for spellings in groups.values_mut() {
            spellings.sort_unstable();
        }
        groups
    }

    /// A spelling of each of its own classes, in alphabetical order.
    pub fn classes(&self) -> Result<Vec<String>> {
        // A slip among numbers would otherwise turn every number into a class of its own.
        if let Some((cell, line)) = &self.first_text {
            ensure!(
                2 * self.numbers.len() < self.rows.len(),
                Data,
                "the label on line {line}, {cell:?}, is not a number, though most are; correct it or remove the row"
            );
        }

        let mut classes = Vec::from_iter(self.groups().values().map(|spellings| spellings[0].to_owned()));
        classes.sort_by_cached_key(|class| key(class));
        Ok(classes)
    }

    /// For each class that is written in ways that may mean different things, two of them.
    pub fn merged(&self) -> Vec<[&str; 2]> {
        let is_number = |text: &str| text.replace(',', ".").parse::<f64>().is_ok_and(f64::is_finite);
        let mut merged = Vec::new();
        for spellings in self.groups().into_values() {
            let first = spellings[0];
            if let Some(other) = spellings.into_iter().find(|other| !is_number(other) && other.nfc().ne(first.nfc())) {
                merged.push([first, other]);
            }
        }
        merged
    }

    /// Two classes that are in this order here, and in the other wherever capitals come first.
    pub fn reordered(&self) -> Option<[&str; 2]> {
        let names = Vec::from_iter(self.groups().into_values().map(|spellings| spellings[0]));
        names.windows(2).find(|pair| pair[0] > pair[1]).map(|pair| [pair[0], pair[1]])
    }

    /// Whether its cells name these classes, and do not count them.
    pub fn name(&self, classes: &[String]) -> bool {
        if !self.are_numbers() {
            return true;
        }
        let is_numeral = |class: &String| class.parse::<f64>().is_ok() || ["true", "false"].contains(&class.as_str());
        classes.iter().any(is_numeral)
    }

    /// Each row's position among `classes`, or else its own number.
    pub fn array(&self, classes: &[String]) -> Result<Array> {
        let shape = [self.rows.len()];
        if self.name(classes) {
            let positions = self.positions(classes)?;
            return Array::new(&shape, &Vec::from_iter(self.rows.iter().map(|&spelling| positions[spelling])));
        }

        let are_whole = self.numbers.iter().all(|number| number.fract() == 0.0 && number.abs() < 1e15);
        Array::from_f64s(if are_whole { DType::I64 } else { DType::F64 }, &shape, &self.numbers)
    }

    /// Each spelling's position among `classes`.
    fn positions(&self, classes: &[String]) -> Result<Vec<i64>> {
        if let (Some((word, _)), []) = (&self.first_text, classes) {
            bail!(
                Data,
                "it has the label {word:?}, but the model was trained on numbers; write those in place of words"
            );
        }

        // The first release kept "1" and "1.0" apart, so a class's very name goes first.
        let alike = classes.iter().map(|class| class_key(class)).zip(0..);
        let known: HashMap<String, i64> = alike.chain(classes.iter().cloned().zip(0..)).collect();

        let mut spellings = Vec::from_iter(&self.spellings);
        spellings.sort_unstable_by_key(|&(_, order)| order);
        let position = |(spelling, _): (&String, _)| match known.get(&key(spelling)).or(known.get(&class_key(spelling)))
        {
            Some(&position) => Ok(position),
            None => bail!(
                Data,
                "it has the label {spelling:?}, but the model was trained on {}; correct it, or remove those rows",
                list_classes(classes)
            ),
        };
        spellings.into_iter().map(position).collect()
    }
}
