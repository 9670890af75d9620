//! Makes the forward pass cheaper before it is differentiated, so that the backward pass gains as well.
//!
//! Constants fold, transposes sink, and slices that cut up one value become one split, whose gradient is one pass.

use std::collections::HashMap;
use std::sync::Arc;

use super::sink;
use crate::device::Device;
use crate::evaluate;
use crate::ir::{Builder, Dim, Node, Operation, Program, Value};
use crate::ops::{
    Binary, Cast, Compare, Concat, Identity, MatMul, MaxPool, Op, Reduce, Reshape, Rotary, Select, Slice, Split,
    Transpose, Unary,
};
use crate::{Array, Result};

/// Folding stops at results of more bytes than this and than their inputs: those are cheaper to compute than to keep.
const FOLDED_BYTES: usize = 1 << 16;

/// Nor does a constant grow beyond this, or a chain of joins could double it until memory runs out.
const GROWN_BYTES: usize = 1 << 24;

pub(crate) fn simplify(program: &Program, device: &dyn Device) -> Result<Program> {
    let uses = program.uses();
    let mut cuts = cuts(program);
    program.rewrite(|b, node, inputs| {
        let Operation::Compute(op) = &node.operation else { return Ok(None) };
        if let Some(folded) = fold(b, program, node, &**op, inputs, device) {
            return Ok(Some(folded));
        }
        if op.downcast::<MaxPool>().is_some() && uses[node.outputs[1].index()] == 0 {
            return pool_before_relu(b, op, inputs[0]);
        }
        if let Some(op) = op.downcast::<Split>() {
            return sink::split(b, op.clone(), inputs[0]).map(Some);
        }
        let simpler = if let Some(op) = op.downcast::<Transpose>() {
            Some(sink::transpose(b, inputs[0], op)?)
        } else if op.downcast::<Reshape>().is_some() {
            Some(sink::reshape(b, inputs[0], &program.ty(node.outputs[0]).shape)?)
        } else if let Some(op) = op.downcast::<MatMul>() {
            Some(sink::absorb_transposes(b, *op, inputs)?)
        } else if let Some(op) = op.downcast::<Reduce>() {
            sink::past_reduce(b, op, inputs[0])?
        } else if let Some(op) = op.downcast::<Concat>() {
            sink::past_concat(b, op, inputs)?
        } else if let Some(&op) = op.downcast::<Slice>() {
            match cuts.get_mut(&(node.inputs[0], op.axis, node.place)).and_then(|cut| Some((cut.position(node)?, cut)))
            {
                Some((index, cut)) => Some(cut.part(b, index, inputs[0])?),
                None => sink::past_slice(b, op, inputs[0])?,
            }
        } else if is_elementwise(&**op) || (op.downcast::<Rotary>().is_some() && sink::keeps_rows(b, inputs[0])) {
            sink::past_elementwise(b, op, inputs, &program.ty(node.outputs[0]).shape)?
        } else {
            None
        };
        Ok(simpler.map(|value| vec![value]))
    })
}

/// Slices that together are all of one axis of a value.
struct Cut {
    axis: usize,
    /// The length and the output of each, in the order of their positions.
    slices: Vec<(Dim, Value)>,
    /// The parts of the split, once the first is needed.
    parts: Vec<Value>,
}

impl Cut {
    fn position(&self, slice: &Node) -> Option<usize> {
        self.slices.iter().position(|own| own.1 == slice.outputs[0])
    }

    fn part(&mut self, b: &mut Builder, index: usize, whole: Value) -> Result<Value> {
        if self.parts.is_empty() {
            self.parts =
                sink::split(b, Split { axis: self.axis, sizes: self.slices.iter().map(|own| own.0).collect() }, whole)?;
        }
        Ok(self.parts[index])
    }
}

/// The value that is cut, the axis, and the place of the slices.
type Key = (Value, usize, Option<usize>);

/// The cuts of the outermost block.
fn cuts(program: &Program) -> HashMap<Key, Cut> {
    let mut groups = HashMap::<_, Vec<(Slice, Value)>>::new();
    for node in &program.main().nodes {
        if let Some(&slice) = node.op::<Slice>().filter(|slice| slice.step == 1 && slice.start.fixed().is_some()) {
            groups.entry((node.inputs[0], slice.axis, node.place)).or_default().push((slice, node.outputs[0]));
        }
    }
    let cut = |(key @ (whole, axis, _), mut slices): (Key, Vec<(Slice, Value)>)| {
        slices.sort_by_key(|own| own.0.start.size());
        let end =
            slices.iter().try_fold(Dim::Fixed(0), |end, (slice, _)| (slice.start == end).then(|| end.plus(slice.len)));
        let slices: Vec<_> = slices.into_iter().map(|(slice, output)| (slice.len, output)).collect();
        (slices.len() > 1 && end == Some(program.ty(whole).shape[axis]))
            .then(|| (key, Cut { axis, slices, parts: Vec::new() }))
    };
    groups.into_iter().filter_map(cut).collect()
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
    if arrays.is_empty() || node.outputs.iter().any(|&output| !program.ty(output).shape.is_fixed()) {
        return None;
    }
    let bytes = |values: &[Value]| values.iter().map(|&value| program.ty(value).bytes()).sum::<usize>();
    let largest = node.inputs.iter().map(|&input| program.ty(input).bytes()).max().unwrap_or(0);
    let most = bytes(&node.inputs).max(FOLDED_BYTES).min(largest.max(GROWN_BYTES));
    if op.downcast::<Identity>().is_some() || bytes(&node.outputs) > most {
        return None;
    }
    Some(evaluate(device, op, &arrays).ok()?.into_iter().map(|array| b.constant(array)).collect())
}

/// ReLU keeps order, so it can follow the pool and see fewer elements. Only the winning taps may differ.
fn pool_before_relu(b: &mut Builder, op: &Arc<dyn Op>, x: Value) -> Result<Option<Vec<Value>>> {
    let Some((Unary::Relu, source)) = b.made_by::<Unary>(x) else { return Ok(None) };
    let pooled = b.add(Operation::Compute(op.clone()), &[source], Vec::new())?;
    Ok(Some(vec![b.apply(Unary::Relu, &[pooled[0]])?, pooled[1]]))
}
