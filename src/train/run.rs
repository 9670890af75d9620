//! The training loop, with what comes before and after it.

use std::time::Instant;

use polyreme_core::{bail, ensure};
use polyreme_formats::file;
use polyreme_profiler::{Category, Label, Recorder};

use super::evaluator::Pass;
use super::metrics::Metrics;
use super::objective::{Objective, as_trained};
use super::save::save;
use super::{Evaluation, Event, Length, Report, Step, Trainer};
use crate::graph::Settings;

use crate::optim::Optimizer;
use crate::{DataLoader, Executor, Outcome, Program, Result, Scope};

/// The most slices in a trace, which then has about 100 MB.
const TRACE_SLICES: usize = 500_000;

pub(super) fn fit(mut trainer: Trainer, mut loader: DataLoader, length: Length) -> Result<Report> {
    trainer.trace.iter().try_for_each(|path| file::check_writable(path))?;
    loader = loader.seed(trainer.seed);
    loader.data = as_trained(&loader.data, &*trainer.model, trainer.weights.as_ref())?;
    let recorder = trainer.trace.as_ref().map(|_| Recorder::new(TRACE_SLICES));
    let mut run = Run::new(&trainer, &loader, length, recorder.as_ref())?;
    trainer.save.iter().try_for_each(|path| save(&trainer, &loader, &run.objective.weights(&run.scope), path, true))?;
    let report = run.train(&mut trainer, recorder.as_ref()).and_then(|(last_step, evaluation)| {
        let mut weights = run.objective.weights(&run.scope);
        weights.note.legend = loader.data.legend().cloned();
        weights.check_finite()?;
        trainer.save.iter().try_for_each(|path| save(&trainer, &loader, &weights, path, false))?;
        Ok(Report { last_step, evaluation, weights })
    });
    let traced = trainer
        .trace
        .iter()
        .zip(&recorder)
        .try_for_each(|(path, recorder)| file::write(path, |to| recorder.write_chrome(to)));
    report.and_then(|report| traced.map(|()| report))
}

struct Run {
    executor: Executor,
    objective: Objective,
    program: Program,
    scope: Scope,
    evaluation: Option<Pass>,
    loader: DataLoader,
    length: Length,
    /// The steps of an epoch and of the run, unless a generator decides them.
    batches: Option<u64>,
    steps: Option<u64>,
}

impl Run {
    fn new(trainer: &Trainer, loader: &DataLoader, length: Length, recorder: Option<&Recorder>) -> Result<Self> {
        let batches = loader.batches()?.map(|batches| batches as u64);
        let steps = match length {
            Length::Epochs(0) | Length::Steps(0) => bail!(Setting, "train for at least one step or epoch"),
            Length::Epochs(epochs) => batches.map(|batches| epochs.saturating_mul(batches)),
            Length::Steps(steps) => Some(steps),
        };
        trainer.optimizer.check()?;
        let mut executor = Executor::wrap(trainer.layout.executor(recorder.cloned())?);
        let objective = trainer.record(loader)?;
        trainer
            .optimizer
            .steps
            .or(steps)
            .into_iter()
            .fold(trainer.optimizer.clone(), Optimizer::steps)
            .minimize(&objective.terms.mean)?;
        let program = objective.graph.finish()?;
        let mut scope = executor.start(&program)?;
        loader.start_as("reader", &mut scope, recorder)?;
        let evaluation = trainer.eval_data.as_ref().or(loader.data.test()).map(|data| {
            // The weights tell a model that sizes itself to the data to stay as it is.
            let settings = Settings { preset: Some(objective.weights(&scope)), ..Settings::default() };
            let pass = Pass::new(
                &*trainer.model,
                &trainer.loss,
                &loader.in_order(data.aligned(loader.data.legend())?),
                settings,
                recorder,
            );
            pass.map_err(|error| error.context(format!("cannot evaluate on {data}")))
        });
        Ok(Self {
            evaluation: evaluation.transpose()?,
            executor,
            objective,
            program,
            scope,
            loader: loader.clone(),
            length,
            batches,
            steps,
        })
    }

    fn train(&mut self, trainer: &mut Trainer, recorder: Option<&Recorder>) -> Result<(Step, Option<Evaluation>)> {
        let mut metrics = trainer.metrics.as_deref().map(Metrics::create).transpose()?;
        let mut announce = |event: Event| {
            (trainer.observer)(&event);
            metrics.iter_mut().try_for_each(|metrics| metrics.write(&event))
        };
        self.objective.warnings().into_iter().try_for_each(|warning| announce(Event::Warning(warning)))?;
        let track = polyreme_core::executor::Executor::track_name(0);
        let tracing =
            recorder.map(|recorder| (recorder.track(&track), recorder.label(Label::new(Category::Step, "step"))));
        let (mut number, mut epoch) = (0, 1);
        loop {
            number += 1;
            let start = Instant::now();
            let step = self.step(number, epoch, trainer.clock);
            tracing.iter().for_each(|(track, label)| track.record(*label, start));
            let step = step?;
            announce(Event::Step(step))?;
            if !step.ends_epoch {
                continue;
            }
            let evaluation = self.evaluation.as_mut().map(|pass| pass.run(&mut self.executor, &self.scope)).transpose();
            let evaluation =
                evaluation.map_err(|error| error.context(format!("the evaluation after step {number} failed")))?;
            evaluation.into_iter().try_for_each(|evaluation| announce(Event::Evaluation(evaluation)))?;
            if [Length::Steps(number), Length::Epochs(epoch)].contains(&self.length) {
                return Ok((step, evaluation));
            }
            self.loader.reset(&mut self.scope)?;
            epoch += 1;
        }
    }

    fn step(&mut self, step: u64, epoch: u64, clock: Instant) -> Result<Step> {
        let fetch = [&self.objective.terms.mean, &self.objective.samples];
        let outcome = self.executor.run(&self.program, &mut self.scope, &[], &fetch);
        let Outcome::Fetched(values) = outcome.map_err(|error| error.context(format!("step {step} failed")))? else {
            bail!(Data, "the generator gives no batch in epoch {epoch}")
        };
        let (loss, samples, elapsed) = (values[0].item()?, values[1].item()? as usize, clock.elapsed());
        ensure!(
            loss.is_finite(),
            Diverged,
            "the loss is {loss} at step {step}, so training stops and nothing is saved\n  lower the learning rate, \
             clip the gradients, or look for NaN and infinity in the data"
        );
        // Only the next batch shows whether a generator has ended. If that fails, the next step says so.
        let ends_epoch = Some(step) == self.steps
            || match self.batches {
                Some(batches) => step.is_multiple_of(batches),
                None => matches!(self.loader.reader(&mut self.scope)?.batch(None), Ok(None)),
            };
        Ok(Step { step, steps: self.steps, epoch, ends_epoch, samples, loss, elapsed })
    }
}
