//! Turns datasets and generators into batches. A batch follows from the seed, its epoch and its number alone.

use std::ops::Range;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;

use super::{Batching, Dataset, Field};
use crate::ir::Type;
use crate::random::{Draws, Key};
use crate::{Array, Error, Result, ensure};

/// Fills batches on demand.
pub trait Source: Send {
    /// Makes `batch` its share of the batch `index` of `epoch`, and gives the rows of all of that, unless there is no
    /// such batch. `batch` holds what an earlier call left.
    fn fill(&mut self, epoch: u64, index: usize, batch: &mut Vec<Array>) -> Result<Option<usize>>;

    /// What makes a call of [`Self::fill`] on another thread give up.
    fn interrupter(&self) -> Option<Box<dyn FnOnce() + Send>> {
        None
    }
}

/// What a generator yields. A sample, and a batch, has an array for each field.
pub enum Piece {
    /// One sample, to be batched with the next.
    Sample(Vec<Array>),
    /// The samples of one batch.
    List(Vec<Vec<Array>>),
    /// One batch.
    Batch(Vec<Array>),
}

type Pieces = Box<dyn Iterator<Item = Result<Piece>> + Send>;

/// Starts an epoch of the given number.
pub type Generator = dyn Fn(u64) -> Pieces + Send + Sync;

/// Changes one sample in place.
pub type Augment = dyn Fn(&mut [Array], &mut Draws) -> Result<()> + Send + Sync;

/// A dataset whose batches are more than its samples side by side: they depend on chance, or on each other.
pub trait Assemble: Dataset {
    /// Makes `batch` the `own` rows of the batch of the samples `all`. `draws` gives the random numbers of a sample.
    fn assemble(&self, all: &[usize], own: Range<usize>, draws: &DrawsOf, batch: &mut Vec<Array>) -> Result<()>;
}

/// Gives the random numbers of a sample, in the epoch at hand.
pub type DrawsOf<'a> = dyn Fn(usize) -> Draws + Sync + 'a;

/// Where samples come from.
#[derive(Clone)]
pub enum Samples {
    /// Any can be fetched by its number.
    Indexed(Arc<dyn Dataset>),
    /// Likewise, and it makes its own batches.
    Assembled(Arc<dyn Assemble>),
    /// They come in order.
    Generated(Vec<Field>, Arc<Generator>),
}

impl Samples {
    /// The parts of each.
    pub fn fields(&self) -> &[Field] {
        match self {
            Self::Indexed(dataset) => dataset.fields(),
            Self::Assembled(dataset) => dataset.fields(),
            Self::Generated(fields, _) => fields,
        }
    }

    /// Unless they come from a generator.
    pub fn dataset(&self) -> Option<Arc<dyn Dataset>> {
        match self {
            Self::Indexed(dataset) => Some(dataset.clone()),
            Self::Assembled(dataset) => Some(dataset.clone()),
            Self::Generated(..) => None,
        }
    }

    /// A source of their batches.
    pub fn source(&self, batching: Batching, augment: &[Arc<Augment>]) -> Box<dyn Source> {
        Box::new(Assembler {
            samples: self.clone(),
            batching,
            augment: augment.to_vec(),
            epoch: None,
            order: Vec::new(),
            pieces: None,
            yielded: 0,
            sample: Vec::new(),
        })
    }
}

/// Gives `batch` an array of `rows` rows for each field, in the memory that it has if that is enough.
pub fn resize(batch: &mut Vec<Array>, fields: &[Field], rows: usize) -> Result<()> {
    if batch.len() != fields.len() || !batch.iter_mut().all(|array| array.set_rows(rows)) {
        *batch = fields.iter().map(|field| field.zeros(rows)).collect::<Result<_>>()?;
    }
    Ok(())
}

/// Runs a user's code, whose panic is an error like any other.
fn guarded<T>(call: impl FnOnce() -> Result<T>) -> Result<T> {
    catch_unwind(AssertUnwindSafe(call)).unwrap_or_else(|payload| Err(crate::panicked(payload)))
}

fn at_sample(sample: usize) -> impl Fn(Error) -> Error {
    move |error| error.context(format!("cannot read sample {sample} (counted from 0)"))
}

/// Refuses arrays that are not one for each field, with `rows` before its shape.
fn check(arrays: &[Array], fields: &[Field], rows: Option<usize>) -> Result<()> {
    ensure!(
        arrays.len() == fields.len(),
        Data,
        "it has {} arrays, but the data has {} fields",
        arrays.len(),
        fields.len()
    );
    for (array, Field { name, dtype, shape }) in arrays.iter().zip(fields) {
        let sizes = || rows.iter().chain(shape);
        ensure!(
            array.dtype() == *dtype && sizes().eq(array.shape()),
            Data,
            "its {name:?} must be {}, not {}",
            Type::fixed(*dtype, &sizes().copied().collect::<Vec<_>>()),
            array.ty()
        );
    }
    Ok(())
}

fn set_row(batch: &mut [Array], row: usize, sample: &[Array]) -> Result<()> {
    batch.iter_mut().zip(sample).try_for_each(|(array, part)| {
        array.write_bytes(|bytes| bytes[row * part.bytes().len()..][..part.bytes().len()].copy_from_slice(part.bytes()))
    })
}

struct Assembler {
    samples: Samples,
    batching: Batching,
    augment: Vec<Arc<Augment>>,
    /// The epoch that `order` or `pieces` is of.
    epoch: Option<u64>,
    order: Vec<usize>,
    pieces: Option<Pieces>,
    /// The samples that `pieces` has yielded.
    yielded: usize,
    sample: Vec<Array>,
}

impl Source for Assembler {
    fn fill(&mut self, epoch: u64, index: usize, batch: &mut Vec<Array>) -> Result<Option<usize>> {
        let is_new = self.epoch.replace(epoch) != Some(epoch);
        let Batching { size, share, .. } = self.batching;
        let (first, rows) = match &self.samples {
            Samples::Indexed(dataset) => {
                if is_new {
                    self.batching.order(dataset.len(), epoch, &mut self.order);
                }
                let Some(all) = self.order.chunks(size).nth(index) else { return Ok(None) };
                let own = &all[share.rows(all.len())];
                gather(&**dataset, own, batch).map_err(|error| {
                    batch.clear();
                    blame(&**dataset, own, error)
                })?;
                (index * size, all.len())
            }
            Samples::Assembled(dataset) => {
                /// Keeps these draws apart from the others of the same seed.
                const ASSEMBLING: u64 = u64::MAX - 2;
                if is_new {
                    self.batching.order(dataset.len(), epoch, &mut self.order);
                }
                let Some(all) = self.order.chunks(size).nth(index) else { return Ok(None) };
                let key = Key::new(self.batching.seed).child(ASSEMBLING).child(epoch);
                let draws = |sample: usize| Draws::new(key.child(sample as u64));
                guarded(|| dataset.assemble(all, share.rows(all.len()), &draws, batch))
                    .inspect_err(|_| batch.clear())?;
                (index * size, all.len())
            }
            Samples::Generated(_, start) => {
                if is_new {
                    self.pieces = None;
                    self.yielded = 0;
                    self.pieces = Some(guarded(|| Ok(Box::new(start(epoch).fuse()) as Pieces)).map_err(at_sample(0))?);
                }
                // A resumed run begins in the middle of an epoch, and a generator can get there only from its start.
                for _ in 0..=if is_new { index } else { 0 } {
                    let filled = self.generate(batch);
                    if filled != Ok(true) {
                        self.pieces = None;
                        return filled.map(|_| None);
                    }
                }
                let rows = batch[0].shape()[0];
                keep_rows(batch, share.rows(rows))?;
                (self.yielded - rows, rows)
            }
        };
        for (row, position) in share.rows(if self.augment.is_empty() { 0 } else { rows }).enumerate() {
            let number = self.order.get(first + position).copied().unwrap_or(first + position);
            self.change(epoch, number, row, batch).map_err(at_sample(number))?;
        }
        Ok(Some(rows))
    }
}

fn keep_rows(batch: &mut [Array], rows: Range<usize>) -> Result<()> {
    for array in batch.iter_mut().filter(|array| array.shape()[0] != rows.len()) {
        let width = array.bytes().len() / array.shape()[0];
        array.write_bytes(|bytes| bytes.copy_within(rows.start * width..rows.end * width, 0))?;
        array.set_rows(rows.len());
    }
    Ok(())
}

fn gather(dataset: &dyn Dataset, rows: &[usize], batch: &mut Vec<Array>) -> Result<()> {
    resize(batch, dataset.fields(), rows.len())?;
    if rows.is_empty() {
        return Ok(());
    }
    guarded(|| batch.iter_mut().enumerate().try_for_each(|(field, array)| dataset.gather(field, rows, array)))?;
    check(batch, dataset.fields(), Some(rows.len()))
}

/// Finds the sample that a batch has failed on, by reading each alone.
fn blame(dataset: &dyn Dataset, rows: &[usize], error: Error) -> Error {
    let alone = rows.iter().find_map(|&row| gather(dataset, &[row], &mut Vec::new()).map_err(at_sample(row)).err());
    alone.unwrap_or_else(|| error.context(format!("cannot read the batch that starts with sample {}", rows[0])))
}

impl Assembler {
    fn generate(&mut self, batch: &mut Vec<Array>) -> Result<bool> {
        let (fields, Some(pieces)) = (self.samples.fields(), self.pieces.as_mut()) else { return Ok(false) };
        let mut samples = Vec::new();
        while samples.len() < self.batching.size {
            let at = at_sample(self.yielded + samples.len());
            match guarded(|| pieces.next().transpose()).map_err(&at)? {
                Some(Piece::Sample(sample)) => samples.push(sample),
                Some(Piece::List(list)) if list.is_empty() => {}
                Some(Piece::List(list)) => {
                    samples = list;
                    break;
                }
                Some(Piece::Batch(whole)) => {
                    let rows = whole.first().and_then(|array| array.shape().first().copied()).unwrap_or(0);
                    check(&whole, fields, Some(rows)).map_err(at)?;
                    *batch = whole;
                    self.yielded += rows;
                    return Ok(true);
                }
                None if samples.is_empty() || self.batching.drop_last => return Ok(false),
                None => break,
            }
        }
        resize(batch, fields, samples.len())?;
        for (row, sample) in samples.iter().enumerate() {
            check(sample, fields, None).map_err(at_sample(self.yielded))?;
            set_row(batch, row, sample)?;
            self.yielded += 1;
        }
        Ok(true)
    }

    /// Augments one row of a batch, which is the sample `number`.
    fn change(&mut self, epoch: u64, number: usize, row: usize, batch: &mut [Array]) -> Result<()> {
        /// Keeps these draws apart from the others of the same seed.
        const AUGMENTING: u64 = u64::MAX - 1;
        let fields = self.samples.fields();
        let mut sample = std::mem::take(&mut self.sample);
        if sample.is_empty() {
            sample = fields.iter().map(|field| Array::zeros(field.dtype, &field.shape)).collect::<Result<_>>()?;
        }
        for (part, array) in sample.iter_mut().zip(&*batch) {
            part.write_bytes(|bytes| bytes.copy_from_slice(&array.bytes()[row * bytes.len()..][..bytes.len()]))?;
        }
        let mut draws = Draws::new(Key::new(self.batching.seed).child(AUGMENTING).child(epoch).child(number as u64));
        guarded(|| self.augment.iter().try_for_each(|augment| augment(&mut sample, &mut draws)))?;
        check(&sample, fields, None)?;
        self.sample = sample;
        set_row(batch, row, &self.sample)
    }
}
