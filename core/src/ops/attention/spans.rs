//! Attention in which each query sees one run of keys, as in rows that lie end to end, sliding windows and caches.

use super::{Attention, AttentionInputs, Condition, Hiding, ONE, swap_positions_and_heads};
use crate::ir::{Builder, Shape, Type, Value};
use crate::ops::Index;
use crate::ops::sharding::einsum;
use crate::ops::{Distribution, Op, Random, Rows, Unary, expect};
use crate::{DType, Result, ensure};

/// Takes queries, keys and values as [`Attention`] does, then the first and the last key that each query sees, as
/// `i64[batch, queries]`, and with dropout the key of its draws.
#[derive(Clone, Copy, Debug)]
pub struct SpanAttention {
    /// The factor of the dot products.
    pub scale: f64,
    /// The chance that a weight is zeroed.
    pub dropout: f64,
    /// Tells its draws from those of other ops.
    pub stream: u64,
}

impl Op for SpanAttention {
    fn name(&self) -> &str {
        "attention"
    }

    fn infer(&self, inputs: &[&Type]) -> Result<Vec<Type>> {
        let rate = self.dropout;
        ensure!((0.0..1.0).contains(&rate), Invalid, "the rate of dropout must be at least 0 and below 1, not {rate}");
        ensure!(inputs.len() == 5 + usize::from(rate > 0.0), Invalid, "it has the wrong number of inputs");
        ensure!(self.scale.is_finite(), Invalid, "the queries need at least one feature");

        let mut outputs = Attention::new(self.scale).infer(&inputs[..3])?;
        let of_queries = Type::new(DType::I64, &inputs[0].shape[..2]);
        expect("the positions", inputs[3], &of_queries)?;
        expect("the positions", inputs[4], &of_queries)?;
        outputs.truncate(1);
        Ok(outputs)
    }

    fn indices(&self, inputs: &[&Type], _: &[&Type]) -> Option<Vec<Index>> {
        let mut labels = vec![vec![0]; 5];
        labels.push(Vec::new());
        Some(einsum(inputs, &labels, &[vec![0]], &[]))
    }

    fn lower(&self, b: &mut Builder, inputs: &[Value]) -> Result<Option<Vec<Value>>> {
        let queries = b.shape(inputs[0]);
        let leading = [queries[0], queries[2]];
        let [query, key, value] = [0, 1, 2].map(|index| b.apply(swap_positions_and_heads(), &[inputs[index]]));
        let mut given = AttentionInputs::new([query?, key?, value?]);

        let column = [queries[0], ONE, queries[1], ONE];
        let first = b.reshape(inputs[3], &column)?;
        let last = b.reshape(inputs[4], &column)?;
        let keys = b.iota(b.shape(inputs[1])[1])?;
        given.conditions.push(Condition { bounds: last, marks: keys });
        given
            .conditions
            .push(Condition { bounds: b.apply(Unary::Neg, &[first])?, marks: b.apply(Unary::Neg, &[keys])? });

        if self.dropout > 0.0 {
            let random = Random {
                distribution: Distribution::Uniform,
                stream: self.stream,
                shape: Shape::from(&[leading[0], leading[1], 2.into()][..]),
                rows: b.position.shard.map(|_| Rows::default()),
            };
            given.seeds = Some(b.apply(random, &[inputs[5]])?);
        }

        let op = Attention {
            hiding: Some(Hiding::FULLY),
            is_causal: true,
            dropout: self.dropout,
            ..Attention::new(self.scale)
        };
        let attended = b.attention(op, &leading, &given)?;
        b.apply_all(swap_positions_and_heads(), &[attended]).map(Some)
    }
}
