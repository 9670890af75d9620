//! Operators on each element by itself.

use polyreme_core::compiler::BATCH;
use polyreme_core::ir::{Size, Value};
use polyreme_core::ops::{Binary, Compare, Concat, Dropout, Op, Unary};
use polyreme_core::{DType, Result, bf16};

use super::{Call, Operator, one, several};
use crate::onnx::call::{ONE, Term};
use crate::onnx::import::Mode;
use crate::onnx::sizes::is_list;
use crate::onnx::tensor::narrow;

/// An operator that is one core op.
macro_rules! direct {
    ($name:literal, $op:expr) => {
        one($name, "", |c| c.op($op, &c.inputs(0)?))
    };
}

pub(super) const ALL: &[Operator] = &[
    direct!("Abs", Unary::Abs),
    direct!("Neg", Unary::Neg),
    direct!("Relu", Unary::Relu),
    direct!("Sqrt", Unary::Sqrt),
    direct!("Exp", Unary::Exp),
    direct!("Log", Unary::Log),
    direct!("Sin", Unary::Sin),
    direct!("Cos", Unary::Cos),
    direct!("Tanh", Unary::Tanh),
    one("Erf", "", |c| in_floats(c, |x| c.op(Unary::Erf, &[x]))),
    direct!("Sigmoid", Unary::Sigmoid),
    direct!("Softplus", Unary::Softplus),
    direct!("Sign", Unary::Sign).differentiable(0),
    direct!("Floor", Unary::Floor).differentiable(0),
    direct!("Ceil", Unary::Ceil).differentiable(0),
    direct!("Round", Unary::Round).differentiable(0),
    direct!("Add", Binary::Add),
    direct!("Sub", Binary::Sub),
    direct!("Mul", Binary::Mul),
    direct!("Div", Binary::Div),
    direct!("And", Binary::Min).differentiable(0),
    direct!("Or", Binary::Max).differentiable(0),
    direct!("Xor", Compare::NotEqual).differentiable(0),
    direct!("Equal", Compare::Equal).differentiable(0),
    direct!("Less", Compare::Less).differentiable(0),
    direct!("LessOrEqual", Compare::LessEqual).differentiable(0),
    one("Greater", "", |c| c.less(c.input(1)?, c.x()?)).differentiable(0),
    one("GreaterOrEqual", "", |c| c.op(Compare::LessEqual, &[c.input(1)?, c.x()?])).differentiable(0),
    one("Not", "", |c| c.not(c.x()?)).differentiable(0),
    one("IsNaN", "", |c| c.op(Compare::NotEqual, &[c.x()?; 2])).differentiable(0),
    one("IsInf", "detect_negative detect_positive", is_infinite).differentiable(0),
    one("Where", "", |c| c.select(c.x()?, c.input(1)?, c.input(2)?)),
    one("Sum", "", |c| fold(c, Binary::Add)),
    one("Max", "", |c| fold(c, Binary::Max)),
    one("Min", "", |c| fold(c, Binary::Min)),
    one("Mean", "", |c| c.div(fold(c, Binary::Add)?, c.node.inputs.len() as f64)),
    one("Pow", "", pow),
    one("Mod", "fmod", modulo),
    one("Reciprocal", "", |c| c.div(1.0, c.x()?)),
    one("Tan", "", |c| c.div(c.op(Unary::Sin, &[c.x()?])?, c.op(Unary::Cos, &[c.x()?])?)),
    one("Identity", "", |c| c.x()),
    one("Cast", "to=1|2|3|4|5|6|7|9|10|11|12|13|16 saturate round_mode", cast).since(6),
    one("CastLike", "saturate round_mode", cast_like).differentiable(1),
    one("Clip", "min max", clip).differentiable(1),
    one("Gelu", "approximate=none|tanh", |c| {
        c.op(if c.text("approximate", "") == "tanh" { Unary::GeluTanh } else { Unary::Gelu }, &[c.x()?])
    }),
    one("LeakyRelu", "alpha", |c| leak(c, c.x()?, c.float("alpha", 0.01).into())),
    one("PRelu", "", |c| leak(c, c.x()?, c.input(1)?.into())).weights(&[1]).since(7),
    one("Elu", "alpha", |c| elu(c, c.x()?, c.float("alpha", 1.0))),
    one("Selu", "alpha gamma", |c| c.mul(elu(c, c.x()?, c.float("alpha", 1.673_263_2))?, c.float("gamma", 1.050_701))),
    one("Celu", "alpha", celu),
    one("HardSigmoid", "alpha beta", |c| hard_sigmoid(c, c.x()?, c.float("alpha", 0.2), c.float("beta", 0.5))),
    one("HardSwish", "", |c| c.mul(c.x()?, hard_sigmoid(c, c.x()?, 1.0 / 6.0, 0.5)?)),
    one("Swish", "alpha", |c| c.mul(c.x()?, c.op(Unary::Sigmoid, &[c.scale(c.x()?, c.float("alpha", 1.0))?])?)),
    one("Mish", "", |c| c.mul(c.x()?, c.op(Unary::Tanh, &[c.op(Unary::Softplus, &[c.x()?])?])?)),
    one("Softsign", "", |c| softsign(c, c.x()?)),
    several("Dropout", "ratio seed", dropout).differentiable(1).since(7),
];

fn cast(c: &Call) -> Result<Value> {
    let x = counting_all_shards(c, c.element_type("to", DType::F32)?)?;
    narrow::cast(c, x, c.int("to", 0))
}

fn cast_like(c: &Call) -> Result<Value> {
    let dtype = c.dtype(c.input(1)?);
    narrow::convert(c, counting_all_shards(c, dtype)?, dtype)
}

/// The input of a cast. A number of rows that becomes a float is that of the whole batch, as the sums are that it divides.
fn counting_all_shards(c: &Call, to: DType) -> Result<Value> {
    let x = c.x()?;
    let Some(rebatch) = c.importer.rebatch.filter(|_| to.is_float() && is_list(&c.b(), x)) else { return Ok(x) };
    if rebatch.is_survey
        && let Some(known) = c.importer.follow_list(&c.b(), x)?
    {
        rebatch.note_counts(c.node.output(0), known.sizes());
    }

    let Some(shard) = c.b().position.shard else { return Ok(x) };
    let Some(sizes) = rebatch.counts(c.node.output(0)) else { return Ok(x) };
    let mut entries = Vec::new();
    for size in sizes {
        let whole =
            size.substitute(|name| if name == BATCH { Size::Number(shard.of as i64) } else { Size::free(name) });
        let whole = c.b().axes().resolve(whole);
        let entry = c.b().size(DType::I64, whole)?;
        entries.push(c.reshape(entry, &[ONE])?);
    }
    c.reshape(c.op(Concat { axis: 0 }, &entries)?, &c.shape(x))
}

fn fold(c: &Call, op: impl Op + Copy) -> Result<Value> {
    c.inputs(1)?.into_iter().try_fold(c.x()?, |total, x| c.op(op, &[total, x]))
}

/// A function that needs floats, of the first input. For integers, its result is cut to a whole number.
pub(super) fn in_floats(c: &Call, function: impl FnOnce(Value) -> Result<Value>) -> Result<Value> {
    let dtype = c.dtype(c.x()?);
    let x = if dtype.is_float() { c.x()? } else { c.cast(c.x()?, DType::F64)? };
    c.cast(function(x)?, dtype)
}

fn is_infinite(c: &Call) -> Result<Value> {
    // Nothing equals NaN.
    let side = |name, infinity| c.equal(c.x()?, if c.flag(name, true) { infinity } else { f64::NAN });
    c.or(side("detect_negative", f64::NEG_INFINITY)?, side("detect_positive", f64::INFINITY)?)
}

fn pow(c: &Call) -> Result<Value> {
    let x = c.x()?;
    let exponent = c.input(1)?;
    match c.constant_number(exponent)?.filter(|_| c.rank(exponent) <= c.rank(x)) {
        Some(2.0) => c.mul(x, x),
        Some(3.0) => c.mul(c.mul(x, x)?, x),
        _ => {
            let common = if c.dtype(exponent).is_float() && !c.dtype(x).is_float() { DType::F64 } else { c.dtype(x) };
            c.cast(c.op(Binary::Pow, &[c.cast(x, common)?, c.cast(exponent, common)?])?, c.dtype(x))
        }
    }
}

fn modulo(c: &Call) -> Result<Value> {
    let divisor = c.input(1)?;
    let remainder = c.op(Binary::Rem, &[c.x()?, divisor])?;
    if c.flag("fmod", false) {
        return Ok(remainder);
    }
    let opposed = |negative, positive| c.and(c.less(negative, 0.0)?, c.less(0.0, positive)?);
    c.select(c.or(opposed(remainder, divisor)?, opposed(divisor, remainder)?)?, c.add(remainder, divisor)?, remainder)
}

/// As in PyTorch, an element on a bound keeps its gradient, and NaN stays.
pub(super) fn clamp(c: &Call, x: Value, low: Option<Term>, high: Option<Term>) -> Result<Value> {
    let x = low.map_or(Ok(x), |low| c.select(c.less(x, low)?, low, x))?;
    high.map_or(Ok(x), |high| c.select(c.less(high, x)?, high, x))
}

/// Whether a clip is from 0 to 6. That is how `ReLU6` is exported, which passes no gradient on its bounds.
fn is_relu6(c: &Call) -> Result<bool> {
    let bound = |name, index| match c.optional(index) {
        Some(value) => c.constant_number(value),
        None => Ok(Some(c.float(name, f32::NAN))),
    };
    Ok(c.dtype(c.x()?).is_float() && bound("min", 1)? == Some(0.0) && bound("max", 2)? == Some(6.0))
}

fn clip(c: &Call) -> Result<Value> {
    if is_relu6(c)? {
        return c.op(Unary::Relu6, &[c.x()?]);
    }
    let bound =
        |name, index| c.optional(index).map(Term::Value).or(c.node.attribute(name).map(|_| c.float(name, 0.0).into()));
    // A missing bound is the largest finite number. That only changes infinities, which PyTorch's clamp keeps, and so
    // does training.
    let largest = match c.dtype(c.x()?) {
        _ if !matches!(c.importer.mode, Mode::AsWritten) => None,
        DType::F64 if c.opset >= 11 => Some(f64::MAX),
        DType::F64 | DType::F32 => Some(f32::MAX.into()),
        DType::Bf16 => Some(bf16::MAX.into()),
        _ => None,
    };
    let low = bound("min", 1).or(largest.map(|largest| Term::Number(-largest)));
    let high = bound("max", 2).or(largest.map(Term::Number));
    clamp(c, c.x()?, low, high)
}

pub(super) fn hard_sigmoid(c: &Call, x: Value, slope: f64, offset: f64) -> Result<Value> {
    clamp(c, c.add(c.mul(x, slope)?, offset)?, Some(0.0.into()), Some(1.0.into()))
}

pub(super) fn leak(c: &Call, x: Value, slope: Term) -> Result<Value> {
    c.select(c.less(0.0, x)?, x, c.mul(x, slope)?)
}

pub(super) fn softsign(c: &Call, x: Value) -> Result<Value> {
    c.div(x, c.add(c.op(Unary::Abs, &[x])?, 1.0)?)
}

pub(super) fn elu(c: &Call, x: Value, alpha: f64) -> Result<Value> {
    // The exponential never sees a large input, whose infinity would turn the gradient into NaN.
    let positive = c.less(0.0, x)?;
    let curve = c.sub(c.op(Unary::Exp, &[c.select(positive, 0.0, x)?])?, 1.0)?;
    c.select(positive, x, c.scale(curve, alpha)?)
}

fn celu(c: &Call) -> Result<Value> {
    let x = c.x()?;
    let alpha = c.float("alpha", 1.0);
    let positive = c.less(0.0, x)?;
    let curve = c.sub(c.op(Unary::Exp, &[c.div(c.select(positive, 0.0, x)?, alpha)?])?, 1.0)?;
    c.select(positive, x, c.scale(curve, alpha)?)
}

fn dropout(c: &Call) -> Result<Vec<Value>> {
    let x = c.x()?;
    let number = |index| c.optional(index).map(|value| c.known(value)?.item()).transpose();
    let active = match c.importer.mode {
        Mode::AsWritten => number(2)?.is_some_and(|training| training != 0.0),
        Mode::Inference => false,
        Mode::Training(_) => true,
    };
    let rate = if active { number(1)?.unwrap_or(c.float("ratio", 0.5)) } else { 0.0 };
    if rate == 0.0 {
        let sizes = c.shape(x);
        return Ok(vec![x, c.b().fill(DType::Bool, &sizes, 1.0)?]);
    }
    let (key, stream) = c.importer.random();
    let batch_axis = c.batch_axis(x);
    c.b().apply_all(Dropout { rate, stream, batch_axis }, &[x, key])
}
