//! Makes data agree with what a model has been trained on, and says what later data must agree with.

use std::sync::Arc;

use polyreme_core::reader::Samples;
use polyreme_formats::table::{Legend, Table, list_classes};
use polyreme_formats::{Note, Scale, Task};

use super::Content;
use super::view::{Inputs, View};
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
    /// Data with names for its columns or classes, which this data has been given.
    Named,
    /// Arrays, whose labels are numbers.
    Arrays,
    /// The weights are from elsewhere.
    Unknown,
}

/// What has been saved with the weights, or else with the model.
pub(crate) fn saved_note<'a>(model: &'a dyn Model, weights: Option<&'a Preset>) -> Option<&'a Note> {
    let of_model = model.as_onnx().map(|onnx| &onnx.network().note);
    match (weights, of_model) {
        (Some(weights), Some(of_model)) => Some(weights.note.or(of_model)),
        (weights, _) => weights.map(|weights| &weights.note).or(of_model),
    }
}

impl Data {
    /// The data as the weights, or else the model, were trained on it, and in the shapes and types that the model takes.
    pub(crate) fn for_model(&self, model: &dyn Model, weights: Option<&Preset>) -> Result<Self> {
        let Some(note) = saved_note(model, weights) else { return Ok(self.clone()) };
        let origin = if note.scale.is_some() { Origin::Arrays } else { Origin::Unknown };
        let has_new_head = weights.is_some_and(Preset::is_partial);
        let mut data = self.aligned(note, origin, !has_new_head)?;

        let onnx = model.as_onnx();
        if let Some(images) = data.images() {
            let adjusted = images.for_model(onnx.and_then(|onnx| onnx.image_input()), note.images.as_ref())?;
            if adjusted.recipe() != images.recipe() {
                data = data.with_inputs(Inputs::Images(adjusted))?;
            }
        }
        data = data.with_length(onnx.and_then(|onnx| onnx.positions()))?;

        let ports = onnx.map_or(Vec::new(), |onnx| onnx.network().inputs());
        let is_exact = ports.iter().any(|port| matches!(port.dtype, Some(DType::F64 | DType::I64 | DType::I32)));
        data.exact_if(is_exact)
    }

    /// The data, for evaluating the model that `graph` trains on `training`.
    pub(crate) fn like(&self, training: &Self, graph: &Graph) -> Result<Self> {
        let note = training.note(graph);
        let mut data = self.aligned(&note, Origin::Arrays, true)?;
        if let Some((images, recipe)) = data.images().zip(note.images) {
            let images = images.with_recipe(recipe);
            data = data.with_inputs(Inputs::Images(images))?;
        }
        let fixed = training.sentences().filter(|sentences| sentences.is_fixed);
        data.with_length(fixed.map(|sentences| sentences.tokenizing.context))?.exact_if(training.is_exact)
    }

    /// With its sentences padded to the one length that a model takes.
    fn with_length(self, length: Option<usize>) -> Result<Self> {
        let Some((sentences, length)) = self.sentences().zip(length) else { return Ok(self) };
        let sentences = sentences.of_length(length)?;
        self.with_inputs(Inputs::Sentences(Arc::new(sentences)))
    }

    /// Keeps a table's numbers from passing through `f32`, unless a worker process has to make the same table.
    fn exact_if(self, is_exact: bool) -> Result<Self> {
        let data = Self { is_exact, ..self };
        if is_exact && data.recipe.is_none() { data.with_features_as(DType::F64) } else { Ok(data) }
    }

    /// What is saved with the weights that `graph` trains on it.
    pub(crate) fn note(&self, graph: &Graph) -> Note {
        let legend = self.table.as_ref().map(|table| table.legend.clone());
        let is_in_legend = legend.as_ref().is_some_and(|legend| legend.classes == self.classes());
        Note {
            legend,
            scale: graph.state().scale,
            classes: if is_in_legend { Vec::new() } else { self.classes().to_vec() },
            images: self.images().map(|images| images.recipe().clone()),
            sentences: self.sentences().map(|sentences| sentences.tokenizing.clone()),
            task: Task { label: Some(self.label.clone()).filter(|label| label != "label"), ..Task::default() },
        }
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

    pub(super) fn with_table(self, table: Table, dtype: DType) -> Result<Self> {
        let arrays = Arc::new(table.arrays_as(dtype)?);
        let data = Self { table: Some(table), recipe: None, ..self };
        if data.view.is_some() {
            return data.with_inputs(Inputs::Arrays(arrays));
        }
        Ok(Self { samples: Content::Rows(Samples::Indexed(arrays)), ..data })
    }

    /// With the columns of a note, and perhaps its classes. If it has either, that goes before `origin`.
    fn aligned(&self, note: &Note, origin: Origin, takes_classes: bool) -> Result<Self> {
        let is_named = note.legend.is_some() || (takes_classes && !note.classes.is_empty());
        let origin = if is_named { Origin::Named } else { origin };
        let mut data = Self { trained: Some(Trained { origin, scale: note.scale }), ..self.clone() };
        let explain = |error: crate::Error| error.context(format!("cannot use {self}"));
        if let Some(legend) = &note.legend {
            data = data.with_columns(legend).map_err(explain)?;
        }
        if is_named && takes_classes {
            data = data.with_classes(note.class_names()).map_err(explain)?;
        }
        Ok(data)
    }

    fn with_columns(mut self, legend: &Legend) -> Result<Self> {
        let Some(own) = &self.table else { return Ok(self) };
        let table = own.with_columns(legend)?;
        let is_the_same = table.legend == own.legend;

        if let spare @ [first, ..] = &table.spare_columns()[..] {
            let others = if spare.len() > 1 { format!(" and {} more", spare.len() - 1) } else { String::new() };
            self.warn_in_training(format!(
                "the model does not get the column {first:?}{others} of {self}, because its weights were trained without"
            ));
        }
        if is_the_same {
            return Ok(self);
        }
        if self.preparing.take().is_some_and(|how| how.standardizes) {
            self.warn_if_unscaled(legend);
        }
        self.with_table(table, DType::F32)
    }

    /// For a user who asks for standardising.
    pub(super) fn warn_if_unscaled(&mut self, legend: &Legend) {
        if legend.preparation.iter().all(|own| own.scale.is_none()) {
            self.warn(format!("{self} is not standardised, because the weights were trained without --standardize"));
        }
    }

    fn with_classes(mut self, classes: &[String]) -> Result<Self> {
        if self.label_column().is_some() && self.classes() != classes {
            if let Some(table) = self.table.clone() {
                self = self.with_table(table.with_classes(classes)?, DType::F32)?;
            } else if let Some(view) = self.view.clone() {
                let labels = view.labels.as_ref().map(|labels| labels.aligned(classes)).transpose()?;
                self = self.with_view(View { labels, ..view })?;
            }
        }

        let has_plain_labels = self.label_column().map_or(self.label().is_ok(), |labels| labels.is_plain());
        let has_masks = self.images().is_some_and(|images| images.has_masks());
        if has_plain_labels && !classes.is_empty() && !has_masks {
            self.warn(format!(
                "the labels of {self} are numbers, but the model was trained on names; they are taken as {}",
                list_classes(&Vec::from_iter(classes.iter().map(|class| class.to_lowercase())))
            ));
        }
        Ok(self)
    }
}
