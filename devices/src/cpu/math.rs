//! `f32` functions without branches or calls, so that loops over them vectorise.
//!
//! They use no fused multiply-add, so every instruction set gives the same bits. Each is within 3e-7 of the true value,
//! relatively; for `erfc` that bound is absolute. All pass NaN on.

use std::f32::consts::LOG2_E;

#[inline(always)]
fn polynomial<const N: usize>(x: f32, coefficients: [f32; N]) -> f32 {
    let mut sum = coefficients[N - 1];
    for degree in (0..N - 1).rev() {
        sum = sum * x + coefficients[degree];
    }
    sum
}

/// `x`, but at most `limit`. Unlike `min`, it keeps a NaN.
#[inline(always)]
fn at_most(x: f32, limit: f32) -> f32 {
    if x > limit { limit } else { x }
}

/// Gives `n` and `p` with `exp(x) = 2^n (1 + p)`, for `x` within ±90.
#[inline(always)]
fn reduce(x: f32) -> (i32, f32) {
    // Adding this rounds to an integer, and leaves that in the low bits.
    const ROUNDER: f32 = (3 << 22) as f32;
    // The first part of ln 2 has so few bits that its multiples are exact.
    const LN_2: [f32; 2] = [355.0 / 512.0, (std::f64::consts::LN_2 - 355.0 / 512.0) as f32];
    const TAYLOR: [f32; 6] = [1.0 / 2.0, 1.0 / 6.0, 1.0 / 24.0, 1.0 / 120.0, 1.0 / 720.0, 1.0 / 5040.0];
    let shifted = x * LOG2_E + ROUNDER;
    let whole = shifted - ROUNDER;
    let rest = x - whole * LN_2[0] - whole * LN_2[1];
    (shifted.to_bits().wrapping_sub(ROUNDER.to_bits()) as i32, rest + rest * rest * polynomial(rest, TAYLOR))
}

#[inline(always)]
fn power_of_two(n: i32) -> f32 {
    f32::from_bits((n.wrapping_add(127) as u32) << 23)
}

/// Results that would be subnormal, and slow to compute with, are zero.
#[inline(always)]
pub(super) fn exp(x: f32) -> f32 {
    const LOWEST: f32 = -87.3;
    let (n, p) = reduce(if x < LOWEST { LOWEST } else { at_most(x, 89.0) });
    // In two factors, because 2^128 is no `f32`.
    let y = (1.0 + p) * power_of_two(n >> 1) * power_of_two(n.wrapping_sub(n >> 1));
    if x < LOWEST { 0.0 } else { y }
}

/// `exp(x) - 1`, for `x` within ±80.
#[inline(always)]
fn exp_m1(x: f32) -> f32 {
    let (n, p) = reduce(x);
    let scale = power_of_two(n);
    scale * p + (scale - 1.0)
}

#[inline(always)]
pub(super) fn tanh(x: f32) -> f32 {
    let falling = exp_m1(-2.0 * at_most(x.abs(), 10.0));
    (falling / (falling + 2.0)).copysign(x)
}

/// `ln(erfc(t))` for `t` from 0 to 4, and beyond that a line on which `erfc` stays below 2e-8.
#[inline(always)]
fn ln_erfc(t: f32) -> f32 {
    // A minimax fit of `-ln(erfc(t)) / t`, weighted by its effect on the relative error of `erf`.
    const FIT: [f32; 9] = [
        std::f32::consts::FRAC_2_SQRT_PI,
        6.366_189e-1,
        1.027_839_85e-1,
        -1.918_219_6e-2,
        -9.546_202e-5,
        1.591_397_4e-3,
        -5.857_471e-4,
        1.028_734_7e-4,
        -7.432_581e-6,
    ];
    -t * polynomial(at_most(t, 4.0), FIT)
}

#[inline(always)]
pub(super) fn erf(x: f32) -> f32 {
    exp_m1(ln_erfc(at_most(x.abs(), 5.0))).copysign(x)
}

#[inline(always)]
pub(super) fn erfc(x: f32) -> f32 {
    let tail = exp(ln_erfc(x.abs()));
    if x < 0.0 { 2.0 - tail } else { tail }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn worst(ours: fn(f32) -> f32, exact: fn(f64) -> f64, relative: bool) -> f64 {
        let magnitudes = (1e-30f32.to_bits()..87f32.to_bits()).step_by(997).map(f32::from_bits);
        let error = |x: f32| {
            let exact = exact(x.into());
            ((f64::from(ours(x)) - exact) / if relative { exact } else { 1.0 }).abs()
        };
        magnitudes.flat_map(|x| [x, -x]).map(error).max_by(f64::total_cmp).unwrap()
    }

    #[test]
    fn errors_are_within_the_stated_bound() {
        let errors = [
            worst(exp, f64::exp, true),
            worst(tanh, f64::tanh, true),
            worst(erf, libm::erf, true),
            worst(erfc, libm::erfc, false),
        ];
        assert!(errors.iter().all(|&error| error < 3e-7), "{errors:?}");
    }

    #[test]
    fn limits_and_nan_are_right() {
        const INFINITY: f32 = f32::INFINITY;
        assert_eq!([-INFINITY, -200.0, 0.0, 88.8, INFINITY].map(exp), [0.0, 0.0, 1.0, INFINITY, INFINITY]);
        assert!(exp(88.7).is_finite());
        assert_eq!(
            [-INFINITY, 0.0, INFINITY].map(|x| [tanh(x), erf(x), erfc(x)]),
            [[-1., -1., 2.], [0., 0., 1.], [1., 1., 0.]]
        );
        assert!([exp, tanh, erf, erfc].iter().all(|f| f(f32::NAN).is_nan()));
    }
}
