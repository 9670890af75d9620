//! The reader: threads that assemble the next batches while this one computes.
//!
//! A fixed set of batches goes round between the workers and the consumer, so a steady step allocates nothing. Batch
//! `n` is ordered from worker `n % workers` and taken from it, so the order does not depend on who is faster. Where the
//! length of an epoch is known, the orders run on into the next; what is read ahead stays unseen until
//! [`Reader::reset`].

mod dataset;
mod source;
mod worker;

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Instant;

pub use dataset::{Batching, Dataset, Field, Share};
use polyreme_profiler::{Category, Label, LabelId, Track};
pub use source::{Assemble, Augment, DrawsOf, Generator, Piece, Samples, Source, resize};
use worker::{Delivery, Order, Worker};

use crate::cancel::Canceller;
use crate::{Array, Error, Result, error};

/// What a reader reads, and how far ahead.
pub struct Reading {
    /// The parts of each sample.
    pub fields: Vec<Field>,
    /// The batches in an epoch, if that is known.
    pub batches: Option<usize>,
    /// How many batches are read ahead of the one in use; at least one for each worker.
    pub capacity: usize,
    /// The number of the first epoch.
    pub epoch: u64,
    /// The number of the first batch in it.
    pub batch: usize,
    /// Whether each source gets a thread. If not, there is one, and it reads when it is asked.
    pub threaded: bool,
}

enum Current {
    /// A share of a batch, and the rows of all of it.
    Batch(Vec<Array>, usize),
    EndOfEpoch,
    Failed(Error),
}

/// Tells a batch from all others.
#[derive(Clone, Copy, PartialEq)]
pub(crate) struct Ticket {
    reader: u64,
    epoch: u64,
    index: usize,
}

struct Tracing {
    /// That of the reader's consumer.
    track: Track,
    waiting: LabelId,
    /// The counter of the batches that are ready.
    queue: LabelId,
}

/// Gives a place the batches of some data, an epoch at a time.
pub struct Reader {
    id: u64,
    fields: Vec<Field>,
    batches: Option<usize>,
    workers: Vec<Worker>,
    /// The present epoch. Workers skip the orders of earlier ones.
    epoch: Arc<AtomicU64>,
    /// The batches of this epoch that have been taken.
    taken: usize,
    current: Option<Current>,
    spare: Vec<Vec<Array>>,
    /// The epoch and number of the next batch to order.
    next: (u64, usize),
    /// The worker of each order that is still out, oldest first.
    out: VecDeque<usize>,
    tracing: Option<Tracing>,
}

impl Drop for Reader {
    fn drop(&mut self) {
        self.epoch.store(u64::MAX, Ordering::Relaxed);
        self.workers.iter_mut().for_each(Worker::stop);
    }
}

impl Reader {
    /// Starts reading. `name` is that of the threads, and of their tracks beside the consumer's `track`.
    pub fn start(name: &str, reading: Reading, sources: Vec<Box<dyn Source>>, track: Option<&Track>) -> Result<Self> {
        let Reading { fields, batches, capacity, epoch, batch, threaded } = reading;
        let buffers = if threaded { capacity.max(sources.len()) + 1 } else { 1 };
        let several = sources.len() > 1;
        static READERS: AtomicU64 = AtomicU64::new(0);
        let mut reader = Self {
            id: READERS.fetch_add(1, Ordering::Relaxed),
            fields,
            batches,
            workers: Vec::new(),
            epoch: Arc::new(epoch.into()),
            taken: batch,
            current: None,
            spare: vec![Vec::new(); buffers],
            next: if Some(batch) == batches { (epoch + 1, 0) } else { (epoch, batch) },
            out: VecDeque::with_capacity(buffers),
            tracing: track.map(|track| Tracing {
                track: track.clone(),
                waiting: track.recorder().label(Label::new(Category::Reader, "wait for batch")),
                queue: track.counter(&format!("{name} queue")),
            }),
        };
        for (number, source) in sources.into_iter().enumerate() {
            let name = if several { format!("{name} {number}") } else { name.to_owned() };
            reader.workers.push(Worker::start(
                name,
                source,
                threaded.then_some(buffers),
                reader.epoch.clone(),
                track.map(|track| (track, reader.id)),
            )?);
        }
        reader.order();
        Ok(reader)
    }

    /// The present batch, which is waited for if need be; `None` at the end of the epoch.
    pub fn batch(&mut self, canceller: Option<&Canceller>) -> Result<Option<&[Array]>> {
        while self.current.is_none() {
            self.current = self.take(canceller)?;
        }
        match self.current.as_ref().expect("just set") {
            Current::Batch(batch, _) => Ok(Some(batch)),
            Current::EndOfEpoch => Ok(None),
            Current::Failed(error) => Err(error.clone()),
        }
    }

    /// A field of the present batch, and the rows of the batch of which that is a share.
    pub(crate) fn field(&mut self, name: &str, canceller: &Canceller) -> Result<Option<(&Array, usize)>> {
        let Some(index) = self.fields.iter().position(|field| field.name == name) else {
            let names: Vec<&String> = self.fields.iter().map(|field| &field.name).collect();
            return Err(error!(Invalid, "the data has no field {name:?}; it has {names:?}"));
        };
        self.batch(Some(canceller))?;
        Ok(if let Some(Current::Batch(batch, rows)) = &self.current { Some((&batch[index], *rows)) } else { None })
    }

    /// That of the present batch.
    pub(crate) fn ticket(&self) -> Ticket {
        Ticket { reader: self.id, epoch: self.epoch.load(Ordering::Relaxed), index: self.taken.wrapping_sub(1) }
    }

    /// A field of the batch after the present one, if that has arrived.
    pub(crate) fn upcoming(&mut self, name: &str) -> Option<(Ticket, &Array)> {
        let field = self.fields.iter().position(|field| field.name == name)?;
        let Delivery { order, rows: Ok(Some(_)) } = self.workers[*self.out.front()?].peek()? else { return None };
        Some((Ticket { reader: self.id, epoch: order.epoch, index: order.index }, &order.batch[field]))
    }

    /// Hands the present batch back to be refilled, if it has been looked at.
    pub fn release(&mut self) {
        if let Some(Current::Batch(batch, _)) = self.current.take_if(|current| matches!(current, Current::Batch(..))) {
            self.spare.push(batch);
            self.order();
        }
    }

    /// Skips what is left of this epoch, and goes on to the next.
    pub fn reset(&mut self) {
        let epoch = self.epoch.fetch_add(1, Ordering::Relaxed) + 1;
        if let Some(Current::Batch(batch, _)) = self.current.take() {
            self.spare.push(batch);
        }
        (self.taken, self.next) = (0, self.next.max((epoch, 0)));
        self.order();
    }

    fn order(&mut self) {
        while let Some(batch) = self.spare.pop() {
            let (epoch, index) = self.next;
            self.next = if Some(index + 1) == self.batches { (epoch + 1, 0) } else { (epoch, index + 1) };
            let worker = index % self.workers.len();
            self.workers[worker].order(Order { epoch, index, batch });
            self.out.push_back(worker);
        }
    }

    /// Waits for the oldest order. `None` if that was of an earlier epoch.
    fn take(&mut self, canceller: Option<&Canceller>) -> Result<Option<Current>> {
        if Some(self.taken) == self.batches {
            return Ok(Some(Current::EndOfEpoch));
        }
        let start = self.tracing.as_ref().map(|Tracing { track, queue, .. }| {
            track.count(*queue, self.workers.iter().map(Worker::ready).sum::<usize>() as f64);
            Instant::now()
        });
        let Delivery { order, rows } = self.workers[self.out[0]].collect(canceller)?;
        if let (Some(Tracing { track, waiting, .. }), Some(start)) = (&self.tracing, start) {
            track.record_batch(*waiting, start, order.name(self.id));
        }
        let Order { epoch, batch, .. } = order;
        self.out.pop_front();

        if epoch < self.epoch.load(Ordering::Relaxed) {
            self.spare.push(batch);
            self.order();
            return Ok(None);
        }
        if let Ok(Some(rows)) = rows {
            self.taken += 1;
            return Ok(Some(Current::Batch(batch, rows)));
        }
        self.spare.push(batch);
        Ok(Some(rows.map_or_else(Current::Failed, |_| Current::EndOfEpoch)))
    }
}
