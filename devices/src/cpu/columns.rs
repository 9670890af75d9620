//! Work down the columns of a tall matrix.
//!
//! A narrow matrix is read as a wider one, several rows side by side, so that its loops are long enough to vectorise.
//! Per-column values are repeated to match.

use std::ops::Range;

use polyreme_core::device::Buffer;
use polyreme_core::executor::Workers;

use super::number::Number;
use super::{CHUNK, rows_per_chunk};

#[derive(Clone, Copy)]
pub(super) struct Columns {
    /// The number of columns.
    pub width: usize,
    /// The length of a line: one or more whole rows.
    pub line: usize,
    /// The number of runs of lines that are worked on apart.
    pub parts: usize,
    part: usize,
    elements: usize,
}

impl Columns {
    pub fn new(rows: usize, width: usize) -> Self {
        let line = width * (256 / width).clamp(1, (rows / 8).max(1));
        let part = line * rows_per_chunk(line / 2).max(32);
        Self { width, line, parts: (rows * width).div_ceil(part).max(1), part, elements: rows * width }
    }

    /// The elements of a part.
    pub fn span(&self, part: usize) -> Range<usize> {
        part * self.part..self.elements.min((part + 1) * self.part)
    }

    /// Repeats the first row of `line` over the rest.
    pub fn repeat<T: Copy>(&self, line: &mut [T]) {
        (self.width..self.line).step_by(self.width).for_each(|start| line.copy_within(..self.width, start));
    }

    /// Reduces the columns of matrices that follow one another, in `N` ways at once, into a row of each of `results`.
    ///
    /// `accumulate` combines the lines of a span of elements into `N` lines that start as `unit`.
    ///
    /// # Safety
    /// `partials` holds `N` lines for each part of each matrix, and nothing else uses it or `results` meanwhile.
    #[inline(always)]
    pub unsafe fn reduce<T: Number, const N: usize>(
        &self,
        workers: Workers,
        (partials, results): (Buffer<T>, [Buffer<T>; N]),
        (unit, combine): (T, impl Fn(T, T) -> T + Sync),
        accumulate: impl Fn(Range<usize>, &mut [T]) + Sync,
    ) {
        let Self { width, line, parts, elements, .. } = *self;
        let merge = |into: &mut [T], from: &[T]| into.iter_mut().zip(from).for_each(|(a, &b)| *a = combine(*a, b));
        let matrices = results[0].len() / width;
        let together = rows_per_chunk(elements);
        workers.each((matrices * parts).div_ceil(together), |group| {
            for index in group * together..(matrices * parts).min((group + 1) * together) {
                let first = index / parts * elements;
                let span = self.span(index % parts);
                // SAFETY: each part has its own lines.
                let partial = unsafe { partials.write(index * N * line, N * line) };
                partial.fill(unit);
                accumulate(first + span.start..first + span.end, partial);
                for (row, others) in partial.chunks_exact_mut(line).map(|line| line.split_at_mut(width)) {
                    others.chunks_exact(width).for_each(|other| merge(row, other));
                }
            }
        });
        for (way, results) in results.into_iter().enumerate() {
            // SAFETY: the partials are finished, and the caller's promise.
            unsafe {
                let rows = Partials {
                    all: &partials.read(0, matrices * parts * N * line)[way * line..],
                    parts,
                    stride: N * line,
                };
                rows.merge(workers, width, results, (unit, &combine));
            }
        }
    }
}

/// Rows that are to be merged, `parts` of them for each row of the result.
#[derive(Clone, Copy)]
pub(super) struct Partials<'a, T> {
    pub all: &'a [T],
    pub parts: usize,
    pub stride: usize,
}

impl<T: Number> Partials<'_, T> {
    /// Merges each column in the order of the parts.
    ///
    /// # Safety
    /// Nothing else uses `results` meanwhile.
    #[inline(always)]
    pub unsafe fn merge(
        self,
        workers: Workers,
        width: usize,
        results: Buffer<T>,
        (unit, combine): (T, impl Fn(T, T) -> T + Sync),
    ) {
        let band = (CHUNK / self.parts.max(1)).max(1).next_multiple_of(32);
        workers.each(results.len().div_ceil(band), |part| {
            let end = results.len().min((part + 1) * band);
            let mut start = part * band;
            while start < end {
                let row = start / width;
                let column = start % width;
                // SAFETY: each part has its own results.
                let result = unsafe { results.write(start, (width - column).min(end - start)) };
                result.fill(unit);
                for partial in row * self.parts..(row + 1) * self.parts {
                    let terms = &self.all[partial * self.stride + column..];
                    result.iter_mut().zip(terms).for_each(|(total, &term)| *total = combine(*total, term));
                }
                start += result.len();
            }
        });
    }

    /// Sums them into one row.
    ///
    /// # Safety
    /// Likewise.
    pub unsafe fn sum(self, workers: Workers, result: Buffer<T>) {
        // SAFETY: the caller's promise.
        unsafe { self.merge(workers, result.len(), result, (T::ZERO, T::plus)) }
    }
}
