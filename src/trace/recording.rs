//! A trace while it is being recorded, and how the ranks' parts become one file.

use std::cell::RefCell;
use std::io::{BufWriter, Write};
use std::sync::{Arc, Mutex};

use flate2::Compression;
use flate2::write::GzEncoder;
use polyreme_core::{ensure, error};
use polyreme_distributed::{Job, Rescue};
use polyreme_formats::file;
use polyreme_profiler::{ClockOffset, Part, Recorder, SpanCapture, write_chrome};

use super::Trace;
use crate::Result;

/// The most bytes of a trace that is written in a hurry.
const HURRIED: usize = 8_000_000;

thread_local! {
    static RECORDER: RefCell<Option<Recorder>> = const { RefCell::new(None) };
}

/// That of the trace that this thread is recording.
pub(crate) fn recorder() -> Option<Recorder> {
    RECORDER.with_borrow(Clone::clone)
}

/// If it is dropped before its end, as by a panic, a single rank still writes the file.
pub(crate) struct Recording {
    writer: Arc<Writer>,
    limit: usize,
    /// None once it has ended.
    spans: Option<SpanCapture>,
}

impl Recording {
    /// All ranks must call it together.
    pub fn begin(trace: &Trace, job: &'static Job) -> Result<Self> {
        ensure!(
            !trace.steps.is_empty(),
            Setting,
            "the trace's window has no step; steps count from 1, and the last must not be before the first"
        );
        ensure!(trace.limit >= 1_000_000, Setting, "a trace needs at least 1 MB");
        ensure!(recorder().is_none(), Setting, "a trace is being recorded already; record only the outer one");
        if job.rank() == 0 {
            file::check_writable(&trace.path)?;
        }

        let recorder = Recorder::new(trace.limit / job.ranks(), trace.steps.clone());
        let offset = job.clock_offset(recorder.origin())?;
        let spans = SpanCapture::new(recorder.clone());
        let writer = Arc::new(Writer { trace: trace.clone(), job, recorder, offset, is_written: Mutex::new(false) });
        job.set_rescue(Some(writer.clone()));
        Ok(Self { writer, limit: trace.limit, spans: Some(spans) })
    }

    /// Records the spans of `work`, and the executors that it makes.
    pub fn within<T>(&self, work: impl FnOnce() -> T) -> T {
        struct Restore(Option<Recorder>);
        impl Drop for Restore {
            fn drop(&mut self) {
                RECORDER.set(self.0.take());
            }
        }
        let _restore = Restore(RECORDER.replace(Some(self.writer.recorder.clone())));
        self.spans.as_ref().expect("it has not ended").within(work)
    }

    /// Has it write only the last steps, because the process is about to be killed.
    pub fn hurry(&mut self) {
        self.limit = self.limit.min(HURRIED);
    }

    /// Writes the file. If the work has failed too, it is that error which comes back.
    pub fn end<T>(mut self, outcome: Result<T>) -> Result<T> {
        let written = self.write(outcome.is_ok());
        let result = outcome?;
        written.map(|()| result)
    }

    fn write(&mut self, has_succeeded: bool) -> Result<()> {
        self.spans = None;
        let job = self.writer.job;
        // With other ranks, a failure leaves the writing to the watchdogs.
        if !has_succeeded && job.ranks() > 1 {
            return Ok(());
        }

        let written = self.writer.finish(self.limit);
        if written.is_ok() || job.ranks() == 1 {
            job.set_rescue(None);
        }
        written
    }
}

impl Drop for Recording {
    fn drop(&mut self) {
        if self.spans.is_some() {
            let _ = self.write(false);
        }
    }
}

struct Writer {
    trace: Trace,
    job: &'static Job,
    recorder: Recorder,
    offset: ClockOffset,
    /// Whether the job has ended in step, and its trace must no longer be replaced.
    is_written: Mutex<bool>,
}

impl Writer {
    fn own_part(&self, limit: usize) -> Part {
        let mut part = self.recorder.part(limit / self.job.ranks());
        part.rank = self.job.rank();
        part.host = self.job.host(part.rank).to_owned();
        part.offsets = vec![self.offset];
        part
    }

    fn finish(&self, limit: usize) -> Result<()> {
        let job = self.job;
        let last_offset = job.clock_offset(self.recorder.origin())?;
        let mut own = job.excused(|| self.own_part(limit));
        own.offsets.push(last_offset);

        let is_writer = job.rank() == 0;
        let bytes = if is_writer { Vec::new() } else { serde_json::to_vec(&own).expect("only strings and numbers") };
        let mut parts = vec![own];
        for bytes in job.gather("the trace", bytes)?.iter().skip(1) {
            let part = serde_json::from_slice(bytes);
            parts.push(part.map_err(|cause| error!(Peer, "a rank's trace is damaged: {cause}"))?);
        }

        let mut is_written = self.is_written.lock().expect("nothing panics under it");
        if is_writer {
            job.excused(|| self.save(&parts))?;
        }
        *is_written = true;
        drop(is_written);
        job.barrier("the end of the trace")
    }

    fn save(&self, parts: &[Part]) -> Result<()> {
        let path = &self.trace.path;
        let ranks = self.job.ranks();
        file::write(path, |to| {
            if file::extension(path) != "gz" {
                return write_chrome(parts, ranks, to);
            }
            let mut packer = BufWriter::new(GzEncoder::new(to, Compression::fast()));
            write_chrome(parts, ranks, &mut packer)?;
            packer.into_inner()?.finish()?.flush()
        })
    }
}

impl Rescue for Writer {
    fn part(&self) -> String {
        serde_json::to_string(&self.own_part(self.trace.limit.min(HURRIED))).expect("only strings and numbers")
    }

    /// An error here would only hide the one that ends the job.
    fn write(&self, parts: Vec<String>) {
        let parts: Vec<Part> = parts.iter().filter_map(|part| serde_json::from_str(part).ok()).collect();
        let is_written = self.is_written.lock().expect("nothing panics under it");
        if !*is_written {
            let _ = self.save(&parts);
        }
    }
}
