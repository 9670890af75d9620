//! What describes a run: the facts that its ranks must share, and that a run which resumes it must.
//!
//! Checkpoints hold these names and values, so their wording is part of the format.

use std::collections::{BTreeSet, HashSet};

use polyreme_core::ir::{Block, Operation, Part};
use polyreme_formats::checkpoint::Facts;

use super::objective::Objective;
use crate::{DataLoader, Layout, Loss, Model, Program, Result};

const CONSTANTS: &str = "ONNX constants, attributes and wiring";
const OPSET: &str = "ONNX opset";
const PRECISION: &str = "precision";

/// The facts that the checkpoints of the first release do not have.
const ADDED: [&str; 3] = [CONSTANTS, OPSET, PRECISION];

pub(super) fn facts<const N: usize>(facts: [(&str, String); N]) -> Facts {
    facts.map(|(name, value)| (name.to_owned(), value)).into()
}

/// Those of a run's facts that can be compared with a checkpoint's.
pub(super) fn comparable(own: &Facts, stored: &Facts) -> Facts {
    let is_known = |name: &String| !ADDED.contains(&name.as_str()) || stored.iter().any(|(other, _)| other == name);
    own.iter().filter(|(name, _)| is_known(name)).cloned().collect()
}

/// The data and its batches, the loss, and the model's constants and weights.
pub(super) fn of_run(model: &dyn Model, loss: &Loss, loader: &DataLoader, objective: &Objective) -> Result<Facts> {
    let loss = match loss {
        Loss::CrossEntropy => "cross-entropy".to_owned(),
        Loss::Mse => "mse".to_owned(),
        Loss::Bce => "bce".to_owned(),
        Loss::Output(name) => format!("the output {name:?}"),
    };
    let nodes = model.as_onnx().map_or("none".to_owned(), |onnx| onnx.network().outline.clone());
    let weight = |weight: crate::graph::Weight| {
        (format!("weight {:?}", weight.names[0]), format!("{} ({})", weight.tensor.ty(), weight.role.name()))
    };
    let mut weights: Facts = objective.graph.declared().into_iter().map(weight).collect();
    weights.sort();
    let constants = of_constants(model, objective)?;
    Ok([loader.facts()?, facts([("loss", loss), ("ONNX nodes", nodes)]), weights, constants].concat())
}

/// What an ONNX model computes with, other than its weights.
fn of_constants(model: &dyn Model, objective: &Objective) -> Result<Facts> {
    let Some(onnx) = model.as_onnx() else { return Ok(Facts::new()) };
    let weights = objective.names();
    let digest = onnx.network().digest(&|name| weights.contains(name))?;
    Ok(facts([(OPSET, onnx.network().opset.to_string()), (CONSTANTS, format!("checksum {digest:08x}"))]))
}

/// What a layout changes in the result.
pub(super) fn of_layout(layout: &Layout) -> Facts {
    facts([(PRECISION, layout.precision_name())])
}

/// The data that a run is evaluated on.
pub(super) fn of_evaluation(loader: &DataLoader) -> Result<Facts> {
    Ok(loader.facts()?.into_iter().map(|(name, value)| (format!("evaluation {name}"), value)).collect())
}

/// The ops of a program and their settings, in short. Another version may record the same model otherwise.
pub(super) fn of_program(program: &Program) -> String {
    fn digest(block: &Block, crc: &mut crc32fast::Hasher) -> usize {
        let mut ops = block.nodes.len();
        for node in &block.nodes {
            crc.update(format!("{}{:?}", node.operation.name(), node.inputs).as_bytes());
            match &node.operation {
                Operation::Compute(op) => crc.update(op.attributes().unwrap_or_default().as_bytes()),
                Operation::Constant(array) => crc.update(array.bytes()),
                _ => {}
            }
            ops += node.blocks.iter().map(|inner| digest(inner, crc)).sum::<usize>();
        }
        ops
    }
    let mut crc = crc32fast::Hasher::new();
    let ops = digest(program.main.main(), &mut crc);
    format!("{ops} ops with checksum {:08x}", crc.finalize())
}

/// The first values that some weights have been given, by a file or in the model's code. Of a large one it reads only
/// samples, because a rank must not read all of a model that it has a slice of.
pub(super) fn of_weights(program: &Program, names: &HashSet<String>) -> Result<String> {
    const SAMPLES: usize = 4;
    const SAMPLE: usize = 4096;
    let mut crc = crc32fast::Hasher::new();
    for first in BTreeSet::from_iter(names).into_iter().filter_map(|name| program.given.get(name)) {
        let all = Part::all(first.ty());
        let period = first.ty().elements() / SAMPLES;
        let samples = Part { period, stripe: 0..SAMPLE, ..all.clone() }.slice(0..SAMPLES * SAMPLE);
        crc.update(first.make_part(if period > SAMPLE { &samples } else { &all })?.bytes());
    }
    Ok(format!("checksum {:08x}", crc.finalize()))
}
