//! Loss and accuracy over a whole dataset.

use polyreme_core::ensure;
use polyreme_profiler::Recorder;

use super::objective::{Objective, as_trained};
use super::{Evaluation, Event};
use crate::graph::Settings;

use crate::{DataLoader, Executor, Layout, Loss, Model, Outcome, Program, Result, Scope, Weights};

/// Measures a model in inference mode.
pub struct Evaluator<'a> {
    model: Box<dyn Model + 'a>,
    loss: Loss,
    weights: Option<Weights>,
    layout: Layout,
    observer: Box<dyn FnMut(&Event) + 'a>,
}

impl<'a> Evaluator<'a> {
    /// Measures the cross-entropy of a model with its first weights.
    pub fn new(model: impl Model + 'a) -> Self {
        Self {
            model: Box::new(model),
            loss: Loss::default(),
            weights: None,
            layout: Layout::new(),
            observer: Box::new(|_| {}),
        }
    }

    /// Sets the loss.
    pub fn loss(self, loss: Loss) -> Self {
        Self { loss, ..self }
    }

    /// Sets the weights.
    pub fn weights(self, weights: Weights) -> Self {
        Self { weights: Some(weights), ..self }
    }

    /// Sets where it runs.
    pub fn layout(self, layout: Layout) -> Self {
        Self { layout, ..self }
    }

    /// Calls `observer` with each warning.
    pub fn on_event(self, observer: impl FnMut(&Event) + 'a) -> Self {
        Self { observer: Box::new(observer), ..self }
    }

    /// Goes through the data once, in order, whatever the loader says of shuffling and short batches.
    pub fn run(mut self, loader: DataLoader) -> Result<Evaluation> {
        let data = as_trained(&loader.data, &*self.model, self.weights.as_ref())?;
        let settings = Settings { preset: self.weights, ..Settings::default() };
        let mut executor = Executor::new(&self.layout)?;
        let mut pass = Pass::new(&*self.model, &self.loss, &loader.in_order(data), settings, None)?;
        pass.objective.warnings().into_iter().for_each(|warning| (self.observer)(&Event::Warning(warning)));
        let scope = executor.start(&pass.program)?;
        pass.run(&mut executor, &scope)
    }
}

/// An evaluation that can be repeated as the weights change.
pub(super) struct Pass {
    objective: Objective,
    program: Program,
    loader: DataLoader,
    /// Holds the reader. It holds the weights only during a run, or the next update would have to copy them.
    scope: Scope,
}

impl Pass {
    pub fn new(
        model: &dyn Model,
        loss: &Loss,
        loader: &DataLoader,
        settings: Settings,
        recorder: Option<&Recorder>,
    ) -> Result<Self> {
        let objective = Objective::record(model, loss, loader, Settings { inference: true, ..settings })?;
        let mut scope = Scope::new();
        loader.start_as("evaluation reader", &mut scope, recorder)?;
        Ok(Self { program: objective.graph.finish()?, objective, loader: loader.clone(), scope })
    }

    pub fn run(&mut self, executor: &mut Executor, variables: &Scope) -> Result<Evaluation> {
        variables.variables().for_each(|(name, array)| self.scope.set(name, array.clone()));
        let Objective { terms, samples, .. } = &self.objective;
        let fetch = [&terms.mean, &terms.count, samples, terms.correct.as_ref().unwrap_or(samples)];
        let (mut loss, mut count, mut samples, mut correct) = (0.0, 0.0, 0, 0.0);
        while let Outcome::Fetched(values) = executor.run(&self.program, &mut self.scope, &[], &fetch)? {
            let mean = values[0].item()?;
            ensure!(
                mean.is_finite(),
                Diverged,
                "the evaluation loss is {mean} in the batch from sample {samples}; look for NaN or infinity in the \
                 data and the weights"
            );
            loss += mean * values[1].item()?;
            count += values[1].item()?;
            samples += values[2].item()? as usize;
            correct += values[3].item()?;
        }
        self.loader.reset(&mut self.scope)?;
        self.scope.clear_variables();
        ensure!(count > 0.0, Data, "the evaluation data has no label that counts");
        Ok(Evaluation { loss: loss / count, accuracy: terms.correct.as_ref().map(|_| correct / count), samples })
    }
}
