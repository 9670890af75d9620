//! What the last ops of a model's own loss say about the sums in it.

use crate::Result;
use crate::ir::{Builder, Node, Operation, Value};
use crate::ops::{Binary, Cast, Combine, Reduce, Reduction, Reshape, Select, Spread, Unary};

/// How many ops deep a loss is followed.
const DEPTH: usize = 16;

fn only_converts(node: &Node) -> bool {
    node.op::<Reshape>().is_some() || node.op::<Cast>().is_some() || node.op() == Some(&Unary::Neg)
}

impl Builder {
    /// What a loss is divided by, if that is counted in the data, as the labels are that are not ignored. Weighted by it,
    /// the losses of batches give that of all the data.
    pub fn counted_divisor(&self, mut loss: Value) -> Option<Value> {
        for _ in 0..DEPTH {
            let node = self.producer(loss)?;
            loss = match (node.op::<Binary>(), &node.inputs[..]) {
                (Some(Binary::Mul | Binary::Div), &[x, factor]) if self.number(factor).is_some() => x,
                (Some(Binary::Mul), &[factor, x]) if self.number(factor).is_some() => x,
                (Some(Binary::Div), &[_, divisor]) => {
                    let is_single = self.ty(divisor).shape.iter().all(|dim| dim.fixed() == Some(1));
                    let is_counted = self.comes_from(divisor, |source| matches!(source, Operation::Input(_)));
                    return (is_single && is_counted).then(|| self.unfloored(divisor));
                }
                _ if only_converts(node) => node.inputs[0],
                _ => return None,
            };
        }
        None
    }

    /// A count before it is kept from being zero.
    fn unfloored(&self, count: Value) -> Value {
        let Some(node) = self.producer(count) else { return count };
        match node.inputs[..] {
            [x, floor] if node.op() == Some(&Binary::Max) && self.number(floor).is_some() => x,
            [_, floor, x] if node.op::<Select>().is_some() && self.number(floor).is_some() => x,
            _ => count,
        }
    }

    fn comes_from(&self, value: Value, such: impl Fn(&Operation) -> bool) -> bool {
        let ancestors = self.ancestors(&[value]);
        ancestors.into_iter().filter_map(|ancestor| self.producer(ancestor)).any(|node| such(&node.operation))
    }

    /// For lowerings: a loss without rows, in which this shard's part stands for each sum over all shards that the loss
    /// is linear in. Its mean over the shards is the same, and no shard's backward pass has to wait for the others.
    pub fn estimated_by_shard(&mut self, loss: Value) -> Result<Value> {
        let Some(shard) = self.position.shard else { return Ok(loss) };
        let origin = self.origin.clone();
        let estimate = self.estimated(loss, shard.of as f64 / shard.rows as f64, DEPTH);
        self.origin = origin;
        estimate
    }

    fn estimated(&mut self, value: Value, factor: f64, depth: usize) -> Result<Value> {
        let Some(node) = self.producer(value).filter(|_| depth > 0).cloned() else { return Ok(value) };
        if node.op::<Spread>().is_some()
            && let Some((Combine(Reduction::Sum), part)) = self.made_by(node.inputs[0])
            && self.dtype(part).is_float()
        {
            return self.with_number(part, Binary::Mul, factor);
        }

        let learns = |input: Value| self.comes_from(input, |source| matches!(source, Operation::Load(_)));
        let is_sum = node.op::<Reduce>().is_some_and(|reduce| reduce.reduction == Reduction::Sum);
        let linear_inputs = match node.op::<Binary>() {
            Some(Binary::Add | Binary::Sub) => 0..2,
            Some(Binary::Mul) if !learns(node.inputs[0]) => 1..2,
            Some(Binary::Mul | Binary::Div) => 0..1,
            _ if is_sum || only_converts(&node) => 0..1,
            _ => return Ok(value),
        };
        let mut inputs = node.inputs.clone();
        for input in &mut inputs[linear_inputs] {
            *input = self.estimated(*input, factor, depth - 1)?;
        }
        if inputs == node.inputs {
            return Ok(value);
        }
        self.origin = node.origin;
        Ok(self.add(node.operation, &inputs, Vec::new())?[0])
    }
}
