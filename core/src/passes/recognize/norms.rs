//! Layer norm and RMS norm.

use rustc_hash::FxHashMap;

use super::{Uses, either_order};
use crate::Result;
use crate::ir::{Builder, Value};
use crate::ops::{Binary, LayerNorm, Reduce, Reduction, RmsNorm, Unary};

/// The inputs of a norm that are its scale and its shift.
const SCALE: usize = 1;
const SHIFT: usize = 2;

/// The norms that have been found. Each starts with a neutral scale and shift, and takes in those that follow it.
#[derive(Default)]
pub(super) struct Norms {
    /// For the result of each, the last of its inputs that it has taken in.
    taken: FxHashMap<Value, usize>,
}

impl Norms {
    /// The norm that `op` ends, or that it scales or shifts.
    pub fn find(&mut self, b: &mut Builder, uses: &Uses, op: Binary, operands: [Value; 2]) -> Result<Option<Value>> {
        if let Some(norm) = self.take_in(b, uses, op, operands)? {
            return Ok(Some(norm));
        }
        let Some((x, variance)) = divided_by_root(b, op, operands) else { return Ok(None) };
        let norm = standardized(b, x, variance)?;
        self.taken.extend(norm.map(|norm| (norm, 0)));
        Ok(norm)
    }

    fn take_in(&mut self, b: &mut Builder, uses: &Uses, op: Binary, operands: [Value; 2]) -> Result<Option<Value>> {
        let input = match op {
            Binary::Mul => SCALE,
            Binary::Add => SHIFT,
            _ => return Ok(None),
        };
        for [result, other] in either_order(operands) {
            let is_open = self.taken.get(&result).is_some_and(|&taken| taken < input) && uses.is_single(result);
            let Some(norm) = b.producer(result).filter(|_| is_open) else { continue };
            if norm.inputs.get(input).is_some_and(|&neutral| b.ty(neutral) == b.ty(other)) {
                let operation = norm.operation.clone();
                let mut inputs = norm.inputs.clone();
                inputs[input] = other;
                let result = b.add(operation, &inputs, Vec::new())?[0];
                self.taken.insert(result, input);
                return Ok(Some(result));
            }
        }
        Ok(None)
    }
}

/// `x` and `v`, if the op gives `x / sqrt(v)`.
fn divided_by_root(b: &Builder, op: Binary, operands: [Value; 2]) -> Option<(Value, Value)> {
    let under_root = |root: Value| b.operands(root, Unary::Sqrt).map(|[radicand]| radicand);
    let under_inverse_root = |factor: Value| match (b.operands(factor, Binary::Div), b.operands(factor, Binary::Pow)) {
        (Some([one, root]), _) if b.number(one) == Some(1.0) => under_root(root),
        (_, Some([radicand, exponent])) if b.number(exponent) == Some(-0.5) => Some(radicand),
        _ => None,
    };
    match op {
        Binary::Div => Some((operands[0], under_root(operands[1])?)),
        Binary::Mul => {
            either_order(operands).into_iter().find_map(|[x, factor]| Some((x, under_inverse_root(factor)?)))
        }
        _ => None,
    }
}

/// What `mean` is the mean of, over the last axis.
fn mean_of(b: &Builder, mean: Value) -> Option<Value> {
    let [total, count] = b.operands(mean, Binary::Div)?;
    let (Reduce { reduction, axes, .. }, x) = b.made_by(total)?;
    let over_rows = axes.len() == 1 && axes.end == b.rank(x) && b.rank(mean) == b.rank(x);
    (reduction == Reduction::Sum && over_rows && b.number(count)? == b.shape(x)[axes.start].fixed()? as f64)
        .then_some(x)
}

/// `x / sqrt(mean(x²) + epsilon)` as a norm that neither scales nor shifts. If `x` is centred, it is a layer norm.
fn standardized(b: &mut Builder, x: Value, padded_variance: Value) -> Result<Option<Value>> {
    let split = |[variance, epsilon]: [Value; 2]| {
        Some((b.operands::<_, 2>(mean_of(b, variance)?, Binary::Mul)?, b.number(epsilon)?))
    };
    let terms = b.operands(padded_variance, Binary::Add);
    let Some((factors, epsilon)) = terms.and_then(|terms| either_order(terms).into_iter().find_map(split)) else {
        return Ok(None);
    };
    let uncentred = |centred: Value| {
        b.operands(centred, Binary::Sub).filter(|&[x, mean]| mean_of(b, mean) == Some(x)).map(|[x, _]| x)
    };
    let layer_input = uncentred(x).filter(|&input| factors.map(uncentred) == [Some(input); 2]);
    if layer_input.is_none() && factors != [x; 2] {
        return Ok(None);
    }
    let features = [b.shape(x)[b.rank(x) - 1]];
    let ones = b.fill(b.dtype(x), &features, 1.0)?;
    let Some(input) = layer_input else { return b.apply(RmsNorm { epsilon }, &[x, ones]).map(Some) };
    let zeros = b.fill(b.dtype(x), &features, 0.0)?;
    b.apply(LayerNorm { epsilon }, &[input, ones, zeros]).map(Some)
}
