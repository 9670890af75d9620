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
}

#[derive(Serialize, Deserialize)]
struct Versioned<L> {
    format: u32,
    #[serde(skip_serializing_if = "Option::is_none")]
    table: Option<L>,
}

impl Note {
    pub(crate) const KEY: &str = "polyreme";

    /// The version that is written, and the newest that is read.
    const FORMAT: u32 = 1;

    pub(crate) fn parse(json: Option<&String>) -> Result<Self> {
        let Some(json) = json else { return Ok(Self::default()) };
        let broken = |cause| damaged("as Polyreme wrote it", cause);
        let Versioned { format, table } = serde_json::from_str(json).map_err(broken)?;
        ensure!(
            format <= Self::FORMAT,
            Data,
            "it has format {format}, and this version reads up to {}; upgrade Polyreme",
            Self::FORMAT
        );
        Ok(Self { legend: table.map(serde_json::from_value).transpose().map_err(broken)? })
    }

    pub(crate) fn to_json(&self) -> String {
        serde_json::to_string(&Versioned { format: Self::FORMAT, table: self.legend.as_ref() })
            .expect("only strings and numbers")
    }
}
