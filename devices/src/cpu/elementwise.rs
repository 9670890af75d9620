//! Elementwise kernels. One driver brings the inputs into dense tiles, so that each op is just a loop over slices.

use std::f64::consts::{FRAC_1_SQRT_2, FRAC_2_SQRT_PI};
use std::mem::MaybeUninit;

use bytemuck::{Pod, cast_slice, cast_slice_mut};
use half::bf16;
use polyreme_core::ops::{Binary, Cast, Compare, Select, Unary};
use polyreme_core::{DType, Element, with_element};

use super::isa::vectorized;
use super::number::{Float, Number};
use super::walk::Walk;
use super::{CHUNK, Offer, Request, kernel};

/// The elements of a tile: few enough that all operands stay in the first-level cache.
const TILE: usize = 512;

#[repr(align(64))]
struct Tile(MaybeUninit<[u64; TILE]>);

type Loop = Box<dyn Fn(&[&[u8]; 3], &mut [u8]) + Send + Sync>;

fn drive(request: Request, body: Loop) -> Offer {
    let (sizes, size) = (request.output_sizes(0), request.outputs[0].dtype.size());
    let count = request.outputs[0].elements();
    let walks: Vec<Walk> = request.inputs.iter().map(|input| Walk::broadcast(&input.shape.sizes(), &sizes)).collect();
    // An input that repeats with every tile, such as a bias or a scalar, is gathered once for many.
    let period = walks.iter().map(Walk::period).filter(|&period| period <= TILE).max().unwrap_or(1);
    let tile = TILE / period * period;
    let chunk = CHUNK / tile * tile;
    let sources: Vec<(usize, bool, Walk)> = (request.inputs.iter().zip(walks))
        .map(|(input, walk)| (input.dtype.size(), tile.is_multiple_of(walk.period()), walk))
        .collect();
    kernel(0, move |launch| {
        let output = launch.output::<u8>(0);
        launch.workers.each(count.div_ceil(chunk), |part| {
            let mut tiles = [const { Tile(MaybeUninit::uninit()) }; 3];
            let (first, end) = (part * chunk, count.min((part + 1) * chunk));
            let mut start = first;
            while start < end {
                let len = tile.min(end - start);
                let mut inputs: [&[u8]; 3] = [&[]; 3];
                for (index, ((size, repeats, walk), tile)) in sources.iter().zip(&mut tiles).enumerate() {
                    let (input, tile) = (launch.shared_input::<u8>(index), tile.0.as_mut_ptr().cast::<u8>());
                    // SAFETY: the walk stays inside the input. An input that is also the output is copied out before
                    // this tile of it is written, and no other part touches this tile.
                    inputs[index] = unsafe {
                        if walk.is_dense() && input.as_ptr() != output.as_ptr() {
                            input.read(start * size, len * size)
                        } else {
                            if start == first || !repeats {
                                walk.gather(*size, input.as_ptr(), start, len, tile);
                            }
                            std::slice::from_raw_parts(tile, len * size)
                        }
                    };
                }
                // SAFETY: tiles are disjoint, and none of `inputs` lies in the output.
                body(&inputs, unsafe { output.write(start * size, len * size) });
                start += len;
            }
        });
    })
}

/// `V` is the type whose loops are worth vectorising for each instruction set.
fn unary<V: Number, S: Pod, D: Pod>(request: Request, f: impl Fn(S) -> D + Send + Sync + 'static) -> Offer {
    let isa = request.isa;
    let body = move |inputs: &[&[u8]; 3], output: &mut [u8]| {
        vectorized!(isa, V, {
            for (y, &x) in cast_slice_mut(output).iter_mut().zip(cast_slice(inputs[0])) {
                *y = f(x);
            }
        })
    };
    drive(request, Box::new(body))
}

fn binary<T: Number, D: Pod>(request: Request, f: impl Fn(T, T) -> D + Send + Sync + 'static) -> Offer {
    let isa = request.isa;
    let body = move |inputs: &[&[u8]; 3], output: &mut [u8]| {
        vectorized!(isa, T, {
            for ((y, &a), &b) in cast_slice_mut(output).iter_mut().zip(cast_slice(inputs[0])).zip(cast_slice(inputs[1]))
            {
                *y = f(a, b);
            }
        })
    };
    drive(request, Box::new(body))
}

fn select<W: Pod>(request: Request) -> Offer {
    let isa = request.isa;
    let body = move |[conditions, on_true, on_false]: &[&[u8]; 3], output: &mut [u8]| {
        vectorized!(isa, f32, {
            let choices = cast_slice::<u8, W>(on_true).iter().zip(cast_slice(on_false));
            for ((y, &condition), (&a, &b)) in cast_slice_mut(output).iter_mut().zip(*conditions).zip(choices) {
                *y = if condition != 0 { a } else { b };
            }
        })
    };
    drive(request, Box::new(body))
}

fn cast<S: Element + Pod>(request: Request, to: DType) -> Offer {
    match to {
        DType::Bool => unary::<u8, S, u8>(request, |x| u8::from(x.to_f64() != 0.0)),
        _ => with_element!(to, D => unary::<u8, S, D>(request, |x| D::from_f64(x.to_f64())),
            F32 f32, F64 f64, Bf16 bf16, I32 i32, I64 i64, U8 u8),
    }
}

/// The ops that do no arithmetic in their input's type.
pub(super) fn offer_untyped(request: Request) -> Offer {
    if request.op.downcast::<Select>().is_some() {
        return match request.outputs[0].dtype.size() {
            1 => select::<u8>(request),
            2 => select::<u16>(request),
            4 => select::<u32>(request),
            _ => select::<u64>(request),
        };
    }
    let &Cast { to } = request.op.downcast()?;
    match (request.inputs[0].dtype, to) {
        // Between integers the low bits are kept, which a float on the way would lose.
        (DType::I64, DType::I64) => unary::<u8, i64, i64>(request, |x| x),
        (DType::I64, DType::I32) => unary::<u8, i64, i32>(request, |x| x as i32),
        (DType::I64, DType::U8) => unary::<u8, i64, u8>(request, |x| x as u8),
        (DType::I32, DType::U8) => unary::<u8, i32, u8>(request, |x| x as u8),
        (from, _) => with_element!(from, S => cast::<S>(request, to),
            F32 f32, F64 f64, Bf16 bf16, I32 i32, I64 i64, U8 u8, Bool u8),
    }
}

/// A unary kernel whose formula is inlined into its loop, however long it is.
macro_rules! map {
    ($request:expr, |$x:ident| $formula:expr) => {
        unary::<T, T, T>(
            $request,
            #[inline(always)]
            |$x| $formula,
        )
    };
}

pub(super) fn offer_number<T: Number>(request: Request) -> Offer {
    if let Some(op) = request.op.downcast::<Compare>() {
        return match op {
            Compare::Equal => binary(request, |a: T, b| u8::from(a == b)),
            Compare::NotEqual => binary(request, |a: T, b| u8::from(a != b)),
            Compare::Less => binary(request, |a: T, b| u8::from(a < b)),
            Compare::LessEqual => binary(request, |a: T, b| u8::from(a <= b)),
        };
    }
    if let Some(op) = request.op.downcast::<Binary>() {
        return match op {
            Binary::Add => binary(request, T::plus),
            Binary::Sub => binary(request, T::minus),
            Binary::Mul => binary(request, T::times),
            Binary::Div => binary(request, T::over),
            Binary::Rem => binary(request, T::remainder),
            Binary::Pow => binary(request, T::power),
            Binary::Max => binary(request, T::larger),
            Binary::Min => binary(request, T::smaller),
            Binary::ReluGrad => binary(request, |g: T, y| if y <= T::ZERO { T::ZERO } else { g }),
        };
    }
    match request.op.downcast()? {
        Unary::Neg => map!(request, |x| x.negated()),
        Unary::Abs => map!(request, |x| x.magnitude()),
        Unary::Relu => map!(request, |x| if x <= T::ZERO { T::ZERO } else { x }),
        Unary::Sign => map!(request, |x| if x > T::ZERO {
            T::ONE
        } else if x < T::ZERO {
            T::ONE.negated()
        } else {
            x
        }),
        _ => None,
    }
}

pub(super) fn offer_float<T: Float>(request: Request) -> Offer {
    match request.op.downcast()? {
        Unary::Floor => map!(request, |x| x.floor()),
        Unary::Ceil => map!(request, |x| x.ceil()),
        Unary::Round => map!(request, |x| x.round()),
        Unary::Sqrt => map!(request, |x| x.sqrt()),
        Unary::Exp => map!(request, |x| x.exp()),
        Unary::Log => map!(request, |x| x.ln()),
        Unary::Sin => map!(request, |x| x.sin()),
        Unary::Cos => map!(request, |x| x.cos()),
        Unary::Tanh => map!(request, |x| x.tanh()),
        Unary::Erf => map!(request, |x| x.erf()),
        Unary::Sigmoid => map!(request, |x| x.sigmoid()),
        Unary::Softplus => map!(request, |x| x.larger(T::ZERO) + (-x.magnitude()).exp().ln_1p()),
        Unary::Gelu => map!(request, |x| x * normal_cdf(x)),
        Unary::GeluSlope => map!(request, |x| normal_cdf(x) + x * normal_density(x)),
        Unary::GeluTanh => map!(request, |x| x * (x * gelu_polynomial(x, 1.0)).sigmoid()),
        Unary::GeluTanhSlope => map!(request, |x| {
            let gate = (x * gelu_polynomial(x, 1.0)).sigmoid();
            gate + x * gate * (T::ONE - gate) * gelu_polynomial(x, 3.0)
        }),
        Unary::Neg | Unary::Abs | Unary::Sign | Unary::Relu => None,
    }
}

#[inline(always)]
fn normal_cdf<T: Float>(x: T) -> T {
    T::from_f64(0.5) * (x * T::from_f64(-FRAC_1_SQRT_2)).erfc()
}

#[inline(always)]
fn normal_density<T: Float>(x: T) -> T {
    T::from_f64(0.5 * FRAC_1_SQRT_2 * FRAC_2_SQRT_PI) * (x * x * T::from_f64(-0.5)).exp()
}

/// The approximate GELU is `x sigmoid(u)` for a cubic `u`. With `cubic` 1 this is `u / x`, and with 3 it is `du/dx`.
#[inline(always)]
fn gelu_polynomial<T: Float>(x: T, cubic: f64) -> T {
    const SCALE: f64 = 2.0 * FRAC_1_SQRT_2 * FRAC_2_SQRT_PI;
    T::from_f64(SCALE) + T::from_f64(SCALE * 0.044715 * cubic) * x * x
}
