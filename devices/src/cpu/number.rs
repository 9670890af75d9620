//! The arithmetic that kernels are generic over. Nothing here panics: integers wrap, and dividing by zero gives zero.

use std::ops::{Add, AddAssign, Div, Mul, Neg, Sub};

use bytemuck::Pod;
use polyreme_core::Element;

use super::isa::Fma;
use super::math;

pub(super) trait Number: Element + Pod {
    const ZERO: Self;
    const ONE: Self;
    const LOWEST: Self;
    const HIGHEST: Self;

    fn plus(self, other: Self) -> Self;
    fn minus(self, other: Self) -> Self;
    fn times(self, other: Self) -> Self;
    fn over(self, other: Self) -> Self;
    fn remainder(self, other: Self) -> Self;
    fn power(self, exponent: Self) -> Self;
    fn negated(self) -> Self;
    fn magnitude(self) -> Self;
    fn is_nan(self) -> bool;

    #[inline(always)]
    fn larger(self, other: Self) -> Self {
        if (self > other) | self.is_nan() { self } else { other }
    }

    #[inline(always)]
    fn smaller(self, other: Self) -> Self {
        if (self < other) | self.is_nan() { self } else { other }
    }
}

pub(super) trait Float:
    Number
    + Add<Output = Self>
    + Sub<Output = Self>
    + Mul<Output = Self>
    + Div<Output = Self>
    + Neg<Output = Self>
    + AddAssign
{
    /// The smallest normal number.
    const TINY: Self;

    fn floor(self) -> Self;
    fn ceil(self) -> Self;
    fn round(self) -> Self;
    fn sqrt(self) -> Self;
    fn exp(self, fma: Fma) -> Self;
    /// It may overflow a little early.
    fn quick_exp(self, fma: Fma) -> Self;
    fn ln(self) -> Self;
    fn ln_1p(self) -> Self;
    fn sin(self) -> Self;
    fn cos(self) -> Self;
    fn tanh(self, fma: Fma) -> Self;
    fn erf(self, fma: Fma) -> Self;
    fn erfc(self, fma: Fma) -> Self;
    fn fused(self, factor: Self, term: Self) -> Self;

    /// `self * factor + term`.
    #[inline(always)]
    fn multiply_add(self, factor: Self, term: Self, fma: Fma) -> Self {
        if fma.0 { self.fused(factor, term) } else { self * factor + term }
    }

    #[inline(always)]
    fn sigmoid(self, fma: Fma) -> Self {
        Self::ONE / (Self::ONE + (-self).quick_exp(fma))
    }
}

macro_rules! methods {
    ($($name:ident($($other:ident: $type:ty)?) = $function:expr;)+) => {$(
        #[inline(always)]
        fn $name(self $(, $other: $type)?) -> Self {
            $function(self $(, $other)?)
        }
    )+};
}

macro_rules! integer {
    ($($type:ty),+) => {$(
        impl Number for $type {
            const ZERO: Self = 0;
            const ONE: Self = 1;
            const LOWEST: Self = Self::MIN;
            const HIGHEST: Self = Self::MAX;

            methods! {
                plus(other: Self) = Self::wrapping_add;
                minus(other: Self) = Self::wrapping_sub;
                times(other: Self) = Self::wrapping_mul;
                over(other: Self) = |a: Self, b| if b == 0 { 0 } else { a.wrapping_div(b) };
                remainder(other: Self) = |a: Self, b| a.checked_rem(b).unwrap_or(0);
                power(exponent: Self) = |a: Self, b: Self| integer_power(a.into(), b.into()) as Self;
                negated() = Self::wrapping_neg;
                magnitude() = |a: Self| i64::from(a).wrapping_abs() as Self;
            }

            #[inline(always)]
            fn is_nan(self) -> bool {
                false
            }
        }
    )+};
}

integer!(i32, i64, u8);

fn integer_power(base: i64, exponent: i64) -> i64 {
    match u32::try_from(exponent) {
        Ok(exponent) => base.wrapping_pow(exponent),
        Err(_) if base == 1 || base == -1 => base.pow((exponent & 1) as u32),
        Err(_) => 0,
    }
}

macro_rules! float {
    ($type:ty, $($special:tt)+) => {
        impl Number for $type {
            const ZERO: Self = 0.0;
            const ONE: Self = 1.0;
            const LOWEST: Self = Self::NEG_INFINITY;
            const HIGHEST: Self = Self::INFINITY;

            methods! {
                plus(other: Self) = Add::add;
                minus(other: Self) = Sub::sub;
                times(other: Self) = Mul::mul;
                over(other: Self) = Div::div;
                remainder(other: Self) = std::ops::Rem::rem;
                power(exponent: Self) = Self::powf;
                negated() = Neg::neg;
                magnitude() = Self::abs;
            }

            #[inline(always)]
            fn is_nan(self) -> bool {
                self.is_nan()
            }
        }

        impl Float for $type {
            const TINY: Self = Self::MIN_POSITIVE;

            #[inline(always)]
            fn fused(self, factor: Self, term: Self) -> Self {
                self.mul_add(factor, term)
            }

            methods! {
                floor() = Self::floor;
                ceil() = Self::ceil;
                round() = Self::round_ties_even;
                sqrt() = Self::sqrt;
                ln() = Self::ln;
                ln_1p() = Self::ln_1p;
                sin() = Self::sin;
                cos() = Self::cos;
                $($special)+
            }
        }
    };
}

float!(f32,
    exp(fma: Fma) = math::exp;
    quick_exp(fma: Fma) = math::quick_exp;
    tanh(fma: Fma) = math::tanh;
    erf(fma: Fma) = math::erf;
    erfc(fma: Fma) = math::erfc;
);
float!(f64,
    exp(fma: Fma) = |x: Self, _| x.exp();
    quick_exp(fma: Fma) = |x: Self, _| x.exp();
    tanh(fma: Fma) = |x: Self, _| x.tanh();
    erf(fma: Fma) = |x, _| libm::erf(x);
    erfc(fma: Fma) = |x, _| libm::erfc(x);
);

/// Combines `term(a[i], b[i])` over all `i`, in an order that vectorises and is the same on every instruction set.
#[inline(always)]
pub(super) fn fold<T: Copy>([a, b]: [&[T]; 2], unit: T, term: impl Fn(T, T) -> T, combine: impl Fn(T, T) -> T) -> T {
    const LANES: usize = 16;
    let (a, a_rest) = a.as_chunks::<LANES>();
    let (b, b_rest) = b.as_chunks::<LANES>();
    let mut total = unit;
    if !a.is_empty() {
        let mut lanes = [unit; LANES];
        for (a, b) in a.iter().zip(b) {
            for lane in 0..LANES {
                lanes[lane] = combine(lanes[lane], term(a[lane], b[lane]));
            }
        }
        // Hiding the lanes keeps the compiler from shaping the loop above after the narrow tree below.
        let lanes = std::hint::black_box(lanes);
        let quarter =
            |lane: usize| combine(combine(lanes[lane], lanes[lane + 8]), combine(lanes[lane + 4], lanes[lane + 12]));
        total = combine(combine(quarter(0), quarter(2)), combine(quarter(1), quarter(3)));
    }
    a_rest.iter().zip(b_rest).fold(total, |total, (&a, &b)| combine(total, term(a, b)))
}

/// The sum of `term(a[i], b[i])` over all `i`.
#[inline(always)]
pub(super) fn sum<T: Number>(slices: [&[T]; 2], term: impl Fn(T, T) -> T) -> T {
    fold(slices, T::ZERO, term, T::plus)
}
