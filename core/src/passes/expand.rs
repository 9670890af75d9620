//! Spells large ops out in small ones, where they cannot stay large.

use rustc_hash::FxHashSet;

use super::prune;
use crate::Result;
use crate::device::Device;
use crate::ir::{Node, Operation, Program, Value};
use crate::ops::Mixed;

fn expand(program: Program, is_declined: impl Fn(&Program, &Node) -> bool) -> Result<Program> {
    if !program.contains(|node| is_declined(&program, node)) {
        return Ok(program);
    }
    let expanded = program.rewrite(|b, node, inputs| match &node.operation {
        Operation::Compute(op) if is_declined(&program, node) => op.expand(b, inputs),
        _ => Ok(None),
    });
    expanded.map(prune)
}

/// Expands the ops that a device has no kernel for.
pub(crate) fn expand_unsupported(mut program: Program, device: &dyn Device) -> Result<Program> {
    let is_declined = |program: &Program, node: &Node| match &node.operation {
        Operation::Compute(op) if op.can_expand() => {
            !device.supports(&**op, &program.types_of(&node.inputs), &program.types_of(&node.outputs))
        }
        _ => false,
    };
    // A mixed op first gives the op inside it.
    if program.contains(|node| node.op::<Mixed>().is_some()) {
        program = expand(program, |program, node| node.op::<Mixed>().is_some() && is_declined(program, node))?;
    }
    expand(program, is_declined)
}

/// Expands all large ops. Their gradients are single ops too, which have no gradients of their own.
pub(crate) fn expand_all(program: Program) -> Result<Program> {
    expand(program, |_, node| matches!(&node.operation, Operation::Compute(op) if op.is_large()))
}

/// Whether a gradient may be taken of a gradient.
pub(crate) fn has_second_derivative(program: &Program) -> bool {
    let takes_gradients = |node: &Node| node.contains(&|node| matches!(node.operation, Operation::Gradients));
    let mut from_gradients = FxHashSet::<Value>::default();
    for node in &program.main().nodes {
        let follows = node.inputs.iter().any(|input| from_gradients.contains(input));
        // What happens inside a block is not looked into.
        if takes_gradients(node) && (follows || !node.blocks.is_empty()) {
            return true;
        }
        if follows || takes_gradients(node) {
            from_gradients.extend(&node.outputs);
        }
    }
    false
}
