//! The forward pass. Each row keeps its largest score and its sum so far, and rescales its result when that score rises.

use std::ops::Range;

use polyreme_core::device::Launch;

use super::{Head, Layout, Mask, ROOM, Rows, tiles};
use crate::cpu::gemm::Multiply;
use crate::cpu::isa::{Fma, vectorized};
use crate::cpu::number::sum;
use crate::cpu::room::Room;
use crate::cpu::softmax::largest;
use crate::cpu::{Offer, kernel};

/// Up to so many tiles of queries share the packing of each tile of keys.
const TILES_IN_JOB: usize = 4;

pub(super) fn offer<T: Multiply>(layout: Layout<T>) -> Offer {
    let all_tiles = layout.batch * layout.heads * layout.queries.div_ceil(layout.tile_queries);
    kernel(0, move |launch| {
        let span = (all_tiles / launch.workers.enough_parts()).clamp(1, TILES_IN_JOB) * layout.tile_queries;
        let spans = layout.queries.div_ceil(span);
        let jobs = layout.batch * layout.heads * spans;
        let together = layout.jobs_in_part(jobs);
        launch.workers.each(jobs.div_ceil(together), |part| {
            let mut room = Room::<ROOM>::EMPTY;
            let mut room = room.open();
            let buffers = Buffers {
                scores: room.take(layout.tile_queries * layout.tile_keys),
                keys: room.take(layout.tile_keys * layout.width),
                values: room.take(layout.tile_keys * layout.gemm.padded(layout.value_width)),
            };
            for job in part * together..jobs.min((part + 1) * together) {
                let at = Head { sample: job / spans / layout.heads, head: job / spans % layout.heads };
                // Later queries mostly see more, so they go first.
                let start = (spans - 1 - job % spans) * span;
                let job = Job::new(&layout, launch, at, start..layout.queries.min(start + span));
                // SAFETY: each job has its own rows of both outputs, and the buffers have room for a tile.
                unsafe { job.run(buffers) };
            }
        });
    })
}

#[derive(Clone, Copy)]
struct Buffers<T> {
    scores: *mut T,
    keys: *mut T,
    values: *mut T,
}

/// Some queries of one head.
struct Job<'a, T: 'static> {
    layout: &'a Layout<T>,
    mask: Mask<'a, T>,
    span: Range<usize>,
    queries: Rows<T>,
    keys: Rows<T>,
    values: Rows<T>,
    results: Rows<T>,
    /// Each row's largest score and its sum. At the end, the sum is inverted.
    statistics: Rows<T>,
}

impl<'a, T: Multiply> Job<'a, T> {
    fn new(layout: &'a Layout<T>, launch: &Launch<'a>, at: Head, span: Range<usize>) -> Self {
        let statistics = launch.output::<T>(1).as_ptr().wrapping_add(2 * layout.first_row(at));
        Self {
            layout,
            mask: Mask::new(layout, launch, at),
            span,
            queries: layout.query_rows(Layout::input(launch, 0), layout.width, at),
            keys: layout.key_rows(Layout::input(launch, 1), layout.width, at),
            values: layout.key_rows(Layout::input(launch, 2), layout.value_width, at),
            results: layout.query_rows(launch.output::<T>(0).as_ptr(), layout.value_width, at),
            statistics: Rows::dense(statistics, 2),
        }
    }

    unsafe fn run(&self, buffers: Buffers<T>) {
        // SAFETY: the caller's promise.
        unsafe {
            self.accumulate(buffers, true);
            if self.span.clone().any(|query| self.mask.weighs_hidden(*self.statistics.row(query))) {
                self.accumulate(buffers, false);
            }
            vectorized!(self.layout.isa, T, {
                for query in self.span.clone() {
                    let [top, total] = self.statistics.row_mut(query) else { unreachable!("two for each row") };
                    let factor = if *total == T::ZERO { T::ZERO } else { T::ONE / *total };
                    self.results.row_mut(query).iter_mut().for_each(|result| *result = *result * factor);
                    *top = finite(*top);
                    *total = factor;
                }
            })
        }
    }

    unsafe fn accumulate(&self, buffers: Buffers<T>, skips_hidden: bool) {
        let Layout { gemm, width, tile_keys, tile_queries, .. } = *self.layout;
        // SAFETY: the caller's promise; and all tiles lie inside their tensors.
        unsafe {
            for query in self.span.clone() {
                self.results.row_mut(query).fill(T::ZERO);
                self.statistics.row_mut(query).copy_from_slice(&[T::LOWEST, T::ZERO]);
            }
            for keys in tiles(0..self.layout.keys, tile_keys) {
                let mut is_packed = false;
                for queries in tiles(self.span.clone(), tile_queries) {
                    let needed =
                        if skips_hidden { self.layout.needed_keys(&self.mask, &queries, &keys) } else { keys.clone() };
                    if needed.is_empty() {
                        continue;
                    }
                    if !is_packed {
                        gemm.pack(self.keys.right_transposed(&keys), buffers.keys, 0, width);
                        gemm.pack(self.values.right(&keys), buffers.values, 0, keys.len());
                        is_packed = true;
                    }
                    let tile = Rows::dense(buffers.scores, needed.len());
                    gemm.multiply_rows(self.queries.left(&queries), buffers.keys, width, tile.target(0, false));
                    vectorized!(self.layout.isa, T, |fma| { self.weigh(tile, &queries, &needed, fma) });
                    let results = self.results.target(queries.start, true);
                    gemm.multiply_rows(tile.left(&(0..queries.len())), buffers.values, keys.len(), results);
                }
            }
        }
    }

    /// Turns a tile's dot products into the exponentials of its scores.
    #[inline(always)]
    unsafe fn weigh(&self, tile: Rows<T>, queries: &Range<usize>, keys: &Range<usize>, fma: Fma) {
        let hides = self.mask.hides_any(queries, keys);
        // SAFETY: the caller's promise.
        unsafe {
            // Two loops, so that one row's wait for its largest score is the next one's work.
            for (index, query) in queries.clone().enumerate() {
                let row = tile.row_mut(index);
                self.mask.score(row, query, keys, hides);
                let [top, total] = self.statistics.row_mut(query) else { unreachable!("two for each row") };
                let own = largest(row);
                if own > *top {
                    if *top != T::LOWEST {
                        let factor = (*top - own).quick_exp(fma);
                        self.results.row_mut(query).iter_mut().for_each(|result| *result = *result * factor);
                        *total = *total * factor;
                    }
                    *top = own;
                }
            }
            for (index, query) in queries.clone().enumerate() {
                let row = tile.row_mut(index);
                let [top, total] = self.statistics.row_mut(query) else { unreachable!("two for each row") };
                let top = finite(*top);
                row.iter_mut().for_each(|score| *score = (*score - top).quick_exp(fma));
                *total += sum([row, row], |weight, _| weight);
                self.mask.drop_out(row, query, keys);
            }
        }
    }
}

/// What is taken off a row's scores. A row that has seen nothing then has weights of 0, and not of NaN.
#[inline(always)]
fn finite<T: Multiply>(top: T) -> T {
    if top == T::LOWEST { T::ZERO } else { top }
}
