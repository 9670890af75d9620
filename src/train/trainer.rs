//! The builder of a training run.

use std::marker::PhantomData;
use std::path::{Path, PathBuf};
use std::time::Instant;

use polyreme_core::ensure;

use super::setup::Setup;
use super::threads::Admits;
use super::{AnyThread, Checkpoints, Evaluation, Event, Length, Report, ThisThread, Training, Verification, verify};
use crate::optim::Optimizer;
use crate::preset::Preset;
use crate::{DType, Data, DataLoader, Layout, Lora, Loss, Model, Result, StepPlan, Summary, Trace, Weights};

/// Trains a model. The crate's first page has an example.
#[must_use]
pub struct Trainer<'a, Threads = ThisThread> {
    setup: Setup<'a>,
    threads: PhantomData<Threads>,
}

impl<'a> Trainer<'a> {
    /// A trainer with the cross-entropy loss and seed 0, which uses all cores and writes no file.
    pub fn new(model: impl Model + 'a, optimizer: Optimizer) -> Self {
        Self { setup: Setup::new(Box::new(model), optimizer), threads: PhantomData }
    }
}

impl<'a> Trainer<'a, AnyThread> {
    /// The same as [`Trainer::new`], but it is [`Send`], as its model and its closures must then be.
    ///
    /// ```
    /// use polyreme::{Data, DataLoader, Length, Tensor, Trainer, nn::Linear, optim::Optimizer};
    ///
    /// let model = |images: &Tensor| Linear::new("head", 10).forward(&images.flatten(1)?);
    /// let trainer = Trainer::sendable(model, Optimizer::adam(0.01));
    /// let thread = std::thread::spawn(|| trainer.fit(DataLoader::new(Data::digits()), Length::Steps(3)));
    /// assert_eq!(thread.join().unwrap()?.last_step.step, 3);
    /// # Ok::<(), polyreme::Error>(())
    /// ```
    ///
    /// It refuses a closure that must stay on its thread:
    ///
    /// ```compile_fail,E0277
    /// # use polyreme::{Tensor, Trainer, optim::Optimizer};
    /// let count = std::rc::Rc::new(std::cell::Cell::new(0));
    /// let trainer = Trainer::sendable(Tensor::relu, Optimizer::adam(0.01)).on_event(move |_| count.set(1));
    /// ```
    pub fn sendable(model: impl Model + Send + 'a, optimizer: Optimizer) -> Self {
        Self { setup: Setup::new(Box::new(model), optimizer), threads: PhantomData }
    }
}

impl<'a, Threads> Trainer<'a, Threads> {
    /// Sets the loss.
    pub fn loss(mut self, loss: Loss) -> Self {
        self.setup.loss.loss = loss;
        self.setup.loss.is_chosen = true;
        self
    }

    /// Sets the axis of the model's output that has the classes of a cross-entropy. By default it is the one that the
    /// labels' shape leaves over.
    pub fn class_axis(mut self, axis: isize) -> Self {
        self.setup.loss.class_axis = Some(axis);
        self
    }

    /// Sets whether each position is to predict the next one's label, for labels that are a copy of the tokens.
    pub fn shift_labels(mut self, shift: bool) -> Self {
        self.setup.loss.shifts_labels = shift;
        self
    }

    /// Sets a label that does not count in a cross-entropy, as -100 never does.
    pub fn ignore_label(mut self, label: i64) -> Self {
        self.setup.loss.ignored_label = Some(label);
        self
    }

    /// Sets the share of each label that a cross-entropy spreads over all classes, as PyTorch's does.
    pub fn label_smoothing(mut self, smoothing: f64) -> Self {
        self.setup.loss.smoothing = smoothing;
        self
    }

    /// Sets how much each class counts in a cross-entropy, which is then a weighted mean, as PyTorch's is.
    pub fn class_weights(mut self, weights: &[f64]) -> Self {
        self.setup.loss.class_weights = Some(weights.to_vec());
        self
    }

    /// Sets where it runs.
    pub fn layout(mut self, layout: Layout) -> Self {
        self.setup.layout = layout;
        self
    }

    /// Sets the seed of the first weights, the shuffling and dropout.
    pub fn seed(mut self, seed: u64) -> Self {
        self.setup.seed = seed;
        self
    }

    /// Starts from these weights, which must include all of the model's.
    pub fn weights(mut self, weights: Weights) -> Self {
        self.setup.weights = Some(Preset::from(&weights));
        self
    }

    /// The same, with what [`Weights::load`] takes. Each place reads only its own part of that.
    pub fn weights_file(mut self, path: impl AsRef<Path>) -> Result<Self> {
        self.setup.weights = Some(Preset::open(path.as_ref())?);
        Ok(self)
    }

    /// Leaves those that match a glob, such as `head.*`, out of the [weights that it starts from](Self::weights). They keep
    /// the model's own first values, and may have other shapes, so the classes are the data's. It can be repeated.
    pub fn skip_weights(mut self, glob: impl Into<String>) -> Self {
        self.setup.skipped.push(glob.into());
        self
    }

    /// Keeps a moving average of each weight that learns, of which each step keeps the share `decay`. It is the averages that
    /// are evaluated, saved and reported.
    pub fn moving_average(mut self, decay: f64) -> Self {
        self.setup.optimizer.average = Some(decay);
        self
    }

    /// Keeps the weights whose names match a glob, such as `encoder.*`, as they are. It can be repeated.
    pub fn freeze(mut self, glob: impl Into<String>) -> Self {
        self.setup.frozen.push(glob.into());
        self
    }

    /// Lets only the weights whose names match a glob learn. It can be repeated.
    pub fn train_only(mut self, glob: impl Into<String>) -> Self {
        self.setup.only.push(glob.into());
        self
    }

    /// Trains adapters alone. Checkpoints and the report then have only those, and not the model's own weights.
    pub fn lora(mut self, lora: Lora) -> Self {
        self.setup.lora = Some(lora);
        self
    }

    /// Evaluates on this data after each epoch and the last step. The default is the training data's test set.
    pub fn eval_data(mut self, data: Data) -> Self {
        self.setup.eval_data = Some(data);
        self
    }

    /// Evaluates after every so many steps and the last, instead of after each epoch.
    pub fn eval_every(mut self, steps: u64) -> Self {
        self.setup.watching.every = Some(steps);
        self
    }

    /// After each evaluation with the lowest loss so far, saves the model as [`Self::save`] would.
    pub fn save_best(mut self, path: impl Into<PathBuf>) -> Self {
        self.setup.watching.best = Some(path.into());
        self
    }

    /// Ends training, as if it had run its length, after so many evaluations in a row without a lower loss.
    pub fn patience(mut self, evaluations: u64) -> Self {
        self.setup.watching.patience = Some(evaluations);
        self
    }

    /// Has each [`Step`](super::Step) give the norm of the gradients, as it does with clipping. That takes a pass over them,
    /// and has replicas wait for all of them before the first update.
    pub fn measure_gradient_norm(mut self, measures: bool) -> Self {
        self.setup.optimizer.measures_norm = measures;
        self
    }

    /// Writes the figures of each step and evaluation into a folder, for TensorBoard.
    pub fn tensorboard(mut self, folder: impl Into<PathBuf>) -> Self {
        self.setup.tensorboard = Some(folder.into());
        self
    }

    /// Writes a line of JSON for each step and evaluation.
    pub fn metrics(mut self, path: impl Into<PathBuf>) -> Self {
        self.setup.metrics = Some(path.into());
        self
    }

    /// Saves the trained weights as `.safetensors`, or the trained model, for inference, as `.onnx`. Both have any adapters
    /// merged in. A path without an extension becomes a folder: the adapters for PEFT, or else a language model for
    /// `transformers`.
    pub fn save(mut self, path: impl Into<PathBuf>) -> Self {
        self.setup.saving.path = Some(path.into());
        self
    }

    /// Sets whether a language model's folder is saved with the adapters merged in, instead of the adapters alone.
    pub fn merge_lora(mut self, merges: bool) -> Self {
        self.setup.saving.merges = merges;
        self
    }

    /// Sets the type in which such a folder has the weights that have changed: `f32`, the default, or `bf16`.
    pub fn save_dtype(mut self, dtype: DType) -> Self {
        self.setup.saving.dtype = dtype;
        self
    }

    /// Sets whether the [`Report`] has the weights, as it has by default. That gathers the whole model on every rank, so
    /// turn it off for one that does not fit a rank. Saving does not need it.
    pub fn report_weights(mut self, reports_weights: bool) -> Self {
        self.setup.reports_weights = reports_weights;
        self
    }

    /// Writes a Chrome trace of the job, also if it fails. It takes a [`Trace`], or a path.
    pub fn trace(mut self, trace: impl Into<Trace>) -> Self {
        self.setup.trace = Some(trace.into());
        self
    }

    /// Writes checkpoints, and perhaps goes on from one.
    pub fn checkpoints(mut self, checkpoints: Checkpoints) -> Self {
        self.setup.checkpoints = Some(checkpoints);
        self
    }

    /// Sets whether SIGTERM, SIGINT or SIGUSR1 to any rank makes all stop after the same step, with a checkpoint if
    /// there is a folder for one. By default they do with checkpoints or a trace.
    ///
    /// The program's own handlers are still called. After training, and for a second Ctrl-C, a signal does what it did before.
    pub fn stop_on_signals(mut self, stop: bool) -> Self {
        self.setup.stop_on_signals = Some(stop);
        self
    }

    /// Counts the steps' `elapsed` from this instant, instead of from the making of the trainer.
    pub fn clock(mut self, clock: Instant) -> Self {
        self.setup.clock = clock;
        self
    }

    /// Calls `observer`, on every rank, after each step and evaluation, and with each warning. It can be repeated.
    pub fn on_event<F>(mut self, observer: F) -> Self
    where
        F: FnMut(&Event) + 'a,
        Threads: Admits<F>,
    {
        self.setup.callbacks.observers.push(Box::new(observer));
        self
    }

    /// Ends training, as if it had run its length, after the first evaluation for which `is_done` holds on any rank.
    pub fn stop_when<F>(mut self, is_done: F) -> Self
    where
        F: FnMut(&Evaluation) -> bool + 'a,
        Threads: Admits<F>,
    {
        self.setup.callbacks.stop_when = Some(Box::new(is_done));
        self
    }

    /// Trains. Settings, labels and the places of files are checked before the first step.
    ///
    /// A loss, a gradient or a weight that is not finite is an error of kind [`Diverged`](crate::ErrorKind::Diverged),
    /// which names the node that made it, and then nothing is saved.
    pub fn fit(self, loader: DataLoader, length: Length) -> Result<Report> {
        let mut training = self.start(loader, length)?;
        while training.step()?.is_some() {}
        training.finish()
    }

    /// Does what [`Self::fit`] does before its first step, and leaves the steps to the caller.
    pub fn start(self, loader: DataLoader, length: Length) -> Result<Training<'a>> {
        let job = self.setup.layout.job()?;
        job.settle(Training::start(self.setup, loader, length, job))
    }

    /// Takes some steps on the layout and on one place with the sequential executor. The error names the first step and
    /// tensor that differ. It writes no file.
    pub fn verify(&self, loader: DataLoader, steps: u64) -> Result<Verification> {
        let job = self.setup.layout.job()?;
        job.settle(verify::verify(&self.setup, loader, steps, job))
    }

    /// Describes what [`Self::fit`] would train. An ONNX model describes itself, whatever the data.
    pub fn inspect(&self, loader: &DataLoader) -> Result<Summary> {
        self.setup.summary(loader)
    }

    /// Each place's part in a step: its layers, its share of the work, its memory and its traffic. It starts no place,
    /// so the GPUs need not be there.
    pub fn plan(&self, loader: &DataLoader) -> Result<StepPlan> {
        self.setup.plan(loader, None)
    }

    /// The same, for a job of so many ranks, each with the layout's places.
    pub fn plan_for_ranks(&self, loader: &DataLoader, ranks: usize) -> Result<StepPlan> {
        ensure!(ranks > 0, Setting, "a job has at least one rank");
        self.setup.plan(loader, Some(ranks))
    }

    /// [`Self::plan`], as a table.
    pub fn partition(&self, loader: &DataLoader) -> Result<impl std::fmt::Display + use<Threads>> {
        self.plan(loader)
    }
}
