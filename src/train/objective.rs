//! A model and its loss, recorded on the batches of some data.

use polyreme_core::ensure;
use polyreme_core::ops::IGNORED_LABEL;

use crate::graph::{Role, Settings, Weight};
use crate::loss::{Terms, rows};
use crate::summary::{Row, Summary};
use crate::{Batch, Data, DataLoader, Graph, Loss, Model, Result, Scope, Tensor, Weights};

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
        let samples = rows(&batch.get(&data.fields()[0].name)?)?;
        let terms = match labels {
            None => Terms { mean: output.mean_all()?, count: samples.clone(), correct: None },
            Some(labels) => {
                let terms = loss.terms(&output, &labels)?;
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
        Ok(Self { graph, output, terms, samples })
    }

    /// The model's weights as they are in `scope`.
    pub fn weights(&self, scope: &Scope) -> Weights {
        self.graph
            .declared()
            .into_iter()
            .filter_map(|weight| Some((weight.names[0].clone(), scope.get(&weight.names[0])?.clone())))
            .collect()
    }

    pub fn summary(&self, data: &Data) -> Summary {
        let output = self.output.ty().to_string();
        let row = |weight: &Weight| {
            let verdict = match weight.role {
                Role::Learns => "learns",
                Role::Frozen => "frozen",
                Role::Statistic => "statistic",
            };
            Row { names: weight.names.clone(), ty: weight.tensor.ty(), verdict, reason: String::new() }
        };
        let inputs =
            data.fields().iter().map(|field| (field.name.clone(), Batch::type_of(field).to_string())).collect();
        let (outputs, rows) = (vec![("output".to_owned(), output)], self.graph.declared().iter().map(row).collect());
        Summary { title: format!("the model, sized to {data}"), inputs, outputs, rows, ..Summary::default() }
    }

    /// What the model has warned of, and the given weights that it has no use for.
    pub fn warnings(&self) -> Vec<String> {
        let (weights, state) = (self.graph.declared(), self.graph.state());
        let given = state.settings.preset.iter().flat_map(Weights::iter).map(|(name, _)| name);
        let used =
            |name: &str| name.ends_with("num_batches_tracked") || weights.iter().any(|weight| weight.names[0] == name);
        let spare: Vec<&str> = given.filter(|name| !used(name)).collect();
        let unused = spare
            .first()
            .map(|first| format!("the model does not use {} of the given weights, such as {first:?}", spare.len()));
        state.warnings.iter().cloned().chain(unused).collect()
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
