//! Memory that is packed next. The tiles ask for it as they multiply, so that packing need not wait.

use std::cell::Cell;

use super::Matrix;

const LINE: usize = 64;

/// What one tile asks for: an address for each step of the depth.
#[derive(Clone, Copy)]
pub(super) struct Stream {
    pub start: *const u8,
    pub step: usize,
}

impl Stream {
    pub const NONE: Self = Self { start: std::ptr::null(), step: 0 };
}

/// Streams that lie side by side.
#[derive(Clone, Copy)]
struct Region {
    first: Stream,
    distance: usize,
    streams: usize,
}

impl Region {
    const NONE: Self = Self { first: Stream::NONE, distance: 0, streams: 0 };

    fn of<T>(matrix: Matrix<T>) -> Self {
        let start = matrix.start.cast();
        let [down, across] = matrix.strides.map(|stride| stride * size_of::<T>());
        let streams = (matrix.width * across).div_ceil(LINE);
        if matrix.strides == [matrix.width, 1] {
            Self { first: Stream { start, step: LINE }, distance: matrix.depth * LINE, streams }
        } else if matrix.strides[1] == 1 {
            Self { first: Stream { start, step: down }, distance: LINE, streams }
        } else {
            Self { first: Stream { start, step: down }, distance: across, streams: matrix.width }
        }
    }
}

pub(in crate::cpu) struct Ahead([Cell<Region>; 2]);

impl Ahead {
    /// The matrices need not be valid. They are about as deep as the product at hand.
    pub fn of<T>(matrices: [Option<Matrix<T>>; 2]) -> Self {
        Self(matrices.map(|matrix| Cell::new(matrix.map_or(Region::NONE, Region::of))))
    }

    #[inline(always)]
    pub(super) fn next(&self) -> Option<Stream> {
        let cell = self.0.iter().find(|region| region.get().streams > 0)?;
        let Region { first, distance, streams } = cell.get();
        let next = Stream { start: first.start.wrapping_add(distance), ..first };
        cell.set(Region { first: next, distance, streams: streams - 1 });
        Some(first)
    }
}

/// What a strip asks for early.
#[derive(Clone, Copy)]
pub(in crate::cpu) enum Prefetch<'a> {
    Nothing,
    /// Its left rows follow one another in memory, and more come after them.
    LaterRows,
    Packing(&'a Ahead),
}
