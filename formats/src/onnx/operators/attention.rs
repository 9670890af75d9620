//! Attention as one node, without a cache of earlier keys, and its rotary positions.

use polyreme_core::ir::{Dim, Shape, Value};
use polyreme_core::ops::{Attention, AttentionInputs, Concat, Hiding, MatMul, Rotary, Slice, Unary};
use polyreme_core::{DType, Result, ensure};

use super::{Call, Operator, one};
use crate::onnx::call::{ONE, counts, size};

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

/// A mask that is shorter than the keys hides the rest of them.
fn over_all_keys(c: &Call, bias: Value, keys: Dim) -> Result<Value> {
    let mut sizes = c.shape(bias).to_vec();
    let Some(covered) = sizes.pop().filter(|&covered| !c.is_at_most(size(keys), size(covered))) else {
        return Ok(bias);
    };
    let axis = sizes.len();
    sizes.push(c.dims(&[size(keys) - size(covered)])?[0]);
    let dtype = c.dtype(bias);
    let hidden = c.b().fill(dtype, &sizes, f64::NEG_INFINITY)?;
    c.op(Concat { axis }, &[bias, hidden])
}

fn attention(c: &Call) -> Result<Value> {
    let query = by_head(c, 0, "q_num_heads")?;
    let key = by_head(c, 1, "kv_num_heads")?;
    let value = c.cast(by_head(c, 2, "kv_num_heads")?, c.dtype(query))?;
    let [batch, heads, queries, width] = c.exactly(query)?;
    let [_, key_heads, keys, _] = c.exactly(key)?;
    ensure!(heads.over(key_heads).is_some(), Data, "{heads} heads of queries do not share {key_heads} of keys");
    let scale = c.float("scale", 1.0 / (c.pin(width) as f32).sqrt());
    let is_causal = c.flag("is_causal", false);

    let mut op = Attention { hiding: Some(Hiding::FULLY), is_causal, ..Attention::new(scale) };
    let mut inputs = AttentionInputs::new([query, key, value]);
    if is_causal {
        inputs.conditions.push(c.b().causality(queries, keys)?);
    }
    if let Some(mask) = c.optional(3) {
        let dtype = c.dtype(query);
        let zero = c.b().scalar(dtype, 0.0);
        let bias = if c.dtype(mask) == DType::Bool { c.select(mask, zero, f64::NEG_INFINITY)? } else { mask };
        let bias = if c.opset >= 24 { over_all_keys(c, bias, keys)? } else { bias };
        let scores = [batch, heads, queries, keys];
        let fits = Shape::broadcast(&c.shape(bias), &scores).is_ok_and(|both| *both == scores);
        ensure!(
            fits,
            Data,
            "its mask, of shape {:?}, does not fit scores of {:?}",
            c.shape(bias),
            Shape::from(&scores[..])
        );
        inputs.bias = Some(c.cast(bias, c.dtype(query))?);
    }
    if let cap @ 1e-30.. = c.float("softcap", 0.0) {
        // The op has no cap, so the capped scores are all of its bias.
        let own = c.pin(key_heads);
        let all = c.pin(heads);
        let repeated = c.gather(key, 1, c.table(all, |head| (head / (all / own)) as i64)?)?;
        let products = c.op(MatMul { transpose_left: false, transpose_right: true }, &[query, repeated])?;
        let capped = c.mul(c.op(Unary::Tanh, &[c.mul(products, scale / cap)?])?, cap)?;
        inputs.bias = Some(inputs.bias.map_or(Ok(capped), |mask| c.add(capped, mask))?);
        op.scale = 0.0;
    }
    let attended = c.b().attention(op, &[batch, heads], &inputs)?;
    like_input(c, attended)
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
    let cos = angle(1)?;
    let sin = angle(2)?;
    let interleaved = c.flag("interleaved", false);
    if !interleaved && 2 * half == width {
        let [cos, sin] = [cos, sin].map(|table| c.op(Concat { axis: 3 }, &[table, table]));
        return like_input(c, c.op(Rotary { transposed: false }, &[x, cos?, sin?])?);
    }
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
    let real = part(0)?;
    let imaginary = part(1)?;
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
