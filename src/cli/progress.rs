//! What goes to standard error: warnings, a line for each epoch, and on a terminal a bar.

use std::fmt::Arguments;
use std::io::Write;
use std::time::Duration;

use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use polyreme::{Evaluation, Event, Job, Step};

/// Prints a line. A closed standard error is no reason to stop training.
pub fn say(line: Arguments) {
    let _ = writeln!(std::io::stderr(), "{line}");
}

pub fn describe(evaluation: &Evaluation) -> String {
    let mut text = format!("evaluation on {} samples: loss {:.4}", evaluation.samples, evaluation.loss);
    if let Some(perplexity) = evaluation.perplexity {
        text += &format!(", perplexity {perplexity:.2}");
    }
    if let Some(accuracy) = evaluation.accuracy {
        text += &format!(", accuracy {:.2}%", 100.0 * accuracy);
    }
    for (name, score) in
        [("F1", evaluation.f1), ("IoU", evaluation.iou), ("mean absolute error", evaluation.mean_absolute_error)]
    {
        if let Some(score) = score {
            text += &format!(", {name} {score:.4}");
        }
    }
    text
}

/// With two digits at least, however slow it is.
fn rate(count: usize, length: Duration) -> String {
    let rate = count as f64 / length.as_secs_f64();
    let decimals = (1.0 - rate.log10().floor()).clamp(0.0, 9.0) as usize;
    format!("{rate:.decimals$}")
}

/// The steps since some earlier one.
#[derive(Default)]
struct Stretch {
    since: Option<Duration>,
    /// Those that were trained on after `since`.
    timed_samples: usize,
    timed_tokens: usize,
    counted: f64,
    loss: f64,
}

impl Stretch {
    fn add(&mut self, step: &Step) -> Duration {
        if self.since.is_some() {
            self.timed_samples += step.samples;
            self.timed_tokens += step.tokens.unwrap_or(0);
        }
        self.counted += step.counted;
        self.loss += step.loss * step.counted;
        step.elapsed - *self.since.get_or_insert(step.elapsed)
    }

    fn mean_loss(&self) -> Option<f64> {
        (self.counted > 0.0).then(|| self.loss / self.counted)
    }

    /// Describes the stretch, and starts the next.
    fn take(&mut self, loss: Option<f64>, length: Duration) -> String {
        let Self { timed_samples, timed_tokens, .. } = std::mem::take(self);
        let mut summary = loss.map_or("no mean loss".to_owned(), |loss| format!("loss {loss:.4}"));
        if timed_tokens > 0 {
            summary += &format!(", {} tokens/s", rate(timed_tokens, length));
        } else if timed_samples > 0 {
            summary += &format!(", {} samples/s", rate(timed_samples, length));
        }
        summary
    }
}

#[derive(Default)]
pub struct Progress {
    bar: Option<ProgressBar>,
    recent: Stretch,
    epoch: Stretch,
    pub checkpoint: Option<std::path::PathBuf>,
}

impl Progress {
    /// Rank 0 speaks for the job.
    pub fn show(&mut self, event: &Event) {
        match event {
            _ if Job::current().is_ok_and(|job| job.rank() > 0) => {}
            Event::Resumed { path, .. } => self.print(format_args!("resuming from {}", path.display())),
            Event::Layout { flags, .. } => self.print(format_args!("layout: {flags}")),
            Event::Checkpoint { path, .. } => self.checkpoint = Some(path.clone()),
            Event::Step(step) => self.step(step),
            Event::Evaluation(evaluation) => self.print(format_args!("  {}", describe(evaluation))),
            Event::Best { path, .. } => self.print(format_args!("  the best so far; saved as {}", path.display())),
            Event::Warning(warning) => self.print(format_args!("warning: {warning}")),
            _ => {}
        }
    }

    fn step(&mut self, step: &Step) {
        let bar = self.bar.get_or_insert_with(|| {
            let style =
                ProgressStyle::with_template("{wide_bar} {pos}/{len}  {msg}, {eta} left").expect("a valid template");
            step.steps
                .map_or_else(ProgressBar::no_length, ProgressBar::new)
                .with_style(style)
                .with_finish(ProgressFinish::AndClear)
        });
        let recent = self.recent.add(step);
        let epoch = self.epoch.add(step);
        if recent > Duration::from_millis(200) || step.step == 1 {
            bar.set_message(self.recent.take(self.recent.mean_loss(), recent));
            bar.set_position(step.step);
        }
        if step.ends_epoch {
            let summary = self.epoch.take(step.epoch_loss, epoch);
            self.print(format_args!("epoch {}, step {}: {summary}", step.epoch, step.step));
        }
    }

    fn print(&self, line: Arguments) {
        self.bar.as_ref().map_or_else(|| say(line), |bar| bar.suspend(|| say(line)));
    }
}
