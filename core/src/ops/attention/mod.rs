//! Scaled dot-product attention as one op, whose memory is linear in the length.
//!
//! Which keys a query sees is said by *conditions*. In each, every key has a mark and every query a bound, and a query
//! sees the keys whose marks are at most its bound in all of them. Causality is one, with positions for both; a sliding
//! window is another; row boundaries are two; padding is one. So a kernel can tell from two ranges that a whole tile is
//! hidden, whatever made the mask.

mod front;
mod spans;

pub use front::{AttentionInputs, Condition, PlainAttention};
pub use spans::SpanAttention;

use super::sharding::einsum;
use super::{
    Backward, Binary, Compare, Gradients, Index, MatMul, Op, Reduction, Select, Slice, Softmax, Transpose, expect,
    same_float,
};
use crate::ir::{Builder, Dim, Shape, Type, Value};
use crate::{DType, Result, bail, ensure};

const ONE: Dim = Dim::Fixed(1);

/// What becomes of the score of a key that a query does not see.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Hiding {
    /// Minus infinity, or at most [`Self::HIGHEST`]. It only shows in a row that sees nothing: that gives zeros under
    /// minus infinity, and else what the masked softmax gives, which is mostly the mean of all values.
    pub score: f64,
    /// Whether it takes the score's place. If not, it is added to it.
    pub replaces: bool,
}

impl Hiding {
    /// Beside a key that is seen, a score that is this much lower has no weight.
    pub const HIGHEST: f64 = -1e4;
    /// A row that sees nothing gives zeros.
    pub const FULLY: Self = Self { score: f64::NEG_INFINITY, replaces: true };
}

/// Takes queries, keys and values as `[batch, positions, heads, features]`. Several heads of queries may share one of
/// keys and values. [`Slots`] has the other inputs, whose first two axes are the batch and the heads, or 1.
///
/// It also gives, as `[batch, heads, queries, 2]`, each row's largest score and the inverse of its sum of exponentials.
/// Their log-sum-exp would not do: beside a finite mask, it has no bits left for the sum.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Attention {
    /// The factor of the dot products.
    pub scale: f64,
    /// Whether something is added to the scores.
    pub has_bias: bool,
    /// If it has conditions, what they do.
    pub hiding: Option<Hiding>,
    /// Whether those compare positions, and so hide half of the scores or more. Only estimates use it.
    pub is_causal: bool,
    /// The chance that a weight is zeroed.
    pub dropout: f64,
}

/// Where the optional inputs are.
#[derive(Clone, Copy, Debug)]
pub struct Slots {
    /// `[batch, heads, queries, keys]`. Each of these may be 1.
    pub bias: Option<usize>,
    /// The queries' bounds, `i64[batch, heads, conditions, queries]`. The keys' marks follow, likewise.
    pub bounds: Option<usize>,
    /// Two uniform `f32` draws for each head of each sample, from which its dropout follows.
    pub seeds: Option<usize>,
    /// The number of inputs.
    pub count: usize,
}

impl Attention {
    /// The most features of a head that kernels take.
    pub const MAX_WIDTH: usize = 256;

    /// One in which each query sees all keys.
    pub fn new(scale: f64) -> Self {
        Self { scale, has_bias: false, hiding: None, is_causal: false, dropout: 0.0 }
    }

    /// Where its optional inputs are.
    pub fn slots(&self) -> Slots {
        let mut count = 3;
        let mut take = |is_there: bool, inputs: usize| {
            let first = is_there.then_some(count);
            count += if is_there { inputs } else { 0 };
            first
        };
        let bias = take(self.has_bias, 1);
        let bounds = take(self.hiding.is_some(), 2);
        let seeds = take(self.dropout > 0.0, 1);
        Slots { bias, bounds, seeds, count }
    }

    /// Those of one product of queries by keys, and of one of weights by values.
    fn product_flops(&self, inputs: &[&Type]) -> [u64; 2] {
        let [query, key, value] = [0, 1, 2].map(|index| inputs[index].shape.sizes());
        let scores = query[..3].iter().fold(key[1] as u64, |scores, &size| scores.saturating_mul(size as u64));
        let seen = if self.is_causal { scores / 2 } else { scores };
        [key[3], value[3]].map(|width| seen.saturating_mul(2 * width as u64))
    }
}

fn four_axes(what: &str, ty: &Type) -> Result<[Dim; 4]> {
    let Ok(dims) = ty.shape[..].try_into() else { bail!(Invalid, "{what} must have four axes, not {ty}") };
    Ok(dims)
}

/// Checks an input that may be the same along some of the axes of `shape`.
fn expect_repeatable(what: &str, actual: &Type, dtype: DType, shape: [Dim; 4]) -> Result<()> {
    let own = four_axes(what, actual)?;
    let repeated: Shape = own.iter().zip(shape).map(|(&own, whole)| if own == ONE { own } else { whole }).collect();
    expect(what, actual, &Type::new(dtype, repeated))
}

impl Op for Attention {
    fn name(&self) -> &str {
        "attention"
    }

    fn infer(&self, inputs: &[&Type]) -> Result<Vec<Type>> {
        let slots = self.slots();
        ensure!(inputs.len() == slots.count, Invalid, "it takes {} inputs, not {}", slots.count, inputs.len());
        let dtype = same_float(&inputs[..3])?;
        let [batch, queries, heads, width] = four_axes("the queries", inputs[0])?;
        let [_, keys, key_heads, value_width] = four_axes("the values", inputs[2])?;
        expect("the keys", inputs[1], &Type::new(dtype, &[batch, keys, key_heads, width][..]))?;
        expect("the values", inputs[2], &Type::new(dtype, &[batch, keys, key_heads, value_width][..]))?;
        ensure!(heads.over(key_heads).is_some(), Invalid, "{heads} heads of queries do not share {key_heads} of keys");
        if let Some(bias) = slots.bias {
            expect_repeatable("the bias", inputs[bias], dtype, [batch, heads, queries, keys])?;
        }
        if let Some(first) = slots.bounds {
            let [own_batch, own_heads, conditions, _] = four_axes("the bounds", inputs[first])?;
            expect_repeatable("the bounds", inputs[first], DType::I64, [batch, heads, conditions, queries])?;
            let of = |positions| Type::new(DType::I64, &[own_batch, own_heads, conditions, positions][..]);
            expect("the bounds", inputs[first], &of(queries))?;
            expect("the marks", inputs[first + 1], &of(keys))?;
        }
        if let Some(seeds) = slots.seeds {
            expect("the seeds", inputs[seeds], &Type::new(DType::F32, &[batch, heads, 2.into()][..]))?;
        }
        let wide = if dtype == DType::F64 { dtype } else { DType::F32 };
        Ok(vec![
            Type::new(dtype, &[batch, queries, heads, value_width][..]),
            Type::new(wide, &[batch, heads, queries, 2.into()][..]),
        ])
    }

    fn indices(&self, inputs: &[&Type], _: &[&Type]) -> Option<Vec<Index>> {
        let [batch, heads, other] = [0, 1, 2];
        let operand = vec![batch, other, heads];
        let mut labels = vec![vec![batch, heads]; inputs.len()];
        labels[..3].fill(operand.clone());
        let mut indices = einsum(inputs, &labels, &[operand, vec![batch, heads]], &[other]);

        // Heads of queries stay with the keys that they share.
        let key_heads = inputs[1].shape[2];
        for index in &mut indices {
            if key_heads != ONE && index.inputs[0].is_some_and(|along| along.axis == 2) {
                index.size = key_heads;
            }
        }
        Some(indices)
    }

    fn gradient(&self, b: &mut Builder, at: &Backward) -> Result<Gradients> {
        let bias = self.slots().bias.filter(|&bias| at.wanted[bias]);
        let op = AttentionGrad { attention: *self, to_scores: bias.is_some() };
        let mut gradients = b.apply_all(op, &[at.inputs, at.outputs, &[at.gradient()?]].concat())?;
        if let Some(bias) = bias {
            gradients[3] = b.sum_like(gradients[3], at.inputs[bias])?;
        }
        Ok(gradients.into_iter().map(Some).collect())
    }

    fn is_large(&self) -> bool {
        true
    }

    fn expand(&self, b: &mut Builder, inputs: &[Value]) -> Result<Option<Vec<Value>>> {
        ensure!(self.dropout == 0.0, Invalid, "attention with dropout cannot be spelled out");
        let slots = self.slots();
        let types = self.infer(&Vec::from_iter(inputs.iter().map(|&input| b.ty(input))))?;
        let heads = b.shape(inputs[0])[2];
        let [query, key, value] = [0, 1, 2].map(|index| by_head(b, inputs[index], heads));
        let products = b.apply(MatMul { transpose_left: false, transpose_right: true }, &[query?, key?])?;
        let mut scores = b.with_number(products, Binary::Mul, self.scale)?;
        if let Some(bias) = slots.bias {
            scores = b.apply(Binary::Add, &[scores, inputs[bias]])?;
        }
        if let Some((first, hiding)) = slots.bounds.zip(self.hiding) {
            scores = hide(b, scores, [inputs[first], inputs[first + 1]], hiding)?;
        }
        let zero = b.scalar(b.dtype(scores), 0.0);
        let top = b.reduce(Reduction::Max, scores, &[3], true)?;
        let sees_nothing = b.with_number(top, Compare::Equal, f64::NEG_INFINITY)?;
        let finite = b.apply(Select, &[sees_nothing, zero, scores])?;
        let weights = b.apply(Softmax { log: false }, &[finite])?;
        let attended = b.apply(MatMul::default(), &[weights, value?])?;
        let attended = b.apply(Select, &[sees_nothing, zero, attended])?;
        // Only the gradient of the whole op reads the rows' statistics.
        let statistics = b.fill(types[1].dtype, &types[1].shape, 0.0)?;
        Ok(Some(vec![b.apply(swap_positions_and_heads(), &[attended])?, statistics]))
    }

    fn flops(&self, inputs: &[&Type], _: &[&Type]) -> u64 {
        let [by_keys, by_values] = self.product_flops(inputs);
        by_keys.saturating_add(by_values)
    }
}

fn swap_positions_and_heads() -> Transpose {
    Transpose { axes: vec![0, 2, 1, 3] }
}

/// An operand as `[batch, heads, positions, features]`, with each of its own heads repeated for those that share it.
fn by_head(b: &mut Builder, x: Value, heads: Dim) -> Result<Value> {
    let [batch, positions, own, width] = four_axes("an operand", b.ty(x))?;
    let turned = b.apply(swap_positions_and_heads(), &[x])?;
    let apart = b.reshape(turned, &[batch, own, ONE, positions, width])?;
    let sharing = heads.over(own).expect("the shape rule has checked it");
    let repeated = b.broadcast(apart, &[batch, own, sharing, positions, width])?;
    b.reshape(repeated, &[batch, heads, positions, width])
}

fn hide(b: &mut Builder, scores: Value, [bounds, marks]: [Value; 2], hiding: Hiding) -> Result<Value> {
    let mut seen = b.scalar(DType::Bool, 1.0);
    for condition in 0..b.shape(bounds)[2].size() {
        let [bounds, marks] = [bounds, marks].map(|all| b.apply(Slice::run(2, condition, 1), &[all]));
        let column = b.apply(Transpose { axes: vec![0, 1, 3, 2] }, &[bounds?])?;
        let holds = b.apply(Compare::LessEqual, &[marks?, column])?;
        seen = b.apply(Binary::Min, &[seen, holds])?;
    }
    let mut hidden = b.scalar(b.dtype(scores), hiding.score);
    if !hiding.replaces {
        hidden = b.apply(Binary::Add, &[scores, hidden])?;
    }
    b.apply(Select, &[seen, scores, hidden])
}

/// The gradients of the queries, keys and values. It takes the inputs and outputs of the forward op, and the gradient
/// of its result, and computes the scores again.
#[derive(Clone, Copy, Debug)]
pub struct AttentionGrad {
    /// The forward op.
    pub attention: Attention,
    /// Whether it also gives the gradient of all scores, for a bias that learns.
    pub to_scores: bool,
}

impl Op for AttentionGrad {
    fn name(&self) -> &str {
        "attention_grad"
    }

    fn infer(&self, inputs: &[&Type]) -> Result<Vec<Type>> {
        let Some((forward, [result, statistics, gradient])) = inputs.split_last_chunk() else {
            bail!(Invalid, "it takes the inputs and outputs of attention, and a gradient")
        };
        let outputs = self.attention.infer(forward)?;
        expect("the result", result, &outputs[0])?;
        expect("the statistics", statistics, &outputs[1])?;
        expect("the gradient", gradient, &outputs[0])?;
        let mut gradients = Vec::from_iter(forward[..3].iter().map(|&ty| ty.clone()));
        if self.to_scores {
            gradients.push(Type::new(result.dtype, statistics.shape.with(3, forward[1].shape[1])));
        }
        Ok(gradients)
    }

    fn flops(&self, inputs: &[&Type], _: &[&Type]) -> u64 {
        let [by_keys, by_values] = self.attention.product_flops(inputs);
        by_keys.saturating_mul(3).saturating_add(by_values.saturating_mul(2))
    }
}
