//! Has one pass over the logits give both a loss and its gradients.
//!
//! The gradient of a [`LinearCrossEntropy`] computes the logits again, and with them the losses. Where the gradient of
//! those losses does not depend on them, as in a mean, it can take the forward op's place. It changes no bit.

use rustc_hash::{FxHashMap, FxHashSet};

use crate::Result;
use crate::ir::{Node, Operation, Program, Value};
use crate::ops::LinearCrossEntropy;

pub(crate) fn join_losses(program: Program) -> Result<Program> {
    let nodes = &program.main().nodes;
    let mut forward_ops = FxHashMap::default();
    // For the position of a forward op, those of the nodes that move there. Its gradient is the last.
    let mut joined = FxHashMap::<usize, Vec<usize>>::default();
    for (at, node) in nodes.iter().enumerate() {
        let Some(op) = node.op::<LinearCrossEntropy>() else { continue };
        let operands = &node.inputs[..op.operands()];
        if op.gradients.is_none() {
            forward_ops.insert(operands, at);
        } else if let Some(forward) = forward_ops.remove(operands) {
            joined.extend(movable_cone(nodes, forward, at).map(|cone| (forward, cone)));
        }
    }
    if joined.is_empty() {
        return Ok(program);
    }
    program.rebuild(|rewriter| {
        let mut moved = FxHashSet::default();
        for (at, node) in nodes.iter().enumerate() {
            if let Some(cone) = joined.get(&at) {
                let mut outputs = Vec::new();
                for &later in cone.iter().filter(|&&later| moved.insert(later)) {
                    outputs = rewriter.copy(&nodes[later])?;
                }
                rewriter.images.bind(&node.outputs, &outputs[..node.outputs.len()]);
            } else if !moved.contains(&at) {
                rewriter.copy(node)?;
            }
        }
        Ok(rewriter.images.of(&program.main().results))
    })
}

/// The positions after `forward` of the node at `backward` and of what it needs, if all can run in `forward`'s place.
fn movable_cone(nodes: &[Node], forward: usize, backward: usize) -> Option<Vec<usize>> {
    let mut needed = FxHashSet::<Value>::from_iter(nodes[backward].inputs.iter().copied());
    let mut cone = vec![backward];
    for at in (forward..backward).rev() {
        let node = &nodes[at];
        if node.outputs.iter().any(|output| needed.contains(output)) {
            let is_pure = matches!(node.operation, Operation::Compute(_) | Operation::Constant(_));
            if !is_pure || node.op::<LinearCrossEntropy>().is_some() {
                return None;
            }
            needed.extend(&node.inputs);
            cone.push(at);
        }
    }
    cone.reverse();
    Some(cone)
}
