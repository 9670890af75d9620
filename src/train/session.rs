//! A model, its optimizer and its data on an executor, ready to take steps.

use polyreme_core::{bail, ensure};
use polyreme_distributed::Holdings;
use polyreme_formats::checkpoint::{Facts, Header, Progress};

use super::identity::{self, facts};
use super::objective::Objective;
use super::{Length, Trainer};
use crate::optim::Optimizer;
use crate::{DataLoader, Error, ErrorKind, Executor, Layout, Outcome, Program, Result, Scope, Weights};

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
    loader: DataLoader,
    /// The batches of an epoch, unless a generator decides them.
    batches: Option<usize>,
}

impl Session {
    /// All ranks must agree on what it is made of.
    pub fn new(trainer: &Trainer, layout: &Layout, loader: &DataLoader, length: Length) -> Result<Self> {
        let batches = loader.batches()?;
        let steps = match length {
            Length::Epochs(0) | Length::Steps(0) => bail!(Setting, "train for at least one step or epoch"),
            Length::Epochs(epochs) => batches.map(|batches| epochs.saturating_mul(batches as u64)),
            Length::Steps(steps) => Some(steps),
        };
        trainer.optimizer.check()?;
        let (mut executor, objective) = (Executor::unsettled(layout)?, trainer.record(loader)?);
        let (job, optimizer) = (
            executor.job(),
            trainer.optimizer.steps.or(steps).into_iter().fold(trainer.optimizer.clone(), Optimizer::steps),
        );
        let (mut identity, mut settings) = (Facts::new(), optimizer.settings());
        if job.ranks() > 1 || trainer.checkpoints.is_some() {
            identity = identity::of_run(&*trainer.model, &trainer.loss.loss, loader, &objective)?;
            identity.extend(trainer.loss.facts());
            identity.extend(facts([("optimizer", optimizer.name().to_owned())]));
            settings.extend(facts([("the model's code", identity::of_program(&objective.graph.finish()?))]));
        }
        optimizer.minimize(&objective.terms.mean)?;
        let mut program = objective.graph.finish()?;
        if job.ranks() > 1 {
            let rest = [
                ("length", format!("{length:?}")),
                ("first weights", identity::of_first_weights(&objective, &program)?),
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

    /// The model's weights. All else is freed first, to make room for those of the other stages.
    pub fn into_weights(self) -> Result<Weights> {
        let Self { executor, objective, mut scope, .. } = self;
        let (job, names) = (executor.job(), objective.names());
        drop(executor);
        scope.places.iter_mut().for_each(|place| place.variables.retain(|name| names.contains(name)));
        let holdings = Holdings::new(job, &scope.places, |_| true)?;
        holdings.types().map(|(name, _)| Ok((name, holdings.everywhere(name)?))).collect()
    }

    pub fn step(&mut self) -> Result<()> {
        let Progress { step, mut epoch, mut batches, epoch_ended, .. } = self.progress;
        if epoch_ended {
            self.loader.reset(&mut self.scope)?;
            (epoch, batches) = (epoch + 1, 0);
        }
        let (step, batches) = (step + 1, batches + 1);
        self.executor.job().set_step(step);
        let fetch = [&self.objective.terms.mean, &self.objective.samples];
        let fetched =
            self.executor.run_unsettled(&self.program, &mut self.scope, &[], &fetch).and_then(
                |outcome| match outcome {
                    Outcome::Fetched(values) => Ok(Some((values[0].item()?, values[1].item()? as usize))),
                    _ => Ok(None),
                },
            );
        // A setting, such as the memory, is refused before the step begins.
        let explain = |error: Error| match error.kind() {
            ErrorKind::Setting => error,
            _ => error.context(format!("step {step} failed")),
        };
        let Some((loss, samples)) = fetched.map_err(explain)? else {
            bail!(Data, "the generator gives no batch in epoch {epoch}")
        };
        ensure!(
            loss.is_finite(),
            Diverged,
            "the loss is {loss} at step {step}, so training stops and nothing is saved\n  lower the learning rate, \
             clip the gradients, or look for NaN and infinity in the data"
        );
        // Only the next batch shows whether a generator has ended. If that fails, the next step says so.
        let epoch_ended = match self.batches {
            Some(all) => batches == all,
            None => matches!(self.loader.reader(&mut self.scope.places[0])?.batch(None), Ok(None)),
        };
        self.progress = Progress { step, epoch, batches, epoch_ended, samples, loss };
        Ok(())
    }
}
