//! Batches of data: iterated as eager tensors, or read from inside a program.

use std::sync::atomic::{AtomicU64, Ordering};

use polyreme_core::reader::{Batching, Reader, Reading, Share};
use polyreme_core::{ensure, error};
use polyreme_profiler::Track;

use super::epoch::Epoch;
use super::process;
use crate::{DType, Data, Graph, Places, Result, Scope, Tensor};

/// The most workers, and the most batches that are read ahead.
const MAX_AHEAD: usize = 4096;

/// Who assembles batches. The batches are the same either way.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Workers {
    /// This many threads. With 0, each batch is read when it is asked for, and there is no double buffering.
    Threads(usize),
    /// This many processes, for data from a [`Registry`](crate::Registry). A crash in one is an error here.
    Processes(usize),
}

/// Groups samples into batches. While one batch is computed on, workers assemble the next.
///
/// Each `for` over `&mut` a loader goes through one more epoch, and its workers end with it:
///
/// ```
/// use polyreme::{Data, DataLoader};
///
/// let mut loader = DataLoader::new(Data::digits()).batch_size(500);
/// for batch in &mut loader {
///     let images = batch?.get("x")?.relu()?;
///     assert!(images.size(0)? <= 500);
/// }
/// # Ok::<(), polyreme::Error>(())
/// ```
///
/// A program reads it through [`Graph::read`], once it has been started in the program's scope.
#[derive(Clone)]
#[must_use]
pub struct DataLoader {
    pub(crate) data: Data,
    batching: Batching,
    pub(crate) is_seeded: bool,
    capacity: usize,
    workers: Workers,
    places: Places,
    /// The number of the epoch that is iterated next.
    epoch: u64,
    /// What programs and scopes know it by. Clones share it.
    name: String,
}

impl DataLoader {
    /// Shuffled batches of 64, the last perhaps short, from one thread that reads one batch ahead.
    pub fn new(data: Data) -> Self {
        static LOADERS: AtomicU64 = AtomicU64::new(0);
        let batching = Batching { size: 64, seed: 0, shuffle: true, drop_last: false, share: Share::ALL };
        let name = format!("loader {}", LOADERS.fetch_add(1, Ordering::Relaxed));
        Self {
            data,
            batching,
            is_seeded: false,
            capacity: 1,
            workers: Workers::Threads(1),
            places: Places::default(),
            epoch: 0,
            name,
        }
    }

    /// Sets the samples in a batch, unless a generator gives whole batches.
    pub fn batch_size(self, size: usize) -> Self {
        Self { batching: Batching { size, ..self.batching }, ..self }
    }

    /// Sets whether each epoch has an order of its own. A generator's samples keep theirs.
    pub fn shuffle(self, shuffle: bool) -> Self {
        Self { batching: Batching { shuffle, ..self.batching }, ..self }
    }

    /// Sets whether a short last batch is left out.
    pub fn drop_last(self, drop_last: bool) -> Self {
        Self { batching: Batching { drop_last, ..self.batching }, ..self }
    }

    /// Sets the seed of the order and of augmentation. Without it, a trainer uses its own.
    pub fn seed(self, seed: u64) -> Self {
        Self { batching: Batching { seed, ..self.batching }, is_seeded: true, ..self }
    }

    /// Sets how many batches are read ahead. It is at least one for each worker.
    pub fn capacity(self, capacity: usize) -> Self {
        Self { capacity, ..self }
    }

    /// Sets who assembles the batches. A generator has at most one worker.
    pub fn workers(self, workers: Workers) -> Self {
        Self { workers, ..self }
    }

    /// Sets the places among which each batch is shared when the loader is iterated. In a scope, the layout decides.
    pub fn places(self, places: Places) -> Self {
        Self { places, ..self }
    }

    /// Starts its workers on the first epoch, for the programs that run in `scope`. Each place has its own, which read
    /// only its share, and end with the scope.
    pub fn start(&self, scope: &mut Scope) -> Result<()> {
        self.start_at(scope, 0, 0)
    }

    /// The same, for a loop that goes on: in the epoch of this number, from 0, after so many of its batches.
    pub fn start_at(&self, scope: &mut Scope, epoch: u64, batches: usize) -> Result<()> {
        let all = self.batches()?.unwrap_or(usize::MAX);
        ensure!(batches <= all, Setting, "an epoch has only {all} batches, so it cannot go on after {batches}");
        self.start_as("reader", scope, (epoch, batches))
    }

    /// Goes on to the next epoch, whether or not this one has ended.
    pub fn reset(&self, scope: &mut Scope) -> Result<()> {
        scope.places.iter_mut().try_for_each(|place| self.reader(place).map(Reader::reset))
    }

    /// Ends its workers.
    pub fn stop(&self, scope: &mut Scope) {
        for place in &mut scope.places {
            place.detach(&self.name);
        }
    }

    pub(crate) fn reader<'a>(&self, scope: &'a mut polyreme_core::Scope) -> Result<&'a mut Reader> {
        scope.reader(&self.name).ok_or_else(|| error!(Invalid, "the loader has not been started in this scope"))
    }

    /// `from` is the number of the first epoch, and that of the first batch in it.
    pub(crate) fn start_as(&self, thread: &str, scope: &mut Scope, from: (u64, usize)) -> Result<()> {
        self.stop(scope);
        for (number, (place, &share)) in scope.places.iter_mut().zip(&scope.shares).enumerate() {
            place.attach(&self.name, self.spawn(thread, from, share, scope.tracks.get(number))?);
        }
        Ok(())
    }

    fn spawn(&self, thread: &str, (epoch, batch): (u64, usize), share: Share, track: Option<&Track>) -> Result<Reader> {
        let batching = Batching { share, ..self.batching };
        let batches = self.batches()?;
        let (Workers::Threads(count) | Workers::Processes(count)) = self.workers;
        ensure!(
            count.max(self.capacity) <= MAX_AHEAD,
            Setting,
            "a loader has at most {MAX_AHEAD} workers, and reads as many batches ahead"
        );
        ensure!(
            count <= 1 || batches.is_some(),
            Setting,
            "each of {count} workers would repeat the generator's samples; use one, or a Dataset"
        );
        let source = |_| match self.workers {
            Workers::Processes(1..) => process::spawn(&self.data, batching, count),
            _ => Ok(self.data.source(batching)),
        };
        let reading = Reading {
            fields: self.data.fields().to_vec(),
            batches,
            capacity: self.capacity,
            epoch,
            batch,
            threaded: count > 0,
        };
        Reader::start(thread, reading, (0..count.max(1)).map(source).collect::<Result<_>>()?, track)
    }

    /// A loader that gives each sample of `data` once, in batches of this one's size.
    pub(crate) fn in_order(&self, data: Data) -> Self {
        Self::new(data.unaugmented()).batch_size(self.batching.size).shuffle(false)
    }

    /// What decides its batches, by name. Checkpoints hold these, so their wording must not change.
    pub(crate) fn facts(&self) -> Result<Vec<(String, String)>> {
        let Batching { size, seed, shuffle, drop_last, .. } = self.batching;
        // A table is the same data in whichever type a model takes it.
        let data = self.data.clone().with_features_as(DType::F32)?;
        let samples = data.samples().map_or("generated".to_owned(), |samples| samples.to_string());
        let own = [
            ("samples", samples),
            ("batch size", size.to_string()),
            ("seed", seed.to_string()),
            ("shuffle", shuffle.to_string()),
            ("drop last", drop_last.to_string()),
        ];
        let field = |(index, field): (usize, &crate::Field)| {
            let checksum =
                data.checksum(index)?.map_or(String::new(), |checksum| format!(" with checksum {checksum:08x}"));
            Ok((format!("data {:?}", field.name), format!("{}{checksum}", data.type_of(field))))
        };
        own.into_iter()
            .map(|(name, value)| Ok((name.to_owned(), value)))
            .chain(data.fields().iter().enumerate().map(field))
            .chain(data.images().map(|images| Ok(("images".to_owned(), images.description()))))
            .collect()
    }

    /// The batches in an epoch, unless they come from a generator; an error if there would be none.
    pub(crate) fn batches(&self) -> Result<Option<usize>> {
        let samples = self.data.samples();
        self.batching
            .check(samples.unwrap_or(usize::MAX))
            .map_err(|error| error.context(format!("cannot use {}", self.data)))?;
        let has_tokens = self.data.is_packed() || self.data.sentences().is_some();
        ensure!(self.data.augment.is_empty() || !has_tokens, Setting, "rows of tokens cannot be augmented");
        ensure!(!self.data.fields().is_empty(), Data, "{} has no fields", self.data);
        Ok(samples.map(|samples| self.batching.batches(samples)))
    }

    /// The numbers of samples that its batches are known to have.
    pub(crate) fn sizes(&self) -> Result<Vec<usize>> {
        let size = self.batching.size;
        let Some((samples, batches)) = self.data.samples().zip(self.batches()?) else { return Ok(vec![size]) };
        let mut sizes = vec![samples.min(size), (samples - (batches - 1) * size).min(size)];
        sizes.dedup();
        Ok(sizes)
    }
}

impl IntoIterator for &mut DataLoader {
    type Item = <Epoch as Iterator>::Item;
    type IntoIter = Epoch;

    fn into_iter(self) -> Epoch {
        self.epoch += 1;
        Epoch::new(self.spawn("reader", (self.epoch - 1, 0), Share::ALL, None), self.data.fields(), self.places.len())
    }
}

impl Graph {
    /// A tensor for each field of a loader's batches, with a first axis called `"batch"`.
    ///
    /// Each run takes one batch before it does anything else, so at the end of the data it changes nothing, and gives
    /// [`Outcome::EndOfData`](crate::Outcome::EndOfData).
    #[track_caller]
    pub fn read(&self, loader: &DataLoader) -> Result<Vec<Tensor>> {
        self.check_recording("reading a loader")?;
        self.check_outside_rule("a loader")?;
        loader.data.pass_warnings(self);
        self.apply(&[], |b, _| {
            loader
                .data
                .fields()
                .iter()
                .map(|field| b.read(&loader.name, &field.name, loader.data.type_of(field)))
                .collect()
        })
    }
}
