//! The gradients of `cond` and `while`. Each runs its block again, so the forward pass keeps nothing for them.

use std::collections::{BTreeSet, HashSet};

use super::pull_back;
use crate::Result;
use crate::ir::{Block, Builder, Node, Operation, Value};
use crate::ops::{Binary, Gradients, Identity};

/// The gradients of a block's arguments of the numbers `wanted`, given those of its results.
fn through(
    b: &mut Builder,
    block: &Block,
    arguments: &[Value],
    gradients: &[Option<Value>],
    wanted: &[usize],
) -> Result<Vec<Value>> {
    // Each argument is a value of its own, even if one value is passed twice.
    let arguments: Vec<Value> = arguments
        .iter()
        .map(|&argument| b.apply(Identity { differentiable: true }, &[argument]))
        .collect::<Result<_>>()?;
    let results = b.inline(block, &arguments)?;
    let seeds: Vec<(Value, Value)> =
        results.into_iter().zip(gradients).filter_map(|(result, gradient)| Some((result, (*gradient)?))).collect();
    let sources: Vec<Value> = wanted.iter().map(|&index| arguments[index]).collect();
    pull_back(b, &seeds, &sources)?
        .into_iter()
        .zip(sources)
        .map(|(gradient, source)| or_zeros(b, gradient, source))
        .collect()
}

pub(super) fn or_zeros(b: &mut Builder, gradient: Option<Value>, like: Value) -> Result<Value> {
    gradient.map_or_else(|| b.fill(b.dtype(like), &b.shape(like), 0.0), Ok)
}

/// For each input of `node` from `first` on, the gradient of its number among `wanted`, if it is there.
fn spread(node: &Node, first: usize, wanted: &[usize], parts: &[Value]) -> Gradients {
    let mut gradients = vec![None; node.inputs.len()];
    wanted.iter().zip(parts).for_each(|(index, &part)| gradients[first + index] = Some(part));
    gradients
}

/// The numbers of the arguments that the results of the numbers `wanted` are computed from.
///
/// It looks into nested blocks. A zero gradient for anything else could meet an infinite slope, and become NaN.
fn feeding(block: &Block, wanted: &BTreeSet<usize>) -> BTreeSet<usize> {
    let mut found: HashSet<Value> = wanted.iter().filter_map(|&index| block.results.get(index).copied()).collect();
    for node in block.nodes.iter().rev() {
        let outputs = numbers(&node.outputs, |output| found.contains(output));
        if !outputs.is_empty() {
            found.extend(feeding_inputs(node, outputs).into_iter().map(|index| node.inputs[index]));
        }
    }
    numbers(&block.arguments, |argument| found.contains(argument))
}

/// The numbers of the inputs that a node's `outputs` are computed from.
fn feeding_inputs(node: &Node, mut outputs: BTreeSet<usize>) -> BTreeSet<usize> {
    match node.operation {
        Operation::Cond => {
            node.blocks.iter().flat_map(|block| feeding(block, &outputs)).map(|index| index + 1).collect()
        }
        Operation::While => loop {
            let known = outputs.len();
            outputs.extend(feeding(&node.blocks[1], &outputs));
            if outputs.len() == known {
                return outputs;
            }
        },
        _ => (0..node.inputs.len()).collect(),
    }
}

fn numbers<T>(items: &[T], holds: impl Fn(&T) -> bool) -> BTreeSet<usize> {
    (0..items.len()).filter(|&index| holds(&items[index])).collect()
}

/// Only the branch that was taken is differentiated, so nothing of the other can turn a gradient into NaN.
pub(super) fn cond(
    b: &mut Builder,
    node: &Node,
    gradients: &[Option<Value>],
    active: &HashSet<Value>,
) -> Result<Gradients> {
    let passed = &node.inputs[1..];
    let fed = feeding_inputs(node, numbers(gradients, Option::is_some)).into_iter();
    let wanted: Vec<usize> = fed.filter(|&index| active.contains(&node.inputs[index])).map(|index| index - 1).collect();
    let branch = |b: &mut Builder, index: usize| through(b, &node.blocks[index], passed, gradients, &wanted);
    let parts = b.cond(node.inputs[0], |b| branch(b, 0), |b| branch(b, 1))?;
    Ok(spread(node, 1, &wanted, &parts))
}

/// It carries, from the last trip to the first, the gradient of the state and the sums for what the loop captures.
pub(super) fn repeat(
    b: &mut Builder,
    node: &Node,
    gradients: &[Option<Value>],
    active: &HashSet<Value>,
) -> Result<Gradients> {
    let inputs = &node.inputs[..];
    let state = node.outputs.len();
    let body = &node.blocks[1];
    let matters = |&index: &usize| {
        if index < state { b.dtype(inputs[index]).is_float() } else { active.contains(&inputs[index]) }
    };
    let wanted: Vec<usize> =
        feeding_inputs(node, numbers(gradients, Option::is_some)).into_iter().filter(matters).collect();
    let first = |&index: &usize| or_zeros(b, gradients.get(index).copied().flatten(), inputs[index]);
    let all = [inputs, &wanted.iter().map(first).collect::<Result<Vec<_>>>()?].concat();
    let mut blocks: Vec<Block> = node
        .blocks
        .iter()
        .map(|block| b.nest(&all, |b, arguments| b.inline(block, arguments)))
        .collect::<Result<_>>()?;
    blocks.push(b.nest(&all, |b, arguments| {
        let (own, carried) = arguments.split_at(inputs.len());
        let parts = through(b, body, own, &spread(node, 0, &wanted, carried)[..state], &wanted)?;
        let next = |((&index, part), &sum)| if index < state { Ok(part) } else { b.apply(Binary::Add, &[sum, part]) };
        wanted.iter().zip(parts).zip(carried).map(next).collect()
    })?);
    let outputs = b.add(Operation::Rewind, &all, blocks)?;
    Ok(spread(node, 0, &wanted, &outputs[state..]))
}
