//! Computes, on import, the values that decide shapes, branches and trips.

use std::collections::{HashMap, HashSet};

use polyreme_core::device::Device;
use polyreme_core::ir::{Builder, Node, Operation, Value};
use polyreme_core::ops::{Op, SizeOf};
use polyreme_core::{Array, Result, ensure, evaluate};

use super::sizes::{self, Known};
use super::work::Work;

/// The most elements that are computed from the model's inputs in order to find one shape.
const MAX_FROM_INPUTS: usize = 1 << 30;

/// The values whose elements are known so far.
#[derive(Default)]
pub(super) struct Constants {
    known: HashMap<Value, Known>,
    /// Those of them that are the model's inputs, or follow from one.
    from_inputs: HashSet<Value>,
}

impl Constants {
    pub fn add_input(&mut self, value: Value, array: Array) {
        self.known.insert(value, Known::Array(array));
        self.from_inputs.insert(value);
    }

    /// The elements of a value that follows from constants and shapes alone, or with `inputs` from known inputs too.
    pub fn follow(
        &mut self,
        b: &Builder,
        device: &dyn Device,
        work: &Work,
        value: Value,
        inputs: bool,
    ) -> Result<Option<Known>> {
        let Some(nodes) = self.missing(b, value, inputs) else { return Ok(None) };
        self.charge(b, work, &nodes)?;
        for node in nodes {
            let outputs = self.outputs(b, device, node)?;
            self.known.extend(node.outputs.iter().copied().zip(outputs));
        }
        Ok(self.known.get(&value).cloned())
    }

    /// The elements of a value that only arithmetic on lists of sizes leads to. It pins no axis.
    pub fn follow_list(&mut self, b: &Builder, device: &dyn Device, value: Value) -> Result<Option<Known>> {
        let Some(nodes) = self.missing(b, value, false) else { return Ok(None) };
        for node in nodes {
            if !node.outputs.iter().all(|&output| sizes::is_list(b, output)) {
                return Ok(None);
            }
            let operands = Vec::from_iter(node.inputs.iter().map(|input| &self.known[input]));
            let outputs = match sizes::evaluate(b, node, &operands) {
                Some(lists) => lists,
                None if sizes::has_symbols(node, &operands) => return Ok(None),
                None => self.outputs(b, device, node)?,
            };
            self.known.extend(node.outputs.iter().copied().zip(outputs));
        }
        Ok(self.known.get(&value).cloned())
    }

    /// The nodes that have yet to be computed for a value, in order, unless it cannot be known.
    fn missing<'b>(&self, b: &'b Builder, value: Value, inputs: bool) -> Option<Vec<&'b Node>> {
        let mut nodes = Vec::new();
        let mut seen = HashSet::new();
        let mut pending = vec![value];
        while let Some(next) = pending.pop() {
            if !inputs && self.from_inputs.contains(&next) {
                return None;
            }
            if self.known.contains_key(&next) || seen.contains(&next) {
                continue;
            }
            let node = b.definition(next)?;
            if !matches!(node.operation, Operation::Constant(_) | Operation::Compute(_)) {
                return None;
            }
            seen.extend(node.outputs.iter().copied());
            pending.extend(node.inputs.iter().copied());
            nodes.push(node);
        }
        // A value is made after those that it is computed from.
        nodes.sort_by_key(|node| node.outputs[0].index());
        Some(nodes)
    }

    /// Counts what the nodes would make before any of it is made, and notes which of them follow from inputs.
    fn charge(&mut self, b: &Builder, work: &Work, nodes: &[&Node]) -> Result<()> {
        let mut from_inputs: usize = 0;
        for node in nodes.iter().filter(|node| matches!(node.operation, Operation::Compute(_))) {
            let made = node.outputs.iter().filter(|_| !node.is_view()).map(|&output| extent(b, output));
            let made = made.fold(0, usize::saturating_add);
            if node.inputs.iter().any(|input| self.from_inputs.contains(input)) {
                self.from_inputs.extend(node.outputs.iter().copied());
                from_inputs = from_inputs.saturating_add(made);
            } else {
                work.add_elements(made)?;
            }
        }
        ensure!(
            from_inputs <= MAX_FROM_INPUTS,
            Data,
            "a shape follows from tensors of more than the limit of {MAX_FROM_INPUTS} elements in all"
        );
        Ok(())
    }

    fn outputs(&self, b: &Builder, device: &dyn Device, node: &Node) -> Result<Vec<Known>> {
        let operands = Vec::from_iter(node.inputs.iter().map(|input| &self.known[input]));
        match &node.operation {
            Operation::Constant(array) => Ok(vec![Known::Array(array.clone())]),
            Operation::Compute(op) => match sizes::evaluate(b, node, &operands) {
                Some(lists) => Ok(lists),
                None => compute(b, device, node, &**op, &operands),
            },
            _ => unreachable!("only constants and ops are missing"),
        }
    }
}

/// Runs a node's kernel, which takes numbers.
fn compute(b: &Builder, device: &dyn Device, node: &Node, op: &dyn Op, operands: &[&Known]) -> Result<Vec<Known>> {
    if let Some(&SizeOf { size, .. }) = op.downcast() {
        b.axes().pin(size);
    }
    for &output in &node.outputs {
        b.sizes(output);
    }
    let arrays: Vec<Array> = operands.iter().map(|operand| operand.pinned(b)).collect::<Result<_>>()?;
    b.check_unpinned()?;
    Ok(evaluate(device, op, &arrays)?.into_iter().map(Known::Array).collect())
}

/// The elements of a value at the sizes at hand. An empty axis counts as 1, since kernels may still walk the others.
fn extent(b: &Builder, value: Value) -> usize {
    b.ty(value).shape.iter().map(|&dim| b.axes().example_dim(dim).max(1)).fold(1, usize::saturating_mul)
}
