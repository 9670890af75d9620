//! What Polyreme records beside saved weights, as JSON in the metadata of a safetensors or ONNX file.

use polyreme_core::{Result, ensure};
use serde::{Deserialize, Serialize};

use crate::file::damaged;
use crate::images::Recipe;
use crate::sentences::Tokenizing;
use crate::table::Legend;

/// What later data must agree with.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Note {
    /// The columns and classes of the table that the weights were trained on.
    #[serde(rename = "table", skip_serializing_if = "Option::is_none")]
    pub legend: Option<Legend>,
    /// The size of the numbers that they were trained on.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub scale: Option<Scale>,
    /// The name of each class as it was written, unless the legend has just that.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub classes: Vec<String>,
    /// What was done to images.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub images: Option<Recipe>,
    /// What was done to sentences.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub sentences: Option<Tokenizing>,
    /// What they were trained for.
    #[serde(flatten)]
    pub task: Task,
}

/// Each part is missing where it is the default.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Task {
    /// The name of the labels' column or array.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub label: Option<String>,
    /// `mse` or `bce`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub loss: Option<String>,
    /// The axis of the output that has the classes, unless that is the last.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub class_axis: Option<usize>,
    /// The label that does not count.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub ignored_label: Option<i64>,
}

/// How large the numbers of a model's one input were, and what was done to them.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Scale {
    /// The largest magnitude in a sample of the file.
    pub largest: f64,
    /// Whether the model got them divided by 255.
    pub divided: bool,
}

#[derive(Serialize, Deserialize)]
struct Versioned<N> {
    format: u32,
    #[serde(flatten)]
    note: N,
}

impl Note {
    pub(crate) const KEY: &str = "polyreme";

    /// The newest version that is read.
    const FORMAT: u32 = 2;

    pub(crate) fn parse(json: Option<&String>) -> Result<Self> {
        let Some(json) = json else { return Ok(Self::default()) };
        let broken = |cause| damaged("as Polyreme wrote it", cause);
        let Versioned::<serde_json::Value> { format, note } = serde_json::from_str(json).map_err(broken)?;
        ensure!(
            format <= Self::FORMAT,
            Data,
            "it has format {format}, and this version reads up to {}; upgrade Polyreme",
            Self::FORMAT
        );
        serde_json::from_value(note).map_err(broken)
    }

    /// It has format 2 only if a release that ignored part of it would give the model wrong numbers.
    pub(crate) fn to_json(&self) -> String {
        let is_prepared = self.legend.as_ref().is_some_and(|legend| !legend.preparation.is_empty());
        let format = if is_prepared || self.images.is_some() || self.sentences.is_some() { 2 } else { 1 };
        serde_json::to_string(&Versioned { format, note: self }).expect("only strings and numbers")
    }

    /// The name of each class, if the labels were names.
    pub fn class_names(&self) -> &[String] {
        match &self.legend {
            Some(legend) if self.classes.is_empty() => &legend.classes,
            _ => &self.classes,
        }
    }

    /// This one, unless it is empty, as that of weights from elsewhere is.
    pub fn or<'a>(&'a self, other: &'a Self) -> &'a Self {
        if *self == Self::default() { other } else { self }
    }
}
