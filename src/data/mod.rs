//! Samples to train on, and how they are batched.

mod classes;
mod convert;
mod digits;
mod epoch;
mod generate;
mod identifiers;
mod ignore;
mod loader;
mod open;
pub(crate) mod packed;
mod precision;
mod process;
mod registry;
mod scale;
mod trained;

use std::fmt;
use std::sync::Arc;

pub use epoch::{Epoch, Loaded};
pub use loader::{DataLoader, Workers};
pub use open::DataOptions;
use packed::Packed;
use polyreme_core::ir::Type;
use polyreme_core::reader::{Augment, Batching, Samples, Source};
use polyreme_core::{bail, error, with_element};
use polyreme_formats::language::Corpus;
use polyreme_formats::table::{Legend, Table};
use polyreme_formats::{Arrays, Unread};
pub use registry::{Registry, Sources};
pub(crate) use scale::Bytes;
use trained::Trained;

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
    table: Option<Table>,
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
        let packed = Packed { corpus: Arc::new(corpus), keeps_rows_apart: false };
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
            table: None,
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
            Content::Packed(packed, _) => Some(packed.corpus.rows()),
        }
    }

    fn dataset(&self) -> Option<&dyn Dataset> {
        if let Content::Rows(Samples::Indexed(dataset)) = &self.samples { Some(&**dataset) } else { None }
    }

    pub(crate) fn is_packed(&self) -> bool {
        matches!(self.samples, Content::Packed(..))
    }

    /// If it is packed, the sequences and their length in a batch of its longest rows.
    pub(crate) fn largest_batch(&self, size: usize, shards: usize) -> Option<[usize; 2]> {
        if let Content::Packed(packed, _) = &self.samples { Some(packed.largest_batch(size, shards)) } else { None }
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
        match self.samples {
            Content::Rows(_) => shape.extend(field.shape.iter().map(|&size| Dim::Fixed(size))),
            Content::Packed(..) => shape.push(Dim::Named(packed::LENGTH)),
        }
        Type::new(field.dtype, &shape[..])
    }

    fn source(&self, batching: Batching) -> Box<dyn Source> {
        match &self.samples {
            Content::Rows(samples) => samples.source(batching, &self.augment),
            Content::Packed(packed, _) => packed.source(batching),
        }
    }

    /// The test set that came with it: an IDX folder's, or the digits that are held out.
    pub fn test(&self) -> Option<&Self> {
        self.test.as_deref()
    }

    /// The field of this name, or else of this name in another letter case.
    pub(crate) fn position(&self, name: &str) -> Option<usize> {
        let position = |same: fn(&str, &str) -> bool| self.fields().iter().position(|field| same(&field.name, name));
        position(|a, b| a == b).or_else(|| position(|a, b| a.trim().eq_ignore_ascii_case(b.trim())))
    }

    pub(crate) fn column(&self, name: &str) -> Option<usize> {
        self.legend()?.columns.iter().position(|column| *column == name.to_lowercase())
    }

    pub(crate) fn legend(&self) -> Option<&Legend> {
        self.table.as_ref().map(|table| &table.legend)
    }

    /// The first names of its fields or columns, for errors.
    pub(crate) fn names(&self) -> Vec<&str> {
        let columns = self.legend().into_iter().flat_map(|legend| &legend.columns);
        let fields = self.fields().iter().skip(usize::from(self.table.is_some())).map(|field| &field.name);
        fields.chain(columns).map(String::as_str).take(40).collect()
    }

    /// Refuses the name of an array that its file has, but that could not be read.
    pub(crate) fn check_read(&self, wanted: &str) -> Result<()> {
        let unread = self.unread.iter().find(|unread| unread.name.trim().eq_ignore_ascii_case(wanted.trim()));
        if let (Some(Unread { name, content, .. }), None) = (unread, self.position(wanted)) {
            bail!(Data, "cannot read {name:?} in {self}: it holds {content}; save it as float32 or int64");
        }
        Ok(())
    }

    pub(crate) fn label(&self) -> Result<usize> {
        self.check_read(&self.label)?;
        let missing = || {
            error!(
                Data,
                "{self} has no {:?}; it has {:?}, so rename the label, or choose it among these (--label); a file's arrays \
                 of text or objects are not read",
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

    /// Shows `check` each number of a field. Its error gets the place of that number. A generator's are not shown.
    pub(crate) fn scan(&self, index: usize, mut check: impl FnMut(f64) -> Result<()>) -> Result<()> {
        let Some(dataset) = self.dataset() else { return Ok(()) };
        let field = &self.fields()[index];
        let width = field.shape.iter().product::<usize>().max(1);
        let step = (1usize << 16).div_ceil(width);
        for first in (0..dataset.len()).step_by(step) {
            let rows: Vec<usize> = (first..dataset.len()).take(step).collect();
            let mut batch = field.zeros(rows.len())?;
            dataset.gather(index, &rows, &mut batch)?;
            with_element!(field.dtype, T => for (at, number) in batch.as_slice::<T>()?.iter().enumerate() {
                let place = || format!("cannot use {:?} of sample {} (counted from 0) in {self}", field.name, first +
                    at / width);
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
