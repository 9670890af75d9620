//! The output that a loss is taken of.

use std::collections::HashSet;

use polyreme_core::ops::Squash;
use polyreme_core::{Result, bail};

use super::super::Port;
use super::super::proto::Node;
use super::{Trainable, Wiring};

/// Operators whose first input's range is that of their output.
const WITHIN_RANGE: &str = "AveragePool Cast Clip Dropout Expand Flatten Gather GatherElements GatherND \
    GlobalAveragePool GlobalMaxPool Identity MaxPool Pad ReduceMax ReduceMean ReduceMin Reshape Resize Slice Split \
    Squeeze Tile Transpose Unsqueeze Upsample ZipMap";

impl Trainable {
    /// The output of this name, or else the first that holds floats.
    pub fn output(&self, name: Option<&str>) -> Result<Port> {
        let outputs = self.network.outputs();
        let holds_floats = |output: &&Port| match output.dtype {
            Some(dtype) => dtype.is_float(),
            // Such as scikit-learn's map from classes to probabilities.
            None => self.network.check_supported_for(&output.name).is_ok(),
        };
        let chosen = match name {
            Some(name) => outputs.iter().find(|output| output.name == name),
            None => outputs.iter().find(holds_floats).or(outputs.first()),
        };
        let Some(chosen) = chosen else {
            let names = Vec::from_iter(outputs.iter().map(|output| &output.name));
            bail!(Setting, "{} has no output {:?}; it has {names:?}", self.network.file, name.unwrap_or_default())
        };
        Ok(chosen.clone())
    }

    /// The kind and the title of the node whose probabilities an output holds, perhaps averaged, resized or clipped.
    pub fn squashing_behind(&self, output: &str) -> Option<(Squash, String)> {
        let wiring = Wiring::new(self.network.graph());
        let mut last: Option<&Node> = None;
        let mut pending = vec![output];
        let mut seen = HashSet::new();
        while let Some(name) = pending.pop() {
            if !seen.insert(name) {
                continue;
            }
            let node = wiring.maker(name)?;
            match node.operator.as_str() {
                "Sigmoid" | "Softmax" if last.is_none_or(|other| other.operator == node.operator) => last = Some(node),
                "Concat" | "Mean" => pending.extend(node.inputs.iter().map(String::as_str)),
                operator if WITHIN_RANGE.split_whitespace().any(|own| own == operator) => pending.push(node.input(0)),
                _ => return None,
            }
        }
        let last = last?;
        Some((if last.operator == "Sigmoid" { Squash::Sigmoid } else { Squash::Softmax(None) }, last.title()))
    }
}
