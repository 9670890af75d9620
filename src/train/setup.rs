//! What a trainer has been told, and what follows from that before any step.

use std::path::PathBuf;
use std::time::Instant;

use polyreme_core::ensure;

use super::criterion::Criterion;
use super::objective::Objective;
use super::save::Saving;
use super::{Checkpoints, Evaluation, Event, Observer};
use crate::graph::{Selection, Settings};
use crate::layout::Workload;
use crate::optim::Optimizer;
use crate::preset::Preset;
use crate::{Data, DataLoader, Layout, Lora, Model, Result, StepPlan, Summary, Trace};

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

/// The user's own code.
pub(super) struct Callbacks<'a> {
    model: Box<dyn Model + 'a>,
    pub observers: Vec<Observer<'a>>,
    pub stop_when: Option<Condition<'a>>,
}

// SAFETY: the two public types that hold these are not `Send` for a mark of their own, but for `Trainer<AnyThread>`, which
// only admits what is.
unsafe impl Send for Callbacks<'_> {}

impl Callbacks<'_> {
    pub fn announce(&mut self, event: &Event) {
        for observer in &mut self.observers {
            observer(event);
        }
    }
}

pub(super) struct Setup<'a> {
    pub callbacks: Callbacks<'a>,
    pub optimizer: Optimizer,
    pub loss: Criterion,
    pub layout: Layout,
    pub seed: u64,
    pub weights: Option<Preset>,
    /// Globs of those that it leaves out.
    pub skipped: Vec<String>,
    pub frozen: Vec<String>,
    pub only: Vec<String>,
    pub eval_data: Option<Data>,
    pub watching: Watching,
    pub metrics: Option<PathBuf>,
    pub tensorboard: Option<PathBuf>,
    pub lora: Option<Lora>,
    pub saving: Saving,
    pub trace: Option<Trace>,
    pub checkpoints: Option<Checkpoints>,
    pub reports_weights: bool,
    pub stop_on_signals: Option<bool>,
    pub clock: Instant,
}

impl<'a> Setup<'a> {
    pub fn new(model: Box<dyn Model + 'a>, optimizer: Optimizer) -> Self {
        Self {
            callbacks: Callbacks { model, observers: Vec::new(), stop_when: None },
            optimizer,
            loss: Criterion::default(),
            layout: Layout::new(),
            seed: 0,
            weights: None,
            skipped: Vec::new(),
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
        }
    }

    pub fn model(&self) -> &dyn Model {
        &*self.callbacks.model
    }

    pub fn listens(&self) -> bool {
        self.stop_on_signals.unwrap_or(self.checkpoints.is_some() || self.trace.is_some())
    }

    /// The weights to start from, without those that are skipped.
    fn preset(&self) -> Result<Option<Preset>> {
        let Some(weights) = self.weights.clone() else {
            ensure!(
                self.skipped.is_empty(),
                Setting,
                "weights are to be skipped, but none have been given to start from"
            );
            return Ok(None);
        };
        self.skipped.iter().try_fold(weights, |weights, glob| weights.without(glob)).map(Some)
    }

    /// The loader with the trainer's seed, and its data as the model takes it.
    pub fn prepare(&self, loader: DataLoader) -> Result<DataLoader> {
        let mut loader = if loader.is_seeded { loader } else { loader.seed(self.seed) };
        loader.data = loader.data.for_model(self.model(), self.preset()?.as_ref())?;
        if self.model().as_language_model().is_some_and(|model| model.config().has_dropout()) {
            loader.data.keep_rows_apart();
        }
        Ok(loader)
    }

    pub fn summary(&self, loader: &DataLoader) -> Result<Summary> {
        if let Some(onnx) = self.model().as_onnx()
            && self.lora.is_none()
        {
            return onnx.summary(&Selection::new(&self.frozen, &self.only)?);
        }
        let loader = self.prepare(loader.clone())?;
        Ok(self.record(&loader)?.summary(&loader.data))
    }

    /// For so many ranks, or else for those of this job.
    pub fn plan(&self, loader: &DataLoader, ranks: Option<usize>) -> Result<StepPlan> {
        let places = self.layout.place_count(ranks)?;
        let loader = self.prepare(loader.clone())?;
        let workload = self.workload(&loader)?;
        let chosen = if self.layout.is_auto() { Some(self.layout.choose_on_paper(&workload, places)?) } else { None };
        let preview = chosen.as_ref().unwrap_or(&self.layout).preview(&workload.program, &loader, places)?;
        Ok(StepPlan { preview, flags: chosen.map(|layout| layout.flags()) })
    }

    fn workload<'l>(&self, loader: &'l DataLoader) -> Result<Workload<'l>> {
        let objective = self.record(loader)?;
        let (alarm, stepped) = self.optimizer.clone().steps(1).minimize_guarded(&objective.terms.mean)?;
        objective.workload(&[&objective.terms.mean, &alarm, &stepped.rate], loader)
    }

    /// Its layout, with all chosen that is left to it. All ranks must call it together.
    pub fn chosen_layout(&self, loader: &DataLoader) -> Result<Layout> {
        if self.layout.is_auto() { self.layout.choose(&self.workload(loader)?) } else { Ok(self.layout.clone()) }
    }

    /// The model and its loss, in training mode.
    pub fn record(&self, loader: &DataLoader) -> Result<Objective> {
        let selection = Selection::new(&self.frozen, &self.only)?;
        ensure!(
            self.lora.is_none() || (self.frozen.is_empty() && self.only.is_empty()),
            Setting,
            "with adapters nothing else learns, so leave out --freeze and --train-only; --lora-targets chooses the layers"
        );
        let preset = self.preset()?;
        let settings = Settings { seed: self.seed, selection: selection.clone(), preset, ..Settings::default() };
        let objective = Objective::record_with(self.lora.as_ref(), self.model(), &self.loss, loader, settings)?;
        let weights = objective.graph.declared();
        let names = Vec::from_iter(weights.iter().flat_map(|weight| &weight.names));
        selection.check(&names)?;
        Selection::new(&self.skipped, &[])?.check(&names)?;
        Ok(objective)
    }
}
