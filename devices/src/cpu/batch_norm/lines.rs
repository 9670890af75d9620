//! Batch norm's scratch memory: lines of values for each column, and then the partial sums.

use std::marker::PhantomData;
use std::ops::Range;

use polyreme_core::device::Launch;

use crate::cpu::columns::Columns;
use crate::cpu::number::Float;

const LINES: usize = 5;

pub(super) struct Lines<'a, 'l, T> {
    launch: &'a Launch<'l>,
    columns: Columns,
    used: usize,
    element: PhantomData<T>,
}

impl<'a, 'l, T: Float> Lines<'a, 'l, T> {
    pub fn bytes(columns: Columns) -> usize {
        (LINES + 2 * columns.parts) * columns.line * size_of::<T>()
    }

    pub fn new(launch: &'a Launch<'l>, columns: Columns) -> Self {
        Self { launch, columns, used: 0, element: PhantomData }
    }

    /// A line that holds `value(column)` for each column.
    #[inline(always)]
    pub fn of(&mut self, value: impl Fn(usize) -> T) -> &'l [T] {
        assert!(self.used < LINES);
        // SAFETY: each line is handed out once, and lies before the partial sums.
        let line = unsafe { self.launch.scratch::<T>().write(self.used * self.columns.line, self.columns.line) };
        self.used += 1;
        line[..self.columns.width].iter_mut().enumerate().for_each(|(column, slot)| *slot = value(column));
        self.columns.repeat(line);
        line
    }

    /// Takes two sums down each column, into the two outputs. `accumulate` adds a span of the matrix to two lines.
    ///
    /// # Safety
    /// No other borrow of the outputs is in use.
    pub unsafe fn sum(&self, accumulate: impl Fn(Range<usize>, &mut [T], &mut [T]) + Sync) -> [&'l mut [T]; 2] {
        let Columns { width, line, parts, .. } = self.columns;
        let partials = self.launch.scratch().part(LINES * line, parts * 2 * line);
        let results = [0, 1].map(|output| self.launch.output(output));
        // SAFETY: the partial sums are used here alone, and the outputs by the caller's promise.
        unsafe {
            self.columns.reduce(self.launch.workers, (partials, results), (T::ZERO, T::plus), |span, sums| {
                let (first, second) = sums.split_at_mut(line);
                accumulate(span, first, second);
            });
            results.map(|result| result.write(0, width))
        }
    }
}
