//! The attention of a decoder: grouped heads, rows that lie end to end, a sliding window, and a cache.

use polyreme_core::ensure;
use polyreme_core::ops::SpanAttention;

use crate::{Array, DType, Result, Tensor};

/// Causal attention in which several heads of queries may share one of keys and values. Its memory is linear in the
/// length, whose axis may be a name, such as `"length"`.
///
/// It is made from the position of each token in its row. Rows may lie end to end: each begins at position 0, and sees
/// no other.
///
/// ```
/// use polyreme::{Array, Tensor, nn::CausalAttention};
///
/// let positions = Tensor::from(Array::new(&[1, 3], &[0i64, 1, 0])?);
/// let alike = Tensor::from(Array::new(&[1, 3, 1, 1], &[0f32; 3])?);
/// let values = Tensor::from(Array::new(&[1, 3, 1, 1], &[2f32, 4.0, 8.0])?);
/// let means = CausalAttention::new(&positions)?.forward(&alike, &alike, &values)?;
/// assert_eq!(means.to_array()?.as_slice::<f32>()?, [2.0, 3.0, 8.0]);
/// # Ok::<(), polyreme::Error>(())
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct CausalAttention {
    /// Where the first and the last key that each query sees are, among the keys.
    first: Tensor,
    last: Tensor,
    dropout: f64,
}

/// 0, 1, .. along the second axis.
fn count_along(positions: &Tensor) -> Result<Tensor> {
    positions.equal(positions)?.cast(DType::I64)?.cumsum(1)? - 1
}

fn check_positions(positions: &Tensor) -> Result<()> {
    let fits = positions.rank() == 2 && positions.dtype() == DType::I64;
    ensure!(fits, Invalid, "positions are i64[batch, length], not {}", positions.ty());
    Ok(())
}

impl CausalAttention {
    /// For `i64[batch, length]` positions, and keys of the same tokens as the queries.
    #[track_caller]
    pub fn new(positions: &Tensor) -> Result<Self> {
        check_positions(positions)?;
        let last = count_along(positions)?;
        Ok(Self { first: (&last - positions)?, last, dropout: 0.0 })
    }

    /// For keys that lie at their positions, as a [`KvCache`] gives them.
    #[track_caller]
    pub fn cached(positions: &Tensor) -> Result<Self> {
        check_positions(positions)?;
        Ok(Self { first: (positions * 0)?, last: positions.clone(), dropout: 0.0 })
    }

    /// The positions of `[batch, length]` tokens of which each row is one text: 0, 1 and so on.
    #[track_caller]
    pub fn positions(tokens: &Tensor) -> Result<Tensor> {
        ensure!(tokens.rank() == 2, Invalid, "tokens are [batch, length], not {}", tokens.ty());
        count_along(tokens)
    }

    /// Lets each query see at most so many keys, its own included.
    #[track_caller]
    pub fn window(self, keys: usize) -> Result<Self> {
        ensure!(keys > 0, Invalid, "a window needs at least one key");
        let oldest = (&self.last - (keys - 1) as f64)?;
        Ok(Self { first: self.first.maximum(oldest)?, ..self })
    }

    /// Sets the chance that a key's weight is zeroed in training mode.
    pub fn dropout(self, rate: f64) -> Self {
        Self { dropout: rate, ..self }
    }

    /// Applies it to `[batch, length, heads, features]`. The heads of the queries are a multiple of the others'.
    #[track_caller]
    pub fn forward(&self, query: &Tensor, key: &Tensor, value: &Tensor) -> Result<Tensor> {
        let mut op = SpanAttention { scale: 1.0 / (query.size(-1)? as f64).sqrt(), dropout: 0.0, stream: 0 };
        let mut operands = vec![key.clone(), value.clone(), self.first.clone(), self.last.clone()];
        if self.dropout != 0.0 && query.graph().is_training() {
            let (random_key, stream) = query.graph().random(1)?;
            op = SpanAttention { dropout: self.dropout, stream, ..op };
            operands.push(random_key);
        }
        query.apply(op, &Vec::from_iter(&operands))
    }
}

/// Keeps the keys and values of one text from run to run, in variables of the graph, so that each run needs only the new
/// tokens.
#[derive(Clone, Debug)]
pub struct KvCache {
    capacity: usize,
    /// For each slot, which of the new tokens it takes, and whether it takes any.
    source: Tensor,
    is_written: Tensor,
}

impl KvCache {
    /// For the consecutive `i64[1, length]` positions of the new tokens, which are below `capacity`.
    #[track_caller]
    pub fn new(positions: &Tensor, capacity: usize) -> Result<Self> {
        check_positions(positions)?;
        ensure!(positions.size(0)? == 1, Invalid, "a cache holds one text, but the positions are {}", positions.ty());
        let slots = Tensor::from(Array::new(&[capacity], &Vec::from_iter(0..capacity as i64))?);
        let first = positions.min(&[0, 1])?;
        let nearest = slots.maximum(&first)?.minimum(positions.max(&[0, 1])?)?;
        let is_written = nearest.equal(&slots)?.unsqueeze(1)?.unsqueeze(2)?;
        Ok(Self { capacity, source: (nearest - first)?, is_written })
    }

    /// Writes `[1, length, heads, features]` into the variable of this name, and gives all its `capacity` positions.
    #[track_caller]
    pub fn extend(&self, name: &str, new: &Tensor) -> Result<Tensor> {
        let blank = Array::zeros(new.dtype(), &[1, self.capacity, new.size(2)?, new.size(3)?])?;
        let kept = new.graph().variable(name, blank)?;
        let all = self.is_written.where_cond(&new.take(1, &self.source)?, kept.load()?)?;
        kept.store(&all)?;
        Ok(all)
    }
}
