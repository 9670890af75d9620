//! The operators of the domain `ai.onnx.ml` that stand around scikit-learn's neural networks.

use polyreme_core::ir::{Dim, Value};
use polyreme_core::ops::{Reduction, Unary};
use polyreme_core::{DType, Result, ensure};

use super::{Call, Operator, one};
use crate::onnx::call::{ONE, position};

pub(super) const DOMAIN: &str = "ai.onnx.ml";

pub(super) const ALL: &[Operator] = &[
    // The maps from classes to probabilities stay a matrix, with a column for each class.
    one("ZipMap", "classlabels_int64s classlabels_strings", |c| c.x()),
    one("ArrayFeatureExtractor", "", extract).differentiable(1),
    one("Scaler", "offset scale", scale),
    one("Normalizer", "norm=MAX|L1|L2", normalize),
    one("Binarizer", "threshold", binarize).differentiable(0),
    one("Imputer", "imputed_value_floats replaced_value_float", impute),
];

/// An attribute with a number for each column, or one for all.
fn per_column(c: &Call, name: &str, dtype: DType) -> Result<Value> {
    let numbers = c.node.attribute(name).map_or(&[][..], |attribute| &attribute.floats);
    ensure!(!numbers.is_empty(), Data, "it has no {name}");
    c.cast(c.table(numbers.len(), |column| numbers[column])?, dtype)
}

fn extract(c: &Call) -> Result<Value> {
    let x = c.x()?;
    let columns = c.reshape(c.input(1)?, &[Dim::product(&c.shape(c.input(1)?))])?;
    let picked = c.gather(x, position(-1, c.rank(x))?, columns)?;
    if c.rank(x) == 1 { c.reshape(picked, &[ONE, c.shape(picked)[0]]) } else { Ok(picked) }
}

fn scale(c: &Call) -> Result<Value> {
    let dtype = c.wide_float(c.x()?);
    let centred = c.sub(c.cast(c.x()?, dtype)?, per_column(c, "offset", dtype)?)?;
    c.cast(c.mul(centred, per_column(c, "scale", dtype)?)?, DType::F32)
}

/// A row whose norm is zero stays as it is.
fn normalize(c: &Call) -> Result<Value> {
    let x = c.cast(c.x()?, DType::F32)?;
    let last = position(-1, c.rank(x))?;
    let norm = c.text("norm", "MAX");
    let magnitudes = c.op(Unary::Abs, &[x])?;
    let total = match norm {
        "MAX" => c.b().reduce(Reduction::Max, x, &[last], true)?,
        "L1" => c.b().reduce(Reduction::Sum, magnitudes, &[last], true)?,
        _ => c.b().reduce(Reduction::SumSquares, x, &[last], true)?,
    };
    let total = c.select(c.equal(total, 0.0)?, 1.0, total)?;
    c.div(x, if norm == "L2" { c.op(Unary::Sqrt, &[total])? } else { total })
}

fn binarize(c: &Call) -> Result<Value> {
    let x = c.x()?;
    let is_above = c.less(c.float("threshold", 0.0), c.cast(x, c.wide_float(x))?)?;
    c.cast(is_above, c.dtype(x))
}

fn impute(c: &Call) -> Result<Value> {
    let x = c.x()?;
    let marker = c.float("replaced_value_float", 0.0);
    let is_missing = if marker.is_nan() { c.not(c.equal(x, x)?)? } else { c.equal(x, marker)? };
    c.select(is_missing, per_column(c, "imputed_value_floats", c.dtype(x))?, x)
}
