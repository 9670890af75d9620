//! A model, its optimizer and its data on an executor, ready to take steps.

use std::time::{Duration, Instant};

use polyreme_core::bail;
use polyreme_formats::checkpoint::{Facts, Header, Mean, Progress};

use super::identity::{self, facts};
use super::objective::Objective;
use super::setup::Setup;
use super::{Length, divergence};
use crate::graph::RUNS;
use crate::{DataLoader, Error, ErrorKind, Executor, Layout, Outcome, Program, Result, Scope, Tensor};

pub(super) struct Session {
    pub executor: Executor,
    pub objective: Objective,
    pub scope: Scope,
    pub progress: Progress,
    /// The steps of the run, unless a generator decides them.
    pub steps: Option<u64>,
    /// Empty unless it is to be compared with a checkpoint or another rank.
    identity: Facts,
    settings: Facts,
    program: Program,
    /// NaN in a step with a gradient that is not finite.
    alarm: Tensor,
    rate: Tensor,
    norm: Option<Tensor>,
    /// That of the last step's gradients, if it is measured.
    pub gradient_norm: Option<f64>,
    /// The time that the last step has taken.
    pub duration: Duration,
    loader: DataLoader,
    /// The batches of an epoch, unless a generator decides them.
    batches: Option<usize>,
}

/// The figures of one step.
struct Fetched {
    loss: f64,
    /// Whether a gradient is not finite.
    has_alarm: bool,
    samples: usize,
    tokens: Option<usize>,
    counted: f64,
    rate: f64,
    norm: Option<f64>,
}

impl Session {
    /// All ranks must agree on what it is made of.
    pub fn new(setup: &Setup, layout: &Layout, loader: &DataLoader, length: Length) -> Result<Self> {
        let batches = loader.batches()?;
        let steps = match length {
            Length::Epochs(0) | Length::Steps(0) => bail!(Setting, "train for at least one step or epoch"),
            Length::Epochs(epochs) => batches.map(|batches| epochs.saturating_mul(batches as u64)),
            Length::Steps(steps) => Some(steps),
        };
        setup.optimizer.check()?;
        let mut executor = Executor::unsettled(layout)?;
        let mut objective = setup.record(loader)?;
        let job = executor.job();
        let mut optimizer = setup.optimizer.clone();
        optimizer.steps = optimizer.steps.or(steps);

        let mut identity = Facts::new();
        let mut settings = optimizer.settings();
        let is_compared = job.ranks() > 1 || setup.checkpoints.is_some();
        if is_compared {
            identity = identity::of_run(setup.model(), &setup.loss.loss, loader, &objective)?;
            identity.extend(setup.loss.facts());
            identity.extend(facts([("optimizer", optimizer.name().to_owned())]));
            if optimizer.average.is_some() {
                identity.extend(facts([("moving average", "kept".to_owned())]));
            }
            settings.extend(facts([("the model's code", identity::of_program(&objective.graph.finish()?))]));
        }

        let (alarm, stepped) = optimizer.minimize_guarded(&objective.terms.mean)?;
        objective.averaged = stepped.averaged;
        let mut program = objective.graph.finish()?;
        if is_compared && let Some(adapters) = objective.adapters() {
            identity.extend(adapters.facts());
            identity.extend(facts([("the frozen weights", identity::of_weights(&program, &objective.frozen())?)]));
        }

        if job.ranks() > 1 {
            let learning = &objective.names() - &objective.unsaved();
            let rest = [
                ("length", format!("{length:?}")),
                ("first weights", identity::of_weights(&program, &learning)?),
                ("program", identity::of_program(&program)),
            ];
            job.agree(&[identity.clone(), settings.clone(), facts(rest)].concat())?;
        }

        let scope = executor.start(&program)?;
        // While anything else holds the first weights, the first update would copy them.
        program.given.clear();
        objective.graph.forget_first_values();
        let progress = Progress { epoch: 1, ..Progress::default() };
        Ok(Self {
            executor,
            objective,
            scope,
            progress,
            steps,
            identity,
            settings,
            program,
            alarm,
            rate: stepped.rate,
            norm: stepped.norm,
            gradient_norm: None,
            duration: Duration::ZERO,
            loader: loader.clone(),
            batches,
        })
    }

    pub fn header(&self) -> Header {
        Header { progress: self.progress, identity: self.identity.clone(), settings: self.settings.clone() }
    }

    /// Starts the readers where `progress` says.
    pub fn start_reading(&mut self) -> Result<()> {
        self.loader.start_at(&mut self.scope, self.progress.epoch - 1, self.progress.batches)
    }

    /// The model's weights, perhaps without those that a checkpoint leaves out. All else is freed, to make room for saving.
    pub fn into_weights(self, with_unsaved: bool) -> (Scope, Objective) {
        let Self { objective, mut scope, .. } = self;
        let names = objective.saved_variables(with_unsaved);
        for place in &mut scope.places {
            place.variables.retain(|name| names.contains(name));
        }
        (scope, objective)
    }

    pub fn step(&mut self) -> Result<()> {
        let start = Instant::now();
        let Progress { mut step, mut epoch, mut batches, epoch_ended, best, .. } = self.progress;
        if epoch_ended {
            self.loader.reset(&mut self.scope)?;
            epoch += 1;
            batches = 0;
        }
        step += 1;
        batches += 1;

        self.executor.job().set_step(step);
        let Some(Fetched { loss, has_alarm, samples, tokens, counted, rate, norm }) = self.run(step)? else {
            bail!(Data, "the generator gives no batch in epoch {epoch}")
        };
        self.gradient_norm = norm;
        if !loss.is_finite() || has_alarm {
            let what =
                if loss.is_finite() { "a gradient is not finite".to_owned() } else { format!("the loss is {loss}") };
            let cause = self.run_again(step, epoch, batches)?;
            bail!(Diverged, "{what} at step {step}, so training stops and nothing is saved\n  {cause}");
        }

        let epoch_ended = self.ends_epoch(batches)?;
        let earlier = if batches == 1 { Some(Mean::default()) } else { self.progress.epoch_loss };
        let epoch_loss = earlier.map(|mean| mean.with(loss, counted));
        self.progress =
            Progress { step, epoch, batches, epoch_ended, samples, tokens, loss, counted, epoch_loss, rate, best };
        self.duration = start.elapsed();
        Ok(())
    }

    /// Runs the program on the next batch, if there is one.
    fn run(&mut self, step: u64) -> Result<Option<Fetched>> {
        // A setting, such as the memory, is refused before the step begins.
        let explain = |error: Error| match error.kind() {
            ErrorKind::Setting => error,
            ErrorKind::Invalid if self.loader.data.sentences().is_some() => error.context(format!(
                "step {step} failed; if its sentences are longer than the model takes, limit them with --context"
            )),
            _ => error.context(format!("step {step} failed")),
        };

        // What is not measured is stood in for by a tensor that is fetched anyway.
        let Objective { terms, samples, tokens, .. } = &self.objective;
        let has_tokens = tokens.is_some();
        let tokens = tokens.as_ref().unwrap_or(samples);
        let norm = self.norm.as_ref().unwrap_or(samples);
        let fetch = [&terms.mean, &self.alarm, samples, &terms.count, tokens, &self.rate, norm];
        let outcome = self.executor.run_unsettled(&self.program, &mut self.scope, &[], &fetch).map_err(explain)?;
        let Outcome::Fetched([loss, alarm, samples, count, tokens, rate, norm]) = outcome else { return Ok(None) };

        Ok(Some(Fetched {
            loss: loss.item()?,
            has_alarm: alarm.item()?.is_nan(),
            samples: samples.item()? as usize,
            tokens: has_tokens.then_some(tokens.item()? as usize),
            counted: count.item()?,
            rate: rate.item()?,
            norm: self.norm.is_some().then_some(norm.item()?),
        }))
    }

    /// Only the next batch shows whether a generator has ended. If that fails, the next step says so.
    fn ends_epoch(&mut self, batch: usize) -> Result<bool> {
        if let Some(batches) = self.batches {
            return Ok(batch == batches);
        }
        let reader = self.loader.reader(&mut self.scope.places[0])?;
        Ok(matches!(reader.batch(None), Ok(None)))
    }

    /// Runs the step that has just diverged once more, to find the cause. Its guards have kept the weights that lead there.
    fn run_again(&mut self, step: u64, epoch: u64, batch: usize) -> Result<String> {
        self.loader.start_at(&mut self.scope, epoch - 1, batch - 1)?;
        if let Some(key) = self.executor.gather(&self.scope, |name| name == RUNS)?.get(RUNS) {
            let mut key = key.clone();
            key.as_mut_slice::<i64>()?[1] -= 1;
            self.scope.set(RUNS, key);
        }
        let fetch = [&self.objective.terms.mean, &self.alarm];
        Ok(divergence::explain(&mut self.executor, &self.program, &mut self.scope, &fetch, step > 1))
    }
}
