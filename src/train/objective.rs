//! A model and its loss, recorded on the batches of some data.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use polyreme_core::Deferred;
use polyreme_core::ops::{Squash, Squashing};

use super::criterion::Criterion;
use crate::data::packed::{IS_TOKEN, POSITION};
use crate::graph::{AVERAGE, Role, Selection, Settings, Weight};
use crate::layout::Workload;
use crate::lora::Adapters;
use crate::loss::{Terms, classes_last, rows};
use crate::preset::Preset;
use crate::summary::{Row, Summary};
use crate::{Array, Batch, DType, Data, DataLoader, Executor, Graph, Layout, Lora, Loss, Model, Result, Tensor};

pub(super) struct Objective {
    pub graph: Graph,
    pub output: Tensor,
    pub terms: Terms,
    /// The samples in the batch.
    pub samples: Tensor,
    /// Their tokens, if they are packed.
    pub tokens: Option<Tensor>,
    /// Whether the loss is that of next tokens.
    pub is_of_language: bool,
    /// The axis of the output that has the classes, where a model that gets no labels could not tell.
    pub class_axis: Option<usize>,
    /// The weights that have a moving average, with their types.
    pub averaged: HashMap<String, DType>,
}

/// Records a model with adapters. It is first recorded without, to find its linear layers.
pub(super) fn record_adapted<T>(
    lora: Option<&Lora>,
    model: &dyn Model,
    mut settings: Settings,
    record: impl Fn(&Graph) -> Result<T>,
) -> Result<T> {
    let Some(lora) = lora else { return record(&Graph::with_settings(settings)) };
    settings.selection = Selection::none();
    let survey = Graph::with_settings(settings.clone());
    record(&survey)?;
    let adapters = lora.for_layers(&survey, model.as_language_model())?;

    let graph = Graph::with_settings(Settings { adapters: Some(adapters.clone()), ..settings });
    let recorded = record(&graph)?;
    for warning in adapters.warnings(graph.is_training()) {
        graph.warn(warning);
    }
    Ok(recorded)
}

/// The model's output.
pub(super) fn forward(model: &dyn Model, criterion: &Criterion, batch: &mut Batch) -> Result<Tensor> {
    batch.is_loss_chosen = criterion.is_chosen;
    batch.given_class_axis = criterion.class_axis;
    batch.ignored_label = criterion.ignored_label;
    let graph = batch.graph();
    Ok(graph.traced(vec![model.forward(batch)?.value_in(graph)?]).remove(0))
}

/// The output as a loss takes it: without a last softmax or sigmoid, with any classes last, and wide enough for sums.
pub(super) fn logits(batch: &Batch, output: &Tensor) -> Result<Tensor> {
    let value = output.value_in(batch.graph())?;
    let squashing = batch.graph().state().main.squashing(value);
    let mut logits = output.clone();
    if let Some(Squashing { squash, origin }) = squashing {
        let function = if matches!(squash, Squash::Sigmoid | Squash::TwoClasses) { "sigmoid" } else { "softmax" };
        logits = batch.logits(logits, squash, &format!("a {function}{origin}"))?;
    }
    if *batch.loss == Loss::CrossEntropy {
        let axis = batch.class_axis(&logits)?;
        batch.class_axis.get_or_init(|| axis);
        logits = classes_last(&logits, axis)?;
    }
    widened(logits)
}

impl Objective {
    /// Also checks the labels.
    pub fn record(model: &dyn Model, criterion: &Criterion, loader: &DataLoader, settings: Settings) -> Result<Self> {
        Self::record_on(Graph::with_settings(settings), model, criterion, loader)
    }

    fn record_on(graph: Graph, model: &dyn Model, criterion: &Criterion, loader: &DataLoader) -> Result<Self> {
        criterion.check(&loader.data)?;
        let mut batch = Batch::new(graph.clone(), loader, &criterion.loss)?;
        let labels = (!matches!(criterion.loss, Loss::Output(_))).then(|| batch.labels()).transpose()?;
        let output = forward(model, criterion, &mut batch)?;

        let section = graph.section("loss");
        let (samples, tokens) = samples_and_tokens(&batch)?;
        let terms = match labels {
            Some(labels) => terms_of_labels(criterion, &batch, &output, labels)?,
            None => terms_of_own_loss(&batch, &output, &samples)?,
        };
        drop(section);

        if let Some(warning) = criterion.misplaced_labels(loader, &fields_behind(&output, &batch)?)? {
            graph.warn(warning);
        }
        if graph.is_training()
            && batch.sizes.contains(&1)
            && graph.declared().iter().any(|weight| weight.role == Role::Statistic)
        {
            graph.warn(
                "a batch has one sample, in which batch norm may see no variance; choose another --batch-size, \
                or --drop-last"
                    .to_owned(),
            );
        }
        check_given(&graph);
        let is_of_language =
            model.as_language_model().is_some() || (tokens.is_some() && criterion.loss == Loss::CrossEntropy);
        let class_axis = batch.class_axis.get().copied().filter(|_| output.rank() > 2 && !is_of_language);
        Ok(Self { graph, output, terms, samples, tokens, is_of_language, class_axis, averaged: HashMap::new() })
    }

    /// The same, with adapters.
    pub fn record_with(
        lora: Option<&Lora>,
        model: &dyn Model,
        criterion: &Criterion,
        loader: &DataLoader,
        settings: Settings,
    ) -> Result<Self> {
        record_adapted(lora, model, settings, |graph| Self::record_on(graph.clone(), model, criterion, loader))
    }

    /// The variables that are saved of the model: its weights or their averages, perhaps without the unsaved ones.
    pub fn saved_variables(&self, with_unsaved: bool) -> HashSet<String> {
        let names = if with_unsaved { self.names() } else { &self.names() - &self.unsaved() };
        names
            .into_iter()
            .map(|name| if self.averaged.contains_key(&name) { format!("{AVERAGE}{name}") } else { name })
            .collect()
    }

    /// The weight that such a variable is saved as.
    pub fn as_weight(&self, variable: &str, array: Array) -> Result<(String, Array)> {
        let Some(name) = variable.strip_prefix(AVERAGE) else { return Ok((variable.to_owned(), array)) };
        Ok((name.to_owned(), array.cast(self.averaged[name])?))
    }

    pub fn adapters(&self) -> Option<Arc<Adapters>> {
        self.graph.state().settings.adapters.clone()
    }

    /// The names of the weights that a checkpoint leaves out: beside adapters, the frozen ones.
    pub fn unsaved(&self) -> HashSet<String> {
        if self.adapters().is_some() { self.frozen() } else { HashSet::new() }
    }

    /// The names of the model's weights.
    pub fn names(&self) -> HashSet<String> {
        self.graph.declared().into_iter().map(|mut weight| weight.names.swap_remove(0)).collect()
    }

    /// The names of those that are frozen.
    pub fn frozen(&self) -> HashSet<String> {
        let frozen = self.graph.declared().into_iter().filter(|weight| weight.role == Role::Frozen);
        frozen.map(|mut weight| weight.names.swap_remove(0)).collect()
    }

    /// Zeros in the shapes of the model's weights.
    pub fn blank_weights(&self) -> Preset {
        let blank = |Weight { mut names, tensor, .. }| (names.swap_remove(0), Deferred::zeros(tensor.ty()));
        Preset { values: self.graph.declared().into_iter().map(blank).collect(), ..Preset::default() }
    }

    pub fn summary(&self, data: &Data) -> Summary {
        let output = self.output.ty().to_string();
        let row = |weight: &Weight| Row {
            names: weight.names.clone(),
            ty: weight.tensor.ty(),
            verdict: weight.role.name(),
            reason: String::new(),
        };
        let inputs = data.fields().iter().map(|field| (field.name.clone(), data.type_of(field).to_string())).collect();
        let outputs = vec![("output".to_owned(), output)];
        let rows = self.graph.declared().iter().map(row).collect();
        Summary { title: format!("the model, sized to {data}"), inputs, outputs, rows, ..Summary::default() }
    }

    /// The step that fetches these, for planning.
    pub fn workload<'l>(&self, fetch: &[&Tensor], loader: &'l DataLoader) -> Result<Workload<'l>> {
        let results = fetch.iter().map(|tensor| tensor.value_in(&self.graph)).collect::<Result<Vec<_>>>()?;
        let program = self.graph.finish()?.main.fetching(&results)?;
        Ok(Workload { program, loader, needs_whole_batches: self.has_statistics() })
    }

    /// Whether batch norm takes the statistics of its batches.
    pub fn has_statistics(&self) -> bool {
        self.graph.is_training() && self.graph.declared().iter().any(|weight| weight.role == Role::Statistic)
    }

    /// What the model has warned of, and what the layout would change in it.
    pub fn warnings(&self, layout: &Layout, executor: &Executor) -> Vec<String> {
        let local = (self.has_statistics() && layout.accumulates()).then(|| {
            "batch norm sees one micro-batch at a time, so the result differs from that of whole batches".to_owned()
        });
        let state = self.graph.state();
        let mixing = state.mixing.iter().filter(|_| layout.pieces(executor) > 1).map(|cause| {
            format!("{cause}, and sees only those of one share, so the result may differ from that of one place")
        });
        state.warnings.iter().cloned().chain(local).chain(mixing).collect()
    }
}

fn samples_and_tokens(batch: &Batch) -> Result<(Tensor, Option<Tensor>)> {
    if !batch.data.is_packed() {
        return Ok((rows(&batch.tensors[0])?, None));
    }
    let is_token = batch.get(IS_TOKEN)?.cast(DType::I64)?;
    let begins_row = (batch.get(POSITION)?.equal(0)?.cast(DType::I64)? * &is_token)?;
    Ok((begins_row.sum_all()?, Some(is_token.sum_all()?)))
}

/// Warns of the given weights that the model has no use for.
pub(super) fn check_given(graph: &Graph) {
    let weights = graph.declared();
    let given = graph.state().settings.preset.clone().unwrap_or_default();
    let used =
        |name: &str| name.ends_with("num_batches_tracked") || weights.iter().any(|weight| weight.names[0] == name);
    if let spare @ [first, ..] = &given.values.keys().filter(|name| !used(name)).collect::<Vec<_>>()[..] {
        graph.warn(format!("the model does not use {} of the given weights, such as {first:?}", spare.len()));
    }
}

/// A sum over a batch has too few bits in `bf16`.
fn widened(output: Tensor) -> Result<Tensor> {
    if output.dtype() == DType::Bf16 { output.cast(DType::F32) } else { Ok(output) }
}

fn terms_of_labels(criterion: &Criterion, batch: &Batch, output: &Tensor, labels: Tensor) -> Result<Terms> {
    let logits = logits(batch, output)?;
    let classes = if criterion.loss == Loss::CrossEntropy { logits.size(-1)? } else { 0 };
    let terms = criterion.terms(&logits, labels)?;

    match criterion.loss {
        Loss::CrossEntropy => batch.data.check_classes(batch.graph(), classes)?,
        Loss::Bce => batch.data.check_classes(batch.graph(), 2)?,
        _ => batch.data.check_targets(batch.graph(), logits.dtype())?,
    }
    criterion.check_labels(batch.data, classes)?;
    Ok(terms)
}

fn terms_of_own_loss(batch: &Batch, loss: &Tensor, samples: &Tensor) -> Result<Terms> {
    let graph = batch.graph();
    let value = loss.value_in(graph)?;
    let divisor = graph.state().main.counted_divisor(value);
    let count = match (batch.count.get(), divisor) {
        (Some(count), _) => count.clone(),
        (_, Some(divisor)) => graph.traced(vec![divisor])[0].reshape(&[])?,
        _ => samples.clone(),
    };
    Ok(Terms { mean: widened(loss.clone())?.mean_all()?, count, correct: None, compared: None })
}

/// The fields of the data that an output is computed from.
fn fields_behind(output: &Tensor, batch: &Batch) -> Result<Vec<usize>> {
    let graph = batch.graph();
    let value = output.value_in(graph)?;
    let ancestors = graph.state().main.ancestors(&[value]);
    let mut fields = Vec::new();
    for (field, tensor) in batch.tensors.iter().enumerate() {
        if ancestors.contains(&tensor.value_in(graph)?) {
            fields.push(field);
        }
    }
    Ok(fields)
}
