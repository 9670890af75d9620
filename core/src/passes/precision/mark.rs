//! Marks the activations that are to lie in memory as `bf16`.

use std::collections::HashMap;

use super::{Mark, factors};
use crate::ir::{Block, Builder, Node, Operation, Program, Value};
use crate::ops::{
    AvgPool, Binary, LayerNorm, LinearCrossEntropy, MatMul, MaxPool, Reshape, RmsNorm, Rotary, Standardize,
};
use crate::passes::prune;
use crate::{DType, Result};

/// What a value follows from. An activation follows from both, so neither data nor weights are ever rounded for good.
#[derive(Clone, Copy, Default)]
struct Sources {
    data: bool,
    variables: bool,
}

fn find_sources(block: &Block, sources: &mut [Sources]) {
    for node in &block.nodes {
        let mut own = Sources {
            data: matches!(node.operation, Operation::Input(_)),
            variables: node.contains(&|node| matches!(node.operation, Operation::Load(_))),
        };
        for input in &node.inputs {
            own.data |= sources[input.index()].data;
            own.variables |= sources[input.index()].variables;
        }
        for inner in &node.blocks {
            let passed = &node.inputs[node.inputs.len() - inner.arguments.len()..];
            for (argument, input) in inner.arguments.iter().zip(passed) {
                sources[argument.index()] = sources[input.index()];
            }
            find_sources(inner, sources);
        }
        for output in &node.outputs {
            sources[output.index()] = own;
        }
    }
}

/// Whether a node that is no product makes a layer's output of its first input.
fn is_layer(node: &Node) -> bool {
    node.op::<LayerNorm>().is_some()
        || node.op::<RmsNorm>().is_some()
        || node.op::<Standardize>().is_some()
        || node.op::<MaxPool>().is_some()
        || node.op::<AvgPool>().is_some()
        || node.op::<Rotary>().is_some()
}

/// Each use of an activation has a mark of its own, so each part of its gradient is `bf16` too.
pub(crate) fn mark_activations(program: &Program) -> Result<Program> {
    let mut sources = vec![Sources::default(); program.value_count()];
    find_sources(program.main(), &mut sources);
    let is_activation = |value: Value| {
        let Sources { data, variables } = sources[value.index()];
        data && variables && program.ty(value).dtype == DType::F32
    };
    program.rewrite(|b, node, inputs| {
        let operands = if is_layer(node) { vec![0] } else { factors(program, node) };
        if operands.is_empty() {
            return Ok(None);
        }
        let mut inputs = inputs.to_vec();
        for index in operands.into_iter().filter(|&index| is_activation(node.inputs[index])) {
            inputs[index] = b.apply(Mark, &[inputs[index]])?;
        }
        if let Some(&head) = node.op::<LinearCrossEntropy>() {
            return b.apply_all(LinearCrossEntropy { rounds: true, ..head }, &inputs).map(Some);
        }
        let mut outputs = b.add(node.operation.clone(), &inputs, Vec::new())?.into_vec();
        if is_activation(node.outputs[0]) {
            outputs[0] = b.apply(Mark, &[outputs[0]])?;
        }
        Ok(Some(outputs))
    })
}

/// Has each product add the bias that follows it, so that its result is rounded once, and takes no further pass.
pub(crate) fn join_biases(program: &Program) -> Result<Program> {
    let uses = program.uses();
    // For the old values that are a product without a bias, or a view of one with no other use on the way: its node.
    let mut products = HashMap::<Value, Node>::new();
    let joined = program.rewrite(|b, node, inputs| {
        let sole_product = |index: usize| {
            let input = node.inputs[index];
            products.get(&input).filter(|product| uses[input.index()] == 1 && product.place == node.place).cloned()
        };
        if node.op::<MatMul>().is_some() && inputs.len() == 2 {
            let outputs = b.add(node.operation.clone(), inputs, Vec::new())?;
            products.extend(b.producer(outputs[0]).map(|product| (node.outputs[0], product.clone())));
            return Ok(Some(outputs.into_vec()));
        }
        if node.op::<Reshape>().is_some() {
            let product = sole_product(0);
            products.extend(product.map(|product| (node.outputs[0], product)));
        } else if node.op() == Some(&Binary::Add) {
            for (own, other) in [(0, 1), (1, 0)] {
                if let Some(product) =
                    sole_product(own).filter(|product| is_bias(b, inputs[other], product, inputs[own]))
                {
                    b.inherit(&product);
                    let operands = [product.inputs[0], product.inputs[1], inputs[other]];
                    let biased = b.add(product.operation, &operands, Vec::new())?[0];
                    return Ok(Some(vec![b.reshape(biased, &b.shape(inputs[own]))?]));
                }
            }
        }
        Ok(None)
    });
    joined.map(prune)
}

/// Whether adding a value to `used`, which is a view of the product, adds it to each row of that.
fn is_bias(b: &Builder, value: Value, product: &Node, used: Value) -> bool {
    let columns = b.shape(product.outputs[0]).last().copied();
    b.rank(value) == 1 && b.shape(value).last().copied() == columns && b.shape(used).last().copied() == columns
}
