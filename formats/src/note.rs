//! What Polyreme records beside saved weights, as JSON in the metadata of a safetensors or ONNX file.

use polyreme_core::{Result, ensure};
use serde::{Deserialize, Serialize};

use crate::file::damaged;
use crate::table::Legend;

/// What later data must agree with.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Note {
    /// The columns and classes of the table that the weights were trained on.
    pub legend: Option<Legend>,
    /// The size of the numbers that they were trained on.
    pub scale: Option<Scale>,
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
struct Versioned<L, S> {
    format: u32,
    #[serde(skip_serializing_if = "Option::is_none")]
    table: Option<L>,
    #[serde(skip_serializing_if = "Option::is_none")]
    scale: Option<S>,
}

impl Note {
    pub(crate) const KEY: &str = "polyreme";

    /// The version that is written, and the newest that is read.
    const FORMAT: u32 = 1;

    pub(crate) fn parse(json: Option<&String>) -> Result<Self> {
        let Some(json) = json else { return Ok(Self::default()) };
        let broken = |cause| damaged("as Polyreme wrote it", cause);
        let Versioned { format, table, scale } = serde_json::from_str(json).map_err(broken)?;
        ensure!(
            format <= Self::FORMAT,
            Data,
            "it has format {format}, and this version reads up to {}; upgrade Polyreme",
            Self::FORMAT
        );
        Ok(Self {
            legend: table.map(serde_json::from_value).transpose().map_err(broken)?,
            scale: scale.map(serde_json::from_value).transpose().map_err(broken)?,
        })
    }

    pub(crate) fn to_json(&self) -> String {
        serde_json::to_string(&Versioned { format: Self::FORMAT, table: self.legend.as_ref(), scale: self.scale })
            .expect("only strings and numbers")
    }
}
