//! Makes data agree with what a model has been trained on, and says what later data must agree with.

use std::sync::Arc;

use polyreme_core::reader::Samples;
use polyreme_formats::table::{Legend, Table, list_classes};
use polyreme_formats::{Note, Scale};

use super::Content;
use crate::preset::Preset;
use crate::{DType, Data, Graph, Model, Result};

/// What is known of the data that a model's weights come from.
#[derive(Clone, Copy)]
pub(super) struct Trained {
    pub origin: Origin,
    pub scale: Option<Scale>,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Origin {
    /// A table, whose columns and classes the data has been given.
    Table,
    /// Arrays, whose labels are numbers.
    Arrays,
    /// The weights are from elsewhere.
    Unknown,
}

impl Data {
    /// The data as the weights, or else the model, were trained on it, and in the types that the model takes.
    pub(crate) fn for_model(&self, model: &dyn Model, weights: Option<&Preset>) -> Result<Self> {
        let network = model.as_onnx().map(|onnx| onnx.network());
        let notes = [weights.map(|weights| &weights.note), network.map(|network| &network.note)];
        let notes = Vec::from_iter(notes.into_iter().flatten());
        if notes.is_empty() {
            return Ok(self.clone());
        }

        let legend = notes.iter().find_map(|note| note.legend.as_ref());
        let scale = notes.iter().find_map(|note| note.scale);
        let origin = if scale.is_some() { Origin::Arrays } else { Origin::Unknown };
        let data = self.aligned(legend, Trained { origin, scale })?;

        let ports = network.map_or(Vec::new(), |network| network.inputs());
        let is_exact = ports.iter().any(|port| matches!(port.dtype, Some(DType::F64 | DType::I64 | DType::I32)));
        data.exact_if(is_exact)
    }

    /// The data, for evaluating the model that `graph` trains on `training`.
    pub(crate) fn like(&self, training: &Self, graph: &Graph) -> Result<Self> {
        let note = training.note(graph);
        let data = self.aligned(note.legend.as_ref(), Trained { origin: Origin::Arrays, scale: note.scale })?;
        data.exact_if(training.is_exact)
    }

    /// Keeps a table's numbers from passing through `f32`, unless a worker process has to make the same table.
    fn exact_if(self, is_exact: bool) -> Result<Self> {
        let data = Self { is_exact, ..self };
        if is_exact && data.recipe.is_none() { data.with_features_as(DType::F64) } else { Ok(data) }
    }

    /// What is saved with the weights that `graph` trains on it.
    pub(crate) fn note(&self, graph: &Graph) -> Note {
        Note { legend: self.legend().cloned(), scale: graph.state().scale }
    }

    /// The note of an exported model, whose own nodes do any scaling that the reader has not done.
    pub(crate) fn note_of_export(&self, note: &Note) -> Note {
        Note { scale: note.scale.map(|scale| Scale { divided: self.has_pixels, ..scale }), ..note.clone() }
    }

    /// A table with features of this type. Other data stays as it is.
    pub(super) fn with_features_as(self, dtype: DType) -> Result<Self> {
        match self.table.clone() {
            Some(table) if self.fields()[0].dtype != dtype => self.with_table(table, dtype),
            _ => Ok(self),
        }
    }

    fn with_table(self, table: Table, dtype: DType) -> Result<Self> {
        let samples = Content::Rows(Samples::Indexed(Arc::new(table.arrays_as(dtype)?)));
        Ok(Self { samples, recipe: None, table: Some(table), ..self })
    }

    /// With the columns and classes of `legend`, which then goes before `trained`'s origin.
    fn aligned(&self, legend: Option<&Legend>, trained: Trained) -> Result<Self> {
        let Some(legend) = legend else { return Ok(Self { trained: Some(trained), ..self.clone() }) };
        let mut data = Self { trained: Some(Trained { origin: Origin::Table, ..trained }), ..self.clone() };

        if let Some(table) = self.table.as_ref().filter(|table| table.legend != *legend) {
            if let spare @ [first, ..] = &table.spare_columns(legend)[..] {
                let others = if spare.len() > 1 { format!(" and {} more", spare.len() - 1) } else { String::new() };
                data.warn_in_training(format!(
                    "the model does not get the column {first:?}{others} of {self}, because its weights were trained \
                     without"
                ));
            }
            let aligned = table.aligned(legend).map_err(|error| error.context(format!("cannot use {self}")))?;
            data = data.with_table(aligned, DType::F32)?;
        }

        let has_plain_labels = data.table.as_ref().map_or(self.label().is_ok(), Table::has_plain_labels);
        if has_plain_labels && !legend.classes.is_empty() {
            data.warn(format!(
                "the labels of {self} are numbers, but the model was trained on names; they are taken as {}",
                list_classes(&legend.classes)
            ));
        }
        Ok(data)
    }
}
