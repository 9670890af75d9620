//! Matrix products. Each part computes one block of the result from start to end, so parts never wait for each other.

use std::mem::MaybeUninit;

use polyreme_core::device::Launch;
use polyreme_core::ops::MatMul;

use super::gemm::{Addend, Block, DEPTH, Gemm, Multiply, ROWS, Right, Run, Strip, each_row};
use super::walk::Walk;
use super::{Offer, Request, kernel};

/// The multiply-adds below which a part is not worth handing to another thread.
const SMALLEST_PART: usize = 1 << 19;

/// How many parts let a few threads finish together.
const ENOUGH_PARTS: usize = 8;

struct Product<T: 'static> {
    gemm: Gemm<T>,
    op: MatMul,
    has_bias: bool,
    rows: usize,
    depth: usize,
    columns: usize,
    /// For each matrix of the result, the number of its left and of its right operand.
    stacks: [Walk; 2],
    /// The rows and columns of a block.
    block: [usize; 2],
}

pub(super) fn offer<T: Multiply>(request: Request) -> Offer {
    let &op: &MatMul = request.op.downcast()?;
    let (sizes, left) = (request.output_sizes(0), request.input_sizes(0));
    let (stack, &[rows, columns]) = sizes.split_last_chunk()?;
    let depth = left[left.len() - 1 - usize::from(op.transpose_left)];
    let stacks =
        [0, 1].map(|index| Walk::broadcast(&request.input_sizes(index)[..request.inputs[index].rank() - 2], stack));
    let (gemm, matrices) = (T::gemm(request.isa), stacks[0].len());

    // A right block is packed once for each block of rows, so those are tall, and are split only for want of parts.
    let mut cuts = [rows.div_ceil(512), columns.div_ceil(Block::columns::<T>())];
    let block = |cuts: [usize; 2]| {
        [rows.div_ceil(cuts[0]).next_multiple_of(ROWS), columns.div_ceil(cuts[1]).next_multiple_of(gemm.panel())]
    };
    while matrices * cuts[0] * cuts[1] < ENOUGH_PARTS {
        let [height, width] = block(cuts);
        if height * width * depth < 2 * SMALLEST_PART || (height <= 48 && width <= 64) {
            break;
        }
        cuts[usize::from(width > 64 && 2 * width > height)] *= 2;
    }
    let product =
        Product { gemm, op, has_bias: request.inputs.len() == 3, rows, depth, columns, stacks, block: block(cuts) };
    let cuts = [rows.div_ceil(product.block[0]), columns.div_ceil(product.block[1])];
    let (blocks, together) =
        (matrices * cuts[0] * cuts[1], SMALLEST_PART / (product.block[0] * product.block[1] * depth).max(1) + 1);
    kernel(0, move |launch| {
        launch.workers.each(blocks.div_ceil(together), |part| {
            let mut packed = Block::EMPTY;
            for index in part * together..blocks.min((part + 1) * together) {
                let corner = [index / cuts[1] % cuts[0] * product.block[0], index % cuts[1] * product.block[1]];
                product.block(launch, index / (cuts[0] * cuts[1]), corner, packed.as_mut_ptr());
            }
        });
    })
}

impl<T: Multiply> Product<T> {
    fn block(&self, launch: &Launch, matrix: usize, [top, first]: [usize; 2], packed: *mut T) {
        let Self { gemm, rows, depth, .. } = *self;
        let columns = self.block[1].min(self.columns - first);
        let operand = |index: usize, len: usize| {
            launch.input::<T>(index)[self.stacks[index].offset(matrix) * len..][..len].as_ptr()
        };
        let (left, right) = (operand(0, rows * depth), operand(1, depth * self.columns));
        let result = launch.output::<T>(0).part(matrix * rows * self.columns, rows * self.columns).as_ptr();
        let strides = if self.op.transpose_right { [1, depth] } else { [self.columns, 1] };
        let mut gathered = MaybeUninit::<[T; DEPTH * ROWS]>::uninit();
        let layer = depth.div_ceil(depth.div_ceil(DEPTH).max(1)).next_multiple_of(4).max(1);
        for done in (0..depth.max(1)).step_by(layer) {
            let len = layer.min(depth - done);
            let addend = match (done, self.has_bias) {
                (0, false) => Addend::Nothing,
                (0, true) => Addend::Bias(launch.input::<T>(2)[first..].as_ptr()),
                _ => Addend::Result,
            };
            let start = right.wrapping_add(done * strides[0] + first * strides[1]);
            // SAFETY: `len` by `columns` lie inside the right matrix, and fit a block.
            unsafe { gemm.pack(Right { start, depth: len, columns, strides }, packed, 0, len) };
            for row in (top..rows.min(top + self.block[0])).step_by(ROWS) {
                let count = ROWS.min(rows - row);
                let (start, across, step) = match self.op.transpose_left {
                    false => (left.wrapping_add(row * depth + done), depth, 1),
                    true if count < ROWS => (left.wrapping_add(done * rows + row), 1, rows),
                    true => {
                        // Read in place, each step would touch another cache line, once for every panel.
                        let (from, to) = (left.wrapping_add(done * rows + row), gathered.as_mut_ptr().cast::<T>());
                        // SAFETY: `len` by `ROWS` lie inside the left matrix, and fit `gathered`.
                        unsafe { gemm.copy_rows::<ROWS>((from, rows), len, (to, ROWS)) };
                        (to.cast_const(), 1, ROWS)
                    }
                };
                let strip = Strip {
                    rows: count,
                    left: each_row(count, |own| start.wrapping_add(own * across)),
                    runs: &[Run { offset: 0, len }],
                    step,
                    results: each_row(count, |own| result.wrapping_add((row + own) * self.columns + first)),
                    addend,
                };
                // SAFETY: the strip lies inside the left matrix and inside this part's block of the result.
                unsafe { gemm.multiply(&strip, packed, len, columns) };
            }
        }
    }
}
