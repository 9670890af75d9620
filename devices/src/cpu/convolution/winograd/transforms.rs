//! The transforms of F(4×4, 3×3), by the points 0, ±3/4, ±3/2 and infinity. Those lose less to rounding than the usual
//! 0, ±1, ±2. Each works along one axis, on a vector of channels.

use std::ops::{Add, Mul, Sub};

/// The channels of a vector.
pub const LANES: usize = 16;

#[derive(Clone, Copy)]
#[repr(transparent)]
pub struct Channels(pub [f32; LANES]);

impl Channels {
    pub const ZERO: Self = Self([0.0; LANES]);

    #[inline(always)]
    fn zip(mut self, other: Self, f: impl Fn(f32, f32) -> f32) -> Self {
        for lane in 0..LANES {
            self.0[lane] = f(self.0[lane], other.0[lane]);
        }
        self
    }
}

impl Add for Channels {
    type Output = Self;

    #[inline(always)]
    fn add(self, other: Self) -> Self {
        self.zip(other, f32::add)
    }
}

impl Sub for Channels {
    type Output = Self;

    #[inline(always)]
    fn sub(self, other: Self) -> Self {
        self.zip(other, f32::sub)
    }
}

impl Mul<f32> for Channels {
    type Output = Self;

    #[inline(always)]
    fn mul(self, factor: f32) -> Self {
        self.zip(Self([factor; LANES]), f32::mul)
    }
}

const NEAR: f32 = 0.75;
const FAR: f32 = 1.5;
const NEAR2: f32 = NEAR * NEAR;
const FAR2: f32 = FAR * FAR;

/// For each size of a point, one over the product of its distances from the other finite points.
const AT_ZERO: f32 = 1.0 / (NEAR2 * FAR2);
const AT_NEAR: f32 = 1.0 / (2.0 * NEAR2 * (NEAR2 - FAR2));
const AT_FAR: f32 = 1.0 / (2.0 * FAR2 * (FAR2 - NEAR2));

/// Six neighbouring pixels of an image, as values at the points.
#[inline(always)]
fn of_image(x: [Channels; 6]) -> [Channels; 6] {
    let near_even = x[4] - x[2] * FAR2;
    let near_odd = (x[3] - x[1] * FAR2) * NEAR;
    let far_even = x[4] - x[2] * NEAR2;
    let far_odd = (x[3] - x[1] * NEAR2) * FAR;
    [
        x[0] * (NEAR2 * FAR2) - x[2] * (NEAR2 + FAR2) + x[4],
        near_even + near_odd,
        near_even - near_odd,
        far_even + far_odd,
        far_even - far_odd,
        x[1] * (NEAR2 * FAR2) - x[3] * (NEAR2 + FAR2) + x[5],
    ]
}

/// Three taps.
#[inline(always)]
pub fn of_taps(w: [Channels; 3]) -> [Channels; 6] {
    let near_even = (w[0] + w[2] * NEAR2) * AT_NEAR;
    let near_odd = w[1] * (NEAR * AT_NEAR);
    let far_even = (w[0] + w[2] * FAR2) * AT_FAR;
    let far_odd = w[1] * (FAR * AT_FAR);
    [w[0] * AT_ZERO, near_even + near_odd, near_even - near_odd, far_even + far_odd, far_even - far_odd, w[2]]
}

/// The transpose of [`of_taps`].
#[inline(always)]
pub fn to_taps(m: [Channels; 6]) -> [Channels; 3] {
    let near_even = (m[1] + m[2]) * AT_NEAR;
    let far_even = (m[3] + m[4]) * AT_FAR;
    [
        m[0] * AT_ZERO + near_even + far_even,
        (m[1] - m[2]) * (NEAR * AT_NEAR) + (m[3] - m[4]) * (FAR * AT_FAR),
        near_even * NEAR2 + far_even * FAR2 + m[5],
    ]
}

/// Four neighbouring outputs, from the products at the points.
#[inline(always)]
pub fn to_outputs(m: [Channels; 6]) -> [Channels; 4] {
    let near_even = m[1] + m[2];
    let near_odd = m[1] - m[2];
    let far_even = m[3] + m[4];
    let far_odd = m[3] - m[4];
    [
        m[0] + near_even + far_even,
        near_odd * NEAR + far_odd * FAR,
        near_even * NEAR2 + far_even * FAR2,
        near_odd * (NEAR2 * NEAR) + far_odd * (FAR2 * FAR) + m[5],
    ]
}

/// The transpose of [`to_outputs`].
#[inline(always)]
fn of_outputs(y: [Channels; 4]) -> [Channels; 6] {
    let near_even = y[0] + y[2] * NEAR2;
    let near_odd = (y[1] + y[3] * NEAR2) * NEAR;
    let far_even = y[0] + y[2] * FAR2;
    let far_odd = (y[1] + y[3] * FAR2) * FAR;
    [y[0], near_even + near_odd, near_even - near_odd, far_even + far_odd, far_even - far_odd, y[3]]
}

/// Applies a transform of so many vectors down the columns of a square, and then along its rows. `between` has room for the
/// first results. It is a macro, because a closure that is not inlined would lose the instruction set.
macro_rules! both_ways {
    (
        $transform:expr, $from:expr, $between:ident,
        |$row:ident, $column:ident| $read:expr,
        |$value:ident| $write:expr
    ) => {{
        for $column in 0..$from {
            let mut line = [Channels::ZERO; $from];
            for ($row, slot) in line.iter_mut().enumerate() {
                *slot = $read;
            }
            for (row, value) in $between.iter_mut().zip(&$transform(line)) {
                row[$column] = *value;
            }
        }
        for ($row, line) in $between.iter().enumerate() {
            for ($column, &$value) in $transform(*line).iter().enumerate() {
                $write;
            }
        }
    }};
}
pub(super) use both_ways;

/// What takes the pixels along a side of a square to the points.
pub trait ToPoints<const SIDE: usize> {
    fn apply(pixels: [Channels; SIDE]) -> [Channels; 6];
}

pub struct OfImage;
pub struct OfOutputs;

impl ToPoints<6> for OfImage {
    #[inline(always)]
    fn apply(pixels: [Channels; 6]) -> [Channels; 6] {
        of_image(pixels)
    }
}

impl ToPoints<4> for OfOutputs {
    #[inline(always)]
    fn apply(pixels: [Channels; 4]) -> [Channels; 6] {
        of_outputs(pixels)
    }
}
