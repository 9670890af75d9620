//! The backward pass, which computes each tile's weights again from the statistics of its rows.
//!
//! A job owns some tiles of keys, and so their gradients. Where heads and samples are too few to keep threads busy, the
//! tiles of a head are dealt out among several jobs. Each then has its own share of the queries' gradient, and the
//! shares are added in order.

use std::ops::Range;

use polyreme_core::device::Launch;

use super::{Head, Layout, Mask, ROOM, Rows, tiles};
use crate::cpu::gemm::Multiply;
use crate::cpu::isa::{Fma, vectorized};
use crate::cpu::number::sum;
use crate::cpu::room::{Rest, Room};
use crate::cpu::{CHUNK, Offer, fill_chunks, kernel, rows_per_chunk};

/// Tiles are dealt out until there are so many jobs. Each share takes memory, so they are few.
const FEWEST_JOBS: usize = 32;
const MOST_SHARES: usize = 8;

pub(super) fn offer<T: Multiply>(layout: Layout<T>, to_scores: bool) -> Offer {
    let key_heads = layout.batch * layout.key_heads;
    let key_tiles = layout.keys.div_ceil(layout.tile_keys);
    let shares = FEWEST_JOBS.div_ceil(key_heads.max(1)).next_power_of_two().min(MOST_SHARES).min(key_tiles).max(1);
    let pass = Pass { layout, to_scores, shares };
    let scratch = (shares - 1) * pass.query_elements() + pass.rows();
    let jobs = key_heads * shares;
    let together = layout.jobs_in_part(jobs);
    kernel(scratch * size_of::<T>(), move |launch| {
        pass.prepare(launch);
        launch.workers.each(jobs.div_ceil(together), |part| {
            let mut room = Room::<ROOM>::EMPTY;
            let mut room = room.open();
            let buffers = Buffers::new(&layout, &mut room);
            for job in part * together..jobs.min((part + 1) * together) {
                let key_head = job / shares;
                let first =
                    Head { sample: key_head / layout.key_heads, head: key_head % layout.key_heads * layout.group() };
                // SAFETY: each job has its own keys and its own share of the queries, and the buffers have room.
                unsafe { pass.job(launch, first, job % shares, buffers) };
            }
        });
        pass.add_shares(launch);
    })
}

/// Its scratch memory holds the later shares, and then for each row the dot product of its result and that's gradient.
#[derive(Clone, Copy)]
struct Pass<T: 'static> {
    layout: Layout<T>,
    to_scores: bool,
    shares: usize,
}

/// Two tiles, and the packed operands.
#[derive(Clone, Copy)]
struct Buffers<T> {
    weights: *mut T,
    to_scores: *mut T,
    keys: *mut T,
    keys_transposed: *mut T,
    values_transposed: *mut T,
    queries: *mut T,
    to_results: *mut T,
}

impl<T: Multiply> Buffers<T> {
    fn new(layout: &Layout<T>, room: &mut Rest) -> Self {
        let Layout { gemm, tile_queries, tile_keys, width, value_width, .. } = *layout;
        Self {
            weights: room.take(tile_queries * tile_keys),
            to_scores: room.take(tile_queries * tile_keys),
            keys: room.take(tile_keys * gemm.padded(width)),
            keys_transposed: room.take(tile_keys * width),
            values_transposed: room.take(tile_keys * value_width),
            queries: room.take(tile_queries * gemm.padded(width)),
            to_results: room.take(tile_queries * gemm.padded(value_width)),
        }
    }
}

/// What one head of queries reads and writes.
struct QueryHead<'a, T: 'static> {
    mask: Mask<'a, T>,
    queries: Rows<T>,
    to_results: Rows<T>,
    to_queries: Rows<T>,
    /// The rows of the gradient of all scores, if that is asked for.
    to_scores: Option<Rows<T>>,
    statistics: &'a [[T; 2]],
    /// With its first row's first, and a row for each other head between two of its own.
    dots: Rows<T>,
}

impl<T: Multiply> Pass<T> {
    fn rows(&self) -> usize {
        self.layout.batch * self.layout.queries * self.layout.heads
    }

    fn query_elements(&self) -> usize {
        self.rows() * self.layout.width
    }

    fn dots(&self, launch: &Launch) -> *mut T {
        launch.scratch::<T>().part((self.shares - 1) * self.query_elements(), self.rows()).as_ptr()
    }

    fn prepare(&self, launch: &Launch) {
        let Layout { slots, value_width, isa, .. } = self.layout;
        let [results, to_results] = [slots.count, slots.count + 2].map(|index| launch.input::<T>(index));
        let band = rows_per_chunk(value_width);
        launch.workers.each(self.rows().div_ceil(band), |part| {
            vectorized!(isa, T, {
                for row in part * band..self.rows().min((part + 1) * band) {
                    let [result, to_result] = [results, to_results].map(|all| &all[row * value_width..][..value_width]);
                    // SAFETY: each part has its own rows.
                    unsafe { *self.dots(launch).add(row) = sum([result, to_result], |y, g| y * g) };
                }
            })
        });
    }

    fn query_head<'a>(&'a self, launch: &Launch<'a>, at: Head, share: usize) -> QueryHead<'a, T> {
        let layout = &self.layout;
        let to_queries = match share.checked_sub(1) {
            Some(later) => launch.scratch::<T>().part(later * self.query_elements(), self.query_elements()),
            None => launch.output::<T>(0),
        };
        let first_row = layout.first_row(at);
        let to_scores =
            || Rows::dense(launch.output::<T>(3).as_ptr().wrapping_add(first_row * layout.keys), layout.keys);
        QueryHead {
            mask: Mask::new(layout, launch, at),
            queries: layout.query_rows(Layout::input(launch, 0), layout.width, at),
            to_results: layout.query_rows(Layout::input(launch, layout.slots.count + 2), layout.value_width, at),
            to_queries: layout.query_rows(to_queries.as_ptr(), layout.width, at),
            to_scores: self.to_scores.then(to_scores),
            statistics: &launch.input::<T>(layout.slots.count + 1).as_chunks().0[first_row..][..layout.queries],
            dots: layout.query_rows(self.dots(launch), 1, at),
        }
    }

    /// One share of the tiles of the keys that the heads from `first` on attend to.
    unsafe fn job(&self, launch: &Launch, first: Head, share: usize, buffers: Buffers<T>) {
        let layout = &self.layout;
        let Layout { gemm, width, value_width, .. } = *layout;
        let heads =
            || (0..layout.group()).map(|own| self.query_head(launch, Head { head: first.head + own, ..first }, share));
        let all_keys = layout.key_rows(Layout::input(launch, 1), width, first);
        let all_values = layout.key_rows(Layout::input(launch, 2), value_width, first);
        let to_keys = layout.key_rows(launch.output::<T>(1).as_ptr(), width, first);
        let to_values = layout.key_rows(launch.output::<T>(2).as_ptr(), value_width, first);
        // SAFETY: the caller's promise; and all tiles lie inside their tensors.
        unsafe {
            for head in heads() {
                (0..layout.queries).for_each(|query| head.to_queries.row_mut(query).fill(T::ZERO));
            }
            for keys in tiles(0..layout.keys, layout.tile_keys).skip(share).step_by(self.shares) {
                for key in keys.clone() {
                    to_keys.row_mut(key).fill(T::ZERO);
                    to_values.row_mut(key).fill(T::ZERO);
                }
                gemm.pack(all_keys.right(&keys), buffers.keys, 0, keys.len());
                gemm.pack(all_keys.right_transposed(&keys), buffers.keys_transposed, 0, width);
                gemm.pack(all_values.right_transposed(&keys), buffers.values_transposed, 0, value_width);
                for head in heads() {
                    for queries in tiles(0..layout.queries, layout.tile_queries) {
                        self.tile(&head, &queries, &keys, [to_keys, to_values], buffers);
                    }
                }
            }
        }
    }

    unsafe fn tile(
        &self,
        head: &QueryHead<T>,
        queries: &Range<usize>,
        keys: &Range<usize>,
        [to_keys, to_values]: [Rows<T>; 2],
        buffers: Buffers<T>,
    ) {
        let Layout { gemm, width, value_width, isa, .. } = self.layout;
        let weighs_hidden = head.statistics[queries.clone()].iter().any(|&[top, _]| head.mask.weighs_hidden(top));
        let skips_hidden = !weighs_hidden && !self.to_scores;
        let needed = if skips_hidden { self.layout.needed_keys(&head.mask, queries, keys) } else { keys.clone() };
        if needed.is_empty() {
            return;
        }
        let rows = queries.len();
        let weights = Rows::dense(buffers.weights, needed.len());
        let to_scores = Rows::dense(buffers.to_scores, needed.len());
        // SAFETY: the caller's promise.
        unsafe {
            gemm.multiply_rows(head.queries.left(queries), buffers.keys_transposed, width, weights.target(0, false));
            let to_results = head.to_results.left(queries);
            gemm.multiply_rows(to_results, buffers.values_transposed, value_width, to_scores.target(0, false));
            vectorized!(isa, T, |fma| { self.differentiate(head, [weights, to_scores], queries, &needed, fma) });

            gemm.pack(head.to_results.right(queries), buffers.to_results, 0, rows);
            gemm.multiply_rows(
                weights.left_transposed(rows),
                buffers.to_results,
                rows,
                to_values.target(keys.start, true),
            );
            gemm.pack(head.queries.right(queries), buffers.queries, 0, rows);
            gemm.multiply_rows(
                to_scores.left_transposed(rows),
                buffers.queries,
                rows,
                to_keys.target(keys.start, true),
            );
            let to_queries = head.to_queries.target(queries.start, true);
            gemm.multiply_rows(to_scores.left(&(0..rows)), buffers.keys, keys.len(), to_queries);
        }
    }

    /// Turns a tile's dot products into its weights, and the gradient of those into that of the dot products.
    #[inline(always)]
    unsafe fn differentiate(
        &self,
        head: &QueryHead<T>,
        [weights, gradients]: [Rows<T>; 2],
        queries: &Range<usize>,
        keys: &Range<usize>,
        fma: Fma,
    ) {
        let mask = &head.mask;
        let hides = mask.hides_any(queries, keys);
        let scale = T::from_f64(self.layout.op.scale);
        for (index, query) in queries.clone().enumerate() {
            // SAFETY: the caller's promise.
            let (weights, gradients, dot) =
                unsafe { (weights.row_mut(index), gradients.row_mut(index), *head.dots.row(query)) };
            let [top, inverse_sum] = head.statistics[query];
            mask.score(weights, query, keys, hides);
            weights.iter_mut().for_each(|score| *score = (*score - top).quick_exp(fma) * inverse_sum);
            mask.drop_out(gradients, query, keys);
            let passes = if mask.is_replaced(top) { T::ZERO } else { T::ONE };
            if let Some(all) = head.to_scores {
                // SAFETY: this job has these keys of each row.
                let to_scores = unsafe { std::slice::from_raw_parts_mut(all.row(query).add(keys.start), keys.len()) };
                for (to_score, (&weight, &gradient)) in to_scores.iter_mut().zip(weights.iter().zip(&*gradients)) {
                    *to_score = weight * (gradient - dot) * passes;
                }
            }
            let factor = scale * passes;
            for (gradient, &weight) in gradients.iter_mut().zip(&*weights) {
                *gradient = weight * (*gradient - dot) * factor;
            }
            mask.drop_out(weights, query, keys);
        }
    }

    fn add_shares(&self, launch: &Launch) {
        let elements = self.query_elements();
        if self.shares == 1 || elements == 0 {
            return;
        }
        // SAFETY: the jobs have ended, and nothing writes the scratch memory any more.
        let later = unsafe { launch.scratch::<T>().read(0, (self.shares - 1) * elements) };
        fill_chunks(launch, CHUNK, |start, sums: &mut [T]| {
            vectorized!(self.layout.isa, T, {
                for share in later.chunks_exact(elements) {
                    sums.iter_mut().zip(&share[start..]).for_each(|(sum, &term)| *sum += term);
                }
            })
        });
    }
}
