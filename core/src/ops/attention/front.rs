//! Brings attention as models write it, on stacks of `[positions, features]`, to the form of the op.

use super::{Attention, Hiding, ONE, swap_positions_and_heads};
use crate::ir::{Builder, Dim, Shape, Type, Value};
use crate::ops::Index;
use crate::ops::sharding::broadcasting;
use crate::ops::{Concat, MatMul, Op, operands};
use crate::{DType, Result, ensure};

/// A query sees a key only if the key's mark is at most its bound. Both are `i64`, and broadcast to the scores.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Condition {
    /// Its last axis, if it has any, is 1.
    pub bounds: Value,
    /// Its second last axis, if it has two, is 1.
    pub marks: Value,
}

/// The operands of attention. Their leading axes broadcast, but the last of those may be heads that are shared.
#[derive(Clone, Debug)]
pub struct AttentionInputs {
    /// The queries, the keys and the values.
    pub operands: [Value; 3],
    /// What is added to the scores.
    pub bias: Option<Value>,
    /// All of them must hold.
    pub conditions: Vec<Condition>,
    /// Two uniform draws for each matrix of scores, if there is dropout.
    pub seeds: Option<Value>,
}

impl AttentionInputs {
    /// With no mask and no dropout.
    pub fn new(operands: [Value; 3]) -> Self {
        Self { operands, bias: None, conditions: Vec::new(), seeds: None }
    }
}

/// The leading axes of the scores, as the op has them.
struct Stack {
    samples: Vec<Dim>,
    heads: Dim,
}

impl Stack {
    fn new(leading: &[Dim]) -> Self {
        match leading {
            [samples @ .., heads] if !samples.is_empty() => Self { samples: samples.to_vec(), heads: *heads },
            samples => Self { samples: samples.to_vec(), heads: ONE },
        }
    }

    fn batch(&self) -> Dim {
        Dim::product(&self.samples)
    }

    /// A stack of matrices with four axes. Unless it is `whole`, a batch that repeats stays 1.
    fn four_axes(&self, b: &mut Builder, x: Value, leading: usize, whole: bool) -> Result<Value> {
        let mut dims = [vec![ONE; leading + 2 - b.rank(x)], b.shape(x).to_vec()].concat();
        if leading == self.samples.len() {
            dims.insert(leading, ONE);
        }
        let (samples, rest) = dims.split_at(self.samples.len());
        if !whole && Dim::product(samples) == ONE {
            return b.reshape(x, &[&[ONE], rest].concat());
        }
        let mut x = x;
        if samples != self.samples {
            let padded = b.reshape(x, &dims)?;
            x = b.broadcast(padded, &[&self.samples, rest].concat())?;
        }
        b.reshape(x, &[&[self.batch()], rest].concat())
    }
}

impl Builder {
    /// Attention whose scores have the `leading` axes. `op` gives the scale, the hiding and the dropout. For lowerings
    /// and passes.
    pub fn attention(&mut self, mut op: Attention, leading: &[Dim], given: &AttentionInputs) -> Result<Value> {
        let stack = Stack::new(leading);
        let [query, key, value] = given.operands.map(|x| stack.four_axes(self, x, leading.len(), true));
        let [query, key, value] = [query?, key?, value?];
        let key_heads = self.shape(key)[1];
        let shared = if key_heads == self.shape(value)[1] { key_heads } else { stack.heads };
        let mut inputs = Vec::new();
        for (x, heads) in [(query, stack.heads), (key, shared), (value, shared)] {
            let repeated = self.broadcast(x, &self.shape(x).with(1, heads))?;
            inputs.push(self.apply(swap_positions_and_heads(), &[repeated])?);
        }
        op.has_bias = given.bias.is_some();
        if let Some(bias) = given.bias {
            inputs.push(stack.four_axes(self, bias, leading.len(), false)?);
        }
        if given.conditions.is_empty() {
            op.hiding = None;
        } else {
            let positions = [query, key].map(|x| self.shape(x)[2]);
            inputs.extend(self.join_conditions(&stack, leading.len(), &given.conditions, positions)?);
        }
        if let Some(seeds) = given.seeds {
            inputs.push(self.reshape(seeds, &[stack.batch(), stack.heads, 2.into()])?);
        }
        let is_too_wide = [query, value].iter().any(|&x| self.pin(self.shape(x)[3]) > Attention::MAX_WIDTH);
        let attended = if is_too_wide { self.spell_out(op, &inputs)? } else { self.apply(op, &inputs)? };
        let by_head = self.apply(swap_positions_and_heads(), &[attended])?;
        let shape = [leading, &self.shape(by_head)[2..]].concat();
        self.reshape(by_head, &shape)
    }

    /// As in the op, the scores of `bf16` operands are `f32`.
    fn spell_out(&mut self, op: Attention, inputs: &[Value]) -> Result<Value> {
        let mut wide = inputs.to_vec();
        for input in &mut wide {
            if self.dtype(*input) == DType::Bf16 {
                *input = self.cast(*input, DType::F32)?;
            }
        }
        let outputs = op.expand(self, &wide)?.expect("attention has a spelled-out form");
        self.cast(outputs[0], self.dtype(inputs[0]))
    }

    /// The bounds of all conditions, and their marks.
    fn join_conditions(
        &mut self,
        stack: &Stack,
        leading: usize,
        conditions: &[Condition],
        positions: [Dim; 2],
    ) -> Result<[Value; 2]> {
        let mut sides = [Vec::new(), Vec::new()];
        let mut common = Shape::fixed(&[1, 1]);
        for condition in conditions {
            for (side, vector) in sides.iter_mut().zip([condition.bounds, condition.marks]) {
                let vector = stack.four_axes(self, vector, leading, false)?;
                let dims = self.shape(vector);
                common = Shape::broadcast(&common, &dims[..2])?;
                side.push(self.reshape(vector, &[dims[0], dims[1], ONE, Dim::product(&dims[2..])])?);
            }
        }
        let [bounds, marks] = [0, 1].map(|side| {
            let shape = [common[0], common[1], ONE, positions[side]];
            let rows = sides[side].iter().map(|&row| self.broadcast(row, &shape)).collect::<Result<Vec<_>>>()?;
            if let [only] = rows[..] { Ok(only) } else { self.apply(Concat { axis: 2 }, &rows) }
        });
        Ok([bounds?, marks?])
    }

    /// The condition under which no query sees a later position than its own.
    pub fn causality(&mut self, queries: Dim, keys: Dim) -> Result<Condition> {
        let positions = self.iota(queries)?;
        Ok(Condition { bounds: self.reshape(positions, &[queries, ONE])?, marks: self.iota(keys)? })
    }
}

/// Attention of queries, keys and values of `[any axes.., positions, features]`, as a model records it.
#[derive(Clone, Copy, Debug)]
pub struct PlainAttention {
    /// The factor of the dot products.
    pub scale: f64,
    /// Whether no position sees a later one.
    pub causal: bool,
}

impl Op for PlainAttention {
    fn name(&self) -> &str {
        "attention"
    }

    fn infer(&self, inputs: &[&Type]) -> Result<Vec<Type>> {
        let [query, key, value] = operands(inputs)?;
        let scores = MatMul { transpose_left: false, transpose_right: true }.infer(&[query, key])?;
        ensure!(self.scale.is_finite(), Invalid, "the queries need at least one feature");
        MatMul::default().infer(&[&scores[0], value])
    }

    fn indices(&self, inputs: &[&Type], outputs: &[&Type]) -> Option<Vec<Index>> {
        let rank = outputs[0].rank();
        Some(broadcasting(inputs, outputs, &[rank - 2, rank - 1]))
    }

    fn lower(&self, b: &mut Builder, inputs: &[Value]) -> Result<Option<Vec<Value>>> {
        let result = self.infer(&Vec::from_iter(inputs.iter().map(|&input| b.ty(input))))?.remove(0);
        let mut given = AttentionInputs::new([inputs[0], inputs[1], inputs[2]]);
        if self.causal {
            let [queries, keys] = [inputs[0], inputs[1]].map(|x| b.shape(x)[b.rank(x) - 2]);
            given.conditions.push(b.causality(queries, keys)?);
        }
        let op = Attention { hiding: Some(Hiding::FULLY), is_causal: self.causal, ..Attention::new(self.scale) };
        Ok(Some(vec![b.attention(op, &result.shape[..result.rank() - 2], &given)?]))
    }
}
