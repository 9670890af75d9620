//! Samples to train on, and how they are batched.

mod classes;
mod convert;
mod digits;
mod epoch;
mod generate;
mod globs;
mod hold_out;
mod identifiers;
mod loader;
mod open;
mod options;
pub(crate) mod packed;
mod precision;
mod process;
mod registry;
mod scale;
mod trained;
mod view;

use std::fmt;
use std::sync::Arc;

pub use epoch::{Epoch, Loaded};
pub use loader::{DataLoader, Workers};
pub use options::{Augmentation, DataOptions, Normalization};
use packed::Packed;
use polyreme_core::ir::Type;
use polyreme_core::reader::{Augment, Batching, Samples, Source};
use polyreme_core::{bail, error, with_element};
use polyreme_formats::language::Corpus;
use polyreme_formats::sentences::Sentences;
use polyreme_formats::table::{Preparing, Table, Text, key};
use polyreme_formats::{Arrays, Unread};
pub use registry::{Registry, Sources};
pub(crate) use scale::Bytes;
use trained::Trained;
pub(crate) use trained::saved_note;
use view::View;

use crate::model::BATCH;
use crate::{Array, Dataset, Dim, Element, Field, Graph, Result};

/// A dataset, the name of its label, and perhaps a test set that came with it. Clones share the samples.
#[derive(Clone)]
pub struct Data {
    samples: Content,
    /// Whether its samples lie in files or arrays, and so are cheap to read and the same each time.
    is_stored: bool,
    augment: Vec<Arc<Augment>>,
    /// How a worker process makes the same.
    recipe: Option<registry::Recipe>,
    /// What errors call it.
    source: String,
    label: String,
    /// What to do, if it is of a kind that has its labels elsewhere, and has none.
    lacks_labels: Option<&'static str>,
    table: Option<Table>,
    /// What the table's preparation has been learnt by, unless it is a trained model's.
    preparing: Option<Preparing>,
    /// What the samples are put together from, if they are.
    view: Option<View>,
    /// The columns that predictions are written beside.
    pub(crate) carried: Arc<[Text]>,
    test: Option<Box<Data>>,
    /// Whether its first field gives the bytes of a file divided by 255.
    has_pixels: bool,
    /// Whether the model that it is meant for takes numbers that `f32` cannot hold.
    is_exact: bool,
    unread: Vec<Unread>,
    /// What the model that it is meant for has been trained on, unless that model is new.
    trained: Option<Trained>,
    warnings: Vec<Warning>,
}

#[derive(Clone)]
enum Content {
    /// Each sample is a row of a batch.
    Rows(Samples),
    Packed(Packed, Vec<Field>),
}

/// Something that the user should know of how the data has been read.
#[derive(Clone)]
struct Warning {
    text: String,
    /// Whether it matters only where a model learns from the data.
    is_for_training: bool,
}

impl Data {
    /// Samples from a source of your own. The label is the field called `label`.
    pub fn new(dataset: impl Dataset + 'static) -> Self {
        Self::of(Samples::Indexed(Arc::new(dataset)))
    }

    fn of(samples: Samples) -> Self {
        Self::of_content(Content::Rows(samples))
    }

    pub(crate) fn of_corpus(mut corpus: Corpus, source: String) -> Self {
        let warnings = std::mem::take(&mut corpus.warnings);
        let packed = Packed { corpus: Arc::new(corpus), keeps_rows_apart: false, rows: None };
        let fields = packed.fields();
        let mut data = Self { source, ..Self::of_content(Content::Packed(packed, fields)) };
        for warning in warnings {
            data.warn(warning);
        }
        data
    }

    fn of_content(samples: Content) -> Self {
        Self {
            samples,
            is_stored: false,
            augment: Vec::new(),
            recipe: None,
            source: "the data".to_owned(),
            label: "label".to_owned(),
            lacks_labels: None,
            table: None,
            preparing: None,
            view: None,
            carried: Arc::default(),
            test: None,
            has_pixels: false,
            is_exact: false,
            unread: Vec::new(),
            trained: None,
            warnings: Vec::new(),
        }
    }

    /// Samples that are the rows of named arrays. The label is the array called `label`.
    pub fn from_arrays<S: Into<String>>(arrays: impl IntoIterator<Item = (S, Array)>) -> Result<Self> {
        Arrays::new(arrays.into_iter().map(|(name, array)| (name.into(), array.into())))
            .map(|arrays| Self { is_stored: true, ..Self::new(arrays) })
    }

    /// The parts of each sample.
    pub fn fields(&self) -> &[Field] {
        match &self.samples {
            Content::Rows(samples) => samples.fields(),
            Content::Packed(_, fields) => fields,
        }
    }

    /// The number of samples, unless they come from a generator.
    pub fn samples(&self) -> Option<usize> {
        match &self.samples {
            Content::Rows(_) => Some(self.dataset()?.len()),
            Content::Packed(packed, _) => Some(packed.len()),
        }
    }

    fn dataset(&self) -> Option<&dyn Dataset> {
        match &self.samples {
            Content::Rows(Samples::Indexed(dataset)) => Some(&**dataset),
            Content::Rows(Samples::Assembled(dataset)) => Some(&**dataset),
            _ => None,
        }
    }

    pub(crate) fn is_packed(&self) -> bool {
        matches!(self.samples, Content::Packed(..))
    }

    /// If its rows differ in length, the sequences and their length in a batch of its longest rows.
    pub(crate) fn largest_batch(&self, size: usize, shards: usize) -> Option<[usize; 2]> {
        match &self.samples {
            Content::Packed(packed, _) => Some(packed.largest_batch(size, shards)),
            Content::Rows(_) => Some([size, self.sentences()?.fields()[0].shape[0]]),
        }
    }

    /// For a model that draws random numbers.
    pub(crate) fn keep_rows_apart(&mut self) {
        if let Content::Packed(packed, _) = &mut self.samples {
            packed.keeps_rows_apart = true;
        }
    }

    /// That of a batch of one of its fields.
    pub(crate) fn type_of(&self, field: &Field) -> Type {
        let mut shape = vec![BATCH];
        let is_padded = self.sentences().is_some_and(|sentences| !sentences.is_fixed && !field.shape.is_empty());
        if is_padded || self.is_packed() {
            shape.push(Dim::Named(packed::LENGTH));
        } else {
            shape.extend(field.shape.iter().map(|&size| Dim::Fixed(size)));
        }
        Type::new(field.dtype, &shape[..])
    }

    fn source(&self, batching: Batching) -> Box<dyn Source> {
        match &self.samples {
            Content::Rows(samples) => samples.source(batching, &self.augment),
            Content::Packed(packed, _) => packed.source(batching),
        }
    }

    /// The test set that came with it: a folder's, or what has been [held out](Self::hold_out).
    pub fn test(&self) -> Option<&Self> {
        self.test.as_deref()
    }

    /// The field of this name, or else of this name in another letter case.
    pub(crate) fn position(&self, name: &str) -> Option<usize> {
        let position = |same: fn(&str, &str) -> bool| self.fields().iter().position(|field| same(&field.name, name));
        position(|a, b| a == b).or_else(|| position(|a, b| a.trim().eq_ignore_ascii_case(b.trim())))
    }

    pub(crate) fn column(&self, name: &str) -> Option<usize> {
        let table = self.table.as_ref()?;
        let wanted = key(name);
        if table.legend.preparation.is_empty() {
            return table.legend.columns.iter().position(|column| *column == wanted);
        }
        table.names().iter().position(|column| key(column) == wanted)
    }

    /// The name of each class, as it is written, if its labels are names.
    pub(crate) fn classes(&self) -> &[String] {
        self.label_column().map_or(&[], |labels| &labels.classes)
    }

    /// The first names of its fields or columns, for errors.
    pub(crate) fn names(&self) -> Vec<&str> {
        let columns = self.table.iter().flat_map(|table| &table.legend.columns);
        let fields = self.fields().iter().skip(usize::from(self.table.is_some())).map(|field| &field.name);
        fields.chain(columns).map(String::as_str).take(40).collect()
    }

    /// Refuses the name of an array that its file has, but that could not be read.
    pub(crate) fn check_read(&self, wanted: &str) -> Result<()> {
        let unread = self.unread.iter().find(|unread| unread.name.trim().eq_ignore_ascii_case(wanted.trim()));
        if let (Some(Unread { name, content, .. }), None) = (unread, self.position(wanted)) {
            bail!(
                Data,
                "cannot read {name:?} in {self}: it holds {content}; save it as float32 or int64{}",
                if wanted == self.label { ", or the names of classes with .astype(str)" } else { "" }
            );
        }
        Ok(())
    }

    pub(crate) fn label(&self) -> Result<usize> {
        self.check_read(&self.label)?;
        if let Some(advice) = self.lacks_labels {
            bail!(Data, "{self} has no labels; {advice}");
        }
        let missing = || {
            error!(
                Data,
                "{self} has no {:?}; it has {:?}, so rename the label, or choose it among these (--label); a file's arrays \
                 of objects are not read",
                self.label,
                self.names()
            )
        };
        self.position(&self.label).ok_or_else(missing)
    }

    fn warn(&mut self, text: String) {
        self.warnings.push(Warning { text, is_for_training: false });
    }

    fn warn_in_training(&mut self, text: String) {
        self.warnings.push(Warning { text, is_for_training: true });
    }

    /// Hands its warnings to a graph that reads it.
    fn pass_warnings(&self, graph: &Graph) {
        if let Some(sentences) = self.sentences().filter(|sentences| sentences.truncated > 0) {
            let Sentences { truncated, tokenizing, .. } = sentences;
            let context = tokenizing.context;
            graph.warn(format!(
                "the rows of {self} with over {context} tokens ({truncated} of {}) lose their end; --context sets that",
                sentences.len()
            ));
        }
        // The training rows of a table have all its categories.
        let is_learnt_here = self.preparing.is_some() && graph.is_training();
        for [column, category] in self.table.iter().filter(|_| !is_learnt_here).flat_map(|table| &table.unknown) {
            graph.warn(format!("{column:?} in {self} has categories that the model is not trained on, such as {category:?}; they count as none"));
        }
        for warning in &self.warnings {
            if graph.is_training() || !warning.is_for_training {
                graph.warn(warning.text.clone());
            }
        }
    }

    /// The samples, if they are stored, and evenly spaced ones among them that have about so many bytes of a field.
    fn spaced_rows(&self, field: &Field, bytes: usize) -> Option<(&dyn Dataset, Vec<usize>)> {
        let dataset = self.dataset().filter(|_| self.is_stored)?;
        let step = (dataset.len() * row_bytes(field)).div_ceil(bytes).max(1);
        Some((dataset, (0..dataset.len()).step_by(step).collect()))
    }

    /// Enough rows of a field of stored data to tell what its numbers are like.
    fn excerpt(&self, index: usize) -> Result<Option<Array>> {
        const NUMBERS: usize = 1 << 17;
        let field = &self.fields()[index];
        let Some((dataset, rows)) = self.spaced_rows(field, NUMBERS * field.dtype.size()) else { return Ok(None) };
        let mut batch = field.zeros(rows.len())?;
        dataset.gather(index, &rows, &mut batch)?;
        Ok(Some(batch))
    }

    /// The CRC-32 of a field of stored data. Of more than 16 MiB, it takes evenly spaced rows of about that size.
    fn checksum(&self, index: usize) -> Result<Option<u32>> {
        if let Content::Packed(packed, _) = &self.samples {
            return Ok(Some(packed.corpus.checksum));
        }
        let field = &self.fields()[index];
        let Some((dataset, rows)) = self.spaced_rows(field, 16 << 20) else { return Ok(None) };
        let mut crc = crc32fast::Hasher::new();
        for rows in rows.chunks((1usize << 16).div_ceil(row_bytes(field))) {
            let mut batch = field.zeros(rows.len())?;
            dataset.gather(index, rows, &mut batch)?;
            crc.update(batch.bytes());
        }
        Ok(Some(crc.finalize()))
    }

    /// What errors call a sample.
    pub(crate) fn describe(&self, sample: usize) -> String {
        let row = self.row_in_file(sample);
        self.images().map_or(format!("sample {row} (counted from 0)"), |images| images.file(row).display().to_string())
    }

    /// Shows `check` each number of a field. Its error gets the place of that number. A generator's are not shown,
    /// and of masks only the first.
    pub(crate) fn scan(&self, index: usize, mut check: impl FnMut(f64) -> Result<()>) -> Result<()> {
        const FIRST_MASKS: usize = 64;
        let Some(dataset) = self.dataset() else { return Ok(()) };
        let field = &self.fields()[index];
        let width = field.shape.iter().product::<usize>().max(1);
        let step = (1usize << 16).div_ceil(width);
        let has_masks = self.images().is_some_and(|images| images.has_masks());
        let samples = if has_masks { dataset.len().min(FIRST_MASKS) } else { dataset.len() };
        for first in (0..samples).step_by(step) {
            let rows: Vec<usize> = (first..samples).take(step).collect();
            let mut batch = field.zeros(rows.len())?;
            dataset.gather(index, &rows, &mut batch)?;
            with_element!(field.dtype, T => for (at, number) in batch.as_slice::<T>()?.iter().enumerate() {
                let place = || format!("cannot use {:?} of {} in {self}", field.name, self.describe(first + at / width));
                check(number.to_f64()).map_err(|error| error.context(place()))?;
            });
        }
        Ok(())
    }
}

/// The bytes of one sample's part, and at least 1.
fn row_bytes(field: &Field) -> usize {
    (field.shape.iter().product::<usize>() * field.dtype.size()).max(1)
}

/// The file that it came from.
impl fmt::Display for Data {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.source)
    }
}
