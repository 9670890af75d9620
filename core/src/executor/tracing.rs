//! An executor's tracks and labels in a trace.

use polyreme_profiler::{Category, Label, LabelId, MEMORY_COUNTERS, Recorder, Track};

use super::cache::TensorBytes;
use crate::Result;
use crate::accelerator::Accelerator;

pub(super) struct Tracing {
    /// One for each worker.
    pub tracks: Vec<Track>,
    /// The time in which a place can only wait for others.
    pub stall: LabelId,
    pub upload: Option<LabelId>,
    pub download: Option<LabelId>,
    all_memory: LabelId,
    kinds_of_memory: [LabelId; 3],
}

impl Tracing {
    /// The names of its tracks begin with `prefix`.
    pub fn new(
        recorder: &Recorder,
        prefix: &str,
        threads: usize,
        accelerator: Option<&dyn Accelerator>,
    ) -> Result<Self> {
        let track = |name: String| recorder.track(&format!("{prefix}{name}"));
        let counter = |name| recorder.label(Label::new(Category::Counter, format!("{prefix}{name}")));
        let copy = |name| accelerator.map(|_| recorder.label(Label::new(Category::Copy, name)));

        let tracks = (0..threads).map(|worker| track(format!("compute {worker}"))).collect();
        if let Some(accelerator) = accelerator {
            accelerator.trace(["compute", "copy", "communication"].map(|stream| track(format!("GPU {stream}"))))?;
        }
        Ok(Self {
            tracks,
            all_memory: counter("tensor memory, MB"),
            kinds_of_memory: MEMORY_COUNTERS.map(counter),
            stall: recorder.label(Label::new(Category::Comm, "wait for peers")),
            upload: copy("upload"),
            download: copy("download"),
        })
    }

    /// Notes the bytes of each of [`MEMORY_COUNTERS`], and their sum.
    pub fn count_memory(&self, bytes: TensorBytes) {
        let bytes = [bytes.weights, bytes.optimizer_state, bytes.arena];
        let count = |counter, bytes: usize| self.tracks[0].count(counter, bytes as f64 / 1e6);
        for (counter, bytes) in self.kinds_of_memory.into_iter().zip(bytes) {
            count(counter, bytes);
        }
        count(self.all_memory, bytes.iter().sum());
    }
}
