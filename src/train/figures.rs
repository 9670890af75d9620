//! The figures of a step and of an evaluation, by the names that the metrics file and TensorBoard have them under.

use std::path::Path;

use polyreme_formats::tensorboard::Events;

use super::{Evaluation, Event, Step};
use crate::Result;

type Figures = Vec<(&'static str, f64)>;

fn present<const N: usize>(figures: [(&'static str, Option<f64>); N]) -> Figures {
    figures.into_iter().filter_map(|(name, number)| Some((name, number?))).collect()
}

pub(super) fn of_step(step: &Step) -> Figures {
    // More digits would be noise.
    let rate = |count: usize| format!("{:.3e}", count as f64 / step.duration.as_secs_f64().max(1e-9)).parse().ok();
    present([
        ("loss", Some(step.loss)),
        ("lr", Some(step.learning_rate)),
        ("grad_norm", step.gradient_norm),
        ("samples_per_second", rate(step.samples)),
        ("tokens_per_second", step.tokens.and_then(rate)),
    ])
}

pub(super) fn of_evaluation(evaluation: &Evaluation) -> Figures {
    present([
        ("loss", Some(evaluation.loss)),
        ("accuracy", evaluation.accuracy),
        ("perplexity", evaluation.perplexity),
        ("f1", evaluation.f1),
        ("iou", evaluation.iou),
        ("mae", evaluation.mean_absolute_error),
    ])
}

/// Writes them for TensorBoard.
pub(super) struct Board {
    events: Events,
    /// The last step that was taken.
    step: u64,
}

impl Board {
    /// For a run that goes on after some `step`, or else starts at 0.
    pub fn open(folder: &Path, step: u64) -> Result<Self> {
        Ok(Self { events: Events::create(folder, step + 1)?, step })
    }

    pub fn write(&mut self, event: &Event) -> Result<()> {
        let (group, figures) = match event {
            Event::Step(step) => {
                self.step = step.step;
                ("train", of_step(step))
            }
            Event::Evaluation(evaluation) => ("eval", of_evaluation(evaluation)),
            _ => return Ok(()),
        };
        self.events.write(self.step, figures.into_iter().map(|(name, number)| (format!("{group}/{name}"), number)))
    }
}
