//! A model and its loss, recorded on the batches of some data.

use std::collections::HashSet;

use polyreme_core::ensure;
use polyreme_core::ops::IGNORED_LABEL;

use crate::graph::{Role, Settings, Weight};
use crate::loss::{Terms, rows};
use crate::summary::{Row, Summary};
use crate::{Array, Batch, DType, Data, DataLoader, Executor, Graph, Layout, Loss, Model, Result, Tensor, Weights};

pub(super) struct Objective {
    pub graph: Graph,
    pub output: Tensor,
    pub terms: Terms,
    /// The samples in the batch.
    pub samples: Tensor,
}

impl Objective {
    /// Also checks every label, so that a wrong one stops the run before its first step and not hours into it.
    pub fn record(model: &dyn Model, loss: &Loss, loader: &DataLoader, settings: Settings) -> Result<Self> {
        let (graph, data) = (Graph::with_settings(settings), &loader.data);
        let batch = Batch::new(graph.clone(), loader, loss)?;
        let labels = (!matches!(loss, Loss::Output(_))).then(|| batch.labels()).transpose()?;
        let output = graph.traced(vec![model.forward(&batch)?.value_in(&graph)?]).remove(0);
        let section = graph.section("loss");
        // A sum over a batch has too few bits in `bf16`.
        let wide = if output.dtype() == DType::Bf16 { output.cast(DType::F32)? } else { output.clone() };
        let samples = rows(&batch.get(&data.fields()[0].name)?)?;
        let terms = match labels {
            None => Terms { mean: wide.mean_all()?, count: samples.clone(), correct: None },
            Some(labels) => {
                let terms = loss.terms(&wide, &labels)?;
                check_labels(loss, data, &output)?;
                terms
            }
        };
        drop(section);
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
        Ok(Self { graph, output, terms, samples })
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

    /// Zeros in the shapes of the model's weights. They take no memory until they are written.
    pub fn blank_weights(&self) -> Result<Weights> {
        let blank = |Weight { mut names, tensor, .. }| {
            Ok((names.swap_remove(0), Array::zeros(tensor.ty().dtype, &tensor.ty().shape.sizes())?))
        };
        self.graph.declared().into_iter().map(blank).collect()
    }

    pub fn summary(&self, data: &Data) -> Summary {
        let output = self.output.ty().to_string();
        let row = |weight: &Weight| Row {
            names: weight.names.clone(),
            ty: weight.tensor.ty(),
            verdict: weight.role.name(),
            reason: String::new(),
        };
        let inputs =
            data.fields().iter().map(|field| (field.name.clone(), Batch::type_of(field).to_string())).collect();
        let (outputs, rows) = (vec![("output".to_owned(), output)], self.graph.declared().iter().map(row).collect());
        Summary { title: format!("the model, sized to {data}"), inputs, outputs, rows, ..Summary::default() }
    }

    /// What the model has warned of, and what the layout would change in it.
    pub fn warnings(&self, layout: &Layout, executor: &Executor) -> Vec<String> {
        let has_statistics =
            self.graph.is_training() && self.graph.declared().iter().any(|weight| weight.role == Role::Statistic);
        let local = (has_statistics && layout.accumulates()).then(|| {
            "batch norm sees one micro-batch at a time, so the result differs from that of whole batches".to_owned()
        });
        let state = self.graph.state();
        let mixing = state.mixing.iter().filter(|_| layout.pieces(executor) > 1).map(|cause| {
            format!("{cause}, and sees only those of one share, so the result differs from that of one place")
        });
        state.warnings.iter().cloned().chain(local).chain(mixing).collect()
    }
}

/// Warns of the given weights that the model has no use for.
fn check_given(graph: &Graph) {
    let (weights, given) = (graph.declared(), graph.state().settings.preset.clone().unwrap_or_default());
    let used =
        |name: &str| name.ends_with("num_batches_tracked") || weights.iter().any(|weight| weight.names[0] == name);
    if let spare @ [first, ..] = &given.iter().map(|(name, _)| name).filter(|name| !used(name)).collect::<Vec<_>>()[..]
    {
        graph.warn(format!("the model does not use {} of the given weights, such as {first:?}", spare.len()));
    }
}

fn check_labels(loss: &Loss, data: &Data, output: &Tensor) -> Result<()> {
    let named = data.legend().map_or(&[][..], |legend| &legend.classes);
    ensure!(
        named.is_empty() || *loss != Loss::Mse,
        Data,
        "the labels of {data} are words, such as {:?}, and the mse loss needs numbers",
        named[0]
    );
    let classes = if *loss == Loss::CrossEntropy { output.size(-1)? } else { 0 };
    data.scan(data.label()?, |label| {
        match loss {
            Loss::CrossEntropy => {
                ensure!(
                    label.fract() == 0.0,
                    Data,
                    "label {label} is not the number of a class; for real numbers use the mse loss"
                );
                let valid = (0.0..classes as f64).contains(&label) || label == IGNORED_LABEL as f64;
                ensure!(valid, Data, "label {label} is out of range: the model has {classes} classes, counted from 0");
            }
            Loss::Bce => {
                ensure!((0.0..=1.0).contains(&label), Data, "label {label} is out of range: the bce loss takes 0 to 1")
            }
            _ => ensure!(label.is_finite(), Data, "label {label} is not finite; remove the sample"),
        }
        Ok(())
    })
}

/// The data with its columns and classes in the order that the weights, or else the model, were trained with.
pub(super) fn as_trained(data: &Data, model: &dyn Model, weights: Option<&Weights>) -> Result<Data> {
    let notes = [weights.map(|weights| &weights.note), model.as_onnx().map(|onnx| &onnx.network().note)];
    data.aligned(notes.into_iter().flatten().find_map(|note| note.legend.as_ref()))
}
