//! The metrics file: JSON Lines, each written whole as soon as it is known.

use std::fs::File;
use std::io::Write;
use std::path::{Path, PathBuf};

use polyreme_formats::file::unwritable;
use serde_json::json;

use super::{Evaluation, Event, Step};
use crate::Result;

pub(super) struct Metrics {
    path: PathBuf,
    file: File,
    step: u64,
}

impl Metrics {
    pub fn create(path: &Path) -> Result<Self> {
        Ok(Self { path: path.to_owned(), file: File::create(path).map_err(|cause| unwritable(path, cause))?, step: 0 })
    }

    pub fn write(&mut self, event: &Event) -> Result<()> {
        let record = match *event {
            Event::Step(Step { step, epoch, loss, elapsed, .. }) => {
                self.step = step;
                json!({ "step": step, "epoch": epoch, "loss": loss, "elapsed": elapsed.as_micros() as f64 / 1e6 })
            }
            Event::Evaluation(Evaluation { loss, accuracy, samples }) => {
                json!({ "step": self.step, "eval_loss": loss, "eval_accuracy": accuracy, "eval_samples": samples })
            }
            Event::Warning(_) => return Ok(()),
        };
        self.file.write_all(format!("{record}\n").as_bytes()).map_err(|cause| unwritable(&self.path, cause))
    }
}
