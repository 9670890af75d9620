//! The metrics file: JSON Lines, each written whole as soon as it is known.
//!
//! It has each step and each evaluation once. A resumed run first drops what was written after its checkpoint, since it
//! takes those steps again.

use std::fs::{File, TryLockError};
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use polyreme_formats::file::{self, unwritable};
use serde_json::{Value, json};

use super::{Evaluation, Event, Step, figures};
use crate::Result;

pub(super) struct Metrics {
    path: PathBuf,
    file: File,
    /// Whether it is a pipe, a terminal or the like, from which nothing can be taken back.
    is_stream: bool,
    /// The last step that was taken.
    step: u64,
    /// The place of the last line, and where that begins.
    last: Option<(Place, u64)>,
    /// Where the last line ends.
    len: u64,
}

/// Where a line belongs. The lines of a file are in this order.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Place {
    step: u64,
    is_evaluation: bool,
}

struct Line<'a> {
    place: Place,
    bytes: &'a [u8],
}

impl Metrics {
    /// For a run that goes on after some `step`, or else starts at 0.
    pub fn open(path: &Path, step: u64) -> Result<Self> {
        let is_stream = is_stream(path);
        let old = if step > 0 && !is_stream { read(path)? } else { Vec::new() };
        let lines = lines_up_to(step, &old);
        let kept: Vec<u8> = lines.iter().flat_map(|line| line.bytes).copied().collect();
        if !old.starts_with(&kept) {
            let target = path.canonicalize().map_err(|cause| unwritable(path, cause))?;
            file::write(&target, |to| to.write_all(&kept))?;
        }

        let len = kept.len() as u64;
        let file = File::options().append(true).create(true).open(path).map_err(|cause| unwritable(path, cause))?;
        if !is_stream {
            file.set_len(len).map_err(|cause| unwritable(path, cause))?;
        }

        let last = lines.last().map(|line| (line.place, len - line.bytes.len() as u64));
        Ok(Self { path: path.to_owned(), file, is_stream, step, last, len })
    }

    /// Marks the file as this job's. It gives a warning if another has done so.
    pub fn claim(&self) -> Option<String> {
        let is_taken = !self.is_stream && matches!(self.file.try_lock(), Err(TryLockError::WouldBlock));
        is_taken.then(|| {
            format!("another job is writing to {} too, so their lines will mix; give each its own", self.path.display())
        })
    }

    /// Whether it has the last step, but no evaluation after that.
    pub fn ends_with_step(&self) -> bool {
        self.last.is_some_and(|(place, _)| place == Place { step: self.step, is_evaluation: false })
    }

    pub fn write(&mut self, event: &Event) -> Result<()> {
        let record = match event {
            Event::Step(all @ Step { step, epoch, loss, elapsed, .. }) => {
                self.step = *step;
                let elapsed = elapsed.as_micros() as f64 / 1e6;
                let mut record = json!({ "step": step, "epoch": epoch, "loss": loss, "elapsed": elapsed });
                for (name, number) in figures::of_step(all) {
                    record[name] = number.into();
                }
                record
            }
            Event::Evaluation(all @ Evaluation { loss, accuracy, samples, .. }) => {
                let mut record =
                    json!({ "step": self.step, "eval_loss": loss, "eval_accuracy": accuracy, "eval_samples": samples });
                for (name, number) in figures::of_evaluation(all) {
                    record[format!("eval_{name}")] = number.into();
                }
                record
            }
            _ => return Ok(()),
        };

        let place = Place { step: self.step, is_evaluation: matches!(event, Event::Evaluation(_)) };
        let line = format!("{record}\n");
        let written = if self.is_stream { self.file.write_all(line.as_bytes()) } else { self.append(place, &line) };
        written.map_err(|cause| unwritable(&self.path, cause))
    }

    /// Puts it on the disk, so that no crash leaves a checkpoint whose steps it lacks.
    pub fn sync(&self) -> Result<()> {
        if self.is_stream { Ok(()) } else { self.file.sync_data().map_err(|cause| unwritable(&self.path, cause)) }
    }

    fn append(&mut self, place: Place, line: &str) -> io::Result<()> {
        // A finished run that is resumed evaluates its last step again.
        if let Some((last, start)) = self.last
            && last == place
        {
            self.file.set_len(start)?;
            self.len = start;
        }

        // Not `write_all`: at a limit on the size of files, a second try would end the process with half a line.
        if self.file.write(line.as_bytes())? < line.len() {
            self.file.set_len(self.len)?;
            return Err(io::Error::other("the disk is full, or the file has reached a limit or quota"));
        }

        self.last = Some((place, self.len));
        self.len += line.len() as u64;
        Ok(())
    }
}

/// Standard output is one even if it leads to a file, since that is a log with other lines in it.
fn is_stream(path: &Path) -> bool {
    let is_descriptor = ["/dev/stdout", "/dev/stderr", "/dev/fd", "/proc"].iter().any(|start| path.starts_with(start));
    is_descriptor || path.metadata().is_ok_and(|metadata| !metadata.is_file())
}

fn read(path: &Path) -> Result<Vec<u8>> {
    match std::fs::read(path) {
        Err(cause) if cause.kind() == io::ErrorKind::NotFound => Ok(Vec::new()),
        read => read.map_err(|cause| unwritable(path, cause)),
    }
}

/// The whole lines of the steps up to `last`. The first release wrote some twice, and of those the later counts.
fn lines_up_to(last: u64, text: &[u8]) -> Vec<Line<'_>> {
    let mut lines: Vec<Line> = Vec::new();
    for bytes in text.split_inclusive(|&byte| byte == b'\n') {
        let Some(place) = place_of(bytes).filter(|place| place.step <= last) else { continue };
        lines.truncate(lines.partition_point(|line| line.place < place));
        lines.push(Line { place, bytes });
    }
    lines
}

fn place_of(line: &[u8]) -> Option<Place> {
    let record: Value = serde_json::from_slice(line.strip_suffix(b"\n")?).ok()?;
    Some(Place { step: record.get("step")?.as_u64()?, is_evaluation: record.get("eval_loss").is_some() })
}
