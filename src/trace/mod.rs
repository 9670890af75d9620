//! Records one trace of a whole job.

mod recording;

use std::ops::{Bound, RangeBounds, RangeInclusive};
use std::path::{Path, PathBuf};

use polyreme_distributed::Job;
pub(crate) use recording::{Recording, recorder};
use tracing_subscriber::{Layer, Registry};

use crate::Result;

/// Where a Chrome trace goes, and how much of it. [`Trainer::trace`](crate::Trainer::trace) takes one, or just a path, and
/// [`Profile`](crate::Profile) reads the file.
///
/// ```
/// use polyreme::{Executor, Graph, Init, Layout, Profile, Trace};
///
/// let graph = Graph::new();
/// let weight = graph.parameter("weight", &[64, 64], Init::Normal(1.0))?;
/// let square = weight.matmul(&weight)?;
/// let (program, path) = (graph.finish()?, std::env::temp_dir().join("square.json"));
///
/// Trace::new(&path).record(|| {
///     let mut executor = Executor::new(&Layout::new())?;
///     let mut scope = executor.start(&program)?;
///     (0..10).try_for_each(|_| executor.run(&program, &mut scope, &[], &[&square]).map(drop))
/// })?;
/// println!("{}", Profile::read(&path)?);
/// # Ok::<(), polyreme::Error>(())
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct Trace {
    path: PathBuf,
    steps: RangeInclusive<u64>,
    limit: usize,
}

impl<P: AsRef<Path>> From<P> for Trace {
    fn from(path: P) -> Self {
        Self::new(path.as_ref())
    }
}

impl Trace {
    /// A trace of the last steps that fit in 100 MB. It is gzipped if the name ends in `.gz`.
    pub fn new(path: impl Into<PathBuf>) -> Self {
        Self { path: path.into(), steps: 1..=u64::MAX, limit: 100_000_000 }
    }

    /// Records only these steps, which are counted from 1.
    pub fn steps(self, steps: impl RangeBounds<u64>) -> Self {
        let first = match steps.start_bound() {
            Bound::Included(&first) => first,
            Bound::Excluded(before) => before.saturating_add(1),
            Bound::Unbounded => 1,
        };
        let last = match steps.end_bound() {
            Bound::Included(&last) => last,
            Bound::Excluded(after) => after.saturating_sub(1),
            Bound::Unbounded => u64::MAX,
        };
        Self { steps: first.max(1)..=last, ..self }
    }

    /// Sets the most bytes of the file, before compression. The ranks share them, and drop their oldest steps.
    pub fn limit(self, bytes: usize) -> Self {
        Self { limit: bytes, ..self }
    }

    /// Records the executors and trainers that `work` makes on this thread, and writes the file, also if `work` fails.
    /// Each run of an executor is a step. All ranks must call it together.
    ///
    /// The `tracing` spans of this thread and of its loaders are recorded too, if the application has installed no
    /// subscriber. If it has, that one stays, and can be given [`Self::layer`].
    pub fn record<T>(&self, work: impl FnOnce() -> Result<T>) -> Result<T> {
        let job = Job::current()?;
        let recording = job.settle(Recording::begin(self, job))?;
        let outcome = recording.within(work);
        job.settle(recording.end(outcome))
    }

    /// The layer that puts the spans of all threads into the traces being recorded. It goes first:
    ///
    /// ```
    /// use tracing_subscriber::prelude::*;
    ///
    /// tracing_subscriber::registry().with(polyreme::Trace::layer()).with(tracing_subscriber::fmt::layer()).init();
    /// ```
    pub fn layer() -> impl Layer<Registry> {
        polyreme_profiler::span_layer()
    }
}
