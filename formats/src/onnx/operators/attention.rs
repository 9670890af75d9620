//! Attention as one node, without a cache of earlier keys, and its rotary positions.

use polyreme_core::ir::{Dim, Value};
use polyreme_core::ops::{Concat, MatMul, Reduction, Slice, Softmax, Unary};
use polyreme_core::{DType, Result, ensure};

use super::index::above_diagonal;
use super::{Call, Operator, one};
use crate::onnx::call::{ONE, counts};

pub(super) const ALL: &[Operator] = &[
    one(
        "Attention",
        "is_causal kv_num_heads q_num_heads qk_matmul_output_mode scale softcap softmax_precision",
        attention,
    )
    .at_most(4, 1),
    one("RotaryEmbedding", "interleaved num_heads rotary_embedding_dim", rotate).differentiable(1),
];

/// An input as `[batch, heads, positions, features]`. One of three axes has the heads that an attribute says.
fn by_head(c: &Call, index: usize, heads: &str) -> Result<Value> {
    let x = c.input(index)?;
    let Ok([batch, positions, width]) = c.exactly(x) else { return c.exactly::<4>(x).map(|_| x) };
    let heads = counts(&[c.int(heads, 0)])?[0];
    c.permute(c.reshape(x, &[batch, positions, heads.into(), Dim::Fixed(c.pin(width) / heads.max(1))])?, &[0, 2, 1, 3])
}

/// A result with as many axes as the first input has.
fn like_input(c: &Call, y: Value) -> Result<Value> {
    let [batch, heads, positions, width] = c.exactly(y)?;
    if c.rank(c.x()?) == 4 {
        Ok(y)
    } else {
        c.reshape(c.permute(y, &[0, 2, 1, 3])?, &[batch, positions, heads.times(width)])
    }
}

fn attention(c: &Call) -> Result<Value> {
    let query = by_head(c, 0, "q_num_heads")?;
    let [_, heads, rows, width] = c.exactly(query)?;
    let [heads, width] = [heads, width].map(|dim| c.pin(dim));
    let shared = |index| {
        let x = by_head(c, index, "kv_num_heads")?;
        let own = c.pin(c.shape(x)[1]);
        ensure!(heads.checked_rem(own) == Some(0), Data, "{heads} heads of queries do not share {own} of keys");
        if own == heads { Ok(x) } else { c.gather(x, 1, c.table(heads, |head| (head / (heads / own)) as i64)?) }
    };
    let query = c.mul(query, c.float("scale", 1.0 / (width as f32).sqrt()))?;
    let mut scores = c.op(MatMul { transpose_left: false, transpose_right: true }, &[query, shared(1)?])?;
    if let cap @ 1e-30.. = c.float("softcap", 0.0) {
        scores = c.mul(c.op(Unary::Tanh, &[c.div(scores, cap)?])?, cap)?;
    }
    if c.flag("is_causal", false) {
        scores = c.select(c.less(0.0, above_diagonal(c, rows, c.shape(scores)[3])?)?, f64::NEG_INFINITY, scores)?;
    }
    let Some(mask) = c.optional(3) else {
        return like_input(c, c.op(MatMul::default(), &[c.op(Softmax { log: false }, &[scores])?, shared(2)?])?);
    };
    scores =
        if c.dtype(mask) == DType::Bool { c.select(mask, scores, f64::NEG_INFINITY)? } else { c.add(scores, mask)? };
    // A position that may see nothing gives zeros, and no NaN.
    let top = c.b().reduce(Reduction::Max, scores, &[3], true)?;
    let blind = c.equal(top, f64::NEG_INFINITY)?;
    let weights = c.op(Softmax { log: false }, &[c.select(blind, 0.0, scores)?])?;
    like_input(c, c.select(blind, 0.0, c.op(MatMul::default(), &[weights, shared(2)?])?)?)
}

fn rotate(c: &Call) -> Result<Value> {
    let x = by_head(c, 0, "num_heads")?;
    let [batch, heads, positions, width] = c.exactly(x)?;
    let width = c.pin(width);
    let half = Some(counts(&[c.int("rotary_embedding_dim", 0)])?[0]).filter(|&turned| turned > 0).unwrap_or(width) / 2;
    let angle = |index| {
        let table = c.optional(3).map_or(c.input(index), |ids| c.gather(c.input(index)?, 0, ids))?;
        let [rows, positions, half] = c.exactly(table)?;
        c.reshape(table, &[rows, ONE, positions, half])
    };
    let (cos, sin, interleaved) = (angle(1)?, angle(2)?, c.flag("interleaved", false));
    let part = |second: usize| {
        c.op(
            if interleaved {
                Slice { axis: 3, start: second.into(), len: half.into(), step: 2 }
            } else {
                Slice::run(3, second * half, half)
            },
            &[x],
        )
    };
    let (real, imaginary) = (part(0)?, part(1)?);
    let turned = [c.sub(c.mul(real, cos)?, c.mul(imaginary, sin)?)?, c.add(c.mul(real, sin)?, c.mul(imaginary, cos)?)?];
    let paired = |x| {
        c.reshape(
            x,
            &if interleaved {
                [batch, heads, positions, half.into(), ONE]
            } else {
                [batch, heads, positions, ONE, half.into()]
            },
        )
    };
    let joined = c.op(Concat { axis: 3 + usize::from(interleaved) }, &[paired(turned[0])?, paired(turned[1])?])?;
    let rest = c.narrow(x, 3, 2 * half, width.saturating_sub(2 * half))?;
    like_input(c, c.op(Concat { axis: 3 }, &[c.reshape(joined, &[batch, heads, positions, (2 * half).into()])?, rest])?)
}
