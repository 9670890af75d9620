//! Batch norms whose running statistics are the plain average of all batches.
//!
//! PyTorch's `momentum=None` asks for that, and its exporters write it as ONNX's momentum 1. Taken at its word, that would
//! never move the statistics, and the trained model would be evaluated with those of the untrained one.

use std::collections::HashSet;

use polyreme_core::ir::Value;
use polyreme_core::ops::Binary;
use polyreme_core::{DType, Result};

use super::{keeps_statistics, learns};
use crate::onnx::Network;
use crate::onnx::call::Call;
use crate::onnx::proto::Node;

pub(super) fn is_cumulative(node: &Node) -> bool {
    node.operator == "BatchNormalization" && node.attribute("momentum").is_some_and(|given| given.float == Some(1.0))
}

impl Network {
    /// Says of its first batch norm with momentum 1 that learns how that is read, since a momentum of 0 in PyTorch, which
    /// keeps the statistics, is exported alike.
    pub fn momentum_warning(&self, learning: &HashSet<String>) -> Option<String> {
        let mut norms = self.graph().nodes.iter().filter(|node| is_cumulative(node) && learns(node, learning));
        let node = norms.find(|node| keeps_statistics(self, node))?;
        Some(format!(
            "{} has momentum 1, which is how PyTorch exports momentum=None, so the running statistics of such norms \
            become the average over this run's batches; to keep the file's, --freeze their scale and shift",
            node.title()
        ))
    }
}

/// The average of this run's batches, from that of the earlier ones and this batch's own statistic.
pub(super) fn average(c: &Call, earlier: Value, own: Value) -> Result<Value> {
    let share = c.cast(c.div(1.0, batches(c)?)?, c.dtype(own))?;
    c.add(c.mul(earlier, c.sub(1.0, share)?)?, c.mul(own, share)?)
}

/// How many batches the layer has seen, this one included. The file does not have PyTorch's own count.
fn batches(c: &Call) -> Result<Value> {
    // The key of random draws counts the steps from 1 in its low 32 bits, and checkpoints hold it.
    let counter = c.reshape(c.narrow(c.importer.random_key.get(), 0, 1, 1)?, &[])?;
    let step = c.b().with_number(counter, Binary::Rem, (1u64 << 32) as f64)?;

    // A layer that is applied several times in a step sees as many batches.
    let shares_mean = |node: &&Node| is_cumulative(node) && node.input(3) == c.node.input(3);
    let calls: Vec<&Node> = c.importer.network.graph().nodes.iter().filter(shares_mean).collect();
    let later = calls.iter().rev().position(|&node| std::ptr::eq(node, c.node)).unwrap_or(0);
    let seen = c.sub(c.mul(step, calls.len().max(1) as f64)?, later as f64)?;
    c.cast(seen, DType::F64)
}
