//! `f32` functions without branches or calls, so that loops over them vectorise.
//!
//! Each is within 3e-7 of the true value, relatively; for `erfc` that bound is absolute. All pass NaN on.

use std::f32::consts::LOG2_E;

use super::isa::Fma;

/// `a * b + c`.
#[inline(always)]
fn multiply_add(a: f32, b: f32, c: f32, fma: Fma) -> f32 {
    if fma.0 { a.mul_add(b, c) } else { a * b + c }
}

/// The even and the odd terms are summed apart, which halves the chain of operations that wait for each other.
#[inline(always)]
fn polynomial<const N: usize>(x: f32, coefficients: [f32; N], fma: Fma) -> f32 {
    let square = x * x;
    let mut sums = [coefficients[N - 1 - (N - 1) % 2], coefficients[N - 1 - N % 2]];
    for degree in (0..N - 2).rev() {
        sums[degree % 2] = multiply_add(sums[degree % 2], square, coefficients[degree], fma);
    }
    multiply_add(sums[1], x, sums[0], fma)
}

#[inline(always)]
fn at_least(x: f32, limit: f32) -> f32 {
    if x < limit { limit } else { x }
}

/// `x`, but at most `limit`. Unlike `min`, it keeps a NaN.
#[inline(always)]
fn at_most(x: f32, limit: f32) -> f32 {
    if x > limit { limit } else { x }
}

/// Gives `n` and `p` with `exp(x) = 2^n (1 + p)`, for `x` within ±90.
#[inline(always)]
fn reduce(x: f32, fma: Fma) -> (i32, f32) {
    // Adding this rounds to an integer, and leaves that in the low bits.
    const ROUNDER: f32 = (3 << 22) as f32;
    // The first part of ln 2 has so few bits that its multiples are exact.
    const LN_2: [f32; 2] = [355.0 / 512.0, (std::f64::consts::LN_2 - 355.0 / 512.0) as f32];
    const TAYLOR: [f32; 6] = [1.0 / 2.0, 1.0 / 6.0, 1.0 / 24.0, 1.0 / 120.0, 1.0 / 720.0, 1.0 / 5040.0];
    let shifted = multiply_add(x, LOG2_E, ROUNDER, fma);
    let whole = shifted - ROUNDER;
    let rest = multiply_add(whole, -LN_2[1], multiply_add(whole, -LN_2[0], x, fma), fma);
    (
        shifted.to_bits().wrapping_sub(ROUNDER.to_bits()) as i32,
        multiply_add(rest * rest, polynomial(rest, TAYLOR, fma), rest, fma),
    )
}

#[inline(always)]
fn power_of_two(n: i32) -> f32 {
    f32::from_bits((n.wrapping_add(127) as u32) << 23)
}

/// Results that would be subnormal, and slow to compute with, are zero.
#[inline(always)]
pub(super) fn exp(x: f32, fma: Fma) -> f32 {
    const LOWEST: f32 = -87.3;
    let (n, p) = reduce(at_most(at_least(x, LOWEST), 89.0), fma);
    // In two factors, because 2^128 is no `f32`.
    let y = (1.0 + p) * power_of_two(n >> 1) * power_of_two(n.wrapping_sub(n >> 1));
    if x < LOWEST { 0.0 } else { y }
}

/// As [`exp`], for less work, but infinite already from 88.38 on.
#[inline(always)]
pub(super) fn quick_exp(x: f32, fma: Fma) -> f32 {
    let (n, p) = reduce(at_most(at_least(x, -88.0), 89.0), fma);
    (1.0 + p) * power_of_two(n)
}

/// `exp(x) - 1`, for `x` within ±80.
#[inline(always)]
fn exp_m1(x: f32, fma: Fma) -> f32 {
    let (n, p) = reduce(x, fma);
    let scale = power_of_two(n);
    multiply_add(scale, p, scale - 1.0, fma)
}

#[inline(always)]
pub(super) fn tanh(x: f32, fma: Fma) -> f32 {
    let falling = exp_m1(-2.0 * at_most(x.abs(), 10.0), fma);
    (falling / (falling + 2.0)).copysign(x)
}

/// `ln(erfc(t))` for `t` from 0 to 4, and beyond that a line on which `erfc` stays below 2e-8.
#[inline(always)]
fn ln_erfc(t: f32, fma: Fma) -> f32 {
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
    -t * polynomial(at_most(t, 4.0), FIT, fma)
}

#[inline(always)]
pub(super) fn erf(x: f32, fma: Fma) -> f32 {
    exp_m1(ln_erfc(at_most(x.abs(), 5.0), fma), fma).copysign(x)
}

#[inline(always)]
pub(super) fn erfc(x: f32, fma: Fma) -> f32 {
    let tail = quick_exp(ln_erfc(x.abs(), fma), fma);
    if x < 0.0 { 2.0 - tail } else { tail }
}

/// The nearest `bf16`, as its bits.
#[inline(always)]
pub(super) fn to_bf16(x: f32) -> u16 {
    let bits = x.to_bits();
    (if x.is_nan() { bits | 0x40_0000 } else { bits + 0x7fff + (bits >> 16 & 1) } >> 16) as u16
}

#[inline(always)]
pub(super) fn from_bf16(bits: u16) -> f32 {
    f32::from_bits(u32::from(bits) << 16)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn worst(ours: fn(f32, Fma) -> f32, exact: fn(f64) -> f64, relative: bool) -> f64 {
        let magnitudes = (1e-30f32.to_bits()..87f32.to_bits()).step_by(997).map(f32::from_bits);
        let error = |(x, fma): (f32, bool)| {
            let exact = exact(x.into());
            ((f64::from(ours(x, Fma(fma))) - exact) / if relative { exact } else { 1.0 }).abs()
        };
        magnitudes
            .flat_map(|x| [(x, false), (-x, false), (x, true), (-x, true)])
            .map(error)
            .max_by(f64::total_cmp)
            .unwrap()
    }

    #[test]
    fn errors_are_within_the_stated_bound() {
        let errors = [
            worst(exp, f64::exp, true),
            worst(quick_exp, f64::exp, true),
            worst(tanh, f64::tanh, true),
            worst(erf, libm::erf, true),
            worst(erfc, libm::erfc, false),
        ];
        assert!(errors.iter().all(|&error| error < 3e-7), "{errors:?}");
    }

    #[test]
    fn limits_and_nan_are_right() {
        const INFINITY: f32 = f32::INFINITY;
        for fma in [false, true].map(Fma) {
            for exp in [exp, quick_exp] {
                assert_eq!(
                    [-INFINITY, -200.0, 0.0, 88.8, INFINITY].map(|x| exp(x, fma)),
                    [0.0, 0.0, 1.0, INFINITY, INFINITY]
                );
            }
            assert!(exp(88.7, fma).is_finite());
            assert_eq!(
                [-INFINITY, 0.0, INFINITY].map(|x| [tanh, erf, erfc].map(|f| f(x, fma))),
                [[-1., -1., 2.], [0., 0., 1.], [1., 1., 0.]]
            );
            assert!([exp, quick_exp, tanh, erf, erfc].iter().all(|f| f(f32::NAN, fma).is_nan()));
        }
    }
}
