//! Loss and accuracy over a whole dataset.

use std::path::Path;

use polyreme_core::{bail, ensure};

use super::criterion::Criterion;
use super::identity::{self, facts};
use super::objective::Objective;
use super::{Evaluation, Event, divergence};
use crate::graph::{Selection, Settings};
use crate::preset::Preset;

use crate::{DataLoader, Executor, Layout, Lora, Loss, Model, Outcome, Program, Result, Scope, Weights};

const READER: &str = "evaluation reader";

/// Measures a model in inference mode.
#[must_use]
pub struct Evaluator<'a> {
    model: Box<dyn Model + 'a>,
    loss: Criterion,
    weights: Option<Preset>,
    lora: Option<Lora>,
    layout: Layout,
    observer: Box<dyn FnMut(&Event) + 'a>,
}

impl<'a> Evaluator<'a> {
    /// Measures the cross-entropy of a model with its first weights.
    pub fn new(model: impl Model + 'a) -> Self {
        Self {
            model: Box::new(model),
            loss: Criterion::default(),
            weights: None,
            lora: None,
            layout: Layout::new(),
            observer: Box::new(|_| {}),
        }
    }

    /// Sets the loss.
    pub fn loss(self, loss: Loss) -> Self {
        Self { loss: Criterion { loss, is_chosen: true, ..self.loss }, ..self }
    }

    /// Sets the axis of the model's output that has the classes of a cross-entropy. By default it is the one that the
    /// labels' shape leaves over.
    pub fn class_axis(self, axis: isize) -> Self {
        Self { loss: Criterion { class_axis: Some(axis), ..self.loss }, ..self }
    }

    /// Sets whether each position is to predict the next one's label, for labels that are a copy of the tokens.
    pub fn shift_labels(self, shift: bool) -> Self {
        Self { loss: Criterion { shifts_labels: shift, ..self.loss }, ..self }
    }

    /// Sets the weights.
    pub fn weights(self, weights: Weights) -> Self {
        Self { weights: Some(Preset::from(&weights)), ..self }
    }

    /// The same, with what [`Weights::load`] takes. Each place reads only its own part of that.
    pub fn weights_file(self, path: impl AsRef<Path>) -> Result<Self> {
        Ok(Self { weights: Some(Preset::open(path.as_ref())?), ..self })
    }

    /// Sets the adapters.
    pub fn lora(self, lora: Lora) -> Self {
        Self { lora: Some(lora), ..self }
    }

    /// Sets where it runs.
    pub fn layout(self, layout: Layout) -> Self {
        Self { layout, ..self }
    }

    /// Calls `observer` with each warning.
    pub fn on_event(self, mut observer: impl FnMut(&Event) + 'a) -> Self {
        let mut earlier = self.observer;
        let both = move |event: &Event| {
            earlier(event);
            observer(event)
        };
        Self { observer: Box::new(both), ..self }
    }

    /// Goes through the data once, in order, whatever the loader says of shuffling and short batches.
    pub fn run(self, loader: DataLoader) -> Result<Evaluation> {
        self.layout.job()?.settle(self.measure(loader))
    }

    fn measure(mut self, loader: DataLoader) -> Result<Evaluation> {
        let data = loader.data.for_model(&*self.model, self.weights.as_ref())?;
        let loader = loader.in_order(data);
        let job = self.layout.job()?;
        let settings =
            Settings { inference: true, preset: self.weights, selection: Selection::none(), ..Settings::default() };
        let objective = Objective::record_with(self.lora.as_ref(), &*self.model, &self.loss, &loader, settings)?;
        if self.layout.is_auto() {
            self.layout = self.layout.choose(&objective.workload(&[&objective.terms.mean], &loader)?)?;
            (self.observer)(&Event::Layout { flags: self.layout.flags() });
        }
        let mut executor = Executor::unsettled(&self.layout)?;
        let pass = Pass { program: objective.graph.finish()?, objective, loader };
        if job.ranks() > 1 {
            let weights = facts([
                ("weights", identity::of_weights(&pass.program, &pass.objective.names())?),
                ("program", identity::of_program(&pass.program)),
            ]);
            let run = identity::of_run(&*self.model, &self.loss.loss, &pass.loader, &pass.objective)?;
            job.agree(&[run, self.loss.facts(), weights].concat())?;
            job.agree(&identity::of_layout(&self.layout))?;
        }
        let warnings = [pass.objective.warnings(&self.layout, &executor), self.layout.warnings(&executor)].concat();
        warnings.into_iter().for_each(|warning| (self.observer)(&Event::Warning(warning)));
        let mut scope = executor.start(&pass.program)?;
        pass.start_reading(&mut scope, 0)?;
        let evaluation = pass.run(&mut executor, &mut scope, || Ok(true))?.expect("nothing stops it");
        for warning in executor.take_warnings() {
            (self.observer)(&Event::Warning(warning));
        }
        Ok(evaluation)
    }
}

/// An evaluation that can be repeated as the weights change.
pub(super) struct Pass {
    objective: Objective,
    program: Program,
    loader: DataLoader,
}

impl Pass {
    /// One that runs on the weights of `trained`.
    pub fn new(model: &dyn Model, loss: &Criterion, loader: &DataLoader, trained: &Objective) -> Result<Self> {
        // The weights tell a model that sizes itself to the data to stay as it is.
        let preset = Some(trained.blank_weights());
        let settings = Settings { inference: true, preset, adapters: trained.adapters(), ..Settings::default() };
        let objective = Objective::record(model, loss, loader, settings)?;
        objective.graph.state().main.freeze_like(&trained.graph.state().main);
        objective.graph.forget_first_values();
        for warning in &objective.graph.state().warnings {
            trained.graph.warn(warning.clone());
        }
        Ok(Self { program: objective.graph.finish()?, objective, loader: loader.clone() })
    }

    pub fn start_reading(&self, scope: &mut Scope, epoch: u64) -> Result<()> {
        self.loader.start_as(READER, scope, (epoch, 0))
    }

    /// `None` if `goes_on`, which is asked after each batch, says no.
    pub fn run(
        &self,
        executor: &mut Executor,
        scope: &mut Scope,
        mut goes_on: impl FnMut() -> Result<bool>,
    ) -> Result<Option<Evaluation>> {
        let Objective { terms, samples, .. } = &self.objective;
        let fetch = [&terms.mean, &terms.count, samples, terms.correct.as_ref().unwrap_or(samples)];
        let (mut loss, mut count, mut samples, mut correct) = (0.0, 0.0, 0, 0.0);
        let mut batches = 0;
        while let Outcome::Fetched(values) = executor.run_unsettled(&self.program, scope, &[], &fetch)? {
            let counted = values[1].item()?;
            // A model's own mean of nothing may be NaN.
            let mean = if counted == 0.0 { 0.0 } else { values[0].item()? };
            if !mean.is_finite() {
                self.loader.start_as(READER, scope, (0, batches))?;
                let cause = divergence::explain(executor, &self.program, scope, &[&terms.mean], false);
                bail!(Diverged, "the evaluation loss is {mean} in the batch from sample {samples}\n  {cause}");
            }
            batches += 1;
            loss += mean * counted;
            count += counted;
            samples += values[2].item()? as usize;
            correct += values[3].item()?;
            if !goes_on()? {
                return Ok(None);
            }
        }
        self.loader.reset(scope)?;
        ensure!(count > 0.0, Data, "the evaluation data has no label that counts");
        let loss = loss / count;
        let accuracy = terms.correct.as_ref().map(|_| correct / count);
        let perplexity = self.objective.is_of_language.then(|| loss.exp());
        Ok(Some(Evaluation { loss, accuracy, perplexity, samples }))
    }
}
