//! Attention, a tile of scores at a time. No more of the scores than a tile ever exists, and a tile that the conditions
//! hide costs nothing.
//!
//! Both passes pack a tile of keys once, and take it through many tiles of queries.

mod backward;
mod forward;
mod mask;

use std::ops::Range;

use polyreme_core::device::Launch;
use polyreme_core::ops::{Attention, AttentionGrad, Slots};

use super::gemm::{Gemm, Left, Matrix, Multiply, Target};
use super::{Isa, Offer, Request};
use mask::Mask;

/// The most keys of a tile: a multiple of every panel, and of a strip's rows.
const MOST_KEYS: usize = 192;

/// The multiply-adds below which work is not worth handing to another thread.
const SMALLEST_PART: usize = 1 << 20;

pub(super) fn offer<T: Multiply>(request: Request) -> Offer {
    if let Some(&attention) = request.op.downcast::<Attention>() {
        return forward::offer(Layout::<T>::new(request, attention));
    }
    let &AttentionGrad { attention, to_scores } = request.op.downcast()?;
    backward::offer(Layout::<T>::new(request, attention), to_scores)
}

/// The sizes of one op, and of its tiles.
#[derive(Clone, Copy)]
struct Layout<T: 'static> {
    isa: Isa,
    gemm: Gemm<T>,
    op: Attention,
    slots: Slots,
    batch: usize,
    queries: usize,
    keys: usize,
    heads: usize,
    key_heads: usize,
    width: usize,
    value_width: usize,
    /// The sizes of the bias and of the bounds, where those are given.
    bias: [usize; 4],
    bounds: [usize; 4],
    tile_queries: usize,
    tile_keys: usize,
}

/// One head of one sample.
#[derive(Clone, Copy)]
struct Head {
    sample: usize,
    head: usize,
}

/// One head's positions in a tensor of `[batch, positions, heads, width]`.
#[derive(Clone, Copy)]
struct Rows<T> {
    start: *mut T,
    width: usize,
    /// The distance between two positions.
    across: usize,
}

impl<T: Copy> Rows<T> {
    /// Rows that lie one after another.
    fn dense(start: *mut T, width: usize) -> Self {
        Self { start, width, across: width }
    }

    fn row(self, position: usize) -> *mut T {
        self.start.wrapping_add(position * self.across)
    }

    /// # Safety
    /// The row is valid, and nothing else uses it while the slice lives.
    #[inline(always)]
    unsafe fn row_mut<'a>(self, position: usize) -> &'a mut [T] {
        // SAFETY: the caller's promise.
        unsafe { std::slice::from_raw_parts_mut(self.row(position), self.width) }
    }

    /// Some of them as the left operand of a product.
    fn left(self, rows: &Range<usize>) -> Left<T> {
        Left { start: self.row(rows.start), rows: rows.len(), depth: self.width, across: self.across, step: 1 }
    }

    /// The transpose of the first `rows`, likewise.
    fn left_transposed(self, rows: usize) -> Left<T> {
        Left { start: self.start, rows: self.width, depth: rows, across: 1, step: self.across }
    }

    /// Some of them as the right operand of a product.
    fn right(self, rows: &Range<usize>) -> Matrix<T> {
        Matrix { start: self.row(rows.start), depth: rows.len(), width: self.width, strides: [self.across, 1] }
    }

    /// Their transpose, likewise.
    fn right_transposed(self, rows: &Range<usize>) -> Matrix<T> {
        Matrix { start: self.row(rows.start), depth: self.width, width: rows.len(), strides: [1, self.across] }
    }

    /// Those from `first` on as the result of a product.
    fn target(self, first: usize, adds: bool) -> Target<T> {
        Target { start: self.row(first), columns: self.width, across: self.across, adds }
    }
}

/// A part's room for tiles and packed operands.
const ROOM: usize = 352 << 10;

/// Consecutive ranges of at most `len`.
fn tiles(all: Range<usize>, len: usize) -> impl Iterator<Item = Range<usize>> {
    let end = all.end;
    all.step_by(len).map(move |start| start..end.min(start + len))
}

impl<T: Multiply> Layout<T> {
    fn new(request: Request, op: Attention) -> Self {
        let sizes = |index: usize| -> [usize; 4] { request.input_sizes(index).try_into().expect("the shape rule") };
        let [batch, queries, heads, width] = sizes(0);
        let [_, keys, key_heads, value_width] = sizes(2);
        let slots = op.slots();
        let gemm = T::gemm(request.isa);
        // The backward pass needs the most: two tiles, three packed operands of keys, and two of queries.
        let widest = gemm.padded(width.max(value_width));
        let fits = |&keys: &usize| (keys * keys + 4 * keys * widest + 7 * 16) * size_of::<T>() <= ROOM;
        let tile_keys = [MOST_KEYS, 128, 64, 32].into_iter().find(fits).expect("no head is that wide");
        Self {
            isa: request.isa,
            gemm,
            op,
            slots,
            batch,
            queries,
            keys,
            heads,
            key_heads,
            width,
            value_width,
            bias: slots.bias.map_or([0; 4], sizes),
            bounds: slots.bounds.map_or([0; 4], sizes),
            tile_queries: tile_keys / 2,
            tile_keys,
        }
    }

    /// The heads of queries that share one of keys.
    fn group(&self) -> usize {
        self.heads / self.key_heads
    }

    fn query_rows(&self, start: *const T, width: usize, at: Head) -> Rows<T> {
        let offset = (at.sample * self.queries * self.heads + at.head) * width;
        Rows { start: start.cast_mut().wrapping_add(offset), width, across: self.heads * width }
    }

    /// Those that a head of queries attends to.
    fn key_rows(&self, start: *const T, width: usize, at: Head) -> Rows<T> {
        let offset = (at.sample * self.keys * self.key_heads + at.head / self.group()) * width;
        Rows { start: start.cast_mut().wrapping_add(offset), width, across: self.key_heads * width }
    }

    /// The number of a head's first query among those of all heads and samples.
    fn first_row(&self, at: Head) -> usize {
        (at.sample * self.heads + at.head) * self.queries
    }

    /// How many of the `jobs` that make up the op are one part.
    fn jobs_in_part(&self, jobs: usize) -> usize {
        let all =
            [self.batch, self.heads, self.queries, self.keys, self.width].into_iter().fold(1, usize::saturating_mul);
        SMALLEST_PART / (all / jobs.max(1)).max(1) + 1
    }

    /// The keys of a tile that must be computed for some queries: those up to the last that is seen, in whole panels.
    fn needed_keys(&self, mask: &Mask<T>, queries: &Range<usize>, keys: &Range<usize>) -> Range<usize> {
        let seen = mask.seen_keys(queries, keys);
        keys.start..keys.start + seen.next_multiple_of(self.gemm.panel()).min(keys.len())
    }

    fn input(launch: &Launch, index: usize) -> *const T {
        launch.input::<T>(index).as_ptr()
    }
}
