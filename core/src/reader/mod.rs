//! The double-buffered reader: a thread that assembles the next batch while this one computes.
//!
//! Two batches go round between the thread and the executor, so a steady step allocates nothing. The thread runs on
//! into the next epoch by itself; what it has read ahead stays unseen until [`Reader::reset`].

mod dataset;

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::thread::JoinHandle;
use std::time::Instant;

use crossbeam_channel::{Receiver, Sender, bounded};
pub use dataset::{Batching, Dataset, Field};
use polyreme_profiler::{Category, Label, Recorder};

use crate::{Array, Error, Result, ensure, error};

/// One array for each field.
type Batch = Vec<Array>;

const BUFFERS: usize = 2;

enum Message {
    Batch(Batch),
    EndOfEpoch,
    Failed(Error),
}

/// Gives a place the batches of a dataset, an epoch at a time.
pub struct Reader {
    dataset: Arc<dyn Dataset>,
    filled: Receiver<Message>,
    empty: Sender<Batch>,
    current: Option<Message>,
    /// Dropped after the channels, whose closing is what ends the thread.
    _thread: Joined,
}

struct Joined(Option<JoinHandle<()>>);

impl Drop for Joined {
    fn drop(&mut self) {
        // The thread catches its panics and sends them as errors, so there is nothing to learn here.
        let _ = self.0.take().map(JoinHandle::join);
    }
}

impl Reader {
    /// Starts reading the first epoch. `name` is that of the thread, and of its track in the trace.
    pub fn start(
        name: &str,
        dataset: Arc<dyn Dataset>,
        batching: Batching,
        recorder: Option<&Recorder>,
    ) -> Result<Self> {
        batching.check(dataset.len())?;
        let ((empty, refill), (deliver, filled)) = (bounded(BUFFERS), bounded(BUFFERS + 1));
        for _ in 0..BUFFERS {
            let batch = dataset.fields().iter().map(|field| field.zeros(batching.size.min(dataset.len())));
            empty.send(batch.collect::<Result<Batch>>()?).expect("there is room for all buffers");
        }
        let tracing =
            recorder.map(|recorder| (recorder.track(name), recorder.label(Label::new(Category::Reader, "read batch"))));
        let source = dataset.clone();
        let produce = move || -> Option<()> {
            let mut order = Vec::new();
            for epoch in 0.. {
                for rows in batching.epoch(source.len(), epoch, &mut order) {
                    let (mut batch, start) = (refill.recv().ok()?, Instant::now());
                    let result = catch_unwind(AssertUnwindSafe(|| fill(&*source, rows, &mut batch)));
                    tracing.iter().for_each(|(track, label)| track.record(*label, start));
                    if let Err(error) = result.unwrap_or_else(|payload| Err(Error::from_panic(payload))) {
                        return deliver.send(Message::Failed(error.context("cannot read a batch"))).ok();
                    }
                    deliver.send(Message::Batch(batch)).ok()?;
                }
                deliver.send(Message::EndOfEpoch).ok()?;
            }
            None
        };
        let thread = std::thread::Builder::new().name(name.to_owned()).spawn(move || _ = produce());
        let thread = thread.map_err(|cause| error!(System, "cannot start the reader's thread: {cause}"))?;
        Ok(Self { dataset, filled, empty, current: None, _thread: Joined(Some(thread)) })
    }

    /// A field of the present batch, which is waited for if need be; `None` at the end of the epoch.
    pub fn field(&mut self, name: &str) -> Result<Option<&Array>> {
        let fields = self.dataset.fields();
        let Some(index) = fields.iter().position(|field| field.name == name) else {
            let names: Vec<&String> = fields.iter().map(|field| &field.name).collect();
            return Err(error!(Invalid, "the data has no field {name:?}; it has {names:?}"));
        };
        Ok(self.batch()?.map(|batch| &batch[index]))
    }

    /// Whether the present batch has arrived.
    pub(crate) fn is_holding(&self) -> bool {
        self.current.is_some()
    }

    /// Hands the present batch back to be refilled, if it has been looked at.
    pub fn release(&mut self) {
        if let Some(Message::Batch(batch)) = self.current.take_if(|message| matches!(message, Message::Batch(_))) {
            // If the thread has ended, its error is the next message.
            let _ = self.empty.send(batch);
        }
    }

    /// Skips what is left of this epoch, and goes on to the next.
    pub fn reset(&mut self) -> Result<()> {
        while self.batch()?.is_some() {
            self.release();
        }
        self.current = None;
        Ok(())
    }

    fn batch(&mut self) -> Result<Option<&Batch>> {
        match self.current.get_or_insert_with(|| self.filled.recv().expect("the thread's last message stays current")) {
            Message::Batch(batch) => Ok(Some(batch)),
            Message::EndOfEpoch => Ok(None),
            Message::Failed(error) => Err(error.clone()),
        }
    }
}

fn fill(dataset: &dyn Dataset, rows: &[usize], batch: &mut Batch) -> Result<()> {
    for (index, (field, array)) in dataset.fields().iter().zip(batch).enumerate() {
        array.set_rows(rows.len());
        dataset.gather(index, rows, array)?;
        let kept = array.dtype() == field.dtype && array.shape().split_first() == Some((&rows.len(), &field.shape));
        ensure!(kept, Invalid, "the dataset must fill the array of {:?}, not replace it by {}", field.name, array.ty());
    }
    Ok(())
}
