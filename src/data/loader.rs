//! Batches of data.

use std::sync::Arc;

use polyreme_core::reader::{Batching, Reader};
use polyreme_profiler::Recorder;

use crate::{Data, Result};

/// Groups samples into batches. While one batch is computed on, a thread assembles the next.
#[derive(Clone)]
pub struct DataLoader {
    pub(crate) data: Data,
    batch_size: usize,
    shuffle: bool,
    drop_last: bool,
}

impl DataLoader {
    /// Shuffled batches of 64, the last perhaps short.
    pub fn new(data: Data) -> Self {
        Self { data, batch_size: 64, shuffle: true, drop_last: false }
    }

    /// Sets the samples in a batch.
    pub fn batch_size(self, batch_size: usize) -> Self {
        Self { batch_size, ..self }
    }

    /// Sets whether each epoch has an order of its own, which follows from the seed.
    pub fn shuffle(self, shuffle: bool) -> Self {
        Self { shuffle, ..self }
    }

    /// Sets whether a short last batch is left out.
    pub fn drop_last(self, drop_last: bool) -> Self {
        Self { drop_last, ..self }
    }

    /// A loader that gives each sample of `data` once, in batches of this one's size.
    pub(crate) fn in_order(&self, data: Data) -> Self {
        Self { data, batch_size: self.batch_size, shuffle: false, drop_last: false }
    }

    fn batching(&self, seed: u64) -> Batching {
        Batching { size: self.batch_size, shuffle: self.shuffle.then_some(seed), drop_last: self.drop_last }
    }

    /// The batches in an epoch; an error if there would be none.
    pub(crate) fn batches(&self) -> Result<usize> {
        let (batching, samples) = (self.batching(0), self.data.samples());
        batching.check(samples).map_err(|error| error.context(format!("cannot use {}", self.data)))?;
        Ok(batching.batches(samples))
    }

    /// The numbers of samples that its batches have.
    pub(crate) fn sizes(&self) -> Result<Vec<usize>> {
        let last = self.data.samples() - (self.batches()? - 1) * self.batch_size;
        let mut sizes = vec![self.data.samples().min(self.batch_size), last.min(self.batch_size)];
        sizes.dedup();
        Ok(sizes)
    }

    pub(crate) fn start(&self, name: &str, seed: u64, recorder: Option<&Recorder>) -> Result<Reader> {
        Reader::start(name, Arc::clone(&self.data.dataset), self.batching(seed), recorder)
    }
}
