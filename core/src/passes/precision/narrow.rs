//! Turns the marks into types.
//!
//! Ops with kernels for any mix of types read and write `bf16` themselves. Copies and views move it as it is. Any other
//! op gets casts of its own around it, which join its chain.

use std::collections::HashMap;

use super::{Mark, factors};
use crate::ir::{Block, Builder, Node, Operation, Program, Value};
use crate::ops::{
    ArgExtreme, AvgPool, AvgPoolGrad, Cast, Concat, CrossEntropy, CrossEntropyGrad, Gather, Identity, LayerNorm,
    LayerNormGrad, MaxPool, MaxPoolGrad, Mixed, Moments, Reduce, Reshape, RmsNorm, RmsNormGrad, Rotary, ScatterAdd,
    Slice, Softmax, Split, Standardize, StandardizeGrad, StandardizeSums, Transpose, Unslice,
};
use crate::passes::prune;
use crate::{DType, Result};

macro_rules! is_any {
    ($node:expr; $($op:ty),+) => {
        $($node.op::<$op>().is_some())||+
    };
}

fn only_moves(node: &Node) -> bool {
    is_any!(node; Reshape, Identity, Transpose, Slice, Unslice, Split, Concat)
}

fn takes_any_types(node: &Node) -> bool {
    is_any!(node; LayerNorm, LayerNormGrad, RmsNorm, RmsNormGrad, Moments, Standardize, StandardizeSums, StandardizeGrad)
        || is_any!(node; MaxPool, MaxPoolGrad, AvgPool, AvgPoolGrad, Rotary, Gather, ScatterAdd)
        || is_any!(node; Softmax, CrossEntropy, CrossEntropyGrad, Reduce, ArgExtreme)
}

/// Which uses of a value get it rounded.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Rounding {
    None,
    /// Its only use is joined with a marked value. It may be data or a weight, so what it is made of stays exact.
    OnlyUse,
    AllUses,
}

/// Follows the marks back through copies and views, to the nodes that compute the values.
fn find_roundings(block: &Block, uses: &[usize], roundings: &mut [Rounding]) {
    for node in block.nodes.iter().rev() {
        for inner in &node.blocks {
            find_roundings(inner, uses, roundings);
        }
        let of_outputs = node.outputs.iter().map(|output| roundings[output.index()]).max().unwrap_or(Rounding::None);
        let passed_on = match of_outputs {
            _ if node.op::<Mark>().is_some() => Rounding::AllUses,
            _ if !only_moves(node) => Rounding::None,
            Rounding::AllUses if node.inputs.len() > 1 => Rounding::OnlyUse,
            rounding => rounding,
        };
        for input in node.inputs.iter().filter(|input| passed_on == Rounding::AllUses || uses[input.index()] == 1) {
            roundings[input.index()] = passed_on.max(roundings[input.index()]);
        }
    }
}

struct Narrower<'a> {
    program: &'a Program,
    roundings: Vec<Rounding>,
    /// Each new value of `f32` that stands for one of `bf16`.
    sources: HashMap<Value, Value>,
    /// The roundings that only products see, by the place that has them. The backward pass uses them again.
    copies: HashMap<(Value, Option<usize>), Value>,
}

pub(crate) fn narrow(program: &Program) -> Result<Program> {
    let mut roundings = vec![Rounding::None; program.value_count()];
    find_roundings(program.main(), &program.uses(), &mut roundings);
    let mut narrower = Narrower { program, roundings, sources: HashMap::new(), copies: HashMap::new() };
    program.rewrite(|b, node, inputs| narrower.node(b, node, inputs)).map(prune)
}

impl Narrower<'_> {
    fn is_rounded(&self, old: Value) -> bool {
        self.roundings[old.index()] != Rounding::None
    }

    fn node(&mut self, b: &mut Builder, node: &Node, inputs: &[Value]) -> Result<Option<Vec<Value>>> {
        let Operation::Compute(op) = &node.operation else { return Ok(None) };
        let is_narrow = |input: &Value| self.sources.contains_key(input);
        let has_narrow_output = node.outputs.iter().any(|&output| self.is_rounded(output));
        let factors = factors(self.program, node);
        if factors.is_empty() && !has_narrow_output && !inputs.iter().any(is_narrow) && node.op::<Mark>().is_none() {
            return Ok(None);
        }

        let mut operands = inputs.to_vec();
        let outputs = if node.op::<Mark>().is_some() {
            vec![self.narrowed(b, inputs[0])?]
        } else if only_moves(node) && (has_narrow_output || inputs.iter().all(is_narrow)) {
            for operand in &mut operands {
                *operand = self.narrowed(b, *operand)?;
            }
            b.add(node.operation.clone(), &operands, Vec::new())?.into_vec()
        } else if !factors.is_empty() || takes_any_types(node) {
            for (index, operand) in operands.iter_mut().enumerate() {
                if factors.contains(&index) || self.sources.contains_key(operand) {
                    *operand = self.narrowed(b, *operand)?;
                }
            }
            // That one sums in its output.
            let can_round = node.op::<ScatterAdd>().is_none();
            let dtype =
                |&old: &Value| if can_round && self.is_rounded(old) { DType::Bf16 } else { self.program.ty(old).dtype };
            b.apply_all(Mixed { op: op.clone(), outputs: node.outputs.iter().map(dtype).collect() }, &operands)?
        } else {
            for operand in &mut operands {
                if let Some(&source) = self.sources.get(operand) {
                    *operand = b.cast(source, DType::F32)?;
                }
            }
            b.add(node.operation.clone(), &operands, Vec::new())?.into_vec()
        };
        node.outputs.iter().zip(outputs).map(|(&old, new)| self.image(b, old, new).map(Some)).collect()
    }

    /// What stands for an old value, in its old type.
    fn image(&mut self, b: &mut Builder, old: Value, new: Value) -> Result<Value> {
        let stored = if self.is_rounded(old) { b.cast(new, DType::Bf16)? } else { new };
        let wide = b.cast(stored, self.program.ty(old).dtype)?;
        if wide != stored {
            self.sources.insert(wide, stored);
        }
        Ok(wide)
    }

    fn narrowed(&mut self, b: &mut Builder, wide: Value) -> Result<Value> {
        let own_cast =
            b.made_by::<Cast>(wide).map(|(_, source)| source).filter(|&source| b.dtype(source) == DType::Bf16);
        let copy = self.copies.get(&(wide, b.place)).copied();
        if let Some(narrow) = self.sources.get(&wide).copied().or(own_cast).or(copy) {
            return Ok(narrow);
        }
        let narrow = b.cast(wide, DType::Bf16)?;
        self.copies.insert((wide, b.place), narrow);
        Ok(narrow)
    }
}
