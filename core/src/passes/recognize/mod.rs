//! Finds functions that exporters spell out in small ops, and puts the one op that there is for each in their place.
//!
//! Each rule looks back from the node that ends its function, through the nodes that have been rewritten already. What
//! it leaves unused is pruned.

mod activations;
mod attention;
mod loss;
mod masks;
mod norms;
mod numbers;
mod rotary;

use rustc_hash::FxHashMap;

use super::prune;
use crate::Result;
use crate::device::Device;
use crate::ir::{Builder, Node, Operation, Program, Value};
use crate::ops::{Attention, Binary, MatMul};
use loss::Losses;
use masks::Masks;
use norms::Norms;

/// `device` computes with constants.
pub(crate) fn recognize(program: &Program, device: &dyn Device) -> Result<Program> {
    let uses = Uses { old: program.uses(), new: FxHashMap::default() };
    let mut recognizer =
        Recognizer { losses: Losses::new(program, &uses), uses, norms: Norms::default(), masks: Masks::new(device) };
    let recognized = program.rewrite(|b, node, inputs| {
        recognizer.uses.note(node, inputs);
        let Some(found) = recognizer.find(b, node, inputs)? else { return Ok(None) };
        // A number with axes of its own may have given the spelled-out form more of them.
        if b.ty(found) != program.ty(node.outputs[0]) {
            return Ok(None);
        }
        // What an op of attention gives beside its result is only for its gradient, which is not taken yet.
        Ok(Some(vec![found; node.outputs.len()]))
    });
    recognized.map(prune)
}

/// How often values are used.
struct Uses {
    old: Vec<usize>,
    /// Those of the old values that the new ones stand for, as far as nodes have used them.
    new: FxHashMap<Value, usize>,
}

impl Uses {
    fn note(&mut self, node: &Node, inputs: &[Value]) {
        for (&old, &new) in node.inputs.iter().zip(inputs) {
            self.new.insert(new, self.old[old.index()]);
        }
    }

    fn of_old(&self, old: Value) -> usize {
        self.old[old.index()]
    }

    /// Whether a new value has one use. One that stands for no old value is a step within a lowering, and has.
    fn is_single(&self, new: Value) -> bool {
        self.new.get(&new).is_none_or(|&uses| uses == 1)
    }
}

fn either_order([one, other]: [Value; 2]) -> [[Value; 2]; 2] {
    [[one, other], [other, one]]
}

struct Recognizer<'a> {
    uses: Uses,
    norms: Norms,
    masks: Masks<'a>,
    losses: Losses,
}

impl Recognizer<'_> {
    /// What stands for the first output of a node that ends a function.
    fn find(&mut self, b: &mut Builder, node: &Node, inputs: &[Value]) -> Result<Option<Value>> {
        if !matches!(node.operation, Operation::Compute(_)) {
            return Ok(None);
        }
        if let Some(&op) = node.op::<MatMul>() {
            return attention::find(b, &self.uses, &mut self.masks, op, inputs);
        }
        if let Some(&op) = node.op::<Attention>() {
            return attention::refine(b, &mut self.masks, op, inputs);
        }
        match node.op::<Binary>() {
            Some(&op) if b.dtype(inputs[0]).is_float() => self.arithmetic(b, op, [inputs[0], inputs[1]]),
            _ => self.losses.find(b, &self.uses, node, inputs),
        }
    }

    fn arithmetic(&mut self, b: &mut Builder, op: Binary, operands: [Value; 2]) -> Result<Option<Value>> {
        if let Some(norm) = self.norms.find(b, &self.uses, op, operands)? {
            return Ok(Some(norm));
        }
        if matches!(op, Binary::Mul | Binary::Div)
            && let Some((gelu, x)) = activations::gelu(b, op, operands)
        {
            return b.apply(gelu, &[x]).map(Some);
        }
        match op {
            Binary::Pow => activations::small_power(b, operands[0], operands[1]),
            Binary::Mul => activations::gated(b, &self.uses, operands),
            Binary::Add => rotary::find(b, operands),
            _ => Ok(None),
        }
    }
}
