//! Reverse-mode differentiation: replaces each `gradients` node by the nodes that compute it.
//!
//! Gradients follow values, not variables: they do not pass through a store and a later load, or through a channel.

mod control;

use std::collections::{HashMap, HashSet};

use crate::ir::{Builder, Node, Operation, Program, Value, describe};
use crate::ops::{Backward, Binary, Gradients};
use crate::{Result, bail, ensure};

/// Expands the `gradients` nodes of a lowered program.
pub(crate) fn differentiate(program: &Program) -> Result<Program> {
    program.rewrite(|b, node, inputs| match node.operation {
        Operation::Gradients => backward(b, inputs[0], &inputs[1..]).map(Some),
        _ => Ok(None),
    })
}

fn backward(b: &mut Builder, loss: Value, sources: &[Value]) -> Result<Vec<Value>> {
    let one = b.scalar(b.dtype(loss), 1.0);
    let gradients = pull_back(b, &[(loss, one)], sources)?;
    gradients.into_iter().zip(sources).map(|(gradient, &source)| control::or_zeros(b, gradient, source)).collect()
}

fn accumulate(b: &mut Builder, sums: &mut HashMap<Value, Value>, value: Value, part: Value) -> Result<()> {
    let sum = sums.get(&value).map_or(Ok(part), |&earlier| b.apply(Binary::Add, &[earlier, part]))?;
    sums.insert(value, sum);
    Ok(())
}

/// The gradient of each of `sources`, unless it is zero, from `seeds`: values of the open block and their gradients.
pub(crate) fn pull_back(b: &mut Builder, seeds: &[(Value, Value)], sources: &[Value]) -> Result<Gradients> {
    let mut active: HashSet<Value> = sources.iter().copied().collect();
    let mut path = Vec::new();
    for node in b.nodes() {
        if node.inputs.iter().any(|input| active.contains(input)) {
            active.extend(node.outputs.iter().filter(|&&output| b.dtype(output).is_float()));
            path.push(node.clone());
        }
    }
    let mut sums = HashMap::new();
    for &(value, gradient) in seeds.iter() {
        accumulate(b, &mut sums, value, gradient)?;
    }
    for node in path.iter().rev() {
        let gradients: Gradients = node.outputs.iter().map(|output| sums.get(output).copied()).collect();
        if gradients.iter().all(Option::is_none) {
            continue;
        }
        b.inherit(node);
        let first = b.nodes().len();
        let parts = apply_rule(b, node, &gradients, &active).map_err(|error| {
            let operands: Vec<_> = node.inputs.iter().map(|&input| b.ty(input)).collect();
            error.context(format!("cannot differentiate {}", describe(node.operation.name(), &operands, &node.origin)))
        })?;
        for (&input, part) in node.inputs.iter().zip(parts) {
            let Some(part) = part.filter(|_| active.contains(&input)) else { continue };
            accumulate(b, &mut sums, input, part)?;
        }
        b.mark_backward(first, node.place);
    }
    Ok(sources.iter().map(|source| sums.get(source).copied()).collect())
}

fn apply_rule(b: &mut Builder, node: &Node, gradients: &[Option<Value>], active: &HashSet<Value>) -> Result<Gradients> {
    ensure!(
        !node.communicates() && node.effects().is_empty(),
        Invalid,
        "the backward pass would run it again, and with it its use of channels"
    );
    let op = match &node.operation {
        Operation::Compute(op) => op,
        Operation::Cond => return control::cond(b, node, gradients, active),
        Operation::While => return control::repeat(b, node, gradients, active),
        _ => bail!(Invalid, "it has no gradient"),
    };
    let wanted = Vec::from_iter(node.inputs.iter().map(|input| active.contains(input)));
    let parts =
        op.gradient(b, &Backward { inputs: &node.inputs, outputs: &node.outputs, gradients, wanted: &wanted })?;
    for (&input, part) in node.inputs.iter().zip(&parts) {
        let wanted = b.ty(input);
        let given = b.ty(part.unwrap_or(input));
        ensure!(wanted == given, Invalid, "its rule gives a gradient of {given} for an input of {wanted}");
    }
    Ok(parts)
}
