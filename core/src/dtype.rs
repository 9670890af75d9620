//! Element types.

use std::fmt;

use bytemuck::{CheckedBitPattern, NoUninit};
pub use half::bf16;

/// The type of a tensor's elements.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum DType {
    /// 32-bit float.
    F32,
    /// 64-bit float.
    F64,
    /// 16-bit float with the range of `f32`. Ops compute in `f32` and round their results.
    Bf16,
    /// 32-bit signed integer.
    I32,
    /// 64-bit signed integer.
    I64,
    /// Byte.
    U8,
    /// Truth value, one byte each.
    Bool,
}

impl DType {
    /// Bytes per element.
    pub fn size(self) -> usize {
        match self {
            Self::F64 | Self::I64 => 8,
            Self::F32 | Self::I32 => 4,
            Self::Bf16 => 2,
            Self::U8 | Self::Bool => 1,
        }
    }

    /// Whether this is a floating-point type, and so can have a gradient.
    pub fn is_float(self) -> bool {
        matches!(self, Self::F32 | Self::F64 | Self::Bf16)
    }
}

impl fmt::Display for DType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&format!("{self:?}").to_lowercase())
    }
}

/// A Rust type that a tensor can hold.
pub trait Element: NoUninit + CheckedBitPattern + PartialOrd + fmt::Debug + Send + Sync + sealed::Sealed {
    /// Its name at run time.
    const DTYPE: DType;

    /// Converts as `as` does: floats round, integers truncate and saturate.
    fn from_f64(value: f64) -> Self;

    /// Converts as `as` does.
    fn to_f64(self) -> f64;
}

mod sealed {
    pub trait Sealed {}
}

macro_rules! element {
    ($($type:ty, $dtype:ident, $from:expr, $to:expr;)+) => {$(
        impl sealed::Sealed for $type {}

        impl Element for $type {
            const DTYPE: DType = DType::$dtype;

            #[inline(always)]
            fn from_f64(value: f64) -> Self {
                $from(value)
            }

            #[inline(always)]
            fn to_f64(self) -> f64 {
                $to(self)
            }
        }
    )+};
}

element! {
    f32, F32, |x| x as f32, f64::from;
    f64, F64, std::convert::identity, std::convert::identity;
    // Its own conversion from `f64` drops the last bits of an `f32`, and so may round a near tie the wrong way.
    bf16, Bf16, |x| bf16::from_f32(x as f32), f64::from;
    i32, I32, |x| x as i32, f64::from;
    i64, I64, |x| x as i64, |x| x as f64;
    u8, U8, |x| x as u8, f64::from;
    bool, Bool, |x| x != 0.0, f64::from;
}

/// Evaluates an expression with the given name bound to the Rust type of a [`DType`].
#[macro_export]
macro_rules! with_element {
    ($dtype:expr, $T:ident => $body:expr) => {
        $crate::with_element!($dtype, $T => $body,
            F32 f32, F64 f64, Bf16 $crate::bf16, I32 i32, I64 i64, U8 u8, Bool bool)
    };
    ($dtype:expr, $T:ident => $body:expr, $($name:ident $type:ty),+) => {
        match $dtype {
            $($crate::DType::$name => {
                type $T = $type;
                $body
            })+
            #[allow(unreachable_patterns)]
            other => unreachable!("the shape rule admits no {other}"),
        }
    };
}
