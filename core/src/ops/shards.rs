//! Where the shards of a batch meet. Each shard runs the program on its own rows, and these ops say what it shares.
//!
//! None has a kernel: distribution replaces them by sums and collectives. A value without a batch axis is the same in
//! all shards. Its gradient is too, unless it has been through [`Spread`]; then each shard has a part of that gradient.

use super::sharding::broadcasting;
use super::{Backward, Binary, Compare, Extent, Gradients, Index, Op, Reduction, operands};
use crate::Result;
use crate::ir::{Builder, Size, Type, Value};

fn same(inputs: &[&Type]) -> Result<Vec<Type>> {
    Ok(vec![operands::<1>(inputs)?[0].clone()])
}

/// The sum, or the largest or smallest, of what each shard has.
#[derive(Clone, Copy, Debug)]
pub struct Combine(pub Reduction);

impl Op for Combine {
    fn name(&self) -> &str {
        "combine_shards"
    }

    fn infer(&self, inputs: &[&Type]) -> Result<Vec<Type>> {
        same(inputs)
    }

    fn indices(&self, inputs: &[&Type], outputs: &[&Type]) -> Option<Vec<Index>> {
        Some(broadcasting(inputs, outputs, &[]))
    }

    fn gradient(&self, b: &mut Builder, at: &Backward) -> Result<Gradients> {
        let x = at.inputs[0];
        let g = at.gradient()?;
        if self.0 == Reduction::Sum {
            return Ok(vec![Some(g)]);
        }
        let wins = b.apply(Compare::Equal, &[x, at.outputs[0]])?;
        let wins = b.cast(wins, b.dtype(x))?;
        let winners = b.apply(Self(Reduction::Sum), &[wins])?;
        let share = b.apply(Binary::Div, &[g, winners])?;
        Ok(vec![Some(b.mul(wins, share)?)])
    }
}

/// The mean of what each shard has, weighted by its rows.
#[derive(Clone, Copy, Debug)]
pub struct MeanOfShards;

impl Op for MeanOfShards {
    fn name(&self) -> &str {
        "mean_of_shards"
    }

    fn infer(&self, inputs: &[&Type]) -> Result<Vec<Type>> {
        same(inputs)
    }

    fn lower(&self, b: &mut Builder, inputs: &[Value]) -> Result<Option<Vec<Value>>> {
        let Some(shard) = b.position.shard else { return Ok(Some(inputs.to_vec())) };
        let weighted = b.with_number(inputs[0], Binary::Mul, shard.rows as f64 / shard.of as f64)?;
        b.apply_all(Combine(Reduction::Sum), &[weighted]).map(Some)
    }
}

/// Hands a value to each shard. Its gradient is the sum of theirs.
#[derive(Clone, Copy, Debug)]
pub struct Spread;

impl Op for Spread {
    fn name(&self) -> &str {
        "spread_to_shards"
    }

    fn infer(&self, inputs: &[&Type]) -> Result<Vec<Type>> {
        same(inputs)
    }

    fn indices(&self, inputs: &[&Type], outputs: &[&Type]) -> Option<Vec<Index>> {
        Some(broadcasting(inputs, outputs, &[]))
    }

    fn gradient(&self, b: &mut Builder, at: &Backward) -> Result<Gradients> {
        Ok(vec![Some(b.apply(Combine(Reduction::Sum), &[at.gradient()?])?)])
    }

    fn is_view(&self) -> bool {
        true
    }
}

/// The rows of all shards, joined along this axis. It is only ever fetched, so it keeps one shard's type.
#[derive(Clone, Copy, Debug)]
pub struct Join(pub usize);

impl Op for Join {
    fn name(&self) -> &str {
        "join_shards"
    }

    fn infer(&self, inputs: &[&Type]) -> Result<Vec<Type>> {
        same(inputs)
    }
}

/// An extent that has the batch in it, as the whole batch has it.
#[derive(Clone, Debug)]
pub struct BatchExtent(pub Extent);

impl Op for BatchExtent {
    fn name(&self) -> &str {
        "batch_extent"
    }

    fn infer(&self, inputs: &[&Type]) -> Result<Vec<Type>> {
        self.0.infer(inputs)
    }

    fn lower(&self, b: &mut Builder, inputs: &[Value]) -> Result<Option<Vec<Value>>> {
        let extent = b.of_batch(self.0.of(b.ty(inputs[0])));
        Ok(Some(vec![b.size(b.dtype(inputs[0]), extent)?]))
    }
}

impl Builder {
    /// For lowerings: what a size that grows with this shard's rows is for the whole batch.
    pub(super) fn of_batch(&self, size: Size) -> Size {
        let Some(shard) = self.position.shard else { return size };
        let rows = shard.rows as i64;
        let scaled = size * Size::Number(shard.of as i64);
        scaled.exactly_over(rows.into()).unwrap_or_else(|| Size::Number(self.axes().pin(scaled) / rows))
    }

    /// For lowerings: the reduction over the whole batch, of which `x` is that over this shard.
    pub fn over_shards(&mut self, reduction: Reduction, x: Value) -> Result<Value> {
        if self.position.shard.is_none() {
            return Ok(x);
        }
        let combined = self.apply(Combine(reduction.of_parts()), &[x])?;
        self.apply(Spread, &[combined])
    }
}
