//! Makes the forward pass cheaper before it is differentiated, so that the backward pass gains as well.
//!
//! Constants fold. Transposes sink past the ops that do not care about them, until they cancel or a matrix product
//! absorbs them; that is what keeps a channels-first network channels-last from its first convolution to its last.

use std::collections::HashSet;
use std::sync::Arc;

use super::rewrite;
use crate::device::Device;
use crate::executor::evaluate;
use crate::ir::{Builder, Node, Operation, Program, Value};
use crate::ops::{
    Binary, Cast, Compare, Concat, Identity, MatMul, MaxPool, Op, Reduce, Reshape, Select, Transpose, Unary,
};
use crate::{Array, Result};

/// Folding stops at results of more bytes than this and than their inputs: those are cheaper to compute than to keep.
const FOLDED_BYTES: usize = 1 << 16;

pub(super) fn simplify(program: &Program, device: &dyn Device) -> Result<Program> {
    let main = program.main();
    let used: HashSet<Value> = main.nodes.iter().flat_map(|node| &node.inputs).chain(&main.results).copied().collect();
    let unused_taps: HashSet<Value> = (main.nodes.iter())
        .filter_map(|node| node.op::<MaxPool>().map(|_| node.outputs[1]).filter(|taps| !used.contains(taps)))
        .collect();
    rewrite(program, |b, node, inputs| {
        let Operation::Compute(op) = &node.operation else { return Ok(None) };
        if let Some(folded) = fold(b, program, node, &**op, inputs, device) {
            return Ok(Some(folded));
        }
        if node.outputs.get(1).is_some_and(|taps| unused_taps.contains(taps)) {
            return pool_before_relu(b, op, inputs[0]);
        }
        let simpler = if let Some(op) = op.downcast::<Transpose>() {
            Some(transpose(b, inputs[0], op)?)
        } else if op.downcast::<Reshape>().is_some() {
            Some(reshape(b, inputs[0], &program.ty(node.outputs[0]).shape.sizes())?)
        } else if let Some(op) = op.downcast::<MatMul>() {
            Some(absorb_transposes(b, *op, inputs)?)
        } else if let Some(op) = op.downcast::<Reduce>() {
            sink_past_reduce(b, op, inputs[0])?
        } else if let Some(op) = op.downcast::<Concat>() {
            sink_past_concat(b, op, inputs)?
        } else if is_elementwise(&**op) {
            sink_past_elementwise(b, op, inputs, &program.ty(node.outputs[0]).shape.sizes())?
        } else {
            None
        };
        Ok(simpler.map(|value| vec![value]))
    })
}

fn is_elementwise(op: &dyn Op) -> bool {
    op.downcast::<Unary>().is_some()
        || op.downcast::<Binary>().is_some()
        || op.downcast::<Compare>().is_some()
        || op.downcast::<Select>().is_some()
        || op.downcast::<Cast>().is_some()
}

/// An op that fails on its constants is left to fail when it runs, which in a branch may be never.
fn fold(
    b: &mut Builder,
    program: &Program,
    node: &Node,
    op: &dyn Op,
    inputs: &[Value],
    device: &dyn Device,
) -> Option<Vec<Value>> {
    let arrays: Vec<Array> = inputs.iter().map(|&input| b.as_constant(input).cloned()).collect::<Option<_>>()?;
    let bytes = |values: &[Value]| values.iter().map(|&value| program.ty(value).bytes()).sum::<usize>();
    if op.downcast::<Identity>().is_some() || bytes(&node.outputs) > bytes(&node.inputs).max(FOLDED_BYTES) {
        return None;
    }
    Some(evaluate(device, op, &arrays).ok()?.into_iter().map(|array| b.constant(array)).collect())
}

/// The op and first input of the node that defines `value`, if that op is a `T`.
fn made_by<T: Op + Clone>(b: &Builder, value: Value) -> Option<(T, Value)> {
    let node = b.producer(value)?;
    Some((node.op::<T>()?.clone(), node.inputs[0]))
}

fn reshape(b: &mut Builder, x: Value, sizes: &[usize]) -> Result<Value> {
    b.reshape(made_by::<Reshape>(b, x).map_or(x, |(_, source)| source), sizes)
}

fn transpose(b: &mut Builder, x: Value, op: &Transpose) -> Result<Value> {
    let (op, x) = made_by::<Transpose>(b, x).map_or((op.clone(), x), |(first, source)| (first.then(op), source));
    let sizes = b.sizes(x);
    if op.axes.iter().filter(|&&axis| sizes[axis] != 1).is_sorted() {
        return reshape(b, x, &op.axes.iter().map(|&axis| sizes[axis]).collect::<Vec<_>>());
    }
    b.apply(op, &[x])
}

fn absorb_transposes(b: &mut Builder, mut op: MatMul, inputs: &[Value]) -> Result<Value> {
    let mut inputs = inputs.to_vec();
    for (input, flag) in inputs.iter_mut().zip([&mut op.transpose_left, &mut op.transpose_right]) {
        let rank = b.rank(*input);
        let swap = Transpose::moving(rank, rank - 2, rank);
        // The copy is cheapest when the source's last axis stays last, so that it moves whole runs.
        if made_by::<Transpose>(b, *input).is_some_and(|(first, _)| first.axes[rank - 2] == rank - 1) {
            *input = transpose(b, *input, &swap)?;
            *flag = !*flag;
        }
    }
    b.apply(op, &inputs)
}

fn sink_past_elementwise(
    b: &mut Builder,
    op: &Arc<dyn Op>,
    inputs: &[Value],
    sizes: &[usize],
) -> Result<Option<Value>> {
    let orders = inputs.iter().filter(|&&input| b.sizes(input) == sizes).map(|&input| made_by::<Transpose>(b, input));
    let Some(orders) = orders.collect::<Option<Vec<_>>>() else { return Ok(None) };
    let Some((order, _)) = orders.first().filter(|first| orders.iter().all(|other| other.0 == first.0)) else {
        return Ok(None);
    };
    let mut sources = Vec::new();
    for &input in inputs {
        let own = b.sizes(input);
        sources.push(if own.is_empty() {
            input
        } else {
            let padded = b.reshape(input, &[vec![1; sizes.len() - own.len()], own].concat())?;
            transpose(b, padded, &order.inverse())?
        });
    }
    let result = b.add(Operation::Compute(op.clone()), &sources, Vec::new())?[0];
    transpose(b, result, order).map(Some)
}

fn sink_past_reduce(b: &mut Builder, op: &Reduce, x: Value) -> Result<Option<Value>> {
    let Some((order, source)) = made_by::<Transpose>(b, x) else { return Ok(None) };
    let axes = &order.axes[op.axes.clone()];
    let Some(&first) = axes.first().filter(|_| axes.is_sorted_by(|a, b| a + 1 == *b)) else { return Ok(None) };
    let reduced = b.apply(Reduce { axes: first..first + axes.len(), ..op.clone() }, &[source])?;
    transpose(b, reduced, &order).map(Some)
}

fn sink_past_concat(b: &mut Builder, op: &Concat, inputs: &[Value]) -> Result<Option<Value>> {
    let Some((order, _)) = made_by::<Transpose>(b, inputs[0]) else { return Ok(None) };
    let source = |&input| made_by::<Transpose>(b, input).filter(|(own, _)| *own == order).map(|(_, source)| source);
    let Some(sources) = inputs.iter().map(source).collect::<Option<Vec<_>>>() else { return Ok(None) };
    let joined = b.apply(Concat { axis: order.axes[op.axis] }, &sources)?;
    transpose(b, joined, &order).map(Some)
}

/// ReLU keeps order, so it can follow the pool and see fewer elements. Only the winning taps may differ.
fn pool_before_relu(b: &mut Builder, op: &Arc<dyn Op>, x: Value) -> Result<Option<Vec<Value>>> {
    let Some((Unary::Relu, source)) = made_by::<Unary>(b, x) else { return Ok(None) };
    let pooled = b.add(Operation::Compute(op.clone()), &[source], Vec::new())?;
    Ok(Some(vec![b.apply(Unary::Relu, &[pooled[0]])?, pooled[1]]))
}
