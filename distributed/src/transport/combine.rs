//! Reduces one buffer into another, to the bits that the kernels of the same ops give.

use bytemuck::Pod;
use polyreme_core::ops::Reduction;
use polyreme_core::{DType, bf16};

/// Takes the bytes that have come, and those that they go into.
pub(super) type Combine = fn(&[u8], &mut [u8]);

fn each<T: Pod>(from: &[u8], to: &mut [u8], combine: impl Fn(T, T) -> T) {
    for (own, &other) in bytemuck::cast_slice_mut(to).iter_mut().zip(bytemuck::cast_slice(from)) {
        *own = combine(*own, other);
    }
}

fn is_nan<T: PartialOrd>(number: &T) -> bool {
    number.partial_cmp(number).is_none()
}

fn larger<T: PartialOrd>(a: T, b: T) -> T {
    if a > b || is_nan(&a) { a } else { b }
}

fn smaller<T: PartialOrd>(a: T, b: T) -> T {
    if a < b || is_nan(&a) { a } else { b }
}

pub(super) fn combiner(dtype: DType, reduction: Reduction) -> Combine {
    macro_rules! of {
        ($T:ty, $plus:expr) => {
            match reduction {
                Reduction::Max => |from, to| each::<$T>(from, to, larger),
                Reduction::Min => |from, to| each::<$T>(from, to, smaller),
                _ => |from, to| each::<$T>(from, to, $plus),
            }
        };
    }
    match dtype {
        DType::F32 => of!(f32, |a, b| a + b),
        DType::F64 => of!(f64, |a, b| a + b),
        DType::Bf16 => of!(bf16, |a, b| a + b),
        DType::I32 => of!(i32, i32::wrapping_add),
        DType::I64 => of!(i64, i64::wrapping_add),
        _ => of!(u8, u8::wrapping_add),
    }
}
