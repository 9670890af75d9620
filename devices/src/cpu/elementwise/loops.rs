//! Each elementwise op as a loop over dense slices.

use std::f64::consts::{FRAC_1_SQRT_2, FRAC_2_SQRT_PI};

use bytemuck::{Pod, cast_slice, cast_slice_mut};
use half::bf16;
use polyreme_core::ops::{Binary, Compare, Formula, Unary};
use polyreme_core::{DType, Element, with_element};

use super::TILE;
use crate::cpu::Isa;
use crate::cpu::gate::{Gate, relu, relu_grad};
use crate::cpu::isa::{Fma, vectorized};
use crate::cpu::math::{from_bf16, to_bf16};
use crate::cpu::number::{Float, Number};

/// Fills up to a tile of results from as many elements of each operand.
pub(super) type Loop = Box<dyn Fn(&[&[u8]; 4], &mut [u8]) + Send + Sync>;

/// The loop of a formula whose first operand is of type `from`.
pub(super) fn of(isa: Isa, formula: Formula, from: DType, to: DType) -> Option<Loop> {
    match (formula, from) {
        (Formula::Select, _) => Some(match to.size() {
            1 => select::<u8>(isa),
            2 => select::<u16>(isa),
            4 => select::<u32>(isa),
            _ => select::<u64>(isa),
        }),
        (Formula::Cast, _) => convert(isa, from, to),
        (_, DType::Bf16) => of(isa, formula, DType::F32, to).map(|wide| widened(wide, to == DType::Bf16)),
        (_, DType::F32) => number::<f32>(isa, formula).or_else(|| float::<f32>(isa, formula)),
        (_, DType::F64) => number::<f64>(isa, formula).or_else(|| float::<f64>(isa, formula)),
        (_, DType::I32) => number::<i32>(isa, formula),
        (_, DType::I64) => number::<i64>(isa, formula),
        (_, DType::U8 | DType::Bool) => number::<u8>(isa, formula),
        _ => None,
    }
}

/// One loop over `f32` for the first of some links, each of which takes the result of the one before as its first
/// operand, and how many links it is for. These are the runs around norms and residuals, whose links do so little that
/// a loop for each would not keep up with memory.
pub(super) fn of_run(isa: Isa, formulas: &[Formula]) -> Option<(Loop, usize)> {
    use Binary::{Add, Mul, ReluGrad, Sub};
    use Formula::{Binary as Two, Unary as One};
    Some(match formulas {
        [Two(Sub), Two(Mul), Two(Add), One(Unary::Relu), ..] => (joined(isa, |[x, a, b, c]| relu((x - a) * b + c)), 4),
        [Two(Sub), Two(Mul), Two(Add), ..] => (joined(isa, |[x, a, b, c]| (x - a) * b + c), 3),
        [Two(Add), One(Unary::Relu), ..] => (joined(isa, |[a, b]| relu(a + b)), 2),
        [Two(Add), Two(ReluGrad), ..] => (joined(isa, |[a, b, y]| relu_grad(a + b, y)), 2),
        _ => return None,
    })
}

fn joined<const N: usize>(isa: Isa, f: impl Fn([f32; N]) -> f32 + Send + Sync + 'static) -> Loop {
    Box::new(move |inputs, output| {
        vectorized!(isa, f32, {
            let output: &mut [f32] = cast_slice_mut(output);
            let inputs: [&[f32]; N] = std::array::from_fn(|index| &cast_slice(inputs[index])[..output.len()]);
            for (at, y) in output.iter_mut().enumerate() {
                *y = f(std::array::from_fn(|index| inputs[index][at]));
            }
        })
    })
}

/// A loop over `f32`, for operands of `bf16`.
fn widened(wide: Loop, rounds: bool) -> Loop {
    Box::new(move |inputs, output| {
        let [mut a, mut b, mut results] = [[0.0; TILE]; 3];
        let len = inputs[0].len() / 2;
        for (tile, input) in [&mut a, &mut b].into_iter().zip(inputs).filter(|(_, input)| !input.is_empty()) {
            tile.iter_mut().zip(cast_slice(input)).for_each(|(wide, &bits)| *wide = from_bf16(bits));
        }
        let inputs = [cast_slice(&a[..len]), cast_slice(&b[..len]), &[], &[]];
        if !rounds {
            return wide(&inputs, output);
        }
        wide(&inputs, cast_slice_mut(&mut results[..len]));
        cast_slice_mut(output).iter_mut().zip(results).for_each(|(bits, wide)| *bits = to_bf16(wide));
    })
}

/// `V` is the type whose loops are worth vectorising for each instruction set.
fn unary<V: Number, S: Pod, D: Pod>(isa: Isa, f: impl Fn(S, Fma) -> D + Send + Sync + 'static) -> Option<Loop> {
    Some(Box::new(move |inputs, output| {
        vectorized!(isa, V, |fma| {
            for (y, &x) in cast_slice_mut(output).iter_mut().zip(cast_slice(inputs[0])) {
                *y = f(x, fma);
            }
        })
    }))
}

fn binary<T: Number, D: Pod>(isa: Isa, f: impl Fn(T, T) -> D + Send + Sync + 'static) -> Option<Loop> {
    Some(Box::new(move |inputs, output| {
        vectorized!(isa, T, {
            for ((y, &a), &b) in cast_slice_mut(output).iter_mut().zip(cast_slice(inputs[0])).zip(cast_slice(inputs[1]))
            {
                *y = f(a, b);
            }
        })
    }))
}

fn select<W: Pod>(isa: Isa) -> Loop {
    Box::new(move |[conditions, on_true, on_false, _], output| {
        vectorized!(isa, f32, {
            let choices = cast_slice::<u8, W>(on_true).iter().zip(cast_slice(on_false));
            for ((y, &condition), (&a, &b)) in cast_slice_mut(output).iter_mut().zip(*conditions).zip(choices) {
                *y = if condition != 0 { a } else { b };
            }
        })
    })
}

fn cast<S: Element + Pod>(isa: Isa, to: DType) -> Option<Loop> {
    match to {
        DType::Bool => unary::<u8, S, u8>(isa, |x, _| u8::from(x.to_f64() != 0.0)),
        _ => with_element!(to, D => unary::<u8, S, D>(isa, |x, _| D::from_f64(x.to_f64())),
            F32 f32, F64 f64, Bf16 bf16, I32 i32, I64 i64, U8 u8),
    }
}

fn convert(isa: Isa, from: DType, to: DType) -> Option<Loop> {
    match (from, to) {
        _ if from == to => Some(Box::new(|inputs, output| output.copy_from_slice(inputs[0]))),
        (DType::F32, DType::Bf16) => unary::<f32, f32, u16>(isa, |x, _| to_bf16(x)),
        (DType::Bf16, DType::F32) => unary::<f32, u16, f32>(isa, |bits, _| from_bf16(bits)),
        (DType::U8 | DType::Bool, DType::F32) => unary::<f32, u8, f32>(isa, |x, _| x.into()),
        // Between integers the low bits are kept, which a float on the way would lose.
        (DType::I64, DType::I32) => unary::<u8, i64, i32>(isa, |x, _| x as i32),
        (DType::I64, DType::U8) => unary::<u8, i64, u8>(isa, |x, _| x as u8),
        (DType::I32, DType::U8) => unary::<u8, i32, u8>(isa, |x, _| x as u8),
        _ => {
            with_element!(from, S => cast::<S>(isa, to), F32 f32, F64 f64, Bf16 bf16, I32 i32, I64 i64, U8 u8, Bool u8)
        }
    }
}

/// A unary loop whose formula is inlined into it, however long that is.
macro_rules! map {
    ($isa:expr, |$x:ident, $fma:pat_param| $formula:expr) => {
        unary::<T, T, T>(
            $isa,
            #[inline(always)]
            |$x, $fma| $formula,
        )
    };
}

fn number<T: Number>(isa: Isa, formula: Formula) -> Option<Loop> {
    if let Formula::Compare(op) = formula {
        return match op {
            Compare::Equal => binary(isa, |a: T, b| u8::from(a == b)),
            Compare::NotEqual => binary(isa, |a: T, b| u8::from(a != b)),
            Compare::Less => binary(isa, |a: T, b| u8::from(a < b)),
            Compare::LessEqual => binary(isa, |a: T, b| u8::from(a <= b)),
        };
    }
    if let Formula::Binary(op) = formula {
        return match op {
            Binary::Add => binary(isa, T::plus),
            Binary::Sub => binary(isa, T::minus),
            Binary::Mul => binary(isa, T::times),
            Binary::Div => binary(isa, T::over),
            Binary::Rem => binary(isa, T::remainder),
            Binary::Pow => binary(isa, T::power),
            Binary::Max => binary(isa, T::larger),
            Binary::Min => binary(isa, T::smaller),
            Binary::ReluGrad => binary(isa, relu_grad::<T>),
            Binary::SwiGlu | Binary::Relu6Grad => None,
        };
    }
    let Formula::Unary(op) = formula else { return None };
    match op {
        Unary::Neg => map!(isa, |x, _| x.negated()),
        Unary::Abs => map!(isa, |x, _| x.magnitude()),
        Unary::Relu => map!(isa, |x, _| relu(x)),
        Unary::Sign => map!(isa, |x, _| if x > T::ZERO {
            T::ONE
        } else if x < T::ZERO {
            T::ONE.negated()
        } else {
            x
        }),
        _ => None,
    }
}

fn swiglu<T: Float>(isa: Isa) -> Loop {
    Box::new(move |[gates, values, ..], output| {
        vectorized!(isa, T, |fma| {
            let pairs = cast_slice::<u8, T>(gates).iter().zip(cast_slice::<u8, T>(values));
            for (y, (&gate, &value)) in cast_slice_mut(output).iter_mut().zip(pairs) {
                *y = gate * gate.sigmoid(fma) * value;
            }
        })
    })
}

fn float<T: Float>(isa: Isa, formula: Formula) -> Option<Loop> {
    if formula == Formula::Binary(Binary::SwiGlu) {
        return Some(swiglu::<T>(isa));
    }
    if formula == Formula::Binary(Binary::Relu6Grad) {
        return binary(isa, |g: T, y| Gate::RELU6.gradient(g, y));
    }
    let Formula::Unary(op) = formula else { return None };
    match op {
        Unary::Relu6 => map!(isa, |x, _| Gate::RELU6.apply(x)),
        Unary::Floor => map!(isa, |x, _| x.floor()),
        Unary::Ceil => map!(isa, |x, _| x.ceil()),
        Unary::Round => map!(isa, |x, _| x.round()),
        Unary::Sqrt => map!(isa, |x, _| x.sqrt()),
        Unary::Exp => map!(isa, |x, fma| x.exp(fma)),
        Unary::Log => map!(isa, |x, _| x.ln()),
        Unary::Sin => map!(isa, |x, _| x.sin()),
        Unary::Cos => map!(isa, |x, _| x.cos()),
        Unary::Tanh => map!(isa, |x, fma| x.tanh(fma)),
        Unary::Erf => map!(isa, |x, fma| x.erf(fma)),
        Unary::Sigmoid => map!(isa, |x, fma| x.sigmoid(fma)),
        Unary::Softplus => map!(isa, |x, fma| x.larger(T::ZERO) + (-x.magnitude()).exp(fma).ln_1p()),
        Unary::Gelu => map!(isa, |x, fma| x * normal_cdf(x, fma)),
        Unary::GeluSlope => map!(isa, |x, fma| normal_cdf(x, fma) + x * normal_density(x, fma)),
        Unary::Silu => map!(isa, |x, fma| x * x.sigmoid(fma)),
        Unary::SiluSlope => map!(isa, |x, fma| {
            let gate = x.sigmoid(fma);
            gate + x * gate * (T::ONE - gate)
        }),
        Unary::GeluTanh => map!(isa, |x, fma| x * (x * gelu_polynomial(x, 1.0)).sigmoid(fma)),
        Unary::GeluTanhSlope => map!(isa, |x, fma| {
            let gate = (x * gelu_polynomial(x, 1.0)).sigmoid(fma);
            gate + x * gate * (T::ONE - gate) * gelu_polynomial(x, 3.0)
        }),
        Unary::Neg | Unary::Abs | Unary::Sign | Unary::Relu => None,
    }
}

#[inline(always)]
fn normal_cdf<T: Float>(x: T, fma: Fma) -> T {
    T::from_f64(0.5) * (x * T::from_f64(-FRAC_1_SQRT_2)).erfc(fma)
}

#[inline(always)]
fn normal_density<T: Float>(x: T, fma: Fma) -> T {
    T::from_f64(0.5 * FRAC_1_SQRT_2 * FRAC_2_SQRT_PI) * (x * x * T::from_f64(-0.5)).quick_exp(fma)
}

/// The approximate GELU is `x sigmoid(u)` for a cubic `u`. With `cubic` 1 this is `u / x`, and with 3 it is `du/dx`.
#[inline(always)]
fn gelu_polynomial<T: Float>(x: T, cubic: f64) -> T {
    const SCALE: f64 = 2.0 * FRAC_1_SQRT_2 * FRAC_2_SQRT_PI;
    T::from_f64(SCALE) + T::from_f64(SCALE * 0.044715 * cubic) * x * x
}
