//! Loss and accuracy over a whole dataset.

use std::path::Path;

use polyreme_core::{bail, ensure};

use super::criterion::Criterion;
use super::identity::{self, facts};
use super::objective::Objective;
use super::scores::{Scored, Scores, Tally};
use super::{Evaluation, Event, Observer, divergence};
use crate::data::saved_note;
use crate::graph::{Selection, Settings};
use crate::preset::Preset;

use crate::{DataLoader, Executor, Layout, Lora, Loss, Model, Outcome, Program, Result, Scope, Tensor, Weights};

const READER: &str = "evaluation reader";

/// Measures a model in inference mode, or has it predict. The loss, the class axis and the ignored label are by default those
/// that its weights have been trained with.
#[must_use]
pub struct Evaluator<'a> {
    pub(super) model: Box<dyn Model + 'a>,
    pub(super) loss: Criterion,
    pub(super) weights: Option<Preset>,
    pub(super) lora: Option<Lora>,
    pub(super) layout: Layout,
    pub(super) observer: Observer<'a>,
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

    /// Sets a label that does not count in a cross-entropy, as -100 never does.
    pub fn ignore_label(self, label: i64) -> Self {
        Self { loss: Criterion { ignored_label: Some(label), ..self.loss }, ..self }
    }

    /// Sets the share of each label that a cross-entropy spreads over all classes, as PyTorch's does.
    pub fn label_smoothing(self, smoothing: f64) -> Self {
        Self { loss: Criterion { smoothing, ..self.loss }, ..self }
    }

    /// Sets how much each class counts in a cross-entropy, which is then a weighted mean, as PyTorch's is.
    pub fn class_weights(self, weights: &[f64]) -> Self {
        Self { loss: Criterion { class_weights: Some(weights.to_vec()), ..self.loss }, ..self }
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

    /// The loader with its data as the model takes it, and the settings of the graph.
    pub(super) fn prepare(&mut self, loader: &DataLoader) -> Result<(DataLoader, Settings)> {
        if let Some(note) = saved_note(&*self.model, self.weights.as_ref()) {
            self.loss.inherit(&note.task);
        }
        let data = loader.data.for_model(&*self.model, self.weights.as_ref())?;
        let preset = self.weights.take();
        Ok((
            loader.in_order(data),
            Settings { inference: true, preset, selection: Selection::none(), ..Settings::default() },
        ))
    }

    pub(super) fn warn(&mut self, warnings: Vec<String>) {
        for warning in warnings {
            (self.observer)(&Event::Warning(warning));
        }
    }

    fn measure(mut self, loader: DataLoader) -> Result<Evaluation> {
        let job = self.layout.job()?;
        let (loader, settings) = self.prepare(&loader)?;
        let objective = Objective::record_with(self.lora.as_ref(), &*self.model, &self.loss, &loader, settings)?;
        if self.layout.is_auto() {
            self.layout = self.layout.choose(&objective.workload(&[&objective.terms.mean], &loader)?)?;
            (self.observer)(&Event::Layout { flags: self.layout.flags() });
        }
        let mut executor = Executor::unsettled(&self.layout)?;
        let pass = Pass::of(objective, &self.loss, loader)?;
        if job.ranks() > 1 {
            let weights = facts([
                ("weights", identity::of_weights(&pass.program, &pass.objective.names())?),
                ("program", identity::of_program(&pass.program)),
            ]);
            let run = identity::of_run(&*self.model, &self.loss.loss, &pass.loader, &pass.objective)?;
            job.agree(&[run, self.loss.facts(), weights].concat())?;
            job.agree(&identity::of_layout(&self.layout))?;
        }
        self.warn([pass.objective.warnings(&self.layout, &executor), self.layout.warnings(&executor)].concat());
        let mut scope = executor.start(&pass.program)?;
        pass.start_reading(&mut scope, 0)?;
        let evaluation = pass.run(&mut executor, &mut scope, || Ok(true))?.expect("nothing stops it");
        self.warn(executor.take_warnings());
        Ok(evaluation)
    }
}

/// An evaluation that can be repeated as the weights change.
pub(super) struct Pass {
    objective: Objective,
    program: Program,
    loader: DataLoader,
    scored: Option<Scored>,
}

impl Pass {
    /// One that runs on the weights of `trained`.
    pub fn new(model: &dyn Model, loss: &Criterion, loader: &DataLoader, trained: &Objective) -> Result<Self> {
        // The weights tell a model that sizes itself to the data to stay as it is.
        let preset = Some(trained.blank_weights());
        let settings = Settings {
            inference: true,
            preset,
            adapters: trained.adapters(),
            averaged: trained.averaged.clone(),
            ..Settings::default()
        };
        let objective = Objective::record(model, loss, loader, settings)?;
        objective.graph.state().main.freeze_like(&trained.graph.state().main);
        objective.graph.forget_first_values();
        for warning in &objective.graph.state().warnings {
            trained.graph.warn(warning.clone());
        }
        Self::of(objective, loss, loader.clone())
    }

    fn of(objective: Objective, criterion: &Criterion, loader: DataLoader) -> Result<Self> {
        let scored = Scored::record(&objective, &criterion.loss)?;
        Ok(Self { program: objective.graph.finish()?, objective, loader, scored })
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
        let mut fetch = vec![&terms.mean, &terms.count, samples];
        fetch.extend(terms.correct.as_ref().map_or([samples; 2], <[Tensor; 2]>::each_ref));
        fetch.extend(self.scored.iter().flat_map(|scored| &scored.tensors));
        let mut tally = self.scored.as_ref().map(Scored::tally);
        let mut loss = 0.0;
        let mut count = 0.0;
        let mut samples = 0;
        let mut correct = 0.0;
        let mut labelled = 0.0;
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
            labelled += values[4].item()?;
            if let Some(tally) = &mut tally {
                tally.add(&values[5], &values[6]);
            }
            if !goes_on()? {
                return Ok(None);
            }
        }
        self.loader.reset(scope)?;
        ensure!(count > 0.0, Data, "the evaluation data has no label that counts");
        let loss = loss / count;
        let accuracy = terms.correct.as_ref().map(|_| correct / labelled);
        let perplexity = self.objective.is_of_language.then(|| loss.exp());
        let Scores { f1, iou, mean_absolute_error } = tally.map(Tally::scores).unwrap_or_default();
        Ok(Some(Evaluation { loss, accuracy, perplexity, f1, iou, mean_absolute_error, samples }))
    }
}
