//! Sinks transposes past the ops that do not care about them, until they cancel or a matrix product absorbs them.
//!
//! That keeps a channels-first network channels-last from its first convolution to its last, and leaves the heads of
//! attention where their linear layers have put them.

use std::sync::Arc;

use crate::Result;
use crate::ir::{Builder, Dim, Operation, Value};
use crate::ops::{Concat, MatMul, Op, Reduce, Reshape, Slice, Split, Transpose};

const ONE: Dim = Dim::Fixed(1);

pub(super) fn reshape(b: &mut Builder, x: Value, sizes: &[Dim]) -> Result<Value> {
    let x = b.made_by::<Reshape>(x).map_or(x, |(_, source)| source);
    let Some((order, source)) = b.made_by::<Transpose>(x).filter(|_| *b.shape(x) != *sizes) else {
        return b.reshape(x, sizes);
    };
    let Some(places) = places_in_source(&b.shape(source), &order, sizes) else { return b.reshape(x, sizes) };
    let mut axes: Vec<usize> = (0..sizes.len()).collect();
    axes.sort_by_key(|&axis| places[axis]);
    let source = reshape(b, source, &axes.iter().map(|&axis| sizes[axis]).collect::<Vec<_>>())?;
    transpose(b, source, &Transpose { axes }.inverse())
}

/// For each axis of a reshape of a transpose, the axis of the source that it is a factor of. `None` if it joins some.
fn places_in_source(source: &[Dim], order: &Transpose, sizes: &[Dim]) -> Option<Vec<usize>> {
    let mut axes = order.axes.iter().copied().filter(|&axis| source[axis] != ONE);
    let mut place = 0;
    let mut left = ONE;
    let factor = |&size: &Dim| {
        if left == ONE && size != ONE {
            place = axes.next()?;
            left = source[place];
        }
        left = left.over(size)?;
        Some(place)
    };
    sizes.iter().map(factor).collect()
}

pub(super) fn transpose(b: &mut Builder, x: Value, op: &Transpose) -> Result<Value> {
    let (op, x) = b.made_by::<Transpose>(x).map_or((op.clone(), x), |(first, source)| (first.then(op), source));
    let sizes = b.shape(x);
    if op.axes.iter().filter(|&&axis| sizes[axis] != ONE).is_sorted() {
        return reshape(b, x, &op.axes.iter().map(|&axis| sizes[axis]).collect::<Vec<_>>());
    }
    b.apply(op, &[x])
}

pub(super) fn absorb_transposes(b: &mut Builder, mut op: MatMul, inputs: &[Value]) -> Result<Value> {
    let mut inputs = inputs.to_vec();
    for (input, flag) in inputs.iter_mut().zip([&mut op.transpose_left, &mut op.transpose_right]) {
        let rank = b.rank(*input);
        let swap = Transpose::moving(rank, rank - 2, rank);
        // The copy is cheapest when the source's last axis stays last, so that it moves whole runs.
        if b.made_by::<Transpose>(*input).is_some_and(|(first, _)| first.axes[rank - 2] == rank - 1) {
            *input = transpose(b, *input, &swap)?;
            *flag = !*flag;
        }
    }
    b.apply(op, &inputs)
}

/// Whether a value is a transpose that leaves the last axis where it is.
pub(super) fn keeps_rows(b: &Builder, x: Value) -> bool {
    b.made_by::<Transpose>(x).is_some_and(|(order, _)| order.axes.last() == Some(&(order.axes.len() - 1)))
}

pub(super) fn past_elementwise(
    b: &mut Builder,
    op: &Arc<dyn Op>,
    inputs: &[Value],
    sizes: &[Dim],
) -> Result<Option<Value>> {
    let orders = inputs.iter().filter(|&&input| *b.shape(input) == *sizes).map(|&input| b.made_by::<Transpose>(input));
    let Some(orders) = orders.collect::<Option<Vec<_>>>() else { return Ok(None) };
    let Some((order, _)) = orders.first().filter(|first| orders.iter().all(|other| other.0 == first.0)) else {
        return Ok(None);
    };
    let mut sources = Vec::new();
    for &input in inputs {
        let own = b.shape(input);
        sources.push(if own.is_empty() {
            input
        } else {
            let padded = b.reshape(input, &[vec![ONE; sizes.len() - own.len()], own.to_vec()].concat())?;
            transpose(b, padded, &order.inverse())?
        });
    }
    let result = b.add(Operation::Compute(op.clone()), &sources, Vec::new())?[0];
    transpose(b, result, order).map(Some)
}

pub(super) fn past_reduce(b: &mut Builder, op: &Reduce, x: Value) -> Result<Option<Value>> {
    let Some((order, source)) = b.made_by::<Transpose>(x) else { return Ok(None) };
    let axes = &order.axes[op.axes.clone()];
    let Some(&first) = axes.first().filter(|_| axes.is_sorted_by(|a, b| a + 1 == *b)) else { return Ok(None) };
    let reduced = b.apply(Reduce { axes: first..first + axes.len(), ..op.clone() }, &[source])?;
    transpose(b, reduced, &order).map(Some)
}

pub(super) fn past_concat(b: &mut Builder, op: &Concat, inputs: &[Value]) -> Result<Option<Value>> {
    let Some((order, _)) = b.made_by::<Transpose>(inputs[0]) else { return Ok(None) };
    let source = |&input| b.made_by::<Transpose>(input).filter(|(own, _)| *own == order).map(|(_, source)| source);
    let Some(sources) = inputs.iter().map(source).collect::<Option<Vec<_>>>() else { return Ok(None) };
    let joined = b.apply(Concat { axis: order.axes[op.axis] }, &sources)?;
    transpose(b, joined, &order).map(Some)
}

pub(super) fn past_slice(b: &mut Builder, op: Slice, x: Value) -> Result<Option<Value>> {
    let Some((order, source)) = b.made_by::<Transpose>(x) else { return Ok(None) };
    let part = b.apply(Slice { axis: order.axes[op.axis], ..op }, &[source])?;
    transpose(b, part, &order).map(Some)
}

pub(super) fn split(b: &mut Builder, op: Split, x: Value) -> Result<Vec<Value>> {
    let Some((order, source)) = b.made_by::<Transpose>(x) else { return b.apply_all(op, &[x]) };
    let parts = b.apply_all(Split { axis: order.axes[op.axis], ..op }, &[source])?;
    parts.into_iter().map(|part| transpose(b, part, &order)).collect()
}
