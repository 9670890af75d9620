//! Collects the cells of a table into columns, each as what it is meant to be.

use std::borrow::Cow;
use std::collections::HashMap;

use polyreme_core::{Result, bail, ensure};

use super::header::key;
use super::labels::{LabelColumn, Labels, class_key};
use super::numbers::Numbers;
use super::totals::end_in_sums;

/// What programs write for a gap.
const GAPS: [&str; 9] = ["", "NA", "N/A", "n/a", "#N/A", "NULL", "null", "NaN", "nan"];

/// The most categories of a column. Each becomes a feature.
const MOST_CATEGORIES: usize = 4096;

/// What a column other than the label is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    /// A feature.
    Number,
    /// A feature for each different cell.
    Category,
    /// Text for a tokenizer.
    Sentence,
    /// The user has left it out.
    Ignored,
    /// The model has been trained without it.
    Spare,
}

/// How a table is read.
pub struct Choice<'a> {
    /// The name of the labels' column.
    pub label: &'a str,
    /// The role of each other column, by its name.
    pub role: &'a dyn Fn(&str) -> Role,
    /// The [keys](key) of columns that it is known to have.
    pub known: &'a [String],
    /// Whether features may have gaps.
    pub allows_gaps: bool,
    /// Whether all that is no feature is kept as text, the labels too.
    pub is_for_prediction: bool,
}

/// A column as it is written.
#[derive(Clone, Debug)]
pub struct Text {
    /// As the header has it.
    pub name: String,
    /// One for each row.
    pub cells: Vec<String>,
}

pub(super) struct Feature {
    pub name: String,
    pub cells: Cells,
}

pub(super) enum Cells {
    /// A gap is NaN.
    Numbers(Vec<f64>),
    Categories(Categories),
}

#[derive(Clone, Default)]
pub(super) struct Categories {
    /// The different ones, as they are compared. A gap is empty.
    pub keys: Vec<String>,
    /// Each row's position among those.
    pub rows: Vec<usize>,
    positions: HashMap<String, usize>,
    by_spelling: HashMap<String, usize>,
}

impl Categories {
    pub fn push(&mut self, cell: &str) {
        if !self.by_spelling.contains_key(cell) {
            let position = *self.positions.entry(class_key(cell)).or_insert_with_key(|key| {
                self.keys.push(key.clone());
                self.keys.len() - 1
            });
            self.by_spelling.insert(cell.to_owned(), position);
        }
        self.rows.push(self.by_spelling[cell]);
    }
}

/// All that has been read of a table.
#[derive(Default)]
pub struct Columns {
    pub(super) features: Vec<Feature>,
    /// The number of rows.
    pub rows: usize,
    /// Unless it has none, or is for prediction.
    pub labels: Option<LabelColumn>,
    /// The columns of sentences.
    pub sentences: Vec<Text>,
    /// For prediction, the columns that are no features.
    pub carried: Vec<Text>,
    /// The names of the spare columns.
    pub spare: Vec<String>,
}

pub(super) enum Cell<'a> {
    Text(Cow<'a, str>),
    /// Of a file that has types. Its text is only made when it is asked for.
    #[cfg_attr(not(feature = "parquet"), expect(dead_code))]
    Number(f64, &'a dyn std::fmt::Display),
}

impl Cell<'_> {
    fn text(&self) -> Cow<'_, str> {
        match self {
            Self::Text(text) => text.trim().into(),
            Self::Number(_, written) => written.to_string().into(),
        }
    }

    fn is_gap(&self) -> bool {
        match self {
            Self::Text(text) => GAPS.contains(&text.trim()),
            Self::Number(number, _) => number.is_nan(),
        }
    }
}

#[derive(Clone, Copy)]
enum Target {
    Label,
    Feature(usize),
    Sentence(usize),
    None,
}

pub(super) struct Collector {
    columns: Columns,
    /// For each column of the file: where its cells go, and where they are carried.
    targets: Vec<(Target, Option<usize>)>,
    labels: Labels,
    label: Option<String>,
    numbers: Numbers,
    allows_gaps: bool,
}

impl Collector {
    /// A column without a name is only carried, and only if it is the first: pandas and R write row numbers there.
    pub fn new(names: &[String], choice: &Choice, delimiter: u8) -> Self {
        let mut columns = Columns::default();
        let mut targets = Vec::new();
        let mut label = None;
        for (position, name) in names.iter().enumerate() {
            let text = || Text { name: name.clone(), cells: Vec::new() };
            let is_label = key(name) == key(choice.label);
            let role = if is_label || name.is_empty() { Role::Ignored } else { (choice.role)(name) };
            let mut add_feature = |cells| {
                columns.features.push(Feature { name: name.clone(), cells });
                Target::Feature(columns.features.len() - 1)
            };
            let target = match role {
                Role::Number => add_feature(Cells::Numbers(Vec::new())),
                Role::Category => add_feature(Cells::Categories(Categories::default())),
                Role::Sentence => {
                    columns.sentences.push(text());
                    Target::Sentence(columns.sentences.len() - 1)
                }
                Role::Ignored if is_label && !choice.is_for_prediction => {
                    label = Some(choice.label.to_owned());
                    Target::Label
                }
                Role::Ignored => Target::None,
                Role::Spare => {
                    columns.spare.push(name.clone());
                    Target::None
                }
            };
            let is_margin = name.is_empty() && position > 0;
            let is_carried = choice.is_for_prediction && !is_margin && !matches!(target, Target::Feature(_));
            targets.push((target, is_carried.then_some(columns.carried.len())));
            columns.carried.extend(is_carried.then(text));
        }
        let numbers = Numbers::new(delimiter);
        Self { columns, targets, labels: Labels::default(), label, numbers, allows_gaps: choice.allows_gaps }
    }

    /// Whether the cells of a column are parsed.
    pub fn parses(&self, column: usize) -> bool {
        !matches!(self.targets[column].0, Target::None)
    }

    pub fn push(&mut self, column: usize, cell: Cell, line: u64) -> Result<()> {
        let (target, carried) = self.targets[column];
        if let Some(carried) = carried {
            self.columns.carried[carried].cells.push(cell.text().into_owned());
        }
        match target {
            Target::None => {}
            Target::Sentence(column) => self.columns.sentences[column].cells.push(cell.text().into_owned()),
            Target::Label => {
                ensure!(!cell.is_gap(), Data, "the value is missing ({:?}); fill it in or remove the row", cell.text());
                let number = parse(&mut self.numbers, &cell, line).ok();
                self.labels.push(&cell.text(), number, line);
            }
            Target::Feature(column) => {
                let is_gap = cell.is_gap();
                ensure!(
                    !is_gap || self.allows_gaps,
                    Data,
                    "the value is missing ({:?}); fill it in, remove the row, or train with --fill-missing",
                    cell.text()
                );
                match &mut self.columns.features[column].cells {
                    Cells::Numbers(numbers) if is_gap => numbers.push(f64::NAN),
                    Cells::Numbers(numbers) => numbers.push(parse(&mut self.numbers, &cell, line)?),
                    Cells::Categories(categories) => {
                        categories.push(&if is_gap { "".into() } else { cell.text() });
                        ensure!(
                            categories.keys.len() <= MOST_CATEGORIES,
                            Data,
                            "it has over {MOST_CATEGORIES} categories; leave it out with --ignore, or give sentences to --text"
                        );
                    }
                }
            }
        }
        Ok(())
    }

    pub fn end_row(&mut self) {
        self.columns.rows += 1;
    }

    pub fn finish(mut self) -> Result<Columns> {
        self.numbers.check()?;
        self.columns.labels = self.label.map(|name| LabelColumn::new(&name, self.labels)).transpose()?;
        ensure!(
            !self.columns.end_in_sums(),
            Data,
            "its last row holds the sums of the rows above; remove it, or move it up if it is a sample"
        );
        Ok(self.columns)
    }
}

impl Columns {
    fn end_in_sums(&self) -> bool {
        let features = self.features.iter().filter_map(|feature| match &feature.cells {
            Cells::Numbers(numbers) => Some(&numbers[..]),
            Cells::Categories(_) => None,
        });
        let numeric_labels = self.labels.as_ref().filter(|labels| labels.classes.is_empty());
        let labels = numeric_labels.map(|labels| labels.array.to_f64s());
        end_in_sums(features.chain(labels.as_deref()))
    }
}

fn parse(numbers: &mut Numbers, cell: &Cell, line: u64) -> Result<f64> {
    match *cell {
        Cell::Text(ref text) => numbers.parse(text.trim(), line),
        Cell::Number(number, _) if (number as f32).is_finite() => Ok(number),
        Cell::Number(_, written) => bail!(Data, "{written} is not a finite number; replace it or remove the row"),
    }
}
