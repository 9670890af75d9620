//! Sequences and optional values. They exist only on import, so their lengths and positions must be known then.

use std::rc::Rc;

use polyreme_core::ir::{Dim, Shape, Value};
use polyreme_core::ops::{Concat, Split};
use polyreme_core::{Array, Result, bail, ensure, error};

use super::subgraph::Subgraph;
use super::{Call, Operator, general};
use crate::onnx::call::{ONE, position};
use crate::onnx::names::Item;

pub(super) const ALL: &[Operator] = &[
    general("SequenceEmpty", "dtype", |_| only(Vec::new())),
    general("SequenceConstruct", "", |c| only(c.inputs(0)?)),
    general("SequenceLength", "", length).differentiable(0),
    general("SequenceAt", "", at).differentiable(1),
    general("SequenceInsert", "", insert).differentiable(2),
    general("SequenceErase", "", erase).differentiable(1),
    general("SplitToSequence", "axis keepdims", split).differentiable(1),
    general("ConcatFromSequence", "axis new_axis", concat),
    general("SequenceMap", "body", map),
    general("Optional", "type", |c| only(c.item(0)?)),
    general("OptionalHasElement", "", has_element).differentiable(0),
    general("OptionalGetElement", "", get_element),
];

fn only(item: impl Into<Item>) -> Result<Vec<Item>> {
    Ok(vec![item.into()])
}

/// The first input.
fn sequence(c: &Call) -> Result<Rc<[Value]>> {
    match c.item(0)? {
        Item::Sequence(elements) => Ok(elements),
        _ => bail!(Data, "its first input must be a sequence"),
    }
}

/// The position that an input gives, or else `default`. Only a new element may go to `len` itself.
fn place(c: &Call, input: usize, len: usize, default: i64) -> Result<usize> {
    let given = if c.node.input(input).is_empty() { default } else { c.integer(input)? };
    let from_start = if given < 0 { given + len as i64 } else { given };
    let end = len + usize::from(c.node.operator == "SequenceInsert");
    let found = usize::try_from(from_start).ok().filter(|&at| at < end);
    found.ok_or_else(|| error!(Data, "there is no position {given} in a sequence of {len}"))
}

fn length(c: &Call) -> Result<Vec<Item>> {
    let len = Array::scalar(sequence(c)?.len() as i64);
    only(c.b().constant(len))
}

fn at(c: &Call) -> Result<Vec<Item>> {
    let elements = sequence(c)?;
    only(elements[place(c, 1, elements.len(), -1)?])
}

/// A copy of the first input, to be changed. Copies count as work, or a loop that appends would take quadratic time.
fn copy(c: &Call) -> Result<Vec<Value>> {
    const ELEMENTS_PER_NODE: usize = 1024;
    let elements = sequence(c)?;
    c.importer.work.add_nodes(elements.len() / ELEMENTS_PER_NODE)?;
    Ok(elements.to_vec())
}

fn insert(c: &Call) -> Result<Vec<Item>> {
    let mut elements = copy(c)?;
    elements.insert(place(c, 2, elements.len(), elements.len() as i64)?, c.input(1)?);
    only(elements)
}

fn erase(c: &Call) -> Result<Vec<Item>> {
    let mut elements = copy(c)?;
    elements.remove(place(c, 1, elements.len(), -1)?);
    only(elements)
}

fn split(c: &Call) -> Result<Vec<Item>> {
    let x = c.x()?;
    let axis = c.axis(0)?;
    let whole = c.shape(x)[axis];
    let sizes = match c.optional(1) {
        None if !c.flag("keepdims", true) => return only(unstack(c, x, axis)?),
        None => chunks(c, whole, ONE)?,
        Some(size) if c.rank(size) == 0 => chunks(c, whole, c.dims(&c.size_list(1)?)?[0])?,
        Some(_) => c.dims(&c.size_list(1)?)?,
    };
    only(cut(c, x, axis, sizes)?)
}

/// The sizes of the parts of an axis: all `size`, but for a shorter last one.
fn chunks(c: &Call, whole: Dim, size: Dim) -> Result<Shape> {
    ensure!(size != Dim::Fixed(0), Data, "it splits into parts of size 0");
    if let Some(Dim::Fixed(count)) = whole.over(size) {
        c.importer.work.add_nodes(count)?;
        return Ok(std::iter::repeat_n(size, count).collect());
    }
    let whole = c.pin(whole);
    let size = c.pin(size).max(1);
    c.importer.work.add_nodes(whole.div_ceil(size))?;
    Ok((0..whole).step_by(size).map(|start| Dim::Fixed(size.min(whole - start))).collect())
}

fn cut(c: &Call, x: Value, axis: usize, sizes: Shape) -> Result<Vec<Value>> {
    if sizes.is_empty() && c.shape(x)[axis] == Dim::Fixed(0) {
        return Ok(Vec::new());
    }
    c.b().apply_all(Split { axis, sizes }, &[x])
}

/// What lies at each position of an axis, without that axis.
pub(super) fn unstack(c: &Call, x: Value, axis: usize) -> Result<Vec<Value>> {
    let mut shape = c.shape(x).to_vec();
    let sizes = chunks(c, shape.remove(axis), ONE)?;
    cut(c, x, axis, sizes)?.into_iter().map(|part| c.reshape(part, &shape)).collect()
}

/// Tensors of one shape, side by side on a new axis.
pub(super) fn stack(c: &Call, parts: &[Value], axis: i64) -> Result<Value> {
    let &first = parts.first().ok_or_else(|| error!(Data, "there is nothing to stack"))?;
    let axis = position(axis, c.rank(first) + 1)?;
    let shape = c.shape(first);
    let widened = [&shape[..axis], &[ONE], &shape[axis..]].concat();

    let mut slices = Vec::new();
    for &part in parts {
        ensure!(c.shape(part) == shape, Data, "tensors of shapes {shape:?} and {:?} do not stack", c.shape(part));
        slices.push(c.reshape(part, &widened)?);
    }
    c.op(Concat { axis }, &slices)
}

fn concat(c: &Call) -> Result<Vec<Item>> {
    let elements = sequence(c)?;
    ensure!(!elements.is_empty(), Data, "its sequence is empty");
    c.importer.work.add_nodes(elements.len())?;
    let axis = c.int("axis", 0);
    if c.flag("new_axis", false) {
        return only(stack(c, &elements, axis)?);
    }
    only(c.op(Concat { axis: position(axis, c.rank(elements[0]))? }, &elements)?)
}

/// Runs the body on the elements of all sequences at each position. Tensors among the inputs go to each call.
fn map(c: &Call) -> Result<Vec<Item>> {
    let body = Subgraph::of(c, "body")?;
    let len = sequence(c)?.len();
    let inputs = c.items(0)?;
    let argument = |input: &Item, at: usize| match input {
        Item::Sequence(elements) if elements.len() == len => Ok(Item::Tensor(elements[at])),
        Item::Sequence(elements) => bail!(Data, "its sequences have {len} and {} elements", elements.len()),
        other => Ok(other.clone()),
    };

    let mut outputs = vec![Vec::new(); body.graph.outputs.len()];
    body.unroll(Some(len), |at| {
        let arguments: Vec<Item> = inputs.iter().map(|input| argument(input, at)).collect::<Result<_>>()?;
        let results = body.tensors(&mut c.b(), &arguments)?;
        for (output, result) in outputs.iter_mut().zip(results) {
            output.push(result);
        }
        Ok(true)
    })?;
    Ok(outputs.into_iter().map(Item::from).collect())
}

fn has_element(c: &Call) -> Result<Vec<Item>> {
    let is_there = !matches!(c.item(0)?, Item::Absent);
    only(c.b().constant(Array::scalar(is_there)))
}

fn get_element(c: &Call) -> Result<Vec<Item>> {
    let item = c.item(0)?;
    ensure!(!matches!(item, Item::Absent), Data, "its optional value is empty");
    only(item)
}
