//! What a trainer asks of a model, and what it gives it.

use std::sync::OnceLock;

use polyreme_core::{bail, ensure};

use crate::{Data, DataLoader, Dim, Graph, LanguageModel, Loss, Onnx, Result, Tensor};

/// The name of the axis that counts a batch's samples.
pub(crate) const BATCH: Dim = Dim::Named(polyreme_core::compiler::BATCH);

/// A network. It is recorded once for training and once for evaluation, never for each batch.
///
/// A function from a tensor to a tensor is a model of the data's only input.
pub trait Model {
    /// Records the output that the loss is taken of.
    fn forward(&self, batch: &Batch) -> Result<Tensor>;

    /// The imported model that this one is, or stands in for. Such a model is saved as its own file with the trained
    /// weights, and remembers the table that it was trained on.
    fn as_onnx(&self) -> Option<&Onnx> {
        None
    }

    /// The language model that this one is, or stands in for. Such a model can be saved as a folder.
    fn as_language_model(&self) -> Option<&LanguageModel> {
        None
    }
}

impl<F: Fn(&Tensor) -> Result<Tensor>> Model for F {
    fn forward(&self, batch: &Batch) -> Result<Tensor> {
        self(&batch.input()?)
    }
}

/// The fields of the data, as tensors whose first axis is called `"batch"`.
pub struct Batch<'a> {
    graph: Graph,
    pub(crate) data: &'a Data,
    pub(crate) loss: &'a Loss,
    /// The numbers of samples that batches will have.
    pub(crate) sizes: Vec<usize>,
    /// One for each field of the data.
    pub(crate) tensors: Vec<Tensor>,
    /// Whether the user has chosen the loss.
    pub(crate) is_loss_chosen: bool,
    /// The label that does not count, beside -100.
    pub(crate) ignored_label: Option<i64>,
    /// Whether the output goes into no loss, and there may be no labels.
    pub(crate) is_for_prediction: bool,
    /// The axis of the output that the user says has the classes.
    pub(crate) given_class_axis: Option<isize>,
    /// The one that the model points to, as by its softmax.
    pub(crate) likely_class_axis: OnceLock<usize>,
    /// The one that has been taken.
    pub(crate) class_axis: OnceLock<usize>,
    /// What an imported model's own loss is a mean over, if not the rows.
    pub(crate) count: OnceLock<Tensor>,
}

impl<'a> Batch<'a> {
    /// Reads from a loader, as [`Graph::read`] does, so that a loop of your own can record a [`Model`]. An imported model
    /// chooses its output by the loss.
    pub fn new(graph: Graph, loader: &'a DataLoader, loss: &'a Loss) -> Result<Self> {
        let data = &loader.data;
        let sizes = loader.sizes()?;
        let section = graph.section("data");
        let tensors = graph.read(loader)?;
        drop(section);
        Ok(Self {
            graph,
            data,
            loss,
            sizes,
            tensors,
            is_loss_chosen: true,
            ignored_label: None,
            is_for_prediction: false,
            given_class_axis: None,
            likely_class_axis: OnceLock::new(),
            class_axis: OnceLock::new(),
            count: OnceLock::new(),
        })
    }

    /// The graph that is being recorded.
    pub fn graph(&self) -> &Graph {
        &self.graph
    }

    /// The field of this name. In a table, a column is one too, of shape `[batch, 1]`.
    pub fn get(&self, name: &str) -> Result<Tensor> {
        match (self.data.position(name), self.data.column(name)) {
            (Some(field), _) => Ok(self.tensors[field].clone()),
            (None, Some(column)) => self.tensors[0].narrow(1, column, 1),
            (None, None) => bail!(Data, "{} has nothing called {name:?}; it has {:?}", self.data, self.data.names()),
        }
    }

    /// The only field that is not the label, or else the one called `x`.
    pub fn input(&self) -> Result<Tensor> {
        self.data.check_read("x")?;
        let field = self.input_field()?;
        self.data.check_input(&self.graph, field)?;
        Ok(self.tensors[field].clone())
    }

    /// The same, for a model that takes no other field.
    pub(crate) fn only_input(&self) -> Result<Tensor> {
        let x = self.input()?;
        let data = self.data;
        let field = &data.fields()[self.input_field()?];
        ensure!(!field.shape.contains(&0), Data, "{:?} in {data} is {}, and holds no numbers", field.name, x.ty());

        if self.is_for_prediction {
            return Ok(x);
        }
        let label = &data.fields()[data.label()?];
        let others = Vec::from_iter(data.fields().iter().filter(|&other| other != field && other != label));
        if let (true, [first, ..]) = (self.graph().is_training(), &others[..]) {
            self.graph().warn(format!(
                "the model takes only {:?} of {data}, and not {:?}; if that is meant, pass --ignore {:?}{}",
                field.name,
                Vec::from_iter(others.iter().take(6).map(|other| &other.name)),
                first.name,
                if others.len() > 1 { " and so on" } else { "" }
            ));
        }
        Ok(x)
    }

    pub(crate) fn input_field(&self) -> Result<usize> {
        let label = self.data.label().ok();
        let inputs: Vec<usize> = (0..self.tensors.len()).filter(|&field| Some(field) != label).collect();
        let found = if let [only] = inputs[..] { Some(only) } else { self.data.position("x") };
        ensure!(
            found.is_some(),
            Data,
            "the model takes one input, but {} has {:?}; keep one beside the label, or call it \"x\"",
            self.data,
            self.data.names()
        );
        Ok(found.unwrap_or_default())
    }

    pub(crate) fn labels(&self) -> Result<Tensor> {
        Ok(self.tensors[self.data.label()?].clone())
    }
}
