//! The settings of a training run.

use std::path::{Path, PathBuf};
use std::time::Instant;

use polyreme_core::{bail, ensure};

use super::criterion::Criterion;
use super::objective::Objective;
use super::save::Saving;
use super::{Checkpoints, Evaluation, Event, Report, Verification, run, verify};
use crate::graph::{Selection, Settings};
use crate::layout::Workload;
use crate::optim::Optimizer;
use crate::preset::Preset;
use crate::{DType, Data, DataLoader, Layout, Lora, Loss, Model, Result, StepPlan, Summary, Trace, Weights};

/// How long to train.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Length {
    /// This many times through the data.
    Epochs(u64),
    /// This many batches, going round the data as often as needed.
    Steps(u64),
}

/// When a run evaluates, and what follows from that.
#[derive(Clone, Debug, Default)]
pub(super) struct Watching {
    pub every: Option<u64>,
    pub best: Option<PathBuf>,
    pub patience: Option<u64>,
}

impl Watching {
    /// Whether the lowest loss so far matters.
    pub fn keeps_best(&self) -> bool {
        self.best.is_some() || self.patience.is_some()
    }
}

type Condition<'a> = Box<dyn FnMut(&Evaluation) -> bool + 'a>;

/// Trains a model. The crate's first page has an example.
#[must_use]
pub struct Trainer<'a> {
    pub(super) model: Box<dyn Model + 'a>,
    pub(super) optimizer: Optimizer,
    pub(super) loss: Criterion,
    pub(super) layout: Layout,
    pub(super) seed: u64,
    pub(super) weights: Option<Preset>,
    frozen: Vec<String>,
    only: Vec<String>,
    pub(super) eval_data: Option<Data>,
    pub(super) watching: Watching,
    pub(super) metrics: Option<PathBuf>,
    pub(super) tensorboard: Option<PathBuf>,
    pub(super) lora: Option<Lora>,
    pub(super) saving: Saving,
    pub(super) trace: Option<Trace>,
    pub(super) checkpoints: Option<Checkpoints>,
    pub(super) reports_weights: bool,
    stop_on_signals: Option<bool>,
    pub(super) clock: Instant,
    pub(super) observer: Box<dyn FnMut(&Event) + 'a>,
    pub(super) stop_when: Option<Condition<'a>>,
}

impl<'a> Trainer<'a> {
    /// A trainer with the cross-entropy loss and seed 0, which uses all cores and writes no file.
    pub fn new(model: impl Model + 'a, optimizer: Optimizer) -> Self {
        Self {
            model: Box::new(model),
            optimizer,
            loss: Criterion::default(),
            layout: Layout::new(),
            seed: 0,
            weights: None,
            frozen: Vec::new(),
            only: Vec::new(),
            eval_data: None,
            watching: Watching::default(),
            metrics: None,
            tensorboard: None,
            lora: None,
            saving: Saving::default(),
            trace: None,
            checkpoints: None,
            reports_weights: true,
            stop_on_signals: None,
            clock: Instant::now(),
            observer: Box::new(|_| {}),
            stop_when: None,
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

    /// Sets where it runs.
    pub fn layout(self, layout: Layout) -> Self {
        Self { layout, ..self }
    }

    /// Sets the seed of the first weights, the shuffling and dropout.
    pub fn seed(self, seed: u64) -> Self {
        Self { seed, ..self }
    }

    /// Starts from these weights, which must include all of the model's.
    pub fn weights(self, weights: Weights) -> Self {
        Self { weights: Some(Preset::from(&weights)), ..self }
    }

    /// The same, with what [`Weights::load`] takes. Each place reads only its own part of that.
    pub fn weights_file(self, path: impl AsRef<Path>) -> Result<Self> {
        Ok(Self { weights: Some(Preset::open(path.as_ref())?), ..self })
    }

    /// Leaves those that match a glob, such as `head.*`, out of the weights that have been given. They keep the model's own
    /// first values, and may have other shapes, so the classes are the data's. It can be repeated.
    pub fn skip_weights(mut self, glob: &str) -> Result<Self> {
        let Some(weights) = self.weights.take() else {
            bail!(Setting, "there are no weights to skip; give --weights first")
        };
        Ok(Self { weights: Some(weights.without(glob)?), ..self })
    }

    /// Keeps a moving average of each weight that learns, of which each step keeps the share `decay`. It is the averages that
    /// are evaluated, saved and reported.
    pub fn moving_average(mut self, decay: f64) -> Self {
        self.optimizer.average = Some(decay);
        self
    }

    /// Keeps the weights whose names match a glob, such as `encoder.*`, as they are. It can be repeated.
    pub fn freeze(mut self, glob: impl Into<String>) -> Self {
        self.frozen.push(glob.into());
        self
    }

    /// Lets only the weights whose names match a glob learn. It can be repeated.
    pub fn train_only(mut self, glob: impl Into<String>) -> Self {
        self.only.push(glob.into());
        self
    }

    /// Trains adapters alone. Checkpoints and the report then have only those, and not the model's own weights.
    pub fn lora(self, lora: Lora) -> Self {
        Self { lora: Some(lora), ..self }
    }

    /// Evaluates on this data after each epoch and the last step. The default is the training data's test set.
    pub fn eval_data(self, data: Data) -> Self {
        Self { eval_data: Some(data), ..self }
    }

    /// Evaluates after every so many steps and the last, instead of after each epoch.
    pub fn eval_every(self, steps: u64) -> Self {
        Self { watching: Watching { every: Some(steps), ..self.watching }, ..self }
    }

    /// After each evaluation with the lowest loss so far, saves the model as [`Self::save`] would.
    pub fn save_best(self, path: impl Into<PathBuf>) -> Self {
        Self { watching: Watching { best: Some(path.into()), ..self.watching }, ..self }
    }

    /// Ends training, as if it had run its length, after so many evaluations in a row without a lower loss.
    pub fn patience(self, evaluations: u64) -> Self {
        Self { watching: Watching { patience: Some(evaluations), ..self.watching }, ..self }
    }

    /// Has each [`Step`](super::Step) give the norm of the gradients, as it does with clipping. That takes a pass over them,
    /// and has replicas wait for all of them before the first update.
    pub fn gradient_norm(mut self, measures: bool) -> Self {
        self.optimizer.measures_norm = measures;
        self
    }

    /// Writes the figures of each step and evaluation into a folder, for TensorBoard.
    pub fn tensorboard(self, folder: impl Into<PathBuf>) -> Self {
        Self { tensorboard: Some(folder.into()), ..self }
    }

    /// Writes a line of JSON for each step and evaluation.
    pub fn metrics(self, path: impl Into<PathBuf>) -> Self {
        Self { metrics: Some(path.into()), ..self }
    }

    /// Saves the trained weights as `.safetensors`, or the trained model, for inference, as `.onnx`. Both have any adapters
    /// merged in. A path without an extension becomes a folder: the adapters for PEFT, or else a language model for
    /// `transformers`.
    pub fn save(self, path: impl Into<PathBuf>) -> Self {
        Self { saving: Saving { path: Some(path.into()), ..self.saving }, ..self }
    }

    /// Sets whether a language model's folder is saved with the adapters merged in, instead of the adapters alone.
    pub fn merge(self, merges: bool) -> Self {
        Self { saving: Saving { merges, ..self.saving }, ..self }
    }

    /// Sets the type in which such a folder has the weights that have changed: `f32`, the default, or `bf16`.
    pub fn save_dtype(self, dtype: DType) -> Self {
        Self { saving: Saving { dtype, ..self.saving }, ..self }
    }

    /// Sets whether the [`Report`] has the weights, as it has by default. That gathers the whole model on every rank, so
    /// turn it off for one that does not fit a rank. Saving does not need it.
    pub fn report_weights(self, reports_weights: bool) -> Self {
        Self { reports_weights, ..self }
    }

    /// Writes a Chrome trace of the job, also if it fails. It takes a [`Trace`], or a path.
    pub fn trace(self, trace: impl Into<Trace>) -> Self {
        Self { trace: Some(trace.into()), ..self }
    }

    /// Writes checkpoints, and perhaps goes on from one.
    pub fn checkpoints(self, checkpoints: Checkpoints) -> Self {
        Self { checkpoints: Some(checkpoints), ..self }
    }

    /// Sets whether SIGTERM, SIGINT or SIGUSR1 to any rank makes all stop after the same step, with a checkpoint if
    /// there is a folder for one. By default they do with checkpoints or a trace. Outside of training, these signals end the process.
    pub fn stop_on_signals(self, stop: bool) -> Self {
        Self { stop_on_signals: Some(stop), ..self }
    }

    /// Counts the steps' `elapsed` from this instant, instead of from the making of the trainer.
    pub fn clock(self, clock: Instant) -> Self {
        Self { clock, ..self }
    }

    /// Calls `observer`, on every rank, after each step and evaluation, and with each warning. It can be repeated.
    pub fn on_event(self, mut observer: impl FnMut(&Event) + 'a) -> Self {
        let mut earlier = self.observer;
        let both = move |event: &Event| {
            earlier(event);
            observer(event)
        };
        Self { observer: Box::new(both), ..self }
    }

    /// Ends training, as if it had run its length, after the first evaluation for which `is_done` holds on any rank.
    pub fn stop_when(self, is_done: impl FnMut(&Evaluation) -> bool + 'a) -> Self {
        Self { stop_when: Some(Box::new(is_done)), ..self }
    }

    /// Trains. Settings, labels and the places of files are checked before the first step.
    ///
    /// A loss, a gradient or a weight that is not finite is an error of kind [`Diverged`](crate::ErrorKind::Diverged),
    /// which names the node that made it, and then nothing is saved.
    pub fn fit(self, loader: DataLoader, length: Length) -> Result<Report> {
        let job = self.layout.job()?;
        job.settle(run::fit(self, loader, length, job))
    }

    /// Takes some steps on the layout and on one place with the sequential executor. The error names the first step and
    /// tensor that differ. It writes no file.
    pub fn verify(&self, loader: DataLoader, steps: u64) -> Result<Verification> {
        let job = self.layout.job()?;
        job.settle(verify::verify(self, loader, steps, job))
    }

    pub(super) fn listens(&self) -> bool {
        self.stop_on_signals.unwrap_or(self.checkpoints.is_some() || self.trace.is_some())
    }

    /// The loader with this trainer's seed, and its data as the model takes it.
    pub(super) fn prepare(&self, loader: DataLoader) -> Result<DataLoader> {
        let mut loader = if loader.is_seeded { loader } else { loader.seed(self.seed) };
        loader.data = loader.data.for_model(&*self.model, self.weights.as_ref())?;
        if self.model.as_language_model().is_some_and(|model| model.config().has_dropout()) {
            loader.data.keep_rows_apart();
        }
        Ok(loader)
    }

    /// Describes what [`Self::fit`] would train. An ONNX model describes itself, whatever the data.
    pub fn inspect(&self, loader: &DataLoader) -> Result<Summary> {
        match self.model.as_onnx().filter(|_| self.lora.is_none()) {
            Some(onnx) => onnx.summary(&Selection::new(&self.frozen, &self.only)?),
            None => {
                let loader = self.prepare(loader.clone())?;
                Ok(self.record(&loader)?.summary(&loader.data))
            }
        }
    }

    /// Each place's part in a step: its layers, its share of the work, its memory and its traffic. It starts no place,
    /// so the GPUs need not be there.
    pub fn plan(&self, loader: &DataLoader) -> Result<StepPlan> {
        self.plan_on(loader, self.layout.place_count(None)?)
    }

    /// The same, for a job of so many ranks, each with the layout's places.
    pub fn plan_for_ranks(&self, loader: &DataLoader, ranks: usize) -> Result<StepPlan> {
        ensure!(ranks > 0, Setting, "a job has at least one rank");
        self.plan_on(loader, self.layout.place_count(Some(ranks))?)
    }

    fn plan_on(&self, loader: &DataLoader, places: usize) -> Result<StepPlan> {
        let loader = self.prepare(loader.clone())?;
        let workload = self.workload(&loader)?;
        let chosen = self.layout.is_auto().then(|| self.layout.choose_on_paper(&workload, places)).transpose()?;
        let preview = chosen.as_ref().unwrap_or(&self.layout).preview(&workload.program, &loader, places)?;
        Ok(StepPlan { preview, flags: chosen.map(|layout| layout.flags()) })
    }

    fn workload<'l>(&self, loader: &'l DataLoader) -> Result<Workload<'l>> {
        let objective = self.record(loader)?;
        let (alarm, stepped) = self.optimizer.clone().steps(1).minimize_guarded(&objective.terms.mean)?;
        objective.workload(&[&objective.terms.mean, &alarm, &stepped.rate], loader)
    }

    /// Its layout, with all chosen that is left to it. All ranks must call it together.
    pub(super) fn chosen_layout(&self, loader: &DataLoader) -> Result<Layout> {
        if self.layout.is_auto() { self.layout.choose(&self.workload(loader)?) } else { Ok(self.layout.clone()) }
    }

    /// [`Self::plan`], as a table.
    pub fn partition(&self, loader: &DataLoader) -> Result<impl std::fmt::Display + use<>> {
        self.plan(loader)
    }

    /// The model and its loss, in training mode.
    pub(super) fn record(&self, loader: &DataLoader) -> Result<Objective> {
        let selection = Selection::new(&self.frozen, &self.only)?;
        ensure!(
            self.lora.is_none() || (self.frozen.is_empty() && self.only.is_empty()),
            Setting,
            "with adapters nothing else learns, so leave out --freeze and --train-only; --lora-targets chooses the layers"
        );
        let preset = self.weights.clone();
        let settings = Settings { seed: self.seed, selection: selection.clone(), preset, ..Settings::default() };
        let objective = Objective::record_with(self.lora.as_ref(), &*self.model, &self.loss, loader, settings)?;
        let weights = objective.graph.declared();
        let names = Vec::from_iter(weights.iter().flat_map(|weight| &weight.names));
        selection.check(&names)?;
        let skipped = self.weights.iter().flat_map(|weights| &weights.skipped).map(|glob| glob.glob().to_string());
        Selection::new(&Vec::from_iter(skipped), &[])?.check(&names)?;
        Ok(objective)
    }
}
